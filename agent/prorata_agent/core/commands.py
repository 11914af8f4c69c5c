"""The life of a task whose command the agent runs itself."""

import signal

from prorata_agent.core.effects import Probe, Signal, Start
from prorata_agent.core.events import ProcessEnded
from prorata_agent.core.ledger import Ledger, Status, held_by, imposed_verdict
from prorata_agent.core.runs import Task, Verdict
from prorata_agent.core.variables import task_variables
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


def start(ledger: Ledger, task: Task, info: pb.TaskInfo) -> None:
    task.result_file = info.command.result_file
    if info.HasField("max_completion_time"):
        task.max_seconds = info.max_completion_time.nanoseconds / 1e9
    if info.HasField("health_check"):
        task.health_check = pb.HealthCheck()
        task.health_check.CopyFrom(info.health_check)
    resources = held_by(task)
    ledger.claim_process(task, resources)
    variables = task_variables(task, resources, ledger.facts)
    units = task.message.units
    ledger.instruct(Start(task.launch_id, task.sandbox, info.command, resources, units, variables))


def on_started(ledger: Ledger, task: Task, pid: int) -> None:
    task.pid, task.started_at = pid, ledger.now
    ledger.log(task, f"started as process {pid} in {task.sandbox}")
    ledger.changed(task)
    if not task.verdict:
        if task.message.sends_starting:
            ledger.update(task, Status(state=pb.TASK_STARTING, source=Status.SOURCE_EXECUTOR))
        ledger.update(task, Status(state=pb.TASK_RUNNING, source=Status.SOURCE_EXECUTOR))
        resume_probing(ledger, task)


def kill(ledger: Ledger, task: Task, verdict: Verdict, grace_seconds: float) -> None:
    if ledger.doom(task, verdict, grace_seconds):
        task.probe_at = None
        ledger.instruct(Signal(task.launch_id, force=False))
        if task.pid:
            killing = Status(
                state=pb.TASK_KILLING, source=Status.SOURCE_EXECUTOR, message=verdict.message
            )
            if verdict.reason is not None:
                killing.reason = verdict.reason
            ledger.update(task, killing)


def on_ended(ledger: Ledger, task: Task, ended: ProcessEnded) -> None:
    verdict = imposed_verdict(task, ended) or _own_verdict(ended)
    status = Status(source=Status.SOURCE_EXECUTOR, exit_code=ended.exit_code, data=ended.result)
    if not task.pid:
        status.source = Status.SOURCE_AGENT
        if verdict.state == pb.TASK_KILLED and verdict.reason is None:
            verdict = verdict._replace(reason=Status.REASON_TASK_KILLED_DURING_LAUNCH)
    task.output_sizes = ended.output_sizes or (0, 0)
    status.output.stdout, status.output.stderr = task.output_sizes
    if (
        verdict.reason is None
        and ended.exit_code
        and not ended.signalled
        and _disk_was_taken(ledger)
    ):
        cause = "another task had just filled the node's disk"
        verdict = verdict._replace(message=f"{verdict.message}, and {cause}")
        status.source, status.node_fault = Status.SOURCE_AGENT, True
    elif ended.node_fault and verdict.reason == Status.REASON_CONTAINER_LAUNCH_FAILED:
        status.node_fault = True
    if task.healthy is False:
        status.healthy = False
    finish(ledger, task, verdict, status)


def report_output(ledger: Ledger, task: Task) -> None:
    if task.output_sizes and not task.ended:
        output = link.Report.Output(launch_id=task.launch_id)
        output.sizes.stdout, output.sizes.stderr = task.output_sizes
        ledger.report(link.Report(output=output))


def finish(ledger: Ledger, task: Task, verdict: Verdict, status: Status | None = None) -> None:
    ledger.release_process(task)
    ledger.conclude(task, verdict, status)
    executor = ledger.executors.get(task.executor)
    if executor and verdict.state != pb.TASK_FINISHED:
        cause = f"task {quoted(task.message.task_id.value)} of its group did not finish"
        for other in executor.tasks.values():
            if other.group == task.group:
                kill(ledger, other, Verdict(pb.TASK_KILLED, cause), other.grace_seconds)


def on_due(ledger: Ledger, task: Task) -> None:
    if ledger.is_due(task.expires_at):
        limit = format_duration(task.max_seconds or 0)
        verdict = Verdict(
            pb.TASK_FAILED,
            f"the task passed its time limit of {limit}",
            Status.REASON_MAX_COMPLETION_TIME_REACHED,
        )
        kill(ledger, task, verdict, task.grace_seconds)
    ledger.force_if_due(task)
    if task.health_check is not None and ledger.is_due(task.probe_at):
        task.probe_at = None
        ledger.instruct(Probe(task.launch_id, task.health_check))


def _disk_was_taken(ledger: Ledger) -> bool:
    return ledger.now < ledger.disk_overrun_at + _COLLATERAL_SECONDS


def _own_verdict(ended: ProcessEnded) -> Verdict:
    if ended.node_fault:
        return Verdict(pb.TASK_FAILED, ended.error, Status.REASON_CONTAINER_LAUNCH_FAILED)
    if ended.exit_code:
        by_signal = _SIGNAL_NAMES.get(ended.exit_code)
        message = f"the command exited with status {ended.exit_code}"
        message += f" ({by_signal})" if by_signal else ""
        return Verdict(pb.TASK_FAILED, f"{message}: {ended.error}" if ended.error else message)
    if ended.error:
        return Verdict(pb.TASK_FAILED, ended.error)
    return Verdict(pb.TASK_FINISHED, "the command exited with status 0")


# Health checks


def resume_probing(ledger: Ledger, task: Task) -> None:
    if task.health_check is not None and not task.verdict:
        task.probe_at = max(ledger.now, task.started_at + task.health_check.delay_seconds)
        ledger.changed(task)


def on_probed(ledger: Ledger, task: Task, problem: str) -> None:
    check = task.health_check
    if check is None or task.verdict or task.ended:
        return
    task.probe_at = ledger.now + max(_SHORTEST_PROBE_INTERVAL_SECONDS, check.interval_seconds)
    ledger.changed(task)
    if not problem:
        task.failed_probes = 0
        if not task.healthy:
            _tell_health(ledger, task, "")
        return
    if task.healthy is None and ledger.now < task.started_at + check.grace_period_seconds:
        return
    task.failed_probes += 1
    _tell_health(ledger, task, problem)
    if 0 < check.consecutive_failures <= task.failed_probes:
        message = f"{task.failed_probes} health checks in a row failed; the last: {problem}"
        kill(ledger, task, Verdict(pb.TASK_KILLED, message), task.grace_seconds)


def _tell_health(ledger: Ledger, task: Task, problem: str) -> None:
    if len(task.unacknowledged) < _HEALTH_UPDATE_BACKLOG:
        task.healthy = not problem
        status = Status(
            state=pb.TASK_RUNNING,
            source=Status.SOURCE_EXECUTOR,
            reason=Status.REASON_TASK_HEALTH_CHECK_STATUS_UPDATED,
            healthy=task.healthy,
            message=problem or None,
        )
        ledger.update(task, status)
