"""The master's state as operators read it. Nothing here changes it.

A list is filled in piece by piece while the cluster goes on. It is of what existed at its first
piece, and each entry is as it was when its own piece came.
"""

from collections.abc import Iterable

from prorata_core.access import Principal
from prorata_core.pieces import Pieces, finish
from prorata_core.provider_link import consumed_by
from prorata_core.resources import Resources
from prorata_core.resources.messages import quantities_to_wire, resources_to_wire
from prorata_core.states import TERMINAL_TASK_STATES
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
    Task,
)
from prorata_master.protocol.state.state import State
from prorata_master.protocol.tasks import quarantine
from prorata_master.protocol.views import health
from prorata_master.protocol.views.requirements import requirements

_AgentView = Response.GetAgents.Agent
_FrameworkView = Response.GetFrameworks.Framework

_GRANTS_PER_PIECE = 200


def whole_state(state: State, principal: Principal, view: Response.GetState) -> Pieces[None]:
    for name in ("get_tasks", "get_executors", "get_frameworks", "get_agents"):
        getattr(view, name).SetInParent()
    lists = [
        tasks(state, principal, Call.GetTasks(), view.get_tasks),
        executors(state, principal, view.get_executors),
        frameworks(state, principal, view.get_frameworks),
        agents(state, view.get_agents),
    ]
    for each in lists:  # They all take note of what exists at the same moment.
        next(each)
    for each in lists:
        yield from each


def master(state: State) -> Response.GetMaster:
    return Response.GetMaster(
        master_info=state.info,
        start_time=state.started_at,
        elected_time=state.started_at,
        recovering=state.recovering,
        store_failure=state.store_failure,
        problems=health.problems(state),
    )


def agents(state: State, view: Response.GetAgents) -> Pieces[None]:
    known = [*state.agents.values()]
    yield
    for each in known:
        if state.agents.get(each.id) is each:
            view.MergeFromString(_kept_entry(state, each))
        yield


def _kept_entry(state: State, subject: Agent) -> bytes:
    """The list of just this agent. That of an ordinary one is kept until the agent changes."""
    if not subject.counted or subject.providers or subject.id in state.suspicions.streaks:
        return _encode_entry(state, subject)
    facts = (
        state.allocator.revision_of(subject.id),
        subject.link,
        subject.reregistered_at,
        subject.deactivated,
        subject.drain is not None and subject.drain.SerializeToString(),
        subject.resources,
        subject.pool.idle_since,
        bool(subject.tasks),
    )
    if facts != subject.listed[0]:
        subject.listed = facts, _encode_entry(state, subject)
    return subject.listed[1]


def _encode_entry(state: State, subject: Agent) -> bytes:
    view = Response.GetAgents()
    if subject.presence is Presence.RECOVERING:
        view.recovered_agents.append(subject.info)
    else:
        (view.agents if subject.counted else view.lost_agents).append(agent(state, subject))
    return view.SerializeToString()


def validate(state: State) -> None:
    """It also keeps each entry, so that the next call finds one that a change has not renewed."""
    for each in state.agents.values():
        assert _kept_entry(state, each) == _encode_entry(state, each), each.id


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
        task_count=sum(not (task.ended or task.record.follows) for task in subject.tasks.values()),
        idle_since=None if pool.holders or subject.tasks else pool.idle_since,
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


def frameworks(state: State, principal: Principal, view: Response.GetFrameworks) -> Pieces[None]:
    present = _owned(state.frameworks.values(), principal)
    completed = _owned(state.completed_frameworks, principal)
    yield
    for some, entries in ((present, view.frameworks), (completed, view.completed_frameworks)):
        for each in some:
            yield from _describe_framework(state, each, entries.add())


def framework(state: State, subject: Framework) -> _FrameworkView:
    finish(_describe_framework(state, subject, view := _FrameworkView()))
    return view


def _describe_framework(state: State, subject: Framework, view: _FrameworkView) -> Pieces[None]:
    grants = [grant for task in subject.tasks.values() for grant in task.grants.values()]
    grants += [executor.grant for executor in subject.executors.values()]
    view.MergeFrom(
        _FrameworkView(
            framework_info=subject.info,
            active=subject.link is not None,
            connected=subject.link is not None,
            recovered=subject.recovered,
            registered_time=_time(subject.registered_at),
            reregistered_time=_time(subject.reregistered_at),
            unregistered_time=_time(subject.removed_at),
            offer_constraints=subject.constraints,
        )
    )
    view.framework_info.principal = subject.principal.name
    offered = []
    for offer in [*subject.offers.values()]:
        if offer.id in subject.offers:
            offers.describe(state, offer, view.offers.add())
            offered.append(offer.grant)
            yield
    view.allocated_resources.extend((yield from _held_by_many(grants)))
    view.offered_resources.extend((yield from _held_by_many(offered)))
    yield


