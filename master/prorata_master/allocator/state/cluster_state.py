"""The record of who holds what. Every total elsewhere is derived from its allocations."""

from __future__ import annotations

import math

from prorata_core.resources import Resources
from prorata_master.allocator.model import Grant, Policy
from prorata_master.allocator.state.amounts import Charge, Tally, add, charge_for
from prorata_master.allocator.state.clients import Clients
from prorata_master.allocator.state.demand import DemandGroup
from prorata_master.allocator.state.entities import Allocation, Client, Owner, Pool
from prorata_master.allocator.state.fair_order import FairOrder
from prorata_master.allocator.state.filters import Filters
from prorata_master.allocator.state.guaranteed_room import GuaranteedRoom
from prorata_master.allocator.state.pools import Pools
from prorata_master.allocator.state.ranking import Ranking
from prorata_master.allocator.state.role_tree import RoleTree
from prorata_master.allocator.state.set_asides import SetAsides
from prorata_master.allocator.state.usage import Usage

# What accelerator tasks need beside them is remembered for about this many clusters' worth.
_MIX_CLUSTERFULS = 4
_HORIZON_SECONDS = 24 * 3600
_DRAWS_KEPT = 256


class ClusterState:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.order: FairOrder[Client] = FairOrder()
        self.tree = RoleTree(self.order, policy)
        self.pools = Pools()
        self.usage = Usage(self.order, remembers=policy.fairness == "hdrf")
        self.clients = Clients(self.tree, self.order, self.usage)
        self.set_asides = SetAsides(self.pools, self.clients)
        self.guaranteed_room = GuaranteedRoom(self.pools, self.set_asides)
        self._room_arranged = 0, 0  # It was for this revision and layout.
        self.filters = Filters(self.pools, policy.interval_seconds)
        self.allocs: dict[Grant, Allocation] = {}
        self.revocable: dict[Allocation, None] = {}
        self.preempting: dict[Allocation, float] = {}  # The values are deadlines.
        self.paired: dict[Grant, list[Allocation]] = {}  # The key is the grant on the agent.
        self.booked_by_role: dict[str, Tally] = {}
        self.accelerator_mix: dict[str, Tally] = {}  # Recent tasks with each took this in all.
        self.timed_tasks = Ranking[Allocation]()  # Those with a duration, by when it ends.
        self.now = 0.0  # The last cycle began at this time.
        # Like tasks often go to like agents, which can then share what is left of them too. Each
        # has what was free, taken and left, and is under the identity of the first.
        self._draws: dict[int, tuple[Resources, Resources, Resources]] = {}
        self.revision = 0
        self.unsettled_cycles = 0  # Only a bug makes a cycle hit its cap of rounds.

    @property
    def is_dirty(self) -> bool:
        """Whether a cycle has anything to look at."""
        clients = self.clients
        has_news = clients.woken or clients.changed or clients.loosened or clients.headroom_grew
        return bool(self.pools.dirty or has_news)

    @property
    def horizon(self) -> float:
        """A reservation that starts after this time is too distant to idle resources for."""
        return self.now + max(_HORIZON_SECONDS, self.usage.longest_run_seconds)

    def end_of(self, alloc: Allocation) -> float:
        """When a task's time limit ends it. One that has overrun is taken to have no limit."""
        end = alloc.started + (alloc.terms.duration or math.inf)
        return end if self.now < end + self.policy.hold_seconds else math.inf

    def arrange_guaranteed_room(self) -> None:
        """Call it before a round, and after it. On one agent a sum is all there is to keep."""
        room, version = self.guaranteed_room, (self.revision, self.pools.layout)
        if (room.on or "cpus" in self.tree.root.need) and version != self._room_arranged:
            self._room_arranged = version
            roles = self.tree.under_guarantee if len(self.pools.by_id) > 1 else ()
            unbooked = (role for role in roles if role.name not in self.booked_by_role)
            room.arrange(unbooked, (alloc.pool for alloc in self.revocable))

    def learn_mix(self, group: DemandGroup, tasks: int) -> None:
        mix = self.accelerator_mix.setdefault(group.accelerator, {})
        add(mix, group.shape, tasks)
        if mix[group.accelerator] > _MIX_CLUSTERFULS * self.order.total[group.accelerator]:
            add(mix, {name: amount // 2 for name, amount in mix.items()}, -1)

    def count_in_job(self, alloc: Allocation, tasks: int) -> None:
        client, job = alloc.client, alloc.terms.job
        agents = client.jobs.setdefault(job, {})
        agents[alloc.pool] = agents.get(alloc.pool, 0) + tasks
        if not agents[alloc.pool]:
            del agents[alloc.pool]
        if not agents:
            del client.jobs[job]
            self.clients.wake(client)  # The job is no longer tied to one value of a label.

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
        if alloc.terms.duration:
            self.timed_tasks.put(alloc, alloc.started + alloc.terms.duration)
        if alloc.terms.job and not alloc.is_offer and alloc.pool.is_agent:
            self.count_in_job(alloc, 1)
        if not alloc.is_offer and self.clients.principals.names:
            self.clients.changed[client] = None  # It may have a new owner.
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
        if alloc.terms.duration:
            self.timed_tasks.discard(alloc)
        if alloc.terms.job and pool.is_agent:
            self.count_in_job(alloc, -grant.tasks if alloc.is_offer else -1)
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
        pool.revision = self.revision

    def loosen_quota(self) -> None:
        self.revision += 1
        self.clients.all_quota_loosened()

    def _draw(self, alloc: Allocation, drawn: Resources, charge: Charge) -> None:
        pool = alloc.pool
        before = pool.free
        known = self._draws.get(id(before))
        if known and (drawn is known[1] or drawn == known[1]):
            pool.draw(drawn, known[2])
        else:
            pool.draw(drawn)
            if len(self._draws) >= _DRAWS_KEPT:
                self._draws.clear()
            if not pool.overdrawn:
                self._draws[id(before)] = before, drawn, pool.free
        self.pools.index.stale[pool] = None
        if alloc.is_offer:
            self.order.serve(alloc.client.share, charge.exclusive)
        else:
            self.order.charge(alloc.client.share, charge.exclusive, 1)
        self._charge(alloc, charge, 1)

    def _charge(self, alloc: Allocation, charge: Charge, sign: int) -> None:
        client = alloc.client
        self.revision = alloc.pool.revision = self.revision + 1
        self.tree.charge(client.role, charge, sign)
        self.usage.touched[client] = None
        if name := alloc.terms.owner:
            owner = client.owners.get(name) or client.owners.setdefault(name, Owner())
            add(owner.held, charge.exclusive, sign)
            if alloc.is_offer and sign > 0:
                owner.served = self.revision
        for kind in charge.shared:
            self.order.charge_copy(client.share, (alloc.pool, kind), {kind.name: kind.size}, sign)
