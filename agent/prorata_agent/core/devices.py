"""Which of the node's accelerators a process gets."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from prorata_core import accelerators
from prorata_core.records import Record
from prorata_core.resources import Resources
from prorata_core.units import MILLI


def device_counts(resources: Resources) -> dict[str, int]:
    """By resource name. A provider's devices are left out, since it names them itself."""
    milli: Counter[str] = Counter()
    for kind, amount in resources.items():
        if kind.name in accelerators.VARIABLES and not kind.provider and isinstance(amount, int):
            milli[kind.name] += amount
    return {name: math.ceil(amount / MILLI) for name, amount in milli.items()}


def devices_in_use(records: Iterable[Record]) -> dict[str, set[str]]:
    """Those that the tasks and executors of a checkpoint hold."""
    in_use: dict[str, set[str]] = {}
    for record in records:
        for name, ids in record.get("devices", {}).items():
            in_use.setdefault(name, set()).update(ids)
    return in_use


def choose_devices(ids: Sequence[str], in_use: Iterable[str], count: int) -> list[str]:
    """Free devices come first. Only oversubscription makes two tasks share one."""
    users = Counter(in_use)
    # TPU chips and Neuron cores work together only as neighbours.
    for first in range(0, len(ids) - count + 1, count):
        block = ids[first : first + count]
        if not any(users[device] for device in block):
            return list(block)
    return sorted(ids, key=users.__getitem__)[:count]
