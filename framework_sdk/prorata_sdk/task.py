"""What to run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TypeAlias

from prorata_core import limits
from prorata_core.containers import container_to_wire
from prorata_core.demands import check_lease
from prorata_core.errors import Invalid, OverLimit
from prorata_core.resources import Resources
from prorata_core.wire import common_pb2 as pb
from prorata_sdk import callables
from prorata_sdk.demand import Shape

Command: TypeAlias = str | Sequence[str] | Callable[[], object]


@dataclass(frozen=True, slots=True)
class Task:
    command: Command
    """A line for `sh -c`, a program and its arguments, or a callable that takes nothing."""
    resources: Shape | Resources | None = None
    """What the task uses. By default it is the shape of the offer's demand."""
    _: KW_ONLY
    id: str | None = None
    """By default the task gets a new id, which `Offer.launch` returns."""
    name: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    image: str | None = None
    """The container image to run in. Give the demand the constraint `prorata.io/images`."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """Written into the sandbox, by path, before the command starts."""
    archive: bytes | None = None
    """A zip archive, unpacked into the sandbox."""
    result_file: str | None = None
    """If the command writes this file in its sandbox, its last update has it as `data`."""
    volumes: Mapping[str, str] = field(default_factory=dict)
    """Paths in the sandbox, by volume id. The demand's other volumes appear under their ids."""
    labels: Mapping[str, str] = field(default_factory=dict)
    priority: int = 0
    """Among revocable tasks, the lowest is reclaimed first."""
    grace_seconds: float | None = None
    """The time between SIGTERM and SIGKILL."""
    time_limit_seconds: float | None = None
    rerun_after_seconds: float | None = None
    """A lease: once its node is out of touch for this long, it is killed there and then `GONE`.

    By default it has the cluster's. With `math.inf` it has none.
    """
    extra: pb.TaskInfo | None = None
    """Merged into the message that is sent, for the rest: a health check, URIs, discovery."""


def task_to_wire(task: Task, task_id: str, agent_id: str) -> pb.TaskInfo:
    """The task's message, without its resources, which the offer decides."""
    info = pb.TaskInfo(name=task.name or task_id)
    _write_command(task, info.command)
    info.task_id.value, info.agent_id.value = task_id, agent_id
    if task.image is not None:
        info.container.CopyFrom(container_to_wire(task.image))
    if task.labels:
        info.labels.CopyFrom(labels_to_wire(task.labels))
    if task.priority:
        info.priority = task.priority
    if task.grace_seconds is not None:
        info.kill_policy.grace_period.nanoseconds = to_nanoseconds(task.grace_seconds)
    if task.time_limit_seconds is not None:
        info.max_completion_time.nanoseconds = to_nanoseconds(task.time_limit_seconds)
    if task.rerun_after_seconds is not None:
        info.rerun_after_seconds = check_lease(task.rerun_after_seconds)
    if task.extra is not None:
        info.MergeFrom(task.extra)
        if not info.IsInitialized():
            missing = ", ".join(info.FindInitializationErrors())  # type: ignore[attr-defined]
            raise Invalid(f"the task's `extra` is incomplete: it lacks {missing}")
    return info


def agent_id_to_wire(agent_id: str | None) -> pb.AgentID | None:
    return pb.AgentID(value=agent_id) if agent_id else None


def labels_to_wire(labels: Mapping[str, str]) -> pb.Labels:
    return pb.Labels(labels=[pb.Label(key=key, value=value) for key, value in labels.items()])


def to_nanoseconds(seconds: float) -> int:
    if not 0 <= seconds <= limits.DURATION_SECONDS:
        raise Invalid(f"{seconds} is not a duration; use a number of seconds, up to 100 years")
    return round(seconds * 1e9)


def _write_command(task: Task, command: pb.CommandInfo) -> None:
    if callable(task.command):
        command.CopyFrom(callables.command_for(task.command))
    elif not task.command:
        raise Invalid("the task's command is empty; give a shell line, an argv or a callable")
    elif isinstance(task.command, str):
        command.value = task.command
    else:
        command.shell, command.value = False, task.command[0]
        command.arguments.extend(task.command)
    if task.result_file is not None and not callable(task.command):
        command.result_file = task.result_file
    add_variable = command.environment.variables.add
    for name, value in task.env.items():
        add_variable(name=name, value=value)
    if task.archive is not None:
        command.files.add(data=task.archive, extract=True)
    for path, data in task.files.items():
        command.files.add(path=path, data=data)
    if command.files and command.ByteSize() > limits.SANDBOX_FILES_BYTES:
        raise OverLimit(
            f"the task's files pass {limits.SANDBOX_FILES_BYTES >> 20} MiB; put them on a volume"
        )
