"""`prorata restore`: build the backup's files beside the home's own, and then exchange them."""

import shutil
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from prorata_cluster import stores, teardown
from prorata_cluster.backups import format
from prorata_cluster.backups.format import Item, RowsCopy, StoreCopy
from prorata_cluster.backups.taking import copying_files, credentials_of
from prorata_core.disk import replacing, sync_directory
from prorata_core.errors import Conflict
from prorata_core.home import Home
from prorata_core.store import file
from prorata_core.store.marker import StoreMarker
from prorata_core.store_url import StoreUrl
from prorata_core.units import format_moment
from prorata_jobs.core import records


@dataclass(frozen=True, slots=True)
class Restored:
    taken_at: float
    unfinished_jobs: int
    next_job_id: int
    aside: Path | None
    """Where what it replaced is kept, if it replaced anything."""


def restore(home: Home, source: Path, url: StoreUrl | None = None) -> Restored:
    """Into the database at `url`, or else into files, wherever the home had its stores before."""
    with (
        format.reading(source) as items,
        teardown.locked(home),
        stores.stopped(home),
        tempfile.TemporaryDirectory(prefix=".restoring-", dir=home.path) as scratch,
    ):
        staged = Home(Path(scratch))
        copies = _unpack(source, items, staged)
        if copies.keys() != stores.STORES.keys():
            raise format.damaged(source)
        loaded = {
            name: _contents(copies[name]).records(source, store.version)
            for name, store in stores.STORES.items()
        }
        counted = loaded["jobs"].get(records.COUNTER_KEY, {}).get("last", 0)
        copies["jobs"].last_id = max(copies["jobs"].last_id, counted)
        markers = {
            name: marker_after(copies[name], known, time.time())
            for name, known in _last_known(home).items()
        }
        unfinished = sum(job.result is None for job in records.read_jobs(loaded["jobs"]))
        aside = _install(home, staged, url, markers) if url else None
        aside = _exchange(home, staged, markers, aside)
    return Restored(copies["jobs"].taken_at, unfinished, markers["jobs"].last_id + 1, aside)


def marker_after(copy: StoreCopy, known: StoreMarker | None, now: float) -> StoreMarker:
    """Counts that are past any which the store has reached since it was copied.

    Agents obey no earlier epoch than one that they have seen, and a job's id is never used again.
    A home that has had this store knows how far it got. Any other can only tell from the time.
    """
    unseen = 0
    if known is None or known.store_id != copy.store_id or known.epoch < copy.epoch:
        if now < copy.taken_at:
            made = format_moment(copy.taken_at)
            raise Conflict(f"the backup was made at {made}, which is still to come; set the clock")
        unseen = stores.most_counted_in(now - copy.taken_at)
    known = known or StoreMarker(copy.store_id)
    epoch = max(copy.epoch + unseen, known.epoch)
    return StoreMarker(copy.store_id, epoch, max(copy.last_id + unseen, known.last_id))


def _last_known(home: Home) -> dict[str, StoreMarker | None]:
    markers = {name: stores.last_known(store.path(home)) for name, store in stores.STORES.items()}
    if (url := stores.remembered(home)) is None:
        return markers
    from prorata_cluster.backups import postgres  # psycopg is an extra

    # A home's markers do not follow a database, so without its word they are only a floor.
    counts = postgres.last_counts(url)
    return {n: counts.get(n) or (m and replace(m, store_id="")) for n, m in markers.items()}


def _install(
    home: Home, staged: Home, url: StoreUrl, markers: dict[str, StoreMarker]
) -> Path | None:
    """Move the staged stores into the database, and leave its URL in their place."""
    from prorata_cluster.backups import postgres

    with copying_files(staged) as items:
        aside = postgres.install(home, url, items, markers)
    shutil.rmtree(staged.state)
    stores.remember(staged, url)
    return aside


def _contents(copy: StoreCopy) -> file.Contents:
    return file.Contents(copy.store_id, copy.epoch, copy.bodies)


def _unpack(source: Path, items: Iterable[Item], staged: Home) -> dict[str, StoreCopy]:
    copies: dict[str, StoreCopy] = {}
    staged.state.mkdir(mode=0o700)
    for item in items:
        if isinstance(item, StoreCopy):
            copies[item.name] = item
            file.create(stores.STORES[item.name].path(staged), _contents(item))
        elif isinstance(item, RowsCopy):
            if item.name not in copies:
                raise format.damaged(source)
            file.add_rows(stores.STORES[item.name].path(staged), item.bodies)
        else:
            path = staged.path / item.name
            path.parent.mkdir(exist_ok=True, mode=0o700)
            with replacing(path) as copy:
                copy.write(item.data)
    return copies


def _exchange(
    home: Home, staged: Home, markers: dict[str, StoreMarker], aside: Path | None
) -> Path | None:
    """The stores leave first and come last. So `up` refuses a home where this was cut short."""
    old = [path for path in sorted(home.state.iterdir()) if path.suffix != ".lock"]
    old += [path for path in credentials_of(home) if path.exists()]
    aside = stores.keep_aside(home, old, aside) if old else aside
    for name, marker in markers.items():
        marker.create(stores.STORES[name].path(home))
    store_files = [stores.url_file(staged), *(s.path(staged) for s in stores.STORES.values())]
    for path in (*credentials_of(staged), stores.archives_of(staged), *store_files):
        if path.exists():
            shutil.move(path, home.path / path.relative_to(staged.path))
    sync_directory(home.path)
    sync_directory(home.state)
    return aside
