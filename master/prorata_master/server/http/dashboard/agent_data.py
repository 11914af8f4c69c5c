"""The lists of agents, providers and volumes."""

from collections.abc import Callable, Iterable
from operator import attrgetter, itemgetter

from aiohttp import web

from prorata_core.listing import Facet, Listing
from prorata_core.presenters import Json, select
from prorata_core.presenters.cluster import (
    Agent,
    agent_json,
    agent_name,
    provider_json,
    scalars,
    volume_json,
)
from prorata_core.roles import lineage
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.master_pb2 import Call, Response
from prorata_master.server.http.dashboard.lists import natural, page_of
from prorata_master.server.http.site import Site

Provider = Response.GetProviders.Provider
Volume = Response.GetVolumes.Volume

_SYSTEM_LABELS = ("ray.io/", "prorata.io/")


def is_out_of_service(state: str) -> bool:
    """An agent that is gone is no longer missed, and nothing is known yet of one that recovers."""
    return state not in ("active", "gone", "recovering")


def all_agents(view: Response.GetAgents) -> list[Agent]:
    awaited = (
        Agent(agent_info=info, state="recovering", total_resources=info.resources)
        for info in view.recovered_agents
    )
    return [*view.agents, *view.lost_agents, *awaited]


def agent_row(agent: Agent) -> Json:
    row = agent_json(agent)
    labels = {k: v for k, v in row["labels"].items() if not k.startswith(_SYSTEM_LABELS)}
    keys = ("id", "name", "state", "quarantines", "tasks", "isolation", "total")
    return select(row, *keys, used="allocated") | {
        "labels": labels,
        "deactivated": agent.deactivated,
    }


def _agent_text(agent: Agent) -> str:
    info = agent.agent_info
    labels = (f"{label.name}={label.text.value}" for label in info.attributes)
    return " ".join((info.hostname, info.ip, info.id.value, agent.state, *labels))


def _part_in_use(name: str) -> Callable[[Agent], float]:
    def amount(resources: Iterable[pb.Resource]) -> float:
        return sum(resource.scalar.value for resource in resources if resource.name == name)

    def part(agent: Agent) -> float:
        total = amount(agent.total_resources)
        return amount(agent.allocated_resources) / total if total else -1

    return part


_AGENTS = Listing[Agent](
    text=_agent_text,
    sorts={
        "name": lambda agent: (agent.state == "gone", natural(agent_name(agent))),
        "state": attrgetter("state"),
        "tasks": attrgetter("task_count"),
        **{name: _part_in_use(name) for name in ("cpus", "gpus", "mem", "disk")},
    },
    default_sort="name",
    facets={
        "state": Facet(
            attrgetter("state"),
            lambda state: (state, "out of service") if is_out_of_service(state) else (state,),
        )
    },
)


def _provider_state(provider: Provider) -> str:
    return "active" if provider.agent_ids else "unavailable"


_PROVIDERS = Listing[Provider](
    text=lambda provider: f"{provider.info.name} {provider.info.type} {provider.pool_id.value}",
    sorts={
        "name": attrgetter("info.name"),
        "state": _provider_state,
        "type": attrgetter("info.type"),
        "agents": lambda provider: len(provider.agent_ids),
    },
    default_sort="name",
    facets={"state": Facet(_provider_state), "type": Facet(attrgetter("info.type"))},
)


def _volume_state(volume: Volume) -> str:
    return "active" if volume.available else "unavailable"


def _volume_role(volume: Volume) -> str:
    return str(volume_json(volume)["role"])


_VOLUMES = Listing[Volume](
    text=lambda volume: " ".join(itemgetter("id", "role", "agent_id")(volume_json(volume))),
    sorts={
        "id": attrgetter("resource.disk.persistence.id"),
        "state": _volume_state,
        "role": _volume_role,
        "size": attrgetter("resource.scalar.value"),
        "users": attrgetter("users"),
    },
    default_sort="id",
    facets={"state": Facet(_volume_state), "role": Facet(_volume_role, lineage)},
)


class AgentData:
    def __init__(self, site: Site) -> None:
        self._site = site

    async def agents(self, request: web.Request) -> Json:
        view = (await self._site.ask(request, Call.GET_AGENTS)).get_agents
        return await page_of(request, _AGENTS, all_agents(view), agent_row)

    async def providers(self, request: web.Request) -> Json:
        view = (await self._site.ask(request, Call.GET_PROVIDERS)).get_providers
        return await page_of(request, _PROVIDERS, view.providers, _provider_row)

    async def volumes(self, request: web.Request) -> Json:
        view = (await self._site.ask(request, Call.GET_VOLUMES)).get_volumes
        return await page_of(request, _VOLUMES, view.volumes, _volume_row)


def _provider_row(provider: Provider) -> Json:
    return select(provider_json(provider), "name", "type") | {
        "state": _provider_state(provider),
        "scope": "external" if provider.info.external else f"on {provider.pool_id.value}",
        "agents": len(provider.agent_ids),
        "total": scalars(provider.total_resources).to_floats(),
        "used": scalars(provider.allocated_resources).to_floats(),
    }


def _volume_row(volume: Volume) -> Json:
    row = select(volume_json(volume), "id", "role", "size", "shared", "users", where="agent_id")
    return row | {"state": _volume_state(volume)}
