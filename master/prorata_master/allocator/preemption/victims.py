"""Choosing which borrowed work to end: that which loses the least."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from itertools import combinations, islice
from operator import attrgetter
from typing import NamedTuple

from prorata_core.resources import Quantities, Resources
from prorata_master.allocator.state.amounts import Amounts, dominant_share
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.entities import EMPTY, Allocation, Pool, Role

_COMBINATIONS_TRIED = 500
_LAUNCH_SECONDS = 1.0  # Even a task that has only just started has cost this much.


class Standing(NamedTuple):
    """How much a role values some of its borrowed work. It means nothing between roles."""

    promotable: bool
    priority: int


class Cost(NamedTuple):
    work: float = 0.0
    """Work is the dominant share of the cluster, times the seconds for which it was held."""
    kills: int = 0
    offers: int = 0


class Victim(NamedTuple):
    """A revocable task or offer, or a gang of them, which goes whole."""

    parts: tuple[Allocation, ...]
    """Each allocation on an agent is followed by those on external providers that go with it."""
    frees: Quantities
    cost: Cost
    protected_until: float
    """Its role's minimum run time ends then."""

    @property
    def main(self) -> Allocation:
        return self.parts[0]

    @property
    def role(self) -> Role:
        return self.main.client.role

    @property
    def holds(self) -> Quantities:
        return _drawn(self.parts)

    def within(self, pools: Sequence[Pool]) -> Victim:
        """The victim as these pools see it: a gang costs as much, and frees only a part."""
        here = [part for part in self.parts if part.pool in pools]
        return self if len(here) == len(self.parts) else self._replace(frees=_drawn(here))


def cost_of(victims: Iterable[Victim]) -> Cost:
    return Cost(*map(sum, zip(*(victim.cost for victim in victims), strict=True)))


def standing(alloc: Allocation) -> Standing:
    """An offer stands as the tasks that it was cut for."""
    if alloc.is_offer and (pending := alloc.client.backlog.by_id.get(alloc.grant.demand_id or "")):
        return Standing(pending.demand.revocable != "only", pending.demand.priority)
    return Standing(alloc.terms.promotable, alloc.terms.priority)


def gang_of(alloc: Allocation) -> Hashable:
    """What the allocation has in common with just those that stand or fall with it."""
    name = alloc.grant.bundle if alloc.is_offer else alloc.terms.gang_id
    return (alloc.client, name) if name else alloc


def with_pairs(state: ClusterState, alloc: Allocation) -> tuple[Allocation, ...]:
    return (alloc, *state.paired.get(alloc.grant, ()))


def borrowers(state: ClusterState, now: float) -> list[Victim]:
    """The revocable work that is not being preempted yet, cheapest first."""
    gangs: dict[Hashable, dict[Allocation, None]] = {}
    for loan in state.revocable:
        if loan not in state.preempting:
            main = state.allocs.get(loan.grant.paired_with or loan.grant, loan)
            gangs.setdefault(gang_of(main), {})[main] = None
    min_run_seconds = cache(attrgetter("min_run_seconds"))
    offers: list[Victim] = []
    tasks: dict[Role, list[Victim]] = {}
    for gang in reversed(gangs.values()):
        victim = _victim(state, [*gang], now, min_run_seconds)
        (offers if victim.main.is_offer else tasks.setdefault(victim.role, [])).append(victim)
    ranked = [victim for victims in tasks.values() for victim in _by_standing(victims)]
    return sorted([*offers, *ranked], key=lambda victim: victim.cost)


def _victim(
    state: ClusterState,
    gang: Sequence[Allocation],
    now: float,
    min_run_seconds: Callable[[Role], float],
) -> Victim:
    if len(gang) == 1 and gang[0].grant not in state.paired:  # Most are, and there are many.
        parts, frees, started = tuple(gang), gang[0].drawn.quantities, gang[0].started
    else:
        parts = tuple(part for member in gang for part in with_pairs(state, member))
        frees, started = _drawn(parts), max(task.started for task in gang)
    if gang[0].is_offer:
        return Victim(parts, frees, Cost(offers=len(gang)), now)
    seconds = max(now - started, 0) + _LAUNCH_SECONDS
    cost = Cost(dominant_share(frees.milli, state.order.total) * seconds, len(gang))
    return Victim(parts, frees, cost, started + min_run_seconds(gang[0].client.role))


