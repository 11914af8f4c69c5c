"""One role's waiting replica groups: by priority, then owners in turn, then in order of arrival.

Groups with equal requirements share a shape queue, and the master is told of those, not of jobs. So
what a declaration costs depends on how many kinds of job wait, and not on how many jobs. The master
has the owners take turns, since it knows what each holds.
"""

import hashlib
import heapq
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain, islice, zip_longest
from typing import NamedTuple

from prorata_core import limits
from prorata_jobs.core.counted_keys import CountedKeys
from prorata_jobs.core.model import ReplicaGroup
from prorata_jobs.core.rotation import Rotation
from prorata_jobs.core.spec import Requirements
from prorata_sdk.demand import Demand

# The master is told the exact order of an owner's first few demands. Each launch moves them on.
_EXACT_TURNS = 16
# Retries avoid different agents, and so have many queues. Of each kind, the first few are declared.
_QUEUES_PER_KIND = 4

QueueKey = tuple[int, int, int]
"""Minus the priority, the job's number and the end of the ranks. The lowest goes first."""


def _key(group: ReplicaGroup) -> QueueKey:
    return -group.job.spec.priority, group.job.number, group.ranks.stop


class Kind(NamedTuple):
    """What one owner's like jobs need. Owners take turns, so they share no offers."""

    needs: Requirements
    owner: str


class DemandClass(NamedTuple):
    """Replica groups of one class can take each other's offers."""

    kind: Kind
    avoid: tuple[str, ...]
    retry: bool


@dataclass(eq=False, slots=True)
class ShapeQueue:
    id: str
    demand_class: DemandClass
    keys: CountedKeys = field(default_factory=CountedKeys)

    def demand_id(self, turn: int = 0) -> str:
        return f"{self.id}.{turn}"


@lru_cache(maxsize=2 * limits.DEMANDS_PER_FRAMEWORK)
def _demand(queue: ShapeQueue, role: str, turn: int, groups: int, priority: int) -> Demand:
    """It is cached, because a change to one of a role's demands declares them all again."""
    (needs, owner), avoid, retry = queue.demand_class
    plain = needs.demand(role, queue.demand_id(turn), groups, priority)
    return replace(plain, owner=owner, avoid=avoid, retry=retry)


@dataclass(eq=False, slots=True)
class KindQueues:
    """The shape queues of one kind."""

    owner: str
    first_attempts: ShapeQueue | None = None
    retries: list[ShapeQueue] = field(default_factory=list)
    """These are in the order of their first keys."""

    def add(self, queue: ShapeQueue) -> None:
        if queue.demand_class.retry:
            insort(self.retries, queue, key=_first_key)
        else:
            self.first_attempts = queue

    def remove(self, queue: ShapeQueue) -> None:
        if queue.demand_class.retry:
            del self.retries[bisect_left(self.retries, queue.keys.first, key=_first_key)]
        else:
            self.first_attempts = None

    def first_queues(self) -> list[ShapeQueue]:
        """Its first attempts are always among them: they can use what the retries avoid."""
        queues = self.retries[: _QUEUES_PER_KIND - 1]
        if self.first_attempts:
            insort(queues, self.first_attempts, key=_first_key)
        return queues


