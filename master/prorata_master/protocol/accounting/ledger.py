"""Recording each attempt, with no commit of its own.

Changes are gathered, and go with the next commit or after a moment. An agent is not told to forget
an end until that is stored, so it can repeat it to the next master. An attempt that runs is stored
too, since its machine may never return to speak of it.

An attempt keeps the clock of its launch, so that it lasts as long as it really did. The master
hears of a step of its own clock. Of one that was made while no master ran, or of a standby whose
clock differs, it learns from how long agents say that they have had their launches.
"""

from collections.abc import Collection, Mapping
from functools import partial

from prorata_core.access import Principal
from prorata_core.records import Record
from prorata_core.resources import Resources
from prorata_core.units import MILLI
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.accounting_pb2 import Attempt, Page, Query
from prorata_core.wire.agent_link_pb2 import Report
from prorata_master.protocol.accounting import reading, rows
from prorata_master.protocol.state.entities import Agent, Executor, Framework, Task
from prorata_master.protocol.state.state import State

KIND = "attempt"
CONTACT_KIND = "contact"

BATCH_SECONDS = 0.25
# If a master dies and a machine never returns, its attempts lose at most this much.
CONTACT_SECONDS = 60.0
_REST_SECONDS_PER_THOUSAND = 0.1
# A launch and a registration may together be on their way for this long.
_TRANSIT_SECONDS = 15.0
_ROUNDING_SECONDS = 1.0
# An agent that registers so long after the last has not waited behind it.
_LINE_BREAK_SECONDS = 5.0

_Status = pb.TaskStatus
_OUTCOMES = {
    pb.TASK_FINISHED: "finished",
    pb.TASK_FAILED: "failed",
    pb.TASK_ERROR: "failed",
    pb.TASK_KILLED: "killed",
    pb.TASK_DROPPED: "dropped",
}


def job_of(framework: Framework | None, framework_id: str = "") -> str:
    """What is charged for work that is not a job of the queue."""
    return f"framework:{framework.info.name if framework else framework_id}"


def open_task(state: State, task: Task) -> None:
    record = task.record
    if not record.follows and record.launch_id not in state.ledger.open.get(task.agent.id, ()):
        _put(state, _attempt_of(state, task.agent, record, task.resources))


def open_executor(state: State, executor: Executor, resources: Resources) -> None:
    record, agent = executor.record, executor.agent
    if record.launch_id not in state.ledger.open.get(agent.id, ()):
        as_task = pb.Task(
            task_id=pb.TaskID(value=executor.id),
            framework_id=record.info.framework_id,
            launch_id=record.launch_id,
            role=record.role,
            principal=record.principal,
            launched_at=record.launched_at or state.now,
        )
        _put(state, _attempt_of(state, agent, as_task, resources))


def change_terms(state: State, holder: Task | Executor, *, borrowed: bool) -> None:
    """From now on it is firm or borrowed, in the role that its record names."""
    if attempt := state.ledger.open.get(holder.agent.id, {}).get(holder.record.launch_id):
        attempt = _copy(attempt)
        since = _by_its_clock(state, attempt, state.now)
        attempt.phases.add(since=since, role=holder.record.role, borrowed=borrowed)
        _put(state, attempt)


def end_task(
    state: State, agent: Agent, record: pb.Task, resources: Resources, status: pb.TaskStatus
) -> None:
    """It is safe to report an end again, or to report one that was estimated before."""
    was_open = _take(state, agent, record.launch_id)
    # An earlier master may have stored a turn that is not in the agent's record.
    if record.follows and status.source == _Status.SOURCE_AGENT and not was_open:
        return  # It never had any resources.
    returned = status.reason == _Status.REASON_TASK_RETURNED
    if returned and record.launch_id not in state.ledger.stored:
        return  # Its leader's end was heard first, and so it was taken to have started.
    attempt = was_open or _attempt_of(state, agent, record, resources)
    preempted = status.reason == _Status.REASON_CONTAINER_PREEMPTED
    attempt.outcome = "preempted" if preempted else _OUTCOMES.get(status.state, "lost")
    used = status.used
    if status.HasField("exit_code"):
        attempt.exit_code = status.exit_code
    if used.run_seconds:
        attempt.cpu_seconds = used.cpu_seconds
    if used.peak_memory_bytes:
        attempt.peak_memory_bytes = used.peak_memory_bytes
    if attempt.outcome == "dropped":
        _close(state, attempt, attempt.launched_at)
    elif attempt.outcome == "lost" and not used.run_seconds:
        _close_unseen(state, attempt, known_to_run=was_open is not None)
    elif used.HasField("held_seconds"):
        _close(state, attempt, attempt.launched_at + used.held_seconds)
    else:  # The agent's wall clock may be off, but no end is in the future.
        ended_at = min(used.ended_at or status.timestamp, state.now)
        _close(state, attempt, _by_its_clock(state, attempt, ended_at))


