"""The life of an executor. A custom one is a process that is handed tasks and reports on them."""

from prorata_agent.core.effects import Owner, Publish, Resize, Start, TellExecutor
from prorata_agent.core.events import ProcessEnded
from prorata_agent.core.runs import Executor, Task, TerminalStatus
from prorata_agent.core.state import AgentState, Status, held_by, imposed_status, subject
from prorata_agent.core.variables import executor_variables
from prorata_core import limits
from prorata_core.containers import container_of
from prorata_core.errors import Denied, Invalid, OverLimit, Unavailable, quoted
from prorata_core.states import Reporter, check_reported
from prorata_core.units import format_duration
from prorata_core.wire import agent_link_pb2 as link
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.executor_pb2 import Call, Event

_UUID_BYTES = 16
_REMEMBERED_UUIDS = 32
_UPDATE_BACKLOG = 1_000
# Beyond a task's grace period, for its executor to send SIGKILL and the update.
_KILL_MARGIN_SECONDS = 5.0


def start(state: AgentState, executor: Executor, owner: Owner, token: str) -> None:
    """Its first tasks must be known, since they count toward its limits."""
    resources = held_by(executor)
    state.claim_process(executor, resources)
    variables = executor_variables(executor, resources, state.config)
    command = executor.message.info.command
    units = [units for task in executor.tasks.values() for units in task.message.units]
    state.instruct(
        Start(
            executor.launch_id,
            executor.sandbox,
            command,
            resources,
            units,
            variables,
            owner,
            token,
            container_of(executor.message.info),
        )
    )


def enqueue(state: AgentState, executor: Executor, tasks: list[Task], owner: Owner) -> None:
    """Make room for more tasks in an executor that has been started."""
    state.instruct(Resize(executor.launch_id, held_by(executor)))
    for task in tasks:
        resources = held_by(task)
        if any(kind.provider or kind.volume for kind in resources):
            task.publishing = True
            units = task.message.units
            state.instruct(
                Publish(task.launch_id, task.sandbox, resources, units, executor.launch_id, owner)
            )
    _deliver(state, executor)


def on_published(state: AgentState, executor: Executor, task: Task, error: str) -> None:
    task.publishing = False
    state.changed(task)
    if error:
        failure = TerminalStatus(pb.TASK_FAILED, error, Status.REASON_CONTAINER_LAUNCH_FAILED)
        withdraw(state, executor, task, failure)
    else:
        _deliver(state, executor)


def on_started(state: AgentState, executor: Executor, pid: int) -> None:
    executor.pid = pid
    state.log(executor, f"started as process {pid} in {executor.sandbox}")
    state.changed(executor)
    if not executor.subscribed:
        await_subscription(state, executor)


def await_subscription(state: AgentState, executor: Executor) -> None:
    executor.subscribed = False
    executor.subscribe_by = state.now + state.config.settings.executor_timeout
    state.changed(executor)


def on_due(state: AgentState, executor: Executor) -> None:
    if state.is_due(executor.subscribe_by):
        executor.subscribe_by = None
        timeout = format_duration(state.config.settings.executor_timeout)
        message = f"the executor did not subscribe within {timeout}; see stderr in its sandbox"
        ending = (
            TerminalStatus(pb.TASK_GONE, message, Status.REASON_EXECUTOR_REREGISTRATION_TIMEOUT)
            if executor.has_subscribed
            else TerminalStatus(
                pb.TASK_FAILED, message, Status.REASON_EXECUTOR_REGISTRATION_TIMEOUT
            )
        )
        state.schedule_kill(executor, ending, 0)
    state.force_if_due(executor)


def shut_down(state: AgentState, executor: Executor, ending: TerminalStatus) -> None:
    grace_seconds = executor.grace_seconds if executor.has_subscribed else 0
    if state.schedule_kill(executor, ending, grace_seconds):
        _tell(state, executor, Event(type=Event.SHUTDOWN))


def on_ended(state: AgentState, executor: Executor, ended: ProcessEnded) -> None:
    ending = imposed_status(executor, ended) or executor.ending
    own = f"the executor exited with status {ended.exit_code}; see stderr in its sandbox"
    ending = ending or TerminalStatus(pb.TASK_FAILED, own, Status.REASON_EXECUTOR_TERMINATED)
    finish(state, executor, ending, ended.exit_code, ended.used[0] if ended.used else state.now)


