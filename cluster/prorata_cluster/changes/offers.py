"""What each agent would offer under other settings, as far as that can be told beforehand."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from prorata_agent.node import Node, in_rays_units
from prorata_cluster.machine import Share, node_names, ray_parameters
from prorata_core.presenters.cluster import Agent, agent_name, scalars
from prorata_core.resources import Quantities
from prorata_core.settings import Settings
from prorata_core.settings.agent import AgentSettings


def on_their_ray(
    agents: Iterable[Agent], settings: Settings, nodes: Iterable[Mapping[str, Any]]
) -> dict[str, Quantities | None]:
    """`nodes` are entries of `ray.nodes()`."""
    by_id = {entry["NodeID"]: Node.from_ray(entry) for entry in nodes}
    return {
        agent.agent_info.id.value: _offer(agent, node, settings.agent)
        for agent in agents
        if (node := by_id.get(agent.agent_info.node_id))
    }


def on_our_ray(
    agents: Iterable[Agent], settings: Settings, before: Settings, count: int, share: Share
) -> dict[str, Quantities | None]:
    """Nothing is counted on of a resource that only `before` named: it may have been made up."""
    offers: dict[str, Quantities | None] = {}
    named = {kind.name for kind in before.agent.resources}
    for agent in agents:
        name, offer = agent_name(agent), None
        if name in node_names(count):
            total = scalars(agent.total_resources) + before.agent.leave_for_ray
            found = Quantities({key: milli for key, milli in total.items() if key not in named})
            cpus = ray_parameters(settings, name, count)["num_cpus"] or len(os.sched_getaffinity(0))
            node = Node(resources=in_rays_units(found) | {"CPU": cpus})
            offer = _offer(agent, node, share.agent_settings(settings, name).agent)
        offers[agent.agent_info.id.value] = offer
    return offers


def _offer(agent: Agent, node: Node, settings: AgentSettings) -> Quantities:
    offer = node.offerable(settings) + settings.resources.where(lambda k: k.revocable).scalars
    if "disk" in offer or "disk" in settings.withhold:
        return offer
    return offer + Quantities({"disk": scalars(agent.total_resources)["disk"]})
