"""The record of who holds what. Every total elsewhere is derived from its allocations."""

from __future__ import annotations

from prorata_core.resources import Resources
from prorata_master.allocator.model import Grant, Policy
from prorata_master.allocator.state.amounts import Charge, Tally, add, charge_for
from prorata_master.allocator.state.clients import Clients
from prorata_master.allocator.state.entities import Allocation, Client, Pool
from prorata_master.allocator.state.fair_order import FairOrder
from prorata_master.allocator.state.filters import Filters
from prorata_master.allocator.state.pools import Pools
from prorata_master.allocator.state.role_tree import RoleTree


class ClusterState:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.order: FairOrder[Client] = FairOrder()
        self.tree = RoleTree(self.order, policy)
        self.pools = Pools()
        self.clients = Clients(self.tree, self.order)
        self.filters = Filters(self.pools, policy.interval_seconds)
        self.allocs: dict[Grant, Allocation] = {}
        self.revocable: dict[Allocation, None] = {}
        self.preempting: dict[Allocation, float] = {}  # The values are deadlines.
        self.paired: dict[Grant, list[Allocation]] = {}  # The key is the grant on the agent.
        self.booked_by_role: dict[str, Tally] = {}
        self.revision = 0
        self.unsettled_cycles = 0  # Only a bug makes a cycle hit its cap of rounds.

    @property
    def is_dirty(self) -> bool:
        """Whether a cycle has anything to look at."""
        clients = self.clients
        return bool(self.pools.dirty or clients.woken or clients.changed or clients.headroom_grew)

    def enter(self, alloc: Allocation) -> None:
        grant, client = alloc.grant, alloc.client
        self.allocs[grant] = alloc
        alloc.pool.allocs[alloc] = None
        client.allocs[alloc] = None
        if grant.paired_with is not None:
            self.paired.setdefault(grant.paired_with, []).append(alloc)
        if alloc.charge.revocable:
            self.revocable[alloc] = None
        for slot, amount in alloc.gpu_shares:
            alloc.pool.gpu_slots[slot] = alloc.pool.gpu_slots.get(slot, 0) + amount
        self._draw(alloc, alloc.drawn, alloc.charge)

    def enlarge(self, alloc: Allocation, more: Resources) -> None:
        """Add to an offer that has not been sent yet. It gets no second copy of a volume."""
        if alloc.charge.shared:
            more = more.where(lambda kind: kind not in alloc.charge.shared)
        drawn = alloc.pool.source_of(more)
        alloc.grant.resources += more
        alloc.drawn += drawn
        alloc.charge = charge_for(alloc.grant.resources)
        if alloc.charge.revocable:
            self.revocable[alloc] = None
        self._draw(alloc, drawn, charge_for(more))

    def remove(self, alloc: Allocation) -> None:
        grant, client, pool = alloc.grant, alloc.client, alloc.pool
        del self.allocs[grant], pool.allocs[alloc], client.allocs[alloc]
        if grant.paired_with is not None:
            self.paired[grant.paired_with].remove(alloc)
            if not self.paired[grant.paired_with]:
                del self.paired[grant.paired_with]
        if self.revocable or self.preempting:
            self.revocable.pop(alloc, None)
            self.preempting.pop(alloc, None)
        if alloc.covers_demand:
            assert grant.demand_id is not None
            client.backlog.offered(grant.demand_id, -grant.tasks)
            self.clients.changed[client] = None
        pool.restore(alloc.drawn)
        if alloc.gpu_shares:
            pool.gpu_slots = pool.slots_without((alloc,))
        self.pools.mark_dirty(pool)
        self.order.charge(client.share, alloc.charge.exclusive, -1)
        self._charge(alloc, alloc.charge, -1)
        if self.clients.short_of_quota or self.clients.short_of_headroom:
            self.clients.quota_loosened(client.role.quota_ancestors)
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

    def _draw(self, alloc: Allocation, drawn: Resources, charge: Charge) -> None:
        alloc.pool.draw(drawn)
        self.pools.unindexed[alloc.pool] = None
        if alloc.is_offer:
            self.order.serve(alloc.client.share, charge.exclusive)
        else:
            self.order.charge(alloc.client.share, charge.exclusive, 1)
        self._charge(alloc, charge, 1)

    def _charge(self, alloc: Allocation, charge: Charge, sign: int) -> None:
        client = alloc.client
        self.revision += 1
        self.tree.charge(client.role, charge, sign)
        for kind in charge.shared:
            self.order.charge_copy(client.share, (alloc.pool, kind), {kind.name: kind.size}, sign)
