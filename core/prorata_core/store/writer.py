"""A store that is open, for one writer at a time."""

import fcntl
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from itertools import filterfalse, groupby
from operator import itemgetter
from pathlib import Path
from typing import TypeVar

import msgpack

from prorata_core.disk import opened
from prorata_core.errors import Conflict, StorageError
from prorata_core.records import Record, RecordKey, Row, is_row
from prorata_core.store import faults, file, reserve
from prorata_core.store.faults import explained
from prorata_core.store.file import Contents
from prorata_core.store.interface import PAGE_ROWS, FencedStore, Superseded
from prorata_core.store.marker import StoreMarker

T = TypeVar("T")

# Rows share statements, since after each one the thread must win the interpreter back from a
# busy loop, which takes milliseconds. SQLite may allow a statement as few as 999 parameters.
_STATEMENT_ROWS = 240


class RecordStore(FencedStore):
    """A lock keeps a second writer out and, where locks fail, the epoch fences out the first.

    It may be used from any thread.
    """

    blocks = True

    def __init__(self, path: Path, version: int) -> None:
        """Open or create it. `version` is that of the records' format."""
        self.path = path
        self._version = version
        self._in_use = threading.Lock()
        with ExitStack() as stack, explained(path, "open"):
            stack.enter_context(locked(path))
            contents = inspect(path, version)
            if contents is None:
                file.create(path, contents := Contents())
            elif contents.layout < file.LAYOUT:
                file.migrate(path, contents)
            self._db = stack.enter_context(closing(file.connect(path)))
            self._take_over(contents)
            reserve.replenish(path, self._db)
            self._resources = stack.pop_all()

    def load(self) -> dict[RecordKey, Record]:
        with self._in_use, explained(self.path, "read"):
            contents = file.read(self.path, self._db, file.LAYOUT)
        return contents.records(self.path, self._version)

    def commit(self, writes: Mapping[RecordKey, Record | None], *, last_id: int = 0) -> None:
        bodies = {k: msgpack.packb([self._version, r]) for k, r in writes.items() if r is not None}
        kept = [(*key, file.checksum(*key, body), body) for key, body in bodies.items()]
        erased = [key for key, record in writes.items() if record is None]
        with self._in_use, explained(self.path, "write"):
            with self._db:
                self._db.execute("BEGIN IMMEDIATE")
                self._write(kept, erased)
            if last_id > self.last_id:
                self.last_id = last_id
                with suppress(OSError):  # The commit stands, and the next one catches up.
                    replace(self._marker, last_id=last_id).update(self.path)

    def tend(self) -> str | None:
        """Regain the reserve."""
        if not os.access(self.path, os.W_OK):
            return f"{self.path} cannot be written; check that it is there, and its permissions"
        try:
            with self._in_use, explained(self.path, "write"):
                return reserve.replenish(self.path, self._db)
        except StorageError as error:
            return str(error)

    def close(self) -> None:
        with self._in_use:
            self._resources.close()

    def damaged(self, cause: str) -> StorageError:
        return faults.damaged(self.path, cause)

    def _page(self, kind: str, low: str, high: str, but: str, descending: bool) -> list[Row]:
        query = (
            "SELECT * FROM series WHERE kind = ? AND id >= ? AND id < ? AND id != ? "
            f"ORDER BY id {'DESC' if descending else 'ASC'} LIMIT {PAGE_ROWS}"
        )
        with self._in_use, explained(self.path, "read"):
            stored = self._db.execute(query, (kind, low, high, but)).fetchall()
        file.verify(self.path, stored)
        page = Contents(bodies={row[:2]: row[3] for row in stored})
        return [Row(key[1], r) for key, r in page.records(self.path, self._version).items()]

    def _take_over(self, contents: Contents) -> None:
        # The journal keeps its length between commits, and is part of the reserve.
        self._db.execute("PRAGMA journal_mode = PERSIST")
        self._db.execute("PRAGMA synchronous = FULL")
        self._db.execute("PRAGMA secure_delete = FAST")
        # A statement of many rows keeps an undo log, which must not need room on a disk.
        self._db.execute("PRAGMA temp_store = MEMORY")
        marker = StoreMarker.of(self.path)
        known = marker or StoreMarker(contents.store_id)
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            store_id, last, seal = self._db.execute("SELECT * FROM writer").fetchone()
            epoch = max(last, known.epoch) + 1
            seal ^= file.checksum(store_id, last) ^ file.checksum(store_id, epoch)
            self._db.execute("UPDATE writer SET epoch = ?, seal = ?", (epoch, seal))
        self._marker = replace(known, epoch=epoch)
        self.store_id, self.epoch, self.last_id = known.store_id, epoch, known.last_id
        if marker:
            self._marker.update(self.path)
        else:
            self._marker.create(self.path)

    def _write(self, kept: list[tuple[str, str, int, bytes]], erased: list[RecordKey]) -> None:
        db = self._db
        epoch, seal = db.execute("SELECT epoch, seal FROM writer").fetchone()
        if epoch != self.epoch:
            raise Superseded(f"another process has taken over {self.path}")
        # The seal leaves rows out, or opening the store would have to read them all.
        self._put("series", [k for k in kept if is_row(k[:2])], [*filter(is_row, erased)])
        kept, erased = [k for k in kept if not is_row(k[:2])], [*filterfalse(is_row, erased)]
        for condition, values in _conditions([*(row[:2] for row in kept), *erased]):
            query = f"SELECT group_concat(checksum, ' ') FROM records WHERE {condition}"
            for old in (db.execute(query, values).fetchone()[0] or "").split():
                seal ^= int(old)
        for _, _, new, _ in kept:
            seal ^= new
        self._put("records", kept, erased)
        db.execute("UPDATE writer SET seal = ?", (seal,))

    def _put(
        self, table: str, kept: list[tuple[str, str, int, bytes]], erased: list[RecordKey]
    ) -> None:
        for rows in _batches(kept):
            self._db.execute(
                f"INSERT INTO {table} VALUES {','.join(['(?, ?, ?, ?)'] * len(rows))} "
                "ON CONFLICT (kind, id) "
                "DO UPDATE SET checksum = excluded.checksum, body = excluded.body",
                [value for row in rows for value in row],
            )
        for condition, values in _conditions(erased):
            self._db.execute(f"DELETE FROM {table} WHERE {condition}", values)


