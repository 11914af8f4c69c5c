"""Room that a home keeps on its disk, for the small files of the next `up`."""

import contextlib
import os
import shutil
from collections.abc import Iterator

from prorata_core.disk import DiskSpace
from prorata_core.home import Home

# In many files, so that inodes are kept too, and a part is regained where the whole is not.
_FILES = 32
_FILE_BYTES = 64 << 10


@contextlib.contextmanager
def drawn_on(home: Home) -> Iterator[None]:
    """Give the block the reserve if the disk is short of room, and take back what it leaves."""
    if DiskSpace.of(home.path).free < _FILES * _FILE_BYTES:
        shutil.rmtree(home.reserve, ignore_errors=True)
    try:
        yield
    finally:
        replenish(home)


def replenish(home: Home) -> None:
    """Make the reserve whole again, as far as the disk has room."""
    with contextlib.suppress(OSError):
        home.reserve.mkdir(exist_ok=True)
        for number in range(_FILES):
            with (home.reserve / str(number)).open("ab") as file:
                os.posix_fallocate(file.fileno(), 0, _FILE_BYTES)
