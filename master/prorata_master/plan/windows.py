"""The windows of a booking: one, or one for each occurrence.

Those of a series follow the local clock at both ends, so series that do not overlap by that clock
never overlap. The price is that a window is longer or shorter on the day that the clocks change.
"""

from bisect import bisect_left
from dataclasses import replace
from datetime import datetime, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

from prorata_master.plan.model import Definition, Recurrence, Stage

PERIOD_DAYS = {"daily": 1, "weekly": 7}


class Window(NamedTuple):
    occurrence: int
    start: int
    end: int
    """This equals `start` if the clocks skip the whole window."""


def window_of(definition: Definition, occurrence: int) -> Window:
    recurrence = definition.recurrence
    if not recurrence:
        return Window(occurrence, definition.start, definition.deadline)
    first = datetime.fromtimestamp(definition.start, ZoneInfo(recurrence.time_zone))
    # Python adds to a local time by the clock's face, and takes the first of a repeated time.
    opens = first + timedelta(days=occurrence * PERIOD_DAYS[recurrence.period])
    closes = opens + timedelta(seconds=definition.window_seconds)
    if not occurrence:
        opens, closes = first, closes.replace(fold=first.fold)
    return Window(occurrence, _reached_at(opens), _reached_at(closes))


def windows_of(definition: Definition) -> list[Window]:
    times = definition.recurrence.times if definition.recurrence else 1
    return [window_of(definition, occurrence) for occurrence in range(times)]


def stages_of(definition: Definition, occurrence: int) -> tuple[Stage, ...]:
    """What fills the usual window fills this one too, and what would stick out of it is cut."""
    stages, usual = definition.stages, definition.window_seconds
    window = window_of(definition, occurrence)
    length = window.end - window.start
    if length in (0, usual):
        return stages
    durations = [stage.duration_seconds for stage in stages]
    if not definition.is_ordered:
        durations = [length if d == usual else min(d, length) for d in durations]
    elif (total := sum(durations)) == usual or total > length:
        durations = [max(1, d * length // total) for d in durations]
        longest = durations.index(max(durations))
        durations[longest] = max(1, durations[longest] + length - sum(durations))
    return tuple(replace(s, duration_seconds=d) for s, d in zip(stages, durations, strict=True))


def clock_change(recurrence: Recurrence | None, start: int, end: int) -> int:
    """How many seconds a series' clocks go forward between two times. Negative is back."""
    if not recurrence:
        return 0
    zone = ZoneInfo(recurrence.time_zone)
    by_the_clock = datetime.fromtimestamp(end, zone) - datetime.fromtimestamp(start, zone)
    return round(by_the_clock.total_seconds()) - (end - start)


def _reached_at(local: datetime) -> int:
    """When the clocks show a time or, if they skip it, when they jump over it."""
    by_old_offset, by_new_offset = (int(local.replace(fold=fold).timestamp()) for fold in (0, 1))
    if by_old_offset <= by_new_offset:
        return int(local.timestamp())
    around = range(by_new_offset, by_old_offset + 1)
    return around[bisect_left(around, local, key=lambda t: datetime.fromtimestamp(t, local.tzinfo))]
