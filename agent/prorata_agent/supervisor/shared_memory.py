"""Whose the files in /dev/shm and the memfds are, where no cgroup keeps that account.

They are memory that belongs to no process. Whenever the machine's total moves, each file's growth
is charged to the task that has it open for writing, and stays so for as long as the file exists.
In doubt nobody is charged, since a wrong charge kills.
"""

import os
import stat
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from prorata_agent.supervisor import procfs

_DIRECTORY = "/dev/shm"
_NOTICEABLE_BYTES = 4 << 20
_BLOCK_BYTES = 512

_Inode = tuple[int, int]


@dataclass(eq=False, slots=True)
class Account:
    """Of one task."""

    opened_at: float = field(default_factory=time.time)
    charges: Counter[_Inode] = field(default_factory=Counter)
    directories: set[str] = field(default_factory=set)
    """Where it has been seen to make a file grow."""
    written_bytes: int = 0
    """All that it had written anywhere, at the last look."""

    def may_have_made(self, file: os.stat_result) -> bool:
        return file.st_mtime > self.opened_at


class SharedMemory:
    def __init__(self) -> None:
        self._total_bytes = 0
        self._sizes: dict[_Inode, int] = {}

    @property
    def has_moved(self) -> bool:
        return abs(procfs.shared_memory_bytes() - self._total_bytes) >= _NOTICEABLE_BYTES

    def update(self, tasks: Mapping[Account, list[int]]) -> None:
        """`tasks` has the pids of each."""
        self._total_bytes = procfs.shared_memory_bytes()
        files, writers = {_inode(file): (path, file) for path, file in _listed()}, {}
        for account, pids in tasks.items():
            for path, file in (each for pid in pids for each in _held_by(pid)):
                files[_inode(file)], writers[_inode(file)] = (path, file), account
        before = self._sizes
        self._sizes = {inode: file.st_blocks * _BLOCK_BYTES for inode, (_, file) in files.items()}
        unheld: dict[str, Counter[_Inode]] = {}
        for inode, (path, file) in files.items():
            grown_bytes, writer = self._sizes[inode] - before.get(inode, 0), writers.get(inode)
            if grown_bytes > 0 and writer is None:
                unheld.setdefault(os.path.dirname(path), Counter())[inode] = grown_bytes
            elif grown_bytes > 0 and writer and (inode in before or writer.may_have_made(file)):
                writer.charges[inode] += grown_bytes
                writer.directories.add(os.path.dirname(path))
        self._charge_closed_files(tasks, unheld)
        for account in tasks:
            account.charges &= Counter({i: self._sizes.get(i, 0) for i in account.charges})

    def _charge_closed_files(
        self, tasks: Mapping[Account, list[int]], unheld: Mapping[str, Counter[_Inode]]
    ) -> None:
        """Small files are closed between two looks.

        They are a task's if it alone has been writing beside them, and wrote that much meanwhile.
        """
        wrote = {}
        for account, pids in tasks.items():
            if account.directories:
                before, account.written_bytes = account.written_bytes, _written_by(pids)
                wrote[account] = account.written_bytes - before
        for directory, growth in unheld.items():
            neighbours = [account for account in wrote if directory in account.directories]
            if len(neighbours) == 1 and 2 * wrote[neighbours[0]] >= growth.total():
                neighbours[0].charges += growth


def _inode(file: os.stat_result) -> _Inode:
    return file.st_dev, file.st_ino


def _written_by(pids: list[int]) -> int:
    return sum(map(procfs.written_bytes, pids))


def _held_by(pid: int) -> Iterator[tuple[str, os.stat_result]]:
    for path, link in procfs.open_files(pid):
        with suppress(OSError):
            shared = path.startswith((f"{_DIRECTORY}/", "/memfd:"))
            if shared and os.lstat(link).st_mode & stat.S_IWUSR:
                yield path, os.stat(link)


def _listed() -> Iterator[tuple[str, os.stat_result]]:
    """The files of this user, who is every task's too."""
    for parent, _, names in os.walk(_DIRECTORY):
        for name in names:
            with suppress(OSError):
                if (file := os.lstat(path := f"{parent}/{name}")).st_uid == os.getuid():
                    yield path, file
