"""The command as it is, on the host, as the agent's user."""

from prorata_agent.core.effects import Owner
from prorata_agent.drivers.interface import Fingerprint, TaskConfig
from prorata_agent.supervisor.messages import Spawn
from prorata_core import accelerators
from prorata_core.settings.agent import AgentSettings
from prorata_core.wire import common_pb2 as pb


class ProcessDriver:
    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings

    async def fingerprint(self) -> Fingerprint:
        return Fingerprint()

    def may_read(self, owner: Owner, file: int) -> bool:
        return True

    async def spawn(self, task: TaskConfig) -> Spawn:
        return self.spawn_at_once(task)

    def spawn_at_once(self, task: TaskConfig) -> Spawn:
        return spawn_task(task, self._settings)


def spawn_task(task: TaskConfig, settings: AgentSettings) -> Spawn:
    """What the other drivers start from."""
    start, sandbox = task.start, task.sandbox
    variables = {
        **dict.fromkeys(("PRORATA_SANDBOX", "MESOS_SANDBOX", "MESOS_DIRECTORY"), sandbox.files),
        "PRORATA_PRIVATE_DIR": sandbox.private,
        **start.variables,
        **task.published.environment,
        **_own_variables(start.command),
    }
    program, argv = _program_and_argv(start.command)
    most = settings.process_limit(start.resources.scalars["cpus"])
    return Spawn(
        start.launch_id,
        program,
        argv,
        sandbox.files,
        variables,
        output=sandbox.output,
        max_processes=most,
    )


def spawn_beside(launch_id: str, name: str, command: pb.CommandInfo) -> Spawn:
    """A second process inside a running task's isolation, such as a health check."""
    return Spawn(name, *_program_and_argv(command), "", _own_variables(command), beside=launch_id)


def _program_and_argv(command: pb.CommandInfo) -> tuple[str, list[str]]:
    if command.shell:
        return "/bin/sh", ["sh", "-c", command.value]
    return command.value, list(command.arguments) or [command.value]


def _own_variables(command: pb.CommandInfo) -> dict[str, str]:
    """A command may set any variable but those that keep it off other tasks' accelerators."""
    variables = command.environment.variables
    return {v.name: v.value for v in variables if v.name not in accelerators.ALL_VARIABLES}
