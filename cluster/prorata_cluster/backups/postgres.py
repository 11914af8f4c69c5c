"""A backup's items, out of PostgreSQL and into it."""

import contextlib
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from prorata_cluster import database, stores
from prorata_cluster.backups import format
from prorata_cluster.backups.format import FileCopy, Item, RowsCopy, StoreCopy, flat
from prorata_core.home import Home
from prorata_core.store import faults
from prorata_core.store.marker import StoreMarker
from prorata_core.store.postgres import records, tables
from prorata_core.store.postgres.session import Connection, Unreachable
from prorata_core.store_url import StoreUrl
from prorata_jobs.service.postgres import blobs

_REPLACED_FILE = "postgresql.backup"


@contextlib.contextmanager
def copying(url: StoreUrl) -> Iterator[Iterator[Item]]:
    with database.transaction(url, snapshot=True) as db:
        for name in stores.STORES:
            if not tables.exist(db, url) or not records.counts(db, name):
                raise faults.unusable(tables.Place(url, name), "is missing")
        yield _items(db)


def last_counts(url: StoreUrl) -> dict[str, StoreMarker | None]:
    """Of stores that nobody is using. A server that is lost does not stand in a repair's way."""
    with contextlib.suppress(Unreachable), database.writers_kept_out(url, stores.STORES) as db:
        return {name: database.counted(db, name) for name in stores.STORES}
    return {}


def install(
    home: Home, url: StoreUrl, items: Iterable[Item], markers: Mapping[str, StoreMarker]
) -> Path | None:
    """In one transaction. Returns where what it replaced is kept, if it replaced anything."""
    with database.writers_kept_out(url, stores.STORES) as db:
        aside = _keep_aside(home, db)
        for name, marker in markers.items():
            _start_anew(db, name, marker)
        for item in items:
            if isinstance(item, FileCopy):
                blobs.write(db, Path(item.name).name, item.data)
            else:
                records.write(db, item.name, item.bodies)
    return aside


def reset(home: Home, url: StoreUrl, name: str) -> Path | None:
    """Put an empty store in its place. Returns where the old contents are kept, if any."""
    path = stores.STORES[name].path(home)
    with stores.stopped(home), database.writers_kept_out(url, stores.STORES) as db:
        aside = _keep_aside(home, db)
        known = database.counted(db, name)
        marker = StoreMarker(uuid.uuid4().hex, last_id=known.last_id if known else _last_id(path))
        _start_anew(db, name, marker)
    marker.create(path)
    stores.remember(home, url)
    return aside


def _last_id(path: Path) -> int:
    """An id past any that a lost store can have given out since its marker was made."""
    if (marker := stores.last_known(path)) is None:
        return 0
    age_seconds = time.time() - StoreMarker.path_for(path).stat().st_mtime
    return marker.last_id + stores.most_counted_in(age_seconds)


def _start_anew(db: Connection, name: str, marker: StoreMarker) -> None:
    old = database.counted(db, name)
    is_same = old is not None and old.store_id == marker.store_id
    if old and is_same:
        marker = marker.at_least(old)
    records.start_anew(db, name, marker.store_id, marker.epoch, marker.last_id)
    if name == "jobs":
        db.execute("DELETE FROM prorata_working_dirs")
        if not is_same:  # or another store's output would pass for that of these jobs
            db.execute("DELETE FROM prorata_log_streams; DELETE FROM prorata_log_totals")


def _keep_aside(home: Home, db: Connection) -> Path | None:
    if not any(records.counts(db, name) for name in stores.STORES):
        return None
    aside = stores.keep_aside(home, [])
    format.write(aside / _REPLACED_FILE, format.credentials(home), _items(db))
    return aside


def _items(db: Connection) -> Iterator[Item]:
    for name in stores.STORES:
        if (marker := database.counted(db, name)) is None:
            continue
        yield StoreCopy.of(name, marker, records.read(db, name), time.time())
        last = "", ""
        while page := records.rows_after(db, name, last):
            yield RowsCopy.model_validate({"name": name, "rows": flat(page)})
            last = next(reversed(page))
    for digest in blobs.sizes(db):
        yield from format.working_dir(digest, blobs.read(db, digest) or b"")
