"""How much a demand would rather not run on an agent where work has been failing."""

from enum import IntEnum

from prorata_master.allocator.model import Demand, Restriction, Workload
from prorata_master.allocator.state.entities import Pool


class Aversion(IntEnum):
    """A demand puts up with the least of these that leaves it agents enough to run on."""

    NONE = 0
    FAILED_THERE = 1
    SUSPECTED = 2
    """Up to here it is a preference, for which no work is preempted or held back."""
    COMMANDS_FAIL = 3
    LAUNCHES_FAIL = 4
    """No demand puts up with this."""


def aversion(agent: Pool, demand: Demand) -> Aversion:
    if restrictions := _restrictions(agent, demand):
        proven = any(restriction.proven for restriction in restrictions)
        return Aversion.COMMANDS_FAIL if proven else Aversion.SUSPECTED
    return Aversion.FAILED_THERE if agent.id in demand.avoid else Aversion.NONE


def may_try(agent: Pool, demand: Demand) -> bool:
    """Whether a task of the demand may be used to test if the agent's commands still fail."""
    unscathed = not demand.retry and agent.id not in demand.avoid
    return unscathed and all(
        each.on_trial and Workload.of(demand.owner, demand.shape) not in each.passed_over
        for each in _restrictions(agent, demand)
    )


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
    commands, scopes = agent.quarantine.commands, Workload.of(demand.owner, demand.shape).scopes
    return [commands[scope] for scope in scopes if scope in commands]
