"""Making the bookings fit again after the plan has lost capacity.

Each occurrence is moved or dropped on its own, so that one bad day does not end a series.
"""

import heapq
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from prorata_core.errors import OverLimit
from prorata_core.pieces import Pieces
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
) -> Pieces[dict[str, dict[int, Slots]]]:
    """New slots by booking and occurrence, for those that change. A dropped one has none."""
    replanner = _Replanner(table.fork(), bookings, now)
    yield from replanner.run()
    return (yield from replanner.changes())


class _Replanner:
    def __init__(self, table: Timetable, bookings: Mapping[str, Booking], now: int) -> None:
        self._table = table
        self._bookings = bookings
        self._now = now
        # For every occurrence that has been lifted: what the table has for it now.
        self._assigned: dict[_Occurrence, Slots] = {}
        self._originals: dict[str, dict[int, list[Slot]]] = {}

    def run(self) -> Pieces[None]:
        """Keep in place what still fits; move the rest; make room at the cost of the lowest."""
        affected = self._owners_of((yield from self._table.overbooked(self._now)))
        for occurrence in affected:
            yield from self._assign(occurrence, ())
        waiting = []
        for occurrence in affected:
            if not (yield from self._restore(occurrence)):
                waiting.append(occurrence)
        while waiting:
            occurrence = heapq.heappop(waiting)
            if (yield from self._find_room(occurrence)):
                continue
            if not (yield from self._move_neighbours(occurrence)):
                for evicted in (yield from self._evict_for(occurrence)):
                    heapq.heappush(waiting, evicted)

    def changes(self) -> Pieces[dict[str, dict[int, Slots]]]:
        changes: dict[str, dict[int, Slots]] = {}
        for occurrence in sorted(self._assigned):
            if (slots := self._assigned[occurrence]) != self._original(occurrence):
                changes.setdefault(occurrence.name, {})[occurrence.number] = slots
            yield
        return changes

    def _restore(self, occurrence: _Occurrence) -> Pieces[bool]:
        """Put it back exactly where it was, if it fits there."""
        table, slots = self._table, self._original(occurrence)
        if any(slot.end > self._now and slot.agent_id not in table.capacity for slot in slots):
            return False
        yield from self._assign(occurrence, slots)
        fits = all(
            table.load(slot.agent_id).peak(max(slot.start, self._now), slot.end)
            <= table.capacity[slot.agent_id]
            for slot in slots
            if slot.end > self._now
        )
        if not fits:
            yield from self._assign(occurrence, ())
        return fits

    def _find_room(self, occurrence: _Occurrence) -> Pieces[bool]:
        """Place it where it was, or at its times on other agents, or anywhere in its window."""
        if (yield from self._restore(occurrence)):
            return True
        slots, window = self._original(occurrence), self._window(occurrence)
        begun = [slot for slot in slots if slot.start <= self._now]
        draft = Draft(self._table, self._bookings[occurrence.name].definition, self._now)
        draft.select_occurrence(occurrence.number)
        found = Slots()
        with suppress(OverLimit):
            keeps_times = yield from retake(draft, slots)
            if keeps_times or (yield from resume(draft, window, begun, pinned=False)):
                found = yield from draft.result()
        yield from draft.undo_to(0)
        yield from self._assign(occurrence, found)
        return bool(found)

    def _move_neighbours(self, occurrence: _Occurrence) -> Pieces[bool]:
        """Move others that have not begun, whatever their rank, if then all of them fit."""
        movable = filter(self._can_wait, reversed(self._rivals(occurrence)))
        before = {rival: self._slots(rival) for rival in sorted(islice(movable, _NEIGHBOURS))}
        if not before:
            return False
        for rival in before:
            yield from self._assign(rival, ())
        for each in (occurrence, *before):
            if not (yield from self._find_room(each)):
                break
        else:
            return True
        for other, slots in [(occurrence, ()), *before.items()]:
            yield from self._assign(other, slots)
        return False

    def _evict_for(self, occurrence: _Occurrence) -> Pieces[list[_Occurrence]]:
        """Lift those that rank lower, the lowest first, until it fits. They get their own turn."""
        lower = [rival for rival in self._rivals(occurrence) if rival > occurrence]
        evicted: list[_Occurrence] = []
        while lower:
            for _ in range(min(len(lower), max(1, len(evicted)))):
                evicted.append(lower.pop())
                yield from self._assign(evicted[-1], ())
            if (yield from self._find_room(occurrence)):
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
        if occurrence.name not in self._originals:
            by_number = self._originals[occurrence.name] = {}
            for slot in self._bookings[occurrence.name].slots:
                by_number.setdefault(slot.occurrence, []).append(slot)
        return tuple(self._originals[occurrence.name][occurrence.number])

    def _slots(self, occurrence: _Occurrence) -> Slots:
        return (
            self._assigned[occurrence]
            if occurrence in self._assigned
            else self._original(occurrence)
        )

    def _assign(self, occurrence: _Occurrence, slots: Slots) -> Pieces[None]:
        yield from self._table.remove(self._slots(occurrence))
        yield from self._table.add(slots)
        self._assigned[occurrence] = slots
