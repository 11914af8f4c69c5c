"""An agent's life.

    (stored) recovering ─▶ connected ◀─▶ disconnected ─▶ unreachable ─▶ gone

It can come back from any of these. While only disconnected it still counts in the cluster's
totals, so that a brief restart disturbs no share, guarantee or booking.

An unreachable agent's tasks may be running, so it is gone only once their end is confirmed: by a
new boot of its machine, by the autoscaler or the cloud having ended that, or by an operator.
"""

from collections.abc import Sequence
from functools import partial

from prorata_core import limits
from prorata_core.errors import Conflict, Invalid, ProrataError, Unavailable
from prorata_core.records import Record
from prorata_core.resources import Resources
from prorata_core.resources.messages import resources_from_wire
from prorata_core.states import EXTERNAL_POOL_PREFIX
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.agent_link_pb2 import Order, Report
from prorata_core.wire.scheduler_pb2 import Event
from prorata_master.protocol.accounting import ledger
from prorata_master.protocol.agents import adoption
from prorata_master.protocol.operations import operations
from prorata_master.protocol.resources import absence, allocations, offers, pools
from prorata_master.protocol.state.checks import check_count, checked_id
from prorata_master.protocol.state.entities import Agent, GoneReason, Pool, Presence
from prorata_master.protocol.state.state import State
from prorata_master.protocol.tasks import (
    demotions,
    executors,
    files,
    leases,
    promotions,
    quarantine,
    tasks,
)
from prorata_master.protocol.views import views

_Status = pb.TaskStatus

_LEAST_PAUSE_SECONDS = 0.5


def register(state: State, link: int, report: Report.Register) -> None:
    info = pb.AgentInfo.FromString(report.agent_info.SerializeToString())
    _check_registration(state, report)
    resources = _own_resources(info.resources)
    providers = pools.read_providers(report.providers)
    reported = adoption.read(report)

    if info.id.value not in state.agents:
        _give_up_earlier_boots(state, info)
    agent = state.agents.get(info.id.value) or _add(state, info, state.now)
    if agent.id in state.recovering_agents:
        state.last_recovered_at = state.steady
    absence.stop_expecting(state, agent)
    if agent.link is not None:
        cut_off(state, agent, Unavailable("the agent has registered again on another connection"))
    if agent.counted and _attributes(agent.info) != _attributes(info):
        _leave_allocator(state, agent)
    was, before, is_first_contact = agent.presence, _record(agent), not agent.tasks_known
    known = frozenset(reported.tasks)
    agent.orphaned = known if was is Presence.GONE else known & agent.orphaned
    if agent.drained_for_node and agent.info.node_id != info.node_id:
        agent.deactivated, agent.drain, agent.drained_for_node = False, None, False
    if agent.version:
        agent.reregistered_at = state.now
    _unlist(state, agent)
    state.agents_by_hostname.setdefault(info.hostname, {})[agent] = None
    agent.info, agent.version, agent.resources = info, report.version or "unknown", resources
    address = pb.Address(hostname=info.hostname, ip=info.ip or None, port=info.port)
    agent.url = pb.URL(scheme="http", address=address)
    agent.link, agent.tasks_known, agent.gone_reason = link, True, None
    agent.prefetches = report.prefetches
    agent.pool.idle_since = state.now
    state.agent_links[link] = agent
    state.gone_agents.pop(agent, None)
    registered = Order.Registered(epoch=state.info.epoch, store_id=state.store_id)
    state.order(agent, Order(registered=registered))

    _join_allocator(state, agent)
    pools.set_providers(state, agent, providers)
    adoption.adopt(state, agent, reported)
    if is_first_contact:
        ledger.check_clocks(state, agent, report.held_seconds)
    ledger.regain_contact(state, agent)
    leases.read_clock(state, agent, report.clock)
    leases.resume(state, agent)
    state.usage_changed[agent.id] = None
    if _record(agent) != before:
        save(state, agent)
    elif was is Presence.RECOVERING:
        state.fence()
    operations.dispatch_pending(state)
    if agent.drain is not None:
        drain_tasks(state, agent)
    update_activity(state, agent)
    state.log(f"agent {agent.id} on {info.hostname} registered with {len(agent.tasks)} tasks")
    if was is not Presence.DISCONNECTED:
        state.publish("agent_added", lambda: {"agent": views.agent(state, agent)})


def _own_resources(messages: Sequence[pb.Resource]) -> Resources:
    resources = resources_from_wire(messages)
    if not resources.is_plain and any(kind.provider for kind in resources):
        raise Invalid("an agent's own resources name a provider; report those with the provider")
    return resources


def set_total(state: State, agent: Agent, report: Report.Total) -> None:
    agent.resources = _own_resources(report.resources)
    agent.info.ClearField("resources")
    agent.info.resources.extend(report.resources)
    pools.refresh(state, agent.pool)
    save(state, agent)


