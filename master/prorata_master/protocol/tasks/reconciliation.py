"""What a framework is told when it asks about its tasks."""

from itertools import repeat
from typing import NamedTuple

from prorata_core.pieces import Pieces
from prorata_core.states import TaskState
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.scheduler_pb2 import Call
from prorata_master.protocol.state.entities import Capability, Framework, GoneReason, Presence, Task
from prorata_master.protocol.state.state import State
from prorata_master.protocol.tasks import updates


class _Answer(NamedTuple):
    state: TaskState
    message: str


def reconcile(state: State, framework: Framework, call: Call.Reconcile) -> Pieces[None]:
    """Call it as the call arrives. The answers come later, for as long as its link lasts."""
    link, was_recovering = framework.link, state.recovering
    known = framework.tasks.keys() & (task.task_id.value for task in call.tasks)

    def is_answered(task_id: str, agent_id: str) -> bool:
        if task_id in framework.tasks:
            return True
        if task_id in known or not call.tasks:
            return False  # The framework has acknowledged its end meanwhile.
        # A framework takes this answer to mean that its last listing had every agent's tasks.
        return agent_id not in state.recovering_agents if agent_id else not was_recovering

    def listed() -> list[str]:
        """The SDK lists again and again until all agents are back, and needs only what is new."""
        if was_recovering and framework.can(Capability.EXACT_RECONCILIATION):
            return [i for i, task in framework.tasks.items() if task.reconciled_on != link]
        return [*framework.tasks]

    def answers() -> Pieces[None]:
        asked = ((task.task_id.value, task.agent_id.value) for task in call.tasks)
        for task_id, agent_id in asked if call.tasks else zip(listed(), repeat("")):
            if framework.link != link:
                return
            if is_answered(task_id, agent_id):
                tell_latest(state, framework, task_id, agent_id)
            yield

    return answers()


def tell_latest(state: State, framework: Framework, task_id: str, agent_id: str) -> None:
    """Send a task's latest state, or nothing while the answer could still change."""
    task, exact = framework.tasks.get(task_id), framework.can(Capability.EXACT_RECONCILIATION)
    if task and task.updates and exact:
        updates.send(state, framework, task.updates[0].status)
        return
    answer = _of_known_task(task) if task else _of_unknown_task(state, agent_id, exact=exact)
    if answer is None:
        return
    agent_id, reason = task.agent.id if task else agent_id, pb.TaskStatus.REASON_RECONCILIATION
    status = updates.master_status(state, task_id, agent_id, answer.state, reason, answer.message)
    if task:
        _copy_details(task.record, status)
        task.reconciled_on = framework.link
    if answer.state == pb.TASK_UNREACHABLE and (agent := state.agents.get(agent_id)):
        status.unreachable_time.nanoseconds = int((agent.lost_at or state.started_at) * 1e9)
        if task:
            updates.add_gone_at(state, task, status)
    updates.send(state, framework, status)


def _of_known_task(task: Task) -> _Answer | None:
    if task.updates:
        # The latest state would overtake the updates that are waiting.
        return _Answer(task.updates[0].status.state, "the state of its unacknowledged update")
    if task.agent.presence is Presence.RECOVERING:
        return None
    return _Answer(task.record.state, "its latest state")


def _of_unknown_task(state: State, agent_id: str, *, exact: bool) -> _Answer | None:
    agent = state.agents.get(agent_id)
    if agent and agent.presence is Presence.GONE:
        by_operator = agent.gone_reason in (GoneReason.REMOVED, GoneReason.DECLARED)
        return _Answer(
            pb.TASK_GONE_BY_OPERATOR if by_operator else pb.TASK_GONE, "its agent is gone"
        )
    suspects = [agent] if agent else [] if agent_id else state.agents.values()
    silent = {suspect.presence for suspect in suspects if not suspect.tasks_known}
    if Presence.RECOVERING in silent:
        return None
    if exact and Presence.UNREACHABLE in silent:
        return _Answer(pb.TASK_UNREACHABLE, "an agent that may have it is unreachable")
    if exact or agent is None:
        return _Answer(pb.TASK_UNKNOWN, "no agent is known to have this task")
    if agent.presence is Presence.UNREACHABLE:
        return _Answer(pb.TASK_UNREACHABLE, "its agent is unreachable")
    return _Answer(pb.TASK_GONE, "its agent does not have this task")


def _copy_details(record: pb.Task, status: pb.TaskStatus) -> None:
    if record.HasField("executor_id"):
        status.executor_id.CopyFrom(record.executor_id)
    if not record.statuses:
        return
    latest = record.statuses[-1]
    if latest.HasField("healthy"):
        status.healthy = latest.healthy
    if latest.HasField("labels"):
        status.labels.CopyFrom(latest.labels)
    if located := [each for each in record.statuses if each.HasField("container_status")]:
        status.container_status.CopyFrom(located[-1].container_status)
