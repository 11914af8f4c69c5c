"""What each pool amounts to: as it is reported, and as operations have changed it."""

from collections.abc import Iterable

from prorata_core.errors import Invalid, quoted
from prorata_core.records import Record
from prorata_core.resources import Kind, Resources
from prorata_core.resources.messages import (
    quantities_from_wire,
    resources_from_wire,
    resources_to_wire,
)
from prorata_core.states import EXTERNAL_POOL_PREFIX
from prorata_core.wire import agent_link_pb2
from prorata_core.wire import common_pb2 as pb
from prorata_master.protocol.resources import offers
from prorata_master.protocol.state.entities import Agent, Pool, Provider
from prorata_master.protocol.state.state import State


def total(state: State, pool: Pool) -> Resources:
    """A pool's resources, less the reservations and volumes of providers that are away."""
    providers = providers_of(state, pool)
    if not (providers or pool.external or pool.converted or pool.consumed):
        return state.agents[pool.id].resources
    reported = Resources.sum(provider.resources for provider in providers.values())
    if not pool.external:
        reported += state.agents[pool.id].resources
    converted = pool.converted.where(lambda kind: not kind.provider or kind.provider in providers)
    return reported - pool.consumed + _without_deficit(converted, pool.consumed - reported)


def providers_of(state: State, pool: Pool) -> dict[str, Provider]:
    """The pool's providers that are alive, by name."""
    if pool.external:
        latest = next(reversed(pool.reporters.values()), None)
        return {pool.external.name: latest} if latest else {}
    reported = state.agents[pool.id].providers
    return {name: provider for name, provider in reported.items() if not provider.info.external}


def is_counted(state: State, pool: Pool) -> bool:
    return pool.external is not None or state.agents[pool.id].counted


def pool_id_of(state: State, kind: Kind, agent: Agent | None) -> str:
    """Where a resource that is used on `agent` comes from."""
    local = (
        agent and (reported := agent.providers.get(kind.provider)) and not reported.info.external
    )
    if kind.provider and not local and EXTERNAL_POOL_PREFIX + kind.provider in state.pools:
        return EXTERNAL_POOL_PREFIX + kind.provider
    return agent.id if agent else ""


def split(state: State, resources: Resources, agent: Agent | None) -> dict[str, Resources]:
    """Divide resources by the id of their pool, with the agent's own first."""
    if agent and (resources.is_plain or not any(kind.provider for kind in resources)):
        return {agent.id: resources}
    pool_ids = {kind: pool_id_of(state, kind, agent) for kind in resources}
    return {
        pool_id: Resources({kind: a for kind, a in resources.items() if pool_ids[kind] == pool_id})
        for pool_id in sorted(
            {*pool_ids.values()}, key=lambda i: (i.startswith(EXTERNAL_POOL_PREFIX), i)
        )
    }


def refresh(state: State, pool: Pool) -> None:
    """Tell the allocator of a new total, and rescind the offers that it outdates."""
    if not is_counted(state, pool):
        return
    new_total = total(state, pool)
    if new_total != state.allocator.total(pool.id):
        offers.rescind_grants(state, state.allocator.set_total(pool.id, new_total))
        if not pool.external:
            state.bookings.agent_changed(pool.id)


def convert(state: State, pool: Pool, consumed: Resources, converted: Resources) -> None:
    """Record that an operation has turned some free resources into others."""
    taken, made = pool.consumed + consumed, pool.converted + converted
    pool.consumed, pool.converted = taken - made, made - taken
    save(state, pool)
    refresh(state, pool)


def read_providers(reported: Iterable[agent_link_pb2.Provider]) -> dict[str, Provider]:
    providers = {}
    for message in reported:
        name = message.info.name
        resources = resources_from_wire(message.resources)
        quantities_from_wire(message.info.smallest_unit)
        if not name or name in providers or any(kind.provider != name for kind in resources):
            raise Invalid(f"provider {quoted(name)} is repeated, or reports another's resources")
        providers[name] = Provider(message.info, resources, message.version)
    return providers


def set_providers(state: State, agent: Agent, providers: dict[str, Provider]) -> None:
    """Replace what one agent reports."""
    before, agent.providers = agent.providers, providers
    for name in sorted(before.keys() | providers.keys()):
        old, new = before.get(name), providers.get(name)
        if old == new:
            continue
        if new:
            state.allocator.set_smallest_unit(name, quantities_from_wire(new.info.smallest_unit))
        if any(provider and provider.info.external for provider in (old, new)):
            _set_reporter(state, name, agent, new if new and new.info.external else None)
    refresh(state, agent.pool)


def rescind_out_of_reach(state: State, agent: Agent) -> None:
    """Rescind external offers that no active agent could use now that this one cannot."""
    for name, provider in agent.providers.items():
        if provider.info.external:
            pool = state.pools[EXTERNAL_POOL_PREFIX + name]
            if not any(state.agents[agent_id].active for agent_id in pool.reporters):
                offers.rescind(state, pool.offers.values())


def save(state: State, pool: Pool) -> None:
    record: Record = {
        "external": pool.external and pool.external.SerializeToString(),
        "consumed": [item.SerializeToString() for item in resources_to_wire(pool.consumed)],
        "converted": [item.SerializeToString() for item in resources_to_wire(pool.converted)],
    }
    state.usage_changed[pool.id] = None
    state.store("pool", pool.id, record if pool.external or pool.converted else None)


def restore(state: State, pool_id: str, record: Record) -> None:
    if record["external"]:
        _add_external(state, pb.ResourceProviderInfo.FromString(record["external"]))
    pool = state.pools[pool_id]
    pool.consumed = resources_from_wire(map(pb.Resource.FromString, record["consumed"]))
    pool.converted = resources_from_wire(map(pb.Resource.FromString, record["converted"]))


def _set_reporter(state: State, name: str, agent: Agent, report: Provider | None) -> None:
    pool = state.pools.get(EXTERNAL_POOL_PREFIX + name)
    if report and (not pool or pool.external != report.info):
        pool = pool or _add_external(state, report.info)
        pool.external = report.info
        save(state, pool)
    assert pool
    pool.reporters.pop(agent.id, None)
    if report:
        pool.reporters[agent.id] = report
    else:
        # They name this agent as one that reaches the provider.
        offers.rescind(state, pool.offers.values())
    state.allocator.set_reach(pool.id, pool.reporters.keys())
    refresh(state, pool)


def _add_external(state: State, info: pb.ResourceProviderInfo) -> Pool:
    pool = Pool(EXTERNAL_POOL_PREFIX + info.name, external=info)
    state.pools[pool.id] = pool
    state.allocator.add_external(pool.id, Resources())
    return pool


def _without_deficit(converted: Resources, deficit: Resources) -> Resources:
    """Shrink reservations of what is no longer there. Volumes and disks hold data, and stay."""
    for lost_kind, amount in deficit.items():
        for kind in converted:
            if (kind.name, kind.provider) == (lost_kind.name, lost_kind.provider) and not kind.size:
                cut = Resources({kind: amount})
                converted, still_short = converted - cut, cut - converted
                if not still_short:
                    break
                amount = still_short[kind]
    return converted
