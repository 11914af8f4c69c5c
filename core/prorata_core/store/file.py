"""A store as a file: its layout, and reading or making a whole one.

It has a rollback journal and no write-ahead log. A log needs memory that all readers share, which
a network file system does not give; it holds commits that are lost in silence if it is; and it
gives up its room on the disk when it is closed. A commit costs more syncs instead.
"""

import hashlib
import sqlite3
import uuid
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import reduce
from operator import xor
from pathlib import Path

import msgpack

from prorata_core.disk import replacing
from prorata_core.records import Record, RecordKey
from prorata_core.store.faults import Place, check_version, damaged, explained
from prorata_core.store.interface import PAGE_ROWS

LAYOUT = 2
"""The version of the tables. Each record has a version of its own, for its content."""

_SCHEMAS = {
    1: (
        "CREATE TABLE writer (store_id TEXT NOT NULL, epoch INTEGER NOT NULL)",
        "CREATE TABLE records (kind TEXT, id TEXT, body BLOB NOT NULL, PRIMARY KEY (kind, id))",
    ),
    2: (
        "CREATE TABLE writer (store_id TEXT, epoch INTEGER, seal INTEGER)",
        "CREATE TABLE records "
        "(kind TEXT, id TEXT, checksum INTEGER, body BLOB, PRIMARY KEY (kind, id))",
        "CREATE TABLE series "
        "(kind TEXT, id TEXT, checksum INTEGER, body BLOB, PRIMARY KEY (kind, id))",
        "CREATE TABLE reserve (filler BLOB)",
    ),
}
# A backup holds commits off while it reads.
_BUSY_SECONDS = 10.0


@dataclass(frozen=True, slots=True)
class Contents:
    """All that a store holds, but for its rows. By default, that of a new one."""

    store_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    epoch: int = 0
    bodies: dict[RecordKey, bytes] = field(default_factory=dict)
    """In the order in which they were first written."""
    layout: int = LAYOUT
    last_row: int = 0
    """Where `rows` must stop, to give those of the same moment."""

    def records(self, path: Place, version: int) -> dict[RecordKey, Record]:
        """`version` is the newest that can be read, and `path` is named in a refusal."""
        records = {}
        for (kind, name), body in self.bodies.items():
            try:
                found, record = msgpack.unpackb(body, strict_map_key=False)
                check_version(path, found, version)
                records[kind, name] = dict(record)
            except (ValueError, TypeError):
                raise damaged(path, f"the {kind} record {name!r} cannot be read") from None
        return records


