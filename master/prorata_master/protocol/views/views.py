"""The master's state as operators read it. Nothing here changes it."""

from collections.abc import Iterable

from prorata_core.access import Principal
from prorata_core.provider_link import consumed_by
from prorata_core.resources import Resources
from prorata_core.resources.messages import quantities_to_wire, resources_to_wire
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.master_pb2 import Call, Response
from prorata_master.allocator.model import Grant
from prorata_master.protocol.resources import offers, pools
from prorata_master.protocol.state.entities import (
    Agent,
    Framework,
    GoneReason,
    Operation,
    Pool,
    Presence,
)
from prorata_master.protocol.state.state import State
from prorata_master.protocol.tasks import quarantine
from prorata_master.protocol.views import health
from prorata_master.protocol.views.requirements import requirements

_AgentView = Response.GetAgents.Agent
_FrameworkView = Response.GetFrameworks.Framework


def whole_state(state: State, principal: Principal) -> Response.GetState:
    return Response.GetState(
        get_tasks=tasks(state, principal, Call.GetTasks()),
        get_executors=executors(state, principal),
        get_frameworks=frameworks(state, principal),
        get_agents=agents(state),
    )


def master(state: State) -> Response.GetMaster:
    return Response.GetMaster(
        master_info=state.info,
        start_time=state.started_at,
        elected_time=state.started_at,
        recovering=state.recovering,
        store_failure=state.store_failure,
        problems=health.problems(state),
    )


def agents(state: State) -> Response.GetAgents:
    view = Response.GetAgents()
    for each in state.agents.values():
        if each.presence is Presence.RECOVERING:
            view.recovered_agents.append(each.info)
        else:
            (view.agents if each.counted else view.lost_agents).append(agent(state, each))
    return view


def agent(state: State, subject: Agent) -> _AgentView:
    pool, info = subject.pool, subject.info
    total = pools.total(state, pool)
    quarantines = quarantine.views(state, subject)
    view = _AgentView(
        agent_info=info,
        active=subject.active,
        deactivated=subject.deactivated,
        version=subject.version,
        pid=f"slave(1)@{info.ip or info.hostname}:{info.port}",
        registered_time=_time(subject.registered_at),
        reregistered_time=_time(subject.reregistered_at),
        total_resources=resources_to_wire(total),
        allocated_resources=_held(pool.holders),
        offered_resources=_held(offer.grant for offer in pool.offers.values()),
        state=agent_state(subject, quarantined=any(not each.owner for each in quarantines)),
        quarantines=quarantines,
        retired=subject.gone_reason is GoneReason.RETIRED or None,
        task_count=sum(not task.ended for task in subject.tasks.values()),
        idle_since=None if pool.holders else pool.idle_since,
    )
    for name, provider in pools.providers_of(state, pool).items():
        view.resource_providers.add(
            resource_provider_info=provider.info,
            total_resources=resources_to_wire(_of_provider(total, name)),
        )
    if subject.drain is not None:
        view.drain_info.state = pb.DRAINING if pool.holders else pb.DRAINED
        view.drain_info.config.CopyFrom(subject.drain)
    return view


def agent_state(subject: Agent, *, quarantined: bool) -> str:
    if subject.presence is not Presence.CONNECTED:
        return subject.presence.value
    if subject.drain is not None:
        return "draining" if subject.pool.holders else "drained"
    if subject.deactivated:
        return "deactivated"
    return "quarantined" if quarantined else "active"


def frameworks(state: State, principal: Principal) -> Response.GetFrameworks:
    def visible(all_of_them: Iterable[Framework]) -> list[_FrameworkView]:
        return [framework(state, each) for each in _owned(all_of_them, principal)]

    return Response.GetFrameworks(
        frameworks=visible(state.frameworks.values()),
        completed_frameworks=visible(state.completed_frameworks),
    )


def framework(state: State, subject: Framework) -> _FrameworkView:
    grants = [grant for task in subject.tasks.values() for grant in task.grants.values()]
    grants += [executor.grant for executor in subject.executors.values()]
    view = _FrameworkView(
        framework_info=subject.info,
        active=subject.link is not None,
        connected=subject.link is not None,
        recovered=subject.recovered,
        registered_time=_time(subject.registered_at),
        reregistered_time=_time(subject.reregistered_at),
        unregistered_time=_time(subject.removed_at),
        allocated_resources=_held(grants),
        offered_resources=_held(offer.grant for offer in subject.offers.values()),
        offer_constraints=subject.constraints,
    )
    view.framework_info.principal = subject.principal.name
    for offer in subject.offers.values():
        offers.describe(state, offer, view.offers.add())
    return view


