"""Tasks' fates go in to `Suspicions`, and its quarantines out to the allocator and the store."""

from collections.abc import Iterator
from functools import partial

from prorata_core.access import ADMIN
from prorata_core.records import Record
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.master_pb2 import Response
from prorata_master.allocator.model import Demand, Quarantine, Restriction
from prorata_master.protocol.resources import offers
from prorata_master.protocol.state.entities import Agent, Framework, Task
from prorata_master.protocol.state.state import State
from prorata_master.protocol.state.suspicion import EVERYONE, LAUNCHES, Run, Streak

_Status = pb.TaskStatus
_View = Response.GetAgents.Agent.Quarantine

_REVIEW_SECONDS = 1.0
_CAUSE_LENGTH = 200
_STORED_FIELDS = ("began", "cause", "reason", "pause_seconds", "trial_at")
_OWN_FAULTS = frozenset(
    {
        _Status.REASON_CONTAINER_LIMITATION_MEMORY,
        _Status.REASON_CONTAINER_LIMITATION_DISK,
        _Status.REASON_MAX_COMPLETION_TIME_REACHED,
    }
)


def launched(state: State, task: Task, framework: Framework, said: pb.Provenance) -> None:
    principal = framework.principal
    owner = said.owner if principal.operator or not said.owner else principal.name
    settings = state.settings.principals.get(owner)
    work = f"{framework.id}/{said.work or task.id}"
    by_operator = settings.operator if settings else owner == ADMIN.name
    run = Run(task.agent.id, owner, work, f"{work}/{said.attempt}", by_operator)
    state.suspicions.launched(task.record.launch_id, run, state.steady)
    _follow(state)


def heard(state: State, task: Task, status: pb.TaskStatus) -> None:
    """`task` has just changed its state."""
    suspicions, launch_id = state.suspicions, task.record.launch_id
    if status.state == pb.TASK_RUNNING and not status.HasField("healthy"):
        suspicions.started(launch_id, task.agent.id)
    elif status.state == pb.TASK_FINISHED:
        suspicions.succeeded(launch_id)
    elif _was_never_started(status):
        cause = status.message[:_CAUSE_LENGTH]
        suspicions.not_launched(launch_id, task.agent.id, cause, state.steady)
    elif status.state == pb.TASK_FAILED and status.reason not in _OWN_FAULTS:
        # Every principal can read the cause, so it does not quote the command.
        cause = f"exit code {status.exit_code}" if status.exit_code else "it could not be run"
        waiting = (
            each.owner for each in _demands(state, task.record.framework_id.value, task.role)
        )
        suspicions.failed(launch_id, cause, state.steady, waiting)
    elif task.ended:
        suspicions.ended(launch_id)
    _follow(state)


def lift(state: State, agent: Agent) -> None:
    state.suspicions.pardon(agent.id)
    _follow(state)


def tell_allocator(state: State, agent: Agent) -> None:
    if not agent.counted:
        return
    cautions = {
        scope: Restriction(streak.on_trial, _reason(scope, streak))
        for scope, streak in state.suspicions.quarantines(agent.id).items()
    }
    launches, everyone = cautions.pop(LAUNCHES, None), cautions.pop(EVERYONE, None)
    quarantined = launches or everyone or cautions
    quarantine = Quarantine(launches, everyone, cautions) if quarantined else None
    state.allocator.set_quarantine(agent.id, quarantine)


def restore(state: State, agent_id: str, record: Record) -> None:
    streaks = {scope: Streak(**fields, paused=True) for scope, fields in record.items()}
    state.suspicions.restore(agent_id, streaks)
    state.stored_quarantines[agent_id] = record
    _follow(state)


def views(state: State, agent: Agent) -> list[_View]:
    """Those for everyone come first."""
    return [
        _View(
            owner=None if scope in (LAUNCHES, EVERYONE) else scope,
            reason=_reason(scope, streak),
            trial_at=state.to_wall_clock(streak.trial_at),
        )
        for scope, streak in sorted(_proven(state, agent.id).items(), key=_shared_first)
    ]


def _shared_first(entry: tuple[str, Streak]) -> tuple[bool, bool, str]:
    return entry[0] != LAUNCHES, entry[0] != EVERYONE, entry[0]


def _was_never_started(status: pb.TaskStatus) -> bool:
    """A task can report a node's fault itself, and is then believed no more than its exit code."""
    by_agent = status.source == _Status.SOURCE_AGENT
    return status.state == pb.TASK_FAILED and status.node_fault and by_agent


def _reason(scope: str, streak: Streak) -> str:
    suspected = f"the last jobs of {scope} there failed at once"
    return f"{streak.reason or suspected} ({streak.cause})"


def _proven(state: State, agent_id: str) -> dict[str, Streak]:
    return {s: each for s, each in state.suspicions.quarantines(agent_id).items() if each.reason}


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
    if state.suspicions.is_busy and state.suspicions not in state.timers:
        state.after(_REVIEW_SECONDS, state.suspicions, partial(_review, state))


def _review(state: State) -> None:
    state.suspicions.review(state.steady)
    _follow(state)


def _rescind_paused(state: State, agent: Agent) -> None:
    paused = {s for s, each in state.suspicions.quarantines(agent.id).items() if each.paused}
    taken = list(agent.pool.offers.values()) if paused else []
    if paused.isdisjoint((LAUNCHES, EVERYONE)):
        taken = [
            offer
            for offer in taken
            for demand in _demands(state, offer.framework.id, offer.grant.role)
            if demand.id == offer.grant.demand_id and demand.owner in paused
        ]
    offers.rescind(state, taken)


def _save(state: State, agent_id: str) -> None:
    """What is not yet proven is found again after a restart, at the cost of a few failures."""
    record = {
        scope: {name: getattr(streak, name) for name in _STORED_FIELDS}
        for scope, streak in _proven(state, agent_id).items()
    }
    if record == state.stored_quarantines.get(agent_id, {}):
        return
    state.store("quarantine", agent_id, record or None)
    state.stored_quarantines[agent_id] = record
    if not record:
        del state.stored_quarantines[agent_id]
    reasons = "; ".join(dict.fromkeys(fields["reason"] for fields in record.values()))
    state.log(f"agent {agent_id} is {f'quarantined: {reasons}' if record else 'out of quarantine'}")
