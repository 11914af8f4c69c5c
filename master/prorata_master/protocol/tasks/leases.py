"""Leases, which let a task be run again without waiting for word of its end.

The task's machine kills it once its lease has gone unrenewed for its whole length. The master
reports it gone a margin later, counted from when the agent's link closed or this master started.

- A renewal names a time on the agent's own clock, so one that arrives late extends nothing.
- A renewal goes out only after a commit, which a master that has been replaced cannot make.
- A task is stored when it is renewed, so that the next master can give it up too.
"""

import math
import zlib
from functools import partial

from prorata_core.resources import Resources
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.agent_link_pb2 import Order, Report
from prorata_master.protocol.resources import allocations
from prorata_master.protocol.state.entities import Agent, Capability, Framework, Task
from prorata_master.protocol.state.state import State

BORROWERS_LEASE_SECONDS = 600.0

_RENEWALS_PER_LEASE = 10
_LONGEST_RENEWAL_SECONDS = 30.0
# A task that ends sooner than this is never stored.
_FIRST_RENEWAL_SECONDS = 2.0
# An agent with no lease is asked the time this often, since two clocks drift apart.
_CLOCK_READING_SECONDS = 600.0
# The margin allows for a process that is slow to die, and for clocks that run at different rates.
_MARGIN_SECONDS = 5.0
_MARGIN_PART = 0.01
_AGENTS_PER_ROUND = 256


def wanted(
    state: State, framework: Framework | None, info: pb.TaskInfo, resources: Resources
) -> tuple[float, bool]:
    """A command's lease or 0, and whether it has that only as a borrower.

    A plain Mesos framework's has one only if it asks.
    """
    seconds, as_borrower = None, False
    if info.HasField("rerun_after_seconds"):
        seconds = info.rerun_after_seconds
    elif framework and framework.can(Capability.EXACT_RECONCILIATION):
        seconds = state.settings.rerun_after
        if seconds is None and resources.is_revocable:
            seconds, as_borrower = BORROWERS_LEASE_SECONDS, True
    return (seconds, as_borrower) if seconds and seconds < math.inf else (0.0, False)


def grant(state: State, task: Task, info: pb.TaskInfo) -> None:
    """Give a new command its lease."""
    seconds, as_borrower = wanted(state, task.framework, info, task.resources)
    if seconds and task.agent.clock_ahead is not None:
        task.record.lease_seconds, task.record.leased_as_borrower = seconds, as_borrower
        _renew_within(state, task.agent, _FIRST_RENEWAL_SECONDS)


def agents_time(state: State, agent: Agent) -> float:
    """No later than what the agent's clock reads now."""
    assert agent.clock_ahead is not None
    return state.steady + agent.clock_ahead


def read_clock(state: State, agent: Agent, clock: Report.Clock) -> None:
    agent.clock_ahead = clock.seconds - state.steady if clock.HasField("seconds") else None


def resume(state: State, agent: Agent) -> None:
    """The agent has registered."""
    for task in agent.tasks.values():
        task.gone_at = None
    agent.renew_at = math.inf
    if any(task.record.HasField("leased_as_borrower") for task in agent.tasks.values()):
        _renew(state, agent)
    else:
        _renew_within(state, agent, _CLOCK_READING_SECONDS)


def let_run_out(state: State, agent: Agent) -> None:
    """The agent is away, and no master renews its leases from now on."""
    for task in _leased(agent):
        seconds = task.record.lease_seconds
        task.gone_at = state.steady + seconds * (1 + _MARGIN_PART) + _MARGIN_SECONDS
        if not task.stored:
            allocations.store(state, task)


def _leased(agent: Agent) -> list[Task]:
    return [task for task in agent.tasks.values() if task.record.lease_seconds and not task.ended]


def _renew(state: State, agent: Agent) -> None:
    agent.renew_at = math.inf
    if agent.link is None or agent.clock_ahead is None:
        return
    if state.store_failure:
        _renew_within(state, agent, 1.0)
        return
    records = (task.record for task in agent.tasks.values())
    released = [r.launch_id for r in records if r.leased_as_borrower and not r.lease_seconds]
    renewal, pause_seconds = Order.Renew(released=released), _CLOCK_READING_SECONDS
    if leased := _leased(agent):
        renewal.at = agents_time(state, agent)
        state.fence()
        shortest = min(task.record.lease_seconds for task in leased)
        pause_seconds = min(shortest / _RENEWALS_PER_LEASE, _LONGEST_RENEWAL_SECONDS)
    for task in leased:
        if state.now < task.record.launched_at + _FIRST_RENEWAL_SECONDS:
            pause_seconds = min(pause_seconds, _FIRST_RENEWAL_SECONDS)
        elif not task.stored:
            allocations.store(state, task)
    state.order(agent, Order(renew=renewal))
    _renew_within(state, agent, pause_seconds)


def _renew_within(state: State, agent: Agent, seconds: float) -> None:
    """At one of a few times in each `seconds`, so that a few hundred renewals share a commit.

    All of a large cluster's at once would hold up every other timer, the heartbeat's among them.
    """
    rounds = 1 + len(state.agents) // _AGENTS_PER_ROUND
    phase = zlib.crc32(agent.id.encode()) % rounds / rounds
    due = (math.floor(state.steady / seconds - phase + 1e-3) + 1 + phase) * seconds
    if due < agent.renew_at and agent.clock_ahead is not None:
        agent.renew_at = due
        state.timers.set(("renewal", agent), due, partial(_renew, state, agent))
