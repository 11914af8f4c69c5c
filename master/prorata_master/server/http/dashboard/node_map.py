"""The map of the nodes: which GPUs are in use, which are free, and which nothing can use."""

from collections import Counter
from typing import NamedTuple

from aiohttp import web

from prorata_core.listing import Facet, Listing
from prorata_core.pieces import Pieces
from prorata_core.presenters import Json
from prorata_core.presenters.cluster import node_name
from prorata_core.resources import Quantities, Resources
from prorata_core.units import MILLI
from prorata_master.protocol.resources import pools
from prorata_master.protocol.state.entities import Agent, Presence
from prorata_master.protocol.state.state import State
from prorata_master.protocol.tasks import quarantine
from prorata_master.protocol.views.views import agent_state
from prorata_master.server.http.dashboard.lists import natural, page_of
from prorata_master.server.http.site import Site


class _Node(NamedTuple):
    id: str
    name: str
    state: str
    deactivated: bool
    tasks: int
    set_aside: Quantities
    """Only bookings and borrowers may use this much of it."""
    known: bool
    """Whether the master can tell what it runs."""
    total: Quantities
    free: Quantities
    gpus: dict[str, int]
    """The thousandths that are firm, borrowed, free, stranded and out of service."""


_LISTING = Listing[_Node](
    text=lambda node: f"{node.name} {node.id} {node.state}",
    sorts={
        "name": lambda node: (not node.total["gpus"], natural(node.name)),
        "free": lambda node: node.gpus["free"],
        "stranded": lambda node: node.gpus["stranded"],
    },
    default_sort="name",
    facets={"gpus": Facet(lambda node: " ".join(k for k, n in node.gpus.items() if n), str.split)},
)


async def node_map(site: Site, request: web.Request) -> Json:
    core = site.engine.core
    shares = core.diary(site.principal(request)).shares
    nodes, sums = await site.engine.in_turns(_survey(core.state, shares))
    page = await page_of(request, _LISTING, nodes, _describe)
    most_free = max((node.gpus["free"] for node in nodes), default=0)
    return page | {"gpus": _floats(sums), "most_free": most_free / MILLI}


def _survey(
    state: State, shares: list[dict[str, Quantities]]
) -> Pieces[tuple[list[_Node], Counter[str]]]:
    nodes, sums = [], Counter[str]()
    for agent in [*state.agents.values()]:
        if agent.presence is not Presence.GONE:
            set_aside = Quantities.sum(plan[agent.id] for plan in shares if agent.id in plan)
            nodes.append(node := _node(state, agent, set_aside))
            sums.update(node.gpus)
        yield
    return nodes, sums


def _node(state: State, agent: Agent, set_aside: Quantities) -> _Node:
    quarantined = any(not each.owner for each in quarantine.views(state, agent))
    condition = agent_state(agent, quarantined=quarantined)
    total = pools.total(state, agent.pool).scalars
    held = Resources.sum(grant.resources for grant in agent.pool.holders)
    # What is on offer counts as free, since no task has it.
    free = total - held.scalars
    borrowed = held.where(lambda kind: kind.revocable).scalars["gpus"]
    spare = free["gpus"] if condition == "active" else 0
    stranded = spare and state.allocator.stranded_gpus(agent.id, free)
    if stranded < spare:
        # A GPU that has most of what it usually needs beside it is of use.
        stranded = min(spare, (stranded + MILLI // 2) // MILLI * MILLI)
    gpus = {
        "firm": total["gpus"] - free["gpus"] - borrowed,
        "borrowed": borrowed,
        "free": spare - stranded,
        "stranded": stranded,
        "out": free["gpus"] - spare,
    }
    return _Node(
        id=agent.id,
        name=node_name(agent.info),
        state=condition,
        deactivated=agent.deactivated,
        tasks=sum(not task.ended for task in agent.tasks.values()),
        set_aside=set_aside,
        known=agent.counted,
        total=total,
        free=free,
        gpus=gpus,
    )


def _describe(node: _Node) -> Json:
    amounts = {name: getattr(node, name).to_floats() for name in ("total", "free", "set_aside")}
    return node._asdict() | amounts | {"gpus": _floats(node.gpus)}


def _floats(thousandths: dict[str, int]) -> dict[str, float]:
    return {name: amount / MILLI for name, amount in thousandths.items()}
