"""Isolation without cgroups: processes are known by a mark, and their memory is watched.

The mark is the value of RLIMIT_LOCKS, which Linux has not enforced since 2.4. Unlike a session, a
parent or a variable, it comes through setsid, a double fork and `env -i` alike.
"""

import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from prorata_agent.supervisor import procfs
from prorata_agent.supervisor.isolation import Cell
from prorata_agent.supervisor.shared_memory import Account, SharedMemory

_RLIMIT_LOCKS = 10
_SERIAL_BITS = 32
_MEASURE_SECONDS = 0.5
# However often shared memory moves, measuring takes no more than a quarter of the time.
_REST_PER_SECOND_MEASURED = 3


class Watching:
    name = "memory watched, no cgroups"
    # A file in /dev/shm shows whose it is only while it is being written.
    patrol_seconds = 0.02

    def __init__(self, family: int) -> None:
        """`family`, of 30 bits, tells this work directory's marks from any other's."""
        self.cpu_cap = False
        self.cells: dict[int, _MarkedCell] = {}
        self.shared_memory = SharedMemory()
        self._family = family
        self._serials = count(1)
        self._measure_at = self._rest_until = 0.0

    def open_cell(self, within: int = 0) -> Cell:
        mark = self._family << _SERIAL_BITS | next(self._serials) % (1 << _SERIAL_BITS)
        cell = self.cells[mark] = _MarkedCell(self, mark, within)
        return cell

    def patrol(self) -> None:
        now = time.monotonic()
        due = now >= self._measure_at or (now >= self._rest_until and self.shared_memory.has_moved)
        if due and any(cell.memory_bytes for cell in self.cells.values()):
            self.measure()
            self._measure_at = now + _MEASURE_SECONDS
            self._rest_until = now + (1 + _REST_PER_SECOND_MEASURED) * (time.monotonic() - now)

    def measure(self) -> None:
        trees: dict[int, list[int]] = {}
        for pid, mark in self.marks().items():
            if (cell := self.cells.get(mark)) and (charged := cell.within or mark) in self.cells:
                trees.setdefault(charged, []).append(pid)
        if self.shared_memory.has_moved:
            self.shared_memory.update({self.cells[m].account: pids for m, pids in trees.items()})
        for mark, pids in trees.items():
            self.cells[mark].check(pids)

    def marks(self) -> dict[int, int]:
        """By pid. No process in namespaces can pass for another task's by changing its mark."""
        marks = dict(_marks())
        for mark, cell in self.cells.items():
            if cell.init_pid:
                marks |= dict.fromkeys(procfs.descendants(cell.init_pid), mark)
        return marks

    def leftovers(self) -> list[int]:
        marked = (pid for pid, mark in _marks() if mark >> _SERIAL_BITS == self._family)
        return [pid for pid in marked if procfs.resident_bytes(pid)]  # A zombie has no memory.

    def close(self) -> None:
        pass


class _MarkedCell:
    def __init__(self, owner: Watching, mark: int, within: int) -> None:
        self.within = within
        """The mark of the cell whose limit it shares, if any."""
        self.memory_bytes = self.init_pid = 0
        self.account = Account()
        self._fatal_peak_bytes = 0
        self._owner = owner
        self._mark = mark

    @contextmanager
    def entered(self) -> Iterator[None]:
        own = resource.getrlimit(_RLIMIT_LOCKS)
        resource.setrlimit(_RLIMIT_LOCKS, (self._mark, own[1]))
        try:
            yield
        finally:
            resource.setrlimit(_RLIMIT_LOCKS, own)

    def limit(self, millicpus: int, memory_bytes: int) -> None:
        if memory_bytes and self._owner.shared_memory.has_moved:
            self._owner.measure()  # What is there already is not this task's.
        if not self.memory_bytes:
            self.account = Account()
        self.memory_bytes = memory_bytes

    def limit_processes(self, most: int) -> None:
        """Here only a user namespace can do that, as `Confinement` has it do."""

    def enclose(self, init_pid: int) -> None:
        self.init_pid = init_pid

    def nested(self) -> Cell:
        return self._owner.open_cell(self._mark)

    def check(self, pids: list[int]) -> None:
        file_bytes = self.account.charges.total()
        if self.init_pid:
            file_bytes = max(file_bytes, procfs.own_shared_memory_bytes(self.init_pid))
        # The cheap measure counts shared pages once per process, so it can only acquit.
        if 0 < self.memory_bytes < file_bytes + sum(map(procfs.resident_bytes, pids)):
            anonymous, mapped = map(sum, zip(*map(procfs.proportional_bytes, pids), strict=True))
            if (used_bytes := anonymous + max(mapped, file_bytes)) > self.memory_bytes:
                self._fatal_peak_bytes = max(self._fatal_peak_bytes, used_bytes)

    def members(self) -> list[int]:
        return [pid for pid, mark in self._owner.marks().items() if mark == self._mark]

    def fatal_peak_bytes(self) -> int:
        return self._fatal_peak_bytes

    def reset(self) -> bool:
        self.memory_bytes = self.init_pid = self._fatal_peak_bytes = 0
        return True

    def close(self) -> None:
        del self._owner.cells[self._mark]


def _marks() -> Iterator[tuple[int, int]]:
    for pid in procfs.all_pids():
        try:
            yield pid, resource.prlimit(pid, _RLIMIT_LOCKS)[0]
        except (ProcessLookupError, PermissionError):
            continue
