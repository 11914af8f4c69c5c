"""Isolation without cgroups: processes are known by a mark, and their memory is watched.

The mark is the value of RLIMIT_LOCKS, which Linux has not enforced since 2.4. Unlike a session, a
parent or a variable, it comes through setsid, a double fork and `env -i` alike.
"""

import os
import resource
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count

from prorata_agent.supervisor.isolation import Cell

_RLIMIT_LOCKS = 10
_SERIAL_BITS = 32
_PAGE_BYTES = resource.getpagesize()
# Within these, a tree's pids can only be the few that were given out since its first.
_YOUNG_SECONDS = 0.5
_FEW_PIDS = 256


class Watching:
    name = "memory watched, no cgroups"

    def __init__(self, family: int) -> None:
        """`family`, of 30 bits, tells this work directory's marks from any other's."""
        self.cpu_cap = False
        self.cells: dict[int, _MarkedCell] = {}
        self._family = family
        self._serials = count(1)

    def open_cell(self) -> Cell:
        mark = self._family << _SERIAL_BITS | next(self._serials) % (1 << _SERIAL_BITS)
        cell = self.cells[mark] = _MarkedCell(self, mark)
        return cell

    def patrol(self) -> None:
        limited = {mark: cell for mark, cell in self.cells.items() if cell.memory_bytes}
        trees: dict[int, list[int]] = {}
        for pid, mark in _marks(_all_pids()) if limited else ():
            if mark in limited:
                trees.setdefault(mark, []).append(pid)
        for mark, pids in trees.items():
            cell = limited[mark]
            # The cheap measure counts shared pages once per process, so it can only acquit.
            if sum(map(_resident_bytes, pids)) > cell.memory_bytes:
                cell.over_limit |= sum(map(_proportional_bytes, pids)) > cell.memory_bytes

    def leftovers(self) -> list[int]:
        marked = (pid for pid, mark in _marks(_all_pids()) if mark >> _SERIAL_BITS == self._family)
        return [pid for pid in marked if _resident_bytes(pid)]  # a zombie has no memory

    def close(self) -> None:
        pass


class _MarkedCell:
    def __init__(self, owner: Watching, mark: int) -> None:
        self.memory_bytes = 0
        self.over_limit = False
        self._owner = owner
        self._mark = mark
        self._opened_at = time.monotonic()
        self._pid_before = _last_pid()

    @contextmanager
    def entered(self) -> Iterator[None]:
        own = resource.getrlimit(_RLIMIT_LOCKS)
        resource.setrlimit(_RLIMIT_LOCKS, (self._mark, own[1]))
        try:
            yield
        finally:
            resource.setrlimit(_RLIMIT_LOCKS, own)

    def limit(self, millicpus: int, memory_bytes: int) -> None:
        self.memory_bytes = memory_bytes

    def members(self) -> list[int]:
        """Orphans stay as zombies until the supervisor reaps them, so no fork slips past."""
        recent = range(self._pid_before + 1, _last_pid() + 1)
        young = time.monotonic() - self._opened_at < _YOUNG_SECONDS
        if young and 0 < len(recent) <= _FEW_PIDS and not self._among(recent):
            return []
        return self._among(_all_pids())

    def was_out_of_memory(self) -> bool:
        return self.over_limit

    def close(self) -> None:
        del self._owner.cells[self._mark]

    def _among(self, pids: Iterable[int]) -> list[int]:
        return [pid for pid, mark in _marks(pids) if mark == self._mark]


def _marks(pids: Iterable[int]) -> Iterator[tuple[int, int]]:
    for pid in pids:
        try:
            yield pid, resource.prlimit(pid, _RLIMIT_LOCKS)[0]
        except (ProcessLookupError, PermissionError):
            continue


def _all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def _last_pid() -> int:
    # Where /proc is emulated this may stand still, which leads to a full scan.
    return int(_read("/proc/loadavg").rpartition(b" ")[2] or 0)


def _resident_bytes(pid: int) -> int:
    fields = _read(f"/proc/{pid}/statm").split()
    return int(fields[1]) * _PAGE_BYTES if fields else 0


def _proportional_bytes(pid: int) -> int:
    """Its share of the pages that the kernel could not simply drop."""
    lines = _read(f"/proc/{pid}/smaps_rollup").splitlines()
    counted = (line for line in lines if line.startswith((b"Pss_Anon:", b"Pss_Shmem:")))
    return sum(int(line.split()[1]) for line in counted) << 10


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(4096)
    except OSError:
        return b""
