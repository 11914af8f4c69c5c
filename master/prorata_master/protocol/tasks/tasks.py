"""A task after its launch: its states and its killing."""

from functools import partial

from prorata_core import limits
from prorata_core.records import Record
from prorata_core.resources.messages import resources_from_wire
from prorata_core.states import (
    TERMINAL_TASK_STATES,
    Reporter,
    TaskState,
    check_reported,
    lease_expiry_message,
    transition,
)
from prorata_core.wire import agent_link_pb2
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.agent_link_pb2 import Order
from prorata_core.wire.scheduler_pb2 import Call, Event
from prorata_master.protocol.accounting import ledger
from prorata_master.protocol.resources import allocations
from prorata_master.protocol.state.checks import checked_seconds
from prorata_master.protocol.state.entities import (
    Agent,
    Capability,
    EndedTask,
    Framework,
    PendingUpdate,
    Task,
)
from prorata_master.protocol.state.state import State
from prorata_master.protocol.tasks import (
    demotions,
    prefetch,
    promotions,
    quarantine,
    reconciliation,
    updates,
)
from prorata_master.protocol.tasks.updates import Reason

_Status = pb.TaskStatus

_KILLS_PER_BATCH = 200


def add(state: State, task: Task) -> None:
    agent = task.agent
    if agent.promoted or agent.demoted:
        promotions.apply_to_task(task)
        demotions.apply_to_task(task)
    agent.tasks[task.record.launch_id] = task
    if task.framework:
        task.framework.tasks[task.id] = task
    if state.watchers:
        state.publish("task_added", lambda: {"task": task.record}, _owner(state, task))


def restore(state: State, _launch_id: str, record: Record) -> None:
    message = pb.Task.FromString(record["task"])
    agent = state.agents[message.agent_id.value]
    framework = state.frameworks.get(message.framework_id.value)
    if framework and message.task_id.value in framework.tasks:
        framework = None
    task = Task(message, resources_from_wire(message.resources), agent, framework, stored=True)
    add(state, task)
    if task.ended:
        updates.enqueue(state, task, PendingUpdate(0, message.statuses[-1]))
    else:
        allocations.record_task(state, task)


def apply_update(state: State, agent: Agent, update: agent_link_pb2.Update) -> None:
    """An update from the task's agent, perhaps not for the first time."""
    check_reported(update.status.state, Reporter.AGENT)
    task = agent.tasks.get(update.launch_id)
    if task is None:
        updates.acknowledge_to_agent(state, agent, update.launch_id, update.sequence)
        return
    is_news = update.sequence > task.sequence and not task.ended
    task.sequence = max(task.sequence, update.sequence)
    if is_news:
        _record(state, task, update.status, Reporter.EXECUTOR)
    elif update.status.state in TERMINAL_TASK_STATES:
        ledger.end_task(state, agent, task.record, task.resources, update.status)
    hidden = update.status.state == pb.TASK_KILLING and not (
        task.framework and task.framework.can(Capability.TASK_KILLING_STATE)
    )
    if is_news and not hidden:
        updates.enqueue(state, task, PendingUpdate(update.sequence, update.status))
    else:
        updates.skip(state, task, update.sequence)


def set_state(state: State, task: Task, new_state: TaskState, reason: Reason, message: str) -> None:
    """A change of state that the master, not the agent, has decided on."""
    if task.ended:
        return
    status = updates.master_status(state, task.id, task.agent.id, new_state, reason, message)
    status.uuid = state.new_uuid()
    if task.record.HasField("executor_id"):
        status.executor_id.CopyFrom(task.record.executor_id)
    if new_state == pb.TASK_UNREACHABLE:
        status.unreachable_time.nanoseconds = int(state.now * 1e9)
        updates.add_gone_at(state, task, status)
    was_unreachable = task.record.state == pb.TASK_UNREACHABLE
    _record(state, task, status, Reporter.MASTER)
    aware = task.framework and task.framework.can(Capability.PARTITION_AWARE)
    if was_unreachable and task.ended and not aware:
        updates.skip(state, task, 0)  # it has had its TASK_LOST
    else:
        updates.enqueue(state, task, PendingUpdate(0, status))


def expire(state: State, task: Task) -> None:
    """Its lease has run out. Nobody else could repeat that, so it is stored until acknowledged."""
    why = lease_expiry_message(task.record.lease_seconds)
    set_state(state, task, pb.TASK_GONE, _Status.REASON_LEASE_EXPIRED, why)
    if task.updates:
        allocations.store(state, task)


