"""All that is checked before a running cluster is touched. A refusal leaves it serving."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from prorata_cluster import actors, network, stores
from prorata_cluster.changes import installed, offers
from prorata_cluster.changes.holdings import Holdings
from prorata_cluster.credentials import admin_endpoint, local_endpoint, make_credentials
from prorata_cluster.machine import Share, with_resources
from prorata_cluster.masters.addresses import names_node
from prorata_cluster.progress import progress
from prorata_cluster.request import Request
from prorata_core import __version__
from prorata_core.errors import Conflict, Unavailable
from prorata_core.home import Home
from prorata_core.ray_glue import private
from prorata_core.ray_glue.driver import living_nodes
from prorata_core.ray_glue.record import ClusterRecord
from prorata_core.settings import Settings
from prorata_sdk import Operator

# Ray counts a node's resources once.
_NEED_A_NEW_RAY = {"--nodes", "--resources", "agent.resources"}
_RECOVERY_SECONDS = 30.0
_POLL_SECONDS = 0.25


@dataclass(slots=True)
class Plan:
    ports: Mapping[str, int]
    restarts_ray: bool = False
    behind: dict[str, str] = field(default_factory=dict)
    """By node id, the other versions that are installed. Those nodes keep their agents."""


def plan(home: Home, record: ClusterRecord, request: Request, changed: Sequence[str]) -> Plan:
    settings = with_resources(request.settings, request.resources or "")
    settings = network.with_ports(settings, network.last_ports(home, record), running=True)
    planned = Plan({"http_port": settings.http_port, "grpc_port": settings.grpc_port})
    earlier = Request.of(record) or request
    before = with_resources(earlier.settings, earlier.resources or "")
    holdings = asyncio.run(_ask_master(home))
    if record.embedded:
        # Another version may come with another Ray, or be in another Python.
        is_stale = record.release != __version__ or not holdings.agents
        planned.restarts_ray = is_stale or not _NEED_A_NEW_RAY.isdisjoint(changed)
        host, count = network.master_host(settings), request.nodes or 1
        share = Share.of_this_machine(count, home)
        would_offer = offers.on_our_ray(holdings.agents, settings, before, count, share)
        if not planned.restarts_ray:
            would_offer = {agent: offer for agent, offer in would_offer.items() if offer}
        behind: list[str] = []
    else:
        with actors.joined(home, record):
            head_ip, nodes = actors.head_node()["NodeManagerAddress"], living_nodes()
            network.check_reachable(settings, head_ip, actors.node_ips())
            planned.behind = installed.other_versions(node["NodeID"] for node in nodes)
        host = network.master_host(settings, head_ip)
        behind = _describe_behind(settings, nodes, planned.behind)
        replaced = [node for node in nodes if node["NodeID"] not in planned.behind]
        would_offer = offers.on_their_ray(holdings.agents, settings, replaced)

    if _moves(home, settings, host) or "auth" in changed:
        consequence = "the master's address, certificate authority or `auth` would change"
        holdings.check_frameworks(consequence)
        if behind:
            raise Conflict(f"{consequence}; first install {__version__} on {', '.join(behind)}")
    if "http_port" in changed:
        holdings.check_frameworks("the master's HTTP port would change")
    if planned.restarts_ray:
        holdings.check_frameworks("the embedded Ray would restart")
    holdings.check_nodes(would_offer)
    holdings.check_providers(before.providers, settings.providers)
    holdings.check_leases()
    stores.check_same(home, settings.store)
    if behind:
        progress.warning(
            f"the agents on {', '.join(behind)} stay as they are, with their settings; install "
            f"prorata {__version__} there, and run `prorata up` again"
        )
    return planned


def have_caught_up(home: Home, record: ClusterRecord) -> bool:
    """Whether a node that kept an earlier agent now has this version installed."""
    with actors.joined(home, record):
        living = record.behind.keys() & {node["NodeID"] for node in living_nodes()}
        return bool(living and living - installed.other_versions(living).keys())


def _describe_behind(
    settings: Settings, nodes: Sequence[dict[str, Any]], behind: Mapping[str, str]
) -> list[str]:
    """Only an agent can stay behind."""
    names = []
    for node in nodes:
        if version := behind.get(node["NodeID"]):
            names.append(f"{actors.name_of(node)} (version {version})")
            if private.is_head(node) or any(names_node(host, node) for host in settings.masters):
                raise Conflict(
                    f"{names[-1]} is Ray's head or one of the masters; install prorata "
                    f"{__version__} there first, in the Python that runs its Ray"
                )
    return names


def _moves(home: Home, settings: Settings, host: str) -> bool:
    """Whether a client that is connected now would not find the master again."""
    old = local_endpoint(home)
    new = admin_endpoint(settings, host, make_credentials(home, settings))
    return old.ca != new.ca or set(old.address.split(",")).isdisjoint(new.address.split(","))


async def _ask_master(home: Home) -> Holdings:
    try:
        async with Operator(local_endpoint(home)) as operator:
            # A master that has just started does not know yet what its agents run.
            deadline = time.monotonic() + _RECOVERY_SECONDS
            while (await operator.master()).recovering and time.monotonic() < deadline:
                await asyncio.sleep(_POLL_SECONDS)
            agents, tasks, frameworks = await asyncio.gather(
                operator.agents(), operator.tasks(completed=False), operator.frameworks()
            )
    except Unavailable:
        progress.warning("the master does not answer, so what tasks hold was not checked")
        return Holdings()
    infos = [each.framework_info for each in frameworks.frameworks]
    return Holdings(agents.agents, tasks.tasks, infos)
