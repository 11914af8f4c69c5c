"""Taking back what was lent: for a booking, a guarantee, a fair share, or the role's own work."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import product

from prorata_core.resources import Quantities, Resources
from prorata_master.allocator.model import Reclaim, own_scalars
from prorata_master.allocator.placement.availability import Availability, exclusion
from prorata_master.allocator.placement.placer import Placer
from prorata_master.allocator.placement.quota import is_under_guarantee, open_guarantee, within
from prorata_master.allocator.preemption.claim_search import ClaimSearch, Ground
from prorata_master.allocator.preemption.claims import Claim, Claims
from prorata_master.allocator.preemption.projected_shares import ProjectedShares
from prorata_master.allocator.preemption.victims import (
    Standing,
    Victim,
    borrowers,
    cheapest,
    freed_by,
    parts_of,
    standing,
    with_pairs,
)
from prorata_master.allocator.state import booked
from prorata_master.allocator.state.amounts import Amounts, charge_for
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.demand import DemandGroup, PendingDemand
from prorata_master.allocator.state.entities import EMPTY, Allocation, Client, Pool, Role, modes
from prorata_master.allocator.state.set_asides import Rank

_TASKS_AT_ONCE = 1024
# A run gives notice to about this many, and leaves the rest to the next, which is due at once.
_VICTIMS_PER_RUN = 128


class _Loans:
    """The borrowed work as one run finds it. Most runs never need it listed."""

    def __init__(self, state: ClusterState, now: float) -> None:
        self._state = state
        self.now = now

    def remaining(self, pool: Pool | None = None) -> list[Victim]:
        """What has no notice yet, on one pool or on all, cheapest first."""
        victims = self._by_pool.get(pool, ()) if pool else self._all
        return [victim for victim in victims if victim.main not in self._state.preempting]

    @cached_property
    def _all(self) -> list[Victim]:
        return borrowers(self._state, self.now)

    @cached_property
    def _by_pool(self) -> dict[Pool, list[Victim]]:
        by_pool: dict[Pool, list[Victim]] = {}
        for victim in self._all:
            for pool in {part.pool: None for part in victim.parts}:
                by_pool.setdefault(pool, []).append(victim.within([pool]))
        return by_pool


class Reclaimer:
    """New demand is looked at at once, and the rest once an interval if anything has changed."""

    def __init__(self, state: ClusterState, claims: Claims) -> None:
        self._state = state
        self._claims = claims
        self._clients: dict[Client, None] = {}
        self._agents: dict[Pool, None] = {}
        self._failed: set[Client | DemandGroup] = set()
        self._standings: dict[Role, set[Standing]] = {}  # Those of each role's borrowed work.
        self._retry_at: dict[Client, float] = {}  # A minimum run time in its way ends then.
        self._seen_revision = 0
        self._due = 0.0
        self._unfinished: dict[Client, None] = {}
        self._ran_at = 0.0

    def consider(self, clients: Iterable[Client]) -> None:
        if self._state.revocable:
            self._clients |= dict.fromkeys(clients)

    def reconsider(self) -> None:
        self._due = 0.0

    def check_bookings(self, agent: Pool) -> None:
        if agent.bookings:
            self._agents[agent] = None

    def protected(self, client: Client, now: float) -> float | None:
        """The seconds until a minimum run time ends that may be what the client is waiting for."""
        return self._retry_at[client] - now if client in self._retry_at else None

    def next_wake(self) -> float | None:
        state = self._state
        if not state.revocable or not (state.clients.active or state.clients.short_of_quota):
            return None
        if self._unfinished:
            return state.now
        if state.revision != self._seen_revision:
            return self._due
        return max(self._due, min(self._retry_at.values())) if self._retry_at else None

    def run(self, now: float, *, only_for_bookings: bool) -> list[Reclaim]:
        loans = _Loans(self._state, now)
        reclaims = [taken for agent in self._agents for taken in self._for_bookings(agent, loans)]
        self._agents.clear()
        if only_for_bookings or (self._unfinished and now == self._ran_at):
            return reclaims
        self._ran_at = now
        self._clients |= self._unfinished
        self._unfinished = {}
        if not self._state.revocable:
            self._retry_at.clear()
        elif claimants := self._claimants(now):
            shares = self._shares()
            for client in claimants:
                if not client.declares:
                    reclaims += self._for_undeclared(client, shares, loans)
                for pending in client.heads:
                    if self._unfinished or len(reclaims) >= _VICTIMS_PER_RUN:
                        self._unfinished[client] = None
                    else:
                        reclaims += self._for_demand(client, pending, shares, loans)
        self._clients.clear()
        return reclaims

    def _claimants(self, now: float) -> list[Client]:
        state = self._state
        state.clients.settle_changed()
        state.order.refresh()
        if now >= self._due and (
            state.revision != self._seen_revision
            or now >= min(self._retry_at.values(), default=math.inf)
        ):
            self._due = now + state.policy.interval_seconds
            self._seen_revision = state.revision
            self._failed.clear()
            self._standings.clear()
            self._retry_at.clear()
            self._clients |= state.clients.active
            for waiting in state.clients.short_of_quota.values():
                self._clients |= waiting
        wanting = (c for c in self._clients if c.reclaims and not c.suppressed)
        return sorted(
            (client for client in wanting if client.heads or not client.declares),
            key=lambda c: (
                not is_under_guarantee(c.role),
                [r.share.entry[0] for r in c.counts_in.path[::-1]],
            ),
        )

    def _shares(self) -> ProjectedShares:
        shares = ProjectedShares(self._state)
        for claim in self._claims.by_claimant.values():
            shares.gain(claim.client, claim.amounts.milli)
        return shares

    def _for_bookings(self, agent: Pool, loans: _Loans) -> Iterator[Reclaim]:
        if not agent.bookings:
            return
        preempting, now = self._state.preempting, loans.now
        for offer in booked.intruding_offers(agent, preempting):
            yield self._give_notice(offer, agent.bookings[0].role, "booking", now)
        closed = [booking for booking in agent.bookings if not booking.lendable]

        def lacking(victims: Sequence[Victim]) -> Quantities:
            going = {*parts_of(victims), *(alloc for alloc in agent.allocs if alloc in preempting)}
            staying = [alloc for alloc in agent.allocs if alloc not in going]
            kept = [e for e in booked.unused(agent, staying) if not e.lendable]
            free = agent.total - Resources.sum(alloc.drawn for alloc in staying)
            return booked.total_of(kept) - own_scalars(free)

        if closed and lacking(()) and (candidates := loans.remaining(agent)):
            beyond_help = lacking(candidates)
            victims = cheapest(candidates, lambda some: (lacking(some) - beyond_help).milli) or []
            yield from self._preempt(victims, closed[0].role, "booking", now)

    def _for_demand(
        self, client: Client, pending: PendingDemand, shares: ProjectedShares, loans: _Loans
    ) -> list[Reclaim]:
        group = pending.group
        claim = self._claims.by_claimant.get((client, group))
        before = claim.tasks if claim else {}
        wanted = group.backlog(max(_TASKS_AT_ONCE, 2 * sum(before.values()), group.demand.gang))
        if group in self._failed or wanted <= sum(before.values()):
            return []
        view = Availability(self._state, client, group, Rank.CLAIM)
        possible = modes(client, group)
        guaranteed = min(_guaranteed_tasks(view, group.shape), wanted) if False in possible else 0
        yielding = {b: self._yielding_to(client, pending, b, guaranteed > 0) for b in possible}
        displaces = any(yielding.values())
        has_richer = shares.has_richer_borrower(client)
        if guaranteed <= sum(before.values()) and not (has_richer or displaces):
            return []
        placers = (Placer(view, group, borrowing) for borrowing in possible)
        if forgone := max((placer.room_forgone(wanted) for placer in placers), default=0):
            # Nobody dies for a preference, so it takes only what its guarantee needs beyond that.
            wanted = guaranteed = guaranteed - forgone
            if wanted <= sum(before.values()):
                return []

        remaining = loans.remaining()
        ripe = [victim for victim in remaining if victim.protected_until <= loans.now]

        def candidates(own: Collection[Standing], among: list[Victim] = ripe) -> list[Victim]:
            return [
                victim
                for victim in among
                if victim.role is not client.role
                or (standing(victim.main) in own and not _is_promoted_first(victim, view, pending))
            ]

        search = ClaimSearch(view, group, shares, before, _VICTIMS_PER_RUN)
        if guaranteed:
            own = yielding[False]
            self._claim_guarantee(search, guaranteed, candidates(own), candidates(own, remaining))
        by_right, firm = set(search.victims), search.claimed
        for borrowing in possible:
            for ground in (Ground.FAIR_SHARE, Ground.DUE) if has_richer else ():
                search.extend(wanted, borrowing, ground, candidates(()))
            if own := yielding[borrowing]:
                search.extend(wanted, borrowing, Ground.FAIR_SHARE, candidates(own))
            firm = firm if borrowing else search.claimed
        search.spare_the_needless(borrowing=not firm)
        self._note_outcome(client, group, search, wanted, loans)
        awaited = [alloc for alloc in self._state.preempting if alloc.pool in search.tasks]
        has_right = guaranteed or any(
            alloc.client.role is client.role and displaces for alloc in awaited
        )
        if search.tasks == before or not (search.victims or (has_right and awaited)):
            return []

        roles = client.role.quota_ancestors + (
            (self._state.tree.root,) if firm > guaranteed else ()
        )
        victims = [*search.victims.values()]
        awaited += parts_of(victims)
        until = self._lapse(loans.now)
        self._claims.add(
            Claim(client, group, until, victims=awaited, tasks=search.tasks, roles=roles)
        )
        grounds = {
            "guarantee": [victim for victim in victims if victim.main in by_right],
            "fair share": [victim for victim in victims if victim.main not in by_right],
        }
        return [
            reclaim
            for ground, some in grounds.items()
            for reclaim in self._preempt(some, client.role.name, ground, loans.now)
        ]

    def _claim_guarantee(
        self, search: ClaimSearch, tasks: int, ripe: list[Victim], in_time: list[Victim]
    ) -> None:
        """The last resort is only for what would not be had `in_time`, after minimum run times."""
        if len(ripe) < len(in_time):
            trial = search.restarted(self._shares())
            trial.extend(tasks, False, Ground.GUARANTEE, in_time)
        else:
            trial = search
        search.extend(tasks, False, Ground.GUARANTEE, ripe)
        later = max(trial.claimed - search.claimed, 0)
        search.extend(tasks - later, False, Ground.LAST_RESORT, ripe)

    def _note_outcome(
        self, client: Client, group: DemandGroup, search: ClaimSearch, wanted: int, loans: _Loans
    ) -> None:
        if search.is_cut_short and search.victims:
            self._unfinished[client] = None
        elif search.claimed < wanted:
            self._failed.add(group)
            self._await_min_run(client, loans.remaining(), loans.now)

    def _yielding_to(
        self, client: Client, pending: PendingDemand, borrowing: bool, guaranteed: bool
    ) -> set[Standing]:
        """The standings of the role's own borrowed work that makes way for the demand."""
        role = client.role
        if not role.borrowed:
            return set()
        if role not in self._standings:
            allocs = (alloc for each in role.clients.values() for alloc in each.allocs)
            self._standings[role] = {standing(a) for a in allocs if a in self._state.revocable}
        peer = Standing(True, pending.demand.priority) if guaranteed and not borrowing else None
        standings = self._standings[role]
        return {s for s in standings if s == peer or _yields(s, client, pending, borrowing)}

    def _await_min_run(self, client: Client, victims: Iterable[Victim], now: float) -> None:
        if ends := [v.protected_until for v in victims if v.protected_until > now]:
            self._retry_at[client] = min(ends)

    def _for_undeclared(
        self, client: Client, shares: ProjectedShares, loans: _Loans
    ) -> list[Reclaim]:
        """A client with no demand counts as wanting its guarantee, less what is free for it."""
        state = self._state
        if (client, None) in self._claims.by_claimant or client in self._failed:
            return []
        view = Availability(state, client, None, Rank.CLAIM)
        names = {name: None for role in client.role.quota_ancestors for name in role.unmet}
        wanted = Quantities({name: view.quota().unmet_guarantee(name) for name in names})
        if not wanted:
            return []
        self._failed.add(client)
        freed = freed_by(state.preempting)

        def available(pool: Pool) -> Quantities:
            if exclusion(state, client, pool) or (
                not pool.is_agent and not client.subscription.takes_external
            ):
                return Quantities()
            free = pool.free + freed.get(pool, EMPTY)
            return Quantities(charge_for(view.available(pool, free, borrowing=False)).firm)

        wanted -= Quantities.sum(map(available, dict.fromkeys([*state.pools.with_free(), *freed])))
        now = loans.now
        others = [v for v in loans.remaining() if v.role is not client.role] if wanted else []
        victims: dict[Allocation, Victim] = {}
        later = Quantities.sum(
            victim.frees
            for victim in others
            if victim.protected_until > now
            and shares.spares_guarantees(client.role, [victim], wanted.milli, last_resort=False)
        )
        for last_resort, victim in product((False, True), others):
            if (
                victim.protected_until > now
                or victim.main in victims
                or not victim.frees & (wanted - later if last_resort else wanted)
                or not shares.spares_guarantees(client.role, [victim], wanted.milli, last_resort)
            ):
                continue
            parts = freed_by(victim.parts)
            before = Quantities.sum(map(available, parts))
            for pool, drawn in parts.items():
                freed[pool] = freed.get(pool, EMPTY) + drawn
            if gained := (Quantities.sum(map(available, parts)) - before) & wanted:
                wanted -= gained
                victims[victim.main] = victim
                shares.lose(victim.parts)
            else:
                for pool, drawn in parts.items():
                    freed[pool] -= drawn
        if wanted:
            self._await_min_run(client, others, now)
        if not victims:
            return []
        claim = Claim(client, None, self._lapse(now), roles=client.role.quota_ancestors)
        claim.victims = parts_of(victims.values())
        claim.pools = {pool: some.scalars for pool, some in freed_by(claim.victims).items()}
        self._claims.add(claim)
        shares.gain(client, claim.amounts.milli)
        return [*self._preempt(victims.values(), client.role.name, "guarantee", now)]

    def _lapse(self, now: float) -> float:
        return now + self._state.policy.reclaim_grace_seconds + self._state.policy.hold_seconds

    def _preempt(
        self, victims: Iterable[Victim], claimant: str, ground: str, now: float
    ) -> Iterator[Reclaim]:
        for part in parts_of(victims):
            if part not in self._state.preempting:
                yield self._give_notice(part, claimant, ground, now)

    def _give_notice(self, alloc: Allocation, claimant: str, ground: str, now: float) -> Reclaim:
        """The notice covers what the task or offer holds of external providers."""
        state, role = self._state, alloc.grant.role
        deadline = now if alloc.is_offer else now + state.policy.reclaim_grace_seconds
        state.preempting |= dict.fromkeys(with_pairs(state, alloc), deadline)
        did = "was offered" if alloc.is_offer else "borrowed"
        reason = f"{claimant} needs what {role} {did}, for its {ground}"
        if role == claimant:
            reason = f"{claimant} needs what it {did}, for work that comes first"
        return Reclaim(alloc.grant, claimant, reason, deadline)


