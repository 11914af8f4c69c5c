"""Taking in a launch: refusing what this agent cannot run, and starting the rest."""

from prorata_agent.core import commands, executors, prefetch
from prorata_agent.core.devices import device_counts
from prorata_agent.core.effects import Owner
from prorata_agent.core.history import sandbox_name
from prorata_agent.core.runs import Executor, Task, TerminalStatus
from prorata_agent.core.state import AgentState, Status, held_by
from prorata_agent.core.uris import parse_uri
from prorata_core import limits
from prorata_core.containers import Container, container_of
from prorata_core.errors import ProrataError, Unsupported, quoted
from prorata_core.resources import Resources
from prorata_core.wire import agent_link_pb2 as link
from prorata_core.wire import common_pb2 as pb

Launch = link.Order.Launch


def launch(state: AgentState, order: Launch, *, stopping: bool) -> None:
    if not order.items or any(state.knows(item.task.launch_id) for item in order.items):
        return
    is_new = order.start_executor and not state.knows(order.executor.launch_id)
    if is_new:
        state.add(_new_executor(state, order))
    executor = state.executors.get(order.executor.launch_id)
    tasks = [_new_task(state, order, item, executor) for item in order.items]
    for task in tasks:
        state.add(task)

    owner = _owner(order)
    objection = _obstacle(order, executor, stopping) or _flaw(state, order, executor, tasks)
    if objection:
        for task in tasks:
            state.conclude(task, objection)
        if executor and is_new:
            executors.retire(state, executor, None, state.now)
    elif not executor or not executor.custom:
        for task, item in zip(tasks, order.items, strict=True):
            if not task.waits or prefetch.line_up(state, task):
                commands.start(state, task, item, owner, order.leased_at)
    elif is_new:
        executors.start(state, executor, owner, order.executor_token)
    else:
        executors.enqueue(state, executor, tasks, owner)


def _owner(order: Launch) -> Owner:
    """A master of version 0.1.0 names none, and trusted every task."""
    named = order.owner
    return Owner(named.name, named.operator, named.user) if order.HasField("owner") else Owner()


def _new_executor(state: AgentState, order: Launch) -> Executor:
    launch_id, info = order.executor.launch_id, order.executor.info
    executor = Executor(
        launch_id=launch_id,
        sandbox=sandbox_name(info.executor_id.value, launch_id),
        grace_seconds=state.config.settings.kill_grace,
        held_since=state.now,
        message=link.Executor(),
        framework=pb.FrameworkInfo(),
    )
    executor.message.CopyFrom(order.executor)
    executor.framework.CopyFrom(order.framework_info)
    if info.HasField("shutdown_grace_period"):
        executor.grace_seconds = _seconds(info.shutdown_grace_period)
    return executor


def _new_task(
    state: AgentState, order: Launch, item: Launch.Item, executor: Executor | None
) -> Task:
    launch_id, info = item.task.launch_id, item.info
    task = Task(
        launch_id=launch_id,
        sandbox=sandbox_name(info.task_id.value, launch_id),
        grace_seconds=state.config.settings.kill_grace,
        message=pb.Task(),
        executor=order.executor.launch_id,
        group=order.items[0].task.launch_id if order.group else "",
        held_since=state.now,
    )
    # Copied, since a part of a message keeps the whole batch that it came in alive.
    task.message.CopyFrom(item.task)
    task.message.state = pb.TASK_STAGING
    if info.kill_policy.HasField("grace_period"):
        task.grace_seconds = _seconds(info.kill_policy.grace_period)
    if executor and executor.custom:
        task.sandbox, task.undelivered = executor.sandbox, pb.TaskInfo()
        task.undelivered.CopyFrom(info)
    return task


def _seconds(duration: pb.DurationInfo) -> float:
    return max(0, min(duration.nanoseconds / 1e9, limits.DURATION_SECONDS))


def _obstacle(order: Launch, executor: Executor | None, stopping: bool) -> TerminalStatus | None:
    if stopping:
        return TerminalStatus(pb.TASK_DROPPED, "the agent is stopping", Status.REASON_AGENT_REMOVED)
    if order.HasField("executor") and (not executor or executor.ending):
        message = "the task's executor has ended; launch it again"
        return TerminalStatus(pb.TASK_DROPPED, message, Status.REASON_EXECUTOR_TERMINATED)
    return None


def _flaw(
    state: AgentState, order: Launch, executor: Executor | None, tasks: list[Task]
) -> TerminalStatus | None:
    try:
        user = order.owner.user or state.config.user
        _check_command(order.executor.info.command, user)
        ignored = state.config.settings.ignored_docker_options
        _check_container(executors_container := container_of(order.executor.info), ignored)
        if executors_container and not order.start_executor:
            _check_no_volumes(tasks)
        for item in order.items:
            _check_container(container_of(item.info), ignored)
            _check_command(item.info.command, user)
            _check_command(item.info.health_check.command, user)
        # A process's devices are fixed when it starts, so they cannot follow its tasks.
        if executor and executor.custom:
            for name in device_counts(Resources.sum(map(held_by, tasks))):
                raise Unsupported(
                    f"a custom executor's task cannot hold {name}; give them to the executor"
                )
    except ProrataError as error:
        reason = Status.REASON_TASK_GROUP_INVALID if order.group else Status.REASON_TASK_INVALID
        return TerminalStatus(pb.TASK_ERROR, str(error), reason)
    return None


def _check_container(container: Container | None, ignored: tuple[str, ...]) -> None:
    for option in container.docker_options if container else ():
        if option not in ignored:
            raise Unsupported(
                f"the Docker option {quoted(option)} is not supported; leave it out, "
                "or have an operator add it to agent.ignored_docker_options"
            )


def _check_no_volumes(tasks: list[Task]) -> None:
    if any(kind.sandbox_path for task in tasks for kind in held_by(task)):
        raise Unsupported(
            "a volume cannot be added to an executor that runs in an image; use a new executor"
        )


def _check_command(command: pb.CommandInfo, own: str) -> None:
    if command.user and command.user != own:
        raise Unsupported(
            f"commands here run as {own}, not as {quoted(command.user)}; leave user unset"
        )
    for uri in command.uris:
        parse_uri(uri.value)
