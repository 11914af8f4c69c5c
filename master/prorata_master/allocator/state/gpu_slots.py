"""GPUs that tasks share. A fraction of a GPU lies on one device, which is called a slot.

Slots are numbered on each agent, which maps them to its devices. Whole GPUs need only be counted.
"""

from collections.abc import Mapping
from itertools import count

from prorata_core.units import MILLI

GPUS = "gpus"

Slots = Mapping[int, int]
"""The thousandths that are in use of each shared GPU."""


def is_fraction(gpus: int) -> bool:
    return 0 < gpus < MILLI


def usable_gpus(slots: Slots, free: int, each: int) -> int:
    """How much of the `free` thousandths can go to tasks that need `each`."""
    whole = max(free - sum(MILLI - used for used in slots.values()), 0) // MILLI
    if not is_fraction(each):
        return whole * MILLI
    tasks = whole * (MILLI // each) + sum(max(MILLI - used, 0) // each for used in slots.values())
    return min(tasks * each, free)


def choose_slot(slots: Slots, each: int) -> int:
    """The fullest slot that has room for `each`, or else a new one."""
    fitting = [slot for slot, used in slots.items() if used + each <= MILLI]
    if fitting:
        return max(fitting, key=slots.__getitem__)
    return next(slot for slot in count() if slot not in slots)
