"""One allocation cycle: two passes over the pools that have news, each in fair order."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator

from prorata_core.resources import Kind, Resources
from prorata_master.allocator.cycle.holds import Holds
from prorata_master.allocator.model import Grant
from prorata_master.allocator.placement.placement import Lot, Trial, ways
from prorata_master.allocator.placement.quota import is_owed
from prorata_master.allocator.placement.room import Keep, View, barred, without_kept
from prorata_master.allocator.placement.whole_offers import is_large_enough, whole_offer
from prorata_master.allocator.preemption.claims import Claims
from prorata_master.allocator.state.amounts import Amounts, charge_for, dominant_share
from prorata_master.allocator.state.clients import Client
from prorata_master.allocator.state.demand import Queue, Size, Want
from prorata_master.allocator.state.earmarks import withheld_from_all
from prorata_master.allocator.state.ledger import Entry, Ledger
from prorata_master.allocator.state.pools import Pool

# Tasks are dealt one at a time unless they are tiny. Then a deal is this part of the cluster, or
# of an even share of it, whichever is smaller.
_DEALS = 1024
_DEALS_PER_CLIENT = 32
# What one client may cost a cycle, in agents tried, before the rest is left to the next.
_EFFORT = 10_000
_EFFORT_PER_GANG = 10
_EFFORTLESS_QUEUES = 100
_TASKS_PER_SEARCH = 256
# Holds settle in a few rounds. If they ever push one another about, the master must not hang.
_IDLE_ROUNDS = 16


class Cycle:
    def __init__(
        self,
        ledger: Ledger,
        holds: Holds,
        claims: Claims,
        bundles: Iterator[int],
        now: float,
        everything: bool,
    ) -> None:
        self._ledger = ledger
        self._clients = ledger.clients
        self._holds = holds
        self._claims = claims
        self._bundles = bundles
        self._now = now
        self._everything = everything
        self._owed_only = False
        self._offers: dict[Hashable, Entry] = {}
        self._spent: dict[Pool, set[Kind]] = {}  # shared volumes, which go out once a cycle
        self._owed_holds: dict[Keep, None] = {}  # those of the first pass bind all of the second
        self.contested: dict[Pool, None] = {}
        self.quota_contested = False
        self._out_of_quota: dict[tuple[Queue, bool], int] = {}  # as of which revision
        self._effort: dict[Client, int] = {}
        self._unplaceable: set[tuple[Queue, bool]] = set()  # gangs that this pass has tried
        self.unfinished: dict[Pool, None] = {}  # dealt out without some postponed client
        # The state of one visit.
        self._passed: set[Client | Queue] = set()
        self._binding: list[Keep] = []
        self._elsewhere: list[Keep] = []  # holds that bind only what reaches to other pools
        self._short: set[str] = set()
        self._to_park: list[Client] = []

    def run(self) -> list[Grant]:
        # A hold or a claim that moves or ends during one round frees room for another.
        idle_rounds = 0
        while self._ledger.has_news and idle_rounds < _IDLE_ROUNDS:
            revision = self._ledger.revision
            self._round()
            idle_rounds += self._ledger.revision == revision
        self._ledger.pools.reshelve()
        return [entry.grant for entry in self._offers.values()]

    def _round(self) -> None:
        pools, clients = self._ledger.pools, self._clients
        clients.settle_changed()
        if clients.headroom_grew and self._ledger.tree.is_owed_to_anyone():
            clients.wake_for_headroom()
        # External pools go first: what they have is shared among all of their agents.
        fresh = [*pools.fresh]
        if pools.externals:
            fresh.sort(key=lambda pool: pool.reach is None)
        woken = [*clients.woken]
        pools.fresh.clear()
        clients.woken.clear()
        passes = (True, False) if self._ledger.tree.owed else (False,)
        for self._owed_only in passes:
            self._pass(fresh, woken)
        # Mostly the task that takes an ended one's place has used the headroom up again.
        if clients.headroom_grew:
            clients.headroom_grew, spare = False, self._ledger.tree.spare()
            if self._ledger.tree.is_owed_to_anyone() or any(
                _is_within(size, spare) for size, _ in clients.sizes
            ):
                clients.wake_for_headroom()

    def _pass(self, fresh: Iterable[Pool], woken: list[Client]) -> None:
        self._unplaceable.clear()
        self._out_of_quota.clear()
        if self._clients.undeclared and not self._owed_only:
            fresh = self._hand_out_whole(fresh)
        for pool in fresh:
            if not self._anyone_waits():
                return
            self._visit(pool)
        for client in woken:
            if client.active and (not self._owed_only or is_owed(client.role)):
                self._search(client)

    def _hand_out_whole(self, pools: Iterable[Pool]) -> Iterator[Pool]:
        """A shortcut for agents that go whole to whoever is next. Yields the rest, to visit."""
        ledger, order, filters = self._ledger, self._ledger.order, self._ledger.filters
        if ledger.tree.root.need or ledger.earmarked or self._claims.by_claimant:
            yield from pools
            return
        for pool in pools:
            free = pool.free
            if not free.is_plain or pool.reach is not None or self._clients.postponed:
                yield pool
                continue
            client = order.first()
            if pool in filters.on:
                client = order.first_of(filters.unless_refused(pool))
            if (
                client is None
                or client.declares
                or client.role.ruled
                or barred(client, pool)
                or not is_large_enough(free, client.minimums)
                or (pool.entries and (client, pool) in self._offers)
                or self._owed_holds
            ):
                yield pool
                continue
            grant = Grant(client.framework_id, client.role.name, pool.id, free)
            charge = pool.charge if free is pool.total else charge_for(free)
            entry = Entry(grant, client, pool, free, charge, True, self._now)
            self._offers[grant] = entry
            ledger.enter(entry)

    def _anyone_waits(self) -> bool:
        if self._owed_only:
            return self._ledger.tree.is_owed_to_anyone()
        return bool(self._clients.active)

    def _search(self, client: Client) -> None:
        """Visit the pools that a woken client could use. Others may come first there."""
        self._binding, self._elsewhere = [], []
        if not client.declares:
            for pool in self._ledger.pools.stocked():
                if not client.active:
                    return
                if self._whole_offer(client, pool):
                    self._visit(pool)
            return
        for queue in [want.queue for want in client.heads if want.queue not in client.searched]:
            if client in self._clients.postponed:
                return
            if not self._owed_only:
                client.searched.add(queue)
            visited: set[Pool] = set()
            while agents := self._agents_for(client, queue, visited):
                for agent in agents:
                    visited.add(agent)
                    if client.active and queue.head():
                        self._visit(agent)
                if client in self._clients.postponed:
                    return

    def _agents_for(self, client: Client, queue: Queue, visited: set[Pool]) -> list[Pool]:
        gang = queue.demand.gang
        if not client.active or not queue.head() or not self._in_pass(client, queue):
            return []
        self._binding, self._elsewhere = [], []
        view = self._view(client, queue)
        for borrowing in self._ways(client, queue):
            if self._out_of_quota.get((queue, borrowing)) == self._ledger.revision:
                continue
            trial = Trial(view, queue, borrowing)
            tasks = queue.backlog(max(gang, len(visited), _TASKS_PER_SEARCH))
            agents = (agent for agent in trial.candidates(gang) if gang > 1 or agent not in visited)
            lots = trial.spread(agents, tasks)
            if not lots and not self._owed_only:
                self._spend(client, trial.agents_tried)
            if trial.allowance and not trial.quota_allows(gang):
                self._clients.wait_for_quota(client)
            if sum(lot.tasks for lot in lots) >= gang:
                return [lot.agent for lot in lots if lot.agent not in visited]
        return []

    def _visit(self, pool: Pool) -> None:
        """Deal out one pool, starting again from the top of the order after each offer."""
        if not pool.active:
            return
        self._passed = set()
        self._binding = [*self._owed_holds] if self._owed_holds and not self._owed_only else []
        self._elsewhere = []
        self._short = set()
        short_handed, revision = bool(self._clients.postponed), self._ledger.revision
        while self._is_wanted(pool) and self._serve_next(pool):
            pass
        if short_handed or (self._clients.postponed and self._ledger.revision != revision):
            self.unfinished[pool] = None
        for keep in self._binding:
            self.quota_contested |= keep.promise is not None
            if pool in keep.pools:
                self.contested[pool] = None
        while self._to_park:
            client = self._to_park.pop()
            client.parked = True
            self._clients.settle(client)

    def _is_wanted(self, pool: Pool) -> bool:
        """A quick test that spares a walk over every client when only crumbs are left."""
        if self._clients.undeclared:
            return bool(pool.free)
        if pool.reach is not None:
            return True
        free = without_kept(pool.free, pool, self._binding) if self._binding else pool.free
        tree = self._ledger.tree
        firm = free - withheld_from_all(self._ledger, pool, free) if pool.earmarks else free
        for size, borrows in self._clients.sizes:
            if not self._has_room(free if borrows else firm, size):
                continue
            if borrows or not tree.root.need or not free.is_plain or self._ledger.pools.externals:
                return True
            if _is_within(size, tree.spare()) or tree.is_owed_to_anyone():
                return True
            self._clients.short_of_headroom = True
        return False

    def _has_room(self, free: Resources, size: Size) -> bool:
        have = free.quantities.milli
        for name, amount in size:
            if have.get(name, 0) < amount and name not in self._ledger.pools.external_names:
                return False
        return True

    def _serve_next(self, pool: Pool) -> bool:
        """Returns whether the visit should go on."""
        order = self._ledger.order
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
        """Eligibility, less those who wait on an agent that is nearer to having room.

        Large tasks gather at the front of the order, so most visits pass many of them.
        """
        holds, passed, elsewhere = self._holds.by_client, self._passed, self._elsewhere
        if not holds or pool.reach is not None:
            return self._is_eligible
        nearness: dict[Size, float] = {}

        def has_business(client: Client) -> bool:
            hold = holds.get(client)
            if hold is None or client in passed or self._owed_only or self._clients.postponed:
                return self._is_eligible(client)
            if len(client.heads) != 1 or hold.promise or pool in hold.pools:
                return True
            queue = client.heads[0].queue
            if (near := nearness.get(queue.size)) is None:
                near = nearness[queue.size] = self._holds.nearness(pool, queue.shape)
            if near > hold.nearness:
                return True
            passed.add(client)
            elsewhere.append(hold)
            return False

        return has_business

    def _is_eligible(self, client: Client) -> bool:
        if client in self._passed or client in self._clients.postponed:
            return False
        return not self._owed_only or is_owed(client.role)

    def _spend(self, client: Client, effort: int) -> None:
        self._effort[client] = self._effort.get(client, 0) + effort
        if self._effort[client] > _EFFORT:
            self._clients.postponed[client] = None

    def _serve(self, client: Client, pool: Pool) -> bool:
        """Returns whether anything changed."""
        if client.declares:
            return self._serve_demand(client, pool)
        offer = self._whole_offer(client, pool)
        if offer is None or not pool.earmarks:  # using its earmark can leave it more to borrow
            self._passed.add(client)
        if offer is None:
            return False
        entry = self._grant((client, pool), client, pool, offer)
        if entry.charge.shared:
            self._spent.setdefault(pool, set()).update(entry.charge.shared)
        if self._claims.by_claimant:
            self._claims.served_whole(client, pool, entry.grant)
        return True

    def _whole_offer(self, client: Client, pool: Pool) -> Resources | None:
        spent = self._spent.get(pool, ())
        offer = whole_offer(self._view(client), pool, self._owed_only, spent)
        if isinstance(offer, str):
            if offer != "filtered" and client.role.ruled:
                self._park_if_at_limit(client)
            return None
        if offer.is_plain or self._everything or not all(kind.shared for kind in offer):
            return offer
        return None

    def _serve_demand(self, client: Client, pool: Pool) -> bool:
        for want in client.heads:
            queue = want.queue
            due = queue not in self._passed and self._in_pass(client, queue)
            if not due or self._pass_if_stalled(client, queue):
                continue
            roomy = pool.reach is not None or self._has_room(pool.free, queue.size)
            if roomy and self._place(self._view(client, queue), want, pool):
                return True
            self._passed.add(queue)
            if self._hold(client, want, pool):
                return True
        self._passed.add(client)
        if len(client.heads) > _EFFORTLESS_QUEUES:
            self._spend(client, len(client.heads))
        if client.role.ruled:
            self._park_if_at_limit(client)
        return False

    def _hold(self, client: Client, want: Want, pool: Pool) -> bool:
        """Keep room for a demand that was passed. Returns whether that leaves less of `pool`."""
        keep = self._holds.by_client.get(client)
        if keep and keep.queue is want.queue and not self._owed_only and keep in self._owed_holds:
            return False  # the first pass placed it; here, later holds would hide its room from it
        if not self._holds.is_moot(client, want, pool, self._short):
            view = self._view(client, want.queue)
            keep = self._holds.passed(view, want, pool, self._now, self._short)
        elif keep and (keep.queue is not want.queue or pool in keep.pools):
            return False
        if keep and not keep.promise and pool not in keep.pools and not self._owed_only:
            self._elsewhere.append(keep)
        elif keep and keep not in self._binding:
            self._binding.append(keep)
            if self._owed_only:
                self._owed_holds[keep] = None
            return pool in keep.pools
        return False

    def _pass_if_stalled(self, client: Client, queue: Queue) -> bool:
        """If quota has stopped it since the last offer, it needs no trial, and its hold stands."""
        if not self._out_of_quota or not all(
            self._out_of_quota.get((queue, borrowing)) == self._ledger.revision
            for borrowing in self._ways(client, queue)
        ):
            return False
        keep = self._holds.by_client.get(client)
        if keep and keep.queue is queue:
            if keep.pools or self._owed_only:
                return False
            self._binding.append(keep)
        self._passed.add(queue)
        return True

    def _in_pass(self, client: Client, queue: Queue) -> bool:
        if not self._owed_only:
            return True
        return any(name in role.unmet for role in client.role.ruled for name in queue.shape)

    def _ways(self, client: Client, queue: Queue) -> Iterable[bool]:
        possible = ways(client, queue)
        return [way for way in possible if not way] if self._owed_only else possible

    def _place(self, view: View, want: Want, pool: Pool) -> bool:
        queue = want.queue
        for borrowing in self._ways(view.client, queue):
            if lots := self._lots(Trial(view, queue, borrowing), want, pool):
                if borrowing and queue.demand.revocable == "allowed":
                    firm = self._anywhere(Trial(view, queue, False), None)
                    lots, borrowing = firm or lots, not firm
                self._offer_lots(view.client, want, lots, borrowing)
                return True
        return False

    def _lots(self, trial: Trial, want: Want, pool: Pool) -> list[Lot]:
        queue, gang = want.queue, want.demand.gang
        if not trial.quota_allows(gang):
            self._clients.wait_for_quota(trial.view.client)
            if not trial.has_reservations():
                self._out_of_quota[queue, trial.borrowing] = self._ledger.revision
                return []
        if pool.reach is not None:
            uses = queue.demand.volumes or any(
                name in pool.total.quantities for name in queue.shape
            )
            return self._anywhere(trial, None) if uses else []
        lot = trial.fit(pool, 1 if gang > 1 else self._deal(want))
        if not isinstance(lot, Lot):
            if lot.code == "quota":
                self._clients.wait_for_quota(trial.view.client)
            return []
        return self._anywhere(trial, pool) if gang > 1 else [lot]

    def _deal(self, want: Want) -> int:
        missing, rivals = want.queue.missing(want), len(self._clients.active)
        if missing == 1 or (rivals == 1 and not self._owed_only):
            return missing
        part = 1 / max(_DEALS, _DEALS_PER_CLIENT * rivals)
        share = dominant_share(want.queue.shape, self._ledger.order.total)
        return max(min(int(part / share), missing), 1) if share else missing

    def _anywhere(self, trial: Trial, first: Pool | None) -> list[Lot]:
        """One whole gang, on any agents."""
        gang = trial.queue.demand.gang
        attempt = (trial.queue, trial.borrowing)
        if attempt in self._unplaceable or not (candidates := trial.candidates(gang)):
            return []
        lots = trial.spread([first], gang) if first else []
        if left := gang - sum(lot.tasks for lot in lots):
            lots += trial.spread((agent for agent in candidates if agent is not first), left)
        if sum(lot.tasks for lot in lots) == gang:
            return lots
        if gang > 1 and not trial.view.keeps:
            self._unplaceable.add(attempt)
        elif gang > 1:
            self._spend(trial.view.client, trial.agents_tried)
        return []

    def _offer_lots(self, client: Client, want: Want, lots: list[Lot], borrowing: bool) -> None:
        demand = want.demand
        gang_bundle = next(self._bundles) if demand.gang > 1 else 0
        if gang_bundle:
            client.searched.discard(want.queue)
            self._spend(client, _EFFORT_PER_GANG)
        for lot in lots:
            main: Grant | None = None
            for pool, part in lot.parts.items():
                key = (want, borrowing, gang_bundle, lot.agent, pool, *lot.parts)
                grant = self._grant(key, client, pool, part, main).grant
                grant.demand_id = demand.id
                grant.tasks += lot.tasks
                if not grant.bundle and (gang_bundle or len(lot.parts) > 1):
                    grant.bundle = main.bundle if main else gang_bundle or next(self._bundles)
                main = main or grant
            assert main is not None
            client.backlog.offered(demand.id, lot.tasks)
            self._claims.served(client, want.queue, lot, main)
        if keep := self._holds.served(client, want.queue):
            self._owed_holds.pop(keep, None)
            self._binding = [other for other in self._binding if other is not keep]
            self._elsewhere = [other for other in self._elsewhere if other is not keep]
        if not want.queue.missing(want):
            self._clients.settle(client)

    def _grant(
        self, key: Hashable, client: Client, pool: Pool, part: Resources, pair: Grant | None = None
    ) -> Entry:
        """What one cycle gives under one key is one offer."""
        entry = self._offers.get(key)
        if entry is None:
            grant = Grant(client.framework_id, client.role.name, pool.id, part, paired_with=pair)
            drawn, charge = pool.source_of(part), charge_for(part)
            entry = Entry(grant, client, pool, drawn, charge, True, self._now)
            self._offers[key] = entry
            self._ledger.enter(entry)
        else:
            self._ledger.enlarge(entry, part)
        return entry

    def _view(self, client: Client, queue: Queue | None = None) -> View:
        claims = self._claims.by_claimant
        keeps = self._binding
        if self._elsewhere and (self._ledger.pools.externals or (queue and _roams(queue))):
            keeps = keeps + self._elsewhere
        if claims:  # No hold stands between a claimant and what was reclaimed for it.
            keeps = [*claims.values(), *(() if (client, queue) in claims else keeps)]
        return View(self._ledger, client, keeps, queue)

    def _park_if_at_limit(self, client: Client) -> None:
        """Take a client out of the order while a limit rules out every offer from every pool."""
        if any(role.reserved for role in client.role.path):
            return
        if client.declares:
            needs = [want.queue.shape for want in client.heads]
        elif client.minimums and not self._ledger.pools.with_providers:
            needs = [minimum.milli for minimum in client.minimums]
        else:
            return
        quota = View(self._ledger, client).quota()
        if all(0 in quota.allowance(need, borrowing=True).values() for need in needs):
            self._clients.wait_for_quota(client)
            self._to_park.append(client)


def _is_within(size: Size, spare: Amounts) -> bool:
    return all(amount <= spare.get(name, amount) for name, amount in size)


def _roams(queue: Queue) -> bool:
    """Whether a visit to one agent can place it on others."""
    return queue.demand.gang > 1 or queue.demand.revocable == "allowed"
