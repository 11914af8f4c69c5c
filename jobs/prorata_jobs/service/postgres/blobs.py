"""Working directories and kept files in PostgreSQL."""

import asyncio
from typing import Literal

from prorata_core.store.postgres.session import Connection
from prorata_jobs.service.postgres.database import Database

Table = Literal["prorata_working_dirs", "prorata_kept_files"]
WORKING_DIRS: Table = "prorata_working_dirs"
KEPT_FILES: Table = "prorata_kept_files"


class PostgresBlobs:
    def __init__(self, database: Database, table: Table = WORKING_DIRS) -> None:
        self._table = table
        self._database = database

    def sizes(self) -> dict[str, int]:
        return self._database.reading.run(lambda db: sizes(db, self._table))

    async def write(self, digest: str, data: bytes) -> None:
        written = self._database.write(lambda db: write(db, digest, data, self._table))
        await asyncio.wrap_future(written)

    def read(self, digest: str) -> bytes:
        if (data := self._database.reading.run(lambda db: read(db, digest, self._table))) is None:
            raise OSError(f"{self.name_of(digest)} is missing")
        return data

    def remove(self, digest: str) -> None:
        query = f"DELETE FROM {self._table} WHERE digest = %s"
        self._database.write(lambda db: db.execute(query, (digest,)))

    def name_of(self, digest: str) -> str:
        return f"the archive {digest[:12]} in PostgreSQL"


def sizes(db: Connection, table: Table = WORKING_DIRS) -> dict[str, int]:
    found = db.execute(f"SELECT digest, length(data) FROM {table}")
    return {row[0]: row[1] for row in found}


def read(db: Connection, digest: str, table: Table = WORKING_DIRS) -> bytes | None:
    query = f"SELECT data FROM {table} WHERE digest = %s"
    found = db.execute(query, (digest,), binary=True).fetchone()
    return found[0] if found else None


def write(db: Connection, digest: str, data: bytes, table: Table = WORKING_DIRS) -> None:
    """A copy that is there already is kept, unless it has been damaged."""
    sound = f"SELECT FROM {table} WHERE digest = %s AND sha256(data) = %s"
    if not db.execute(sound, (digest, bytes.fromhex(digest))).rowcount:
        db.execute(
            f"INSERT INTO {table} VALUES (%s, %b) "
            "ON CONFLICT (digest) DO UPDATE SET data = excluded.data",
            (digest, data),
        )
