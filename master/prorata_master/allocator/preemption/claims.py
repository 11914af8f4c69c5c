"""What has been reclaimed is kept for its claimant, against everyone, until it is offered."""

from __future__ import annotations

from dataclasses import dataclass, field

from prorata_core.resources import Quantities
from prorata_master.allocator.model import Grant
from prorata_master.allocator.placement.availability import SetAside
from prorata_master.allocator.placement.placer import Placement
from prorata_master.allocator.placement.quota import QuotaHold
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.demand import DemandGroup
from prorata_master.allocator.state.entities import Allocation, Client, Pool, Role


@dataclass(eq=False, slots=True)
class Claim(SetAside):
    victims: list[Allocation] = field(default_factory=list)
    tasks: dict[Pool, int] = field(default_factory=dict)
    """A claimant that declares demand has room for this many tasks on each agent."""
    roles: tuple[Role, ...] = ()
    """These roles keep quota for the claim."""
    amounts: Quantities = field(default_factory=Quantities)


class Claims:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self.by_claimant: dict[tuple[Client, DemandGroup | None], Claim] = {}

    def add(self, claim: Claim) -> None:
        self.by_claimant[claim.client, claim.group] = claim
        self.tally(claim)

    def tally(self, claim: Claim) -> None:
        """Derive the room and quota that a claim keeps from its tasks."""
        if claim.group is None:
            amounts = Quantities.sum(claim.pools.values())
        else:
            shape = claim.group.demand.shape
            amounts = shape * sum(claim.tasks.values())
            claim.pools = {agent: shape * tasks for agent, tasks in claim.tasks.items()}
            for agent, tasks in claim.tasks.items():
                for external in self._state.pools.reached_by(agent):
                    remote = Quantities(
                        {n: a for n, a in shape.items() if n not in agent.total.quantities}
                    )
                    claim.pools[external] = claim.pools.get(external, Quantities()) + remote * tasks
        claim.amounts = amounts
        claim.quota_hold = QuotaHold(claim.roles, amounts.milli)

    def served(
        self, client: Client, group: DemandGroup, placement: Placement, offer: Grant
    ) -> None:
        """Tasks that are placed elsewhere use the claim up too, or it would count them twice."""
        if claim := self.by_claimant.get((client, group)):
            if placement.agent in claim.tasks:
                offer.reclaimed = True
            self._shrink(claim, placement.tasks, first=placement.agent)

    def served_whole(self, client: Client, pool: Pool, offer: Grant) -> None:
        claim = self.by_claimant.get((client, None))
        if claim and pool in claim.pools:
            offer.reclaimed = True
            self._loosen(claim)
            preempting = self._state.preempting
            coming = [v.drawn.scalars for v in claim.victims if v.pool is pool and v in preempting]
            claim.pools[pool] &= Quantities.sum(coming)
            self._tidy(claim)

    def review(self, now: float) -> None:
        """Give up what is no longer wanted, and what its claimant has failed to take."""
        for claim in [*self.by_claimant.values()]:
            client, group = claim.client, claim.group
            if claim.until <= now:
                if any(victim in self._state.preempting for victim in claim.victims):
                    claim.until = now + self._state.policy.hold_seconds
                    continue
                client.reclaims = False
                self._end(claim)
            elif client.suppressed or not client.reclaims or client.declares != (group is not None):
                self._end(claim)
            elif group is not None:
                claimed = sum(claim.tasks.values())
                if surplus := claimed - group.backlog(claimed):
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
            self._state.pools.mark_dirty(agent)
            if not (tasks := tasks - fewer):
                break
        for pool in claim.pools.keys() & self._state.pools.externals.keys():
            self._state.pools.mark_dirty(pool)
        self._state.clients.quota_loosened(claim.roles)
        self._tidy(claim)

    def _tidy(self, claim: Claim) -> None:
        claim.tasks = {agent: tasks for agent, tasks in claim.tasks.items() if tasks}
        claim.pools = {pool: kept for pool, kept in claim.pools.items() if kept}
        self.tally(claim)
        if not claim.pools:
            del self.by_claimant[claim.client, claim.group]

    def _end(self, claim: Claim) -> None:
        self._loosen(claim)
        del self.by_claimant[claim.client, claim.group]

    def _loosen(self, claim: Claim) -> None:
        for pool in claim.pools:
            self._state.pools.mark_dirty(pool)
        self._state.clients.quota_loosened(claim.roles)
        self._state.revision += 1
