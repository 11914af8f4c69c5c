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

    def members(self) -> list[int]: ...

    def was_out_of_memory(self) -> bool: ...

    def close(self) -> None:
        """It must be empty."""


class Isolation(Protocol):
    name: str
    cpu_cap: bool

    def open_cell(self) -> Cell: ...

    def patrol(self) -> None:
        """Called about twice a second while any cell is open."""

    def leftovers(self) -> list[int]:
        """Every process of this work directory's cells, an earlier supervisor's included."""

    def close(self) -> None: ...


def send_signal(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
