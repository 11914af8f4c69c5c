"""The life of an executor. A custom one is a process that is handed tasks and reports on them."""

from prorata_agent.core.effects import Publish, Resize, Start, TellExecutor
from prorata_agent.core.events import ProcessEnded
from prorata_agent.core.ledger import Ledger, Status, held_by, imposed_verdict, subject
from prorata_agent.core.runs import Executor, Task, Verdict
from prorata_agent.core.variables import executor_variables
from prorata_core import limits
from prorata_core.errors import Denied, Invalid, OverLimit, Unavailable, quoted
from prorata_core.units import format_duration
from prorata_core.wire import agent_link_pb2 as link
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.executor_pb2 import Call, Event

_UUID_BYTES = 16
_REMEMBERED_UUIDS = 32
_UPDATE_BACKLOG = 1_000
# Beyond a task's grace period, for its executor to send SIGKILL and the update.
_KILL_MARGIN_SECONDS = 5.0


def start(ledger: Ledger, executor: Executor) -> None:
    """Its first tasks must be known, since they count toward its limits."""
    facts, resources = ledger.facts, held_by(executor)
    ledger.claim_process(executor, resources)
    variables = executor_variables(executor, resources, facts, facts.settings.executor_timeout)
    command = executor.message.info.command
    units = [units for task in executor.tasks.values() for units in task.message.units]
    ledger.instruct(
        Start(executor.launch_id, executor.sandbox, command, resources, units, variables)
    )


def enqueue(ledger: Ledger, executor: Executor, tasks: list[Task]) -> None:
    """Make room for more tasks in an executor that has been started."""
    ledger.instruct(Resize(executor.launch_id, held_by(executor)))
    for task in tasks:
        resources = held_by(task)
        if any(kind.provider or kind.volume for kind in resources):
            task.publishing = True
            ledger.instruct(Publish(task.launch_id, task.sandbox, resources, task.message.units))
    _deliver(ledger, executor)


def on_published(ledger: Ledger, executor: Executor, task: Task, error: str) -> None:
    task.publishing = False
    ledger.changed(task)
    if error:
        failure = Verdict(pb.TASK_FAILED, error, Status.REASON_CONTAINER_LAUNCH_FAILED)
        withdraw(ledger, executor, task, failure)
    else:
        _deliver(ledger, executor)


def on_started(ledger: Ledger, executor: Executor, pid: int) -> None:
    executor.pid = pid
    ledger.log(executor, f"started as process {pid} in {executor.sandbox}")
    ledger.changed(executor)
    if not executor.subscribed:
        await_subscription(ledger, executor)


def await_subscription(ledger: Ledger, executor: Executor) -> None:
    executor.subscribed = False
    executor.subscribe_by = ledger.now + ledger.facts.settings.executor_timeout
    ledger.changed(executor)


def on_due(ledger: Ledger, executor: Executor) -> None:
    if ledger.is_due(executor.subscribe_by):
        executor.subscribe_by = None
        timeout = format_duration(ledger.facts.settings.executor_timeout)
        message = f"the executor did not subscribe within {timeout}; see stderr in its sandbox"
        verdict = (
            Verdict(pb.TASK_GONE, message, Status.REASON_EXECUTOR_REREGISTRATION_TIMEOUT)
            if executor.has_subscribed
            else Verdict(pb.TASK_FAILED, message, Status.REASON_EXECUTOR_REGISTRATION_TIMEOUT)
        )
        ledger.doom(executor, verdict, 0)
    ledger.force_if_due(executor)


def shut_down(ledger: Ledger, executor: Executor, verdict: Verdict) -> None:
    grace_seconds = executor.grace_seconds if executor.has_subscribed else 0
    if ledger.doom(executor, verdict, grace_seconds):
        _tell(ledger, executor, Event(type=Event.SHUTDOWN))


def on_ended(ledger: Ledger, executor: Executor, ended: ProcessEnded) -> None:
    verdict = imposed_verdict(executor, ended) or executor.verdict
    own = f"the executor exited with status {ended.exit_code}; see stderr in its sandbox"
    verdict = verdict or Verdict(pb.TASK_FAILED, own, Status.REASON_EXECUTOR_TERMINATED)
    finish(ledger, executor, verdict, ended.exit_code)