def disconnect(state: State, agent: Agent) -> None:
    assert agent.link is not None
    del state.agent_links[agent.link]
    agent.link, agent.presence = None, Presence.DISCONNECTED
    ledger.lose_contact(state, agent)
    update_activity(state, agent)
    files.fail_all(state, agent)
    operations.dispatch_pending(state)
    _await_return(state, agent)
    await_leases(state, agent)
    state.log(f"agent {agent.id} disconnected")


def await_leases(state: State, agent: Agent) -> None:
    """Report each leased task of an agent that is away as gone, once it surely is."""
    leases.let_run_out(state, agent)
    _expire_leases(state, agent)


def cut_off(state: State, agent: Agent, error: ProrataError) -> None:
    if (link := agent.link) is not None:
        disconnect(state, agent)
        state.close(link, error)


def update_activity(state: State, agent: Agent) -> None:
    """Start or stop an agent's offers, as its link and its operator allow."""
    if agent.counted:
        state.allocator.set_active(agent.id, agent.active)
        if not agent.active:
            offers.rescind(state, agent.pool.offers.values())
            pools.rescind_out_of_reach(state, agent)
    state.bookings.agent_changed(agent.id)


def drain_tasks(state: State, agent: Agent) -> None:
    assert agent.drain is not None
    capped = agent.drain.HasField("max_grace_period")
    cap_seconds = agent.drain.max_grace_period.nanoseconds / 1e9 if capped else None
    for task in agent.tasks.values():
        reason = _Status.REASON_AGENT_DRAINING
        tasks.kill(
            state, task, "its agent is draining", reason=reason, max_grace_seconds=cap_seconds
        )
    for executor in agent.executors.values():
        executors.shut_down(state, executor)


def mark_gone(state: State, agent: Agent, gone_reason: GoneReason) -> None:
    """End an agent's tasks for good. If the agent does return, any that are left are killed."""
    cut_off(state, agent, Unavailable("the agent has been marked gone"))
    _lose(state, agent, Presence.GONE)
    agent.gone_reason, state.gone_agents[agent] = gone_reason, None
    quarantine.lift(state, agent)
    for task in list(agent.tasks.values()):
        if gone_reason is GoneReason.NODE_DIED:
            tasks.set_state(
                state, task, pb.TASK_GONE, _Status.REASON_AGENT_REMOVED, "its machine has ended"
            )
        else:
            reason, why = (
                _Status.REASON_AGENT_REMOVED_BY_OPERATOR,
                "an operator declared its agent gone",
            )
            tasks.set_state(state, task, pb.TASK_GONE_BY_OPERATOR, reason, why)
    ledger.end_missing(state, agent)
    operations.agent_gone(state, agent)
    absence.forget(state, agent)
    demotions.forget(state, agent, agent.demoted)
    promotions.forget(state, agent, agent.promoted)
    save(state, agent)
    _forget_long_gone(state)


def save(state: State, agent: Agent) -> None:
    state.store("agent", agent.id, _record(agent))


def restore(state: State, _agent_id: str, record: Record) -> None:
    agent = _add(state, pb.AgentInfo.FromString(record["info"]), record["registered_at"])
    agent.version, agent.deactivated = record["version"], record["deactivated"]
    agent.resources = resources_from_wire(agent.info.resources)
    agent.gone_reason = record["departure"] and GoneReason(record["departure"])
    agent.orphaned = frozenset(record["disowned"])
    agent.drained_for_node = record.get("drained_for_node", False)
    if record["drain"] is not None:
        agent.drain = pb.DrainConfig.FromString(record["drain"])
    if record["lost"]:
        agent.presence = Presence(record["lost"])
        if agent.presence is Presence.GONE:
            state.gone_agents[agent] = None
    else:
        state.recovering_agents.add(agent.id)
        _await_return(state, agent)


def _record(agent: Agent) -> Record:
    lost = agent.presence in (Presence.UNREACHABLE, Presence.GONE)
    return {
        "info": agent.info.SerializeToString(),
        "version": agent.version,
        "registered_at": agent.registered_at,
        "lost": agent.presence.value if lost else None,
        "departure": agent.gone_reason and agent.gone_reason.value,
        "deactivated": agent.deactivated,
        "drain": None if agent.drain is None else agent.drain.SerializeToString(),
        "drained_for_node": agent.drained_for_node,
        "disowned": sorted(agent.orphaned),
    }


def _check_registration(state: State, report: Report.Register) -> None:
    info = report.agent_info
    if checked_id(info.id.value, "agent").startswith(EXTERNAL_POOL_PREFIX):
        raise Invalid(f"an agent's id cannot start with {EXTERNAL_POOL_PREFIX}")
    if report.store_id == state.store_id and report.epoch > state.info.epoch:
        raise Unavailable("this master has been replaced by a later one")
    known = state.agents.get(info.id.value)
    if known is None:
        check_count(len(state.agents) + 1, limits.AGENTS, "agents")
        state.require_store()
    elif known.gone_reason is GoneReason.RETIRED and known.info == info:
        raise Conflict("this agent process has been retired; a new one is welcome")
    elif known.presence is Presence.GONE or known.info.node_id != info.node_id:
        # A master that had not stored its return would take the tasks that it gets now for gone.
        state.require_store()


