"""Finding room for a declared demand among borrowed work, one gang at a time, in simulation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum
from heapq import heapify, heappop, heappush
from itertools import count
from typing import NamedTuple

from prorata_core.resources import Quantities
from prorata_core.units import MILLI
from prorata_master.allocator.placement.availability import Availability
from prorata_master.allocator.placement.placer import Placement, Placer
from prorata_master.allocator.placement.scoring import Score
from prorata_master.allocator.placement.search import by_value
from prorata_master.allocator.preemption.projected_shares import ProjectedShares
from prorata_master.allocator.preemption.victims import Cost, Victim, cheapest, cost_of, parts_of
from prorata_master.allocator.state.amounts import Amounts, Tally, add
from prorata_master.allocator.state.demand import DemandGroup
from prorata_master.allocator.state.entities import Allocation, Pool
from prorata_master.allocator.state.pools import cuttable

_AGENTS_COMPARED = 256  # A large cluster is sampled for each task.

Allowed = Callable[[Sequence[Victim], Amounts], bool]
"""Whether these victims may go, for a claimant that is short of those amounts."""


class Ground(Enum):
    GUARANTEE = "guarantee"
    LAST_RESORT = "last resort"
    """For a guarantee, from work that is only partly above its own role's."""
    FAIR_SHARE = "fair share"
    DUE = "due"
    """For a fair share, from work that is only partly above its own role's."""


class _Price(NamedTuple):
    """What room on one agent would cost. Nobody dies for the sake of a better place."""

    kills: bool
    strands: bool
    """The claimant would leave a whole accelerator there with too little beside it."""
    cost: Cost
    score: Score | tuple[()] = ()

    @staticmethod
    def at_least(cost: Cost) -> _Price:
        return _Price(bool(cost.kills), False, cost)


_FREE = _Price.at_least(Cost())