class RoleQueue:
    def __init__(self, role: str) -> None:
        self._role = role
        self._groups: dict[QueueKey, ReplicaGroup] = {}
        self._queue_of: dict[QueueKey, ShapeQueue] = {}
        self._queues: dict[DemandClass, ShapeQueue] = {}
        self._queues_by_id: dict[str, ShapeQueue] = {}
        self._kinds: dict[Kind, KindQueues] = {}
        self._rotation = Rotation[KindQueues]()

    def __contains__(self, group: ReplicaGroup) -> bool:
        return _key(group) in self._groups

    def __iter__(self) -> Iterator[ReplicaGroup]:
        return iter(self._groups.values())

    @property
    def kind_count(self) -> int:
        return len(self._kinds)

    def add_backing_off(self, group: ReplicaGroup) -> None:
        """Count the group as waiting, but declare no demand for it yet."""
        self._groups[_key(group)] = group
        group.job.waiting += len(group.ranks)
        group.job.queued[group] = None

    def add(self, group: ReplicaGroup, avoid: tuple[str, ...] = (), *, retry: bool = False) -> None:
        self.add_backing_off(group)
        demand_class = DemandClass(Kind(group.needs, group.job.owner), avoid, retry)
        key = _key(group)
        if (kind := self._kinds.get(demand_class.kind)) is None:
            kind = self._kinds[demand_class.kind] = KindQueues(group.job.owner)
            self._rotation.add(kind)
        if queue := self._queues.get(demand_class):
            kind.remove(queue)
        else:
            queue = ShapeQueue(_queue_id(demand_class), demand_class)
            self._queues[demand_class] = self._queues_by_id[queue.id] = queue
        self._queue_of[key] = queue
        queue.keys.put(key, group.count)
        kind.add(queue)

    def remove(self, group: ReplicaGroup) -> None:
        key = _key(group)
        del self._groups[key], group.job.queued[group]
        group.job.waiting -= len(group.ranks)
        if queue := self._queue_of.pop(key, None):
            kind = self._kinds[queue.demand_class.kind]
            kind.remove(queue)
            queue.keys.put(key, 0)
            if queue.keys.total:
                kind.add(queue)
                return
            del self._queues[queue.demand_class], self._queues_by_id[queue.id]
            if not kind.first_queues():
                self._rotation.remove(self._kinds.pop(queue.demand_class.kind))

    def is_backing_off(self, group: ReplicaGroup) -> bool:
        return _key(group) not in self._queue_of

    def next_for(self, demand_id: str, trial: bool) -> ReplicaGroup | None:
        """It may be a run, of which the first is meant.

        The last in line tries a doubtful node: the first may be as broken as its neighbours.
        """
        queue = self._queues_by_id.get(demand_id.partition(".")[0])
        if queue is None:
            return None
        group = self._groups[queue.keys.last if trial else queue.keys.first]
        if not trial or group.count == 1:
            return group
        first = group.split(group.count - 1)
        group.job.queued[first] = None
        for each in first, group:
            key = _key(each)
            self._groups[key], self._queue_of[key] = each, queue
            queue.keys.put(key, each.count)
        return group

    def remove_first(self, run: ReplicaGroup) -> ReplicaGroup:
        """Split off the first replica of a run. The rest keep their key, and so their place."""
        first, key = run.split(1), _key(run)
        run.job.waiting -= 1
        self._queue_of[key].keys.put(key, run.count)
        return first

    def place_of(self, group: ReplicaGroup) -> tuple[str, int]:
        """The first demand of its shape queue, and how many replicas are ahead of it there."""
        queue = self._queue_of[key := _key(group)]
        return queue.demand_id(), queue.keys.before(key) * group.needs.gang

    def turns_of(self, group: ReplicaGroup) -> Iterator[str]:
        """The ids that the demands of its shape queue can have, in order."""
        return map(self._queue_of[_key(group)].demand_id, range(_EXACT_TURNS + 1))

    def rotate(self) -> None:
        """Let kinds that were left out of the last `demands` into the next."""
        self._rotation.turn()

    def demands(self, most_kinds: int, extra: int) -> list[Demand]:
        """One for each of up to `most_kinds`, and up to `extra` more, in the order of service."""
        kinds = [kind.first_queues() for kind in self._kinds_to_declare(most_kinds)]
        most = len(kinds) + extra
        # Every kind has one shape queue declared before any has two.
        queues = islice(filter(None, chain.from_iterable(zip_longest(*kinds))), most)
        by_owner: dict[str, list[ShapeQueue]] = {}
        for queue in queues:
            by_owner.setdefault(queue.demand_class.kind.owner, []).append(queue)
        spare = most - sum(map(len, by_owner.values()))
        turns = min(_EXACT_TURNS, spare // max(len(by_owner), 1))
        merged = chain.from_iterable(self._in_order(own, turns) for own in by_owner.values())
        return [demand for _, demand in sorted(merged, key=lambda entry: entry[0])]

    def _kinds_to_declare(self, most: int) -> Iterable[KindQueues]:
        """If not all can be, the front of the line stays declared, and the rest take turns."""
        if len(self._kinds) <= most:
            return self._kinds.values()
        firsts = sorted((_first_key(kind.first_queues()[0]), kind) for kind in self._kinds.values())
        seen: Counter[tuple[int, str]] = Counter()
        places = {}
        for (rank, *_), kind in firsts:
            seen[rank, kind.owner] += 1
            places[kind] = rank, seen[rank, kind.owner]
        return self._rotation.window(most, sorted(places, key=places.__getitem__)[: most // 2])

    def _in_order(
        self, queues: list[ShapeQueue], exact_turns: int
    ) -> Iterator[tuple[QueueKey, Demand]]:
        """One owner's demands. The first few stop where the shape or the priority changes."""
        # Of each shape queue: its first key not yet declared, the groups before that, its turns.
        heads = [(queue.keys.first, 0, 0, queue) for queue in queues]
        heapq.heapify(heads)
        while heads:
            key, start, turn, queue = heapq.heappop(heads)
            end = queue.keys.total
            if exact_turns:
                exact_turns -= 1
                lower_priority = (key[0] + 1, 0, 0)
                stop = min(lower_priority, heads[0][0]) if heads else lower_priority
                end = queue.keys.before(stop)
            yield key, _demand(queue, self._role, turn, end - start, priority=-key[0])
            if end < queue.keys.total:
                heapq.heappush(heads, (queue.keys.first_from(stop), end, turn + 1, queue))


def _first_key(queue: ShapeQueue) -> QueueKey:
    return queue.keys.first


def _queue_id(demand_class: DemandClass) -> str:
    """The id hashes the request alone, so an offer that outlives its queue means the same."""
    return hashlib.sha256(repr(demand_class).encode()).hexdigest()[:12]
