"""The record of who holds what. Every total elsewhere is derived from its entries."""

from __future__ import annotations

from dataclasses import dataclass

from prorata_core.resources import Resources
from prorata_master.allocator.model import Grant, Policy
from prorata_master.allocator.state.amounts import Charge, Tally, add, charge_for
from prorata_master.allocator.state.clients import Client, Clients
from prorata_master.allocator.state.fair_order import FairOrder
from prorata_master.allocator.state.filters import Filters
from prorata_master.allocator.state.pools import Pool, Pools
from prorata_master.allocator.state.role_tree import RoleTree


@dataclass(eq=False, slots=True)
class Entry:
    grant: Grant
    client: Client
    pool: Pool
    drawn: Resources
    """What it takes out of the pool's free resources."""
    charge: Charge
    is_offer: bool
    started: float = 0.0
    priority: int = 0

    @property
    def covers_demand(self) -> bool:
        return self.is_offer and bool(self.grant.tasks) and self.grant.paired_with is None


class Ledger:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.order: FairOrder[Client] = FairOrder()
        self.tree = RoleTree(self.order, rescales=policy.fairness == "hdrf")
        self.pools = Pools()
        self.clients = Clients(self.tree, self.order)
        self.filters = Filters(self.pools, policy.interval_seconds)
        self.entries: dict[Grant, Entry] = {}
        self.loans: dict[Entry, None] = {}  # the revocable entries
        self.noticed: dict[Entry, float] = {}  # those being reclaimed, and their deadlines
        self.companions: dict[Grant, list[Entry]] = {}  # external entries by their agent's grant
        self.earmarked: dict[str, Tally] = {}  # by role, over all agents
        self.revision = 0

    @property
    def has_news(self) -> bool:
        """Whether a cycle has anything to look at."""
        clients = self.clients
        return bool(self.pools.fresh or clients.woken or clients.changed or clients.headroom_grew)

    def enter(self, entry: Entry) -> None:
        grant, client = entry.grant, entry.client
        self.entries[grant] = entry
        entry.pool.entries[entry] = None
        client.entries[entry] = None
        if grant.paired_with is not None:
            self.companions.setdefault(grant.paired_with, []).append(entry)
        if entry.charge.revocable:
            self.loans[entry] = None
        self._draw(entry, entry.drawn, entry.charge)

    def enlarge(self, entry: Entry, more: Resources) -> None:
        """Add to an offer that has not been sent yet. It gets no second copy of a volume."""
        if entry.charge.shared:
            more = more.where(lambda kind: kind not in entry.charge.shared)
        drawn = entry.pool.source_of(more)
        entry.grant.resources += more
        entry.drawn += drawn
        entry.charge = charge_for(entry.grant.resources)
        if entry.charge.revocable:
            self.loans[entry] = None
        self._draw(entry, drawn, charge_for(more))

    def remove(self, entry: Entry) -> None:
        grant, client, pool = entry.grant, entry.client, entry.pool
        del self.entries[grant], pool.entries[entry], client.entries[entry]
        if grant.paired_with is not None:
            self.companions[grant.paired_with].remove(entry)
            if not self.companions[grant.paired_with]:
                del self.companions[grant.paired_with]
        if self.loans or self.noticed:
            self.loans.pop(entry, None)
            self.noticed.pop(entry, None)
        if entry.covers_demand:
            assert grant.demand_id is not None
            client.backlog.offered(grant.demand_id, -grant.tasks)
            self.clients.changed[client] = None
        pool.restore(entry.drawn)
        self.pools.touch(pool)
        self.order.charge(client.share, entry.charge.exclusive, -1)
        self._charge(entry, entry.charge, -1)
        if self.clients.short_of_quota or self.clients.short_of_headroom:
            self.clients.quota_loosened(client.role.ruled)
            if self.tree.root.need:
                self.clients.quota_loosened((self.tree.root,))

    def set_total(self, pool: Pool, total: Resources, agents: int = 0) -> None:
        growth = dict(total.scalars.milli)
        add(growth, pool.total.scalars.milli, -1)
        self.order.resize(growth, agents)
        self.tree.count_pool(total, 1)
        self.tree.count_pool(pool.total, -1)
        self.pools.set_total(pool, total)
        self.loosen_quota()

    def loosen_quota(self) -> None:
        self.revision += 1
        self.clients.all_quota_loosened()

    def _draw(self, entry: Entry, drawn: Resources, charge: Charge) -> None:
        entry.pool.draw(drawn)
        self.pools.moved[entry.pool] = None
        if entry.is_offer:
            self.order.serve(entry.client.share, charge.exclusive)
        else:
            self.order.charge(entry.client.share, charge.exclusive, 1)
        self._charge(entry, charge, 1)

    def _charge(self, entry: Entry, charge: Charge, sign: int) -> None:
        client = entry.client
        self.revision += 1
        self.tree.charge(client.role, charge, sign)
        for kind in charge.shared:
            self.order.charge_copy(client.share, (entry.pool, kind), {kind.name: kind.size}, sign)
