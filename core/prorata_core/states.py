"""What task and operation states mean, and which of a task's states may follow which."""

from enum import StrEnum
from typing import TypeAlias

from prorata_core.errors import Invalid
from prorata_core.units import format_duration
from prorata_core.wire import common_pb2 as pb

TaskState: TypeAlias = "pb.TaskState.ValueType"

TERMINAL_TASK_STATES = frozenset(
    {
        pb.TASK_FINISHED,
        pb.TASK_FAILED,
        pb.TASK_KILLED,
        pb.TASK_ERROR,
        pb.TASK_LOST,
        pb.TASK_DROPPED,
        pb.TASK_GONE,
        pb.TASK_GONE_BY_OPERATOR,
    }
)

PARTITION_AWARE_STATES = frozenset(
    {pb.TASK_DROPPED, pb.TASK_UNREACHABLE, pb.TASK_GONE, pb.TASK_GONE_BY_OPERATOR, pb.TASK_UNKNOWN}
)
"""The states that other frameworks know only as TASK_LOST."""

OVER_LIMIT_REASONS = frozenset(
    {
        pb.TaskStatus.REASON_CONTAINER_LIMITATION_MEMORY,
        pb.TaskStatus.REASON_CONTAINER_LIMITATION_DISK,
        pb.TaskStatus.REASON_MAX_COMPLETION_TIME_REACHED,
    }
)
"""A task that passed a limit of its own says nothing against its agent."""

TERMINAL_OPERATION_STATES = frozenset(
    {
        pb.OPERATION_FINISHED,
        pb.OPERATION_FAILED,
        pb.OPERATION_ERROR,
        pb.OPERATION_DROPPED,
        pb.OPERATION_GONE_BY_OPERATOR,
    }
)

EXTERNAL_POOL_PREFIX = "provider:"
"""Starts what an external provider's offers have in place of an agent id."""


class Reporter(StrEnum):
    """Who says that a task has a new state."""

    AGENT = "agent"
    EXECUTOR = "executor"
    MASTER = "master"


_STARTED = {pb.TASK_STARTING, pb.TASK_RUNNING, pb.TASK_KILLING}
_LIVE = {pb.TASK_STAGING, *_STARTED, pb.TASK_UNREACHABLE}
_ENDED = TERMINAL_TASK_STATES

# Each row is a reporter, some states, and the states to which it may move a task from those.
# No row leads out of a terminal state, and none leads to TASK_UNKNOWN, which is only an answer.
_TRANSITIONS = (
    # A command that the agent runs only moves on. A health check repeats TASK_RUNNING.
    (Reporter.AGENT, {pb.TASK_STAGING}, {*_STARTED, *_ENDED}),
    (Reporter.AGENT, _STARTED - {pb.TASK_KILLING}, {pb.TASK_RUNNING, pb.TASK_KILLING, *_ENDED}),
    (Reporter.AGENT, {pb.TASK_KILLING}, _ENDED),
    # As in Mesos, a custom executor may report in any order. The master holds all that agents
    # forward to this row, and alone knows a task as unreachable.
    (Reporter.EXECUTOR, _LIVE, {*_STARTED, *_ENDED}),
    # The master has lost the agent, or the agent has come back without the task.
    (Reporter.MASTER, _LIVE, PARTITION_AWARE_STATES - {pb.TASK_UNKNOWN}),
    # The agent has registered, and the master takes on the state that it has there.
    (Reporter.MASTER, {pb.TASK_STAGING, pb.TASK_UNREACHABLE}, {*_LIVE, *_ENDED}),
)
_ALLOWED = {(by, old, new) for by, olds, news in _TRANSITIONS for old in olds for new in news}


def transition(task: pb.Task, new: TaskState, by: Reporter) -> None:
    """Move `task` to a new state. A move that the table lacks is a bug of ours."""
    if (by, task.state, new) not in _ALLOWED:
        move = f"from {pb.TaskState.Name(task.state)} to {pb.TaskState.Name(new)}"
        raise AssertionError(f"the {by} cannot move launch {task.launch_id} {move}")
    task.state = new


def check_reported(new: TaskState, by: Reporter) -> None:
    """Refuse a state from another process that it could report of no task."""
    if (by, pb.TASK_STAGING, new) not in _ALLOWED:
        raise Invalid(f"an {by} cannot send {pb.TaskState.Name(new)}")


def lease_expiry_message(lease_seconds: float) -> str:
    return f"its node was out of touch for the whole of its lease, {format_duration(lease_seconds)}"
