"""The environment variables that tell a process who it is and what it holds."""

from itertools import islice

from prorata_agent.core.runs import Executor, Run, Task
from prorata_agent.core.state import AgentConfig
from prorata_core import accelerators
from prorata_core.resources import Ranges, Resources

# The kernel limits the size of an environment, and a task may hold every port there is.
_LISTED_PORTS = 1024


def task_variables(task: Task, resources: Resources, config: AgentConfig) -> dict[str, str]:
    message = task.message
    variables = _shared(task, message.framework_id.value, message.role, resources, config)
    variables["PRORATA_TASK_ID"] = message.task_id.value
    return variables


def executor_variables(
    executor: Executor, resources: Resources, config: AgentConfig
) -> dict[str, str]:
    info, agent = executor.message.info, config.info
    return _shared(executor, info.framework_id.value, executor.message.role, resources, config) | {
        "MESOS_FRAMEWORK_ID": info.framework_id.value,
        "MESOS_EXECUTOR_ID": info.executor_id.value,
        "MESOS_AGENT_ID": agent.id.value,
        "MESOS_SLAVE_ID": agent.id.value,
        "MESOS_AGENT_ENDPOINT": f"127.0.0.1:{agent.port}",
        "MESOS_SLAVE_PID": f"slave(1)@127.0.0.1:{agent.port}",
        "MESOS_HTTP_COMMAND_EXECUTOR": "0",
        "MESOS_CHECKPOINT": "1",
        "MESOS_RECOVERY_TIMEOUT": "15mins",
        "MESOS_SUBSCRIPTION_BACKOFF_MAX": f"{min(2.0, config.settings.executor_timeout / 2):f}secs",
        "MESOS_EXECUTOR_SHUTDOWN_GRACE_PERIOD": f"{executor.grace_seconds:f}secs",
    }


def _shared(
    run: Run, framework_id: str, role: str, resources: Resources, config: AgentConfig
) -> dict[str, str]:
    agent, ports = config.info, _ports(resources)
    variables = {
        "PRORATA_FRAMEWORK_ID": framework_id,
        "PRORATA_AGENT_ID": agent.id.value,
        "PRORATA_ROLE": role,
        "PRORATA_HOST_IP": agent.ip,
        "PRORATA_PORTS": ",".join(ports),
    }
    # GPUs are hidden even where none is known, since Ray does not detect them all.
    for name in {"gpus", *config.devices}:
        variables |= accelerators.visibility(name, run.devices.get(name, ()))
    for index, port in enumerate(ports):
        variables[f"PORT{index}"] = port
    return variables


def _ports(resources: Resources) -> list[str]:
    spans = [
        span
        for kind, amount in resources.items()
        if kind.name == "ports" and isinstance(amount, Ranges)
        for span in amount.spans
    ]
    return [str(port) for port in islice(Ranges(spans), _LISTED_PORTS)] if spans else []