def finish(
    state: AgentState, executor: Executor, ending: TerminalStatus, exit_code: int | None, at: float
) -> None:
    for task in list(executor.tasks.values()):
        used = state.timed_end(task, at)
        state.conclude(task, task.ending or ending, Status(source=Status.SOURCE_AGENT, used=used))
    state.release_process(executor)
    state.instruct(TellExecutor(executor.launch_id, None))
    retire(state, executor, exit_code, at)


def retire(state: AgentState, executor: Executor, exit_code: int | None, at: float) -> None:
    launch_id = executor.launch_id
    del state.executors[launch_id]
    state.changed(executor)
    state.remember(executor)
    state.log(executor, "ended" if exit_code is None else f"ended with status {exit_code}")
    ended = link.Report.ExecutorEnded(
        launch_id=launch_id, exit_code=exit_code, held_seconds=executor.held_seconds(at)
    )
    state.report(link.Report(executor_ended=ended))


def pass_message(state: AgentState, executor: Executor, data: bytes) -> None:
    _tell(state, executor, Event(type=Event.MESSAGE, message=Event.Message(data=data)))


# Its tasks


def kill(
    state: AgentState,
    executor: Executor,
    task: Task,
    ending: TerminalStatus,
    grace_seconds: float,
) -> None:
    """Killing is the executor's job. When the master needs the resources, it has a deadline."""
    if task.undelivered is not None:
        if ending.reason is None:
            ending = ending._replace(reason=Status.REASON_TASK_KILLED_DURING_LAUNCH)
        withdraw(state, executor, task, ending)
        return
    if not task.ending or task.ending.reason is None:
        task.ending = ending
    task.grace_seconds = min(task.grace_seconds, grace_seconds) if task.force_at else grace_seconds
    if ending.reason is not None:
        force_at = state.now + grace_seconds + _KILL_MARGIN_SECONDS
        task.force_at = min(task.force_at or force_at, force_at)
    state.changed(task)
    _tell_kill(state, executor, task)


def on_task_due(state: AgentState, executor: Executor, task: Task) -> None:
    if state.is_due(task.force_at):
        task.force_at = None
        cause = f"the executor was killed: it did not end task {quoted(task.message.task_id.value)}"
        state.schedule_kill(
            executor, TerminalStatus(pb.TASK_FAILED, cause, Status.REASON_EXECUTOR_TERMINATED), 0
        )
        state.force_if_due(executor)


def withdraw(state: AgentState, executor: Executor, task: Task, ending: TerminalStatus) -> None:
    """End a task that the executor has not seen, and the rest of its group."""
    for member in _group_of(executor, task):
        state.conclude(member, ending)
    if executor.has_served or executor.tasks:
        state.instruct(Resize(executor.launch_id, held_by(executor)))
    else:
        shut_down(state, executor, ending)  # or it would wait for its first task for ever


def _group_of(executor: Executor, task: Task) -> list[Task]:
    return [t for t in executor.tasks.values() if t.group == task.group] if task.group else [task]


def _deliver(state: AgentState, executor: Executor) -> None:
    if not executor.subscribed or executor.ending:
        return
    for task in executor.tasks.values():
        if task.undelivered is None:
            continue
        members = _group_of(executor, task)
        if any(member.publishing for member in members):
            continue
        if task.group:
            event = Event(type=Event.LAUNCH_GROUP)
            event.launch_group.task_group.tasks.extend(
                member.undelivered for member in members if member.undelivered is not None
            )
        else:
            event = Event(type=Event.LAUNCH, launch=Event.Launch(task=task.undelivered))
        for member in members:
            member.undelivered = None
            state.log(member, f"started in executor {quoted(subject(executor).id)}")
            state.changed(member)
        executor.has_served = True
        state.changed(executor)
        _tell(state, executor, event)


def _tell_kill(state: AgentState, executor: Executor, task: Task) -> None:
    event = Event(type=Event.KILL, kill=Event.Kill(task_id=task.message.task_id))
    event.kill.kill_policy.grace_period.nanoseconds = round(task.grace_seconds * 1e9)
    _tell(state, executor, event)


def _tell(state: AgentState, executor: Executor, event: Event) -> None:
    if executor.subscribed:
        state.instruct(TellExecutor(executor.launch_id, event))


# Its calls