def live_tasks(state: State, principal: Principal) -> list[Task]:
    """Those that the principal may see, in no order."""
    live = [task for each in state.agents.values() for task in each.tasks.values()]
    owners = {each: principal.may_touch(each.principal.name) for each in state.frameworks.values()}
    sees_orphans = principal.may_touch("")
    return [
        task
        for task in live
        if (owners[task.framework] if task.framework else sees_orphans) and not task.ended
    ]


def tasks(
    state: State, principal: Principal, call: Call.GetTasks, view: Response.GetTasks
) -> Pieces[None]:
    live = live_tasks(state, principal)
    ended = state.completed_tasks if call.completed else ()
    completed = [task.record for task in ended if principal.may_touch(task.seen_by)]
    yield
    wanted = call.framework_id.value

    def newest(records: list[pb.Task]) -> list[pb.Task]:
        return [r for r in records if not wanted or r.framework_id.value == wanted][-call.limit :]

    records = sorted((task.record for task in live), key=lambda record: record.launched_at)
    yield
    reachable = newest([r for r in records if r.state != pb.TASK_UNREACHABLE])
    unreachable = newest([r for r in records if r.state == pb.TASK_UNREACHABLE])
    for record in (*newest(completed), *reachable, *unreachable):
        if record.state == pb.TASK_UNREACHABLE:
            view.unreachable_tasks.append(record)
        elif record.state not in TERMINAL_TASK_STATES:
            view.tasks.append(record)
        elif call.completed:
            view.completed_tasks.append(record)
        yield


def executors(state: State, principal: Principal, view: Response.GetExecutors) -> Pieces[None]:
    owners = _owned(state.frameworks.values(), principal)
    known = [executor for owner in owners for executor in owner.executors.values()]
    yield
    for executor in known:
        view.executors.add(executor_info=executor.record.info, agent_id=executor.agent.info.id)
        yield


def operations(state: State, principal: Principal, view: Response.GetOperations) -> Pieces[None]:
    def is_visible(operation: Operation) -> bool:
        if operation.framework:
            return principal.may_touch(operation.framework.principal.name)
        return all(principal.may_use(k.role or "") for k in consumed_by(operation.record.info))

    for operation in [*state.operations.values()]:
        if operation.uuid in state.operations and is_visible(operation):
            view.operations.append(operation.record)
        yield


def providers(state: State, view: Response.GetProviders) -> Pieces[None]:
    for pool in [*state.pools.values()]:
        yield
        if state.pools.get(pool.id) is not pool:
            continue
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


def volumes(state: State, principal: Principal, view: Response.GetVolumes) -> Pieces[None]:
    for pool in [*state.pools.values()]:
        for kind in pool.converted if state.pools.get(pool.id) is pool else ():
            if kind.volume and principal.may_draw_on(kind.role or ""):
                view.volumes.add(
                    resource=resources_to_wire(Resources({kind: kind.size}))[0],
                    agent_id=pb.AgentID(value=pool.id),
                    users=sum(kind in grant.resources for grant in pool.holders),
                    available=pools.is_counted(state, pool) and kind in pools.total(state, pool),
                )
        yield


def demand(state: State, view: Response.GetDemand) -> Pieces[None]:
    for unmet in (yield from state.allocator.unmet_demand()):
        view.shapes.add(
            shape=quantities_to_wire(unmet.shape),
            count=min(unmet.tasks, 2**32 - 1),
            requires=requirements(unmet.constraints),
            gang=unmet.gang,
        )
        yield


def _owned(all_of_them: Iterable[Framework], principal: Principal) -> list[Framework]:
    return [each for each in all_of_them if principal.may_touch(each.principal.name)]


def _provider_infos(state: State, pool: Pool) -> dict[str, pb.ResourceProviderInfo]:
    if pool.external:
        return {pool.external.name: pool.external}
    return {name: provider.info for name, provider in pools.providers_of(state, pool).items()}


def _of_provider(resources: Resources, name: str) -> Resources:
    return resources.where(lambda kind: kind.provider == name)


def _held(grants: Iterable[Grant]) -> list[pb.Resource]:
    return finish(_held_by_many(grants))


def _held_by_many(grants: Iterable[Grant]) -> Pieces[list[pb.Resource]]:
    by_role: dict[str, list[Resources]] = {}
    for grant in grants:
        parts = by_role.setdefault(grant.role, [])
        parts.append(grant.resources)
        if len(parts) > _GRANTS_PER_PIECE:
            parts[:] = [Resources.sum(parts)]
            yield
    messages = []
    for role, parts in by_role.items():
        messages += resources_to_wire(_once(Resources.sum(parts) if parts[1:] else parts[0]), role)
        yield
    return messages


def _once(resources: Resources) -> Resources:
    """One copy of each shared volume."""
    if resources.is_plain:
        return resources
    return Resources({k: k.size if k.shared else amount for k, amount in resources.items()})


def _time(seconds: float | None) -> pb.TimeInfo | None:
    return None if seconds is None else pb.TimeInfo(nanoseconds=int(seconds * 1e9))
