"""Where in its window a booking goes: the four combinations, under the three placements."""

import heapq
from collections.abc import Mapping
from dataclasses import dataclass

from prorata_core.pieces import Pieces
from prorata_master.plan.draft import Draft
from prorata_master.plan.model import FOREVER, Placement

# Spread chooses among at most this many evenly spaced starts, and as many changes of load.
_SPREAD_STARTS = 128

Counts = Mapping[int, int]
"""Tasks to place, by the index of their stage, in the stages' order."""


def place(draft: Draft, counts: Counts, start: int, end: int, placement: Placement) -> Pieces[bool]:
    """Add all of `counts` to the draft within the interval, or nothing."""
    mark = len(draft.slots)
    if draft.definition.combination == "any":
        attempts = [{stage: count} for stage, count in counts.items()]
    elif draft.definition.combination == "all":
        attempts = _orders_to_try(counts)
    else:
        attempts = [dict(counts)]
    # A placement is a preference: it must not cost a booking its place.
    fallbacks: list[Placement] = [placement, "earliest", "latest"]
    for attempt in attempts:
        for choice in dict.fromkeys(fallbacks):
            if (yield from _place_as(choice, draft, attempt, start, end)):
                return True
            yield from draft.undo_to(mark)
    return not counts


def _orders_to_try(counts: Counts) -> list[dict[int, int]]:
    """Independent stages can block one another, so each gets a turn at choosing first."""
    items = list(counts.items())
    return [dict(items[i:] + items[:i]) for i in range(min(len(items), 4))]


def _place_as(
    placement: Placement, draft: Draft, counts: Counts, start: int, end: int
) -> Pieces[bool]:
    combination = draft.definition.combination
    if placement == "spread":
        return combination != "order_no_gap" and (
            yield from _spread_stages(draft, counts, start, end)
        )
    sweep = _Sweep(draft, backwards=placement == "latest")
    stages = list(counts.items())
    if sweep.backwards:
        start, end = -end, -start
        stages.reverse()
    if combination == "order_no_gap":
        return (yield from sweep.without_gaps(stages, start, end))
    for stage, count in stages:
        waves = yield from sweep.waves(stage, count, start, end)
        if not waves:
            return False
        if combination == "order":
            start = waves[-1][1]
    return True


@dataclass(frozen=True, slots=True)
class _Sweep:
    """Takes room as early as it can. Backwards, its times are negated, which makes that latest."""

    draft: Draft
    backwards: bool

    def waves(self, stage: int, count: int, start: int, end: int) -> Pieces[list[tuple[int, int]]]:
        """The intervals in which it placed all `count` tasks; none if it could not."""
        draft = self.draft
        duration = draft.definition.stages[stage].duration_seconds
        waves = []
        while start + duration <= end:
            begins = -start - duration if self.backwards else start
            if taken := (yield from draft.take(stage, begins, count)):
                waves.append((start, start + duration))
                count -= taken
                if not count:
                    return waves
            # Until the load changes, a later start can only meet more of it.
            if self.backwards:
                start = -draft.change_before(-start)
            else:
                start = draft.earliest_start(stage, max(draft.now, draft.change_after(start)), end)
        return []

    def without_gaps(self, stages: list[tuple[int, int]], start: int, end: int) -> Pieces[bool]:
        """Whenever a wave has to wait, begin again later by that wait."""
        mark = len(self.draft.slots)
        while (wait := (yield from self._first_wait(stages, start, end))) not in (0, FOREVER):
            yield from self.draft.undo_to(mark)
            start += wait
        return wait == 0

    def _first_wait(self, stages: list[tuple[int, int]], start: int, end: int) -> Pieces[int]:
        for stage, count in stages:
            waves = yield from self.waves(stage, count, start, end)
            if not waves:
                return FOREVER
            for begins, ends in waves:
                if begins > start:
                    return begins - start
                start = ends
        return 0


def _spread_stages(draft: Draft, counts: Counts, start: int, end: int) -> Pieces[bool]:
    """Stages in order each get a part of the window, in proportion to their duration."""
    if not draft.definition.is_ordered:
        for stage, count in counts.items():
            if not (yield from _spread(draft, stage, count, start, end)):
                return False
        return True
    durations = {stage: draft.definition.stages[stage].duration_seconds for stage in counts}
    for stage, count in counts.items():
        part_end = start + (end - start) * durations[stage] // sum(durations.values())
        if not (yield from _spread(draft, stage, count, start, part_end)):
            return False
        start = part_end
        del durations[stage]
    return True


def _spread(draft: Draft, stage: int, count: int, start: int, end: int) -> Pieces[bool]:
    """Hand out gangs, a few at a time, to whichever start is then least loaded."""
    spec, table = draft.definition.stages[stage], draft.table

    def load_at(time: int) -> float:
        peak = table.total.peak(time, time + spec.duration_seconds)
        return max(peak[name] / max(1, table.total_capacity[name]) for name in spec.shape)

    starts = yield from _spread_starts(draft, spec.duration_seconds, start, end)
    portion = spec.gang * max(1, count // spec.gang // (4 * _SPREAD_STARTS))
    heap: list[tuple[float, int, int]] = []
    for rank, time in enumerate(starts):
        heapq.heappush(heap, (load_at(time), rank, time))
        yield
    while count and heap:
        yield
        known, rank, time = heapq.heappop(heap)
        if known == load_at(time):
            taken = yield from draft.take(stage, time, min(count, portion))
            if not taken:
                continue
            count -= taken
        heapq.heappush(heap, (load_at(time), rank, time))
    return not count


def _spread_starts(draft: Draft, duration: int, start: int, end: int) -> Pieces[list[int]]:
    """Starts that tile the window, and after them those at which the load changes."""
    last = end - duration
    starts = list(range(start, last + 1, max(duration, (last - start) // _SPREAD_STARTS)))
    for _ in range(_SPREAD_STARTS):
        start = draft.change_after(start)
        if start > last:
            break
        starts.append(start)
        yield
    return list(dict.fromkeys(starts))
