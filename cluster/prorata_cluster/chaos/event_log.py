"""What tasks and frameworks write down as they go. None of it comes from the master.

Everyone appends lines to one file: the time, a word for what happened, and its details.
"""

import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from prorata_core.disk import opened


class Entry(NamedTuple):
    time: float
    what: str
    details: tuple[str, ...]


class EventLog:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._entries: list[Entry] = []
        self._bytes_read = 0

    def append(self, lines: Iterable[str]) -> None:
        """Append the lines in one write, so that a kill leaves all of them or none."""
        with opened(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT) as file:
            os.write(file, "".join(lines).encode())

    def entries(self) -> list[Entry]:
        if self.path.exists():
            with self.path.open("rb") as file:
                file.seek(self._bytes_read)
                whole_lines, newline, _ = file.read().rpartition(b"\n")
            self._bytes_read += len(whole_lines + newline)
            for written, what, *details in map(str.split, whole_lines.decode().splitlines()):
                self._entries.append(Entry(float(written), what, tuple(details)))
        return self._entries

    def first(self, since: float, what: str, *details: str) -> float | None:
        """When an entry with all these details was first made after `since`."""
        times = (
            entry.time
            for entry in self.entries()
            if entry.time > since and entry.what == what and set(details) <= set(entry.details)
        )
        return min(times, default=None)


def line(what: str, *details: object) -> str:
    return f"{time.time()} {what} {' '.join(map(str, details))}\n"
