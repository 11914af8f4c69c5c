"""What must outlive a process: versioned msgpack records in SQLite, with one writer at a time."""

import fcntl
import os
import sqlite3
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import msgpack

from prorata_core.errors import Conflict, StorageError
from prorata_core.records import Record, RecordKey

_SCHEMA = (
    "CREATE TABLE writer (store_id TEXT NOT NULL, epoch INTEGER NOT NULL)",
    "CREATE TABLE records (kind TEXT, id TEXT, body BLOB NOT NULL, PRIMARY KEY (kind, id))",
)


class Superseded(StorageError):
    """Another process has opened the store since this one did."""


class RecordStore:
    """A lock keeps a second writer out and, where locks fail, the epoch fences out the first.

    It may be used from any thread, but from one at a time.
    """

    def __init__(self, path: Path, version: int) -> None:
        """Open or create it. `version` is that of the records' format."""
        self.path = path
        self._version = version
        with ExitStack() as stack, self._explained("open"):
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            self._lock(stack)
            is_new = self._inspect()
            self._db = stack.enter_context(closing(self._connect("rwc")))
            self.store_id, self.epoch = self._take_over(is_new)
            self._resources = stack.pop_all()

    def load(self) -> dict[RecordKey, Record]:
        """Every record, in the order in which they were first written."""
        with self._explained("read"):
            return self._read_records(self._db)

    def get(self, key: RecordKey) -> Record | None:
        with self._explained("read"):
            query = "SELECT body FROM records WHERE kind = ? AND id = ?"
            row = self._db.execute(query, key).fetchone()
            return self._decode(key, row[0]) if row else None

    def commit(self, writes: Mapping[RecordKey, Record | None]) -> None:
        """Write all or nothing, to disk, before returning. None erases a record."""
        kept = [
            (*key, msgpack.packb([self._version, r])) for key, r in writes.items() if r is not None
        ]
        erased = [key for key, record in writes.items() if record is None]
        with self._explained("write"), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            if self._db.execute("SELECT epoch FROM writer").fetchone()[0] != self.epoch:
                raise Superseded(f"another process has taken over {self.path}")
            self._db.executemany(
                "INSERT INTO records VALUES (?, ?, ?) "
                "ON CONFLICT (kind, id) DO UPDATE SET body = excluded.body",
                kept,
            )
            self._db.executemany("DELETE FROM records WHERE kind = ? AND id = ?", erased)

    def close(self) -> None:
        self._resources.close()

    def _lock(self, stack: ExitStack) -> None:
        lock = stack.enter_context(self.path.with_suffix(".lock").open("a+"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.seek(0)
            raise Conflict(
                f"{self.path} is in use by process {lock.read() or '?'}; "
                "stop it with `prorata down`, or use another PRORATA_HOME"
            ) from None
        lock.truncate(0)
        lock.write(str(os.getpid()))
        lock.flush()

    def _connect(self, mode: str) -> sqlite3.Connection:
        uri = f"{self.path.absolute().as_uri()}?mode={mode}"
        return sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)

    def _inspect(self) -> bool:
        """Whether it is new. Read-only, so that a store which is refused is left as it is."""
        if not self.path.exists():
            return True
        with closing(self._connect("ro")) as db:
            self._check_version(db.execute("PRAGMA user_version").fetchone()[0])
            if (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise self.damaged(" ".join(verdict.split()))
            if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                return True
            if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'writer'").fetchone():
                raise self.damaged("it is some other program's database")
            if db.execute("SELECT count(*) FROM writer").fetchone()[0] != 1:
                raise self.damaged("its epoch is missing")
            self._read_records(db)
            return False

    def _take_over(self, is_new: bool) -> tuple[str, int]:
        self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA synchronous = FULL")
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            if is_new:
                for statement in _SCHEMA:
                    self._db.execute(statement)
                self._db.execute("INSERT INTO writer VALUES (?, 0)", (uuid.uuid4().hex,))
            self._db.execute(f"PRAGMA user_version = {self._version:d}")
            self._db.execute("UPDATE writer SET epoch = epoch + 1")
            store_id, epoch = self._db.execute("SELECT store_id, epoch FROM writer").fetchone()
        return store_id, epoch

    def _read_records(self, db: sqlite3.Connection) -> dict[RecordKey, Record]:
        rows = db.execute("SELECT kind, id, body FROM records ORDER BY rowid")
        return {(kind, name): self._decode((kind, name), body) for kind, name, body in rows}

    def _decode(self, key: RecordKey, body: bytes) -> Record:
        try:
            version, record = msgpack.unpackb(body, strict_map_key=False)
            self._check_version(version)
            return dict(record)
        except (ValueError, TypeError):
            raise self.damaged(f"the {key[0]} record {key[1]!r} cannot be read") from None

    def _check_version(self, version: int) -> None:
        if version > self._version:
            raise StorageError(
                f"{self.path} has format version {version}, and this prorata reads up to "
                f"{self._version}; upgrade prorata"
            )

    def damaged(self, cause: str) -> StorageError:
        return StorageError(
            f"{self.path} is damaged ({cause}); restore it from a backup, "
            "or move it away to start empty"
        )

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            raise StorageError(
                f"cannot {verb} {self.path} ({error}); check its disk's free space and permissions"
            ) from None
        except sqlite3.DatabaseError as error:
            raise self.damaged(str(error)) from None
