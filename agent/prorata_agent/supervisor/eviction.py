"""Ending a task before Ray's memory monitor ends prorata's actors, as the kubelet would.

The monitor kills only Ray's workers, first those that can be restarted, and exempts none. It would
kill the master and the agent again and again, and never the task that has taken the memory.
"""

import math
import time
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from prorata_agent.supervisor import procfs
from prorata_core import node_memory
from prorata_core.node_memory import NodeMemory

_WORKER_TITLE = b"ray::"
_ACTOR_TITLES = (b"ray::AgentActor", b"ray::MasterActor", b"ray::QueueActor", b"ray::Controller")
_MARGIN_PART = 50
_LARGEST_MARGIN_BYTES = 512 << 20
# No task fills memory faster, so a node that is far from full is seldom looked at.
_FASTEST_BYTES_PER_SECOND = 8 << 30
_SHORTEST_REST_SECONDS = 0.02
_LONGEST_REST_SECONDS = 1.0
# For the last victim's memory to come back, or between looks while nothing can be done.
_SETTLE_SECONDS = 1.0


class Candidate(NamedTuple):
    pids: Collection[int]
    limit_bytes: int


class Usage(NamedTuple):
    used_bytes: int
    limit_bytes: int
    """With 0, it asked for no memory."""


class Eviction:
    def __init__(self) -> None:
        self.look_at = 0.0 if node_memory.is_monitored() else math.inf

    def victim(self, tasks: Callable[[], Mapping[str, Candidate]]) -> tuple[str, Usage] | None:
        if (now := time.monotonic()) < self.look_at:
            return None
        self.look_at = now + _SETTLE_SECONDS
        try:
            return _victim(tasks(), excess) if (excess := self._excess_bytes(now)) > 0 else None
        except OSError:  # A supervisor that is out of descriptors must still keep its tasks.
            return None

    def _excess_bytes(self, now: float) -> int:
        memory = NodeMemory.read()
        margin_bytes = min(memory.total_bytes // _MARGIN_PART, _LARGEST_MARGIN_BYTES)
        excess_bytes = memory.used_bytes - (memory.threshold_bytes - margin_bytes)
        if excess_bytes <= 0:
            rest_seconds = -excess_bytes / _FASTEST_BYTES_PER_SECOND
            self.look_at = now + min(
                max(rest_seconds, _SHORTEST_REST_SECONDS), _LONGEST_REST_SECONDS
            )
        return excess_bytes


def _victim(candidates: Mapping[str, Candidate], excess_bytes: int) -> tuple[str, Usage] | None:
    in_tasks = {pid for task in candidates.values() for pid in task.pids}
    titles = {pid: procfs.title(pid) for pid in procfs.all_pids() if pid not in in_tasks}
    ours = {pid for pid, title in titles.items() if title.startswith(_ACTOR_TITLES)}
    if not ours:
        return None
    workers = {pid for pid, title in titles.items() if title.startswith(_WORKER_TITLE)}
    usages = {name: Usage(_used(t.pids), t.limit_bytes) for name, t in candidates.items()}
    name = choose(usages, excess_bytes, _used(workers - ours))
    return (name, usages[name]) if name else None


def choose(tasks: Mapping[str, Usage], excess_bytes: int, plain_ray_bytes: int) -> str | None:
    """A task that asked for no memory goes first. None goes in vain, or for plain Ray's sake."""
    enough = {name: task for name, task in tasks.items() if task.used_bytes >= excess_bytes}
    largest_bytes = max((task.used_bytes for task in enough.values()), default=0)
    if largest_bytes <= plain_ray_bytes:
        return None
    # Ending a small task would only put off the end of the large one.
    large = [name for name, task in enough.items() if 2 * task.used_bytes >= largest_bytes]
    unlimited = [
        name
        for name, task in enough.items()
        if not task.limit_bytes and task.used_bytes >= min(largest_bytes, _LARGEST_MARGIN_BYTES)
    ]
    if unlimited:
        return max(unlimited, key=lambda name: tasks[name].used_bytes)
    return large[-1]  # They are in the order of their starts, and the latest has least to lose.


def _used(pids: Collection[int]) -> int:
    """This is cheap to read, though pages that a fork shares count twice."""
    return sum(map(procfs.unshared_bytes, pids))
