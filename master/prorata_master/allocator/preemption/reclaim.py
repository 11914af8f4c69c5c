"""Taking back what was lent: for a booking, for a guarantee, or for a role under its fair share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from prorata_core.resources import Quantities, Resources
from prorata_master.allocator.model import Reclaim
from prorata_master.allocator.placement.placement import ways
from prorata_master.allocator.placement.quota import is_owed, open_guarantee
from prorata_master.allocator.placement.room import View, barred
from prorata_master.allocator.preemption.claim_search import ClaimSearch
from prorata_master.allocator.preemption.claims import Claim, Claims
from prorata_master.allocator.preemption.standing import Standing
from prorata_master.allocator.preemption.victims import (
    Victim,
    borrowers,
    fewest,
    freed_by,
    parts_of,
)
from prorata_master.allocator.state import earmarks
from prorata_master.allocator.state.amounts import Amounts, charge_for
from prorata_master.allocator.state.clients import Client
from prorata_master.allocator.state.demand import Queue, Want
from prorata_master.allocator.state.ledger import Entry, Ledger
from prorata_master.allocator.state.pools import EMPTY, Pool

_TASKS_AT_ONCE = 1024


class Reclaimer:
    """New demand is looked at at once, and the rest once an interval if anything has changed."""

    def __init__(self, ledger: Ledger, claims: Claims) -> None:
        self._ledger = ledger
        self._claims = claims
        self._clients: dict[Client, None] = {}
        self._agents: dict[Pool, None] = {}
        self._in_vain: set[Client | Queue] = set()
        self._seen_revision = 0
        self._due = 0.0

    def consider(self, clients: Iterable[Client]) -> None:
        if self._ledger.loans:
            self._clients |= dict.fromkeys(clients)

    def reconsider(self) -> None:
        self._due = 0.0

    def check_earmarks(self, agent: Pool) -> None:
        if agent.earmarks:
            self._agents[agent] = None

    def next_wake(self) -> float | None:
        ledger = self._ledger
        waiting = ledger.clients.active or ledger.clients.short_of_quota
        changed = ledger.revision != self._seen_revision
        return self._due if ledger.loans and waiting and changed else None

    def run(self, now: float) -> list[Reclaim]:
        reclaims = [taken for agent in self._agents for taken in self._for_earmarks(agent, now)]
        self._agents.clear()
        if self._ledger.loans and (claimants := self._claimants(now)):
            standing = self._standing()
            for client in claimants:
                if not client.declares:
                    reclaims += self._for_undeclared(client, standing, now)
                for want in client.heads:
                    reclaims += self._for_demand(client, want, standing, now)
        self._clients.clear()
        return reclaims

    def _claimants(self, now: float) -> list[Client]:
        ledger = self._ledger
        ledger.clients.settle_changed()
        ledger.order.refresh()
        if now >= self._due and ledger.revision != self._seen_revision:
            self._due = now + ledger.policy.interval_seconds
            self._seen_revision = ledger.revision
            self._in_vain.clear()
            self._clients |= ledger.clients.active
            for waiting in ledger.clients.short_of_quota.values():
                self._clients |= waiting
        wanting = (c for c in self._clients if c.reclaims and not c.suppressed)
        return sorted(
            (client for client in wanting if client.heads or not client.declares),
            key=lambda c: (not is_owed(c.role), [r.share.entry[0] for r in c.role.path[::-1]]),
        )

    def _standing(self) -> Standing:
        standing = Standing(self._ledger)
        for claim in self._claims.by_claimant.values():
            standing.gain(claim.client.role, claim.amounts.milli)
        return standing

    def _for_earmarks(self, agent: Pool, now: float) -> Iterator[Reclaim]:
        if not agent.earmarks:
            return
        noticed = self._ledger.noticed
        for offer in earmarks.intruding_offers(agent, noticed):
            victims = [Victim((offer,), offer.drawn.quantities)]
            yield from self._notice(victims, agent.earmarks[0].role, "booking", now)
        candidates = borrowers(self._ledger, (e for e in agent.entries if e in self._ledger.loans))
        closed = [earmark for earmark in agent.earmarks if not earmark.lendable]

        def lacking(victims: Sequence[Victim]) -> Quantities:
            going = {*parts_of(victims), *(entry for entry in agent.entries if entry in noticed)}
            staying = [entry for entry in agent.entries if entry not in going]
            kept = [e for e in earmarks.unused(agent, staying) if not e.lendable]
            free = agent.total - Resources.sum(entry.drawn for entry in staying)
            return earmarks.total_of(kept) - earmarks.own_scalars(free)

        if closed and candidates:
            beyond_help = lacking(candidates)
            victims = fewest(candidates, lambda some: (lacking(some) - beyond_help).milli) or []
            yield from self._notice(victims, closed[0].role, "booking", now)

    def _for_demand(
        self, client: Client, want: Want, standing: Standing, now: float
    ) -> list[Reclaim]:
        queue = want.queue
        claim = self._claims.by_claimant.get((client, queue))
        before = claim.tasks if claim else {}
        wanted = queue.backlog(max(_TASKS_AT_ONCE, 2 * sum(before.values()), queue.demand.gang))
        if queue in self._in_vain or wanted <= sum(before.values()):
            return []
        view = View(self._ledger, client, self._claims.by_claimant.values(), queue)
        possible = ways(client, queue)
        guaranteed = min(_guaranteed_tasks(view, queue.shape), wanted) if False in possible else 0
        if guaranteed <= sum(before.values()) and not standing.has_richer_borrower(client.role):
            return []

        candidates = [
            v for v in borrowers(self._ledger, self._ledger.loans) if _may_end(v, want, client)
        ]
        search = ClaimSearch(view, queue, standing, candidates, before)
        search.extend(guaranteed, borrowing=False, by_right=True)
        by_right, firm = set(search.victims), search.claimed
        for borrowing in possible if standing.has_richer_borrower(client.role) else ():
            search.extend(wanted, borrowing, by_right=False)
            firm = firm if borrowing else search.claimed
        search.spare_the_needless()
        if search.claimed < wanted:
            self._in_vain.add(queue)
        awaited = [entry for entry in self._ledger.noticed if entry.pool in search.tasks]
        if search.tasks == before or not (search.victims or (guaranteed and awaited)):
            return []

        roles = client.role.ruled + ((self._ledger.tree.root,) if firm > guaranteed else ())
        victims = [*search.victims.values()]
        awaited += parts_of(victims)
        self._claims.add(
            Claim(client, queue, self._lapse(now), victims=awaited, tasks=search.tasks, roles=roles)
        )
        return [
            reclaim
            for victim in victims
            for reclaim in self._notice(
                [victim],
                client.role.name,
                "guarantee" if victim.main in by_right else "fair share",
                now,
            )
        ]

    def _for_undeclared(self, client: Client, standing: Standing, now: float) -> list[Reclaim]:
        """It counts as wanting its role's guarantee, less what it could have without a kill."""
        ledger = self._ledger
        if (client, None) in self._claims.by_claimant or client in self._in_vain:
            return []
        view = View(ledger, client, self._claims.by_claimant.values())
        names = {name: None for role in client.role.ruled for name in role.unmet}
        wanted = Quantities({name: view.quota().owed(name) for name in names})
        if not wanted:
            return []
        self._in_vain.add(client)
        freed = freed_by(ledger.noticed)

        def room(pool: Pool) -> Quantities:
            if barred(client, pool) or (
                pool.reach is not None and not client.subscription.takes_external
            ):
                return Quantities()
            free = pool.free + freed.get(pool, EMPTY)
            return Quantities(charge_for(view.room(pool, free, borrowing=False)).firm)

        wanted -= Quantities.sum(map(room, dict.fromkeys([*ledger.pools.stocked(), *freed])))
        claim = Claim(client, None, self._lapse(now), roles=client.role.ruled)
        victims = []
        for victim in borrowers(ledger, ledger.loans) if wanted else ():
            if victim.main.client.role is client.role or not victim.frees & wanted:
                continue
            before = Quantities.sum(room(part.pool) for part in victim.parts)
            for part in victim.parts:
                freed[part.pool] = freed.get(part.pool, EMPTY) + part.drawn
            if (
                gained := (Quantities.sum(room(part.pool) for part in victim.parts) - before)
                & wanted
            ):
                wanted -= gained
                victims.append(victim)
        if not victims:
            return []
        claim.victims = parts_of(victims)
        claim.pools = {pool: some.scalars for pool, some in freed_by(claim.victims).items()}
        self._claims.add(claim)
        standing.lose(claim.victims)
        standing.gain(client.role, claim.amounts.milli)
        return [*self._notice(victims, client.role.name, "guarantee", now)]

    def _lapse(self, now: float) -> float:
        return now + self._ledger.policy.reclaim_grace_seconds + self._ledger.policy.hold_seconds

    def _notice(
        self, victims: Iterable[Victim], claimant: str, ground: str, now: float
    ) -> Iterator[Reclaim]:
        for victim in victims:
            main: Entry = victim.main
            deadline = now if main.is_offer else now + self._ledger.policy.reclaim_grace_seconds
            self._ledger.noticed |= dict.fromkeys(victim.parts, deadline)
            did = "was offered" if main.is_offer else "borrowed"
            reason = f"{claimant} needs what {main.grant.role} {did}, for its {ground}"
            yield Reclaim(main.grant, claimant, reason, deadline)


def _guaranteed_tasks(view: View, shape: Amounts) -> int:
    """How many tasks the guarantees cover. Resources that they omit ride along."""
    quota = view.quota()
    named = [name for name in shape if open_guarantee(view.client.role, name)]
    return min((quota.owed(name) // shape[name] for name in named), default=0)


def _may_end(victim: Victim, want: Want, client: Client) -> bool:
    """A role's own work does not die for more work that is no more important."""
    task = victim.main
    if task.client.role is not client.role or task.is_offer:
        return True
    return want.demand.revocable == "never" or want.demand.priority > task.priority
