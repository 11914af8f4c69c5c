"""What has been reclaimed is kept for its claimant, against everyone, until it is offered."""

from __future__ import annotations

from dataclasses import dataclass, field

from prorata_core.resources import Quantities
from prorata_master.allocator.model import Grant
from prorata_master.allocator.placement.placer import Placement
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.demand import DemandGroup
from prorata_master.allocator.state.entities import Allocation, Client, Pool, Role
from prorata_master.allocator.state.set_asides import QuotaHold, SetAside


@dataclass(eq=False, slots=True)
class Claim(SetAside):
    victims: list[Allocation] = field(default_factory=list)
    roles: tuple[Role, ...] = ()
    """These roles keep quota for the claim."""
    amounts: Quantities = field(default_factory=Quantities)


class Claims:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self.by_claimant: dict[tuple[Client, DemandGroup | None], Claim] = {}

    def add(self, claim: Claim) -> None:
        if old := self.by_claimant.get((claim.client, claim.group)):
            self._end(old)
        self.by_claimant[claim.client, claim.group] = claim
        self.tally(claim)

    def tally(self, claim: Claim) -> None:
        """Derive the room and quota that a claim keeps from its tasks."""
        if claim.group is None:
            amounts = Quantities.sum(claim.pools.values())
        else:
            amounts = claim.group.demand.shape * sum(claim.tasks.values())
        claim.amounts = amounts
        claim.quota_hold = QuotaHold(claim.roles, amounts.milli)
        self._state.set_asides.put(claim)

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
            claim.tasks.pop(pool, None)
            del claim.pools[pool]
            self._tidy(claim)

    def next_lapse(self) -> float | None:
        return min((claim.until for claim in self.by_claimant.values()), default=None)

    def _shrink(self, claim: Claim, tasks: int, first: Pool | None = None) -> None:
        for agent in sorted(claim.tasks, key=lambda agent: agent is first)[::-1]:
            fewer = min(tasks, claim.tasks[agent])
            claim.tasks[agent] -= fewer
            if not (tasks := tasks - fewer):
                break
        self._tidy(claim)

    def _tidy(self, claim: Claim) -> None:
        claim.tasks = {agent: tasks for agent, tasks in claim.tasks.items() if tasks}
        claim.pools = {pool: kept for pool, kept in claim.pools.items() if kept}
        self.tally(claim)
        self._state.revision += 1
        if not claim.pools:
            self._end(claim)

    def _end(self, claim: Claim) -> None:
        del self.by_claimant[claim.client, claim.group]
        self._state.set_asides.remove(claim)
        self._state.revision += 1
