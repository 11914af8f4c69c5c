"""When running tasks will have left room for a waiting one."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from prorata_master.allocator.placement.placer import Placement, Placer
from prorata_master.allocator.state.entities import Allocation, Pool
from prorata_master.allocator.state.pools import cuttable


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

    If the room is for a role that `grows`, the tasks of roles that are owed are taken to stay.
    """
    state, shape, gang = placer.view.state, placer.group.shape, placer.group.demand.gang
    allocs = (alloc for pool in (agent, *state.pools.reached_by(agent)) for alloc in pool.allocs)
    # Of the tasks with no limit, the youngest are the likeliest to end.
    ending = sorted(
        (alloc for alloc in allocs if not (grows and state.usage.is_owed(alloc.client))),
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
    """When time limits leave room for one gang under its roles' limits. Infinity is unknown."""
    state, shape, gang = placer.view.state, placer.group.shape, placer.group.demand.gang
    ends = []
    for ceiling in placer.view.quota().ceilings(shape, placer.borrowing):
        short = shape[ceiling.name] * gang - ceiling.amount
        if short <= 0:
            continue
        if not state.timed_tasks or ceiling.role is state.tree.root or ceiling.rule == "burst":
            return math.inf
        clients = (client for role in ceiling.role.subtree() for client in role.clients.values())
        for alloc in sorted((a for client in clients for a in client.allocs), key=state.end_of):
            short -= alloc.charge.firm.get(ceiling.name, 0)
            short -= alloc.charge.revocable.get(ceiling.name, 0)
            if short <= 0:
                ends.append(state.end_of(alloc))
                break
        else:
            return math.inf
    return max(ends, default=math.inf)


def _by_pool(allocs: Iterable[Allocation]) -> dict[Pool, list[Allocation]]:
    pools: dict[Pool, list[Allocation]] = {}
    for alloc in allocs:
        pools.setdefault(alloc.pool, []).append(alloc)
    return pools
