"""Making the bookings fit again after the plan has lost capacity.

Each occurrence is moved or dropped on its own, so that one bad day does not end a series.
"""

import heapq
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from prorata_core.errors import OverLimit
from prorata_master.plan.draft import Draft
from prorata_master.plan.model import Booking, Slot
from prorata_master.plan.resume import resume, retake
from prorata_master.plan.timetable import Timetable
from prorata_master.plan.windows import Window, window_of

# At most this many bookings are asked to move so that another need not be dropped.
_NEIGHBOURS = 32

Slots = tuple[Slot, ...]


class _Occurrence(NamedTuple):
    """Occurrences sort by their claim to stay: the highest priority first, then the oldest."""

    negated_priority: int
    sequence: int
    number: int
    name: str


def replan(
    table: Timetable, bookings: Mapping[str, Booking], now: int
) -> dict[str, dict[int, Slots]]:
    """New slots by booking and occurrence, for those that change. A dropped one has none.

    The table is left as it was.
    """
    replanner = _Replanner(table, bookings, now)
    replanner.run()
    return replanner.roll_back()


class _Replanner:
    def __init__(self, table: Timetable, bookings: Mapping[str, Booking], now: int) -> None:
        self._table = table
        self._bookings = bookings
        self._now = now
        # For every occurrence that has been lifted: what the table has for it now.
        self._assigned: dict[_Occurrence, Slots] = {}

    def run(self) -> None:
        """Keep in place what still fits; move the rest; make room at the cost of the lowest."""
        affected = self._owners_of(self._table.overbooked(self._now))
        for occurrence in affected:
            self._assign(occurrence, ())
        waiting = [occurrence for occurrence in affected if not self._restore(occurrence)]
        while waiting:
            occurrence = heapq.heappop(waiting)
            if not self._find_room(occurrence) and not self._move_neighbours(occurrence):
                for evicted in self._evict_for(occurrence):
                    heapq.heappush(waiting, evicted)

    def roll_back(self) -> dict[str, dict[int, Slots]]:
        changes: dict[str, dict[int, Slots]] = {}
        for occurrence, slots in sorted(self._assigned.items()):
            if slots != self._original(occurrence):
                changes.setdefault(occurrence.name, {})[occurrence.number] = slots
                self._assign(occurrence, self._original(occurrence))
        return changes

    def _restore(self, occurrence: _Occurrence) -> bool:
        """Put it back exactly where it was, if it fits there."""
        table, slots = self._table, self._original(occurrence)
        self._assign(occurrence, slots)
        fits = all(
            slot.agent_id in table.capacity
            and table.load(slot.agent_id).peak(max(slot.start, self._now), slot.end)
            <= table.capacity[slot.agent_id]
            for slot in slots
            if slot.end > self._now
        )
        if not fits:
            self._assign(occurrence, ())
        return fits

    def _find_room(self, occurrence: _Occurrence) -> bool:
        """Place it where it was, or at its times on other agents, or anywhere in its window."""
        if self._restore(occurrence):
            return True
        slots, window = self._original(occurrence), self._window(occurrence)
        begun = [slot for slot in slots if slot.start <= self._now]
        definition, found = self._bookings[occurrence.name].definition, Slots()
        with suppress(OverLimit), Draft(self._table, definition, self._now) as draft:
            draft.select_occurrence(occurrence.number)
            if retake(draft, slots) or resume(draft, window, begun, pinned=False):
                found = draft.result()
        self._assign(occurrence, found)
        return bool(found)

    def _move_neighbours(self, occurrence: _Occurrence) -> bool:
        """Move others that have not begun, whatever their rank, if then all of them fit."""
        movable = [rival for rival in self._rivals(occurrence) if self._can_wait(rival)]
        before = {rival: self._slots(rival) for rival in movable[-_NEIGHBOURS:]}
        for rival in before:
            self._assign(rival, ())
        if before and all(map(self._find_room, [occurrence, *before])):
            return True
        for other, slots in [(occurrence, ()), *before.items()]:
            self._assign(other, slots)
        return False

    def _evict_for(self, occurrence: _Occurrence) -> list[_Occurrence]:
        """Lift those that rank lower, the lowest first, until it fits. They get their own turn."""
        lower = [rival for rival in self._rivals(occurrence) if rival > occurrence]
        evicted: list[_Occurrence] = []
        while lower:
            for _ in range(min(len(lower), max(1, len(evicted)))):
                evicted.append(lower.pop())
                self._assign(evicted[-1], ())
            if self._find_room(occurrence):
                break
        return evicted

    def _can_wait(self, occurrence: _Occurrence) -> bool:
        slots, window = self._slots(occurrence), self._window(occurrence)
        has_slack = any((slot.start, slot.end) != (window.start, window.end) for slot in slots)
        return slots[0].start > self._now and (has_slack or len(self._table.capacity) > 1)

    def _rivals(self, occurrence: _Occurrence) -> list[_Occurrence]:
        window = self._window(occurrence)
        return self._owners_of(self._table.overlapping(max(window.start, self._now), window.end))

    def _owners_of(self, slots: Iterable[Slot]) -> list[_Occurrence]:
        found = {(slot.booking, slot.occurrence) for slot in slots}
        return sorted(
            _Occurrence(-booking.definition.priority, booking.sequence, number, name)
            for name, number in found
            for booking in [self._bookings[name]]
        )

    def _window(self, occurrence: _Occurrence) -> Window:
        return window_of(self._bookings[occurrence.name].definition, occurrence.number)

    def _original(self, occurrence: _Occurrence) -> Slots:
        slots = self._bookings[occurrence.name].slots
        return tuple(slot for slot in slots if slot.occurrence == occurrence.number)

    def _slots(self, occurrence: _Occurrence) -> Slots:
        return (
            self._assigned[occurrence]
            if occurrence in self._assigned
            else self._original(occurrence)
        )

    def _assign(self, occurrence: _Occurrence, slots: Slots) -> None:
        self._table.remove(self._slots(occurrence))
        self._table.add(slots)
        self._assigned[occurrence] = slots
