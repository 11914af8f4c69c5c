"""Ending what `up` started. Stored state stays."""

import contextlib
import fcntl
import os
import subprocess
import sys
from collections.abc import Iterator

from prorata_cluster import reserve
from prorata_cluster.progress import progress
from prorata_core.errors import Invalid, NotFound
from prorata_core.home import Home
from prorata_core.ray_glue import embedded
from prorata_core.ray_glue.record import ClusterRecord

_COURTESY_SECONDS = 30.0


@contextlib.contextmanager
def locked(home: Home) -> Iterator[None]:
    """Be the only one to start or end the cluster of `home`."""
    try:
        home.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = home.lock_file.open("a")
    except OSError as error:
        raise Invalid(
            f"cannot use {home.path}: {error.strerror}; set PRORATA_HOME to a directory of yours"
        ) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            progress.info(f"Waiting for another `prorata up` or `down` in {home.path}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def take_down(home: Home, record: ClusterRecord) -> None:
    """Let tasks end within their grace periods, and then end everything."""
    if not record.embedded:
        # If that Ray has ended, so have our actors.
        with contextlib.suppress(NotFound):
            remove_actors(home, record)
    elif head_is_alive(record):
        # In a process of its own, because a driver hangs or aborts if its Ray is unwell.
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(
                [sys.executable, "-P", "-m", __name__],
                env=os.environ | {"PRORATA_HOME": str(home.path)},
                capture_output=True,
                timeout=_COURTESY_SECONDS,
            )
    clear_away(home, record)


def clear_away(home: Home, record: ClusterRecord) -> None:
    """Kill what is left of an embedded Ray, and forget the cluster."""
    if record.embedded:
        embedded.destroy(home, record)
    home.address_file.unlink(missing_ok=True)
    home.cluster_file.unlink(missing_ok=True)
    reserve.replenish(home)


def head_is_alive(record: ClusterRecord) -> bool:
    head = next(iter(record.nodes.values()), None)
    return head is not None and head.alive


def remove_actors(home: Home, record: ClusterRecord) -> None:
    from prorata_cluster import actors

    with actors.joined(home, record):
        actors.remove()


if __name__ == "__main__":
    if recorded := ClusterRecord.load(Home.find()):
        remove_actors(Home.find(), recorded)
