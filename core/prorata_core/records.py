"""What pure code hands to a store."""

from typing import Any, NamedTuple

RecordKey = tuple[str, str]
"""The kind of a record, and its id."""
Record = dict[str, Any]
"""Anything that msgpack can hold. Tuples come back as lists."""

_SERIES = "rows/"
_MICROSECONDS = 1_000_000
_LATEST_SECONDS = 1e10


class Row(NamedTuple):
    """An entry of a series, such as a log. Rows are read by time, and never loaded all at once."""

    id: str
    """Ids sort as their rows do: by time, and then by name."""
    record: Record

    @property
    def at(self) -> float:
        return int(self.id.partition("/")[0]) / _MICROSECONDS


def row_key(series: str, at: float, name: str) -> RecordKey:
    """A record written under this key is a row. `name` tells the rows of one moment apart."""
    return _SERIES + series, f"{round(min(max(at, 0), _LATEST_SECONDS) * _MICROSECONDS):017}/{name}"


def is_row(key: RecordKey) -> bool:
    return key[0].startswith(_SERIES)