def on_call(state: AgentState, executor: Executor, call: Call) -> None:
    if call.type == Call.SUBSCRIBE:
        _subscribe(state, executor, call.subscribe)
    elif call.type == Call.HEARTBEAT:
        pass
    elif not executor.has_subscribed:
        raise Denied("the executor is not subscribed; send SUBSCRIBE first")
    elif call.type == Call.UPDATE and call.HasField("update"):
        _check_status(executor, call.update.status)
        _take_update(state, executor, call.update.status)
    elif call.type == Call.MESSAGE and call.HasField("message"):
        if len(call.message.data) > limits.SANDBOX_FILES_BYTES:
            raise OverLimit(f"a message holds at most {limits.SANDBOX_FILES_BYTES >> 20} MiB")
        sent = link.Report.ExecutorMessage(launch_id=executor.launch_id, data=call.message.data)
        state.report(link.Report(executor_message=sent))
    else:
        raise Invalid("the call needs a known type, and the field that goes with that type")


def _subscribe(state: AgentState, executor: Executor, call: Call.Subscribe) -> None:
    for update in call.unacknowledged_updates:
        _check_status(executor, update.status, backlog=False)
    executor.subscribed = executor.has_subscribed = True
    executor.subscribe_by = None
    state.changed(executor)
    subscribed = Event.Subscribed(
        executor_info=executor.message.info,
        framework_info=executor.framework,
        agent_info=state.config.info,
        container_id=pb.ContainerID(value=executor.launch_id),
    )
    _tell(state, executor, Event(type=Event.SUBSCRIBED, subscribed=subscribed))
    for update in call.unacknowledged_updates:
        _take_update(state, executor, update.status)
    _repeat_or_drop(state, executor, {info.task_id.value for info in call.unacknowledged_tasks})
    if executor.ending:
        _tell(state, executor, Event(type=Event.SHUTDOWN))
    _deliver(state, executor)


def _repeat_or_drop(state: AgentState, executor: Executor, received: set[str]) -> None:
    """Make up for what was sent on a stream that broke. A launch is never sent twice."""
    lost = TerminalStatus(
        pb.TASK_DROPPED, "the task never reached its executor", Status.REASON_AGENT_RESTARTED
    )
    for task in [task for task in executor.tasks.values() if task.undelivered is None]:
        if not task.sequence and task.message.task_id.value not in received:
            state.conclude(task, lost)
        elif task.ending:
            _tell_kill(state, executor, task)


def _check_status(executor: Executor, status: Status, *, backlog: bool = True) -> None:
    if len(status.uuid) != _UUID_BYTES:
        raise Invalid(f"a status needs a uuid of {_UUID_BYTES} bytes")
    check_reported(status.state, Reporter.EXECUTOR)
    if status.ByteSize() > 2 * limits.RESULT_BYTES:
        raise OverLimit(f"a status holds at most {2 * limits.RESULT_BYTES >> 20} MiB")
    task = _task_named(executor, status.task_id.value)
    if backlog and task and len(task.unacknowledged) >= _UPDATE_BACKLOG:
        raise Unavailable(f"the framework is {_UPDATE_BACKLOG} updates behind; send it again later")


def _take_update(state: AgentState, executor: Executor, sent: Status) -> None:
    """A repeat, or an update of a task that has ended, is acknowledged and goes no further."""
    task = _task_named(executor, sent.task_id.value)
    if task and sent.uuid not in task.recent_uuids:
        task.recent_uuids = [*task.recent_uuids[1 - _REMEMBERED_UUIDS :], sent.uuid]
        status = Status()
        status.CopyFrom(sent)
        status.source = Status.SOURCE_EXECUTOR
        if task.ending and task.ending.reason is not None and status.state == pb.TASK_KILLED:
            status.reason = task.ending.reason
        state.update(task, status, Reporter.EXECUTOR)
        if task.ended:
            state.instruct(Resize(executor.launch_id, held_by(executor)))
    acknowledged = Event.Acknowledged(task_id=sent.task_id, uuid=sent.uuid)
    _tell(state, executor, Event(type=Event.ACKNOWLEDGED, acknowledged=acknowledged))


def _task_named(executor: Executor, task_id: str) -> Task | None:
    delivered = (task for task in executor.tasks.values() if task.undelivered is None)
    return next((task for task in delivered if task.message.task_id.value == task_id), None)