class ClaimSearch:
    def __init__(
        self,
        view: Availability,
        group: DemandGroup,
        shares: ProjectedShares,
        tasks: dict[Pool, int],
        most_victims: int,
    ) -> None:
        """`tasks` counts, by agent, the tasks for which room has been claimed already."""
        self._view = view
        self._group = group
        self._shares = shares
        self._most_victims = most_victims
        self.is_cut_short = False  # It wanted more, and had its most victims.
        self._candidates: Sequence[Victim] = ()
        self.tasks = dict(tasks)
        self.victims: dict[Allocation, Victim] = {}
        self._on: dict[Pool, list[Victim]] = {}
        self._leaving: dict[Pool, list[Allocation]] = {}
        for alloc in view.state.preempting:
            self._leaving.setdefault(alloc.pool, []).append(alloc)
        self._borrowing = False
        self._serials = count()
        self._bounds: dict[Pool, _Price] = {}  # These agents may be used, and cost at least this.
        self._agents: list[tuple[_Price, int, Pool]] = []

    @property
    def claimed(self) -> int:
        return sum(self.tasks.values())

    def restarted(self, shares: ProjectedShares) -> ClaimSearch:
        """A search on the same premises, if this one has chosen nothing yet."""
        return ClaimSearch(self._view, self._group, shares, self.tasks, self._most_victims)

    def extend(
        self, up_to: int, borrowing: bool, ground: Ground, candidates: Sequence[Victim]
    ) -> None:
        """Claim whole gangs while quota allows. The `candidates` come cheapest first."""
        gang = self._group.demand.gang
        self._borrowing, self._candidates = borrowing, candidates
        quota = self._placer(())

        def wants_more() -> bool:
            tasks = self.claimed + gang
            more = tasks <= up_to and quota.quota_allows(tasks)
            self.is_cut_short |= more and len(self.victims) >= self._most_victims
            return more and not self.is_cut_short

        if not wants_more():
            return
        bounds = self._lower_bounds()
        self._line_up(self._best_value(bounds, ground) if self._group.demand.same else bounds)
        while wants_more() and self._add_gang(ground) is not None:
            pass

    def spare_the_needless(self, borrowing: bool) -> None:
        """A large victim chosen late can make a small one chosen early unnecessary."""
        self._borrowing = borrowing
        for victim in sorted(self.victims.values(), key=lambda v: v.cost, reverse=True):
            pools = {part.pool: None for part in victim.parts}
            if all(pool.is_agent for pool in pools):
                self._forgo([victim])
                claimed = (agent for agent in pools if agent in self.tasks)
                if any(self._shortfall(a, self.tasks[a], ()) for a in claimed) or self._excess(()):
                    self._choose([victim])

    def _add_gang(self, ground: Ground) -> list[Victim] | None:
        """Claim room for one more gang and return its victims, or change nothing."""
        client, shape, gang = (self._view.client, self._group.shape, self._group.demand.gang)
        amounts = (self._group.demand.shape * gang).milli
        before = dict(self.tasks)
        chosen: list[Victim] = []

        def allowed(victims: Sequence[Victim], short: Amounts) -> bool:
            last_resort = ground is Ground.LAST_RESORT
            if not self._shares.spares_guarantees(client.role, victims, short, last_resort):
                return False
            if ground in (Ground.GUARANTEE, Ground.LAST_RESORT):
                return True
            self._shares.lose(parts_of(chosen), -1)
            if ground is Ground.FAIR_SHARE:
                fair = self._shares.may_take(client, amounts, parts_of([*chosen, *victims]))
            else:
                fair = self._shares.may_take_straddler(client, amounts, [*chosen, *victims])
            self._shares.lose(parts_of(chosen))
            return fair

        for task in range(gang + 1):
            victims = self._add_task(allowed) if task < gang else self._clear_limits(allowed)
            if victims is None:
                self._forgo(chosen)
                self.tasks = before
                return None
            self._choose(victims)
            chosen += victims
        self._shares.gain(client, shape, gang)
        return chosen

    def _add_task(self, allowed: Allowed) -> list[Victim] | None:
        """Agents wait under a lower bound of their price, so most are never looked at."""
        priced: list[tuple[_Price, int, Pool, list[Victim]]] = []
        while self._agents and len(priced) < _AGENTS_COMPARED:
            if priced and priced[0][0] <= self._agents[0][0]:
                break
            _, serial, agent = heappop(self._agents)
            if (victims := self._victims_on(agent, allowed)) is not None:
                heappush(priced, (self._price(agent, victims), serial, agent, victims))
        if not priced:
            return None
        _, _, agent, victims = heappop(priced)
        for price, serial, other, _ in priced:
            heappush(self._agents, (price, serial, other))
        self.tasks[agent] = self.tasks.get(agent, 0) + 1
        # There may be room to spare here now, and on the other agents of a gang that goes.
        for pool in {agent: None, **{part.pool: None for part in parts_of(victims)}}:
            if pool in self._bounds:
                heappush(self._agents, (_FREE, next(self._serials), pool))
        return victims

    def _price(self, agent: Pool, victims: Sequence[Victim]) -> _Price:
        cost, score = cost_of(victims), self._placer(victims, agent).score(agent)
        return _Price(bool(cost.kills), score[0] >= MILLI, cost, score)

    def _lower_bounds(self) -> dict[Pool, _Price]:
        self._on = {}
        for victim in self._candidates:
            for pool in {part.pool: None for part in victim.parts}:
                self._on.setdefault(pool, []).append(victim)
        pools = self._view.state.pools
        bounds = dict.fromkeys([*pools.with_room(self._group.shape), *self._leaving], _FREE)
        for pool, victims in self._on.items():
            bounds.setdefault(pool, _Price.at_least(victims[0].cost))
        return {pool: bound for pool, bound in bounds.items() if pool.is_agent}

    def _best_value(self, bounds: dict[Pool, _Price], ground: Ground) -> dict[Pool, _Price]:
        """The agents of one value of `same`: the claim's so far, or where a gang costs least."""
        label, gang = self._group.demand.same, self._group.demand.gang
        values = {v: {a: bounds[a] for a in some} for v, some in by_value(bounds, label).items()}
        if claimed := by_value(self.tasks, label):
            return values.get(next(iter(claimed)), {})
        costs = {}
        for value, agents in values.items():
            self._line_up(agents)
            if (victims := self._add_gang(ground)) is not None:
                costs[value] = cost_of(victims)
                self._shares.gain(self._view.client, self._group.shape, -gang)
                self._forgo(victims)
                self.tasks = {}
        return values[min(costs, key=costs.__getitem__)] if costs else {}

    def _line_up(self, bounds: dict[Pool, _Price]) -> None:
        self._bounds = bounds
        self._agents = [(bound, next(self._serials), agent) for agent, bound in bounds.items()]
        heapify(self._agents)

    def _victims_on(self, agent: Pool, allowed: Allowed) -> list[Victim] | None:
        if self._placer(()).exclusion(agent):
            return None
        tasks = self.tasks.get(agent, 0) + 1
        pools = (agent, *self._view.state.pools.reached_by(agent))
        near = {victim.main: victim for pool in pools for victim in self._on.get(pool, ())}
        candidates = [v.within(pools) for main, v in near.items() if main not in self.victims]
        if len(pools) > 1:
            candidates.sort(key=lambda victim: victim.cost)
        victims = _cheapest(candidates, lambda some: self._shortfall(agent, tasks, some), allowed)
        if victims is None:
            return None
        # Nothing is killed for a task that a volume or a filter would stop anyway.
        placement = self._placer(victims, agent).fit(agent, tasks)
        return victims if isinstance(placement, Placement) and placement.tasks == tasks else None

    def _shortfall(self, agent: Pool, tasks: int, victims: Sequence[Victim]) -> Amounts:
        by_pool = self._placer(victims, agent).reachable(agent)
        elsewhere = self.claimed - self.tasks.get(agent, 0) if len(by_pool) > 1 else 0
        short = {}
        for name, amount in self._group.shape.items():
            have = max(
                cuttable(available).get(name, 0) - (0 if pool is agent else amount * elsewhere)
                for pool, available in by_pool.items()
                if pool is agent or name in pool.total.quantities
            )
            if have < amount * tasks:
                short[name] = amount * tasks - have
        return short

    def _clear_limits(self, allowed: Allowed) -> list[Victim] | None:
        """Borrowers under the same limit may have to go even though the agent has room."""
        if not self._excess(()):
            return []
        candidates = [victim for victim in self._candidates if victim.main not in self.victims]
        under = [victim for victim in candidates if self._excess([victim]) != self._excess(())]
        return _cheapest(under, self._excess, allowed)

    def _excess(self, victims: Sequence[Victim]) -> Amounts:
        """By how much the claim would break a limit."""
        limited = [role for role in self._view.client.role.quota_ancestors if role.policy.limit]
        if not limited:
            return {}
        going = [*parts_of(victims), *(e for some in self._leaving.values() for e in some)]
        excess = Quantities()
        for role in limited:
            over: Tally = {}
            add(over, self._group.shape, self.claimed)
            for alloc in going:
                if role in alloc.client.role.quota_ancestors:
                    add(over, alloc.charge.firm, -1)
                    add(over, alloc.charge.revocable, -1)
            quota = self._view.quota()
            names = [name for name in self._group.shape if name in role.policy.limit]
            excess |= Quantities({n: over.get(n, 0) - quota.lendable(role, n) for n in names})
        return excess.milli

    def _placer(self, victims: Sequence[Victim], agent: Pool | None = None) -> Placer:
        pools = (agent, *self._view.state.pools.reached_by(agent)) if agent else ()
        leaving = {pool: [*self._leaving.get(pool, ())] for pool in pools}
        for part in parts_of(victims):
            leaving.setdefault(part.pool, []).append(part)
        return Placer(self._view, self._group, self._borrowing, leaving=leaving)

    def _choose(self, victims: Sequence[Victim]) -> None:
        self.victims |= {victim.main: victim for victim in victims}
        self._shares.lose(parts_of(victims))
        for part in parts_of(victims):
            self._leaving.setdefault(part.pool, []).append(part)

    def _forgo(self, victims: Sequence[Victim]) -> None:
        self._shares.lose(parts_of(victims), -1)
        for victim in victims:
            del self.victims[victim.main]
        for part in parts_of(victims):
            self._leaving[part.pool].remove(part)


def _cheapest(
    candidates: Sequence[Victim], shortfall: Callable[[Sequence[Victim]], Amounts], allowed: Allowed
) -> list[Victim] | None:
    if not (short := shortfall(())):
        return []
    return cheapest(
        candidates,
        lambda some: shortfall(some) if some else short,
        lambda some: allowed(some, short),
    )
