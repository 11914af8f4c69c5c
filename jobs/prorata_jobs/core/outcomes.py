"""What the end of a task means for its launch, its replica group and its job."""

from prorata_core.states import OVER_LIMIT_REASONS
from prorata_core.units import format_duration
from prorata_core.wire import common_pb2 as pb
from prorata_jobs.core.model import (
    EXIT_KILLED,
    EXIT_NOT_RUN,
    EXIT_TIMED_OUT,
    Job,
    Launch,
    ReplicaGroup,
    Result,
)
from prorata_jobs.core.retries import blame, culprit_of, has_free_attempts
from prorata_sdk.updates import Update

_Status = pb.TaskStatus
# These say more than the exit code does.
_WORTH_TELLING = frozenset(
    {
        _Status.REASON_CONTAINER_LIMITATION_MEMORY,
        _Status.REASON_CONTAINER_LIMITATION_DISK,
        _Status.REASON_CONTAINER_LAUNCH_FAILED,
    }
)
_SPARE_RETRIES = 2


def end_launch(group: ReplicaGroup, launch: Launch, update: Update, now: float) -> None:
    status = update.status
    launch.ended_at, launch.exit_code, launch.message = now, update.exit_code, update.message
    if status.used.run_seconds:
        launch.cpu_seconds = status.used.cpu_seconds
        launch.peak_memory_bytes = status.used.peak_memory_bytes or None
    launch.over_limit = status.reason in OVER_LIMIT_REASONS
    if update.succeeded and group.job.spec.restart:
        launch.state, launch.exit_code, launch.message = "failed", 0, "it exited with code 0"
    elif update.succeeded:
        launch.state, launch.exit_code, launch.message = "succeeded", 0, ""
    elif status.reason == _Status.REASON_MAX_COMPLETION_TIME_REACHED:
        limit = format_duration(group.job.spec.time_limit_seconds)
        launch.state, launch.exit_code = "failed", EXIT_TIMED_OUT
        launch.message = f"it passed its time limit of {limit}"
    elif update.node_fault:
        launch.state, launch.exit_code = "node_failed", EXIT_NOT_RUN
    elif update.interrupted:
        launch.state = "lost"
    elif status.state in (pb.TASK_FAILED, pb.TASK_ERROR):
        if launch.exit_code and status.reason not in _WORTH_TELLING:
            launch.message = ""
        launch.state, launch.exit_code = "failed", launch.exit_code or EXIT_NOT_RUN
    elif status.state == pb.TASK_KILLED and group.attempts[-1].stopping:
        launch.state, launch.message = "stopped", ""
    elif status.state == pb.TASK_KILLED and status.HasField("healthy") and not status.healthy:
        launch.state, launch.exit_code = "failed", launch.exit_code or EXIT_KILLED
    else:
        launch.state = "lost"


def ends_its_group(group: ReplicaGroup, launch: Launch) -> bool:
    """Whether the others have nothing to run on for."""
    return launch.state != "succeeded" or group.job.spec.ray


def judge_attempt(group: ReplicaGroup) -> None:
    """Once all of an attempt has ended, give the group its result, unless it is to run again."""
    launches, spec = group.attempts[-1].launches, group.job.spec
    deciding = launches[:1] if spec.ray else launches
    if not group.spare and all(launch.state == "succeeded" for launch in deciding):
        group.result = Result(0)
        return
    culprit = culprit_of(group.attempts[-1])
    if culprit is None or (culprit.state == "node_failed" and has_free_attempts(group)):
        return
    group.failures += 1
    if spec.restart or group.failures <= (_SPARE_RETRIES if group.spare else spec.retries):
        return
    if culprit.state == "node_failed":
        problem = f"no node could start it in {group.attempt_count} attempts"
        group.result = Result(EXIT_NOT_RUN, f"{problem}; on {culprit.hostname}: {_cause(culprit)}")
        return
    first = deciding[0] if spec.ray and deciding[0].state == "failed" else culprit
    message = first.message
    if spec.replicas > 1 and (first.rank or not spec.ray):
        message = f"replica {first.rank} failed: {_cause(first)}"
    group.result = Result(first.exit_code or EXIT_NOT_RUN, message)


def why_again(group: ReplicaGroup) -> str:
    """What ended an attempt that is to be followed by another."""
    if by := group.attempts[-1].requeued_by:
        return f"it was requeued by {by}"
    culprit = min(group.attempts[-1].launches, key=blame)
    who = f"replica {culprit.rank}" if group.job.spec.replicas > 1 else "it"
    if culprit.state == "node_failed":
        return f"{who} could not start on {culprit.hostname}: {_cause(culprit)}"
    what = "failed" if culprit.state == "failed" else "was interrupted"
    return f"{who} {what}: {_cause(culprit)}"


def _cause(launch: Launch) -> str:
    if launch.message:
        return launch.message
    return f"exit code {launch.exit_code}" if launch.state == "failed" else "its task was ended"


def job_result(job: Job) -> Result:
    """The result of a job that has nothing left waiting or running."""
    if job.unmet_dependency:
        return Result(EXIT_NOT_RUN, job.unmet_dependency)
    results = [group.result for group in job.groups if not group.spare]
    if all(result and result.exit_code == 0 for result in results):
        return Result(0)
    if job.killed_by:
        return Result(EXIT_KILLED, f"killed by {job.killed_by}")
    return next(result for result in results if result and result.exit_code)
