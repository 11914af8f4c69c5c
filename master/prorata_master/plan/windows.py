"""The windows of a booking: one, or one for each occurrence."""

from datetime import datetime, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

from prorata_master.plan.model import Definition

PERIOD_DAYS = {"daily": 1, "weekly": 7}


class Window(NamedTuple):
    occurrence: int
    start: int
    end: int


def window_of(definition: Definition, occurrence: int) -> Window:
    """Each opens at the first one's time of day in the booking's zone, and lasts as long.

    A time that the clocks skip is read by the old offset, so 02:30 becomes 03:30. Of a time that
    they repeat, the first is taken.
    """
    start = definition.start
    if occurrence and (recurrence := definition.recurrence):
        first = datetime.fromtimestamp(start, ZoneInfo(recurrence.time_zone))
        days = occurrence * PERIOD_DAYS[recurrence.period]
        start = int((first + timedelta(days=days)).replace(fold=0).timestamp())
    return Window(occurrence, start, start + definition.deadline - definition.start)


def windows_of(definition: Definition) -> list[Window]:
    times = definition.recurrence.times if definition.recurrence else 1
    return [window_of(definition, occurrence) for occurrence in range(times)]
