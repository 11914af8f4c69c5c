"""What is said of a store that cannot be used."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from prorata_core.errors import StorageError

_PASSING = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_READONLY,
}


class Place(Protocol):
    """Where a store is: a file, or a part of a database. Its `stem` is the store's name."""

    @property
    def stem(self) -> str: ...


def unusable(path: Place, state: str) -> StorageError:
    return StorageError(
        f"{path} {state}; put back a backup with `prorata restore FILE`, "
        f"or give up what it held with `prorata reset-store {path.stem}`"
    )


def damaged(path: Place, cause: str) -> StorageError:
    return unusable(path, f"is damaged ({cause})")


def check_version(path: Place, found: int, newest: int) -> None:
    if found > newest:
        raise StorageError(
            f"{path} has format version {found}, and this prorata reads up to {newest}; "
            "upgrade prorata"
        )


def is_passing(error: Exception) -> bool:
    """Whether the fault is in the file's surroundings, and not in its content."""
    return isinstance(error, OSError) or getattr(error, "sqlite_errorcode", 0) & 0xFF in _PASSING


@contextmanager
def explained(path: Path, verb: str) -> Iterator[None]:
    try:
        yield
    except (sqlite3.DatabaseError, OSError, UnicodeError) as error:
        if is_passing(error):
            raise StorageError(
                f"cannot {verb} {path} ({error}); check its disk's free space and permissions"
            ) from None
        raise damaged(path, " ".join(str(error).split())) from None