def _by_standing(victims: Sequence[Victim]) -> list[Victim]:
    """Make each of a role's victims dearer than any that the role values less."""
    levels: dict[tuple[bool, int], list[Victim]] = {}
    for victim in victims:
        terms = victim.parts[0].terms
        levels.setdefault((terms.promotable, terms.priority), []).append(victim)
    ranked: list[Victim] = []
    below = 0.0
    for _, level in sorted(levels.items()):
        if below:
            level = [v._replace(cost=v.cost._replace(work=v.cost.work + below)) for v in level]
        below = max(victim.cost.work for victim in level)
        ranked += level
    return ranked


def _drawn(parts: Iterable[Allocation]) -> Quantities:
    return Quantities.sum(part.drawn.quantities for part in parts)


def freed_by(allocs: Iterable[Allocation]) -> dict[Pool, Resources]:
    freed: dict[Pool, Resources] = {}
    for alloc in allocs:
        freed[alloc.pool] = freed.get(alloc.pool, EMPTY) + alloc.drawn
    return freed


def parts_of(victims: Iterable[Victim]) -> list[Allocation]:
    return [part for victim in victims for part in victim.parts]


def cheapest(
    candidates: Sequence[Victim],
    shortfall: Callable[[Sequence[Victim]], Amounts],
    allowed: Callable[[Sequence[Victim]], bool] = lambda _: True,
) -> list[Victim] | None:
    """A set of `candidates`, which come cheapest first, that leaves no shortfall.

    This is set cover, so it is greedy, and then tries a bounded number of other sets.
    """
    wanted = shortfall(())
    if not wanted:
        return []
    useful = [victim for victim in candidates if _coverage(victim, wanted)]
    # One that is enough by its amounts is tried without a look at all of them together.
    may_do = useful and (Quantities(wanted) <= useful[0].frees or not shortfall(useful))
    chosen = _greedy(useful, shortfall, allowed) if may_do else None
    if chosen is None:
        return None
    chosen = _without_needless(chosen, shortfall)
    offers = [victim for victim in useful if victim.main.is_offer]
    tasks = useful[len(offers) :]
    sizes = range(1, sum(not victim.main.is_offer for victim in chosen) + 1)
    rest = Quantities(wanted) - Quantities.sum(offer.frees for offer in offers)
    best = cost_of(chosen)
    tasks = [victim for victim in tasks if victim.cost.work <= best.work]
    if not offers and best[:2] <= useful[0].cost[:2]:
        return chosen  # No set costs less than the cheapest candidate.
    for some in islice((c for n in sizes for c in combinations(tasks, n)), _COMBINATIONS_TRIED):
        if cost_of(some)[:2] < best[:2] and rest <= Quantities.sum(v.frees for v in some):
            other = [*offers, *some]
            if not shortfall(other) and allowed(other := _without_needless(other, shortfall)):
                chosen, best = other, cost_of(other)
    return chosen


def _without_needless(
    chosen: Sequence[Victim], shortfall: Callable[[Sequence[Victim]], Amounts]
) -> list[Victim]:
    kept = list(chosen)
    for victim in sorted(chosen, key=lambda victim: victim.cost, reverse=True):
        others = [other for other in kept if other is not victim]
        if not shortfall(others):
            kept = others
    return kept


def _greedy(
    candidates: Sequence[Victim],
    shortfall: Callable[[Sequence[Victim]], Amounts],
    allowed: Callable[[Sequence[Victim]], bool],
) -> list[Victim] | None:
    chosen: list[Victim] = []
    left = list(candidates)
    while wanted := shortfall(chosen):
        left = [victim for victim in left if _coverage(victim, wanted)]
        by_use = sorted(left, key=lambda v: _price(v, _coverage(v, wanted)))
        best = next((victim for victim in by_use if allowed([*chosen, victim])), None)
        if best is None:
            return None
        chosen.append(best)
        left.remove(best)
    return chosen


def _price(victim: Victim, coverage: float) -> tuple[float, float]:
    return victim.cost.work / coverage, -coverage


def _coverage(victim: Victim, wanted: Amounts) -> float:
    return sum(min(victim.frees[name] / amount, 1.0) for name, amount in wanted.items())
