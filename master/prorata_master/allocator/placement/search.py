"""Where a group's next tasks go: the best agents that fit, within the demand's labels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from heapq import heappop, heapreplace
from itertools import chain

from prorata_master.allocator.placement.placer import Placement, Placer
from prorata_master.allocator.placement.quota import most_ever, within
from prorata_master.allocator.placement.scoring import strands
from prorata_master.allocator.state.entities import Pool

Found = tuple[Placer, list[Placement]]

_PARTS_OF_A_STRANDING_BATCH = 8
_MOST_COUNTED = 10_000


def place(placer: Placer, agents: Iterable[Pool], most: int = 1) -> list[Placement]:
    """One whole gang, or up to `most` single tasks on one agent. `agents` come best first."""
    demand = placer.group.demand
    if demand.spread and not placer.empty:
        return _spread(placer, [*agents])
    if demand.gang > 1:
        return _within_one_value(placer, agents) if demand.same else _gang(placer, agents)
    if demand.same and placer.settles_value():
        agents = chain.from_iterable(_best_values(placer, agents))
    for agent in agents:
        if isinstance(placement := placer.fit(agent, most), Placement):
            return [_without_stranding(placer, placement) if placement.tasks > 1 else placement]
    return []


def place_again(placer: Placer, most: int) -> Placement | None:
    """A shortcut for a placer that has just placed: try the best vacancy, if it is still known."""
    index = placer.view.state.pools.index
    index.refresh()
    if vacancy := index.best_for.get(placer.group.demand.shape):
        placement = placer.fit(next(iter(vacancy.agents)), most)
        if isinstance(placement, Placement):
            return placement
    return None


def can_place_again(placer: Placer) -> bool:
    """Whether a placer stays true after its offer has been made, having no quota to count down."""
    demand, state = placer.group.demand, placer.view.state
    counts = placer.borrowing or placer.view.client.role.quota_ancestors or state.tree.root.need
    return not (counts or demand.gang > 1 or demand.same or demand.spread or demand.volumes)


def could_ever_start(placer: Placer) -> bool:
    """Whether quota and the agents would allow one gang if nothing were running."""
    group, view = placer.group, placer.view
    most = most_ever(view.state.tree, view.client.role, group.shape, placer.borrowing)
    allowed = within(group.shape, most, group.demand.gang) or placer.has_reservations()
    return allowed and could_ever_fit(placer)


def could_ever_fit(placer: Placer) -> bool:
    """Whether one gang would fit if nothing were running."""
    group, state = placer.group, placer.view.state
    known = group.feasible.get(placer.borrowing)
    if known is None or known[0] != state.pools.layout:
        ideal, total, gang = placer.on_empty_cluster(), state.order.total, group.demand.gang
        enough = all(n * gang <= total.get(name, n * gang) for name, n in group.shape.items())
        fits = enough and bool(place(ideal, ideal.candidates(gang)))
        known = group.feasible[placer.borrowing] = state.pools.layout, fits
    return known[1]


def by_value(agents: Iterable[Pool], label: str) -> dict[str, list[Pool]]:
    values: dict[str, list[Pool]] = {}
    for agent in agents:
        if (value := agent.label(label)) is not None:
            values.setdefault(value, []).append(agent)
    return values


def _gang(placer: Placer, agents: Iterable[Pool]) -> list[Placement]:
    gang = placer.group.demand.gang
    placements = placer.fill(agents, gang)
    return placements if sum(placement.tasks for placement in placements) == gang else []


def _within_one_value(placer: Placer, agents: Iterable[Pool]) -> list[Placement]:
    for some in _best_values(placer, agents):
        if placements := _gang(placer.restarted(), some):
            return placements
    return []


def _best_values(placer: Placer, agents: Iterable[Pool]) -> list[list[Pool]]:
    """The agents of each value of `same`. A job's later tasks must follow its first.

    So the value with room for most of them comes first, and of equals the one with the fewest
    agents, to keep large ones whole.
    """
    group = placer.group
    values = sorted(by_value(agents, group.demand.same).values(), key=len)
    if placer.settles_value() and (wanted := group.backlog(_MOST_COUNTED)) > group.demand.gang:
        values.sort(key=lambda some: -sum(p.tasks for p in placer.restarted().fill(some, wanted)))
    return values


def _spread(placer: Placer, agents: list[Pool]) -> list[Placement]:
    """Each task goes to the value that has the fewest of its job, and there to the best agent."""
    demand = placer.group.demand
    counts: Counter[str | None] = Counter()
    for agent, tasks in placer.view.client.jobs.get(demand.job, {}).items():
        counts[agent.label(demand.spread)] += tasks
    values = enumerate(by_value(agents, demand.spread).items())
    heap = sorted((counts[value], order, some[::-1]) for order, (value, some) in values)
    placements: list[Placement] = []
    while heap and len(placements) < demand.gang:
        tasks, order, left = heap[0]
        if isinstance(placement := placer.fit(left[-1], 1), Placement):
            placer.take(placement)
            placements.append(placement)
            heapreplace(heap, (tasks + 1, order, left))
        else:
            left.pop()
            if not left:
                heappop(heap)
    return placements if len(placements) == demand.gang else []


def _without_stranding(placer: Placer, placement: Placement) -> Placement:
    """Cut a batch short where its later tasks might do less harm on another agent."""
    state, shape, tasks = placer.view.state, placer.group.shape, placement.tasks
    vacancy = placer.vacancy(placement.agent)
    least = max(tasks // _PARTS_OF_A_STRANDING_BATCH, 1)
    while tasks > least and strands(state, vacancy, shape, tasks):
        tasks //= 2
    fewer = placement if tasks == placement.tasks else placer.fit(placement.agent, tasks)
    return fewer if isinstance(fewer, Placement) else placement
