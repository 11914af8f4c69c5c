"""`prorata up`: from settings to a cluster whose agents have registered."""

import asyncio
import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from prorata_cluster import network, reserve, stores, teardown
from prorata_cluster.credentials import (
    Credentials,
    admin_endpoint,
    local_endpoint,
    make_credentials,
)
from prorata_cluster.machine import Share, node_names, ray_parameters, with_hidden, with_resources
from prorata_cluster.masters import addresses
from prorata_cluster.progress import progress
from prorata_cluster.request import Request
from prorata_cluster.role_file import apply_principals, apply_roles, check_roles
from prorata_core import __version__
from prorata_core.endpoint import Endpoint, is_loopback, join_address
from prorata_core.errors import Conflict, Invalid, NotFound, ProrataError, Unavailable
from prorata_core.home import Home, write_private
from prorata_core.ray_glue import embedded
from prorata_core.ray_glue.record import ClusterRecord
from prorata_core.releases import is_before
from prorata_core.settings import Settings
from prorata_core.wire.master_pb2 import Call, Response
from prorata_core.wire.principals_pb2 import Applied
from prorata_sdk import Operator

if TYPE_CHECKING:
    from prorata_cluster.actors import Actors

_EMBEDDED_PATIENCE_SECONDS = 120.0
# On someone else's Ray, one slow node must not fail the start of all the others.
_SHARED_PATIENCE_SECONDS = 30.0


@dataclass(slots=True)
class Outcome:
    record: ClusterRecord
    endpoint: Endpoint
    started: bool
    """Whether this call started the cluster, which may have been up already."""
    roles: Response.UpdateRoles
    principals: Applied
    absent: Sequence[str] = ()
    """The nodes of Ray's whose agents have not registered yet."""
    changed: Sequence[str] = ()
    """The settings and options in which a running cluster was changed."""
    earlier_version: str | None = None
    """Set if this call upgraded it."""


def bring_up(home: Home, request: Request) -> Outcome:
    check_roles(request.settings, request.config)
    with teardown.locked(home):
        record = ClusterRecord.load(home)
        if record and _is_running(home, record):
            return _continue(home, record, request)
        request = replace(request, settings=addresses.with_bind(request.settings))
        if record:
            _check_can_adopt(record, request)
            progress.info(
                "The last cluster here did not end with `prorata down`; adopting its tasks"
            )
            teardown.make_way(home, record)
        return _start(home, request, record)


def _continue(home: Home, record: ClusterRecord, request: Request) -> Outcome:
    """Bring a running cluster in line with `request` and with this version."""
    if is_before(__version__, record.release):
        raise Conflict(
            f"the cluster runs prorata {record.release}, and this is {__version__}; "
            "use that version, since an earlier one may not read its stores"
        )
    _check_same_ray(record, request)
    request = request.continuing(record)
    request = replace(request, settings=addresses.with_bind(request.settings))
    changed = request.changes(record)
    if "masters" not in changed and _moves_masters(home, record, request):
        changed.append("masters")
    if changed or record.release != __version__ or _have_caught_up(home, record):
        return _change(home, record, request, changed)
    return _repeat(home, record, request)


def _have_caught_up(home: Home, record: ClusterRecord) -> bool:
    if not record.behind:
        return False
    from prorata_cluster.changes import preflight

    return preflight.have_caught_up(home, record)


def _change(home: Home, record: ClusterRecord, request: Request, changed: list[str]) -> Outcome:
    """Replace the actors. If the new ones do not start, go back to the settings that worked."""
    from prorata_cluster.changes import preflight

    _check_can_adopt(record, request)
    upgraded = record.release if record.release != __version__ else None
    plan = preflight.plan(home, record, request, changed)
    earlier, earlier_ports = Request.of(record), network.last_ports(home, record)
    progress.info("Replacing the master, the job queue and the agents; tasks run on")
    teardown.stand_down(home, record, plan.behind, end_ray=plan.restarts_ray)
    try:
        keep_ray = record.embedded and not plan.restarts_ray
        outcome = _start(home, request, record, plan.ports, keep_ray=keep_ray)
    except ProrataError as error:
        if earlier is None or not changed:
            raise
        progress.warning(f"{error}; going back to the earlier settings")
        _start(home, earlier, ClusterRecord.load(home), earlier_ports)
        raise type(error)(f"{error}; the cluster runs on with its earlier settings") from None
    return replace(outcome, started=False, changed=changed, earlier_version=upgraded)


def _check_same_ray(record: ClusterRecord, request: Request) -> None:
    asked = request.ray_address
    if record.embedded:
        is_same = asked is None
    elif asked in (None, "auto", record.ray_address):
        is_same = request.nodes is None
    else:
        host, _, port = str(asked).rpartition(":")
        is_same = record.ray_address.endswith(f":{port}") and addresses.is_this_machine(host)
    if not is_same:
        where = "a Ray of its own" if record.embedded else f"the Ray at {record.ray_address}"
        raise Conflict(
            f"the cluster runs on {where}, and cannot move with its tasks; "
            f"drop {'--ray-address' if asked else '--nodes'}, or run `prorata down` first"
        )


