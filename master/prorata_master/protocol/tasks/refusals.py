"""Telling a framework of a task that will not be launched."""

from collections.abc import Sequence

from prorata_core.errors import ProrataError, StorageError, quoted
from prorata_core.states import TaskState
from prorata_core.wire import common_pb2 as pb
from prorata_master.protocol.state.entities import Framework
from prorata_master.protocol.state.state import State
from prorata_master.protocol.tasks import older_agents, reconciliation, updates

_Status = pb.TaskStatus


def drop(state: State, framework: Framework, info: pb.TaskInfo, why: str) -> None:
    if info.task_id.value in framework.tasks:
        # A repeated accept must not announce the end of the task that the first one launched.
        reconciliation.tell_latest(state, framework, info.task_id.value, info.agent_id.value)
    else:
        _refuse(state, framework, info, pb.TASK_DROPPED, _Status.REASON_INVALID_OFFERS, why)


def turn_down(
    state: State,
    framework: Framework,
    infos: Sequence[pb.TaskInfo],
    error: ProrataError,
    *,
    in_group: bool,
) -> None:
    outcome = pb.TASK_DROPPED if isinstance(error, StorageError) else pb.TASK_ERROR
    reason = _Status.REASON_TASK_GROUP_INVALID if in_group else _Status.REASON_TASK_INVALID
    if isinstance(error, older_agents.AgentTooOld):
        outcome, reason = pb.TASK_FAILED, _Status.REASON_CONTAINER_LAUNCH_FAILED
    for info in infos:
        _refuse(state, framework, info, outcome, reason, str(error))


def _refuse(
    state: State,
    framework: Framework,
    info: pb.TaskInfo,
    outcome: TaskState,
    reason: updates.Reason,
    why: str,
) -> None:
    task_id, name = info.task_id.value, pb.TaskState.Name(outcome)
    status = updates.master_status(state, task_id, info.agent_id.value, outcome, reason, why)
    if outcome == pb.TASK_FAILED:  # A task that is itself at fault is in error.
        status.node_fault = True
    updates.send(state, framework, status)
    state.counters[name.lower()] += 1
    state.log(f"task {quoted(task_id)} of {framework.id} is {name}: {why}")
