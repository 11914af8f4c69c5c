"""How much a demand would rather not run on an agent where work has been failing."""

from enum import IntEnum

from prorata_master.allocator.model import Demand, Restriction
from prorata_master.allocator.state.entities import Pool


class Aversion(IntEnum):
    """A demand puts up with the least of these that leaves it agents enough to run on."""

    NONE = 0
    FAILED_THERE = 1
    COMMANDS_FAIL = 2
    LAUNCHES_FAIL = 3
    """No demand puts up with this."""


def aversion(agent: Pool, demand: Demand) -> Aversion:
    if _restrictions(agent, demand):
        return Aversion.COMMANDS_FAIL
    return Aversion.FAILED_THERE if agent.id in demand.avoid else Aversion.NONE


def may_try(agent: Pool, demand: Demand) -> bool:
    """Whether a task of the demand may be used to test if the agent's commands still fail."""
    unscathed = not demand.retry and agent.id not in demand.avoid
    return unscathed and all(restriction.on_trial for restriction in _restrictions(agent, demand))


def is_on_offer(agent: Pool) -> bool:
    """An agent on trial has one offer out at a time."""
    return any(alloc.is_offer for alloc in agent.allocs)


def reason_to_avoid(agent: Pool, demand: Demand) -> str:
    """Why the agent is quarantined for this demand. Nothing, if it is not."""
    if agent.quarantine and agent.quarantine.launches:
        return agent.quarantine.launches.reason
    return next((restriction.reason for restriction in _restrictions(agent, demand)), "")


def _restrictions(agent: Pool, demand: Demand) -> list[Restriction]:
    if agent.quarantine is None:
        return []
    either = agent.quarantine.everyone, agent.quarantine.owners.get(demand.owner)
    return [restriction for restriction in either if restriction]
