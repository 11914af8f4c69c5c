"""What one framework has declared in one role."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from prorata_core.resources import Kind, Resources
from prorata_master.allocator.model import Demand
from prorata_master.allocator.state.amounts import Tally, add

NOT_WAITING = sys.maxsize

Size = frozenset[tuple[str, int]]


class Want:
    """A demand, and how many of its tasks have not been launched."""

    __slots__ = ("count", "demand", "place", "queue")

    def __init__(self, demand: Demand, place: int, queue: Queue) -> None:
        self.demand = demand
        self.count = demand.count
        self.place = place
        self.queue = queue

    def remaining(self) -> Demand:
        demand = self.demand
        return demand if self.count == demand.count else replace(demand, count=self.count)


class Queue:
    """Demands that differ only in id, count and priority.

    If the first cannot be placed none can, so a long backlog costs a cycle one attempt.
    """

    __slots__ = (
        "_head", "_offered", "_rest",
        "demand", "key", "one_task", "place", "shape", "size", "tolerances", "wants",
    )  # fmt: skip

    def __init__(self, key: Hashable, demand: Demand, offered: Tally) -> None:
        self.key = key
        self.demand = demand
        self.shape = demand.shape.milli
        self.size = frozenset(self.shape.items())  # the shape, as a key that is quick to look up
        self.one_task = self.as_scalars(1)
        self.wants: dict[str, Want] = {}
        self.place = NOT_WAITING  # that of its first waiting demand, as of the last `heads`
        # By whether it borrows: a layout of the pools, and the `Aversion` it puts up with there.
        self.tolerances: dict[bool, tuple[int, int]] = {}
        self._offered = offered
        self._head: Want | None = None
        self._rest: Iterator[Want] | None = None

    def as_scalars(self, tasks: int) -> Resources:
        return Resources({Kind(name): amount * tasks for name, amount in self.shape.items()})

    def missing(self, want: Want) -> int:
        """Its tasks that no offer covers, in whole gangs."""
        tasks = want.count - self._offered.get(want.demand.id, 0)
        return tasks - tasks % want.demand.gang if tasks > 0 else 0

    def head(self) -> Want | None:
        """The first that is waiting. It goes on from the last answer, until `rewind`."""
        if self._rest is None:
            self._rest = iter(self.wants.values())
            self._head = next(self._rest, None)
        while self._head and not self.missing(self._head):
            self._head = next(self._rest, None)
        return self._head

    def rewind(self) -> None:
        """`wants` has changed, or one of them may be waiting again."""
        self._head = self._rest = None

    def backlog(self, at_most: int) -> int:
        tasks = 0
        for want in self.wants.values():
            if (tasks := tasks + self.missing(want)) >= at_most:
                return at_most
        return tasks


class Backlog:
    __slots__ = ("_offered", "queues", "wants")

    def __init__(self) -> None:
        self.wants: dict[str, Want] = {}
        self.queues: dict[Hashable, Queue] = {}
        self._offered: Tally = {}

    def declare(self, demands: Sequence[Demand]) -> bool:
        """Returns whether it asks for anything new.

        A queue that is declared again stays the same object, and keeps what is held for it.
        """
        grown = False
        known, old_queues = self.wants, self.queues
        for queue in old_queues.values():
            queue.wants, queue.place = {}, NOT_WAITING
            queue.rewind()
        wants: dict[str, Want] = {}
        self.queues = {}
        for place, demand in enumerate(sorted(demands, key=lambda demand: -demand.priority)):
            if not demand.count:
                continue
            want = known.get(demand.id)
            grown = grown or want is None or demand.count > want.count
            if want and want.demand is demand:
                want.count, want.place, queue = demand.count, place, want.queue
            else:
                key = _likeness(demand)
                queue = (
                    self.queues.get(key) or old_queues.get(key) or Queue(key, demand, self._offered)
                )
                want = Want(demand, place, queue)
            if not queue.wants:
                self.queues[queue.key] = queue
            wants[demand.id] = queue.wants[demand.id] = want
        self.wants = {demand.id: wants[demand.id] for demand in demands if demand.count}
        return grown

    def demands(self) -> list[Demand]:
        return [want.remaining() for want in self.wants.values()]

    def heads(self) -> list[Want]:
        """The first waiting demand of each queue, in the order in which to serve them."""
        heads = []
        for queue in self.queues.values():
            head = queue.head()
            queue.place = head.place if head else NOT_WAITING
            if head:
                heads.append(head)
        return sorted(heads, key=lambda want: want.place) if len(heads) > 1 else heads

    def offered(self, demand_id: str, tasks: int) -> None:
        add(self._offered, {demand_id: tasks})
        if tasks < 0 and (want := self.wants.get(demand_id)):
            want.queue.rewind()

    def launched(self, demand_id: str) -> None:
        if want := self.wants.get(demand_id):
            want.count -= 1
            if not want.count:
                del self.wants[demand_id], want.queue.wants[demand_id]
                want.queue.rewind()
                if not want.queue.wants:
                    want.queue.place = NOT_WAITING
                    del self.queues[want.queue.key]


def _likeness(demand: Demand) -> Hashable:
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
    )
