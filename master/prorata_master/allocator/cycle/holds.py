"""Keeping room for a large task or a gang, so that a stream of small ones cannot starve it.

A hold binds only those who come after its demand in the order of service. The first in that order
is bound by none, so holds cannot deadlock. One that makes no progress lapses, because the tasks in
its way may never end; its demand then rests, and next time holds for twice as long.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from prorata_core.resources import Quantities
from prorata_master.allocator.placement.availability import Availability, SetAside
from prorata_master.allocator.placement.placer import Placement, Placer, modes
from prorata_master.allocator.placement.quota import QuotaHold, most_ever
from prorata_master.allocator.state.amounts import Amounts, dominant_share
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.demand import NOT_WAITING, DemandGroup, PendingDemand
from prorata_master.allocator.state.entities import Client, Pool
from prorata_master.allocator.state.pools import cuttable

_PROGRESS = 1e-9
_FEW = 1000


@dataclass(eq=False, slots=True)
class Hold(SetAside):
    nearness: float = -1.0
    """An agent with no more of a task free than this is not worth moving to."""


@dataclass(slots=True)
class _Spot:
    """One pool that a demand waits on."""

    capacity: int
    """How many of its tasks the pool could take if it were empty."""
    ready: float
    """How many it can take now. The fraction is how much of the next one is there."""
    kept: int = 0


@dataclass(eq=False, slots=True)
class _Wait:
    """A demand's history of being passed."""

    patience_seconds: float
    rests_until: float | None = None
    tried: set[Pool] = field(default_factory=set)
    spots: dict[Pool, _Spot] = field(default_factory=dict)
    best: float = 0.0
    feasible_in: tuple[int, bool] = (-1, False)


