"""Writing that survives a crash, and the room that is left to write in."""

import contextlib
import fcntl
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

FULL_BELOW_BYTES = 1 << 20
"""A disk with less than this free counts as full."""


class DiskSpace(NamedTuple):
    """The size of a file system and what is free of it, in bytes. With no inode, nothing is."""

    total: int
    free: int

    @staticmethod
    def of(path: Path) -> "DiskSpace":
        """Measure the file system that `path` is on, or would be on if it were made."""
        try:
            found = os.statvfs(path)
        except FileNotFoundError:
            return DiskSpace.of(path.parent)
        # A file system that states no size, such as ramfs, has no limit to keep to.
        if not found.f_blocks:
            return DiskSpace(sys.maxsize, sys.maxsize)
        free_blocks = 0 if found.f_files and not found.f_favail else found.f_bavail
        return DiskSpace(found.f_blocks * found.f_frsize, free_blocks * found.f_frsize)

    @property
    def low_mark(self) -> int:
        """With less than this free, ended tasks' sandboxes are removed."""
        return min(self.total // 8, 4 << 30)

    @property
    def critical_mark(self) -> int:
        """With less than this free, tasks that hold disk beyond their grants are ended."""
        return min(self.total // 32, 256 << 20)

    @property
    def is_critical(self) -> bool:
        return self.free < self.critical_mark

    @property
    def is_full(self) -> bool:
        """Whether a task that started now would be sure to fail."""
        return self.free < min(self.critical_mark, 16 << 20)


@contextlib.contextmanager
def opened(path: Path | str, flags: int) -> Iterator[int]:
    """A descriptor for the length of the block. Only its owner can read a file that this makes."""
    descriptor = os.open(path, flags, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def is_empty_directory(path: str) -> bool:
    """It follows no link. Trying to remove it would tell too, but may wait for the disk."""
    try:
        with opened(path, os.O_DIRECTORY | os.O_NOFOLLOW) as top, os.scandir(top) as entries:
            return next(entries, None) is None
    except OSError:
        return False


def boot_id() -> str:
    """It is new at each boot, which may have lost whatever was written and not synced."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def is_locked(path: Path) -> bool:
    """Whether some process holds `flock` on the file for itself alone."""
    with contextlib.suppress(FileNotFoundError), opened(path, os.O_RDONLY) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that only its owner can read, which takes the place of `path` once it is whole."""
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".")
    os.close(descriptor)
    try:
        with open(name, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(name, path)
    except BaseException:
        os.unlink(name)
        raise
    sync_directory(path.parent)


def sync_directory(path: Path) -> None:
    """Make the names in it outlast a power cut."""
    with opened(path, os.O_RDONLY) as descriptor:
        os.fsync(descriptor)
