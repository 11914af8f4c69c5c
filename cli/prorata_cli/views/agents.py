"""Agents, with what they have and what of it is in use."""

import time
from collections.abc import Sequence

from prorata_cli import output
from prorata_core.errors import Invalid, NotFound, quoted
from prorata_core.presenters.cluster import Agent, agent_name, scalars
from prorata_core.resources import Quantities
from prorata_core.wire.master_pb2 import Response

_MOST_WARNINGS = 5
_STATE_STYLES = {"active": "green", "quarantined": "red", "unreachable": "red", "gone": "dim"}


def every(listing: Response.GetAgents, *, gone: bool = False) -> list[Agent]:
    """The agents, sorted by name. One that a restarted master awaits is `disconnected`."""
    awaited = [Agent(agent_info=info, state="disconnected") for info in listing.recovered_agents]
    agents = [*listing.agents, *awaited, *listing.lost_agents]
    return sorted(
        (agent for agent in agents if gone or agent.state != "gone"),
        key=lambda agent: (len(agent_name(agent)), agent_name(agent), agent.agent_info.id.value),
    )


def find(agents: Sequence[Agent], typed: str) -> Agent:
    """The one agent that has this id, node name, host name, address or prefix of an id."""
    exact = [agent for agent in agents if typed in _names(agent)]
    found = exact or [a for a in agents if typed and a.agent_info.id.value.startswith(typed)]
    if not found:
        raise NotFound(f"no agent is called {quoted(typed)}; `prorata agents` lists them")
    if len(found) > 1:
        raise Invalid(f"{quoted(typed)} could be any of {len(found)} agents; give the agent's id")
    return found[0]


def usage(used: Quantities, total: Quantities, resource: str) -> str:
    """`1/4`, or nothing if there is none."""
    if resource not in total:
        return ""
    part = output.amount(resource, used[resource]) if used[resource] else "0"
    return f"{part}/{output.amount(resource, total[resource])}"


def show(agents: Sequence[Agent]) -> None:
    totals = [scalars(agent.total_resources) for agent in agents]
    usual = [name for name in ("cpus", "mem", "gpus", "disk") if any(name in t for t in totals)]
    rows = []
    for agent, total in zip(agents, totals, strict=True):
        used = scalars(agent.allocated_resources)
        others = [f"{r}:{usage(used, total, r)}" for r in sorted(total) if r not in usual]
        rows.append(
            [
                agent_name(agent),
                agent.agent_info.id.value,
                output.Styled(agent.state, _STATE_STYLES.get(agent.state, "yellow")),
                agent.task_count,
                *(usage(used, total, resource) for resource in usual),
                ";".join(others),
            ]
        )
    output.table(["node", "agent", "state", "tasks", *usual, "other"], rows, "No agents")
    warn_of_unreachable(agents)
    warn_of_quarantines(agents)


def warn_of_unreachable(agents: Sequence[Agent]) -> None:
    """A master that has restarted since does not know how many tasks each has."""
    lost = [agent for agent in agents if agent.state == "unreachable"]
    lost.sort(key=lambda agent: -agent.task_count)
    for agent in lost[:_MOST_WARNINGS]:
        tasks = output.count(agent.task_count, "task") if agent.task_count else "tasks"
        output.warn(
            f"{agent_name(agent)} is unreachable, and {tasks} may still be running there. If you "
            f"are sure that none is, `prorata agents gone {agent.agent_info.id.value}` releases "
            "its jobs"
        )
    if rest := lost[_MOST_WARNINGS:]:
        output.warn(f"{output.count(len(rest), 'more agent')} cannot be reached either")


def warn_of_quarantines(agents: Sequence[Agent]) -> None:
    for agent in agents:
        shared = [each for each in agent.quarantines if not each.owner]
        for quarantine in shared[:1] or agent.quarantines:
            whose = f" for {quarantine.owner}" if quarantine.owner else ""
            finding = "may be at fault" if quarantine.suspected else f"is quarantined{whose}"
            output.warn(
                f"{agent_name(agent)} {finding}: {quarantine.reason}. {_advice(agent, quarantine)}"
            )


def _advice(agent: Agent, quarantine: Agent.Quarantine) -> str:
    if not quarantine.trial_at:
        return (
            f"It is still given them; if they are sound, `prorata agents drain {agent_name(agent)}`"
        )
    left = quarantine.trial_at - time.time()
    trial = f"It is tried again in {output.duration(left)}" if left > 0 else "It is on trial"
    return f"{trial}; `prorata agents resume {agent_name(agent)}` puts it back at once"


def _names(agent: Agent) -> tuple[str, ...]:
    info = agent.agent_info
    return info.id.value, agent_name(agent), info.hostname, info.ip
