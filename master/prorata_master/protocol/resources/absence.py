"""What roles may be holding on an agent, so that a restarted master need not wait for it.

Tasks are not stored. For each agent and each role with quota, a high-water mark is: it is raised
before the launch that passes it is sent, and lowered at leisure. Until the agent is back, the next
master supposes that the role holds that much there.
"""

from functools import partial

from prorata_core import roles
from prorata_core.records import Record
from prorata_master.protocol.state.entities import Agent, Marks
from prorata_master.protocol.state.state import State

KIND = "usage"

_LOWERING_SECONDS = 5.0


def restore(state: State, agent_id: str, record: Record) -> None:
    agent = state.agents[agent_id]
    agent.usage_marks = {role: dict(amounts) for role, amounts in record.items()}
    if agent_id in state.recovering_agents:
        state.allocator.change_unaccounted(agent.usage_marks, 1)


def stop_expecting(state: State, agent: Agent) -> None:
    if agent.id in state.recovering_agents:
        state.recovering_agents.remove(agent.id)
        state.allocator.change_unaccounted(agent.usage_marks, -1)


def forget(state: State, agent: Agent) -> None:
    _set_marks(state, agent, {})


def follow_quota(state: State, role: str, names: set[str]) -> None:
    """The role's guarantee and limit now name these resources."""
    if names - state.quota_names.pop(role, set()):
        state.all_usage_changed = True
    if names:
        state.quota_names[role] = names


def raise_marks(state: State) -> None:
    """Call it at the end of each step."""
    changed, state.usage_changed = state.usage_changed, {}
    everywhere, state.all_usage_changed = state.all_usage_changed, False
    if not state.quota_names:
        return
    for agent in filter(None, map(state.agents.get, state.agents if everywhere else changed)):
        if not agent.counted:
            continue
        usage = _usage(state, agent)
        marks = {role: dict(amounts) for role, amounts in agent.usage_marks.items()}
        for role, amounts in usage.items():
            mark = marks.setdefault(role, {})
            mark |= {name: n for name, n in amounts.items() if n > mark.get(name, 0)}
        _set_marks(state, agent, marks)
        if marks != usage and (KIND, agent) not in state.timers:
            state.after(_LOWERING_SECONDS, (KIND, agent), partial(_lower_marks, state, agent))


def _lower_marks(state: State, agent: Agent) -> None:
    if agent.counted:
        _set_marks(state, agent, _usage(state, agent))


def _set_marks(state: State, agent: Agent, marks: Marks) -> None:
    if marks != agent.usage_marks:
        agent.usage_marks = marks
        state.store(KIND, agent.id, marks or None)


def _usage(state: State, agent: Agent) -> Marks:
    """A reservation counts against its role whether or not it is used."""
    held = [
        (grant.role, kind.name, amount)
        for grant in agent.pool.holders
        for kind, amount in grant.resources.items()
        if kind.role is None
    ]
    own = (*agent.resources.items(), *agent.pool.converted.items())
    held += [(kind.role, kind.name, amount) for kind, amount in own if kind.role]
    bounds = {role: _quota_over(state, role) for role in {role for role, _, _ in held}}
    usage: Marks = {}
    for role, name, amount in held:
        for ancestor, names in bounds[role]:
            if name in names and isinstance(amount, int):
                amounts = usage.setdefault(ancestor, {})
                amounts[name] = amounts.get(name, 0) + amount
    return usage


def _quota_over(state: State, role: str) -> list[tuple[str, set[str]]]:
    """The role and its ancestors that have quota, each with the resources that it names."""
    return [(r, state.quota_names[r]) for r in roles.lineage(role) if r in state.quota_names]
