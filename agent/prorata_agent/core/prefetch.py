"""Tasks that were sent ahead of time, each to start in the resources of the one that it follows.

A follower starts only as that task succeeds, within a moment of its own arrival, and while the
master is in touch. Otherwise it is returned. The master must hear of that before it hears of the
other's end, at which it would charge the follower.

The supervisor holds each follower, and starts it unasked. So one is returned only once it is sure
not to have started: the supervisor has given it up, or its leader has ended and not handed on.
"""

from prorata_agent.core.effects import Recall, Release
from prorata_agent.core.runs import Task, TerminalStatus
from prorata_agent.core.state import AgentState, Status
from prorata_core import limits
from prorata_core.wire import common_pb2 as pb

_RETURNED = TerminalStatus(
    pb.TASK_DROPPED,
    "it was sent ahead of time, and its turn did not come; launch it again",
    Status.REASON_TASK_RETURNED,
)


def line_up(state: AgentState, task: Task) -> bool:
    """Returns whether it has a leader to wait for. If not, it has been returned."""
    leader = state.tasks.get(task.message.follows)
    if leader is None or leader.ended or leader.ending:
        give_back(state, task)
        return False
    leader.follower, task.start_by = task, state.now + limits.PREFETCH_SECONDS
    return True


def unasked_until(task: Task, leader: Task) -> float:
    """Only the agent can tell whether a leader with a result or outputs has succeeded."""
    assert task.start_by is not None
    return 0.0 if leader.result_file or leader.kept_outputs else task.start_by


def release_or_return(state: AgentState, leader: Task, ending: TerminalStatus) -> None:
    """The leader has ended without handing on. Call this before it is concluded."""
    if follower := leader.follower:
        if _may_follow(state, follower, leader, ending):
            state.instruct(Release(follower.launch_id))
        else:
            give_back(state, follower)


def _may_follow(state: AgentState, task: Task, leader: Task, ending: TerminalStatus) -> bool:
    in_time = task.start_by is not None and state.now < task.start_by
    return in_time and ending.state == pb.TASK_FINISHED and not (leader.ending or task.ending)


def take_turn(state: AgentState, task: Task, at: float) -> None:
    """Its record must say so, since a new master learns from that what the task holds."""
    task.message.launched_at += at - task.held_since
    task.message.ClearField("follows")
    task.held_since, task.start_by = at, None
    state.changed(task)


def recall(state: AgentState, task: Task) -> None:
    """It is returned when the supervisor answers, unless its turn has come meanwhile."""
    if task.start_by is not None:
        task.start_by = None
        state.changed(task)
        state.instruct(Recall(task.launch_id))


def waiting(state: AgentState) -> list[Task]:
    """Each comes before the one that it follows."""
    return [task for task in reversed(state.tasks.values()) if task.waits]


def give_back(state: AgentState, task: Task, ending: TerminalStatus | None = None) -> None:
    """End a task that waits and cannot start any more, and return those that wait behind it."""
    if task.follower:
        give_back(state, task.follower)
    if leader := state.tasks.get(task.message.follows):
        leader.follower = None
    if task.ending and task.ending.state == pb.TASK_KILLED:
        ending = ending or task.ending.before_its_start()
    state.release_process(task)
    state.conclude(task, ending or _RETURNED)
