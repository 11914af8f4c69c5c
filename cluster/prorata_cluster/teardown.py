"""Ending what `up` started. Stored state stays."""

import asyncio
import contextlib
import fcntl
import os
import subprocess
import sys
import time
from collections.abc import Collection, Iterator, Mapping

from prorata_agent.supervisor import version_1
from prorata_cluster import reserve, stores
from prorata_cluster.credentials import local_endpoint
from prorata_cluster.nanny import Nanny
from prorata_cluster.nanny.agents import living_actors
from prorata_cluster.nanny.dismissal import dismiss
from prorata_cluster.progress import progress
from prorata_core.endpoint import is_loopback
from prorata_core.errors import Conflict, Invalid, NotFound, ProrataError, Unavailable
from prorata_core.home import Home
from prorata_core.ray_glue import embedded
from prorata_core.ray_glue.record import ClusterRecord
from prorata_sdk import Operator

_COURTESY_SECONDS = 30.0
_ASK_SECONDS = 2.0
_NANNY_SECONDS = 10.0
_KEEP_TASKS = "--keep-tasks"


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
        _take_off_their_ray(home, record)
    else:
        if head_is_alive(record):
            _remove_actors_aside(home)
        embedded.abandon(home, record)
        for name in record.adopted:
            with contextlib.suppress(ProrataError):  # What is left is killed next.
                dismiss(Nanny.of(home, name))
    clear_away(home, record)


def _remove_actors_aside(home: Home, *options: str) -> None:
    """In a process of its own, because a driver hangs or aborts if its Ray is unwell."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        subprocess.run(
            [sys.executable, "-P", "-m", __name__, *options],
            env=os.environ | {"PRORATA_HOME": str(home.path)},
            capture_output=True,
            timeout=_COURTESY_SECONDS * (4 if options else 1),
        )


def leave_cluster(home: Home) -> bool:
    """`down` on a worker that its cluster has not reached. Returns whether anything ran here."""
    nanny = Nanny.of(home)
    if living_actors(nanny):
        raise Conflict(
            "this machine is a worker of a running Ray; run `prorata down` on its head, "
            "or stop Ray here first"
        )
    had_master = any(name.startswith("master-") for name in nanny.names())
    return bool(dismiss(nanny)) or had_master


def stand_down(
    home: Home, record: ClusterRecord, behind: Mapping[str, str], *, end_ray: bool
) -> None:
    """End a running cluster's actors, but for the agents of the nodes `behind`, and no task."""
    if not end_ray:
        remove_actors(home, record, keep_tasks=True, spare=behind)
        stores.await_release(home)
        record.behind = dict(behind)
        return
    _remove_actors_aside(home, _KEEP_TASKS)
    for work_dir in home.agents.glob("*/"):
        try:
            version_1.untie(work_dir)
        except OSError as error:
            raise Unavailable(
                f"the tasks in {work_dir} would end with their Ray, as their supervisor does not "
                f"answer ({error}); run `prorata up` again"
            ) from None
    # A node is kept for as long as anything runs on it, and an idle nanny takes a moment to go.
    deadline = time.monotonic() + _NANNY_SECONDS
    for nanny in (Nanny.of(home, name) for name in record.nodes):
        while nanny.is_running and not nanny.names() and time.monotonic() < deadline:
            time.sleep(0.05)
    make_way(home, record)


def make_way(home: Home, record: ClusterRecord) -> None:
    """End what is left of a cluster's actors, and of an embedded Ray, and no task."""
    if record.embedded:
        embedded.abandon(home, record)
        record.save(home)
    else:
        with contextlib.suppress(NotFound):
            remove_actors(home, record, keep_tasks=True, spare=record.behind)


def clear_away(home: Home, record: ClusterRecord, *, keep_masters: bool = False) -> None:
    """Kill what is left of an embedded Ray, and forget the cluster."""
    if home.masters_file.exists() and not keep_masters:
        _stop_masters(home, record)
    nannies = [Nanny.of(home, name) for name in (*record.nodes, *record.adopted)]
    embedded.destroy(home, record)
    for nanny in nannies:
        for name in nanny.names():
            nanny.forget(name)
    if not keep_masters:
        home.address_file.unlink(missing_ok=True)
    home.cluster_file.unlink(missing_ok=True)
    reserve.replenish(home)


def _take_off_their_ray(home: Home, record: ClusterRecord) -> None:
    agents = _agents_by_node(home)
    emptied: set[str] = set()
    with contextlib.suppress(NotFound):
        emptied = remove_actors(home, record)
    here = dismiss(Nanny.of(home))
    if agents is None:
        whom = (
            ""
            if emptied or is_loopback(record.ray_address.rpartition(":")[0])
            else "the other machines"
        )
    else:
        whom = ", ".join(sorted(agents[node_id] for node_id in agents.keys() - emptied - here))
    if whom:
        progress.warning(
            f"could not reach {whom}, where tasks may still run; run `prorata down` there"
        )


def _agents_by_node(home: Home) -> dict[str, str] | None:
    """The host names of the agents that may have tasks, by node id, if the master can say."""

    async def ask() -> dict[str, str]:
        async with Operator(local_endpoint(home), patience_seconds=_ASK_SECONDS) as operator:
            view = await operator.agents()
        listed = [a.agent_info for a in (*view.agents, *view.lost_agents) if a.state != "gone"]
        return {info.node_id: info.hostname for info in (*listed, *view.recovered_agents)}

    try:
        return asyncio.run(ask())
    except (ProrataError, OSError):
        return None


def head_is_alive(record: ClusterRecord) -> bool:
    head = next(iter(record.nodes.values()), None)
    return head is not None and head.alive


def remove_actors(
    home: Home, record: ClusterRecord, *, keep_tasks: bool = False, spare: Collection[str] = ()
) -> set[str]:
    from prorata_cluster import actors
    from prorata_cluster.masters import placing

    with actors.joined(home, record):
        if keep_tasks:
            actors.kill_outdated(record, spare)
            return actors.remove(keep_tasks=True, spare=spare)
        placing.stop_queues(home)
        emptied = actors.remove()
        placing.stop(home)
        return emptied


def _stop_masters(home: Home, record: ClusterRecord) -> None:
    """Those that a start which failed, or a Ray that has ended, has left."""
    from prorata_cluster import actors
    from prorata_cluster.masters import placing

    with contextlib.ExitStack() as stack:
        if not record.embedded:
            with contextlib.suppress(ProrataError):
                stack.enter_context(actors.joined(home, record))
        placing.stop(home)


if __name__ == "__main__":
    if recorded := ClusterRecord.load(Home.find()):
        remove_actors(Home.find(), recorded, keep_tasks=_KEEP_TASKS in sys.argv)
