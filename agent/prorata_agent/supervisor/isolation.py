"""What holds a process tree together, and to its limits."""

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from typing import Protocol

LEAST_MEMORY_BYTES = 32 << 20
"""Smaller limits are raised to this: little more than a shell would start in less."""


class Cell(Protocol):
    """Whatever is spawned while it is entered stays in it, with all its descendants."""

    def entered(self) -> AbstractContextManager[None]: ...

    def limit(self, millicpus: int, memory_bytes: int) -> None:
        """0 means no limit."""

    def limit_processes(self, most: int) -> None:
        """Threads count too, and 0 means no limit."""

    def enclose(self, init_pid: int) -> None:
        """Its tree has namespaces, with this init and a /dev/shm of its own."""

    def nested(self) -> "Cell":
        """A new cell, whose use counts against this one's limits."""

    def members(self) -> list[int]: ...

    def fatal_peak_bytes(self) -> int:
        """The most memory that it was seen to use, if that was too much. Otherwise 0."""

    def reset(self) -> bool:
        """Make it ready for another tree, and say whether that worked. It must be empty."""

    def close(self) -> None: ...


class Isolation(Protocol):
    name: str
    cpu_cap: bool
    patrol_seconds: float

    def open_cell(self) -> Cell: ...

    def patrol(self) -> None:
        """Called every `patrol_seconds` while any tree is running."""

    def leftovers(self) -> list[int]:
        """Every process of this work directory's cells, an earlier supervisor's included."""

    def close(self) -> None: ...


def send_signal(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
