"""Working directories in PostgreSQL."""

import asyncio

from prorata_core.store.postgres.session import Connection
from prorata_jobs.service.postgres.database import Database


class PostgresBlobs:
    def __init__(self, database: Database) -> None:
        self._database = database

    def sizes(self) -> dict[str, int]:
        return self._database.reading.run(sizes)

    async def write(self, digest: str, data: bytes) -> None:
        await asyncio.wrap_future(self._database.write(lambda db: write(db, digest, data)))

    def read(self, digest: str) -> bytes:
        if (data := self._database.reading.run(lambda db: read(db, digest))) is None:
            raise OSError(f"{self.name_of(digest)} is missing")
        return data

    def remove(self, digest: str) -> None:
        query = "DELETE FROM prorata_working_dirs WHERE digest = %s"
        self._database.write(lambda db: db.execute(query, (digest,)))

    def name_of(self, digest: str) -> str:
        return f"the archive {digest[:12]} in PostgreSQL"


def sizes(db: Connection) -> dict[str, int]:
    found = db.execute("SELECT digest, length(data) FROM prorata_working_dirs")
    return {row[0]: row[1] for row in found}


def read(db: Connection, digest: str) -> bytes | None:
    query = "SELECT data FROM prorata_working_dirs WHERE digest = %s"
    found = db.execute(query, (digest,), binary=True).fetchone()
    return found[0] if found else None


def write(db: Connection, digest: str, data: bytes) -> None:
    """A copy that is there already is kept, unless it has been damaged."""
    sound = "SELECT FROM prorata_working_dirs WHERE digest = %s AND sha256(data) = %s"
    if not db.execute(sound, (digest, bytes.fromhex(digest))).rowcount:
        db.execute(
            "INSERT INTO prorata_working_dirs VALUES (%s, %b) "
            "ON CONFLICT (digest) DO UPDATE SET data = excluded.data",
            (digest, data),
        )
