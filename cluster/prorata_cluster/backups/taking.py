"""`prorata backup`: a copy of one moment, whether or not the cluster is running."""

import contextlib
import os
import resource
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from prorata_cluster import stores, teardown
from prorata_cluster.backups import format
from prorata_cluster.backups.format import FileCopy, Item, StoreCopy
from prorata_cluster.progress import progress
from prorata_core.errors import Conflict, Invalid, NotFound, StorageError
from prorata_core.home import Home
from prorata_core.store import faults, file
from prorata_core.store.marker import StoreMarker
from prorata_jobs.service.archives import digest_of


def back_up(home: Home, target: Path) -> None:
    if not home.state.exists():
        raise NotFound(f"{home.path} holds no cluster to back up; check PRORATA_HOME")
    _check_target(home, target)
    # A file stays open for each working directory.
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with teardown.locked(home), contextlib.ExitStack() as files:
        # The queue deletes a working directory only after a commit, and commits are held off. So
        # each that the copy names is there to be opened, and can then be read at leisure.
        with contextlib.ExitStack() as freeze:
            copies = [_copy(home, name, freeze) for name in stores.STORES]
            archives = _open_archives(home, files)
        try:
            format.write(target, _items(home, copies, archives))
        except OSError as error:
            raise StorageError(f"cannot back up to {target}: {error}") from None


def credentials_of(home: Home) -> list[Path]:
    return [home.token_file, home.tokens, home.ca_file]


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


def _copy(home: Home, name: str, freeze: contextlib.ExitStack) -> StoreCopy:
    path = stores.STORES[name].path(home)
    if not path.exists():
        raise faults.unusable(path, "is missing")
    contents = freeze.enter_context(file.frozen(path))
    marker = StoreMarker.of(path) or StoreMarker(contents.store_id)
    marker.check(path, contents.store_id)
    fields = {
        "name": name,
        "taken_at": time.time(),
        "store_id": contents.store_id,
        "epoch": max(contents.epoch, marker.epoch),
        "last_id": marker.last_id,
        "rows": [(*key, body) for key, body in contents.bodies.items()],
    }
    return StoreCopy.model_validate(fields)


def _open_archives(home: Home, files: contextlib.ExitStack) -> dict[Path, IO[bytes]]:
    archives: dict[Path, IO[bytes]] = {}
    for path in _files_in(stores.archives_of(home)):
        with contextlib.suppress(FileNotFoundError):  # Its last job ended before the copy.
            archives[path] = files.enter_context(path.open("rb"))
    return archives


def _items(home: Home, copies: list[StoreCopy], archives: dict[Path, IO[bytes]]) -> Iterator[Item]:
    yield from copies
    for path in (home.token_file, home.ca_file, *_files_in(home.tokens)):
        if path.exists():
            yield FileCopy(name=str(path.relative_to(home.path)), data=path.read_bytes())
    for path, archive in archives.items():
        if digest_of(data := archive.read()) == path.name:
            yield FileCopy(name=str(path.relative_to(home.path)), data=data)
        else:
            progress.warning(f"{path} is damaged and is left out; the jobs that need it will fail")


def _files_in(directory: Path) -> list[Path]:
    """The files in a directory, but not those still being written, which start with a dot."""
    return sorted(path for path in directory.glob("[!.]*") if path.is_file())
