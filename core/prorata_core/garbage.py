"""Python's cycle collector, in a process that is ours alone and lives long."""

import gc
import sys
import threading
import time

_YOUNG_OBJECTS = 50_000
_SWEEP_CHECK_SECONDS = 600
_GROWTH_BEFORE_A_SWEEP = 1.5


def collect_seldom() -> None:
    """By default the collector runs every 700 objects, and walks all that Ray has imported."""
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)


def collect_in_short_pauses() -> None:
    """For the master, where a walk over all that it knows takes as long as a cluster is large.

    Each collection looks only at what is new since the last. Cycles among older objects wait for a
    sweep of everything, which comes only when the heap has grown by half.
    """
    collect_seldom()
    gc.callbacks.append(_freeze_survivors)
    threading.Thread(target=_sweep_now_and_then, name="garbage", daemon=True).start()


def sweep_if_grown(blocks_after_last: int) -> int:
    """Returns the size of the heap after the last sweep, which may be this one."""
    if sys.getallocatedblocks() < _GROWTH_BEFORE_A_SWEEP * blocks_after_last:
        return blocks_after_last
    sweep()
    return sys.getallocatedblocks()


def sweep() -> None:
    """Free the cycles that `collect_in_short_pauses` leaves, in a process that has called it."""
    if _freeze_survivors in gc.callbacks:
        gc.unfreeze()
        gc.collect()


def _freeze_survivors(phase: str, _info: dict[str, int]) -> None:
    if phase == "stop":
        gc.freeze()


def _sweep_now_and_then() -> None:
    blocks = sys.getallocatedblocks()
    while True:
        time.sleep(_SWEEP_CHECK_SECONDS)
        blocks = sweep_if_grown(blocks)
