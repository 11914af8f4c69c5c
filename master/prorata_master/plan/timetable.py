"""One plan's agents, and the slots that are laid out on them."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from prorata_core.pieces import Pieces, finish
from prorata_core.resources import Quantities
from prorata_master.plan.model import FOREVER, Slot
from prorata_master.plan.resource_profile import ResourceProfile

_EMPTY = ResourceProfile()


class Timetable:
    """Records slots without judging them. No question costs more for slots at other times."""

    def __init__(self, capacity: Mapping[str, Quantities] | None = None) -> None:
        self.total = ResourceProfile()
        self._by_agent: defaultdict[str, ResourceProfile] = defaultdict(ResourceProfile)
        # Each list has slots of about one length, in order of start. So those that reach a given
        # time are found by bisection, however long some other slot may be.
        self._by_length: defaultdict[int, list[Slot]] = defaultdict(list)
        self.set_capacity(capacity or {})

    def set_capacity(self, capacity: Mapping[str, Quantities]) -> None:
        self.capacity = dict(capacity)
        self.total_capacity = Quantities.sum(capacity.values())
        self._when_idle: dict[Quantities, dict[str, int]] = {}

    def fork(self) -> Timetable:
        """A copy that can be changed while this one is read."""
        fork = Timetable()
        fork.capacity, fork.total_capacity = self.capacity, self.total_capacity
        fork.total = self.total.fork()
        fork._by_agent.update((agent_id, load.fork()) for agent_id, load in self._by_agent.items())
        fork._by_length.update((n, [*slots]) for n, slots in self._by_length.items())
        return fork

    def add(self, slots: Iterable[Slot]) -> Pieces[None]:
        for slot in slots:
            amount = slot.amount
            self.total.add(slot.start, slot.end, amount)
            self._by_agent[slot.agent_id].add(slot.start, slot.end, amount)
            insort(self._by_length[_length_class(slot)], slot)
            yield

    def remove(self, slots: Iterable[Slot]) -> Pieces[None]:
        for slot in slots:
            amount = slot.amount
            self.total.subtract(slot.start, slot.end, amount)
            self._by_agent[slot.agent_id].subtract(slot.start, slot.end, amount)
            if not self._by_agent[slot.agent_id]:
                del self._by_agent[slot.agent_id]
            peers = self._by_length[_length_class(slot)]
            del peers[bisect_left(peers, slot)]
            yield

    def load(self, agent_id: str) -> ResourceProfile:
        return self._by_agent.get(agent_id, _EMPTY)

    def room_for(self, shape: Quantities, start: int, end: int) -> dict[str, int]:
        """How many of `shape` each agent has room for throughout the interval, if for any."""
        if shape not in self._when_idle:
            counts = ((agent_id, size // shape) for agent_id, size in self.capacity.items())
            self._when_idle[shape] = {agent_id: count for agent_id, count in counts if count}
        room = dict(self._when_idle[shape])
        for agent_id, load in self._by_agent.items():
            if agent_id in room and (peak := load.peak(start, end)):
                room[agent_id] = (self.capacity[agent_id] - peak) // shape
                if not room[agent_id]:
                    del room[agent_id]
        return room

    def overlapping(self, start: int, end: int) -> Iterator[Slot]:
        for length_class, slots in self._by_length.items():
            first = bisect_left(slots, (start - (1 << length_class),))
            last = bisect_left(slots, (end,))
            yield from (slot for slot in slots[first:last] if slot.end > start)

    def overbooked(self, now: int) -> Pieces[set[Slot]]:
        """The slots on agents that, at some time from `now`, have more booked than they hold."""
        found: set[Slot] = set()
        for agent_id, load in self._by_agent.items():
            capacity = self.capacity.get(agent_id, Quantities())
            for start, end, level in load.segments(now, FOREVER):
                if not level <= capacity:
                    found.update(s for s in self.overlapping(start, end) if s.agent_id == agent_id)
                    yield
            yield
        return found

    def start_after(self, time: int) -> int:
        """When the first slot that begins after `time` does."""
        later = ((slots, bisect_left(slots, (time + 1,))) for slots in self._by_length.values())
        return min((slots[i].start for slots, i in later if i < len(slots)), default=FOREVER)

    def change_after(self, time: int) -> int:
        """When the load on any agent next changes."""
        return min((load.change_after(time) for load in self._by_agent.values()), default=FOREVER)

    def change_before(self, time: int) -> int:
        return max((load.change_before(time) for load in self._by_agent.values()), default=-FOREVER)

    def validate(self, slots: Iterable[Slot]) -> None:
        """Assert that it holds exactly `slots`."""
        expected = Timetable()
        finish(expected.add(slots))
        assert self.total == expected.total
        assert self._by_agent == expected._by_agent
        assert {n: peers for n, peers in self._by_length.items() if peers} == expected._by_length


def _length_class(slot: Slot) -> int:
    return (slot.end - slot.start).bit_length()