def end_executor(state: State, agent: Agent, report: Report.ExecutorEnded) -> None:
    if attempt := _take(state, agent, report.launch_id):
        attempt.exit_code = report.exit_code
        attempt.outcome = "failed" if report.exit_code else "finished"
        if report.HasField("held_seconds"):
            _close(state, attempt, attempt.launched_at + report.held_seconds)
        else:
            _close(state, attempt, _by_its_clock(state, attempt, state.now))


def end_missing(state: State, agent: Agent, present: Collection[str] = ()) -> None:
    """The agent is gone, or has come back with only the launches that are `present`."""
    for launch_id in [i for i in state.ledger.open.get(agent.id, ()) if i not in present]:
        if attempt := _take(state, agent, launch_id):
            attempt.outcome = "lost"
            _close_unseen(state, attempt, known_to_run=True)


def lose_contact(state: State, agent: Agent) -> None:
    if agent.id in state.ledger.open:
        state.ledger.last_heard[agent.id] = _unset(state, state.now)
        _write_soon(state)


def regain_contact(state: State, agent: Agent) -> None:
    """Call it once all that the agent has to say of its absence has been recorded."""
    if state.ledger.last_heard.pop(agent.id, None) is not None and agent.id in state.ledger.open:
        _write_soon(state)


def step_clock(state: State, seconds: float) -> None:
    ledger = state.ledger
    ledger.clock_set_seconds += seconds
    ledger.ahead_seconds = max(0.0, ledger.ahead_seconds - seconds)
    ledger.due = True


def check_clocks(state: State, agent: Agent, held_seconds: Mapping[str, float]) -> None:
    """Call it when an agent first registers with this master, before `regain_contact`.

    It corrects each running attempt whose length no delay can square with its agent's word.
    """
    ledger = state.ledger
    if state.steady > ledger.last_arrival_at + _LINE_BREAK_SECONDS:
        ledger.first_arrival_at = state.steady
    ledger.last_arrival_at = state.steady
    waited = state.steady - ledger.first_arrival_at
    for launch_id, attempt in list(ledger.open.get(agent.id, {}).items()):
        if (held := held_seconds.get(launch_id)) is None:
            continue
        excess = _by_its_clock(state, attempt, state.now) - attempt.launched_at - held
        if not -_ROUNDING_SECONDS <= excess <= waited + _TRANSIT_SECONDS:
            corrected = _copy(attempt)
            corrected.clock_set_seconds -= excess
            _put(state, corrected)
            ledger.ahead_seconds = max(ledger.ahead_seconds, attempt.launched_at + held - state.now)
            # What is stored of its agent's absence is by the wrong clock, and must go with it.
            ledger.contact_free_at = 0.0


def holds_back(state: State, agent: Agent, launch_id: str, sequence: int) -> bool:
    """Whether an acknowledgement has to wait. If so, it is sent when the end is stored."""
    held = state.ledger.held
    if launch_id in held:
        held[launch_id] = agent.id, max(sequence, held[launch_id][1])
    return launch_id in held


def write(state: State) -> None:
    """Call it at the end of each step."""
    ledger = state.ledger
    has_news = ledger.changed or ledger.ended
    if state.store_failure or not (ledger.due or (has_news and state.effects.writes)):
        return
    for launch_id, attempt in ledger.changed.items():
        ledger.stored.add(launch_id)
        state.store(KIND, launch_id, rows.encode(attempt))
    for attempt in ledger.ended:
        for key in rows.keys(attempt, f"{state.info.id}-{state.write_count}", state.now):
            state.store(*key, rows.encode(attempt))
        if attempt.agent_id not in ledger.open:
            ledger.last_heard.pop(attempt.agent_id, None)
        launch_id = attempt.launch_id
        if launch_id in ledger.stored and launch_id not in ledger.open.get(attempt.agent_id, ()):
            ledger.stored.remove(launch_id)
            state.store(KIND, launch_id, None)
    for launch_id, (agent_id, sequence) in ledger.held.items():
        if sequence and (agent := state.agents.get(agent_id)):
            state.acknowledge(agent, launch_id, sequence)
    has_attempts = bool(ledger.open or ledger.ended)
    ledger.changed, ledger.ended, ledger.held, ledger.due = {}, [], {}, False
    state.timers.cancel(KIND)
    state.timers.cancel(CONTACT_KIND)
    if has_attempts:
        _write_contact(state)


def begin_reading(state: State, query: Query) -> Page:
    return reading.begin(query, state.now, state.ledger.ahead_seconds)


def reader(state: State, caller: Principal, query: Query) -> reading.Reader:
    ledger, until = state.ledger, begin_reading(state, query).until
    attempts = list(ledger.ended)
    for on_agent in ledger.open.values():
        attempts += on_agent.values()
    now = _unset(state, state.now)
    return reading.Reader(caller, query, until, attempts, dict(ledger.last_heard), now)


