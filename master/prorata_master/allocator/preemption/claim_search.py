"""Finding room for a declared demand among borrowed work, one gang at a time, on a supposition."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from heapq import heapify, heappop, heappush
from itertools import count

from prorata_core.resources import Quantities
from prorata_master.allocator.placement.placement import Lot, Trial
from prorata_master.allocator.placement.room import View
from prorata_master.allocator.preemption.standing import Standing
from prorata_master.allocator.preemption.victims import (
    Cost,
    Victim,
    cost_of,
    fewest,
    freed_by,
    parts_of,
    without_needless,
)
from prorata_master.allocator.state.amounts import Amounts, Tally, add
from prorata_master.allocator.state.demand import Queue
from prorata_master.allocator.state.ledger import Entry
from prorata_master.allocator.state.pools import Pool, takeable

Allowed = Callable[[Sequence[Victim]], bool]


class ClaimSearch:
    def __init__(
        self,
        view: View,
        queue: Queue,
        standing: Standing,
        candidates: list[Victim],
        tasks: dict[Pool, int],
    ) -> None:
        """`tasks` are those that it has claimed room for already, by agent."""
        self._view = view
        self._queue = queue
        self._standing = standing
        self._candidates = candidates
        self.tasks = dict(tasks)
        self.victims: dict[Entry, Victim] = {}
        self._on: dict[Pool, list[Victim]] = {}
        for victim in candidates:
            for part in victim.parts:
                self._on.setdefault(part.pool, []).append(victim)
        self._leaving: dict[Pool, list[Entry]] = {}
        for entry in view.ledger.noticed:
            self._leaving.setdefault(entry.pool, []).append(entry)
        self._borrowing = False
        self._serials = count()
        self._agents: list[tuple[Cost, int, Pool]] = []

    @property
    def claimed(self) -> int:
        return sum(self.tasks.values())

    def extend(self, up_to: int, borrowing: bool, by_right: bool) -> None:
        """Claim whole gangs while quota allows. Without a guarantee's right, fair share decides."""
        gang = self._queue.demand.gang
        self._borrowing = borrowing
        self._line_up_agents()
        quota = self._trial(())
        while self.claimed + gang <= up_to and quota.quota_allows(self.claimed + gang):
            if not self._add_gang(by_right):
                return

    def spare_the_needless(self) -> None:
        """A large victim chosen late can make a small one chosen early unnecessary."""
        for agent in self.tasks:
            here = [victim for victim in self.victims.values() if victim.main.pool is agent]
            if len(here) < 2 or any(len(victim.parts) > 1 for victim in here):
                continue
            self._forgo(here)

            def shortfall(victims: Sequence[Victim], agent: Pool = agent) -> Amounts:
                return self._shortfall(agent, self.tasks[agent], victims) or self._excess(victims)

            self._choose(without_needless(here, shortfall))

    def _add_gang(self, by_right: bool) -> bool:
        role, shape, gang = self._view.client.role, self._queue.shape, self._queue.demand.gang
        amounts = (self._queue.demand.shape * gang).milli
        before = dict(self.tasks)
        chosen: list[Victim] = []

        def allowed(victims: Sequence[Victim]) -> bool:
            if by_right:
                return True
            self._standing.lose(parts_of(chosen), -1)
            fair = self._standing.may_take(role, amounts, parts_of([*chosen, *victims]))
            self._standing.lose(parts_of(chosen))
            return fair

        for task in range(gang + 1):
            victims = self._add_task(allowed) if task < gang else self._clear_limits(allowed)
            if victims is None:
                self._forgo(chosen)
                self.tasks = before
                return False
            self._choose(victims)
            chosen += victims
        self._standing.gain(role, shape, gang)
        return True

    def _add_task(self, allowed: Allowed) -> list[Victim] | None:
        """Agents wait under a lower bound of their cost, so most are never looked at."""
        while self._agents:
            _, serial, agent = heappop(self._agents)
            victims = self._victims_on(agent, allowed)
            if victims is None:
                continue
            if self._agents and cost_of(victims) > self._agents[0][0]:
                heappush(self._agents, (cost_of(victims), serial, agent))
                continue
            self.tasks[agent] = self.tasks.get(agent, 0) + 1
            heappush(self._agents, (Cost(0), serial, agent))
            return victims
        return None

    def _line_up_agents(self) -> None:
        pools = self._view.ledger.pools
        bounds = dict.fromkeys([*pools.with_room(self._queue.shape), *self._leaving], Cost(0))
        for pool, victims in self._on.items():
            bounds.setdefault(pool, cost_of(victims[:1]))
        self._agents = [
            (bound, next(self._serials), pool)
            for pool, bound in bounds.items()
            if pool.reach is None
        ]
        heapify(self._agents)

    def _victims_on(self, agent: Pool, allowed: Allowed) -> list[Victim] | None:
        if self._trial(()).barred(agent):
            return None
        tasks = self.tasks.get(agent, 0) + 1
        pools = (agent, *self._view.ledger.pools.reached_by(agent))
        near = {victim.main: victim for pool in pools for victim in self._on.get(pool, ())}
        candidates = [victim for main, victim in near.items() if main not in self.victims]
        if len(pools) > 1:
            candidates.sort(key=lambda victim: cost_of([victim]))
        victims = fewest(candidates, lambda some: self._shortfall(agent, tasks, some), allowed)
        if victims is None:
            return None
        # No kill for a task that a volume or a filter would stop anyway.
        lot = self._trial(victims, agent).fit(agent, tasks)
        return victims if isinstance(lot, Lot) and lot.tasks == tasks else None

    def _shortfall(self, agent: Pool, tasks: int, victims: Sequence[Victim]) -> Amounts:
        rooms = self._trial(victims, agent).rooms(agent)
        short = {}
        for name, amount in self._queue.shape.items():
            elsewhere = self.claimed - self.tasks.get(agent, 0)
            have = max(
                takeable(room).get(name, 0) - (0 if pool is agent else amount * elsewhere)
                for pool, room in rooms.items()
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
        return fewest(under, self._excess, allowed)

    def _excess(self, victims: Sequence[Victim]) -> Amounts:
        """By how much the claim would break a limit."""
        limited = [role for role in self._view.client.role.ruled if role.policy.limit]
        if not limited:
            return {}
        going = [*parts_of(victims), *(e for some in self._leaving.values() for e in some)]
        excess = Quantities()
        for role in limited:
            over: Tally = {}
            add(over, self._queue.shape, self.claimed)
            for entry in going:
                if role in entry.client.role.ruled:
                    add(over, entry.charge.firm, -1)
                    add(over, entry.charge.revocable, -1)
            quota = self._view.quota()
            names = [name for name in self._queue.shape if name in role.policy.limit]
            excess |= Quantities({n: over.get(n, 0) - quota.lendable(role, n) for n in names})
        return excess.milli

    def _trial(self, victims: Sequence[Victim], agent: Pool | None = None) -> Trial:
        pools = (agent, *self._view.ledger.pools.reached_by(agent)) if agent else ()
        leaving = [entry for pool in pools for entry in self._leaving.get(pool, ())]
        freed = freed_by([*leaving, *parts_of(victims)])
        return Trial(self._view, self._queue, self._borrowing, freed=freed)

    def _choose(self, victims: Sequence[Victim]) -> None:
        self.victims |= {victim.main: victim for victim in victims}
        self._standing.lose(parts_of(victims))
        for part in parts_of(victims):
            self._leaving.setdefault(part.pool, []).append(part)

    def _forgo(self, victims: Sequence[Victim]) -> None:
        self._standing.lose(parts_of(victims), -1)
        for victim in victims:
            del self.victims[victim.main]
        for part in parts_of(victims):
            self._leaving[part.pool].remove(part)
