"""Tasks that were sent ahead of time, each to start in the resources of the one that it follows.

A follower starts only as that task succeeds, within a moment of its own arrival, and while the
master is in touch. Otherwise it is returned. The master must hear of that before it hears of the
other's end, at which it would charge the follower.
"""

from prorata_agent.core.runs import Task, TerminalStatus
from prorata_agent.core.state import AgentState, Status
from prorata_core import limits
from prorata_core.wire import common_pb2 as pb

_RETURNED = TerminalStatus(
    pb.TASK_DROPPED,
    "it was sent ahead of time, and its turn did not come; launch it again",
    Status.REASON_TASK_RETURNED,
)


def line_up(state: AgentState, task: Task) -> None:
    leader = state.tasks.get(task.message.follows)
    if leader is None or leader.ended or leader.ending:
        give_back(state, task)
    else:
        leader.follower, task.start_by = task, state.now + limits.PREFETCH_SECONDS


def keep_follower(state: AgentState, task: Task, ending: TerminalStatus) -> Task | None:
    """Call it before `task` is concluded. Returns its follower, if that is to start."""
    went_well = ending.state == pb.TASK_FINISHED and not task.ending
    if task.follower and (not went_well or state.is_due(task.follower.start_by)):
        give_back(state, task.follower)
    return task.follower


def take_turn(state: AgentState, task: Task) -> None:
    """Its record must say so, since a new master learns from that what the task holds."""
    task.message.launched_at += state.now - task.held_since
    task.message.ClearField("follows")
    task.held_since, task.start_by = state.now, None
    state.changed(task)


def give_back(state: AgentState, task: Task, ending: TerminalStatus = _RETURNED) -> None:
    """End a task that waits, and return those that wait behind it."""
    if task.follower:
        give_back(state, task.follower)
    if leader := state.tasks.get(task.message.follows):
        leader.follower = None
    task.prepared = None
    state.conclude(task, ending)


def give_back_all(state: AgentState) -> None:
    for task in reversed(list(state.tasks.values())):
        if task.waits:
            give_back(state, task)
