"""A home's two stores together: checking them before a start, and replacing one that is lost."""

import contextlib
import math
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from prorata_core.errors import Conflict, Invalid, StorageError
from prorata_core.home import Home, write_private
from prorata_core.store import faults, file, writer
from prorata_core.store.marker import StoreMarker
from prorata_core.store_url import StoreUrl
from prorata_jobs.core import records
from prorata_jobs.service.keeping import ARCHIVES_DIRECTORY
from prorata_jobs.service.keeping import STORE_FILE as JOBS_FILE
from prorata_master.protocol import STORE_VERSION
from prorata_master.server.server import STORE_FILE as MASTER_FILE

# More than a cluster keeps up, of jobs or of starts.
_MOST_PER_SECOND = 1_000
_RELEASE_SECONDS = 30.0


@dataclass(frozen=True, slots=True)
class Store:
    file_name: str
    version: int
    """The version of its records' format."""

    def path(self, home: Home) -> Path:
        return home.state / self.file_name


MASTER = Store(MASTER_FILE, STORE_VERSION)
JOBS = Store(JOBS_FILE, records.VERSION)
STORES = {"master": MASTER, "jobs": JOBS}


def archives_of(home: Home) -> Path:
    return home.state / ARCHIVES_DIRECTORY


def url_file(home: Home) -> Path:
    return home.state / "postgresql.url"


def remembered(home: Home) -> StoreUrl | None:
    """Where the home's stores are, unless they are its own files."""
    if not (path := url_file(home)).exists():
        return None
    try:
        return StoreUrl.parse(path.read_text(errors="replace"))
    except Invalid:
        raise StorageError(f"{path} is damaged; remove it, and run `prorata up`") from None


def remember(home: Home, url: StoreUrl) -> None:
    home.state.mkdir(parents=True, exist_ok=True, mode=0o700)
    write_private(url_file(home), url.secret + "\n")


def prepare(home: Home, url: StoreUrl | None = None) -> None:
    """Refuse the home before anything has touched it, or make the stores of a new one."""
    _check_place(home, url)
    if url:
        _prepare_database(home, url)
    else:
        _prepare_files(home)


def check_same(home: Home, url: StoreUrl | None) -> None:
    """Refuse to give a running cluster other stores. Another URL of the same database will do."""
    _check_place(home, url)
    if url:
        from prorata_cluster import database  # psycopg is an extra

        database.prepare(url, _markers(home))


def await_release(home: Home) -> None:
    """Ray kills an actor some time after it is asked to. `prepare` names one that stays."""
    deadline = time.monotonic() + _RELEASE_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(Conflict), _writers_kept_out(home):
            return
        time.sleep(0.05)


def _markers(home: Home) -> dict[str, StoreMarker | None]:
    return {name: StoreMarker.of(store.path(home)) for name, store in STORES.items()}


def _check_place(home: Home, url: StoreUrl | None) -> None:
    has_files = any(store.path(home).exists() for store in STORES.values())
    if has_files if url else remembered(home):
        old = home.state if url else remembered(home)
        raise Conflict(
            f"the stores are in {old}, and the settings have {'a' if url else 'no'} `store`; check "
            "--config or, to move them, run `prorata backup FILE`, and then `prorata restore FILE`"
        )


def _prepare_database(home: Home, url: StoreUrl) -> None:
    from prorata_cluster import database  # psycopg is an extra

    home.state.mkdir(parents=True, exist_ok=True, mode=0o700)
    known = _markers(home)
    for name, store_id in database.prepare(url, known).items():
        if known[name] is None:
            StoreMarker(store_id).create(STORES[name].path(home))
    remember(home, url)


def _prepare_files(home: Home) -> None:
    with _writers_kept_out(home):
        found = {s: writer.inspect(s.path(home), s.version) for s in STORES.values()}
        missing = [store.path(home) for store, contents in found.items() if contents is None]
        # Both are made before either is used. So this shows a loss where no marker does.
        if missing and (archives_of(home).exists() or any(c and c.bodies for c in found.values())):
            raise faults.unusable(missing[0], "is missing")
        for path in missing:
            file.create(path, file.Contents())


def reset(home: Home, store: Store) -> Path:
    """Put an empty store in its place. Returns where the old one's files are kept."""
    path = store.path(home)
    with stopped(home):
        known = last_known(path)
        files = [path, *(file.companion(path, kind) for kind in ("journal", "wal", "shm"))]
        aside = keep_aside(home, [*files, archives_of(home)] if store is JOBS else files)
        contents = file.Contents()
        StoreMarker(contents.store_id, last_id=known.last_id if known else 0).create(path)
        file.create(path, contents)
    return aside


def most_counted_in(seconds: float) -> int:
    return math.ceil(max(seconds, 0) * _MOST_PER_SECOND)


def last_known(path: Path) -> StoreMarker | None:
    """Damage to the marker does not stand in the way of a repair."""
    with contextlib.suppress(StorageError):
        return StoreMarker.of(path)
    return None


@contextlib.contextmanager
def stopped(home: Home) -> Iterator[None]:
    """Refuse a cluster that is up. The caller holds the home's lock."""
    if home.cluster_file.exists():
        raise Conflict(f"the cluster in {home.path} is up; end it first with `prorata down`")
    with _writers_kept_out(home):
        yield


def keep_aside(home: Home, paths: Iterable[Path], aside: Path | None = None) -> Path:
    """Move those that exist into `aside` or a new directory of the home, and return that."""
    prefix = time.strftime("replaced-%Y%m%d-%H%M%S-")
    aside = aside or Path(tempfile.mkdtemp(prefix=prefix, dir=home.path))
    for path in filter(os.path.lexists, paths):
        target = aside / path.relative_to(home.path)
        target.parent.mkdir(exist_ok=True, mode=0o700)
        shutil.move(path, target)
    return aside


@contextlib.contextmanager
def _writers_kept_out(home: Home) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for store in STORES.values():
            stack.enter_context(writer.locked(store.path(home)))
        yield
