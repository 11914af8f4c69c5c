"""The life of a task whose command the agent runs itself."""

import signal

from prorata_agent.core import prefetch
from prorata_agent.core.effects import Lease, Owner, Probe, Signal, Start
from prorata_agent.core.events import ProcessEnded
from prorata_agent.core.runs import Task, TerminalStatus
from prorata_agent.core.state import AgentState, Status, held_by, imposed_status
from prorata_agent.core.variables import task_variables
from prorata_core.containers import container_of
from prorata_core.errors import quoted
from prorata_core.units import format_duration
from prorata_core.wire import agent_link_pb2 as link
from prorata_core.wire import common_pb2 as pb

_SIGNAL_NAMES = {128 + number: number.name for number in signal.Signals}
_SHORTEST_PROBE_INTERVAL_SECONDS = 0.01
# Past this, a flapping task's changes of health go untold until the framework catches up.
_HEALTH_UPDATE_BACKLOG = 100
# A task that fails so soon after another has filled the disk probably failed of that.
_COLLATERAL_SECONDS = 2.0


def _note_terms(task: Task, info: pb.TaskInfo) -> None:
    task.result_file = info.command.result_file
    if info.command.HasField("keeping"):
        task.kept_outputs = list(info.command.keeping.outputs)
    if info.HasField("max_completion_time"):
        task.max_seconds = info.max_completion_time.nanoseconds / 1e9
    if info.HasField("health_check"):
        task.health_check = pb.HealthCheck()
        task.health_check.CopyFrom(info.health_check)


def start(
    state: AgentState, task: Task, item: link.Order.Launch.Item, owner: Owner, leased_at: float
) -> None:
    """A follower goes to the supervisor now too, and waits there."""
    _note_terms(task, info := item.info)
    if seconds := task.message.lease_seconds:
        state.instruct(Lease(task.launch_id, seconds, leased_at))
    resources, leader = held_by(task), state.tasks.get(task.message.follows)
    if leader:
        task.supervisor, task.devices = state.supervisor, dict(leader.devices)
    else:
        state.claim_process(task, resources)
    state.instruct(
        Start(
            task.launch_id,
            task.sandbox,
            info.command,
            resources,
            task.message.units,
            task_variables(task, resources, state.config),
            owner,
            item.token,
            container_of(info),
            task.message.follows,
            prefetch.unasked_until(task, leader) if leader else 0.0,
        )
    )


def on_started(state: AgentState, task: Task, pid: int) -> None:
    task.pid, task.started_at = pid, state.now
    state.log(task, f"started as process {pid} in {task.sandbox}")
    state.changed(task)
    if state.is_due(task.announce_at):
        _announce(state, task)
    resume_probing(state, task)


def _announce(state: AgentState, task: Task) -> None:
    if task.message.sends_starting:
        state.update(task, Status(state=pb.TASK_STARTING, source=Status.SOURCE_EXECUTOR))
    state.update(task, Status(state=pb.TASK_RUNNING, source=Status.SOURCE_EXECUTOR))


def set_time_limit(state: AgentState, task: Task, seconds: float) -> None:
    """The limit is in the task's message too, from which a new master learns it."""
    task.max_seconds = task.message.duration_seconds = seconds
    state.changed(task)


def kill(state: AgentState, task: Task, ending: TerminalStatus, grace_seconds: float) -> None:
    if task.announce_at is not None:
        _announce(state, task)
    if state.schedule_kill(task, ending, grace_seconds):
        task.probe_at = None
        state.instruct(Signal(task.launch_id, force=False))
        if task.pid:
            killing = Status(
                state=pb.TASK_KILLING, source=Status.SOURCE_EXECUTOR, message=ending.message
            )
            if ending.reason is not None:
                killing.reason = ending.reason
            state.update(task, killing)


def on_ended(state: AgentState, task: Task, ended: ProcessEnded) -> None:
    if task.waits:
        prefetch.give_back(state, task)
        return
    ending = imposed_status(task, ended) or _own_status(ended)
    status = Status(source=Status.SOURCE_EXECUTOR, exit_code=ended.exit_code, data=ended.result)
    if not task.pid:
        status.source, ending = Status.SOURCE_AGENT, ending.before_its_start()
    elif task.announce_at is not None and ending.state != pb.TASK_FINISHED:
        _announce(state, task)
    if ended.used:
        ended_at, status.used.run_seconds, status.used.cpu_seconds, peak_bytes = ended.used
        status.used.ended_at = ended_at + state.history.wall_clock_ahead
        status.used.peak_memory_bytes = int(peak_bytes)
        # The steady clock begins anew at a reboot, which leaves only the run to go by.
        status.used.held_seconds = max(ended_at - task.held_since, status.used.run_seconds)
    task.output_sizes = ended.output_sizes or (0, 0)
    status.output.stdout, status.output.stderr = task.output_sizes
    if ending.reason is None and ended.exit_code and not ended.signalled and _disk_was_taken(state):
        cause = "another task had just filled the node's disk"
        ending = ending._replace(message=f"{ending.message}, and {cause}")
        status.source, status.node_fault = Status.SOURCE_AGENT, True
    elif ended.node_fault and ending.reason == Status.REASON_CONTAINER_LAUNCH_FAILED:
        status.node_fault = True
    if task.healthy is False:
        status.healthy = False
    finish(state, task, ending, status, ended.used[0] if ended.handed_on else None)


