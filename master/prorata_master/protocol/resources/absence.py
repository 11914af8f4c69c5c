"""What the agents that a restarted master still awaits may be holding."""

from prorata_core.resources import Quantities
from prorata_master.protocol.state.entities import Agent
from prorata_master.protocol.state.state import State


def expect(state: State, agent: Agent) -> None:
    state.recovering_agents.add(agent.id)


def stop_expecting(state: State, agent: Agent) -> None:
    """Call it before the agent's resources change."""
    if agent.id in state.recovering_agents:
        state.recovering_agents.remove(agent.id)


def _most_held(state: State, agent: Agent) -> Quantities:
    """A task that holds an external provider's resources is stored, and so is counted as it is."""
    labels = {attribute.name: attribute.text.value for attribute in agent.info.attributes}
    local = [p for p in state.settings.providers if p.scope != "external" and p.runs_on(labels)]
    provided = (p.resources + Quantities({"disk": p.capacity}) for p in local)
    return Quantities.sum([agent.resources.scalars, *provided])
