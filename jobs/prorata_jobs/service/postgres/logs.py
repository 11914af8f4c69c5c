"""The archive of output in PostgreSQL. A stream is a row of chunks, and its size is in memory."""

import asyncio
import sys
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from psycopg.types.json import Jsonb

from prorata_core.store.postgres.session import Connection
from prorata_core.stream_log import Part, cut_of
from prorata_jobs.service.logs.store import LaunchName
from prorata_jobs.service.postgres.database import Database

_LEAST_CHUNKS = 8
_CHUNK_BYTES = 256 << 10
_CHUNKS_AT_ONCE = 4_096


class _Stream(NamedTuple):
    number: int
    size: int
    kept_bytes: int


@dataclass(slots=True)
class _Job:
    written_at: float = field(default_factory=time.time)
    launches: dict[str, dict[str, _Stream]] = field(default_factory=dict)
    index: list[list[Any]] = field(default_factory=list)


class PostgresLogs:
    capacity_bytes = sys.maxsize

    def __init__(self, database: Database) -> None:
        self._database = database
        self._jobs = database.reading.run(_load)

    def jobs(self) -> set[str]:
        return set(self._jobs)

    def written_at(self, job: str) -> float:
        return self._jobs[job].written_at

    def launches(self, job: str) -> list[str]:
        return sorted(self._jobs.get(job, _Job()).launches)

    def index(self, job: str) -> list[list[Any]]:
        return self._jobs.get(job, _Job()).index

    def record(self, name: LaunchName, row: list[Any]) -> None:
        self._jobs.setdefault(name.job, _Job())
        query = (
            "INSERT INTO prorata_log_totals VALUES (%s, %s, %s) "
            "ON CONFLICT (job, launch) DO UPDATE SET totals = excluded.totals"
        )
        self._database.write(lambda db: db.execute(query, (*name, Jsonb(row))))

    def size(self, name: LaunchName, stream: str) -> int:
        return known.size if (known := self._streams(name).get(stream)) else 0

    def kept_bytes(self, name: LaunchName) -> int:
        return sum(known.kept_bytes for known in self._streams(name).values())

    async def append(
        self, name: LaunchName, stream: str, offset: int, data: bytes, limit_bytes: int
    ) -> None:
        known = await asyncio.wrap_future(
            self._database.write(lambda db: _append(db, (*name, stream), offset, data, limit_bytes))
        )
        self._jobs.setdefault(name.job, _Job()).launches.setdefault(name.launch, {})[stream] = known

    async def read(self, name: LaunchName, stream: str, offset: int, length: int) -> Part:
        known = self._streams(name).get(stream)
        if known is None or offset >= known.size:
            return Part(0, b"", self.size(name, stream))
        run = self._database.reading.run
        return await asyncio.to_thread(run, lambda db: _read(db, known, offset, length))

    def remove_output(self, name: LaunchName) -> None:
        self._jobs.get(name.job, _Job()).launches.pop(name.launch, None)
        query = "DELETE FROM prorata_log_streams WHERE job = %s AND launch = %s"
        self._database.write(lambda db: db.execute(query, name))

    def remove_job(self, job: str) -> None:
        self._jobs.pop(job, None)
        query = (
            "WITH streams AS (DELETE FROM prorata_log_streams WHERE job = %(job)s) "
            "DELETE FROM prorata_log_totals WHERE job = %(job)s"
        )
        self._database.write(lambda db: db.execute(query, {"job": job}))

    def _streams(self, name: LaunchName) -> dict[str, _Stream]:
        return job.launches.get(name.launch, {}) if (job := self._jobs.get(name.job)) else {}


def _load(db: Connection) -> dict[str, _Job]:
    jobs: dict[str, _Job] = {}
    streams = "SELECT job, written_at, launch, stream, number, size, kept FROM prorata_log_streams"
    for job, at, launch, stream, *counts in db.execute(streams):
        launches = jobs.setdefault(job, _Job(at.timestamp())).launches
        launches.setdefault(launch, {})[stream] = _Stream(*counts)
    for job, at, row in db.execute("SELECT job, written_at, totals FROM prorata_log_totals"):
        jobs.setdefault(job, _Job(at.timestamp())).index.append(row)
    return jobs


def _append(
    db: Connection, which: tuple[str, str, str], offset: int, data: bytes, limit_bytes: int
) -> _Stream:
    ((number, size, kept_bytes),) = db.execute(
        "INSERT INTO prorata_log_streams (job, launch, stream) VALUES (%s, %s, %s) "
        "ON CONFLICT (job, launch, stream) DO UPDATE SET written_at = now() "
        "RETURNING number, size, kept",
        which,
    ).fetchall()
    chunk_bytes = max(1, min(limit_bytes // _LEAST_CHUNKS, _CHUNK_BYTES))
    start, end = max(size, offset), offset + len(data)
    while start < end:
        size = min(end, start + chunk_bytes - start % chunk_bytes)
        chunk = number, start, size, data[start - offset : size - offset]
        db.execute("INSERT INTO prorata_log_chunks VALUES (%s, %s, %s, %b)", chunk)
        start, kept_bytes = size, kept_bytes + size - start
    if cut := cut_of(size, limit_bytes):
        removed = db.execute(
            "DELETE FROM prorata_log_chunks WHERE stream = %s AND stop > %s AND start < %s "
            "AND stop <= %s RETURNING stop - start",
            (number, cut.start, cut.stop, cut.stop + chunk_bytes),
        )
        kept_bytes -= sum(length for (length,) in removed)
    update = "UPDATE prorata_log_streams SET size = %s, kept = %s WHERE number = %s"
    db.execute(update, (size, kept_bytes, number))
    return _Stream(number, size, kept_bytes)


def _read(db: Connection, stream: _Stream, offset: int, length: int) -> Part:
    query = (
        "WITH first AS (SELECT greatest(start, %(offset)s) AS at FROM prorata_log_chunks "
        "WHERE stream = %(stream)s AND stop > %(offset)s ORDER BY stop LIMIT 1) "
        "SELECT start, data FROM prorata_log_chunks WHERE stream = %(stream)s "
        "AND stop > %(offset)s AND stop < (SELECT at FROM first) + %(reach)s "
        f"ORDER BY stop LIMIT {_CHUNKS_AT_ONCE}"
    )
    values = {"stream": stream.number, "offset": offset, "reach": length + _CHUNK_BYTES}
    chunks = db.execute(query, values, binary=True).fetchall()
    begin, data = chunks[0][0] if chunks else offset, bytearray()
    for start, chunk in chunks:
        if start != begin + len(data):
            break
        data += chunk
    return Part(max(0, begin - offset), bytes(data[max(0, offset - begin) :][:length]), stream.size)
