"""Starting and stopping the masters on their machines, from one that has joined their Ray."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from prorata_cluster import stores
from prorata_cluster.masters import addresses, local
from prorata_cluster.masters.spec import MasterSpec
from prorata_cluster.progress import progress
from prorata_core.access import Principal
from prorata_core.endpoint import Endpoint
from prorata_core.errors import NotFound, ProrataError, StorageError, Unavailable
from prorata_core.home import Home, write_private
from prorata_core.ray_glue.driver import living_nodes
from prorata_core.settings import Settings
from prorata_core.store.marker import StoreMarker
from prorata_core.store_url import StoreUrl
from prorata_sdk.jobs import JobClient

_CALL_SECONDS = 200.0
_QUEUE_SECONDS = 120.0


class _OutOfReach(Unavailable):
    """Ray has no node on that machine, or has just lost it."""


def start(
    home: Home, settings: Settings, tokens: Mapping[str, Principal] | None, admin: Endpoint
) -> None:
    """Have the masters of `settings` run, and no others.

    They start one at a time, so the first leads a new cluster, and a running one keeps a leader.
    """
    hosts = settings.masters
    absent: dict[str, str] = {}
    before = addresses.started(home)
    former = [host for host in before if host not in hosts]
    _list(home, [*hosts, *former])
    for host in hosts:
        spec = MasterSpec(host, home, addresses.settings_of(host, settings), tokens, admin.ca)
        try:
            _on(host, local.start, spec, spec.revision(), _shared_files(home, admin))
        except _OutOfReach:
            absent[host] = spec.revision()
    if absent:
        problem = (
            f"Ray has no living node on {', '.join(absent)}, so no master was started there; "
            "check `masters`, or start Ray there and run `prorata up` again"
        )
        if len(absent) == len(hosts):
            raise Unavailable(problem)
        progress.warning(problem)
    outdated = _shut_out(settings.store, absent) if settings.store else []
    _dismiss(home, former, keep=hosts)
    # A host that is not listed gets its master at the next `up`.
    missing = {*outdated, *(absent.keys() - before)}
    _list(home, [host for host in hosts if host not in missing])


def _shut_out(url: StoreUrl, absent: Mapping[str, str]) -> list[str]:
    """Returns the hosts whose masters differ from what they should be, and now cannot lead."""
    from prorata_cluster import database  # psycopg is an extra

    return [host for host, revision in absent.items() if database.admit_master(url, host, revision)]


def share_tokens(home: Home, admin: Endpoint) -> None:
    """An `up` on a master's machine would replace any principal's token that it lacks."""
    files = _shared_files(home, admin)
    if missed := _on_each(addresses.started(home), lambda home, _: local.share(home, files), home):
        progress.warning(
            f"could not copy {home.tokens} to {', '.join(missed)}; do that before you make "
            "one of them Ray's head"
        )


async def queue_ready(home: Home, admin: Endpoint) -> None:
    try:
        async with JobClient(admin, patience_seconds=_QUEUE_SECONDS) as jobs:
            with contextlib.suppress(NotFound):
                await jobs.get("0")
    except Unavailable as error:
        raise Unavailable(f"{error}; see {home.logs / 'jobs.log'} on the leading master") from None


def stop_queues(home: Home) -> None:
    _on_each(addresses.started(home), local.stop_queue, home)


def stop(home: Home) -> None:
    """Without Ray, it reaches only this machine's."""
    _dismiss(home, addresses.started(home), keep=())
    _list(home, [])


def _dismiss(home: Home, hosts: Sequence[str], *, keep: Sequence[str]) -> None:
    """Stop the masters on `hosts`, and let none but `keep` lead, should any come back."""
    if (hosts or keep) and (url := stores.remembered(home)):
        from prorata_cluster import database  # psycopg is an extra

        with contextlib.suppress(StorageError):  # `down` must work without the database.
            hosts = sorted({*hosts, *database.keep_only_masters(url, keep)})
    if missed := _on_each(hosts, local.stop, home):
        progress.warning(
            f"could not reach {', '.join(missed)}, where a master may still run; "
            "run `prorata down` there"
        )


def _list(home: Home, hosts: Sequence[str]) -> None:
    if hosts:
        write_private(home.masters_file, "".join(f"{host}\n" for host in hosts))
    else:
        home.masters_file.unlink(missing_ok=True)


def _shared_files(home: Home, endpoint: Endpoint) -> dict[Path, bytes]:
    """With these, another master's machine can take the place of this one."""
    markers = [StoreMarker.path_for(store.path(home)) for store in stores.STORES.values()]
    paths = [home.token_file, *home.tokens.glob("[!.]*"), stores.url_file(home), *markers]
    paths.append(home.masters_file)
    files = {path: path.read_bytes() for path in paths if path.exists()}
    files[home.address_file] = f"{endpoint.address}\n".encode()
    return files | ({home.ca_file: endpoint.ca} if endpoint.ca else {})


def _on_each(hosts: Sequence[str], work: Callable[[Home, str], None], home: Home) -> list[str]:
    """All at once. Returns the hosts on which it failed."""

    def fails(host: str) -> bool:
        with contextlib.suppress(ProrataError):
            _on(host, work, home, host)
            return False
        return True

    with ThreadPoolExecutor() as threads:
        return [
            host for host, failed in zip(hosts, threads.map(fails, hosts), strict=True) if failed
        ]


def _on(host: str, work: Callable[..., None], *arguments: Any) -> None:
    if addresses.is_this_machine(host):
        return work(*arguments)
    nodes = living_nodes() if ray.is_initialized() else []
    if (node := next((node for node in nodes if addresses.names_node(host, node)), None)) is None:
        raise _OutOfReach(host)
    there = {"ray.io/node-id": node["NodeID"]}
    task = ray.remote(num_cpus=0, max_calls=1, max_retries=0, label_selector=there)(work)
    try:
        ray.get(task.remote(*arguments), timeout=_CALL_SECONDS)
    except RayTaskError as error:
        if isinstance(error.cause, ProrataError):
            raise type(error.cause)(f"on {host}: {error.cause}") from None
        raise Unavailable(f"on {host}: {error.cause!r}") from None
    except RayError:
        raise _OutOfReach(host) from None
    return None