def finish(ledger: Ledger, executor: Executor, verdict: Verdict, exit_code: int | None) -> None:
    for task in list(executor.tasks.values()):
        ledger.conclude(task, task.verdict or verdict)
    ledger.release_process(executor)
    ledger.instruct(TellExecutor(executor.launch_id, None))
    retire(ledger, executor, exit_code)


def retire(ledger: Ledger, executor: Executor, exit_code: int | None) -> None:
    launch_id = executor.launch_id
    del ledger.executors[launch_id]
    ledger.changed(executor)
    ledger.remember(executor)
    ledger.log(executor, "ended" if exit_code is None else f"ended with status {exit_code}")
    ended = link.Report.ExecutorEnded(launch_id=launch_id, exit_code=exit_code)
    ledger.report(link.Report(executor_ended=ended))


def pass_message(ledger: Ledger, executor: Executor, data: bytes) -> None:
    _tell(ledger, executor, Event(type=Event.MESSAGE, message=Event.Message(data=data)))


# Its tasks


def kill(
    ledger: Ledger, executor: Executor, task: Task, verdict: Verdict, grace_seconds: float
) -> None:
    """Killing is the executor's job. When the master needs the resources, it has a deadline."""
    if task.undelivered is not None:
        if verdict.reason is None:
            verdict = verdict._replace(reason=Status.REASON_TASK_KILLED_DURING_LAUNCH)
        withdraw(ledger, executor, task, verdict)
        return
    if not task.verdict or task.verdict.reason is None:
        task.verdict = verdict
    task.grace_seconds = min(task.grace_seconds, grace_seconds) if task.force_at else grace_seconds
    if verdict.reason is not None:
        force_at = ledger.now + grace_seconds + _KILL_MARGIN_SECONDS
        task.force_at = min(task.force_at or force_at, force_at)
    ledger.changed(task)
    _tell_kill(ledger, executor, task)


def on_task_due(ledger: Ledger, executor: Executor, task: Task) -> None:
    if ledger.is_due(task.force_at):
        task.force_at = None
        cause = f"the executor was killed: it did not end task {quoted(task.message.task_id.value)}"
        ledger.doom(executor, Verdict(pb.TASK_FAILED, cause, Status.REASON_EXECUTOR_TERMINATED), 0)
        ledger.force_if_due(executor)


def withdraw(ledger: Ledger, executor: Executor, task: Task, verdict: Verdict) -> None:
    """End a task that the executor has not seen, and the rest of its group."""
    for member in _group_of(executor, task):
        ledger.conclude(member, verdict)
    if executor.has_served or executor.tasks:
        ledger.instruct(Resize(executor.launch_id, held_by(executor)))
    else:
        shut_down(ledger, executor, verdict)  # or it would wait for its first task for ever


def _group_of(executor: Executor, task: Task) -> list[Task]:
    return [t for t in executor.tasks.values() if t.group == task.group] if task.group else [task]


def _deliver(ledger: Ledger, executor: Executor) -> None:
    if not executor.subscribed or executor.verdict:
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
            ledger.log(member, f"started in executor {quoted(subject(executor).id)}")
            ledger.changed(member)
        executor.has_served = True
        ledger.changed(executor)
        _tell(ledger, executor, event)


def _tell_kill(ledger: Ledger, executor: Executor, task: Task) -> None:
    event = Event(type=Event.KILL, kill=Event.Kill(task_id=task.message.task_id))
    event.kill.kill_policy.grace_period.nanoseconds = round(task.grace_seconds * 1e9)
    _tell(ledger, executor, event)


def _tell(ledger: Ledger, executor: Executor, event: Event) -> None:
    if executor.subscribed:
        ledger.instruct(TellExecutor(executor.launch_id, event))


# Its calls