def report_output(state: AgentState, task: Task) -> None:
    if task.output_sizes and not task.ended:
        output = link.Report.Output(launch_id=task.launch_id)
        output.sizes.stdout, output.sizes.stderr = task.output_sizes
        state.report(link.Report(output=output))


def finish(
    state: AgentState,
    task: Task,
    ending: TerminalStatus,
    status: Status | None = None,
    handed_on_at: float | None = None,
) -> None:
    state.release_process(task)
    if handed_on_at is None:
        prefetch.release_or_return(state, task, ending)
    state.conclude(task, ending, status)
    if follower := task.follower:
        prefetch.take_turn(state, follower, handed_on_at or state.now)
        if follower.pid:  # It started while there was no agent to hear of that.
            on_started(state, follower, follower.pid)
    executor = state.executors.get(task.executor)
    if executor and ending.state != pb.TASK_FINISHED:
        cause = f"task {quoted(task.message.task_id.value)} of its group did not finish"
        for other in executor.tasks.values():
            if other.group == task.group:
                kill(state, other, TerminalStatus(pb.TASK_KILLED, cause), other.grace_seconds)


def on_due(state: AgentState, task: Task) -> None:
    if state.is_due(task.start_by):
        prefetch.recall(state, task)
    if state.is_due(task.announce_at):
        _announce(state, task)
    if state.is_due(task.expires_at):
        limit = format_duration(task.max_seconds or 0)
        ending = TerminalStatus(
            pb.TASK_FAILED,
            f"the task passed its time limit of {limit}",
            Status.REASON_MAX_COMPLETION_TIME_REACHED,
        )
        kill(state, task, ending, task.grace_seconds)
    state.force_if_due(task)
    if task.health_check is not None and state.is_due(task.probe_at):
        task.probe_at = None
        state.instruct(Probe(task.launch_id, task.health_check))


def _disk_was_taken(state: AgentState) -> bool:
    return state.now < state.disk_overrun_at + _COLLATERAL_SECONDS


def _own_status(ended: ProcessEnded) -> TerminalStatus:
    if ended.node_fault:
        return TerminalStatus(pb.TASK_FAILED, ended.error, Status.REASON_CONTAINER_LAUNCH_FAILED)
    if ended.exit_code:
        by_signal = _SIGNAL_NAMES.get(ended.exit_code)
        message = f"the command exited with status {ended.exit_code}"
        message += f" ({by_signal})" if by_signal else ""
        return TerminalStatus(
            pb.TASK_FAILED, f"{message}: {ended.error}" if ended.error else message
        )
    if ended.error:
        return TerminalStatus(pb.TASK_FAILED, ended.error)
    return TerminalStatus(pb.TASK_FINISHED, "the command exited with status 0")


# Health checks


def resume_probing(state: AgentState, task: Task) -> None:
    if task.health_check is not None and not task.ending:
        task.probe_at = max(state.now, task.started_at + task.health_check.delay_seconds)
        state.changed(task)


def on_probed(state: AgentState, task: Task, problem: str) -> None:
    check = task.health_check
    if check is None or task.ending or task.ended:
        return
    task.probe_at = state.now + max(_SHORTEST_PROBE_INTERVAL_SECONDS, check.interval_seconds)
    state.changed(task)
    if not problem:
        task.failed_probes = 0
        if not task.healthy:
            _tell_health(state, task, "")
        return
    if task.healthy is None and state.now < task.started_at + check.grace_period_seconds:
        return
    task.failed_probes += 1
    _tell_health(state, task, problem)
    if 0 < check.consecutive_failures <= task.failed_probes:
        message = f"{task.failed_probes} health checks in a row failed; the last: {problem}"
        kill(state, task, TerminalStatus(pb.TASK_KILLED, message), task.grace_seconds)


def _tell_health(state: AgentState, task: Task, problem: str) -> None:
    if len(task.unacknowledged) < _HEALTH_UPDATE_BACKLOG:
        task.healthy = not problem
        status = Status(
            state=pb.TASK_RUNNING,
            source=Status.SOURCE_EXECUTOR,
            reason=Status.REASON_TASK_HEALTH_CHECK_STATUS_UPDATED,
            healthy=task.healthy,
            message=problem or None,
        )
        state.update(task, status)
