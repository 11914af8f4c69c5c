"""Squaring what the master knows with what an agent says when it registers."""

from dataclasses import dataclass

from prorata_core.resources import Resources
from prorata_core.resources.messages import resources_from_wire
from prorata_core.roles import check_role
from prorata_core.states import TERMINAL_TASK_STATES, Reporter, check_reported
from prorata_core.wire import agent_link_pb2
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.agent_link_pb2 import Order, Report
from prorata_master.protocol.accounting import ledger
from prorata_master.protocol.resources import allocations
from prorata_master.protocol.state.entities import Agent, Framework, Task
from prorata_master.protocol.state.state import State
from prorata_master.protocol.tasks import (
    demotions,
    executors,
    prefetch,
    promotions,
    tasks,
    time_limits,
    updates,
)

KnownTask = Report.Register.KnownTask
_Status = pb.TaskStatus


@dataclass(frozen=True, slots=True)
class Reported:
    """The tasks and executors that an agent reports, by launch id."""

    tasks: dict[str, tuple[KnownTask, Resources]]
    executors: dict[str, tuple[agent_link_pb2.Executor, Resources]]


def read(report: Report.Register) -> Reported:
    """Check the whole registration before any of it changes the master's state."""
    reported, states = Reported({}, {}), set()
    for known in report.tasks:
        task = known.task
        check_role(task.role)
        reported.tasks[task.launch_id] = known, resources_from_wire(task.resources)
        if task.state != pb.TASK_STAGING:
            states.add(task.state)
        for update in known.unacknowledged:
            states.add(update.status.state)
    for each in sorted(states):
        check_reported(each, Reporter.AGENT)
    for record in report.executors:
        check_role(record.role)
        reported.executors[record.launch_id] = record, resources_from_wire(record.info.resources)
    return reported


def adopt(state: State, agent: Agent, reported: Reported) -> None:
    for task in list(agent.tasks.values()):
        if task.record.launch_id not in reported.tasks:
            _mark_missing(state, task)
    ledger.end_missing(state, agent, reported.tasks.keys() | reported.executors.keys())
    for launch_id, (known, resources) in reported.tasks.items():
        settled = launch_id in agent.completed_launches or launch_id in state.ledger.held
        if settled and launch_id not in agent.tasks and known.task.state in TERMINAL_TASK_STATES:
            for update in known.unacknowledged[-1:]:  # The master may only have estimated its end.
                ledger.end_task(state, agent, known.task, resources, update.status)
            updates.acknowledge_to_agent(state, agent, launch_id, known.sequence)
            continue
        task = agent.tasks.get(launch_id) or _add_task(state, agent, known, resources)
        _catch_up(state, task, known)
    for launch_id in [i for i in agent.executors if i not in reported.executors]:
        executors.ended(state, agent, Report.ExecutorEnded(launch_id=launch_id))
    for launch_id, (record, resources) in reported.executors.items():
        executor = agent.executors.get(launch_id)
        if executor is None:
            framework = state.frameworks.get(record.info.framework_id.value)
            if framework and (agent.id, record.info.executor_id.value) in framework.executors:
                framework = None
            executor = executors.add(state, agent, framework, record, resources)
        if executor.framework is None:
            executors.shut_down(state, executor)
    if agent.demoted or agent.promoted:
        ended = agent.demoted.keys() - agent.tasks.keys() - agent.executors.keys()
        demotions.forget(state, agent, sorted(ended))
        promotions.forget(state, agent, agent.promoted - agent.tasks.keys())


def _mark_missing(state: State, task: Task) -> None:
    if task.sequence or any(status.state == pb.TASK_RUNNING for status in task.record.statuses):
        why = "its agent came back without it"
        tasks.set_state(state, task, pb.TASK_GONE, _Status.REASON_AGENT_RESTARTED, why)
    else:
        why = "the launch never reached its agent"
        tasks.set_state(state, task, pb.TASK_DROPPED, _Status.REASON_AGENT_DISCONNECTED, why)


def _add_task(state: State, agent: Agent, known: KnownTask, resources: Resources) -> Task:
    """Add the task as it was before its unacknowledged updates, which are applied next."""
    record = pb.Task.FromString(known.task.SerializeToString())
    waiting = known.unacknowledged
    if waiting or record.state in TERMINAL_TASK_STATES:
        record.state = pb.TASK_STAGING
    heard = waiting[0].sequence - 1 if waiting else known.sequence
    task = Task(record, resources, agent, _framework_of(state, agent, record), sequence=heard)
    tasks.add(state, task)
    return task


def _framework_of(state: State, agent: Agent, record: pb.Task) -> Framework | None:
    """The framework that is to hear of a task which the master did not know."""
    framework = state.frameworks.get(record.framework_id.value)
    if framework is None or record.launch_id in agent.orphaned:
        return None
    if namesake := framework.tasks.get(record.task_id.value):
        # A framework reuses an id only when it has given up on the earlier launch.
        if namesake.record.launched_at >= record.launched_at:
            return None
        tasks.orphan(state, namesake, "its id has been used again")
    return framework


def _catch_up(state: State, task: Task, known: KnownTask) -> None:
    theirs, waiting = known.task, known.unacknowledged
    alive = theirs.state not in TERMINAL_TASK_STATES
    if task.record.follows and not theirs.follows:
        prefetch.take_turn(task, theirs.launched_at)
    if task.ended and alive:
        # It was declared gone, but it is here and has to be counted until it has been killed.
        task = _revive_as_orphan(state, task, known)
    if alive:
        ledger.open_task(state, task)
        allocations.record_task(state, task)
        if task.record.duration_seconds != theirs.duration_seconds:
            time_limits.tell_agent(state, task)
    if waiting:
        for update in waiting:
            tasks.apply_update(state, task.agent, update)
    else:
        task.sequence = max(task.sequence, known.sequence)
    ours = task.record.state
    if ours != theirs.state and ours in (pb.TASK_UNREACHABLE, pb.TASK_STAGING):
        reason = _Status.REASON_AGENT_REREGISTERED
        tasks.set_state(state, task, theirs.state, reason, "its agent is back")
    if task.framework is None and task.record.launch_id in task.agent.orphaned:
        # Another attempt may be running already, so this one gets no grace.
        tasks.kill(state, task, "it has been reported gone", grace_seconds=0)
    elif task.framework is None:
        tasks.orphan(state, task, "nobody owns it any more")
    elif task.kill and not task.ended:
        state.order(task.agent, Order(kill=task.kill))


def _revive_as_orphan(state: State, ended: Task, known: KnownTask) -> Task:
    """`ended` stays with its framework until that has acknowledged the end."""
    record = pb.Task.FromString(known.task.SerializeToString())
    task = Task(record, ended.resources, ended.agent, None, sequence=known.sequence)
    ended.sequence = 0
    tasks.add(state, task)
    return task
