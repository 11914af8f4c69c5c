"""What one framework has declared in one role."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from operator import attrgetter

from prorata_core.resources import Kind, Quantities, Resources
from prorata_master.allocator.model import Demand, TaskTerms
from prorata_master.allocator.state.amounts import (
    Amounts,
    Charge,
    Tally,
    accelerator_in,
    charge_for,
)

NOT_WAITING = sys.maxsize
OVERDUE_RUNS = 10
"""A demand is overdue beside one that came this many of the longest recent runs after it."""


class PendingDemand:
    """A demand, and how many of its tasks have not been launched."""

    __slots__ = ("count", "demand", "group", "place", "terms")

    def __init__(self, demand: Demand, place: int, group: DemandGroup) -> None:
        self.demand = demand
        self.count = demand.count
        self.place = place
        self.group = group
        self.terms = TaskTerms(demand.priority, demand.owner, demand.duration, demand.job)

    def __lt__(self, other: PendingDemand) -> bool:
        return self.place < other.place

    @property
    def arrival(self) -> float:
        return self.group.arrivals[self.demand.duration]

    def remaining(self) -> Demand:
        demand = self.demand
        return demand if self.count == demand.count else replace(demand, count=self.count)


class DemandGroup:
    """Demands that differ only in id, count, priority and duration.

    If the first cannot be placed none can, so a long backlog costs a cycle one attempt.
    """

    __slots__ = (
        "__weakref__", "_head", "_offered", "_rest", "accelerator", "arrivals", "by_id", "demand",
        "feasible", "is_new", "key", "one_charge", "one_task", "passed_since", "place", "shape",
        "shortest", "tolerances",
    )  # fmt: skip

    def __init__(self, key: Hashable, demand: Demand, offered: Tally) -> None:
        self.key = key
        self.demand = demand
        self.shape = demand.shape.milli
        self.accelerator = accelerator_in(self.shape)
        self.shortest = math.inf  # No demand of the group has a shorter duration.
        # Tasks of each duration have waited since then, whatever their demands are called.
        self.arrivals: dict[float | None, float] = {}
        self.is_new = True  # It has not been made an offer yet.
        self.passed_since: float | None = None  # It was first overtaken then, since it was served.
        self.one_task, self.one_charge = _one_task(demand.shape)
        self.by_id: dict[str, PendingDemand] = {}
        self.place = NOT_WAITING  # `heads` sets it to the first waiting demand's place.
        # For each mode, this has a layout of the pools and the `Aversion` tolerated in it.
        self.tolerances: dict[bool, tuple[int, int]] = {}
        # For each mode, this has a layout of the pools and whether a gang could ever fit in it.
        self.feasible: dict[bool, tuple[int, bool]] = {}
        self._offered = offered
        self._head: PendingDemand | None = None
        self._rest: Iterator[PendingDemand] | None = None

    def as_scalars(self, tasks: int) -> Resources:
        return _as_scalars(self.shape, tasks)

    def is_hopeless(self, layout: int) -> bool:
        """Whether it is known that it would not fit these pools even if they were empty."""
        return bool(self.feasible) and all(f == (layout, False) for f in self.feasible.values())

    def missing(self, pending: PendingDemand) -> int:
        """The demand's tasks that no offer covers, in whole gangs."""
        tasks = pending.count - self._offered.get(pending.demand.id, 0)
        return tasks - tasks % pending.demand.gang if tasks > 0 else 0

    def head(self) -> PendingDemand | None:
        """The first demand that is waiting. The search resumes there, until `rewind`."""
        if self._rest is None:
            self._rest = iter(self.by_id.values())
            self._head = next(self._rest, None)
        while self._head and not self.missing(self._head):
            self._head = next(self._rest, None)
        return self._head

    def first_within(self, seconds: float) -> PendingDemand | None:
        """The first waiting demand whose tasks end within this time."""
        for pending in self.by_id.values() if self.shortest <= seconds else ():
            if (pending.demand.duration or math.inf) <= seconds and self.missing(pending):
                return pending
        return None

    def rewind(self) -> None:
        """Search from the start, since the demands have changed or one may be waiting again."""
        self._head = self._rest = None

    def backlog(self, at_most: int) -> int:
        tasks = 0
        for pending in self.by_id.values():
            if (tasks := tasks + self.missing(pending)) >= at_most:
                return at_most
        return tasks


