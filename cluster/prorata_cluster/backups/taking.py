"""`prorata backup`: a copy of one moment, whether or not the cluster is running."""

import contextlib
import os
import time
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import IO

from prorata_cluster import stores, teardown
from prorata_cluster.backups import format
from prorata_cluster.backups.exposure import check_hidden
from prorata_cluster.backups.format import Item, RowsCopy, StoreCopy
from prorata_cluster.request import Request
from prorata_core.errors import Conflict, Invalid, NotFound, StorageError
from prorata_core.home import Home
from prorata_core.open_files import allow_most_open_files
from prorata_core.ray_glue.record import ClusterRecord
from prorata_core.settings import Settings
from prorata_core.store import faults, file
from prorata_core.store.marker import StoreMarker


def back_up(home: Home, target: Path, settings: Settings) -> None:
    """`settings` count only if the cluster is down."""
    if not home.state.exists():
        raise NotFound(f"{home.path} holds no cluster to back up; check PRORATA_HOME")
    _check_target(home, target)
    with teardown.locked(home), _copying(home) as items:
        running = (record := ClusterRecord.load(home)) and Request.of(record)
        master = next(items)
        assert isinstance(master, StoreCopy)
        try:
            check_hidden(home, target, running.settings if running else settings, master)
            format.write(target, format.credentials(home), [master], items)
        except OSError as error:
            raise StorageError(f"cannot back up to {target}: {error}") from None


@contextlib.contextmanager
def copying_files(home: Home) -> Iterator[Iterator[Item]]:
    """The stores in SQLite, and the working directories beside them."""
    allow_most_open_files()  # A file stays open for each working directory.
    with contextlib.ExitStack() as files:
        # The queue deletes a working directory only after a commit, and commits are held off. So
        # each that the copy names is there to be opened, and can then be read at leisure.
        with contextlib.ExitStack() as freeze:
            copies = [_copy(home, name, freeze) for name in stores.STORES]
            archives = _open_archives(home, files)
        yield _items(copies, archives)


def credentials_of(home: Home) -> list[Path]:
    return [home.token_file, home.tokens, home.ca_file]


def _copying(home: Home) -> contextlib.AbstractContextManager[Iterator[Item]]:
    if (url := stores.remembered(home)) is None:
        return copying_files(home)
    from prorata_cluster.backups import postgres  # psycopg is an extra

    return postgres.copying(url)


def _check_target(home: Home, target: Path) -> None:
    place = target.parent.resolve() / target.name
    markers = StoreMarker.path_for(stores.JOBS.path(home)).parent
    ours = [home.state, markers, home.cluster_file, home.address_file, *credentials_of(home)]
    if any(place.is_relative_to(path.resolve()) for path in ours):
        raise Invalid(f"{target} is among the cluster's own files; name a file elsewhere")
    if os.path.lexists(target) and (target.is_symlink() or not target.is_file()):
        raise Invalid(f"{target} is not a plain file; name one, or a new one")
    if target.exists() and not format.may_replace(target):
        raise Conflict(f"{target} is there already, and is no backup; name a new file")
    if not target.parent.is_dir():
        raise Invalid(f"there is no directory {target.parent}; make it first")


def _copy(home: Home, name: str, freeze: contextlib.ExitStack) -> Iterator[Item]:
    """The records as they are now, and their rows, which are read later."""
    path = stores.STORES[name].path(home)
    if not path.exists():
        raise faults.unusable(path, "is missing")
    contents = freeze.enter_context(file.frozen(path))
    marker = StoreMarker.of(path) or StoreMarker(contents.store_id)
    marker.check(path, contents.store_id)
    marker = marker.at_least(StoreMarker(contents.store_id, contents.epoch))
    pages = file.rows(path, contents.last_row)
    return chain(
        [StoreCopy.of(name, marker, contents.bodies, time.time())],
        (RowsCopy.model_validate({"name": name, "rows": format.flat(page)}) for page in pages),
    )


def _open_archives(home: Home, files: contextlib.ExitStack) -> dict[Path, IO[bytes]]:
    archives: dict[Path, IO[bytes]] = {}
    for path in format.files_in(stores.archives_of(home)):
        with contextlib.suppress(FileNotFoundError):  # Its last job ended before the copy.
            archives[path] = files.enter_context(path.open("rb"))
    return archives


def _items(copies: list[Iterator[Item]], archives: dict[Path, IO[bytes]]) -> Iterator[Item]:
    yield from chain(*copies)
    for path, archive in archives.items():
        yield from format.working_dir(path.name, archive.read())
