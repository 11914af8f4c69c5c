"""How attempts that have ended are laid out in the store.

A row is filed under the time at which its launch was sent, which every report of it agrees on.
So the rows of one attempt lie together, and a reader makes one of them. A long attempt is also
filed in a sparser series, where a reader finds it without going through all the short ones before
its window.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby

from prorata_core.records import Record, RecordKey, Row, row_key
from prorata_core.wire.accounting_pb2 import Attempt

ReadRows = Callable[[str, float, float], Iterable[Row]]

# Each series has the attempts that were written at least this long after their launch.
_SERIES = (("attempts", 0.0), ("attempts-hour", 3_600.0), ("attempts-week", 7 * 86_400.0))


def encode(attempt: Attempt) -> Record:
    return {"attempt": attempt.SerializeToString()}


def decode(record: Record) -> Attempt:
    return Attempt.FromString(record["attempt"])


def keys(attempt: Attempt, writer: str, now: float) -> list[RecordKey]:
    """`writer` tells this report of the attempt from any other."""
    name, age = f"{attempt.launch_id}/{writer}", max(now, attempt.ended_at) - sent_at(attempt)
    return [row_key(series, sent_at(attempt), name) for series, least in _SERIES if age >= least]


def sent_at(attempt: Attempt) -> float:
    return attempt.prefetched_at or attempt.launched_at


def position(launched_at: float) -> float:
    """The time under which a launch is filed."""
    return Row(row_key("", launched_at, "")[1], {}).at


def scan(read: ReadRows, since: float, until: float, cursor: float) -> Iterator[Attempt]:
    """Once each, in order, all that were launched from `cursor` on and may reach into a window."""
    longest = math.inf
    for series, least in reversed(_SERIES):
        low, high = max(cursor, since - longest), since - least if least else until
        if low < high:
            attempts = (decode(row.record) for row in read(series, low, high))
            for _, reports in groupby(attempts, lambda attempt: attempt.launch_id):
                yield merged(list(reports))
        longest = least


def merged(reports: list[Attempt]) -> Attempt:
    """An end that was seen beats one that was estimated. Only a master knows of later phases."""
    if len(reports) == 1:
        return reports[0]
    best = Attempt()
    best.CopyFrom(chosen := max(reports, key=_rank))
    phases = max((report.phases for report in (chosen, *reports)), key=len)
    del best.phases[:]
    best.phases.extend(phases)
    return best


def _rank(report: Attempt) -> tuple[bool, bool, float]:
    """The first report of a real end is the closest to it. An estimate can only be too early."""
    ended_at = report.ended_at if report.estimated else -report.ended_at
    return not report.estimated, report.outcome != "running", ended_at
