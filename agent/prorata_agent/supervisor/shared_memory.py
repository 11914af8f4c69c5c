"""Whose the files in /dev/shm and the memfds are, where no cgroup keeps that account.

They are memory that belongs to no process. Whenever the machine's total moves, each file's growth
is charged to the task that has it open for writing, and stays so for as long as the file exists.
"""

import os
import stat
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress

from prorata_agent.supervisor import procfs

_DIRECTORY = "/dev/shm"
_NOTICEABLE_BYTES = 4 << 20
_BLOCK_BYTES = 512

_Inode = tuple[int, int]


class SharedMemory:
    """A task is known by any number that is its own."""

    def __init__(self) -> None:
        self._total_bytes = 0
        self._sizes: dict[_Inode, int] = {}
        self._charges: dict[_Inode, tuple[int, int]] = {}
        self._written_bytes: dict[int, int] = {}
        """Of the tasks that have been seen writing here: all that they had written anywhere."""

    @property
    def has_moved(self) -> bool:
        return abs(procfs.shared_memory_bytes() - self._total_bytes) >= _NOTICEABLE_BYTES

    def charges(self) -> Counter[int]:
        totals: Counter[int] = Counter()
        for task, charged_bytes in self._charges.values():
            totals[task] += charged_bytes
        return totals

    def forget(self, task: int) -> None:
        self._written_bytes.pop(task, None)
        self._charges = {inode: c for inode, c in self._charges.items() if c[0] != task}

    def update(self, tasks: Mapping[int, list[int]]) -> None:
        """`tasks` has the pids of each."""
        self._total_bytes = procfs.shared_memory_bytes()
        held = [(t, file) for t, pids in tasks.items() for pid in pids for file in _held_by(pid)]
        writers = {_inode(file): task for task, file in held}
        files = [*(file for _, file in held), *_listed(_DIRECTORY)]
        before, self._sizes = self._sizes, {_inode(f): f.st_blocks * _BLOCK_BYTES for f in files}
        growth = {inode: size - before.get(inode, 0) for inode, size in self._sizes.items()}
        unseen_bytes = sum(max(0, n) for inode, n in growth.items() if inode not in writers)
        suspect = self._only_writer_of(unseen_bytes, tasks, set(writers.values()))
        charges = {}
        for inode, grown_bytes in growth.items():
            task, charged_bytes = self._charges.get(inode, (writers.get(inode, suspect), 0))
            if task is not None and charged_bytes + grown_bytes > 0:
                charges[inode] = task, charged_bytes + grown_bytes
        self._charges = charges

    def _only_writer_of(
        self, unseen_bytes: int, tasks: Mapping[int, list[int]], writing: set[int]
    ) -> int | None:
        """Small files are closed between two looks. A task that alone wrote enough made them."""
        before = self._written_bytes
        self._written_bytes = {
            task: sum(map(procfs.written_bytes, tasks.get(task, ())))
            for task in {*before, *writing}
        }
        suspects = [
            task
            for task, written_bytes in self._written_bytes.items()
            if 2 * (written_bytes - before.get(task, 0)) >= unseen_bytes
        ]
        return suspects[0] if len(suspects) == 1 else None


def _inode(file: os.stat_result) -> _Inode:
    return file.st_dev, file.st_ino


def _held_by(pid: int) -> Iterator[os.stat_result]:
    for target, link in procfs.open_files(pid):
        with suppress(OSError):
            shared = target.startswith((f"{_DIRECTORY}/", "/memfd:"))
            if shared and os.lstat(link).st_mode & stat.S_IWUSR:
                yield os.stat(link)


def _listed(directory: str) -> Iterator[os.stat_result]:
    """The files of this user, who is every task's too."""
    for parent, _, names in os.walk(directory):
        for name in names:
            with suppress(OSError):
                if (file := os.lstat(f"{parent}/{name}")).st_uid == os.getuid():
                    yield file
