"""`prorata up`: from settings to a cluster whose agents have registered."""

import asyncio
import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from pydantic import BaseModel

from prorata_cluster import network, reserve, stores, teardown
from prorata_cluster.credentials import Credentials, checked_ca, local_endpoint, make_credentials
from prorata_cluster.machine import Share, node_name, ray_parameters, with_hidden, with_resources
from prorata_cluster.masters import addresses
from prorata_cluster.progress import progress
from prorata_cluster.role_file import apply_principals, apply_roles, check_roles
from prorata_core.endpoint import Endpoint, is_loopback, join_address
from prorata_core.errors import Conflict, Invalid, NotFound, ProrataError, Unavailable
from prorata_core.home import Home, write_private
from prorata_core.ray_glue import embedded
from prorata_core.ray_glue.record import ClusterRecord
from prorata_core.resources import Resources, format_resources
from prorata_core.settings import Settings
from prorata_core.wire.master_pb2 import Call, Response
from prorata_core.wire.principals_pb2 import Applied
from prorata_sdk import Operator

if TYPE_CHECKING:
    from prorata_cluster.actors import Actors

_EMBEDDED_PATIENCE_SECONDS = 120.0
# On someone else's Ray, one slow node must not fail the start of all the others.
_SHARED_PATIENCE_SECONDS = 30.0


@dataclass(frozen=True, slots=True)
class Request:
    """What was asked for. None stands for what was not said."""

    config: Path | None
    settings: Settings
    nodes: int | None = None
    resources: str | None = None
    ray_address: str | None = None
    bind: str | None = None

    def digests(self) -> dict[str, str]:
        """A digest of each setting that takes a restart to change."""
        values = {key: value for key, value in self.settings if key not in ("roles", "principals")}
        for rights in self.settings.principals.values():
            if rights.token_file:
                values[f"hiding {rights.token_file} from tasks"] = True
        values["--nodes"] = self.nodes or 1
        values["--resources"] = self.resources
        values["--ray-address"] = self.ray_address
        return {key: _digest(value) for key, value in values.items()}

    def states(self, key: str) -> bool:
        flags = {
            "--nodes": self.nodes,
            "--resources": self.resources,
            "--ray-address": self.ray_address,
            "bind": self.bind or self.config,
        }
        return flags.get(key, self.config) is not None


def _digest(setting: object) -> str:
    def plain(value: object) -> object:
        if isinstance(value, Resources):
            return format_resources(value)
        return dict(value) if isinstance(value, BaseModel) else str(value)

    return hashlib.sha256(json.dumps(setting, default=plain, sort_keys=True).encode()).hexdigest()


@dataclass(slots=True)
class Outcome:
    record: ClusterRecord
    endpoint: Endpoint
    started: bool
    """Whether this call started the cluster, which may have been up already."""
    roles: Response.UpdateRoles
    principals: Applied
    needs_restart: list[str]
    absent: Sequence[str] = ()
    """The nodes of Ray's whose agents have not registered yet."""


def bring_up(home: Home, request: Request) -> Outcome:
    check_roles(request.settings, request.config)
    request = replace(request, settings=addresses.with_bind(request.settings))
    with teardown.locked(home):
        record = ClusterRecord.load(home)
        running = record and _is_running(home, record)
        if record and running and not _moves_masters(home, record, request):
            return _repeat(home, record, request)
        if record:
            _check_can_adopt(record, request)
            progress.info(
                "Starting the masters; tasks run on"
                if running
                else "The last cluster here did not end with `prorata down`; adopting its tasks"
            )
            teardown.make_way(home, record)
        with reserve.drawn_on(home):
            return _start(home, request, record)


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
    digests = request.digests()
    changed = [k for k in digests if request.states(k) and digests[k] != record.settings.get(k)]

    async def update() -> tuple[Response.UpdateRoles, Applied]:
        async with Operator(endpoint) as operator:
            await operator.execute(Call(type=Call.GET_HEALTH))
            return await _apply_file(operator, home, request, only_roles="auth" in changed)

    try:
        roles, principals = asyncio.run(update())
    except Unavailable:
        raise Unavailable(
            f"the cluster is up, but its master does not answer; see {home.logs / 'master.log'}, "
            "or run `prorata down` and then `prorata up`"
        ) from None
    return Outcome(record, endpoint, False, roles, principals, changed)


