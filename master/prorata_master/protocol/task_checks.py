"""Whether a task or executor is valid in itself, whatever was offered."""

import math

from prorata_core import limits
from prorata_core.errors import Invalid, Unsupported, quoted
from prorata_core.resources.identity import check_sandbox_path
from prorata_core.wire import common_pb2 as pb
from prorata_master.protocol.checks import check_count, checked_id, checked_seconds

_CONTAINER_FEATURES = {
    "docker": "container images (Docker)",
    "mesos": "container images",
    "volumes": "container volumes",
    "hostname": "container host names",
    "network_infos": "container networks",
    "linux_info": "container capabilities (linux_info)",
    "rlimit_info": "container rlimits",
    "tty_info": "container terminals",
}


def check_task(task: pb.TaskInfo, *, in_group: bool) -> None:
    checked_id(task.task_id.value, "task")
    if in_group and task.HasField("executor"):
        raise Invalid("a task in a group runs under the group's executor, and names none itself")
    if not in_group and task.HasField("executor") == task.HasField("command"):
        raise Invalid("a task needs a command or an executor, and not both")
    if task.HasField("check"):
        raise Unsupported("`check` is not supported; use `health_check`")
    if task.limits:
        raise Unsupported("resource `limits` are not supported; a task is held to its resources")
    discovery_bytes = task.discovery.ByteSize() if task.HasField("discovery") else 0
    metadata_bytes = len(task.name) + task.labels.ByteSize() + discovery_bytes
    check_count(metadata_bytes, limits.TASK_METADATA_BYTES, "bytes of name, labels and discovery")
    if task.HasField("container"):
        _check_container(task.container)
    if task.HasField("command"):
        _check_command(task.command)
    if task.HasField("health_check"):
        _check_health_check(task.health_check)
    checked_seconds(task.kill_policy.grace_period, "the grace period")
    checked_seconds(task.max_completion_time, "max_completion_time")


def check_executor(executor: pb.ExecutorInfo, framework_id: str, *, of_group: bool) -> None:
    checked_id(executor.executor_id.value, "executor")
    if executor.framework_id.value not in ("", framework_id):
        raise Invalid("the executor names another framework")
    if executor.HasField("container"):
        _check_container(executor.container)
    checked_seconds(executor.shutdown_grace_period, "shutdown_grace_period")
    if executor.type != pb.ExecutorInfo.DEFAULT:
        _check_command(executor.command)
    elif not of_group or executor.HasField("command"):
        raise Invalid("a DEFAULT executor is for LAUNCH_GROUP, and has no command")


def _check_container(container: pb.ContainerInfo) -> None:
    asked = [field.name for field, _ in container.ListFields()]
    if container.type == pb.ContainerInfo.DOCKER:
        asked.append("docker")
    if not container.mesos.HasField("image") and "mesos" in asked:
        asked.remove("mesos")
    for field, feature in _CONTAINER_FEATURES.items():
        if field in asked:
            raise Unsupported(f"{feature} are not supported; tasks run as plain processes")


def _check_command(command: pb.CommandInfo) -> None:
    if not command.value:
        raise Invalid("the command is empty; set its `value`")
    if "\0" in command.value or any("\0" in argument for argument in command.arguments):
        raise Invalid("the command holds a NUL character; remove it")
    for variable in command.environment.variables:
        if variable.type != variable.VALUE or variable.HasField("secret"):
            raise Unsupported(f"secrets are not supported; give {quoted(variable.name)} a value")
        if not variable.name or "=" in variable.name or "\0" in variable.name + variable.value:
            raise Invalid(f"{quoted(variable.name)} cannot be set; use a name with no = or NUL")
    if command.files:
        file_bytes = sum(file.ByteSize() for file in command.files)
        check_count(file_bytes, limits.SANDBOX_FILES_BYTES + (1 << 20), "bytes of sandbox files")
    for path in (command.result_file, *(file.path for file in command.files if not file.extract)):
        if path:
            check_sandbox_path(path)


def _check_health_check(check: pb.HealthCheck) -> None:
    kinds = [kind for kind in ("command", "http", "tcp") if check.HasField(kind)]
    if len(kinds) != 1 or check.type not in (check.UNKNOWN, check.Type.Value(kinds[0].upper())):
        raise Invalid("a health check needs the one of command, http and tcp that its type names")
    if check.HasField("command"):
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
