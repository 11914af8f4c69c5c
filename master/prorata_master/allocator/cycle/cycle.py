"""One allocation cycle: two passes over the dirty pools, each in fair order."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator

from prorata_core.resources import Kind, Resources
from prorata_master.allocator.cycle.holds import Holds
from prorata_master.allocator.model import Grant
from prorata_master.allocator.placement.availability import (
    Availability,
    SetAside,
    exclusion,
    without_set_asides,
)
from prorata_master.allocator.placement.placer import Placement, Placer, modes
from prorata_master.allocator.placement.quota import is_under_guarantee
from prorata_master.allocator.placement.whole_offers import is_large_enough, whole_offer
from prorata_master.allocator.preemption.claims import Claims
from prorata_master.allocator.state.amounts import Amounts, charge_for, dominant_share
from prorata_master.allocator.state.booked import withheld_from_all
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.demand import DemandGroup, PendingDemand, Size
from prorata_master.allocator.state.entities import Allocation, Client, Pool
from prorata_master.allocator.state.gpu_slots import GPUS, is_fraction

# Tasks are placed one at a time unless they are tiny. Then a batch is this part of the cluster, or
# of an even share of it, whichever is smaller.
_BATCHES = 1024
_BATCHES_PER_CLIENT = 32
# What one client may cost a cycle, in agents tried, before the rest is left to the next.
_EFFORT = 10_000
_EFFORT_PER_GANG = 10
_EFFORTLESS_GROUPS = 100
_TASKS_PER_SEARCH = 256
# Holds settle in a few rounds. If they ever push one another about, the master must not hang.
_IDLE_ROUNDS = 16


class Cycle:
    def __init__(
        self,
        state: ClusterState,
        holds: Holds,
        claims: Claims,
        bundles: Iterator[int],
        now: float,
        everything: bool,
    ) -> None:
        self._state = state
        self._clients = state.clients
        self._holds = holds
        self._claims = claims
        self._bundles = bundles
        self._now = now
        self._everything = everything
        self._guarantees_only = False
        self._offers: dict[Hashable, Allocation] = {}
        self._spent: dict[Pool, set[Kind]] = {}  # shared volumes, which go out once a cycle
        self._guarantee_holds: dict[SetAside, None] = {}  # These bind all of the second pass.
        self.contested: dict[Pool, None] = {}
        self.quota_contested = False
        self._out_of_quota: dict[tuple[DemandGroup, bool], int] = {}  # as of which revision
        self._effort: dict[Client, int] = {}
        self._unplaceable: set[tuple[DemandGroup, bool]] = set()  # gangs that this pass has tried
        self.unfinished: dict[Pool, None] = {}  # dealt out without some postponed client
        # The state of one visit.
        self._passed: set[Client | DemandGroup] = set()
        self._binding: list[SetAside] = []
        self._elsewhere: list[SetAside] = []  # holds that bind only what reaches to other pools
        self._short: set[str] = set()
        self._to_park: list[Client] = []

    def run(self) -> list[Grant]:
        # A hold or a claim that moves or ends during one round frees room for another.
        idle_rounds = 0
        while self._state.is_dirty and idle_rounds < _IDLE_ROUNDS:
            revision = self._state.revision
            self._round()
            idle_rounds += self._state.revision == revision
        self._state.unsettled_cycles += self._state.is_dirty
        self._state.pools.reindex()
        return [alloc.grant for alloc in self._offers.values()]

    def _round(self) -> None:
        pools, clients = self._state.pools, self._clients
        clients.settle_changed()
        if clients.headroom_grew and self._state.tree.has_waiting_guarantee():
            clients.wake_for_headroom()
        # External pools go first: what they have is shared among all of their agents.
        dirty = [*pools.dirty]
        if pools.externals:
            dirty.sort(key=lambda pool: pool.is_agent)
        woken = [*clients.woken]
        pools.dirty.clear()
        clients.woken.clear()
        passes = (True, False) if self._state.tree.under_guarantee else (False,)
        for self._guarantees_only in passes:
            self._pass(dirty, woken)
        # Mostly the task that takes an ended one's place has used the headroom up again.
        if clients.headroom_grew:
            clients.headroom_grew, spare = False, self._state.tree.spare()
            if self._state.tree.has_waiting_guarantee() or any(
                _is_within(size, spare) for size, _ in clients.sizes
            ):
                clients.wake_for_headroom()

    def _pass(self, dirty: Iterable[Pool], woken: list[Client]) -> None:
        self._unplaceable.clear()
        self._out_of_quota.clear()
        if self._clients.undeclared and not self._guarantees_only:
            dirty = self._hand_out_whole(dirty)
        for pool in dirty:
            if not self._anyone_waits():
                return
            self._visit(pool)
        for client in woken:
            if client.active and (not self._guarantees_only or is_under_guarantee(client.role)):
                self._search(client)

    def _hand_out_whole(self, pools: Iterable[Pool]) -> Iterator[Pool]:
        """A shortcut for agents that go whole to whoever is next. Yields the rest, to visit."""
        state, order, filters = self._state, self._state.order, self._state.filters
        if state.tree.root.need or state.booked_by_role or self._claims.by_claimant:
            yield from pools
            return
        for pool in pools:
            free = pool.free
            if not free.is_plain or not pool.is_agent or pool.gpu_slots or self._clients.postponed:
                yield pool
                continue
            client = order.first()
            if pool in filters.on:
                client = order.first_of(filters.unless_refused(pool))
            if (
                client is None
                or client.declares
                or client.role.quota_ancestors
                or exclusion(client, pool)
                or not is_large_enough(free, client.minimums)
                or (pool.allocs and (client, pool) in self._offers)
                or self._guarantee_holds
            ):
                yield pool
                continue
            grant = Grant(client.framework_id, client.role.name, pool.id, free)
            charge = pool.charge if free is pool.total else charge_for(free)
            alloc = Allocation(grant, client, pool, free, charge, True, self._now)
            self._offers[grant] = alloc
            state.enter(alloc)

    def _anyone_waits(self) -> bool:
        if self._guarantees_only:
            return self._state.tree.has_waiting_guarantee()
        return bool(self._clients.active)

    def _search(self, client: Client) -> None:
        """Visit the pools that a woken client could use. Others may come first there."""
        self._binding, self._elsewhere = [], []
        if not client.declares:
            for pool in self._state.pools.with_free():
                if not client.active:
                    return
                if self._whole_offer(client, pool):
                    self._visit(pool)
            return
        for group in [
            pending.group for pending in client.heads if pending.group not in client.searched
        ]:
            if client in self._clients.postponed:
                return
            if not self._guarantees_only:
                client.searched.add(group)
            visited: set[Pool] = set()
            while agents := self._agents_for(client, group, visited):
                for agent in agents:
                    visited.add(agent)
                    if client.active and group.head():
                        self._visit(agent)
                if client in self._clients.postponed:
                    return

    def _agents_for(self, client: Client, group: DemandGroup, visited: set[Pool]) -> list[Pool]:
        gang = group.demand.gang
        if not client.active or not group.head() or not self._in_pass(client, group):
            return []
        self._binding, self._elsewhere = [], []
        view = self._view(client, group)
        for borrowing in self._modes(client, group):
            if self._out_of_quota.get((group, borrowing)) == self._state.revision:
                continue
            placer = Placer(view, group, borrowing)
            tasks = group.backlog(max(gang, len(visited), _TASKS_PER_SEARCH))
            agents = (
                agent for agent in placer.candidates(gang) if gang > 1 or agent not in visited
            )
            placements = placer.spread(agents, tasks)
            if not placements and not self._guarantees_only:
                self._spend(client, placer.agents_tried)
            if placer.allowance and not placer.quota_allows(gang):
                self._clients.wait_for_quota(client)
            if sum(placement.tasks for placement in placements) >= gang:
                return [
                    placement.agent for placement in placements if placement.agent not in visited
                ]
        return []

    def _visit(self, pool: Pool) -> None:
        """Deal out one pool, starting again from the top of the order after each offer."""
        if not pool.active:
            return
        self._passed = set()
        self._binding = (
            [*self._guarantee_holds] if self._guarantee_holds and not self._guarantees_only else []
        )
        self._elsewhere = []
        self._short = set()
        short_handed, revision = bool(self._clients.postponed), self._state.revision
        while self._is_wanted(pool) and self._serve_next(pool):
            pass
        if short_handed or (self._clients.postponed and self._state.revision != revision):
            self.unfinished[pool] = None
        for aside in self._binding:
            self.quota_contested |= aside.quota_hold is not None
            if pool in aside.pools:
                self.contested[pool] = None
        while self._to_park:
            client = self._to_park.pop()
            client.parked = True
            self._clients.settle(client)

    def _is_wanted(self, pool: Pool) -> bool:
        """A quick test that spares a walk over every client when only crumbs are left."""
        if self._clients.undeclared:
            return bool(pool.free)
        if not pool.is_agent or any(pool in c.pools for c in self._claims.by_claimant.values()):
            return True  # No hold binds a claimant.
        free = without_set_asides(pool.free, pool, self._binding) if self._binding else pool.free
        tree = self._state.tree
        firm = free - withheld_from_all(self._state, pool, free) if pool.bookings else free
        for size, borrows in self._clients.sizes:
            if not self._has_room(free if borrows else firm, size):
                continue
            if borrows or not tree.root.need or not free.is_plain or self._state.pools.externals:
                return True
            if _is_within(size, tree.spare()) or tree.has_waiting_guarantee():
                return True
            self._clients.short_of_headroom = True
        return False

    def _has_room(self, free: Resources, size: Size) -> bool:
        have = free.quantities.milli
        for name, amount in size:
            if have.get(name, 0) < amount and name not in self._state.pools.external_names:
                return False
        return True

    def _serve_next(self, pool: Pool) -> bool:
        """Returns whether the visit should go on."""
        order = self._state.order
        has_business = self._business_test(pool)
        first = order.first()
        if first and not has_business(first):
            first = order.first_of(has_business)
        if first is None:
            return False
        return self._serve(first, pool) or any(
            self._serve(client, pool) for client in order.walk(has_business)
        )

    def _business_test(self, pool: Pool) -> Callable[[Client], bool]:
        """Test if a client is eligible and holds no other agent that is nearer to having room.

        Large tasks gather at the front of the order, so most visits pass many of them.
        """
        holds, passed, elsewhere = self._holds.by_client, self._passed, self._elsewhere
        if not holds or not pool.is_agent:
            return self._is_eligible
        nearness: dict[Size, float] = {}

        def has_business(client: Client) -> bool:
            hold = holds.get(client)
            if hold is None or client in passed or self._guarantees_only or self._clients.postponed:
                return self._is_eligible(client)
            if len(client.heads) != 1 or hold.quota_hold or pool in hold.pools:
                return True
            group = client.heads[0].group
            if (near := nearness.get(group.size)) is None:
                near = nearness[group.size] = self._holds.nearness(pool, group.shape)
            if near > hold.nearness:
                return True
            passed.add(client)
            elsewhere.append(hold)
            return False

        return has_business

    def _is_eligible(self, client: Client) -> bool:
        if client in self._passed or client in self._clients.postponed:
            return False
        return not self._guarantees_only or is_under_guarantee(client.role)

    def _spend(self, client: Client, effort: int) -> None:
        self._effort[client] = self._effort.get(client, 0) + effort
        if self._effort[client] > _EFFORT:
            self._clients.postponed[client] = None

    def _serve(self, client: Client, pool: Pool) -> bool:
        """Returns whether anything changed."""
        if client.declares:
            return self._serve_demand(client, pool)
        offer = self._whole_offer(client, pool)
        if offer is None or not pool.bookings:  # Using a booking can leave more to borrow.
            self._passed.add(client)
        if offer is None:
            return False
        alloc = self._grant((client, pool), client, pool, offer)
        if alloc.charge.shared:
            self._spent.setdefault(pool, set()).update(alloc.charge.shared)
        if self._claims.by_claimant:
            self._claims.served_whole(client, pool, alloc.grant)
        return True

    def _whole_offer(self, client: Client, pool: Pool) -> Resources | None:
        spent = self._spent.get(pool, ())
        offer = whole_offer(self._view(client), pool, self._guarantees_only, spent)
        if isinstance(offer, str):
            if offer != "filtered" and client.role.quota_ancestors:
                self._park_if_at_limit(client)
            return None
        if offer.is_plain or self._everything or not all(kind.shared for kind in offer):
            return offer
        return None

    def _serve_demand(self, client: Client, pool: Pool) -> bool:
        for pending in client.heads:
            group = pending.group
            due = group not in self._passed and self._in_pass(client, group)
            if not due or self._pass_if_stalled(client, group):
                continue
            roomy = not pool.is_agent or self._has_room(pool.free, group.size)
            if roomy and self._place(self._view(client, group), pending, pool):
                return True
            self._passed.add(group)
            if self._hold(client, pending, pool):
                return True
        self._passed.add(client)
        if len(client.heads) > _EFFORTLESS_GROUPS:
            self._spend(client, len(client.heads))
        if client.role.quota_ancestors:
            self._park_if_at_limit(client)
        return False

    def _hold(self, client: Client, pending: PendingDemand, pool: Pool) -> bool:
        """Keep room for a demand that was passed. Returns whether that leaves less of `pool`."""
        if self._guarantees_only and self._must_borrow(client, pending.group):
            return False  # A hold of the first pass would hide the room from the second.
        aside = self._holds.by_client.get(client)
        if (
            aside
            and aside.group is pending.group
            and not self._guarantees_only
            and aside in self._guarantee_holds
        ):
            return False  # the first pass placed it; here, later holds would hide its room from it
        if not self._holds.is_moot(client, pending, pool, self._short):
            view = self._view(client, pending.group)
            aside = self._holds.passed(view, pending, pool, self._now, self._short)
        elif aside and (aside.group is not pending.group or pool in aside.pools):
            return False
        if aside and not aside.quota_hold and pool not in aside.pools and not self._guarantees_only:
            self._elsewhere.append(aside)
        elif aside and aside not in self._binding:
            self._binding.append(aside)
            if self._guarantees_only:
                self._guarantee_holds[aside] = None
            return pool in aside.pools
        return False

    def _must_borrow(self, client: Client, group: DemandGroup) -> bool:
        if (possible := modes(client, group)) != (False, True):
            return True in possible
        return not Placer(self._view(client, group), group, False).quota_allows(group.demand.gang)

    def _pass_if_stalled(self, client: Client, group: DemandGroup) -> bool:
        """Skip a group that quota has stopped since the last offer. Its hold stands."""
        if not self._out_of_quota or not all(
            self._out_of_quota.get((group, borrowing)) == self._state.revision
            for borrowing in self._modes(client, group)
        ):
            return False
        aside = self._holds.by_client.get(client)
        if aside and aside.group is group:
            if aside.pools or self._guarantees_only:
                return False
            self._binding.append(aside)
        self._passed.add(group)
        return True

    def _in_pass(self, client: Client, group: DemandGroup) -> bool:
        if not self._guarantees_only:
            return True
        return any(
            name in role.unmet for role in client.role.quota_ancestors for name in group.shape
        )

    def _modes(self, client: Client, group: DemandGroup) -> Iterable[bool]:
        possible = modes(client, group)
        return [mode for mode in possible if not mode] if self._guarantees_only else possible

    def _place(self, view: Availability, pending: PendingDemand, pool: Pool) -> bool:
        group = pending.group
        for borrowing in self._modes(view.client, group):
            if placements := self._placements(Placer(view, group, borrowing), pending, pool):
                if borrowing and group.demand.revocable == "allowed":
                    firm = self._anywhere(Placer(view, group, False), None)
                    placements, borrowing = firm or placements, not firm
                self._offer(view.client, pending, placements, borrowing)
                return True
        return False

    def _placements(self, placer: Placer, pending: PendingDemand, pool: Pool) -> list[Placement]:
        group, gang = pending.group, pending.demand.gang
        if not placer.quota_allows(gang):
            self._clients.wait_for_quota(placer.view.client)
            if not placer.has_reservations():
                self._out_of_quota[group, placer.borrowing] = self._state.revision
                return []
        if not pool.is_agent:
            uses = group.demand.volumes or any(
                name in pool.total.quantities for name in group.shape
            )
            return self._anywhere(placer, None) if uses else []
        placement = placer.fit(pool, 1 if gang > 1 else self._batch_size(pending))
        if not isinstance(placement, Placement):
            if placement.code == "quota":
                self._clients.wait_for_quota(placer.view.client)
            return []
        return self._anywhere(placer, pool) if gang > 1 else [placement]

    def _batch_size(self, pending: PendingDemand) -> int:
        missing, rivals = pending.group.missing(pending), len(self._clients.active)
        if missing == 1 or (rivals == 1 and not self._guarantees_only):
            return missing
        part = 1 / max(_BATCHES, _BATCHES_PER_CLIENT * rivals)
        share = dominant_share(pending.group.shape, self._state.order.total)
        return max(min(int(part / share), missing), 1) if share else missing

    def _anywhere(self, placer: Placer, first: Pool | None) -> list[Placement]:
        """Place one whole gang on any agents."""
        gang = placer.group.demand.gang
        attempt = (placer.group, placer.borrowing)
        if attempt in self._unplaceable or not (candidates := placer.candidates(gang)):
            return []
        placements = placer.spread([first], gang) if first else []
        if left := gang - sum(placement.tasks for placement in placements):
            placements += placer.spread((agent for agent in candidates if agent is not first), left)
        if sum(placement.tasks for placement in placements) == gang:
            return placements
        if gang > 1 and not placer.view.set_asides:
            self._unplaceable.add(attempt)
        elif gang > 1:
            self._spend(placer.view.client, placer.agents_tried)
        return []

    def _offer(
        self, client: Client, pending: PendingDemand, placements: list[Placement], borrowing: bool
    ) -> None:
        demand = pending.demand
        gang_bundle = next(self._bundles) if demand.gang > 1 else 0
        if gang_bundle:
            client.searched.discard(pending.group)
            self._spend(client, _EFFORT_PER_GANG)
        for placement in placements:
            main: Grant | None = None
            for pool, part in placement.parts.items():
                key = (pending, borrowing, gang_bundle, placement.agent, pool, *placement.parts)
                alloc = self._grant(key, client, pool, part, main)
                if pool.is_agent and is_fraction(gpus := part.scalars[GPUS] // placement.tasks):
                    for _ in range(placement.tasks):
                        pool.share_gpu(alloc, gpus)
                grant = alloc.grant
                grant.demand_id = demand.id
                grant.tasks += placement.tasks
                if not grant.bundle and (gang_bundle or len(placement.parts) > 1):
                    grant.bundle = main.bundle if main else gang_bundle or next(self._bundles)
                main = main or grant
            assert main is not None
            client.backlog.offered(demand.id, placement.tasks)
            self._claims.served(client, pending.group, placement, main)
        if aside := self._holds.served(client, pending.group):
            self._guarantee_holds.pop(aside, None)
            self._binding = [other for other in self._binding if other is not aside]
            self._elsewhere = [other for other in self._elsewhere if other is not aside]
        if not pending.group.missing(pending):
            self._clients.settle(client)

    def _grant(
        self, key: Hashable, client: Client, pool: Pool, part: Resources, pair: Grant | None = None
    ) -> Allocation:
        """What one cycle gives under one key is one offer."""
        alloc = self._offers.get(key)
        if alloc is None:
            grant = Grant(client.framework_id, client.role.name, pool.id, part, paired_with=pair)
            drawn, charge = pool.source_of(part), charge_for(part)
            alloc = Allocation(grant, client, pool, drawn, charge, True, self._now)
            self._offers[key] = alloc
            self._state.enter(alloc)
        else:
            self._state.enlarge(alloc, part)
        return alloc

    def _view(self, client: Client, group: DemandGroup | None = None) -> Availability:
        claims = self._claims.by_claimant
        set_asides = self._binding
        if self._elsewhere and (self._state.pools.externals or (group and _roams(group))):
            set_asides = set_asides + self._elsewhere
        if claims:  # No hold stands between a claimant and what was reclaimed for it.
            set_asides = [*claims.values(), *(() if (client, group) in claims else set_asides)]
        return Availability(self._state, client, set_asides, group)

    def _park_if_at_limit(self, client: Client) -> None:
        """Take a client out of the order while a limit rules out every offer from every pool."""
        if any(role.reserved for role in client.role.path):
            return
        if client.declares:
            needs = [pending.group.shape for pending in client.heads]
        elif client.minimums and not self._state.pools.with_providers:
            needs = [minimum.milli for minimum in client.minimums]
        else:
            return
        quota = Availability(self._state, client).quota()
        if all(0 in quota.allowance(need, borrowing=True).values() for need in needs):
            self._clients.wait_for_quota(client)
            self._to_park.append(client)


def _is_within(size: Size, spare: Amounts) -> bool:
    return all(amount <= spare.get(name, amount) for name, amount in size)


def _roams(group: DemandGroup) -> bool:
    """Whether a visit to one agent can place the group on others."""
    return group.demand.gang > 1 or group.demand.revocable == "allowed"