def _moves_masters(home: Home, record: ClusterRecord, request: Request) -> bool:
    """Whether `masters` has changed, or names a machine that was out of reach until now."""
    started, wanted = set(addresses.started(home)), set(request.settings.masters)
    return bool(started and wanted and started != wanted and not record.embedded)


def _check_can_adopt(earlier: ClusterRecord, request: Request) -> None:
    """Refuse a start that the agents of the last cluster could not find."""
    if earlier.embedded == bool(request.ray_address):
        where = "a Ray of its own" if earlier.embedded else f"the Ray at {earlier.ray_address}"
        fix = "drop" if earlier.embedded else "start that Ray, and add"
        raise Conflict(
            f"the last cluster here ran on {where}, and its tasks may still run; "
            f"{fix} --ray-address to adopt them, or end them with `prorata down`"
        )
    host = urlsplit(earlier.http_url).hostname
    if host and not earlier.embedded and is_loopback(request.settings.bind) > is_loopback(host):
        raise Invalid(
            f"the master would listen on {request.settings.bind}, and the agents of the last "
            f"cluster look for it at {host}; add --bind 0.0.0.0"
        )


def _is_running(home: Home, record: ClusterRecord) -> bool:
    if not record.http_url or not home.address_file.exists():
        return False
    if record.embedded:
        return teardown.head_is_alive(record)
    from prorata_cluster import actors

    with contextlib.suppress(NotFound), actors.joined(home, record):
        return actors.are_placed()
    return False


def _repeat(home: Home, record: ClusterRecord, request: Request) -> Outcome:
    endpoint = local_endpoint(home)

    async def update() -> tuple[Response.UpdateRoles, Applied]:
        async with Operator(endpoint) as operator:
            await operator.execute(Call(type=Call.GET_HEALTH))
            return await _apply_file(operator, home, request)

    try:
        roles, principals = asyncio.run(update())
    except Unavailable:
        raise Unavailable(
            f"the cluster is up, but its master does not answer; see {home.logs / 'master.log'}, "
            "or run `prorata down` and then `prorata up`"
        ) from None
    if principals.changes and addresses.started(home):
        from prorata_cluster import actors
        from prorata_cluster.masters import placing

        with actors.joined(home, record):
            placing.share_tokens(home, endpoint)
    return Outcome(record, endpoint, False, roles, principals)


async def _apply_file(
    operator: Operator, home: Home, request: Request
) -> tuple[Response.UpdateRoles, Applied]:
    """Principals come first, so that a fault in the roles does not keep a token working."""
    settings, principals = request.settings, Applied()
    if request.config and settings.auth == "token":
        keyring = make_credentials(home, settings).keyring
        principals = await apply_principals(operator, home, settings, keyring)
    return await apply_roles(operator, settings, request.config), principals


def _start(
    home: Home,
    request: Request,
    earlier: ClusterRecord | None,
    ports: Mapping[str, int] | None = None,
    *,
    keep_ray: bool = False,
) -> Outcome:
    """`ports` have been checked already. With `keep_ray`, the embedded Ray of `earlier` runs."""
    settings = with_resources(request.settings, request.resources or "")
    if ports:
        settings = settings.model_copy(update=ports)
    else:
        settings = network.with_ports(settings, network.last_ports(home, earlier))
    record = ClusterRecord(request.ray_address or "", release=__version__)
    if earlier and keep_ray:
        record = replace(earlier, http_url="")
    elif earlier:
        record.adopted, record.behind = earlier.adopted, earlier.behind
    with reserve.drawn_on(home):
        return _start_on_record(home, request, settings, record, earlier)


def _start_on_record(
    home: Home,
    request: Request,
    settings: Settings,
    record: ClusterRecord,
    earlier: ClusterRecord | None,
) -> Outcome:
    stores.prepare(home, settings.store)
    credentials = make_credentials(home, settings)
    request.write_to(record)
    home.logs.mkdir(exist_ok=True)
    start = _Start(home, request, settings, credentials, record)
    # On a standby's machine, the home knows of masters that another machine's `up` has started.
    found_masters = bool(addresses.started(home))
    try:
        return start.on_their_ray() if request.ray_address else start.on_our_ray()
    except BaseException:
        if not earlier:
            teardown.clear_away(home, record, keep_masters=found_masters)
        elif record.embedded:
            teardown.make_way(home, record)
        else:
            earlier.save(home)
        raise


