"""A cluster's stores in PostgreSQL, as the commands that start, copy and replace them see them."""

import contextlib
import uuid
from collections.abc import Iterable, Iterator, Sequence

from prorata_core.errors import Conflict
from prorata_core.store import faults
from prorata_core.store.marker import StoreMarker
from prorata_core.store.postgres import records, roster, tables
from prorata_core.store.postgres.session import Connection, Session
from prorata_core.store_url import StoreUrl


@contextlib.contextmanager
def transaction(url: StoreUrl, *, snapshot: bool = False) -> Iterator[Connection]:
    """A `snapshot` sees one moment for as long as it lasts, and holds up nobody."""
    isolation = "repeatable read" if snapshot else "read committed"
    session = Session(
        url, idle_in_transaction_session_timeout="0", default_transaction_isolation=isolation
    )
    with contextlib.closing(session), session.transaction() as db:
        yield db


@contextlib.contextmanager
def writers_kept_out(url: StoreUrl, names: Iterable[str]) -> Iterator[Connection]:
    """One transaction, in which the tables exist."""
    with transaction(url) as db:
        tables.create(db, url)
        for name in names:
            tables.lock(db, tables.Place(url, name))
        yield db


def prepare(url: StoreUrl, known: dict[str, StoreMarker | None]) -> dict[str, str]:
    """Check the stores against what a home knows of them, or make new ones. Returns their ids."""
    # A home that has had them may find its own masters still running.
    is_new = not any(known.values())
    with writers_kept_out(url, known) if is_new else transaction(url) as db:
        exist = tables.exist(db, url)
        found = {name: records.counts(db, name) if exist else None for name in known}
        if is_new and not any(found.values()):
            for name in known:
                records.start_anew(db, name, uuid.uuid4().hex, 0, 0)
        ids = {}
        for name, marker in known.items():
            if not exist or (counts := records.counts(db, name)) is None:
                raise faults.unusable(tables.Place(url, name), "is missing")
            if marker and marker.store_id != counts.store_id:
                raise Conflict(
                    f"{tables.Place(url, name)} is not the store that this home had; check "
                    "`store`, or put back a backup with `prorata restore FILE`"
                )
            ids[name] = counts.store_id
        return ids


def admit_master(url: StoreUrl, host: str, revision: str) -> bool:
    """Let only this revision lead from that host. Returns whether it could not before."""
    with transaction(url) as db:
        return roster.admit(db, host, revision)


def keep_only_masters(url: StoreUrl, hosts: Sequence[str]) -> list[str]:
    """Let no other host lead. Returns those that could."""
    with transaction(url) as db:
        return roster.keep_only(db, hosts)


def counted(db: Connection, name: str) -> StoreMarker | None:
    """How far a store has counted, with an epoch that none which it has had so far exceeds."""
    if (counts := records.counts(db, name)) is None:
        return None
    return StoreMarker(counts.store_id, counts.epoch + counts.seconds_since, counts.last_id)