class Holds:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self.by_client: dict[Client, Hold] = {}
        self._waits: dict[DemandGroup, _Wait] = {}
        self._sweep_at = _FEW

    def is_moot(self, client: Client, pending: PendingDemand, pool: Pool, short: set[str]) -> bool:
        """A quick test that `passed` would change nothing, as is so for most waiting demands."""
        group, aside = pending.group, self.by_client.get(client)
        if aside and aside.group is not group:
            return aside.group is not None and aside.group.place < pending.place
        if client.role.quota_ancestors or self._state.tree.root.need or not pool.is_agent:
            return False
        free, total = pool.free.quantities.milli, pool.total.quantities.milli
        for name, amount in group.shape.items():
            lacks = free.get(name, 0) < amount and name not in self._state.pools.external_names
            if lacks and (name in short or total.get(name, 0) < amount):
                return True
        if aside is None or pool in aside.pools:
            return False
        return self.nearness(pool, group.shape) <= aside.nearness

    def nearness(self, agent: Pool, shape: Amounts) -> float:
        """At most how much of one task the agent has free."""
        free, external = agent.free.quantities.milli, self._state.pools.external_names
        parts = [free.get(name, 0) / n for name, n in shape.items() if name not in external]
        return min(parts, default=1)

    def passed(
        self, view: Availability, pending: PendingDemand, pool: Pool, now: float, short: set[str]
    ) -> Hold | None:
        """`pending` could not be served from `pool`. Returns what those after it must leave alone.

        `short` are the resources that earlier holds wait for here. A second hold for the same ones
        would only idle more.
        """
        client, group = view.client, pending.group
        aside = self.by_client.get(client)
        if aside and aside.group is not group:
            aside = None  # this one comes first, and takes the client's one hold over
        wait = self._waits.get(group)
        if wait is None:
            wait = self._waits[group] = _Wait(self._state.policy.hold_seconds)
        if wait.rests_until is not None and now < wait.rests_until:
            return None
        placer = self._best_mode(view, group)
        if placer is None:
            return None

        gang = group.demand.gang
        if placer.room_forgone(gang):
            self.served(client, group)
            return None
        if placer.quota_allows(gang) or placer.has_reservations():
            lacking = self._wait_on(placer, wait, pool, short)
            if lacking is None:
                return aside if aside and pool not in aside.pools else None
            aside = aside or self._begin(client, group, now + wait.patience_seconds)
            self._arrange(aside, wait, now)
            if pool in aside.pools:
                short.update(lacking)
            holding_roles = client.role.quota_ancestors
        elif not self._could_ever_fit(placer, wait):
            return None
        else:
            aside = aside or self._begin(client, group, now + wait.patience_seconds)
            at_root = [c for c in placer.view.quota().ceilings(group.shape, placer.borrowing)
                       if c.amount < group.shape[c.name] * gang]  # fmt: skip
            holding_roles = (*client.role.quota_ancestors, *(ceiling.role for ceiling in at_root))
        aside.quota_hold = (
            QuotaHold(holding_roles, (group.demand.shape * gang).milli) if holding_roles else None
        )
        return aside

    def served(self, client: Client, group: DemandGroup) -> Hold | None:
        """Returns the hold that this ends."""
        self._waits.pop(group, None)
        aside = self.by_client.get(client)
        if aside is None or aside.group is not group:
            return None
        self._end(client)
        return aside

    def review(self, now: float) -> None:
        """End the holds that have lapsed or whose demand has gone."""
        for client, aside in [*self.by_client.items()]:
            assert aside.group is not None
            if aside.group.place == NOT_WAITING or client.suppressed:
                self.served(client, aside.group)
            elif aside.until <= now:
                wait = self._waits[aside.group]
                wait.tried = set(aside.pools)
                wait.rests_until = now + wait.patience_seconds
                wait.patience_seconds *= 2
                self._end(client)
        if len(self._waits) > self._sweep_at:
            waiting = {pending.group for client in self._state.clients for pending in client.heads}
            self._waits = {group: wait for group, wait in self._waits.items() if group in waiting}
            self._sweep_at = 2 * len(self._waits) + _FEW

    def forget(self, pool: Pool) -> None:
        for client in [client for client, aside in self.by_client.items() if pool in aside.pools]:
            self._end(client)

    def next_lapse(self) -> float | None:
        return min((aside.until for aside in self.by_client.values()), default=None)

    def _best_mode(self, view: Availability, group: DemandGroup) -> Placer | None:
        """The mode that quota allows now or, failing that, once tasks have ended."""
        client = view.client
        placers = [Placer(view, group, borrowing) for borrowing in modes(client, group)]
        for placer in placers:
            if placer.quota_allows(group.demand.gang) or placer.has_reservations():
                return placer
        for placer in placers:
            bounds = (
                (most_ever(self._state.tree, client.role, name, placer.borrowing), amount)
                for name, amount in group.shape.items()
            )
            if all(most is None or amount * group.demand.gang <= most for most, amount in bounds):
                return placer
        return None

    def _could_ever_fit(self, placer: Placer, wait: _Wait) -> bool:
        layout, gang = self._state.pools.layout, placer.group.demand.gang
        if wait.feasible_in[0] != layout:
            ideal, total = self._on_empty_cluster(placer), self._state.order.total
            enough = all(
                n * gang <= total.get(name, n * gang) for name, n in placer.group.shape.items()
            )
            agents = ideal.candidates(gang) if enough else ()
            fitting = sum(placement.tasks for placement in ideal.spread(agents, gang))
            wait.feasible_in = (layout, fitting == gang)
        return wait.feasible_in[1]

    def _on_empty_cluster(self, placer: Placer) -> Placer:
        return Placer(
            Availability(self._state, placer.view.client),
            placer.group,
            placer.borrowing,
            empty=True,
        )

    def _wait_on(self, placer: Placer, wait: _Wait, pool: Pool, short: set[str]) -> set[str] | None:
        """Note how near `pool` is to having room. If it is worth keeping, return what it lacks."""
        group, gang = placer.group, placer.group.demand.gang
        shape = _supplied_by(pool, group)
        available = cuttable(placer.available(pool))
        if not any(name in available for name in shape) or self._declined(placer.view.client, pool):
            return None
        lacking = {name for name, amount in shape.items() if available.get(name, 0) < amount * gang}
        if not lacking.isdisjoint(short) or not (lacking or pool in wait.spots or gang > 1):
            return None
        capacity = wait.spots[pool].capacity if pool in wait.spots else self._capacity(placer, pool)
        if not capacity or ((gang > 1 or pool.reach) and not self._could_ever_fit(placer, wait)):
            return None
        ready = min(available.get(name, 0) // amount for name, amount in shape.items())
        gap = {
            name: amount * (ready + 1) - available.get(name, 0) for name, amount in shape.items()
        }
        nearness = ready + 1 - dominant_share(gap, shape.milli)
        wait.spots.setdefault(pool, _Spot(capacity, 0)).ready = min(nearness, capacity)
        return lacking

    def _declined(self, client: Client, pool: Pool) -> bool:
        return client in self._state.filters.on.get(pool, ())

    def _capacity(self, placer: Placer, pool: Pool) -> int:
        gang = placer.group.demand.gang
        if not pool.is_agent:
            return gang if placer.view.client.subscription.takes_external else 0
        placement = self._on_empty_cluster(placer).fit(pool, gang)
        return placement.tasks if isinstance(placement, Placement) else 0

    def _arrange(self, aside: Hold, wait: _Wait, now: float) -> None:
        """Keep one gang's worth: first what is ready, and then the agents that are nearest."""
        assert aside.group is not None
        gang = left = aside.group.demand.gang
        spots = wait.spots
        slots = {pool: gang for pool in spots if not pool.is_agent}
        agents = [pool for pool in spots if pool.is_agent]
        for pool in agents:
            slots[pool] = min(int(spots[pool].ready), left)
            left -= slots[pool]
        for pool in sorted(agents, key=lambda pool: (pool in wait.tried, -(spots[pool].ready % 1))):
            more = min(spots[pool].capacity - slots[pool], left)
            slots[pool] += more
            left -= more
        for pool, tasks in slots.items():
            if tasks < spots[pool].kept:
                self._state.pools.mark_dirty(pool)
            if not tasks:
                del spots[pool]
                aside.pools.pop(pool, None)
            elif tasks != spots[pool].kept:
                spots[pool].kept = tasks
                aside.pools[pool] = _supplied_by(pool, aside.group) * tasks
        progress = sum(spot.ready for spot in spots.values())
        settled = gang == len(spots) == 1 and progress < 1 and wait.tried.isdisjoint(spots)
        aside.nearness = progress + _PROGRESS if settled else -1.0
        if progress > wait.best + _PROGRESS:
            wait.best, aside.until = progress, now + wait.patience_seconds

    def _begin(self, client: Client, group: DemandGroup, until: float) -> Hold:
        if client in self.by_client:
            self._end(client)
        aside = self.by_client[client] = Hold(client, group, until)
        return aside

    def _end(self, client: Client) -> None:
        aside = self.by_client.pop(client)
        if aside.group is not None and (wait := self._waits.get(aside.group)):
            wait.spots, wait.best = {}, 0.0
        for pool in aside.pools:
            self._state.pools.mark_dirty(pool)
        if aside.quota_hold:
            self._state.clients.quota_loosened(aside.quota_hold.roles)


def _supplied_by(pool: Pool, group: DemandGroup) -> Quantities:
    has = cuttable(pool.total)
    if all(name in has for name in group.shape):
        return group.demand.shape
    return Quantities({name: amount for name, amount in group.shape.items() if name in has})
