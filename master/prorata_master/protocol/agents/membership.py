"""What operators, and the controller of nodes, ask to be done with agents.

Only the agent has a durable record of a task's end. So an agent that may be alive is not let go
until frameworks have acknowledged all of its ends, which is when `Agent.tasks` is empty.
"""

from functools import partial

from prorata_core.errors import Conflict
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.master_pb2 import Call
from prorata_master.protocol.agents import agents
from prorata_master.protocol.state.checks import checked_seconds
from prorata_master.protocol.state.entities import Agent, GoneReason, Presence
from prorata_master.protocol.state.state import State
from prorata_master.protocol.tasks import quarantine

_DRAIN_POLL_SECONDS = 0.25


def drain(state: State, call: Call.DrainAgent) -> None:
    agent = state.agent(call.agent_id.value)
    config = pb.DrainConfig(mark_gone=call.mark_gone)
    if call.HasField("max_grace_period"):
        cap = call.max_grace_period
        config.max_grace_period.nanoseconds = max(-1, min(cap.ToNanoseconds(), 2**63 - 1))
        checked_seconds(config.max_grace_period, "the longest grace period")
    _set_availability(state, agent, deactivated=True, drain=config, for_node=call.for_node)
    agents.drain_tasks(state, agent)
    finish_drain(state, agent)


def finish_drain(state: State, agent: Agent) -> None:
    if not (agent.drain and agent.drain.mark_gone) or agent.link is None or agent.pool.holders:
        return
    if agent.tasks:
        state.after(_DRAIN_POLL_SECONDS, ("drain", agent), partial(finish_drain, state, agent))
    else:
        agent.drain = None
        agents.mark_gone(state, agent, GoneReason.REMOVED)


def deactivate(state: State, call: Call.DeactivateAgent) -> None:
    agent = state.agent(call.agent_id.value)
    _set_availability(state, agent, deactivated=True, drain=agent.drain, for_node=call.for_node)


def reactivate(state: State, call: Call.ReactivateAgent) -> None:
    agent = state.agent(call.agent_id.value)
    _set_availability(state, agent, deactivated=False, drain=None)
    quarantine.lift(state, agent)


def mark_gone(state: State, call: Call.MarkAgentGone) -> None:
    agent = state.agent(call.agent_id.value)
    if call.may_rejoin:
        _declare_gone(state, agent)
    elif not call.dead_node_id:
        # As in Mesos it stays out: should it return, it gets no work until it is resumed.
        agent.deactivated, agent.drained_for_node = True, False
        agents.mark_gone(state, agent, GoneReason.REMOVED)
    elif call.dead_node_id != agent.info.node_id or agent.presence is Presence.GONE:
        return
    elif not call.unconfirmed or (agent.link is None and agent.tasks_known and not agent.tasks):
        agents.mark_gone(state, agent, GoneReason.NODE_DIED)


def _declare_gone(state: State, agent: Agent) -> None:
    if agent.link is not None:
        raise Conflict(
            f"agent {agent.id} is connected, so it is not gone; "
            f"`prorata agents drain {agent.id}` moves its work"
        )
    if agent.presence is not Presence.GONE:
        agents.mark_gone(state, agent, GoneReason.DECLARED)


def retire(state: State, call: Call.RetireAgent) -> None:
    agent = state.agent(call.agent_id.value)
    if agent.presence is Presence.GONE:
        return
    if agent.link is None or agent.pool.holders or agent.tasks:
        raise Conflict(f"agent {agent.id} may have work; drain it first")
    wanted = not agent.drained_for_node  # Ray takes a draining node whatever is kept on it.
    if wanted and (agent.pool.converted or state.bookings.needs(agent.id)):
        raise Conflict(
            f"agent {agent.id} holds reservations or part of a plan; release those first"
        )
    agent.deactivated, agent.drain, agent.drained_for_node = False, None, False
    agents.mark_gone(state, agent, GoneReason.RETIRED)


def _set_availability(
    state: State,
    agent: Agent,
    *,
    deactivated: bool,
    drain: pb.DrainConfig | None,
    for_node: bool = False,
) -> None:
    agent.drained_for_node = for_node and (agent.drained_for_node or not agent.deactivated)
    agent.deactivated, agent.drain = deactivated, drain
    agents.save(state, agent)
    agents.update_activity(state, agent)
    state.log(f"agent {agent.id} is {'deactivated' if deactivated else 'reactivated'}")