class Backlog:
    __slots__ = ("_offered", "_stamp", "by_id", "groups", "renewed")

    def __init__(self, stamp: Callable[[], float]) -> None:
        self._stamp = stamp
        self.by_id: dict[str, PendingDemand] = {}
        self.groups: dict[Hashable, DemandGroup] = {}
        # At the last declaration, these groups gained a demand that a hold may not bind.
        self.renewed: set[DemandGroup] = set()
        self._offered: Tally = {}

    def declare(self, demands: Sequence[Demand]) -> bool:
        """Replace the demands, and return whether they ask for anything new.

        A group that is declared again stays the same object, and keeps what is held for it.
        """
        grown = False
        known, old_groups = self.by_id, self.groups
        for group in old_groups.values():
            group.by_id, group.place, group.shortest = {}, NOT_WAITING, math.inf
            group.rewind()
        by_id: dict[str, PendingDemand] = {}
        self.groups, self.renewed = {}, set()
        for place, demand in enumerate(sorted(demands, key=lambda demand: -demand.priority)):
            if not demand.count:
                continue
            pending = known.get(demand.id)
            grown = grown or pending is None or demand.count > pending.count
            if pending and pending.demand is demand:
                pending.count, pending.place, group = (demand.count, place, pending.group)
            else:
                key = _group_key(demand)
                group = (
                    self.groups.get(key)
                    or old_groups.get(key)
                    or DemandGroup(key, demand, self._offered)
                )
                known_terms = pending.terms if pending else None
                pending = PendingDemand(demand, place, group)
                if pending.terms != known_terms:
                    self.renewed.add(group)
            if demand.duration not in group.arrivals:
                group.arrivals[demand.duration] = self._stamp()
            if demand.duration and demand.duration < group.shortest:
                group.shortest = demand.duration
            if not group.by_id:
                self.groups[group.key] = group
            by_id[demand.id] = group.by_id[demand.id] = pending
        for group in self.groups.values():
            if len(group.arrivals) > 1:
                durations = (pending.demand.duration for pending in group.by_id.values())
                group.arrivals = {duration: group.arrivals[duration] for duration in durations}
        self.by_id = {demand.id: by_id[demand.id] for demand in demands if demand.count}
        return grown

    def demands(self) -> list[Demand]:
        return [pending.remaining() for pending in self.by_id.values()]

    def heads(self) -> list[PendingDemand]:
        """The first waiting demand of each group, in the order in which to serve them."""
        heads = []
        for group in self.groups.values():
            head = group.head()
            group.place = head.place if head else NOT_WAITING
            if head:
                heads.append(head)
        return sorted(heads, key=attrgetter("place")) if len(heads) > 1 else heads

    def offered(self, demand_id: str, tasks: int) -> None:
        if offered := self._offered.pop(demand_id, 0) + tasks:
            self._offered[demand_id] = offered
        if tasks < 0 and (pending := self.by_id.get(demand_id)):
            pending.group.rewind()

    def launched(self, demand_id: str, tasks: int = 1) -> None:
        if pending := self.by_id.get(demand_id):
            pending.count -= min(tasks, pending.count)
            # Like tasks share an age. A launch takes off it by its length, so tiny ones keep it.
            duration = pending.demand.duration
            younger = pending.arrival + tasks * OVERDUE_RUNS * (duration or math.inf)
            pending.group.arrivals[duration] = min(younger, self._stamp())
            if not pending.count:
                del self.by_id[demand_id], pending.group.by_id[demand_id]
                pending.group.rewind()
                if not pending.group.by_id:
                    pending.group.place = NOT_WAITING
                    del self.groups[pending.group.key]


def _as_scalars(shape: Amounts, tasks: int) -> Resources:
    return Resources({Kind(name): amount * tasks for name, amount in shape.items()})


@lru_cache(maxsize=1024)
def _one_task(shape: Quantities) -> tuple[Resources, Charge]:
    """Groups of one shape share these, and so all that is worked out from them."""
    resources = _as_scalars(shape.milli, 1)
    return resources, charge_for(resources)


def _group_key(demand: Demand) -> Hashable:
    return (
        demand.shape,
        demand.gang,
        demand.revocable,
        demand.constraints,
        demand.agent_id,
        demand.volumes,
        demand.owner,
        demand.avoid,
        demand.retry,
        demand.same,
        demand.spread,
        demand.job,
    )
