"""What a framework is told about its tasks and operations."""

import pickle
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from prorata_core.resources import Resources
from prorata_core.resources.messages import resources_from_wire
from prorata_core.states import TERMINAL_OPERATION_STATES, TERMINAL_TASK_STATES
from prorata_core.wire import common_pb2 as pb
from prorata_sdk.callables import TaskFailed


class TaskState(IntEnum):
    STAGING = pb.TASK_STAGING
    STARTING = pb.TASK_STARTING
    RUNNING = pb.TASK_RUNNING
    KILLING = pb.TASK_KILLING
    UNREACHABLE = pb.TASK_UNREACHABLE
    """Its agent is silent. It may still be running, and may come back."""
    FINISHED = pb.TASK_FINISHED
    FAILED = pb.TASK_FAILED
    KILLED = pb.TASK_KILLED
    ERROR = pb.TASK_ERROR
    """The launch was invalid, and would be again."""
    DROPPED = pb.TASK_DROPPED
    """It never started, through no fault of its own."""
    LOST = pb.TASK_LOST
    GONE = pb.TASK_GONE
    GONE_BY_OPERATOR = pb.TASK_GONE_BY_OPERATOR
    UNKNOWN = pb.TASK_UNKNOWN
    """It is not running and never will be: usually, its launch was lost with the connection."""


class OperationState(IntEnum):
    UNSUPPORTED = pb.OPERATION_UNSUPPORTED
    PENDING = pb.OPERATION_PENDING
    RECOVERING = pb.OPERATION_RECOVERING
    UNREACHABLE = pb.OPERATION_UNREACHABLE
    FINISHED = pb.OPERATION_FINISHED
    FAILED = pb.OPERATION_FAILED
    ERROR = pb.OPERATION_ERROR
    DROPPED = pb.OPERATION_DROPPED
    GONE_BY_OPERATOR = pb.OPERATION_GONE_BY_OPERATOR
    UNKNOWN = pb.OPERATION_UNKNOWN


@dataclass(frozen=True, slots=True, repr=False)
class Update:
    """News of a task."""

    status: pb.TaskStatus
    """The message as it came."""

    @property
    def task_id(self) -> str:
        return self.status.task_id.value

    @property
    def agent_id(self) -> str:
        return self.status.agent_id.value

    @property
    def state(self) -> TaskState:
        return _TASK_STATES[self.status.state]

    @property
    def ended(self) -> bool:
        """Whether this is the task's last update."""
        return self.status.state in _LAST_STATES

    @property
    def succeeded(self) -> bool:
        return self.status.state == pb.TASK_FINISHED

    @property
    def interrupted(self) -> bool:
        """Whether the cluster ended it, and not its command, its limits or its framework."""
        if self.status.reason in _INTERRUPTIONS:
            return self.ended and not self.succeeded
        return self.ended and self.status.state not in _OWN_ENDS

    @property
    def returned(self) -> bool:
        """Whether it was prefetched, and has come back unstarted. It is `interrupted` too."""
        return self.status.reason == pb.TaskStatus.REASON_TASK_RETURNED

    @property
    def node_fault(self) -> bool:
        """Whether it failed for a reason that lies with its node, and may well run elsewhere."""
        return self.status.state == pb.TASK_FAILED and self.status.node_fault

    @property
    def message(self) -> str:
        return self.status.message

    @property
    def exit_code(self) -> int | None:
        """As in a shell, death by signal N reads 128 + N."""
        return self.status.exit_code if self.status.HasField("exit_code") else None

    @property
    def data(self) -> bytes:
        """The contents of the task's `result_file`."""
        return self.status.data

    def result(self) -> Any:
        """What the task's callable returned. Raises `TaskFailed` if it did not."""
        if not self.data:
            raise TaskFailed(f"task {self.task_id} has no result: {self._summary}")
        returned, value = pickle.loads(self.data)  # as `callable_main` wrote it
        if not returned:
            raise TaskFailed(f"task {self.task_id} raised {value.splitlines()[-1]}", value)
        return value

    @property
    def _summary(self) -> str:
        return f"{self.state.name} ({self.message})" if self.message else self.state.name

    def __repr__(self) -> str:
        return f"<Update {self.task_id}: {self._summary}>"


_TASK_STATES = {state.value: state for state in TaskState}
_LAST_STATES = frozenset({*TERMINAL_TASK_STATES, pb.TASK_UNKNOWN})
_OWN_ENDS = frozenset({pb.TASK_FINISHED, pb.TASK_FAILED, pb.TASK_KILLED, pb.TASK_ERROR})
_INTERRUPTIONS = frozenset(
    {pb.TaskStatus.REASON_CONTAINER_PREEMPTED, pb.TaskStatus.REASON_AGENT_DRAINING}
)


@dataclass(frozen=True, slots=True, repr=False)
class OperationUpdate:
    """News of an operation on an offer, such as a reservation."""

    status: pb.OperationStatus

    @property
    def operation_id(self) -> str:
        return self.status.operation_id.value

    @property
    def agent_id(self) -> str:
        return self.status.agent_id.value

    @property
    def state(self) -> OperationState:
        return OperationState(self.status.state)

    @property
    def ended(self) -> bool:
        state = self.status.state
        return state in TERMINAL_OPERATION_STATES or state == pb.OPERATION_UNKNOWN

    @property
    def succeeded(self) -> bool:
        return self.status.state == pb.OPERATION_FINISHED

    @property
    def message(self) -> str:
        return self.status.message

    @property
    def resources(self) -> Resources:
        """The resources that the operation made."""
        return resources_from_wire(self.status.converted_resources)

    def __repr__(self) -> str:
        return (
            f"<OperationUpdate {self.operation_id}: {self.state.name} {self.message}".strip() + ">"
        )


@dataclass(frozen=True, slots=True)
class Preemption:
    """A revocable task is being taken back. It has had SIGTERM, and its last update follows."""

    task_id: str
    deadline: float
    """When it gets SIGKILL, in seconds since the epoch."""
    reason: str