def restore(state: State, launch_id: str, record: Record) -> None:
    attempt = rows.decode(record)
    state.ledger.open.setdefault(attempt.agent_id, {})[launch_id] = attempt
    state.ledger.stored.add(launch_id)


def restore_contact(state: State, _name: str, record: Record) -> None:
    ledger = state.ledger
    ledger.last_heard = {a: record["away"].get(a, record["at"]) for a in ledger.open}
    ledger.clock_set_seconds = record["clock_set"]
    # The clock has been set back if the record seems to be from the future.
    ledger.ahead_seconds = record["ahead"] + max(0.0, record["at"] - _unset(state, state.now))


def _unset(state: State, at: float) -> float:
    """A time by today's wall clock, as it would be had that never been set."""
    return at - state.ledger.clock_set_seconds


def _by_its_clock(state: State, attempt: Attempt, at: float) -> float:
    """A time by today's wall clock, as the clock of an attempt's launch would show it."""
    return _unset(state, at) + attempt.clock_set_seconds


def _attempt_of(state: State, agent: Agent, record: pb.Task, resources: Resources) -> Attempt:
    framework_id = record.framework_id.value
    attempt = Attempt(
        launch_id=record.launch_id,
        framework_id=framework_id,
        task_id=record.task_id.value,
        job=record.charged_to or job_of(state.frameworks.get(framework_id), framework_id),
        owner=record.principal or record.owner,
        agent_id=agent.id,
        hostname=agent.info.hostname,
        queued_at=record.queued_at or None,
        launched_at=record.launched_at,
        prefetched_at=record.prefetched_at or None,
        outcome="running",
        gang_id=record.gang_id or None,
        priority=record.priority or None,
        time_limit_seconds=record.duration_seconds or None,
        clock_set_seconds=state.ledger.clock_set_seconds or None,
    )
    for name, milli in resources.scalars.milli.items():
        attempt.resources[name] = milli / MILLI
    attempt.phases.add(since=record.launched_at, role=record.role, borrowed=resources.is_revocable)
    return attempt


def _copy(attempt: Attempt) -> Attempt:
    copy = Attempt()
    copy.CopyFrom(attempt)
    return copy


def _put(state: State, attempt: Attempt) -> None:
    state.ledger.open.setdefault(attempt.agent_id, {})[attempt.launch_id] = attempt
    state.ledger.changed[attempt.launch_id] = attempt
    _write_soon(state)


def _take(state: State, agent: Agent, launch_id: str) -> Attempt | None:
    """Remove an open attempt, and return a copy that may be changed."""
    on_agent = state.ledger.open.get(agent.id, {})
    if (attempt := on_agent.pop(launch_id, None)) is None:
        return None
    if not on_agent:
        del state.ledger.open[agent.id]
    state.ledger.changed.pop(launch_id, None)
    return _copy(attempt)


def _close_unseen(state: State, attempt: Attempt, *, known_to_run: bool) -> None:
    """Nobody is charged for the time in which a machine may have been dead."""
    attempt.estimated = True
    heard_at = state.ledger.last_heard.get(attempt.agent_id, _unset(state, state.now))
    ended_at = heard_at + attempt.clock_set_seconds
    _close(state, attempt, ended_at if known_to_run else attempt.launched_at)


def _close(state: State, attempt: Attempt, at: float) -> None:
    attempt.ended_at = max(at, attempt.launched_at)
    state.ledger.ahead_seconds = max(state.ledger.ahead_seconds, attempt.ended_at - state.now)
    state.ledger.ended.append(attempt)
    state.ledger.held.setdefault(attempt.launch_id, (attempt.agent_id, 0))
    _write_soon(state)


def _write_contact(state: State) -> None:
    """The record names every agent that is away, so when thousands are it is written less often."""
    ledger = state.ledger
    if state.steady < ledger.contact_free_at:
        state.timers.set(CONTACT_KIND, ledger.contact_free_at, partial(_make_due, state))
        return
    away = {a: at for a, at in ledger.last_heard.items() if a in ledger.open}
    clock = {"clock_set": ledger.clock_set_seconds, "ahead": ledger.ahead_seconds}
    state.store(CONTACT_KIND, "", {"at": _unset(state, state.now), "away": away} | clock)
    ledger.contact_free_at = state.steady + len(away) // 1_000 * _REST_SECONDS_PER_THOUSAND
    state.after(CONTACT_SECONDS, CONTACT_KIND, partial(_make_due, state))


def _write_soon(state: State) -> None:
    if KIND not in state.timers:
        state.after(BATCH_SECONDS, KIND, partial(_make_due, state))


def _make_due(state: State) -> None:
    state.ledger.due = True
