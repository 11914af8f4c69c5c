"""When running tasks will have left room for a waiting one."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from prorata_master.allocator.placement.placer import Placement, Placer
from prorata_master.allocator.placement.quota import Ceiling
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.entities import Allocation, Pool, Role
from prorata_master.allocator.state.pools import cuttable

# Among more tasks than this, some end often enough for a hold to gather headroom without a start.
_MOST_TASKS_FORESEEN = 512


class Opening(NamedTuple):
    """Room for one more task on an agent."""

    at: float
    """The room is there now at minus infinity. At infinity it waits for a task with no limit."""
    missing: float
    """How much of the room is not free yet, in tasks."""
    blocker: Allocation | None
    """Of the tasks that it waits for, this is expected to end last."""
    agent: Pool


def openings_on(placer: Placer, agent: Pool, grows: bool = False) -> list[Opening]:
    """Up to a gang's worth, soonest first. Quota is left out.

    If the room is for a role that `grows`, the tasks of roles that are short are taken to stay.
    """
    state, shape, gang = placer.view.state, placer.group.shape, placer.group.demand.gang
    allocs = (alloc for pool in (agent, *state.pools.reached_by(agent)) for alloc in pool.allocs)
    # Of the tasks with no limit, the youngest are the likeliest to end.
    ending = sorted(
        (alloc for alloc in allocs if not (grows and state.usage.is_short(alloc.client))),
        key=lambda alloc: (state.end_of(alloc), -alloc.started),
    )

    @cache
    def fitting(ended: int) -> int:
        placement = placer.after(_by_pool(ending[:ended])).fit(agent, gang)
        return placement.tasks if isinstance(placement, Placement) else 0

    capacity = fitting(len(ending))
    if not capacity:
        return []
    free = [cuttable(available) for available in placer.reachable(agent).values()]
    ready = min(max(some.get(name, 0) for some in free) / shape[name] for name in shape)
    openings, ended = [], 0
    for task in range(1, capacity + 1):
        if fitting(ended) < task:
            ended = bisect_left(range(len(ending)), task, ended + 1, key=fitting)
        if ended:
            last = ending[ended - 1]
            openings.append(Opening(state.end_of(last), max(task - ready, 0), last, agent))
        else:
            openings.append(Opening(-math.inf, 0, None, agent))
    return openings


def quota_free_at(placer: Placer) -> float:
    """When time limits leave quota for one gang. Infinity is unknown."""
    state, shape, gang = placer.view.state, placer.group.shape, placer.group.demand.gang
    ends = []
    for ceiling in placer.view.quota().ceilings(shape, placer.borrowing):
        short = shape[ceiling.name] * gang - ceiling.amount
        if short <= 0:
            continue
        is_busy = ceiling.role is state.tree.root and len(state.allocs) > _MOST_TASKS_FORESEEN
        if not state.timed_tasks or is_busy or ceiling.rule == "burst":
            return math.inf
        for alloc, amount in _given_back(state, ceiling, placer.view.client.role):
            if (short := short - amount) <= 0:
                ends.append(state.end_of(alloc))
                break
        else:
            return math.inf
    return max(ends, default=math.inf)


def _given_back(
    state: ClusterState, ceiling: Ceiling, role: Role
) -> Iterator[tuple[Allocation, int]]:
    """How far each task's end raises the ceiling for `role`, soonest first.

    What another role frees within its guarantee is kept for that role.
    """
    name = ceiling.name
    clients = (client for node in ceiling.role.subtree() for client in node.clients.values())
    excess: dict[Role, int] = {}
    for alloc in sorted((a for client in clients for a in client.allocs), key=state.end_of):
        amount = alloc.charge.firm.get(name, 0)
        if ceiling.role is not state.tree.root:
            yield alloc, amount + alloc.charge.revocable.get(name, 0)
            continue
        for node in alloc.client.role.quota_ancestors:
            if node not in role.path:
                if node not in excess:
                    covered = node.consumed.get(name, 0) + node.need.get(name, 0)
                    excess[node] = covered - node.guarantee.get(name, 0)
                amount = min(amount, excess[node])
                excess[node] -= amount
        yield alloc, amount


def _by_pool(allocs: Iterable[Allocation]) -> dict[Pool, list[Allocation]]:
    pools: dict[Pool, list[Allocation]] = {}
    for alloc in allocs:
        pools.setdefault(alloc.pool, []).append(alloc)
    return pools
