"""What has been reclaimed is kept for its claimant, against everyone, until it is offered."""

from __future__ import annotations

from dataclasses import dataclass, field

from prorata_core.resources import Quantities
from prorata_master.allocator.model import Grant
from prorata_master.allocator.placement.placement import Lot
from prorata_master.allocator.placement.quota import Promise
from prorata_master.allocator.placement.room import Keep
from prorata_master.allocator.state.clients import Client
from prorata_master.allocator.state.demand import Queue
from prorata_master.allocator.state.ledger import Entry, Ledger
from prorata_master.allocator.state.pools import Pool
from prorata_master.allocator.state.role_tree import Role


@dataclass(eq=False, slots=True)
class Claim(Keep):
    victims: list[Entry] = field(default_factory=list)
    tasks: dict[Pool, int] = field(default_factory=dict)
    """On each agent, if the claimant declares demand."""
    roles: tuple[Role, ...] = ()
    """Those that keep quota for it."""
    amounts: Quantities = field(default_factory=Quantities)


class Claims:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.by_claimant: dict[tuple[Client, Queue | None], Claim] = {}

    def add(self, claim: Claim) -> None:
        self.by_claimant[claim.client, claim.queue] = claim
        self.tally(claim)

    def tally(self, claim: Claim) -> None:
        """Derive the room and quota that it keeps from its tasks."""
        if claim.queue is None:
            amounts = Quantities.sum(claim.pools.values())
        else:
            shape = claim.queue.demand.shape
            amounts = shape * sum(claim.tasks.values())
            claim.pools = {agent: shape * tasks for agent, tasks in claim.tasks.items()}
            for agent, tasks in claim.tasks.items():
                for external in self._ledger.pools.reached_by(agent):
                    remote = Quantities(
                        {n: a for n, a in shape.items() if n not in agent.total.quantities}
                    )
                    claim.pools[external] = claim.pools.get(external, Quantities()) + remote * tasks
        claim.amounts = amounts
        claim.promise = Promise(claim.roles, amounts.milli)

    def served(self, client: Client, queue: Queue, lot: Lot, offer: Grant) -> None:
        """Tasks that are placed elsewhere use the claim up too, or it would count them twice."""
        if claim := self.by_claimant.get((client, queue)):
            if lot.agent in claim.tasks:
                offer.reclaimed = True
            self._shrink(claim, lot.tasks, first=lot.agent)

    def served_whole(self, client: Client, pool: Pool, offer: Grant) -> None:
        claim = self.by_claimant.get((client, None))
        if claim and pool in claim.pools:
            offer.reclaimed = True
            self._loosen(claim)
            noticed = self._ledger.noticed
            coming = [v.drawn.scalars for v in claim.victims if v.pool is pool and v in noticed]
            claim.pools[pool] &= Quantities.sum(coming)
            self._tidy(claim)

    def review(self, now: float) -> None:
        """Give up what is no longer wanted, and what its claimant has failed to take."""
        for claim in [*self.by_claimant.values()]:
            client, queue = claim.client, claim.queue
            if claim.until <= now:
                if any(victim in self._ledger.noticed for victim in claim.victims):
                    claim.until = now + self._ledger.policy.hold_seconds
                    continue
                client.reclaims = False
                self._end(claim)
            elif client.suppressed or not client.reclaims or client.declares != (queue is not None):
                self._end(claim)
            elif queue is not None:
                claimed = sum(claim.tasks.values())
                if surplus := claimed - queue.backlog(claimed):
                    self._shrink(claim, surplus)

    def forget(self, pool: Pool) -> None:
        for claim in [claim for claim in self.by_claimant.values() if pool in claim.pools]:
            self._loosen(claim)
            claim.tasks.pop(pool, None)
            del claim.pools[pool]
            self._tidy(claim)

    def next_lapse(self) -> float | None:
        return min((claim.until for claim in self.by_claimant.values()), default=None)

    def _shrink(self, claim: Claim, tasks: int, first: Pool | None = None) -> None:
        for agent in sorted(claim.tasks, key=lambda agent: agent is first)[::-1]:
            fewer = min(tasks, claim.tasks[agent])
            claim.tasks[agent] -= fewer
            self._ledger.pools.touch(agent)
            if not (tasks := tasks - fewer):
                break
        for pool in claim.pools.keys() & self._ledger.pools.externals.keys():
            self._ledger.pools.touch(pool)
        self._ledger.clients.quota_loosened(claim.roles)
        self._tidy(claim)

    def _tidy(self, claim: Claim) -> None:
        claim.tasks = {agent: tasks for agent, tasks in claim.tasks.items() if tasks}
        claim.pools = {pool: kept for pool, kept in claim.pools.items() if kept}
        self.tally(claim)
        if not claim.pools:
            del self.by_claimant[claim.client, claim.queue]

    def _end(self, claim: Claim) -> None:
        self._loosen(claim)
        del self.by_claimant[claim.client, claim.queue]

    def _loosen(self, claim: Claim) -> None:
        for pool in claim.pools:
            self._ledger.pools.touch(pool)
        self._ledger.clients.quota_loosened(claim.roles)
        self._ledger.revision += 1