def _give_up_earlier_boots(state: State, info: pb.AgentInfo) -> None:
    """A machine that has lost its work directory comes back as a new agent.

    Clones of one image can share a machine id, so the name and the address must match too.
    """
    machine = info.machine_id, info.hostname, info.ip
    namesakes = state.agents_by_hostname.get(info.hostname, ())
    away = [a for a in namesakes if a.link is None and a.presence is not Presence.GONE]
    for agent in away:
        old = agent.info
        rebooted = old.boot_id and info.boot_id and old.boot_id != info.boot_id
        if rebooted and (old.machine_id, old.hostname, old.ip) == machine:
            mark_gone(state, agent, GoneReason.NODE_DIED)


def _add(state: State, info: pb.AgentInfo, registered_at: float) -> Agent:
    agent_id = info.id.value
    agent = Agent(agent_id, info, Pool(agent_id), Presence.RECOVERING, registered_at)
    state.agents[agent_id], state.pools[agent_id] = agent, agent.pool
    state.agents_by_hostname.setdefault(info.hostname, {})[agent] = None
    return agent


def _unlist(state: State, agent: Agent) -> None:
    namesakes = state.agents_by_hostname[agent.info.hostname]
    del namesakes[agent]
    if not namesakes:
        del state.agents_by_hostname[agent.info.hostname]


def _attributes(info: pb.AgentInfo) -> tuple[str, dict[str, str]]:
    """The host name and the attributes of an agent, which constraints can test."""
    return info.hostname, {
        attribute.name: attribute.text.value for attribute in reversed(info.attributes)
    }


def _join_allocator(state: State, agent: Agent) -> None:
    if not agent.counted:
        total = pools.total(state, agent.pool)
        state.allocator.add_agent(agent.id, total, *_attributes(agent.info))
    agent.presence = Presence.CONNECTED
    quarantine.tell_allocator(state, agent)
    state.timers.cancel(agent)


def _leave_allocator(state: State, agent: Agent) -> None:
    """What the agent's tasks hold of external providers stays held, as it may be in use."""
    for task in agent.tasks.values():
        allocations.release_task(state, task, agent.id)
    for executor in list(agent.executors.values()):
        executors.remove(state, executor)
    operations.release_in(state, agent.pool)
    agent.presence = Presence.UNREACHABLE
    state.bookings.agent_changed(agent.id)
    state.allocator.remove_pool(agent.id)
    pools.set_providers(state, agent, {})


def _await_return(state: State, agent: Agent) -> None:
    give_up = partial(_mark_unreachable, state, agent)
    state.await_return(state.settings.agent_timeout, agent, give_up)


def _expire_leases(state: State, agent: Agent) -> None:
    """The write keeps a master that has been replaced from giving up what another renews."""
    ends = {task: task.gone_at for task in agent.tasks.values() if task.gone_at and not task.ended}
    expired = [task for task, at in ends.items() if at <= state.steady and not state.store_failure]
    for task in expired:
        del ends[task]
        tasks.expire(state, task)
    if expired:
        agent.orphaned |= {task.record.launch_id for task in expired}
        save(state, agent)
    if ends:
        seconds = max(min(ends.values()) - state.steady, _LEAST_PAUSE_SECONDS)
        state.after(seconds, ("leases", agent), partial(_expire_leases, state, agent))


def _mark_unreachable(state: State, agent: Agent) -> None:
    _lose(state, agent, Presence.UNREACHABLE)
    for task in list(agent.tasks.values()):
        why = "its agent stopped answering"
        tasks.set_state(state, task, pb.TASK_UNREACHABLE, _Status.REASON_AGENT_REMOVED, why)
    save(state, agent)


def _lose(state: State, agent: Agent, presence: Presence) -> None:
    is_news = agent.presence not in (Presence.UNREACHABLE, Presence.GONE)
    if agent.counted:
        _leave_allocator(state, agent)
    agent.presence, agent.lost_at = presence, state.now
    state.timers.cancel(agent)
    absence.stop_expecting(state, agent)
    state.log(f"agent {agent.id} is {presence}")
    if is_news:
        state.counters["agent_removals"] += 1
        failure = Event(type=Event.FAILURE, failure=Event.Failure(agent_id=agent.info.id))
        for framework in state.framework_links.values():
            state.tell(framework, failure)
        state.publish("agent_removed", lambda: {"agent_id": agent.info.id})


def _forget_long_gone(state: State) -> None:
    """Keep history bounded, but never forget an agent that holds reservations or volumes."""
    forgettable = [each for each in state.gone_agents if not (each.pool.converted or each.tasks)]
    for agent in forgettable[: -limits.GONE_AGENTS]:
        if not any(operation.pool is agent.pool for operation in state.operations.values()):
            del state.agents[agent.id], state.pools[agent.id], state.gone_agents[agent]
            _unlist(state, agent)
            state.ledger.last_heard.pop(agent.id, None)
            state.store("agent", agent.id, None)
