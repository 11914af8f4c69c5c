"""Slots on trial: packed onto agents, and taken out of the timetable again afterwards."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter

from prorata_core import limits
from prorata_core.errors import OverLimit
from prorata_core.pieces import Pieces
from prorata_master.plan.caps import CapViolation, OwnerUsage
from prorata_master.plan.model import Definition, Slot
from prorata_master.plan.timetable import Timetable
from prorata_master.plan.windows import stages_of


class Draft:
    """One booking takes room in a table that nobody else reads. `undo_to(0)` gives it back."""

    def __init__(
        self, table: Timetable, definition: Definition, now: int, usage: OwnerUsage | None = None
    ) -> None:
        self.table = table
        self._series = definition
        self.definition = definition
        """The booking's definition, with the durations of the selected occurrence."""
        self.now = now
        self.usage = usage
        self.occurrence = 0
        self.slots: list[Slot] = []

    def select_occurrence(self, occurrence: int) -> None:
        self.occurrence = occurrence
        if self._series.recurrence:
            self.definition = replace(self._series, stages=stages_of(self._series, occurrence))

    def take(
        self, stage: int, start: int, most: int, agents: Mapping[str, int] = {}
    ) -> Pieces[int]:
        """Take room at `start` for as many whole gangs as fit, up to `most` tasks.

        The counts in `agents` are served first. After them the fullest agents are, which keeps
        the large holes for large shapes.
        """
        spec = self.definition.stages[stage]
        end = start + spec.duration_seconds
        fits = self._fits(stage, max(start, self.now), end)
        yield
        taken = min(most, self._allowed(stage, start, end), sum(fits.values()))
        taken = left = taken - taken % spec.gang
        counts: Counter[str] = Counter()
        fullest_first = sorted(fits.items(), key=itemgetter(1, 0)) if taken else ()
        for agent_id, wanted in (*agents.items(), *fullest_first):
            if not left:
                break
            count = min(left, wanted, fits.get(agent_id, 0) - counts[agent_id])
            counts[agent_id] += count
            left -= count
        name = self.definition.name
        yield from self.add(
            Slot(start, end, name, self.occurrence, stage, agent_id, count, spec.shape)
            for agent_id, count in (+counts).items()
        )
        return taken

    def add(self, slots: Iterable[Slot]) -> Pieces[None]:
        """Take these very slots, whether or not there is room."""
        for slot in slots:
            if len(self.slots) >= limits.SLOTS_PER_BOOKING:
                raise OverLimit(
                    f"the booking would be split into over {limits.SLOTS_PER_BOOKING:,} slots; "
                    "book fewer and longer tasks, or fewer occurrences"
                )
            self.slots.append(slot)
            yield from self.table.add([slot])
            if self.usage:
                self.usage.held.add(slot.start, slot.end, slot.amount)

    def undo_to(self, mark: int) -> Pieces[None]:
        """Give back all but the first `mark` slots."""
        while len(self.slots) > mark:
            slot = self.slots.pop()
            yield from self.table.remove([slot])
            if self.usage:
                self.usage.held.subtract(slot.start, slot.end, slot.amount)

    def violation(self, slots: Sequence[Slot]) -> CapViolation | None:
        """How these of its slots pass the owner's average cap, if they do."""
        return self.usage.violation(slots, self._series.recurrence) if self.usage else None

    def result(self) -> Pieces[tuple[Slot, ...]]:
        """Its slots in order, with those that differ only in their number of tasks merged."""
        tasks: Counter[Slot] = Counter()
        for slot in self.slots:
            tasks[slot._replace(tasks=0)] += slot.tasks
            yield
        return tuple(sorted(slot._replace(tasks=count) for slot, count in tasks.items()))

    def earliest_start(self, stage: int, start: int, end: int) -> int:
        """Skip the starts at which the plan, even taken as one pool, has no room for a gang."""
        spec, capacity = self.definition.stages[stage], self.table.total_capacity
        ceiling = {name: capacity[name] - n * spec.gang for name, n in spec.shape.items()}
        return self.table.total.first_gap(start, end, spec.duration_seconds, ceiling)

    def change_after(self, time: int) -> int:
        """The next time at which there may be more room."""
        change = self.table.change_after(time)
        return min(change, self.usage.held.change_after(time)) if self.usage else change

    def change_before(self, time: int) -> int:
        change = self.table.change_before(time)
        return max(change, self.usage.held.change_before(time)) if self.usage else change

    def _allowed(self, stage: int, start: int, end: int) -> int:
        spec = self.definition.stages[stage]
        if not self.usage:
            return spec.count
        return self.usage.tasks_at_once(spec.shape, max(start, self.now), end)

    def _fits(self, stage: int, start: int, end: int) -> dict[str, int]:
        """How many tasks each agent has room for. If no gang can fit, none is asked."""
        spec, table = self.definition.stages[stage], self.table
        if (table.total_capacity - table.total.peak(start, end)) // spec.shape < spec.gang:
            return {}
        return table.room_for(spec.shape, start, end)