def _guaranteed_tasks(view: Availability, shape: Amounts) -> int:
    """How many tasks the guarantees cover. Resources that they omit ride along."""
    quota = view.quota()
    named = [name for name in shape if open_guarantee(view.client.role, name)]
    return min((quota.unmet_guarantee(name) // shape[name] for name in named), default=0)


def _yields(borrowed: Standing, client: Client, pending: PendingDemand, borrowing: bool) -> bool:
    """Whether borrowed work makes way for a demand of its own role, placed in this mode.

    Work that waits to become firm does not die for a newcomer that is no more important. And what
    is taken for borrowing goes only to work of a higher standing, so it is never taken back.
    """
    possible, priority = modes(client, pending.group), pending.demand.priority
    if borrowing:
        return False in possible and not borrowed.promotable and priority >= borrowed.priority
    return not borrowed.promotable or True not in possible or priority > borrowed.priority


def _is_promoted_first(victim: Victim, view: Availability, pending: PendingDemand) -> bool:
    """Whether the quota that a demand claims should go to this older work of its own role.

    Work that is too large for that quota cannot become firm, and so makes way.
    """
    if _yields(standing(victim.main), view.client, pending, borrowing=False):
        return False
    holds = victim.holds.milli
    return within(holds, view.quota(after_reclaim=True).allowance(holds, borrowing=False))