def on_call(ledger: Ledger, executor: Executor, call: Call) -> None:
    if call.type == Call.SUBSCRIBE:
        _subscribe(ledger, executor, call.subscribe)
    elif call.type == Call.HEARTBEAT:
        pass
    elif not executor.has_subscribed:
        raise Denied("the executor is not subscribed; send SUBSCRIBE first")
    elif call.type == Call.UPDATE and call.HasField("update"):
        _check_status(executor, call.update.status)
        _take_update(ledger, executor, call.update.status)
    elif call.type == Call.MESSAGE and call.HasField("message"):
        if len(call.message.data) > limits.SANDBOX_FILES_BYTES:
            raise OverLimit(f"a message holds at most {limits.SANDBOX_FILES_BYTES >> 20} MiB")
        sent = link.Report.ExecutorMessage(launch_id=executor.launch_id, data=call.message.data)
        ledger.report(link.Report(executor_message=sent))
    else:
        raise Invalid("the call needs a known type, and the field that goes with that type")


def _subscribe(ledger: Ledger, executor: Executor, call: Call.Subscribe) -> None:
    for update in call.unacknowledged_updates:
        _check_status(executor, update.status, backlog=False)
    executor.subscribed = executor.has_subscribed = True
    executor.subscribe_by = None
    ledger.changed(executor)
    subscribed = Event.Subscribed(
        executor_info=executor.message.info,
        framework_info=executor.framework,
        agent_info=ledger.facts.info,
        container_id=pb.ContainerID(value=executor.launch_id),
    )
    _tell(ledger, executor, Event(type=Event.SUBSCRIBED, subscribed=subscribed))
    for update in call.unacknowledged_updates:
        _take_update(ledger, executor, update.status)
    _repeat_or_drop(ledger, executor, {info.task_id.value for info in call.unacknowledged_tasks})
    if executor.verdict:
        _tell(ledger, executor, Event(type=Event.SHUTDOWN))
    _deliver(ledger, executor)


def _repeat_or_drop(ledger: Ledger, executor: Executor, received: set[str]) -> None:
    """Make up for what was sent on a stream that broke. A launch is never sent twice."""
    lost = Verdict(
        pb.TASK_DROPPED, "the task never reached its executor", Status.REASON_AGENT_RESTARTED
    )
    for task in [task for task in executor.tasks.values() if task.undelivered is None]:
        if not task.sequence and task.message.task_id.value not in received:
            ledger.conclude(task, lost)
        elif task.verdict:
            _tell_kill(ledger, executor, task)


def _check_status(executor: Executor, status: Status, *, backlog: bool = True) -> None:
    if len(status.uuid) != _UUID_BYTES:
        raise Invalid(f"a status needs a uuid of {_UUID_BYTES} bytes")
    if status.state in (pb.TASK_STAGING, pb.TASK_UNREACHABLE, pb.TASK_UNKNOWN):
        raise Invalid(f"an executor cannot send {pb.TaskState.Name(status.state)}")
    if status.ByteSize() > 2 * limits.RESULT_BYTES:
        raise OverLimit(f"a status holds at most {2 * limits.RESULT_BYTES >> 20} MiB")
    task = _task_named(executor, status.task_id.value)
    if backlog and task and len(task.unacknowledged) >= _UPDATE_BACKLOG:
        raise Unavailable(f"the framework is {_UPDATE_BACKLOG} updates behind; send it again later")


def _take_update(ledger: Ledger, executor: Executor, sent: Status) -> None:
    """A repeat, or an update of a task that has ended, is acknowledged and goes no further."""
    task = _task_named(executor, sent.task_id.value)
    if task and sent.uuid not in task.recent_uuids:
        task.recent_uuids = [*task.recent_uuids[1 - _REMEMBERED_UUIDS :], sent.uuid]
        status = Status()
        status.CopyFrom(sent)
        status.source = Status.SOURCE_EXECUTOR
        if task.verdict and task.verdict.reason is not None and status.state == pb.TASK_KILLED:
            status.reason = task.verdict.reason
        ledger.update(task, status)
        if task.ended:
            ledger.instruct(Resize(executor.launch_id, held_by(executor)))
    acknowledged = Event.Acknowledged(task_id=sent.task_id, uuid=sent.uuid)
    _tell(ledger, executor, Event(type=Event.ACKNOWLEDGED, acknowledged=acknowledged))


def _task_named(executor: Executor, task_id: str) -> Task | None:
    delivered = (task for task in executor.tasks.values() if task.undelivered is None)
    return next((task for task in delivered if task.message.task_id.value == task_id), None)