def kill(
    state: State,
    task: Task,
    message: str,
    *,
    reason: "Reason | None" = None,
    grace_seconds: float | None = None,
    max_grace_seconds: float | None = None,
) -> None:
    """Order the kill now or, if the task's agent is away, as soon as it is back."""
    if not task.ended:
        task.kill = Order.Kill(
            launch_id=task.record.launch_id,
            grace_seconds=grace_seconds,
            max_grace_seconds=max_grace_seconds,
            reason=reason,
            message=message,
        )
        state.order(task.agent, Order(kill=task.kill))


def orphan(state: State, task: Task, why: str) -> None:
    """Kill a task and tell no framework. Its resources stay allocated until it has ended."""
    kill(state, task, why, reason=_Status.REASON_FRAMEWORK_REMOVED)
    updates.abandon(state, task)


def orphan_all(state: State, framework: Framework, why: str) -> None:
    """It loses them at once. The orders to kill them go out in batches, over the next turns."""

    def kill_batch(batch: list[Task]) -> None:
        for task in batch:
            if not task.ended:
                orphan(state, task, why)

    live = []
    for task in list(framework.tasks.values()):
        if task.ended:
            updates.abandon(state, task)
        else:
            updates.disown(state, task)
            live.append(task)
    for first in range(0, len(live), _KILLS_PER_BATCH):
        batch = live[first : first + _KILLS_PER_BATCH]
        state.after(0, ("orphans", batch[0]), partial(kill_batch, batch))


def preempt(state: State, task: Task, grace_seconds: float, why: str) -> None:
    """Give notice of a preemption to the framework and, by SIGTERM, to the task."""
    notice = Event.Preemption(
        task_id=task.record.task_id, deadline=state.now + grace_seconds, reason=why
    )
    state.tell(task.framework, Event(type=Event.PREEMPTION, preemption=notice))
    kill(state, task, why, reason=_Status.REASON_CONTAINER_PREEMPTED, grace_seconds=grace_seconds)
    state.counters["tasks_preempted"] += 1
    state.log(f"task {task.id} of {task.record.framework_id.value} is preempted: {why}")


def kill_on_request(state: State, framework: Framework, call: Call.Kill) -> None:
    grace_seconds = None
    if call.kill_policy.HasField("grace_period"):
        grace_seconds = checked_seconds(call.kill_policy.grace_period, "the grace period")
    task = framework.tasks.get(call.task_id.value)
    if task:
        kill(state, task, "killed by its framework", grace_seconds=grace_seconds)
    if task is None or task.record.state == pb.TASK_UNREACHABLE:
        reconciliation.tell_latest(state, framework, call.task_id.value, call.agent_id.value)


def _record(state: State, task: Task, status: pb.TaskStatus, by: Reporter) -> None:
    record = task.record
    transition(record, status.state, by)
    for index, earlier in enumerate(record.statuses):
        if earlier.state == status.state:
            del record.statuses[index]
            break
    latest = record.statuses.add()
    latest.CopyFrom(status)
    latest.ClearField("data")

    name = pb.TaskState.Name(status.state)
    detail = f": {status.message[:200]!r}" if status.message else ""
    state.log(f"task {task.id} of {record.framework_id.value} is {name}{detail}")
    owner = _owner(state, task)
    if task.ended:
        ledger.end_task(state, task.agent, record, task.resources, status)
        if follower := prefetch.ended(state, task, status):
            allocations.pass_on(state, task, follower)
        else:
            allocations.release_task(state, task)
        state.end_task_token(record.principal, record.launch_id)
        state.counters[name.lower()] += 1
        state.completed_tasks.put(EndedTask(_for_history(task, status), owner), 1, record.principal)
        state.completed_tasks.trim(limits.COMPLETED_TASKS)
    quarantine.heard(state, task, status)
    state.publish(
        "task_updated",
        lambda: {"framework_id": record.framework_id, "state": record.state, "status": latest},
        owner,
    )


def _for_history(task: Task, last: pb.TaskStatus) -> pb.Task:
    """A message holds the memory of all that it has ever had in it, and a copy does not."""
    if task.chain and task.sequence == 1 and not last.data:
        return task.record  # It is as this master launched it, with its end.
    return pb.Task.FromString(task.record.SerializeToString())


def _owner(state: State, task: Task) -> str:
    """The principal of the task's framework. Only operators see a task that has none."""
    framework = task.framework or state.frameworks.get(task.record.framework_id.value)
    return framework.principal.name if framework else ""
