"""Choosing which borrowed work to end: the fewest, then the lowest priority, then the youngest."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import combinations, islice
from typing import NamedTuple

from prorata_core.resources import Quantities, Resources
from prorata_master.allocator.state.amounts import Amounts
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.entities import EMPTY, Allocation, Pool

_COMBINATIONS_TRIED = 500


class Victim(NamedTuple):
    """A revocable task or offer, which goes whole."""

    parts: tuple[Allocation, ...]
    """The allocation on an agent comes first, and then those on external providers."""
    frees: Quantities

    @property
    def main(self) -> Allocation:
        return self.parts[0]


class Cost(NamedTuple):
    kills: int
    priority: int = 0
    seniority: float = 0.0
    offers: int = 0


def cost_of(victims: Sequence[Victim]) -> Cost:
    tasks = [victim.main for victim in victims if not victim.main.is_offer]
    return Cost(
        len(tasks),
        max((task.terms.priority for task in tasks), default=0),
        max((-task.started for task in tasks), default=0.0),
        len(victims) - len(tasks),
    )


def borrowers(state: ClusterState, revocable: Iterable[Allocation]) -> list[Victim]:
    """The revocable work that is not being preempted yet, cheapest first."""
    mains = dict.fromkeys(
        state.allocs.get(loan.grant.paired_with or loan.grant, loan)
        for loan in revocable
        if loan not in state.preempting
    )
    victims = []
    for main in reversed(mains):
        parts = (main, *state.paired.get(main.grant, ()))
        victims.append(Victim(parts, Quantities.sum(part.drawn.quantities for part in parts)))
    return sorted(victims, key=lambda victim: cost_of([victim]))


def freed_by(allocs: Iterable[Allocation]) -> dict[Pool, Resources]:
    freed: dict[Pool, Resources] = {}
    for alloc in allocs:
        freed[alloc.pool] = freed.get(alloc.pool, EMPTY) + alloc.drawn
    return freed


def parts_of(victims: Iterable[Victim]) -> list[Allocation]:
    return [part for victim in victims for part in victim.parts]


def fewest(
    candidates: Sequence[Victim],
    shortfall: Callable[[Sequence[Victim]], Amounts],
    allowed: Callable[[Sequence[Victim]], bool] = lambda _: True,
) -> list[Victim] | None:
    """A set of `candidates`, which come cheapest first, that leaves no shortfall.

    This is set cover, so it is greedy, and then tries a bounded number of smaller sets.
    """
    wanted = shortfall(())
    if not wanted:
        return []
    useful = [victim for victim in candidates if _coverage(victim, wanted)]
    chosen = _greedy(useful, shortfall, allowed) if useful and not shortfall(useful) else None
    if chosen is None:
        return None
    chosen = without_needless(chosen, shortfall)
    offers = [victim for victim in useful if victim.main.is_offer]
    tasks = useful[len(offers) :]
    sizes = range(1, cost_of(chosen).kills + 1)
    rest = Quantities(wanted) - Quantities.sum(offer.frees for offer in offers)
    for some in islice((c for n in sizes for c in combinations(tasks, n)), _COMBINATIONS_TRIED):
        if cost_of(some)[:3] < cost_of(chosen)[:3] and rest <= Quantities.sum(
            v.frees for v in some
        ):
            other = [*offers, *some]
            if not shortfall(other) and allowed(other := without_needless(other, shortfall)):
                chosen = other
    return chosen


def without_needless(
    chosen: Sequence[Victim], shortfall: Callable[[Sequence[Victim]], Amounts]
) -> list[Victim]:
    kept = list(chosen)
    for victim in sorted(chosen, key=lambda victim: cost_of([victim]), reverse=True):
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
        by_use = sorted(left, key=lambda v: (not v.main.is_offer, -_coverage(v, wanted)))
        best = next((victim for victim in by_use if allowed([*chosen, victim])), None)
        if best is None:
            return None
        chosen.append(best)
        left.remove(best)
    return chosen


def _coverage(victim: Victim, wanted: Amounts) -> float:
    return sum(min(victim.frees[name] / amount, 1.0) for name, amount in wanted.items())