def checksum(*parts: object) -> int:
    digest = hashlib.blake2b(msgpack.packb(parts), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def seal(store_id: str, epoch: int, checksums: Iterable[int]) -> int:
    """A checksum of the whole store, by which a record that is missing or outdated shows."""
    return reduce(xor, checksums, checksum(store_id, epoch))


def connect(path: Path, mode: str = "rw") -> sqlite3.Connection:
    uri = f"{path.absolute().as_uri()}?mode={mode}"
    return sqlite3.connect(
        uri, timeout=_BUSY_SECONDS, uri=True, isolation_level=None, check_same_thread=False
    )


def companion(path: Path, kind: str) -> Path:
    """A file that SQLite keeps beside the store: its `journal`, `wal` or `shm`."""
    return path.with_name(f"{path.name}-{kind}")


@contextmanager
def frozen(path: Path) -> Iterator[Contents]:
    """Check all of it, and let nobody commit until the block ends. A refusal changes nothing."""
    with explained(path, "read"):
        if not path.stat().st_size:
            raise damaged(path, "it is empty")
        logged = companion(path, "wal").exists()
        if companion(path, "shm").exists() and not logged:
            raise damaged(path, f"its latest changes were in {path.name}-wal, which is missing")
        # It takes a writer to undo a commit that a crash cut short. But a writer would also fold
        # in the write-ahead log that layout 1 had.
        db = connect(path, "ro" if logged else "rw")
    with closing(db):
        with explained(path, "read"):
            db.execute("BEGIN")
            layout = _checked_layout(path, db, logged=logged)
            contents = read(path, db, layout)
        yield contents


def create(path: Path, contents: Contents) -> None:
    """At one stroke, so that no crash leaves a store that is empty or half made."""
    rows = [(*key, checksum(*key, body), body) for key, body in contents.bodies.items()]
    writer = contents.store_id, contents.epoch
    with explained(path, "write"):
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with replacing(path) as file, closing(connect(Path(file.name))) as db:
            db.execute("PRAGMA journal_mode = OFF")
            db.execute("BEGIN")
            db.execute(f"PRAGMA user_version = {LAYOUT}")
            for statement in _SCHEMAS[LAYOUT]:
                db.execute(statement)
            sealed = seal(*writer, (row[2] for row in rows))
            db.execute("INSERT INTO writer VALUES (?, ?, ?)", (*writer, sealed))
            db.executemany("INSERT INTO records VALUES (?, ?, ?, ?)", rows)
            db.execute("COMMIT")


def rows(path: Path, last_row: int) -> Iterator[dict[RecordKey, bytes]]:
    """The rows of all series, a page at a time, between which commits go on."""
    query = "SELECT rowid, * FROM series WHERE rowid > ? AND rowid <= ? ORDER BY rowid LIMIT ?"
    at = 0
    while at < last_row:
        with explained(path, "read"), closing(connect(path)) as db:
            page = db.execute(query, (at, last_row, PAGE_ROWS)).fetchall()
        verify(path, (row[1:] for row in page))
        at = page[-1][0] if page else last_row
        yield {row[1:3]: row[4] for row in page}


def add_rows(path: Path, bodies: dict[RecordKey, bytes]) -> None:
    """To a store that `create` has made, and that nobody has open."""
    stored = [(*key, checksum(*key, body), body) for key, body in bodies.items()]
    with explained(path, "write"), closing(connect(path)) as db, db:
        db.execute("BEGIN")
        db.executemany("INSERT OR REPLACE INTO series VALUES (?, ?, ?, ?)", stored)


def migrate(path: Path, contents: Contents) -> None:
    """Bring a store of an earlier layout to this one."""
    with closing(connect(path)) as db:
        db.execute("PRAGMA journal_mode = DELETE")  # or its log would be taken for the new file's
    create(path, contents)


def _checked_layout(path: Path, db: sqlite3.Connection, *, logged: bool) -> int:
    layout, pages, page_bytes = (
        int(db.execute(f"PRAGMA {name}").fetchone()[0])
        for name in ("user_version", "page_count", "page_size")
    )
    check_version(path, layout, LAYOUT)
    # SQLite reads zeros in place of the end of a page that is cut short.
    size = path.stat().st_size
    if size % page_bytes if logged else size != pages * page_bytes:
        raise damaged(path, f"it has {size:,} bytes, and should have {pages * page_bytes:,}")
    if (verdict := db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
        raise damaged(path, " ".join(verdict.split()))
    tables = db.execute("SELECT sql FROM sqlite_master WHERE type = 'table' ORDER BY rowid")
    if tuple(sql for (sql,) in tables) != _SCHEMAS.get(layout):
        raise damaged(path, "it does not have a store's tables")
    return layout


def verify(path: Path, stored: Iterable[tuple[str, str, int, bytes]]) -> None:
    for kind, name, expected, body in stored:
        if checksum(kind, name, body) != expected:
            raise damaged(path, f"the {kind} record {name!r} does not match its checksum")


def read(path: Path, db: sqlite3.Connection, layout: int) -> Contents:
    writers = db.execute("SELECT * FROM writer").fetchall()
    if len(writers) != 1:
        raise damaged(path, "its epoch is missing")
    store_id, epoch, *sealed = writers[0]
    rows = db.execute("SELECT * FROM records ORDER BY rowid").fetchall()
    last_row = 0
    if layout > 1:
        last_row = db.execute("SELECT max(rowid) FROM series").fetchone()[0] or 0
        verify(path, rows)
        if sealed != [seal(store_id, epoch, (row[2] for row in rows))]:
            raise damaged(path, "its records do not add up to its checksum")
    return Contents(store_id, epoch, {(row[0], row[1]): row[-1] for row in rows}, layout, last_row)
