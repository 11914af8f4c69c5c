"""Taking back what was lent: for a booking, for a guarantee, or for a role under its fair share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from prorata_core.resources import Quantities, Resources
from prorata_master.allocator.model import Reclaim, own_scalars
from prorata_master.allocator.placement.availability import Availability, exclusion
from prorata_master.allocator.placement.placer import Placer, modes
from prorata_master.allocator.placement.quota import is_under_guarantee, open_guarantee
from prorata_master.allocator.preemption.claim_search import ClaimSearch
from prorata_master.allocator.preemption.claims import Claim, Claims
from prorata_master.allocator.preemption.projected_shares import ProjectedShares
from prorata_master.allocator.preemption.victims import (
    Victim,
    borrowers,
    fewest,
    freed_by,
    parts_of,
)
from prorata_master.allocator.state import booked
from prorata_master.allocator.state.amounts import Amounts, charge_for
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.demand import DemandGroup, PendingDemand
from prorata_master.allocator.state.entities import EMPTY, Allocation, Client, Pool

_TASKS_AT_ONCE = 1024


class Reclaimer:
    """New demand is looked at at once, and the rest once an interval if anything has changed."""

    def __init__(self, state: ClusterState, claims: Claims) -> None:
        self._state = state
        self._claims = claims
        self._clients: dict[Client, None] = {}
        self._agents: dict[Pool, None] = {}
        self._failed: set[Client | DemandGroup] = set()
        self._seen_revision = 0
        self._due = 0.0

    def consider(self, clients: Iterable[Client]) -> None:
        if self._state.revocable:
            self._clients |= dict.fromkeys(clients)

    def reconsider(self) -> None:
        self._due = 0.0

    def check_bookings(self, agent: Pool) -> None:
        if agent.bookings:
            self._agents[agent] = None

    def next_wake(self) -> float | None:
        state = self._state
        waiting = state.clients.active or state.clients.short_of_quota
        changed = state.revision != self._seen_revision
        return self._due if state.revocable and waiting and changed else None

    def run(self, now: float) -> list[Reclaim]:
        reclaims = [taken for agent in self._agents for taken in self._for_bookings(agent, now)]
        self._agents.clear()
        if self._state.revocable and (claimants := self._claimants(now)):
            shares = self._shares()
            for client in claimants:
                if not client.declares:
                    reclaims += self._for_undeclared(client, shares, now)
                for pending in client.heads:
                    reclaims += self._for_demand(client, pending, shares, now)
        self._clients.clear()
        return reclaims

    def _claimants(self, now: float) -> list[Client]:
        state = self._state
        state.clients.settle_changed()
        state.order.refresh()
        if now >= self._due and state.revision != self._seen_revision:
            self._due = now + state.policy.interval_seconds
            self._seen_revision = state.revision
            self._failed.clear()
            self._clients |= state.clients.active
            for waiting in state.clients.short_of_quota.values():
                self._clients |= waiting
        wanting = (c for c in self._clients if c.reclaims and not c.suppressed)
        return sorted(
            (client for client in wanting if client.heads or not client.declares),
            key=lambda c: (
                not is_under_guarantee(c.role),
                [r.share.entry[0] for r in c.role.path[::-1]],
            ),
        )

    def _shares(self) -> ProjectedShares:
        shares = ProjectedShares(self._state)
        for claim in self._claims.by_claimant.values():
            shares.gain(claim.client.role, claim.amounts.milli)
        return shares

    def _for_bookings(self, agent: Pool, now: float) -> Iterator[Reclaim]:
        if not agent.bookings:
            return
        preempting = self._state.preempting
        for offer in booked.intruding_offers(agent, preempting):
            victims = [Victim((offer,), offer.drawn.quantities)]
            yield from self._preempt(victims, agent.bookings[0].role, "booking", now)
        candidates = borrowers(self._state, (e for e in agent.allocs if e in self._state.revocable))
        closed = [booking for booking in agent.bookings if not booking.lendable]

        def lacking(victims: Sequence[Victim]) -> Quantities:
            going = {*parts_of(victims), *(alloc for alloc in agent.allocs if alloc in preempting)}
            staying = [alloc for alloc in agent.allocs if alloc not in going]
            kept = [e for e in booked.unused(agent, staying) if not e.lendable]
            free = agent.total - Resources.sum(alloc.drawn for alloc in staying)
            return booked.total_of(kept) - own_scalars(free)

        if closed and candidates:
            beyond_help = lacking(candidates)
            victims = fewest(candidates, lambda some: (lacking(some) - beyond_help).milli) or []
            yield from self._preempt(victims, closed[0].role, "booking", now)

    def _for_demand(
        self, client: Client, pending: PendingDemand, shares: ProjectedShares, now: float
    ) -> list[Reclaim]:
        group = pending.group
        claim = self._claims.by_claimant.get((client, group))
        before = claim.tasks if claim else {}
        wanted = group.backlog(max(_TASKS_AT_ONCE, 2 * sum(before.values()), group.demand.gang))
        if group in self._failed or wanted <= sum(before.values()):
            return []
        view = Availability(self._state, client, self._claims.by_claimant.values(), group)
        possible = modes(client, group)
        guaranteed = min(_guaranteed_tasks(view, group.shape), wanted) if False in possible else 0
        if guaranteed <= sum(before.values()) and not shares.has_richer_borrower(client.role):
            return []
        placers = (Placer(view, group, borrowing) for borrowing in possible)
        if forgone := max((placer.room_forgone(wanted) for placer in placers), default=0):
            # Nobody dies for a preference, so it takes only what its guarantee needs beyond that.
            wanted = guaranteed = guaranteed - forgone
            if wanted <= sum(before.values()):
                return []

        candidates = [
            v for v in borrowers(self._state, self._state.revocable) if _may_end(v, pending, client)
        ]
        search = ClaimSearch(view, group, shares, candidates, before)
        search.extend(guaranteed, borrowing=False, by_right=True)
        by_right, firm = set(search.victims), search.claimed
        for borrowing in possible if shares.has_richer_borrower(client.role) else ():
            search.extend(wanted, borrowing, by_right=False)
            firm = firm if borrowing else search.claimed
        search.spare_the_needless()
        if search.claimed < wanted:
            self._failed.add(group)
        awaited = [alloc for alloc in self._state.preempting if alloc.pool in search.tasks]
        if search.tasks == before or not (search.victims or (guaranteed and awaited)):
            return []

        roles = client.role.quota_ancestors + (
            (self._state.tree.root,) if firm > guaranteed else ()
        )
        victims = [*search.victims.values()]
        awaited += parts_of(victims)
        self._claims.add(
            Claim(client, group, self._lapse(now), victims=awaited, tasks=search.tasks, roles=roles)
        )
        return [
            reclaim
            for victim in victims
            for reclaim in self._preempt(
                [victim],
                client.role.name,
                "guarantee" if victim.main in by_right else "fair share",
                now,
            )
        ]

    def _for_undeclared(self, client: Client, shares: ProjectedShares, now: float) -> list[Reclaim]:
        """A client with no demand counts as wanting its guarantee, less what is free for it."""
        state = self._state
        if (client, None) in self._claims.by_claimant or client in self._failed:
            return []
        view = Availability(state, client, self._claims.by_claimant.values())
        names = {name: None for role in client.role.quota_ancestors for name in role.unmet}
        wanted = Quantities({name: view.quota().unmet_guarantee(name) for name in names})
        if not wanted:
            return []
        self._failed.add(client)
        freed = freed_by(state.preempting)

        def available(pool: Pool) -> Quantities:
            if exclusion(client, pool) or (
                not pool.is_agent and not client.subscription.takes_external
            ):
                return Quantities()
            free = pool.free + freed.get(pool, EMPTY)
            return Quantities(charge_for(view.available(pool, free, borrowing=False)).firm)

        wanted -= Quantities.sum(map(available, dict.fromkeys([*state.pools.with_free(), *freed])))
        claim = Claim(client, None, self._lapse(now), roles=client.role.quota_ancestors)
        victims = []
        for victim in borrowers(state, state.revocable) if wanted else ():
            if victim.main.client.role is client.role or not victim.frees & wanted:
                continue
            before = Quantities.sum(available(part.pool) for part in victim.parts)
            for part in victim.parts:
                freed[part.pool] = freed.get(part.pool, EMPTY) + part.drawn
            if (
                gained := (Quantities.sum(available(part.pool) for part in victim.parts) - before)
                & wanted
            ):
                wanted -= gained
                victims.append(victim)
        if not victims:
            return []
        claim.victims = parts_of(victims)
        claim.pools = {pool: some.scalars for pool, some in freed_by(claim.victims).items()}
        self._claims.add(claim)
        shares.lose(claim.victims)
        shares.gain(client.role, claim.amounts.milli)
        return [*self._preempt(victims, client.role.name, "guarantee", now)]

    def _lapse(self, now: float) -> float:
        return now + self._state.policy.reclaim_grace_seconds + self._state.policy.hold_seconds

    def _preempt(
        self, victims: Iterable[Victim], claimant: str, ground: str, now: float
    ) -> Iterator[Reclaim]:
        for victim in victims:
            main: Allocation = victim.main
            deadline = now if main.is_offer else now + self._state.policy.reclaim_grace_seconds
            self._state.preempting |= dict.fromkeys(victim.parts, deadline)
            did = "was offered" if main.is_offer else "borrowed"
            reason = f"{claimant} needs what {main.grant.role} {did}, for its {ground}"
            yield Reclaim(main.grant, claimant, reason, deadline)


def _guaranteed_tasks(view: Availability, shape: Amounts) -> int:
    """How many tasks the guarantees cover. Resources that they omit ride along."""
    quota = view.quota()
    named = [name for name in shape if open_guarantee(view.client.role, name)]
    return min((quota.unmet_guarantee(name) // shape[name] for name in named), default=0)


def _may_end(victim: Victim, pending: PendingDemand, client: Client) -> bool:
    """A role's own work does not die for more work that is no more important."""
    task = victim.main
    if task.client.role is not client.role or task.is_offer:
        return True
    return pending.demand.revocable == "never" or pending.demand.priority > task.terms.priority
