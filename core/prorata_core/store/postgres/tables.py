"""The tables, and the advisory locks that go with them. They are in the connection's own schema."""

import zlib
from dataclasses import dataclass

import psycopg

from prorata_core.errors import Conflict
from prorata_core.store import faults
from prorata_core.store.postgres.session import Connection
from prorata_core.store_url import StoreUrl

LAYOUT = 1

_SCHEMA = f"""
CREATE TABLE prorata_layout AS SELECT {LAYOUT} AS version;
CREATE TABLE prorata_stores (
    name text PRIMARY KEY, store_id text NOT NULL, epoch bigint NOT NULL,
    epoch_second bigint NOT NULL, last_id bigint NOT NULL, commits bigint NOT NULL DEFAULT 0);
CREATE TABLE prorata_records (
    store text REFERENCES prorata_stores ON DELETE CASCADE, kind bytea, id bytea,
    body bytea NOT NULL, position bigint GENERATED ALWAYS AS IDENTITY,
    PRIMARY KEY (store, kind, id));
CREATE TABLE prorata_rows (
    store text REFERENCES prorata_stores ON DELETE CASCADE, kind bytea, id bytea,
    body bytea NOT NULL, PRIMARY KEY (store, kind, id));
CREATE TABLE prorata_working_dirs (digest text PRIMARY KEY, data bytea NOT NULL);
CREATE TABLE prorata_kept_files (digest text PRIMARY KEY, data bytea NOT NULL);
CREATE TABLE prorata_log_streams (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, job text, launch text, stream text,
    size bigint NOT NULL DEFAULT 0, kept bigint NOT NULL DEFAULT 0,
    written_at timestamptz NOT NULL DEFAULT now(), UNIQUE (job, launch, stream));
CREATE TABLE prorata_log_chunks (
    stream bigint REFERENCES prorata_log_streams ON DELETE CASCADE, start bigint, stop bigint,
    data bytea NOT NULL, PRIMARY KEY (stream, stop));
CREATE TABLE prorata_log_totals (
    job text, launch text, totals jsonb NOT NULL, written_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (job, launch));
CREATE TABLE prorata_leader AS
    SELECT 0::bigint AS term, NULL::text AS host, 0::bigint AS renewals, 0::float8 AS lease_seconds;
CREATE TABLE prorata_masters (
    host text PRIMARY KEY, version text NOT NULL, seen_at timestamptz NOT NULL);
CREATE TABLE prorata_roster (host text PRIMARY KEY, revision text NOT NULL);
"""

# Two clusters may share a database, each with a schema. So a lock's first key is a table's number.
_LOCKS = "'prorata_stores'::regclass::oid"
SECOND = "floor(extract(epoch FROM statement_timestamp()))::bigint"


@dataclass(frozen=True, slots=True)
class Place:
    """A store in a database, as messages name it."""

    url: StoreUrl
    stem: str

    def __str__(self) -> str:
        return f"the {self.stem} store in {self.url}"


def exist(db: Connection, url: StoreUrl) -> bool:
    if db.execute("SELECT to_regclass('prorata_layout')").fetchone() == (None,):
        return False
    for (layout,) in db.execute("SELECT version FROM prorata_layout"):
        faults.check_version(Place(url, "master"), layout, LAYOUT)
    return True


def create(db: Connection, url: StoreUrl) -> None:
    """Unless they exist."""
    if not exist(db, url):
        with db.transaction():
            db.execute(_SCHEMA)


def try_lock(db: Connection, name: str) -> bool:
    """The lock lasts as long as the connection."""
    query = f"SELECT pg_try_advisory_lock({_LOCKS}::int, %s)"
    return db.execute(query, (_key(name),)).fetchone() == (True,)


def lock(db: Connection, place: Place) -> None:
    """Keep every other writer out. It waits a moment, for one that is just leaving."""
    try:
        db.execute(f"SELECT pg_advisory_lock({_LOCKS}::int, %s)", (_key(place.stem),))
    except psycopg.errors.LockNotAvailable:
        raise Conflict(
            f"{place} is in use by another process; "
            "stop its cluster with `prorata down`, or use another database"
        ) from None


def evict(db: Connection, name: str, *, pid: int | None = None, term: int | None = None) -> None:
    """End the connection that holds a lock, if it is `pid` or if `term` is the leader's."""
    db.execute(
        "SELECT pg_terminate_backend(pid) FROM pg_locks, prorata_leader "
        f"WHERE locktype = 'advisory' AND granted AND classid = {_LOCKS} AND objid = %s::oid "
        "AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) "
        "AND (pid = %s OR term = %s)",
        (_key(name), pid, term),
    )


def _key(name: str) -> int:
    return zlib.crc32(name.encode()) >> 1
