"""One role's waiting replica groups: highest priority first, and then first come, first served.

Groups with equal requirements share a shape queue, and the master is told of those, not of jobs. So
what a declaration costs depends on how many kinds of job wait, and not on how many jobs.
"""

import hashlib
import heapq
from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain, islice, zip_longest
from typing import NamedTuple

from prorata_jobs.core.model import ReplicaGroup
from prorata_jobs.core.spec import Requirements
from prorata_sdk.demand import Demand

# For this many changes of shape queue the master is told the exact order. Each launch moves it on.
_EXACT_TURNS = 16
# Retries avoid different agents, and so have many queues. A shape's first few are declared.
_QUEUES_PER_SHAPE = 4

QueueKey = tuple[int, int, int]
"""Minus the priority, the job's number and the first rank. The lowest goes first."""


def _key(group: ReplicaGroup) -> QueueKey:
    return -group.job.spec.priority, group.job.number, group.ranks.start


class OwnerShape(NamedTuple):
    """An agent can be quarantined for one owner, so owners do not take each other's offers."""

    needs: Requirements
    owner: str


class DemandClass(NamedTuple):
    """Replica groups of one class can take each other's offers."""

    shape: OwnerShape
    avoid: tuple[str, ...]
    retry: bool


@dataclass(eq=False, slots=True)
class ShapeQueue:
    id: str
    demand_class: DemandClass
    keys: list[QueueKey] = field(default_factory=list)

    def demand_id(self, turn: int = 0) -> str:
        return f"{self.id}.{turn}"


@lru_cache(maxsize=4096)
def _demand(queue: ShapeQueue, role: str, turn: int, groups: int, priority: int) -> Demand:
    """It is cached, because a change to one of a role's demands declares them all again."""
    (needs, owner), avoid, retry = queue.demand_class
    plain = needs.demand(role, queue.demand_id(turn), groups, priority)
    return replace(plain, owner=owner, avoid=avoid, retry=retry)


class RoleQueue:
    def __init__(self, role: str) -> None:
        self._role = role
        self._groups: dict[QueueKey, ReplicaGroup] = {}
        self._queue_of: dict[QueueKey, ShapeQueue] = {}
        self._queues: dict[DemandClass, ShapeQueue] = {}
        self._queues_by_id: dict[str, ShapeQueue] = {}
        self._retry_queues: dict[OwnerShape, list[tuple[QueueKey, ShapeQueue]]] = {}
        """The retry queues of each shape that has any queue, in the order of their first keys."""

    def __contains__(self, group: ReplicaGroup) -> bool:
        return _key(group) in self._groups

    def __iter__(self) -> Iterator[ReplicaGroup]:
        return iter(self._groups.values())

    def add_backing_off(self, group: ReplicaGroup) -> None:
        """Count the group as waiting, but declare no demand for it yet."""
        self._groups[_key(group)] = group
        group.job.waiting += len(group.ranks)

    def add(self, group: ReplicaGroup, avoid: tuple[str, ...] = (), *, retry: bool = False) -> None:
        self.add_backing_off(group)
        demand_class, key = (
            DemandClass(OwnerShape(group.needs, group.job.owner), avoid, retry),
            _key(group),
        )
        if queue := self._queues.get(demand_class):
            self._unindex(queue)
        else:
            queue = ShapeQueue(_queue_id(demand_class), demand_class)
            self._queues[demand_class] = self._queues_by_id[queue.id] = queue
        self._queue_of[key] = queue
        insort(queue.keys, key)
        self._index(queue)

    def remove(self, group: ReplicaGroup) -> None:
        key = _key(group)
        del self._groups[key]
        group.job.waiting -= len(group.ranks)
        if queue := self._queue_of.pop(key, None):
            self._unindex(queue)
            del queue.keys[bisect_left(queue.keys, key)]
            if queue.keys:
                self._index(queue)
                return
            del self._queues[queue.demand_class], self._queues_by_id[queue.id]
            if not self._first_queues(queue.demand_class.shape):
                del self._retry_queues[queue.demand_class.shape]

    def is_backing_off(self, group: ReplicaGroup) -> bool:
        return _key(group) not in self._queue_of

    def next_for(self, demand_id: str, trial: bool) -> ReplicaGroup | None:
        """The last in line tries a doubtful node: the first may be as broken as its neighbours."""
        queue = self._queues_by_id.get(demand_id.partition(".")[0])
        return self._groups[queue.keys[-1 if trial else 0]] if queue else None

    def place_of(self, group: ReplicaGroup) -> tuple[str, int]:
        """The first demand of its shape queue, and how many replicas are ahead of it there."""
        queue = self._queue_of[key := _key(group)]
        return queue.demand_id(), bisect_left(queue.keys, key) * group.needs.gang

    def demands(self, most: int) -> list[Demand]:
        """Up to `most` demands, in the order in which they should be served."""
        # Every owner's shape has one queue declared before any has two.
        shapes = heapq.nsmallest(most, map(self._first_queues, self._retry_queues), key=_first_key)
        queues = islice(filter(None, chain.from_iterable(zip_longest(*shapes))), most)
        # Of each shape queue: its first key not yet declared, that key's index, its turns so far.
        heads = [(queue.keys[0], 0, 0, queue) for queue in queues]
        heapq.heapify(heads)
        exact_turns = min(_EXACT_TURNS, most - len(heads))
        demands: list[Demand] = []
        while heads:
            key, start, turn, queue = heapq.heappop(heads)
            end = len(queue.keys)
            if heads and len(demands) < exact_turns:
                end = bisect_left(queue.keys, heads[0][0], start)
            demands.append(_demand(queue, self._role, turn, end - start, priority=-key[0]))
            if end < len(queue.keys):
                heapq.heappush(heads, (queue.keys[end], end, turn + 1, queue))
        return demands

    def _first_queues(self, shape: OwnerShape) -> list[ShapeQueue]:
        """Its first attempts are always among them: they can use what the retries avoid."""
        queues = [queue for _, queue in self._retry_queues[shape][: _QUEUES_PER_SHAPE - 1]]
        if fresh := self._queues.get(DemandClass(shape, (), retry=False)):
            insort(queues, fresh, key=lambda queue: queue.keys[0])
        return queues

    def _index(self, queue: ShapeQueue) -> None:
        order = self._retry_queues.setdefault(queue.demand_class.shape, [])
        if queue.demand_class.retry:
            insort(order, (queue.keys[0], queue))

    def _unindex(self, queue: ShapeQueue) -> None:
        if queue.demand_class.retry:
            order = self._retry_queues[queue.demand_class.shape]
            del order[bisect_left(order, queue.keys[0], key=lambda entry: entry[0])]


def _first_key(queues: list[ShapeQueue]) -> QueueKey:
    return queues[0].keys[0]


def _queue_id(demand_class: DemandClass) -> str:
    """The id hashes the request alone, so an offer that outlives its queue means the same."""
    return hashlib.sha256(repr(demand_class).encode()).hexdigest()[:12]
