"""One allocation cycle. It picks the task first, and the agent second.

A round makes three passes in fair order: for the claimants of what was reclaimed, for unmet
guarantees, and for everybody. Each pass repeats these steps until nobody can be served.

1. Pick the client that is next in fair order, and its next demand.
2. Find the agents that may have room, best score first.
3. Filter them through the placer, which alone says whether a shape fits.
4. Let the demands that this one would overtake hold room.
5. Cut the offer.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice

from prorata_core.resources import Resources
from prorata_master.allocator.cycle.changes import Changes
from prorata_master.allocator.cycle.holds import Holds
from prorata_master.allocator.cycle.offers import Offers
from prorata_master.allocator.cycle.overtaken import Overtaken
from prorata_master.allocator.cycle.parking import park_if_at_limit, unpark
from prorata_master.allocator.cycle.turns import DemandTurns, LastPlaced, PoolTurns
from prorata_master.allocator.model import Grant
from prorata_master.allocator.placement.availability import Availability
from prorata_master.allocator.placement.placer import Placement, Placer
from prorata_master.allocator.placement.quota import is_under_guarantee
from prorata_master.allocator.placement.search import Found, can_place_again, place, place_again
from prorata_master.allocator.placement.whole_offers import is_offered_as_it_is, whole_offer
from prorata_master.allocator.preemption.claims import Claims
from prorata_master.allocator.state.amounts import dominant_share
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.demand import DemandGroup, PendingDemand
from prorata_master.allocator.state.entities import Client, Pool, modes
from prorata_master.allocator.state.fair_order import FairOrder
from prorata_master.allocator.state.set_asides import Rank

# Tasks are placed one at a time unless they are tiny. Then a batch is this part of the cluster, or
# of an even share of it, whichever is smaller.
_BATCHES = 1024
_BATCHES_PER_CLIENT = 32
# A client may cost a cycle this many agents tried in vain. The rest is left to the next cycle.
_EFFORT = 10_000
_EFFORT_PER_GANG = 10
# Holds settle in a few rounds. If they ever push one another about, the master must not hang.
_IDLE_ROUNDS = 16
# Stepping over this many clients after each offer is cheaper than taking them out of the order.
_FEW_CLIENTS = 64


class Cycle:
    def __init__(
        self,
        state: ClusterState,
        holds: Holds,
        claims: Claims,
        bundles: Iterator[int],
        everything: bool,
        most: int,
        last_placed: dict[Client, LastPlaced],
    ) -> None:
        """`last_placed` goes from a cycle that is cut short to the one that goes on with it."""
        self.last_placed = last_placed
        self.state = state
        self.holds = holds
        self.claims = claims
        self.everything = everything
        self.offers = Offers(state, claims, bundles, most)
        self.effort: dict[Client, int] = {}

    def run(self) -> list[Grant]:
        # A hold or a claim that moves or ends during one round frees room for another.
        state, idle_rounds = self.state, 0
        if self.claims.by_claimant or state.tree.root.need:
            self.last_placed.clear()
        state.arrange_guaranteed_room()
        while state.is_dirty and idle_rounds < _IDLE_ROUNDS:
            revision = state.revision
            self._round()
            state.arrange_guaranteed_room()
            if self.offers.left <= 0:
                return self.offers.grants()
            self.last_placed.clear()
            idle_rounds += state.revision == revision
        state.unsettled_cycles += state.is_dirty
        return self.offers.grants()

    def _round(self) -> None:
        state = self.state
        if self.holds.by_group:
            self.holds.update([*state.pools.dirty])
        if state.clients.loosened:
            unpark(state)
        changes = Changes(state)
        changes.dismiss_hopeless()
        overtaken = Overtaken(state, self.holds)
        if any(group for _, group in self.claims.by_claimant):
            Pass(self, changes, Overtaken(state, self.holds), Rank.CLAIM).run()
        if state.tree.has_waiting_guarantee():
            Pass(self, changes, overtaken, Rank.GUARANTEE).run()
        Pass(self, changes, overtaken, Rank.HOLD).run()
        if self.offers.left <= 0:
            changes.put_back(self.offers.pools())
        elif state.timed_tasks and len(state.clients.active) == 1 and not self.holds.by_group:
            for client, pending, _ in islice(overtaken.demands.values(), 1):
                if pending.group.missing(pending):
                    self.holds.reserve(client, pending)


class Pass:
    def __init__(self, cycle: Cycle, changes: Changes, overtaken: Overtaken, rank: Rank) -> None:
        self._cycle = cycle
        self._state = cycle.state
        self._changes = changes
        self._overtaken = overtaken
        self._rank = rank
        self._for_guarantees = rank is Rank.GUARANTEE
        self._is_last = rank is Rank.HOLD
        self._done: dict[Client, None] = {}
        self._in_the_way: list[Client] = []  # These are done, and still in the fair order.
        self._stepped_aside: list[Client] = []
        self._demand_turns: dict[Client, DemandTurns] = {}
        self._last_placed = cycle.last_placed if self._is_last else {}
        self._pool_turns: dict[bool, PoolTurns] = {}  # The key is whether a client was woken.

    def run(self) -> None:
        clients = self._state.clients
        if len(clients.undeclared) == len(clients.active) and self._rank is not Rank.CLAIM:
            self._deal_pools()
        else:
            self._serve_in_order()
        clients.settle_changed()

    # Step 1: who is next

    def _serve_in_order(self) -> None:
        clients, order, offers = self._state.clients, self._state.order, self._cycle.offers
        while offers.left > 0 and self._changes.may_help_anyone(self._done, self._is_last):
            if self._last_placed and self._serve_again(order.first()):
                continue
            if not _first_served(order, self._is_eligible, self._serve):
                break
            if len(self._in_the_way) > _FEW_CLIENTS:
                for client in self._in_the_way:
                    order.set_next_task(client.share, None)
                self._stepped_aside += self._in_the_way
                self._in_the_way.clear()
        for client in self._stepped_aside:
            clients.changed[client] = None

    def _serve_again(self, client: Client | None) -> bool:
        """A shortcut for a client with one group, which has no other demand to go on to."""
        if client not in self._last_placed or client in self._done or len(client.heads) != 1:
            return False
        pending, placer, most = self._last_placed[client]
        group = pending.group
        missing = group.missing(pending)
        if pending is not client.heads[0] or missing <= (most if len(group.by_id) > 1 else 0):
            return False
        placement = place_again(placer, most if most < missing else missing)
        if placement is None or not self._offer(client, pending, placer, [placement]):
            return False
        if placement.tasks == missing:
            self._retire(client)
        return True

    def _is_eligible(self, client: Client) -> bool:
        if client in self._done:
            return False
        if self._rank is Rank.CLAIM:
            return any(self._takes_part(client, pending.group) for pending in client.heads)
        return self._is_last or is_under_guarantee(client.role)

    def _takes_part(self, client: Client, group: DemandGroup) -> bool:
        if self._rank is Rank.CLAIM:
            return (client, group) in self._cycle.claims.by_claimant
        roles = client.role.quota_ancestors
        return any(name in role.unmet for role in roles for name in group.shape)

    def _serve(self, client: Client) -> bool:
        if client.declares:
            is_served = not park_if_at_limit(self._state, client) and self._serve_demand(client)
        elif not (is_served := self._serve_whole(client)):
            park_if_at_limit(self._state, client)
        if not is_served:
            self._finish(client)
            self._in_the_way.append(client)
        return is_served

    def _finish(self, client: Client) -> None:
        self._done[client] = None
        if self._is_last:
            self._changes.woken.pop(client, None)

    def _retire(self, client: Client) -> None:
        """The client has been offered all that it can use, and leaves the order at once."""
        self._finish(client)
        self._state.clients.settle(client)
        del self._state.clients.changed[client]

    def _serve_demand(self, client: Client) -> bool:
        turns = self._demand_turns.get(client) or self._begin(client)
        while pending := turns.next():
            group = pending.group
            if not (self._is_last or self._takes_part(client, group)):
                turns.skip()
            elif not self._changes.may_help(client, group):
                self._overtaken.add(client, pending, self._rank)
                turns.skip()
            elif self._cycle.effort.get(client, 0) > _EFFORT:
                client.searched.discard(group)
                self._state.clients.postponed[client] = None
                turns.skip()
            elif self._place(client, pending, turns):
                return True
        return False

    def _begin(self, client: Client) -> DemandTurns:
        turns = DemandTurns(client, client.heads, self._state.order.total)
        self._demand_turns[client] = turns
        return turns

    # Steps 2 to 5, for declared demand

    def _place(self, client: Client, pending: PendingDemand, turns: DemandTurns) -> bool:
        """Returns whether an offer was made. If a hold was made instead, the turn stands."""
        found = self._find_again(client, pending) or self._search(client, pending, turns)
        if not found or not self._offer(client, pending, *found):
            return False
        if not pending.group.missing(pending):
            turns.advance()
            if not turns.by_owner:
                self._retire(client)
        return True

    def _offer(
        self, client: Client, pending: PendingDemand, placer: Placer, placements: list[Placement]
    ) -> bool:
        """Returns whether the offer was made, and not a hold against it."""
        passes = self._overtaken.demands or pending.demand.duration or self._state.timed_tasks
        if passes and placer.view.rank is not Rank.CLAIM:
            for placement in placements:
                if self._overtaken.hold_against(client, pending, placement.agent):
                    return False
        cycle, group = self._cycle, pending.group
        cycle.offers.add_cut(client, pending, placements, placer.borrowing)
        group.is_new = False
        if group.passed_since is not None or group in cycle.holds.by_group:
            cycle.holds.served(group, placements[0].agent)
        if group.demand.gang > 1:
            self._spend(client, _EFFORT_PER_GANG)
        return True

    def _find_again(self, client: Client, pending: PendingDemand) -> Found | None:
        last = self._last_placed.get(client)
        if last is None or last.pending is not pending:
            return None
        placement = place_again(last.placer, min(last.most, pending.group.missing(pending)))
        return (last.placer, [placement]) if placement else None

    def _search(self, client: Client, pending: PendingDemand, turns: DemandTurns) -> Found | None:
        """Find the best placements or, if there are none, go on to the client's next demand."""
        view, most = self._view(client, pending), self._batch_size(pending, turns)
        if found := self._find(view, pending, most):
            if view.rank is Rank.HOLD and can_place_again(found[0]):
                self._last_placed[client] = LastPlaced(pending, found[0], most)
            return found
        self._last_placed.pop(client, None)
        self._overtaken.add(client, pending, self._rank)
        if not turns.advance(view.backfill_seconds()) and self._is_last:
            client.searched.add(pending.group)
        return None

    def _find(self, view: Availability, pending: PendingDemand, most: int) -> Found | None:
        """The best placements in the first mode that has any, and their placer."""
        client, group = view.client, pending.group
        for borrowing in modes(client, group):
            if borrowing and self._for_guarantees:
                break
            placer = Placer(view, group, borrowing)
            if placer.quota_allows(group.demand.gang) or placer.has_reservations():
                if placements := place(placer, self._changes.candidates(placer), most):
                    return placer, placements
                if group not in client.searched or group.demand.gang > 1:
                    self._spend(client, placer.agents_tried)
            if placer.short_of_quota or not placer.quota_allows(group.demand.gang):
                self._state.clients.wait_for_quota(client)
        return None

    def _batch_size(self, pending: PendingDemand, turns: DemandTurns) -> int:
        missing = pending.group.missing(pending)
        rivals = len(self._state.clients.active) + len(turns.by_owner) - 1
        if missing == 1 or (rivals == 1 and self._is_last):
            return missing
        part = 1 / max(_BATCHES, _BATCHES_PER_CLIENT * rivals)
        share = dominant_share(pending.group.shape, self._state.order.total)
        return max(min(int(part / share), missing), 1) if share else missing

    def _spend(self, client: Client, effort: int) -> None:
        self._cycle.effort[client] = self._cycle.effort.get(client, 0) + effort

    # Steps 2 to 5, for a client that takes whole agents

    def _serve_whole(self, client: Client) -> bool:
        woken = client in self._changes.woken
        turns = self._pool_turns.get(woken)
        if turns is None:
            pools = self._state.pools.with_free() if woken else [*self._changes.dirty]
            turns = self._pool_turns[woken] = PoolTurns(pools)
        while pool := turns.next(client):
            offer = self._whole_offer(client, pool)
            if isinstance(offer, str):
                if offer != "filtered" and park_if_at_limit(self._state, client):
                    return False
            elif self._overtaken.demands and self._overtaken.hold_against(client, None, pool):
                turns.repeat(client)
            else:
                self._cycle.offers.add_whole(client, pool, offer)
                if pool.bookings:  # Using a booking can leave the client more to borrow.
                    turns.repeat(client)
                return True
        return False

    def _deal_pools(self) -> None:
        """Where nobody declares demand there is no task to pick. Go pool by pool, as Mesos does."""
        state, woken, offers = self._state, self._changes.woken, self._cycle.offers
        for done, pool in enumerate(self._changes.dirty if state.clients.active else ()):
            if offers.left <= 0:
                self._changes.discard([*islice(self._changes.dirty, done if self._is_last else 0)])
                return
            if self._for_guarantees and not state.tree.has_waiting_guarantee():
                return
            first = state.order.first()
            if first and pool not in state.filters.on and is_offered_as_it_is(state, first, pool):
                offers.add_whole(first, pool, pool.free)
            else:
                self._deal(pool)
        dealt = set(self._changes.dirty) if woken else set()
        if not woken or dealt.issuperset(state.pools.by_id.values()):
            return
        for pool in state.pools.with_free():
            if offers.left <= 0:
                return
            if pool not in dealt and any(
                not client.parked_at and not isinstance(self._whole_offer(client, pool), str)
                for client in woken
            ):
                self._deal(pool)

    def _deal(self, pool: Pool) -> None:
        state, order = self._state, self._state.order
        passed: set[Client] = set()

        def is_eligible(client: Client) -> bool:
            if client in passed or state.filters.refuses_all(client, pool):
                return False
            return not self._for_guarantees or is_under_guarantee(client.role)

        def serve(client: Client) -> bool:
            offer = self._whole_offer(client, pool)
            if isinstance(offer, str):
                passed.add(client)
                if offer != "filtered":
                    park_if_at_limit(self._state, client)
                return False
            if not pool.bookings:
                passed.add(client)
            self._cycle.offers.add_whole(client, pool, offer)
            return True

        while pool.free and _first_served(order, is_eligible, serve):
            pass
        if state.clients.changed:
            state.clients.settle_changed()

    def _whole_offer(self, client: Client, pool: Pool) -> Resources | str:
        state = self._state
        if is_offered_as_it_is(state, client, pool):
            return "filtered" if state.filters.blocking(client, pool, pool.free) else pool.free
        spent = self._cycle.offers.spent.get(pool, ())
        offer = whole_offer(self._view(client), pool, self._for_guarantees, spent)
        if isinstance(offer, str) or offer.is_plain or self._cycle.everything:
            return offer
        return "no_room" if all(kind.shared for kind in offer) else offer

    def _view(self, client: Client, pending: PendingDemand | None = None) -> Availability:
        group = pending.group if pending else None
        # No hold stands between a claimant and what was reclaimed for it.
        rank = Rank.CLAIM if (client, group) in self._cycle.claims.by_claimant else self._rank
        if pending is None:
            return Availability(self._state, client, None, rank)
        demand = pending.demand
        return Availability(self._state, client, group, rank, demand.priority, demand.duration)


def _first_served(
    order: FairOrder[Client], is_eligible: Callable[[Client], bool], serve: Callable[[Client], bool]
) -> bool:
    """Make one offer to the first client that can use one. Returns whether there was any."""
    first = order.first()
    if first and not is_eligible(first):
        first = order.first_of(is_eligible)
    return first is not None and (serve(first) or any(map(serve, order.walk(is_eligible))))