def tasks(state: State, principal: Principal, call: Call.GetTasks) -> Response.GetTasks:
    def newest(records: Iterable[pb.Task]) -> list[pb.Task]:
        wanted = call.framework_id.value
        chosen = [r for r in records if not wanted or r.framework_id.value == wanted]
        return chosen[-call.limit :]

    live = [
        task
        for each in state.agents.values()
        for task in each.tasks.values()
        if not task.ended
        and principal.may_touch(task.framework.principal.name if task.framework else "")
    ]
    records = sorted((task.record for task in live), key=lambda record: record.launched_at)
    completed = state.completed_tasks if call.completed else ()
    return Response.GetTasks(
        tasks=newest(r for r in records if r.state != pb.TASK_UNREACHABLE),
        unreachable_tasks=newest(r for r in records if r.state == pb.TASK_UNREACHABLE),
        completed_tasks=newest(t.record for t in completed if principal.may_touch(t.seen_by)),
    )


def executors(state: State, principal: Principal) -> Response.GetExecutors:
    view = Response.GetExecutors()
    for owner in _owned(state.frameworks.values(), principal):
        for executor in owner.executors.values():
            view.executors.add(executor_info=executor.record.info, agent_id=executor.agent.info.id)
    return view


def operations(state: State, principal: Principal) -> Response.GetOperations:
    def is_visible(operation: Operation) -> bool:
        if operation.framework:
            return principal.may_touch(operation.framework.principal.name)
        return all(principal.may_use(k.role or "") for k in consumed_by(operation.record.info))

    visible = filter(is_visible, state.operations.values())
    return Response.GetOperations(operations=[operation.record for operation in visible])


def providers(state: State) -> Response.GetProviders:
    view = Response.GetProviders()
    for pool in state.pools.values():
        if pool.external and not (pool.reporters or pool.converted or pool.holders):
            continue  # it is listed below, if the settings still name it
        for name, info in _provider_infos(state, pool).items():
            held = Resources.sum(grant.resources for grant in pool.holders)
            view.providers.add(
                info=info,
                pool_id=pb.AgentID(value=pool.id),
                agent_ids=[
                    pb.AgentID(value=i) for i in (pool.reporters if pool.external else [pool.id])
                ],
                total_resources=resources_to_wire(_of_provider(pools.total(state, pool), name)),
                allocated_resources=resources_to_wire(_once(_of_provider(held, name))),
            )
    reported = {provider.info.name for provider in view.providers}
    for expected in state.settings.providers:
        if expected.name not in reported:
            external = expected.scope == "external"
            info = pb.ResourceProviderInfo(
                name=expected.name, type=expected.type, external=external
            )
            view.providers.add(info=info)
    return view


def volumes(state: State, principal: Principal) -> Response.GetVolumes:
    view = Response.GetVolumes()
    for pool in state.pools.values():
        for kind in pool.converted:
            if kind.volume and principal.may_draw_on(kind.role or ""):
                view.volumes.add(
                    resource=resources_to_wire(Resources({kind: kind.size}))[0],
                    agent_id=pb.AgentID(value=pool.id),
                    users=sum(kind in grant.resources for grant in pool.holders),
                    available=pools.is_counted(state, pool) and kind in pools.total(state, pool),
                )
    return view


def demand(state: State) -> Response.GetDemand:
    answer = Response.GetDemand()
    for unmet in state.allocator.unmet_demand():
        answer.shapes.add(
            shape=quantities_to_wire(unmet.shape),
            count=min(unmet.tasks, 2**32 - 1),
            requires=requirements(unmet.constraints),
            gang=unmet.gang,
        )
    return answer


def _owned(all_of_them: Iterable[Framework], principal: Principal) -> list[Framework]:
    return [each for each in all_of_them if principal.may_touch(each.principal.name)]


def _provider_infos(state: State, pool: Pool) -> dict[str, pb.ResourceProviderInfo]:
    if pool.external:
        return {pool.external.name: pool.external}
    return {name: provider.info for name, provider in pools.providers_of(state, pool).items()}


def _of_provider(resources: Resources, name: str) -> Resources:
    return resources.where(lambda kind: kind.provider == name)


def _held(grants: Iterable[Grant]) -> list[pb.Resource]:
    by_role: dict[str, list[Resources]] = {}
    for grant in grants:
        by_role.setdefault(grant.role, []).append(grant.resources)
    return [
        message
        for role, parts in by_role.items()
        for message in resources_to_wire(_once(Resources.sum(parts)), role)
    ]


def _once(resources: Resources) -> Resources:
    """One copy of each shared volume."""
    return Resources({k: k.size if k.shared else amount for k, amount in resources.items()})


def _time(seconds: float | None) -> pb.TimeInfo | None:
    return None if seconds is None else pb.TimeInfo(nanoseconds=int(seconds * 1e9))