@dataclass(slots=True)
class _Start:
    home: Home
    request: Request
    settings: Settings
    credentials: Credentials
    record: ClusterRecord

    def on_our_ray(self) -> Outcome:
        host = network.master_host(self.settings)
        endpoint = admin_endpoint(self.settings, host, self.credentials)
        others = [] if self.record.nodes else self._start_nodes()
        from prorata_cluster import actors

        share = Share.of_this_machine(self.request.nodes or 1, self.home)
        # Ray's daemons have a home of their own, and tasks get the user's back.
        environment = {"HOME": os.path.expanduser("~")}
        with actors.joined(self.home, self.record):
            placed = self._place(endpoint, host, share, environment)
            for node in others:
                node.wait()
            return asyncio.run(self._finish(placed, endpoint, host))

    def _start_nodes(self) -> list[embedded.StartingNode]:
        """Returns once the head runs, with the others, which are still starting."""
        names = node_names(self.request.nodes or 1)
        # A node that has outlived the last Ray comes back too, for the sake of its tasks.
        if kept := sorted(self.record.adopted.keys() - set(names)):
            progress.info(f"Keeping {', '.join(kept)}, where tasks may still run")
            names += kept
        self.request = replace(self.request, nodes=len(names))
        self.request.write_to(self.record)
        embedded.create(self.home, self.record)
        head, *others = [embedded.StartingNode(self.home, self.record, name) for name in names]
        head.begin(ray_parameters(self.settings, names[0], len(names)))
        import prorata_cluster.actors  # noqa: F401  (Ray is imported while the head starts.)

        head.wait()
        for name, node in zip(names[1:], others, strict=True):
            node.begin(ray_parameters(self.settings, name, len(names)))
        return others

    def on_their_ray(self) -> Outcome:
        from prorata_cluster import actors, sharing
        from prorata_core.ray_glue.driver import living_nodes

        with actors.joined(self.home, self.record):
            head_ip = actors.head_node()["NodeManagerAddress"]
            self.record.ray_address = actors.ray_address()
            if actors.are_placed():
                address = self.record.ray_address
                raise Conflict(
                    f"the Ray at {address} runs prorata already, from another PRORATA_HOME; "
                    f"use that one, or end it with `prorata down --ray-address {address}`"
                )
            network.check_on_head(head_ip)
            network.check_reachable(self.settings, head_ip, actors.node_ips())
            host = network.master_host(self.settings, head_ip)
            endpoint = admin_endpoint(self.settings, host, self.credentials)
            progress.warning(sharing.notice(living_nodes(), self.settings.agent))
            self.record.save(self.home)
            try:
                placed = self._place(endpoint, host, None, {})
                return asyncio.run(self._finish(placed, endpoint, host))
            except BaseException:
                actors.remove(keep_tasks=True, spare=self.record.behind)
                raise

    def _place(
        self, admin: Endpoint, host: str, share: Share | None, task_environment: dict[str, str]
    ) -> "Actors":
        from prorata_cluster import actors
        from prorata_cluster.controller.actor import AgentPlan

        agent = Endpoint(admin.address, self.credentials.agent_token, admin.ca)
        secrets = self.home.path, self.request.source, self.record.ray_directory
        settings, spared = with_hidden(self.settings, *secrets), frozenset(self.record.behind)
        plan = AgentPlan(settings, agent, self.home, task_environment, share, spared)
        return actors.place(self.home, plan, self.credentials, admin, host)

    async def _finish(self, placed: "Actors", endpoint: Endpoint, host: str) -> Outcome:
        from prorata_cluster.actors import stop_awaiting_agents

        ours = self.record.embedded
        await placed.master_ready()
        async with Operator(endpoint) as operator:
            # Roles first, so that no offer is made without them.
            roles, principals = await _apply_file(operator, self.home, self.request)
            patience = _EMBEDDED_PATIENCE_SECONDS if ours else _SHARED_PATIENCE_SECONDS
            late = await placed.absent_agents(operator, patience)
            if absent := ", ".join(late):
                if ours:
                    raise ProrataError(f"no agent started on {absent}; see {self.home.logs}")
                progress.warning(
                    f"no agent has registered from {absent} yet; if that lasts, see agent.log "
                    f"below {self.home.agents} there"
                )
            if ours:
                await stop_awaiting_agents(operator)
            await placed.queue_ready()
        self._publish(endpoint, host)
        return Outcome(self.record, endpoint, True, roles, principals, late)

    def _publish(self, endpoint: Endpoint, host: str) -> None:
        """Let other commands find the cluster."""
        if endpoint.ca:
            self.home.ca_file.write_bytes(endpoint.ca)
        else:
            self.home.ca_file.unlink(missing_ok=True)
        write_private(self.home.address_file, endpoint.address + "\n")
        scheme = "https" if endpoint.ca else "http"
        self.record.http_url = f"{scheme}://{join_address(host, self.settings.http_port)}"
        self.record.save(self.home)
