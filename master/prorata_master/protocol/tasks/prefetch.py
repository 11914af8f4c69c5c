"""Sending an agent brief tasks ahead of time, so that a slot does not idle between them.

An offer may take a chain of tasks for each that it has room for. Only the first is charged. As each
succeeds, the next takes over its resources, and after the last they go back to the allocator. The
agent returns a follower that it cannot start within `limits.PREFETCH_SECONDS`, so a chain puts off
the allocator's next choice no more than a task would that ran for so much longer.
"""

from collections.abc import Hashable

from prorata_core import limits
from prorata_core.wire import common_pb2 as pb
from prorata_master.protocol.accounting import ledger
from prorata_master.protocol.state.entities import Chain, Offer, Pace, Task
from prorata_master.protocol.state.state import State

_GROWTH = 4


def launched(state: State, task: Task, offer: Offer, leader: Task | None) -> None:
    """`task` is a command, launched for a demand that allows prefetching."""
    if leader:
        assert leader.chain
        task.chain = Chain(leader.chain.workload, leader.chain.began_at, leader.chain.length + 1)
        leader.follower = task
        task.record.follows, task.record.prefetched_at = leader.record.launch_id, state.now
    else:
        task.chain = Chain(offer.workload, task.record.launched_at, 1)


def count_followers(state: State, offer: Offer, followers: int) -> None:
    """Call it once all tasks of the accept have been launched."""
    if followers:
        state.allocator.count_launches(offer.grant, followers)
        state.counters["tasks_prefetched"] += followers


def ended(state: State, task: Task, status: pb.TaskStatus) -> Task | None:
    """Returns the follower that has taken over its resources, if one has."""
    follower, task.follower = task.follower, None
    if task.record.follows or task.chain is None:
        return None
    ended_at = task.record.launched_at + status.used.held_seconds
    if status.state != pb.TASK_FINISHED:
        task.agent.paces.pop(task.chain.workload, None)
    elif follower and follower.record.follows and not follower.ended:
        take_turn(follower, ended_at)
        ledger.open_task(state, follower)
        return follower
    else:
        _learn(state, task.agent.paces, task.chain, ended_at)
    return None


def take_turn(task: Task, at: float) -> None:
    task.record.ClearField("follows")
    task.record.launched_at = at


def _learn(state: State, paces: dict[Hashable, Pace], chain: Chain, ended_at: float) -> None:
    """The next chain is to take half of the time that it may, at this one's pace on its agent."""
    seconds = max(ended_at - chain.began_at, 1e-6)
    length = int(chain.length * limits.PREFETCH_SECONDS / 2 / seconds)
    followers = min(length, _GROWTH * chain.length, limits.CHAIN_LENGTH) - 1
    paces.pop(chain.workload, None)
    while paces and next(iter(paces.values())).until < state.steady:
        del paces[next(iter(paces))]
    if followers > 0:
        paces[chain.workload] = Pace(followers, state.steady + limits.PREFETCH_SECONDS)
