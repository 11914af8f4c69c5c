"""Tasks' fates go in to `Suspicions`, and its quarantines out to the allocator and the store."""

from collections.abc import Iterator
from functools import partial

from prorata_core.records import Record
from prorata_core.states import OVER_LIMIT_REASONS
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.agent_link_pb2 import Owner
from prorata_core.wire.master_pb2 import Response
from prorata_master.allocator.model import Demand, Quarantine, Restriction, Scope, Workload
from prorata_master.protocol.resources import offers
from prorata_master.protocol.state.entities import Agent, Framework, Task
from prorata_master.protocol.state.state import State
from prorata_master.protocol.state.suspicion import (
    FIRST_PAUSE_SECONDS,
    LAUNCHES,
    Run,
    Streak,
    jobs_of,
)

_Status = pb.TaskStatus
_View = Response.GetAgents.Agent.Quarantine

_REVIEW_SECONDS = 1.0
_CAUSE_LENGTH = 200
_STORED_FIELDS = ("began", "cause", "reason", "pass_seconds", "pause_seconds", "trial_at")


def launched(
    state: State, task: Task, framework: Framework, owner: Owner, said: pb.Provenance
) -> None:
    if not state.suspicions.is_evidence(said.owner, task.agent.id):
        return
    work = f"{framework.id}/{said.work or task.id}"
    by_operator = bool(said.owner) and owner.operator
    workload = Workload.of(said.owner, task.resources.scalars)
    run = Run(task.agent.id, workload, work, f"{work}/{said.attempt}", by_operator)
    state.suspicions.launched(task.record.launch_id, run, state.steady)
    _follow(state)


def heard(state: State, task: Task, status: pb.TaskStatus) -> None:
    """`task` has just changed its state."""
    suspicions, launch_id = state.suspicions, task.record.launch_id
    if status.state == pb.TASK_RUNNING and not status.HasField("healthy"):
        suspicions.started(launch_id, task.agent.id)
    elif status.state == pb.TASK_FINISHED:
        suspicions.started(launch_id, task.agent.id)  # A brief task has not said so.
        suspicions.succeeded(launch_id, state.steady)
    elif _was_never_started(status):
        cause = status.message[:_CAUSE_LENGTH]
        suspicions.not_launched(launch_id, task.agent.id, cause, state.steady)
    elif status.state == pb.TASK_FAILED and status.reason not in OVER_LIMIT_REASONS:
        # Every principal can read the cause, so it does not quote the command.
        ran = status.exit_code and not status.node_fault
        cause = f"exit code {status.exit_code}" if ran else "it could not be run"
        waiting = (
            each.owner for each in _demands(state, task.record.framework_id.value, task.role)
        )
        suspicions.failed(launch_id, cause, state.steady, waiting)
    elif task.ended:
        suspicions.ended(launch_id, state.steady)
    _follow(state)


def lift(state: State, agent: Agent) -> None:
    state.suspicions.pardon(agent.id)
    _follow(state)


def tell_allocator(state: State, agent: Agent) -> None:
    if not agent.counted:
        return
    commands = {
        scope: Restriction(each.on_trial, _reason(scope, each), each.proven, each.passed_over)
        for scope, each in state.suspicions.restrictions(agent.id).items()
    }
    launches = commands.pop(LAUNCHES, None)
    quarantine = Quarantine(launches, commands) if launches or commands else None
    state.allocator.set_quarantine(agent.id, quarantine)


def restore(state: State, agent_id: str, record: Record) -> None:
    streaks = {
        Scope(*each["scope"]): Streak(**each["streak"], proven=True, paused=True)
        for each in record["streaks"]
    }
    state.suspicions.restore(agent_id, streaks)
    state.stored_quarantines[agent_id] = record
    _follow(state)


def views(state: State, agent: Agent) -> list[_View]:
    """Those for everyone come first. A suspicion is shown once it is more than a short pause."""
    streaks = state.suspicions.streaks.get(agent.id, {})
    return [
        _View(
            owner=None if scope == LAUNCHES else scope.owner or None,
            reason=_reason(scope, streak),
            trial_at=None if streak.lapsed else state.to_wall_clock(streak.trial_at),
            suspected=not streak.reason,
        )
        for scope in sorted(streaks, key=lambda scope: (scope != LAUNCHES, scope))
        if (streak := streaks[scope]).reason
        or streak.lapsed
        or streak.pause_seconds > FIRST_PAUSE_SECONDS
    ]


def _was_never_started(status: pb.TaskStatus) -> bool:
    """A task can report a node's fault itself, and is then believed no more than its exit code."""
    by_agent = status.source == _Status.SOURCE_AGENT
    return status.state == pb.TASK_FAILED and status.node_fault and by_agent


def _reason(scope: Scope, streak: Streak) -> str:
    suspected = f"the last {jobs_of(scope)} there have failed"
    return f"{streak.reason or suspected} ({streak.cause})"


def _demands(state: State, framework_id: str, role: str) -> Iterator[Demand]:
    """Lazily, since most failures never need them."""
    yield from state.allocator.demands(framework_id, role) or ()


def _follow(state: State) -> None:
    for agent_id in state.suspicions.take_changed():
        agent = state.agents.get(agent_id)
        if agent:
            tell_allocator(state, agent)
            _rescind_paused(state, agent)
        _save(state, agent_id)
    if state.suspicions.streaks and state.suspicions not in state.timers:
        state.after(_REVIEW_SECONDS, state.suspicions, partial(_review, state))


def _review(state: State) -> None:
    state.suspicions.review(state.steady)
    _follow(state)


def _rescind_paused(state: State, agent: Agent) -> None:
    paused = {s for s, each in state.suspicions.restrictions(agent.id).items() if each.paused}
    taken = list(agent.pool.offers.values()) if paused else []
    if LAUNCHES not in paused:
        taken = [
            offer
            for offer in taken
            if (demand := offer.demand)
            and not paused.isdisjoint(Workload.of(demand.owner, demand.shape).scopes)
        ]
    offers.rescind(state, taken)


def _save(state: State, agent_id: str) -> None:
    """What is not yet proven is found again after a restart, at the cost of a few failures."""
    proven = {s: each for s, each in state.suspicions.restrictions(agent_id).items() if each.proven}
    streaks = [
        {"scope": list(scope), "streak": {name: getattr(streak, name) for name in _STORED_FIELDS}}
        for scope, streak in proven.items()
    ]
    record = {"streaks": streaks} if streaks else {}
    if record == state.stored_quarantines.get(agent_id, {}):
        return
    state.store("quarantine", agent_id, record or None)
    state.stored_quarantines[agent_id] = record
    if not record:
        del state.stored_quarantines[agent_id]
    reasons = "; ".join(dict.fromkeys(streak.reason for streak in proven.values()))
    state.log(f"agent {agent_id} is {f'quarantined: {reasons}' if record else 'out of quarantine'}")
