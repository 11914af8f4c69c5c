"""Whether a task or executor is valid in itself, whatever was offered."""

import math

from prorata_core import limits
from prorata_core.containers import container_of
from prorata_core.demands import check_lease
from prorata_core.errors import Invalid, Unsupported, quoted
from prorata_core.resources.identity import check_sandbox_path
from prorata_core.resources.messages import resources_from_wire
from prorata_core.wire import common_pb2 as pb
from prorata_master.protocol.state.checks import check_count, checked_id, checked_seconds

_PLAIN_VARIABLE = pb.Environment.Variable.VALUE
_PROBES = {
    pb.HealthCheck.COMMAND: "command",
    pb.HealthCheck.HTTP: "http",
    pb.HealthCheck.TCP: "tcp",
}


def check_task(task: pb.TaskInfo, *, in_group: bool) -> None:
    checked_id(task.task_id.value, "task")
    if not in_group and task.HasField("executor") == task.HasField("command"):
        raise Invalid("a task needs a command or an executor, and not both")
    if task.HasField("check"):
        raise Unsupported("`check` is not supported; use `health_check`")
    if task.limits:
        raise Unsupported("resource `limits` are not supported; a task is held to its resources")
    discovery_bytes = task.discovery.ByteSize() if task.HasField("discovery") else 0
    label_bytes = task.labels.ByteSize() if task.HasField("labels") else 0
    metadata_bytes = len(task.name) + label_bytes + discovery_bytes
    check_count(metadata_bytes, limits.TASK_METADATA_BYTES, "bytes of name, labels and discovery")
    container = container_of(task)
    if container and task.HasField("executor") and not in_group:
        raise Unsupported("a custom executor's task cannot have an image; give it to the executor")
    if task.HasField("command"):
        _check_command(task.command, in_image=bool(container))
    if task.HasField("health_check"):
        _check_health_check(task.health_check)
    if task.HasField("kill_policy"):
        checked_seconds(task.kill_policy.grace_period, "the grace period")
    if task.HasField("max_completion_time"):
        checked_seconds(task.max_completion_time, "max_completion_time")
    if task.HasField("rerun_after_seconds"):
        check_lease(task.rerun_after_seconds)


def check_executor(executor: pb.ExecutorInfo, framework_id: str, *, of_group: bool) -> None:
    checked_id(executor.executor_id.value, "executor")
    if executor.framework_id.value not in ("", framework_id):
        raise Invalid("the executor names another framework")
    container = container_of(executor)
    checked_seconds(executor.shutdown_grace_period, "shutdown_grace_period")
    if executor.type != pb.ExecutorInfo.DEFAULT:
        _check_command(executor.command, in_image=bool(container))
    elif container:
        raise Unsupported("a DEFAULT executor cannot have an image; give one to each task")
    elif not of_group or executor.HasField("command"):
        raise Invalid("a DEFAULT executor is for LAUNCH_GROUP, and has no command")


def check_same_executor(task: pb.TaskInfo, of_group: pb.ExecutorInfo, framework_id: str) -> None:
    """A group's task may repeat the group's executor."""
    ours = task.executor.framework_id.value in ("", framework_id)
    if not ours or _compared_fields(task.executor) != _compared_fields(of_group):
        raise Invalid(
            f"task {quoted(task.task_id.value)} names another executor than its group's; "
            "repeat that one, or name none"
        )


def _compared_fields(executor: pb.ExecutorInfo) -> tuple[object, ...]:
    """What Mesos compares of two executors."""
    return (
        executor.type,
        executor.executor_id,
        executor.name,
        executor.source,
        executor.data,
        executor.command,
        executor.container,
        executor.discovery,
        resources_from_wire(executor.resources),
    )


def _check_command(command: pb.CommandInfo, *, in_image: bool = False) -> None:
    is_the_images_own = in_image and not command.shell
    if not (command.value or is_the_images_own):
        raise Invalid("the command is empty; set its `value`")
    if "\0" in command.value + "".join(command.arguments[:]):
        raise Invalid("the command holds a NUL character; remove it")
    for variable in command.environment.variables[:]:
        name = variable.name
        if variable.type != _PLAIN_VARIABLE or variable.HasField("secret"):
            raise Unsupported(f"secrets are not supported; give {quoted(name)} a value")
        if not name or "=" in name or "\0" in name or "\0" in variable.value:
            raise Invalid(f"{quoted(name)} cannot be set; use a name with no = or NUL")
    if command.result_file:
        check_sandbox_path(command.result_file)
    if command.files:
        file_bytes = sum(file.ByteSize() for file in command.files)
        check_count(file_bytes, limits.SANDBOX_FILES_BYTES + (1 << 20), "bytes of sandbox files")
        for file in command.files:
            if file.path and not file.extract:
                check_sandbox_path(file.path)


def _check_health_check(check: pb.HealthCheck) -> None:
    given = {field.name for field, _ in check.ListFields()}
    kinds = [
        kind
        for kind, name in _PROBES.items()
        if name in given and check.type in (check.UNKNOWN, kind)
    ]
    if len(kinds) != 1:
        raise Invalid("a health check needs the one of command, http and tcp that its type names")
    if kinds == [check.COMMAND]:
        _check_command(check.command)
    if check.http.scheme not in ("", "http", "https") or check.http.path[:1] not in ("", "/"):
        raise Invalid("an HTTP health check needs http or https, and a path that starts with /")
    if pb.NetworkInfo.IPv6 in (check.http.protocol, check.tcp.protocol):
        raise Unsupported("IPv6 health checks are not supported; listen on 127.0.0.1 too")
    if max(check.http.port, check.tcp.port) > 65_535:
        raise Invalid("a health check's port is above 65535")
    for name in ("delay", "interval", "timeout", "grace_period"):
        if not 0 <= getattr(check, f"{name}_seconds") < math.inf:
            raise Invalid(f"the health check's {name}_seconds must be 0 or more")