def _batches(items: list[T]) -> Iterator[list[T]]:
    return (items[at : at + _STATEMENT_ROWS] for at in range(0, len(items), _STATEMENT_ROWS))


def _conditions(keys: list[RecordKey]) -> Iterator[tuple[str, list[str]]]:
    """Between them they match the keys. Each comes with the values of its parameters."""
    for kind, of_kind in groupby(sorted(keys), itemgetter(0)):
        for names in _batches([name for _, name in of_kind]):
            yield f"kind = ? AND id IN ({','.join('?' * len(names))})", [kind, *names]


def inspect(path: Path, version: int) -> Contents | None:
    """What opening it would find, or None if it would be new. This changes nothing."""
    contents = None
    if path.exists():
        with file.frozen(path) as contents:
            contents.records(path, version)
    if marker := StoreMarker.of(path):
        marker.check(path, contents.store_id if contents else None)
    elif not contents and any(file.companion(path, k).exists() for k in ("journal", "wal")):
        raise faults.unusable(path, "is missing")
    return contents


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep every other writer out of the store, whether or not it exists."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with opened(path.with_suffix(".lock"), os.O_RDWR | os.O_CREAT) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = os.read(lock, 20).decode(errors="replace").strip() or "?"
            raise Conflict(
                f"{path} is in use by process {holder}; "
                "stop it with `prorata down`, or use another PRORATA_HOME"
            ) from None
        with suppress(OSError):  # It only serves that message, and the disk may be full.
            os.write(lock, b"%-20d" % os.getpid())
        yield
