"""Delivering a task's updates: at least once, in order, each until it is acknowledged."""

from functools import partial
from itertools import islice
from typing import TypeAlias

from prorata_core import limits
from prorata_core.states import PARTITION_AWARE_STATES, TaskState
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.scheduler_pb2 import Call, Event
from prorata_master.protocol.accounting import ledger
from prorata_master.protocol.resources import allocations
from prorata_master.protocol.state.entities import Agent, Capability, Framework, PendingUpdate, Task
from prorata_master.protocol.state.state import State
from prorata_master.protocol.tasks import demotions, promotions

Reason: TypeAlias = "pb.TaskStatus.Reason.ValueType"

_BY_MASTER = pb.TaskStatus.SOURCE_MASTER


def master_status(
    state: State,
    task_id: str,
    agent_id: str,
    task_state: TaskState,
    reason: Reason,
    message: str,
) -> pb.TaskStatus:
    status = pb.TaskStatus()
    status.task_id.value, status.state, status.timestamp = task_id, task_state, state.now
    status.source, status.reason, status.message = _BY_MASTER, reason, message
    if agent_id:
        status.agent_id.value = agent_id
    return status


def add_gone_at(state: State, task: Task, status: pb.TaskStatus) -> None:
    if task.gone_at is not None:
        status.gone_at = state.to_wall_clock(task.gone_at)


def send(state: State, framework: Framework, status: pb.TaskStatus) -> None:
    """Send a status once, in the states that the framework knows."""
    event = Event(type=Event.UPDATE)
    event.update.status.CopyFrom(status)
    if status.state in PARTITION_AWARE_STATES and not framework.can(Capability.PARTITION_AWARE):
        event.update.status.state = pb.TASK_LOST
    elif status.state == pb.TASK_KILLING and not framework.can(Capability.TASK_KILLING_STATE):
        event.update.status.state = pb.TASK_RUNNING
    state.tell(framework, event)


def enqueue(state: State, task: Task, update: PendingUpdate) -> None:
    """Queue an update behind those that the framework has not acknowledged."""
    if task.framework is None:
        _settle(state, task, update.sequence)
        return
    if len(task.updates) >= limits.UPDATES_PER_TASK:
        del task.updates[1]  # the first may be on its way, and the latest matter most
    task.updates.append(update)
    _send_unsent(state, task)


def skip(state: State, task: Task, sequence: int) -> None:
    """An update that is not for the framework. If others wait, their acknowledgements cover it."""
    if not task.updates:
        _settle(state, task, sequence)


def deliver(state: State, task: Task) -> None:
    """Send a task's unacknowledged updates again, from the oldest."""
    for update in task.updates:
        update.sent = False
    _send_unsent(state, task)


def _send_unsent(state: State, task: Task) -> None:
    """A framework that is away gets its updates when it returns."""
    framework = task.framework
    if framework is None or framework.link is None:
        return
    window = None if framework.can(Capability.PIPELINED_UPDATES) else 1
    for update in islice(task.updates, window):
        if not update.sent:
            update.sent = True
            send(state, framework, update.status)
            if update is task.updates[0]:
                state.retry_later(task, partial(deliver, state, task))


def acknowledge(state: State, framework: Framework, call: Call.Acknowledge) -> None:
    """An acknowledgement that is late or repeated changes nothing."""
    task = framework.tasks.get(call.task_id.value)
    if task is None or not task.updates or task.updates[0].status.uuid != call.uuid:
        return
    sequence = task.updates.pop(0).sequence
    task.retry_seconds = 0
    if task.updates:
        acknowledge_to_agent(state, task.agent, task.record.launch_id, sequence)
        _send_unsent(state, task)
    else:
        _settle(state, task, task.sequence)


def abandon(state: State, task: Task) -> None:
    """Nobody is to hear of this task again."""
    disown(state, task)
    _settle(state, task, task.sequence)


def disown(state: State, task: Task) -> None:
    """The part of `abandon` that says nothing to the agent."""
    if task.framework:
        del task.framework.tasks[task.id]
        task.framework = None
    task.updates.clear()
    state.timers.cancel(task)


def _settle(state: State, task: Task, sequence: int) -> None:
    """Nothing is left to deliver. Forget the task if it has ended."""
    state.timers.cancel(task)
    agent, launch_id = task.agent, task.record.launch_id
    acknowledge_to_agent(state, agent, launch_id, sequence)
    if task.ended:
        allocations.erase(state, task)
        if agent.tasks.get(launch_id) is task:
            del agent.tasks[launch_id]
            agent.completed_launches.append(launch_id)
            if agent.demoted or agent.promoted:
                demotions.forget(state, agent, [launch_id])
                promotions.forget(state, agent, [launch_id])
        if task.framework:
            del task.framework.tasks[task.id]


def acknowledge_to_agent(state: State, agent: Agent, launch_id: str, sequence: int) -> None:
    if launch_id in state.unerased:
        state.unerased[launch_id] = agent, max(sequence, state.unerased[launch_id][1])
    elif sequence and not ledger.holds_back(state, agent, launch_id, sequence):
        state.acknowledge(agent, launch_id, sequence)


def release_acknowledgements(state: State) -> None:
    """Once the store works again, agents may forget the tasks that it has been rid of."""
    if not state.store_failure:
        held, state.unerased = state.unerased, {}
        for launch_id, (agent, sequence) in held.items():
            acknowledge_to_agent(state, agent, launch_id, sequence)
