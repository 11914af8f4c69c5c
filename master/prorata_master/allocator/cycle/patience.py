"""When a hold lapses. Tasks with no time limit may never end, so it waits only so long for them."""

from __future__ import annotations

import math

from prorata_master.allocator.cycle.hold import Hold
from prorata_master.allocator.placement.openings import Opening
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.entities import Allocation

RATION = 0.05
"""The part of the cluster's time that rationed holds may leave idle."""
EXPECTED_RUNS = 3
"""A task is expected to end until it has run this many times as long as the longest recent one."""
LEAST_WASTE_SECONDS = 900
"""Without progress a hold may idle the whole cluster this long, or for its ration of its wait."""

_MOST_PATIENCE_SECONDS = 24 * 3600


def lapse_of(state: ClusterState, hold: Hold, chosen: list[Opening]) -> float:
    """When a hold with no known start ends, if no more of the `chosen` room comes free."""
    until = hold.progressed + hold.patience_seconds
    blockers = [each.blocker for each in chosen if each.blocker and each.at == math.inf]
    if blockers:
        until = max(until, _expected_until(state, hold, blockers))
    if hold.outranks and (blockers or not chosen):
        until = max(until, hold.progressed + _patience_of_a_priority(state, hold))
    return until


def _expected_until(state: ClusterState, hold: Hold, blockers: list[Allocation]) -> float:
    """For how long these tasks can be expected to end, going by those that have."""
    usage, passed_since = state.usage, hold.group.passed_since
    like_any = min(task.started for task in blockers) + EXPECTED_RUNS * usage.longest_run_seconds
    if not hold.idle_share:
        return like_any
    # Another role's long task is weak evidence, and worth only so much idling.
    waited = 0 if passed_since is None else hold.progressed - passed_since
    waste = max(LEAST_WASTE_SECONDS, RATION * waited)
    longest_of = usage.longest_run_ever_of if hold.outranks else usage.longest_run_of
    like_own = min(task.started + EXPECTED_RUNS * longest_of(task.client) for task in blockers)
    return max(like_own, min(like_any, hold.progressed + waste / hold.idle_share))


def _patience_of_a_priority(state: ClusterState, hold: Hold) -> float:
    """A priority is the user's word that the demand is worth waiting for the user's own tasks.

    So it needs no evidence that they end. It waits longest for a batch that keeps most of the room
    busy, and least for one task beside idle room, which may well be a service.
    """
    client, idle_part = hold.client, 1 - hold.least_missing / hold.group.demand.gang
    if hold.tasks:
        tasks = sum(alloc.client is client for agent in hold.tasks for alloc in agent.allocs)
        idle = hold.idle_share
    else:  # Quota that is kept idles the role, however small a part of the cluster that is.
        tasks, idle = len(client.allocs), idle_part
    if idle <= 0 or (tasks > 1 and idle_part <= 1 / 2):
        return _MOST_PATIENCE_SECONDS
    return min(LEAST_WASTE_SECONDS * max(tasks, 1) / idle, _MOST_PATIENCE_SECONDS)
