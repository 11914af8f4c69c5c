"""What the agent knows of each task and executor, and the records that it is stored as."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from prorata_core.records import Record
from prorata_core.states import TERMINAL_TASK_STATES
from prorata_core.wire import agent_link_pb2 as link
from prorata_core.wire import common_pb2 as pb

# The start of a brief task is reported only if it has not succeeded by then.
_UNANNOUNCED_SECONDS = 0.1


class TerminalStatus(NamedTuple):
    """What a task's terminal update is to say."""

    state: pb.TaskState.ValueType
    message: str
    reason: pb.TaskStatus.Reason.ValueType | None = None

    def before_its_start(self) -> TerminalStatus:
        if self.state == pb.TASK_KILLED and self.reason is None:
            return self._replace(reason=pb.TaskStatus.REASON_TASK_KILLED_DURING_LAUNCH)
        return self


@dataclass(slots=True, kw_only=True)
class Run:
    """A task or an executor, either of which may have a process."""

    KIND: ClassVar[str]

    launch_id: str
    sandbox: str
    grace_seconds: float
    held_since: float = math.inf
    """When it arrived, or its turn came. Release 0.1.0 did not note that, and a reboot voids it."""
    supervisor: str | None = None
    """The one that was asked to start its process, until that has ended."""
    pid: int = 0
    devices: dict[str, list[str]] = field(default_factory=dict)
    """The ids of its accelerators, by resource name."""
    ending: TerminalStatus | None = None
    """Set once it is being killed."""
    force_at: float | None = None
    """When SIGKILL is due. None beside a terminal status means that it has been sent."""

    @property
    def gpu_slot(self) -> int | None:
        """Runs that have the same slot share one GPU."""
        return None

    @property
    def waits(self) -> bool:
        return False

    @property
    def overran_disk(self) -> bool:
        reason = self.ending and self.ending.reason
        return reason == pb.TaskStatus.REASON_CONTAINER_LIMITATION_DISK

    def held_seconds(self, until: float) -> float | None:
        return None if self.held_since == math.inf else max(until - self.held_since, 0.0)

    def _common_record(self) -> dict[str, Any]:
        return {
            "sandbox": self.sandbox,
            "grace_seconds": self.grace_seconds,
            "held_since": self.held_since,
            "supervisor": self.supervisor,
            "pid": self.pid,
            "devices": {name: list(ids) for name, ids in self.devices.items()},
            "verdict": self.ending and list(self.ending),
            "force_at": self.force_at,
        }


@dataclass(slots=True, kw_only=True)
class Task(Run):
    KIND: ClassVar[str] = "task"

    message: pb.Task
    """Its `state` is the latest."""
    executor: str = ""
    group: str = ""
    """The launch id of the first task of its group."""
    sequence: int = 0
    unacknowledged: list[link.Update] = field(default_factory=list)

    # Of a command.
    started_at: float = 0.0
    max_seconds: float | None = None
    result_file: str = ""
    kept_outputs: Sequence[str] | None = None
    """Unless this is None, these and its checkpoint go to the job queue."""
    health_check: pb.HealthCheck | None = None
    healthy: bool | None = None
    failed_probes: int = 0
    probe_at: float | None = None
    output_sizes: Sequence[int] = ()

    # Of prefetching. These are not stored, since no follower starts once its agent has gone.
    follower: Task | None = None
    start_by: float | None = None
    """None beside a task that waits means that it has been recalled."""

    # Of a custom executor's task.
    undelivered: pb.TaskInfo | None = None
    publishing: bool = False
    recent_uuids: list[bytes] = field(default_factory=list)

    @property
    def ended(self) -> bool:
        return self.message.state in TERMINAL_TASK_STATES

    @property
    def gpu_slot(self) -> int | None:
        return self.message.gpu_slot if self.message.HasField("gpu_slot") else None

    @property
    def expires_at(self) -> float | None:
        if self.max_seconds is None or not self.pid or self.ending:
            return None
        return self.started_at + self.max_seconds

    @property
    def waits(self) -> bool:
        """Whether it was prefetched, and is not known to have had its turn or been returned."""
        return bool(self.message.follows) and not self.ended

    @property
    def announce_at(self) -> float | None:
        """When TASK_RUNNING is due, if its process has started and that is yet to be told."""
        if not self.pid or self.ending or self.message.state != pb.TASK_STAGING:
            return None
        return self.started_at + self.message.brief * _UNANNOUNCED_SECONDS

    def deadlines(self) -> tuple[float | None, ...]:
        if self.ended:
            return ()
        return self.force_at, self.expires_at, self.probe_at, self.start_by, self.announce_at

    def to_record(self) -> Record:
        check, info = self.health_check, self.undelivered
        return self._common_record() | {
            "message": self.message.SerializePartialToString(),
            "executor": self.executor,
            "group": self.group,
            "sequence": self.sequence,
            "unacknowledged": [update.SerializeToString() for update in self.unacknowledged],
            "started_at": self.started_at,
            "max_seconds": self.max_seconds,
            "result_file": self.result_file,
            "kept_outputs": self.kept_outputs,
            "health_check": None if check is None else check.SerializePartialToString(),
            "healthy": self.healthy,
            "undelivered": None if info is None else info.SerializePartialToString(),
            "publishing": self.publishing,
            "recent_uuids": list(self.recent_uuids),
        }

    @staticmethod
    def from_record(launch_id: str, record: Record) -> Task:
        fields = _common_fields(launch_id, record)
        fields["message"] = pb.Task.FromString(record["message"])
        fields["unacknowledged"] = [link.Update.FromString(u) for u in record["unacknowledged"]]
        fields["recent_uuids"] = list(record["recent_uuids"])
        if record["health_check"] is not None:
            fields["health_check"] = pb.HealthCheck.FromString(record["health_check"])
        if record["undelivered"] is not None:
            fields["undelivered"] = pb.TaskInfo.FromString(record["undelivered"])
        return Task(**fields)


@dataclass(slots=True, kw_only=True)
class Executor(Run):
    KIND: ClassVar[str] = "executor"

    message: link.Executor
    framework: pb.FrameworkInfo
    has_subscribed: bool = False
    has_served: bool = False
    """Whether it was ever handed a task."""
    subscribed: bool = False
    subscribe_by: float | None = None
    tasks: dict[str, Task] = field(default_factory=dict)
    """Those that have not ended, by launch id."""

    @property
    def custom(self) -> bool:
        """Otherwise it has no process, and the agent runs its tasks' commands."""
        return self.message.info.type != pb.ExecutorInfo.DEFAULT

    def deadlines(self) -> tuple[float | None, ...]:
        return self.force_at, self.subscribe_by

    def to_record(self) -> Record:
        return self._common_record() | {
            "message": self.message.SerializePartialToString(),
            "framework": self.framework.SerializePartialToString(),
            "has_subscribed": self.has_subscribed,
            "has_served": self.has_served,
        }

    @staticmethod
    def from_record(launch_id: str, record: Record) -> Executor:
        fields = _common_fields(launch_id, record)
        fields["message"] = link.Executor.FromString(record["message"])
        fields["framework"] = pb.FrameworkInfo.FromString(record["framework"])
        return Executor(**fields)


def _common_fields(launch_id: str, record: Record) -> dict[str, Any]:
    ending = record["verdict"] and TerminalStatus(*record["verdict"])
    devices = {name: list(ids) for name, ids in record["devices"].items()}
    fields = {name: value for name, value in record.items() if name != "verdict"}
    return fields | {"launch_id": launch_id, "devices": devices, "ending": ending}