async def _apply_file(
    operator: Operator, home: Home, request: Request, *, only_roles: bool = False
) -> tuple[Response.UpdateRoles, Applied]:
    """Principals come first, so that a fault in the roles does not keep a token working."""
    settings, principals = request.settings, Applied()
    if request.config and settings.auth == "token" and not only_roles:
        keyring = make_credentials(home, settings).keyring
        principals = await apply_principals(operator, home, settings, keyring)
    return await apply_roles(operator, settings, request.config), principals


def _start(home: Home, request: Request, earlier: ClusterRecord | None) -> Outcome:
    settings = with_resources(request.settings, request.resources or "")
    settings = network.with_ports(settings, _last_ports(home, earlier))
    stores.prepare(home, settings.store)
    credentials = make_credentials(home, settings)
    record = ClusterRecord(request.ray_address or "", settings=request.digests())
    record.adopted = earlier.adopted if earlier else {}
    home.logs.mkdir(exist_ok=True)
    start = _Start(home, request, settings, credentials, record)
    try:
        return start.on_their_ray() if request.ray_address else start.on_our_ray()
    except BaseException:
        if not earlier:
            teardown.clear_away(home, record)
        elif record.embedded:
            teardown.make_way(home, record)
        else:
            earlier.save(home)
        raise


def _last_ports(home: Home, earlier: ClusterRecord | None) -> dict[str, int]:
    if not (earlier and earlier.http_url and home.address_file.exists()):
        return {}
    last = {"http_port": earlier.http_url, "grpc_port": local_endpoint(home).address}
    return {key: int(address.rpartition(":")[2]) for key, address in last.items()}


@dataclass(slots=True)
class _Start:
    home: Home
    request: Request
    settings: Settings
    credentials: Credentials
    record: ClusterRecord

    def on_our_ray(self) -> Outcome:
        host = network.master_host(self.settings)
        endpoint = self._endpoint(host)
        names = [node_name(number + 1) for number in range(self.request.nodes or 1)]
        # A node that has outlived the last Ray comes back too, for the sake of its tasks.
        names += sorted(self.record.adopted.keys() - set(names))
        embedded.create(self.home, self.record)
        head, *others = nodes = [embedded.StartingNode(self.home, self.record, n) for n in names]
        head.begin(ray_parameters(self.settings, names[0], len(names)))
        # Here, so that Ray is imported while the head starts.
        from prorata_cluster import actors
        from prorata_core.ray_glue.private import machine_memory_bytes

        share = Share.of(
            len(names), machine_memory_bytes(), shutil.disk_usage(self.home.path).total
        )
        head.wait()
        for name, node in zip(names[1:], nodes[1:], strict=True):
            node.begin(ray_parameters(self.settings, name, len(names)))
        # Ray's daemons have a home of their own, and tasks get the user's back.
        environment = {"HOME": os.path.expanduser("~")}
        with actors.joined(self.home, self.record):
            placed = self._place(endpoint, host, share, environment)
            for node in others:
                node.wait()
            return asyncio.run(self._finish(placed, endpoint, host))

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
            endpoint = self._endpoint(host)
            progress.warning(sharing.notice(living_nodes(), self.settings.agent))
            self.record.save(self.home)
            try:
                placed = self._place(endpoint, host, None, {})
                return asyncio.run(self._finish(placed, endpoint, host))
            except BaseException:
                actors.remove(keep_tasks=True)
                raise

    def _endpoint(self, host: str) -> Endpoint:
        """The masters' addresses, with the admin's token."""
        tls, hosts = self.settings.tls, self.settings.masters or [host]
        ca, *_ = [checked_ca(tls, each) if tls else None for each in hosts]
        address = ",".join(join_address(each, self.settings.grpc_port) for each in hosts)
        return Endpoint(address, self.credentials.admin_token, ca)

    def _place(
        self, admin: Endpoint, host: str, share: Share | None, task_environment: dict[str, str]
    ) -> "Actors":
        from prorata_cluster import actors
        from prorata_cluster.controller.actor import AgentPlan

        agent = Endpoint(admin.address, self.credentials.agent_token, admin.ca)
        secrets = self.home.path, self.request.config, self.record.ray_directory
        plan = AgentPlan(
            with_hidden(self.settings, *secrets), agent, self.home, task_environment, share
        )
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
        return Outcome(self.record, endpoint, True, roles, principals, [], late)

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
