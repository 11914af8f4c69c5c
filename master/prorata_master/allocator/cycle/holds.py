"""Keeping room for a large task or a gang, so that a stream of small ones cannot starve it.

A hold binds only those who come after its demand in the order of service. The first in that order
is bound by none, so holds cannot deadlock. One that makes no progress lapses, because the tasks in
its way may never end; its demand then rests, and next time holds for twice as long.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from prorata_core.resources import Quantities
from prorata_master.allocator.placement.placement import Lot, Trial, ways
from prorata_master.allocator.placement.quota import Promise, most_ever
from prorata_master.allocator.placement.room import Keep, View
from prorata_master.allocator.state.amounts import Amounts, dominant_share
from prorata_master.allocator.state.clients import Client
from prorata_master.allocator.state.demand import NOT_WAITING, Queue, Want
from prorata_master.allocator.state.ledger import Ledger
from prorata_master.allocator.state.pools import Pool, takeable

_PROGRESS = 1e-9
_FEW = 1000


@dataclass(eq=False, slots=True)
class Hold(Keep):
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
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.by_client: dict[Client, Hold] = {}
        self._waits: dict[Queue, _Wait] = {}
        self._sweep_at = _FEW

    def is_moot(self, client: Client, want: Want, pool: Pool, short: set[str]) -> bool:
        """A quick test that `passed` would change nothing, as it would for most of a long queue."""
        queue, keep = want.queue, self.by_client.get(client)
        if keep and keep.queue is not queue:
            return keep.queue is not None and keep.queue.place < want.place
        if client.role.ruled or self._ledger.tree.root.need or pool.reach is not None:
            return False
        free, total = pool.free.quantities.milli, pool.total.quantities.milli
        for name, amount in queue.shape.items():
            lacks = free.get(name, 0) < amount and name not in self._ledger.pools.external_names
            if lacks and (name in short or total.get(name, 0) < amount):
                return True
        if keep is None or pool in keep.pools:
            return False
        return self.nearness(pool, queue.shape) <= keep.nearness

    def nearness(self, agent: Pool, shape: Amounts) -> float:
        """At most how much of one task the agent has free."""
        free, external = agent.free.quantities.milli, self._ledger.pools.external_names
        parts = [free.get(name, 0) / n for name, n in shape.items() if name not in external]
        return min(parts, default=1)

    def passed(
        self, view: View, want: Want, pool: Pool, now: float, short: set[str]
    ) -> Hold | None:
        """`want` could not be served from `pool`. Returns what those after it must leave alone.

        `short` are the resources that earlier holds wait for here. A second hold for the same ones
        would only idle more.
        """
        client, queue = view.client, want.queue
        keep = self.by_client.get(client)
        if keep and keep.queue is not queue:
            keep = None  # this one comes first, and takes the client's one hold over
        wait = self._waits.get(queue)
        if wait is None:
            wait = self._waits[queue] = _Wait(self._ledger.policy.hold_seconds)
        if wait.rests_until is not None and now < wait.rests_until:
            return None
        trial = self._best_way(view, queue)
        if trial is None:
            return None

        gang = queue.demand.gang
        if trial.quota_allows(gang) or trial.has_reservations():
            lacking = self._wait_on(trial, wait, pool, short)
            if lacking is None:
                return keep if keep and pool not in keep.pools else None
            keep = keep or self._begin(client, queue, now + wait.patience_seconds)
            self._arrange(keep, wait, now)
            if pool in keep.pools:
                short.update(lacking)
            promised = client.role.ruled
        elif not self._could_ever_fit(trial, wait):
            return None
        else:
            keep = keep or self._begin(client, queue, now + wait.patience_seconds)
            at_root = [c for c in trial.view.quota().ceilings(queue.shape, trial.borrowing)
                       if c.amount < queue.shape[c.name] * gang]  # fmt: skip
            promised = (*client.role.ruled, *(ceiling.role for ceiling in at_root))
        keep.promise = Promise(promised, (queue.demand.shape * gang).milli) if promised else None
        return keep

    def served(self, client: Client, queue: Queue) -> Hold | None:
        """Returns the hold that this ends."""
        self._waits.pop(queue, None)
        keep = self.by_client.get(client)
        if keep is None or keep.queue is not queue:
            return None
        self._end(client)
        return keep

    def review(self, now: float) -> None:
        """End the holds that have lapsed or whose demand has gone."""
        for client, keep in [*self.by_client.items()]:
            assert keep.queue is not None
            if keep.queue.place == NOT_WAITING or client.suppressed:
                self.served(client, keep.queue)
            elif keep.until <= now:
                wait = self._waits[keep.queue]
                wait.tried = set(keep.pools)
                wait.rests_until = now + wait.patience_seconds
                wait.patience_seconds *= 2
                self._end(client)
        if len(self._waits) > self._sweep_at:
            waiting = {want.queue for client in self._ledger.clients for want in client.heads}
            self._waits = {queue: wait for queue, wait in self._waits.items() if queue in waiting}
            self._sweep_at = 2 * len(self._waits) + _FEW

    def forget(self, pool: Pool) -> None:
        for client in [client for client, keep in self.by_client.items() if pool in keep.pools]:
            self._end(client)

    def next_lapse(self) -> float | None:
        return min((keep.until for keep in self.by_client.values()), default=None)

    def _best_way(self, view: View, queue: Queue) -> Trial | None:
        """The way of taking that quota allows now or, failing that, once tasks have ended."""
        client = view.client
        trials = [Trial(view, queue, borrowing) for borrowing in ways(client, queue)]
        for trial in trials:
            if trial.quota_allows(queue.demand.gang) or trial.has_reservations():
                return trial
        for trial in trials:
            bounds = (
                (most_ever(self._ledger.tree, client.role, name, trial.borrowing), amount)
                for name, amount in queue.shape.items()
            )
            if all(most is None or amount * queue.demand.gang <= most for most, amount in bounds):
                return trial
        return None

    def _could_ever_fit(self, trial: Trial, wait: _Wait) -> bool:
        layout, gang = self._ledger.pools.layout, trial.queue.demand.gang
        if wait.feasible_in[0] != layout:
            ideal, total = self._on_empty_cluster(trial), self._ledger.order.total
            enough = all(
                n * gang <= total.get(name, n * gang) for name, n in trial.queue.shape.items()
            )
            agents = ideal.candidates(gang) if enough else ()
            fitting = sum(lot.tasks for lot in ideal.spread(agents, gang))
            wait.feasible_in = (layout, fitting == gang)
        return wait.feasible_in[1]

    def _on_empty_cluster(self, trial: Trial) -> Trial:
        return Trial(
            View(self._ledger, trial.view.client), trial.queue, trial.borrowing, empty=True
        )

    def _wait_on(self, trial: Trial, wait: _Wait, pool: Pool, short: set[str]) -> set[str] | None:
        """Note how near `pool` is to having room. If it is worth keeping, return what it lacks."""
        queue, gang = trial.queue, trial.queue.demand.gang
        shape = _supplied_by(pool, queue)
        room = takeable(trial.room(pool))
        if not any(name in room for name in shape) or self._declined(trial.view.client, pool):
            return None
        lacking = {name for name, amount in shape.items() if room.get(name, 0) < amount * gang}
        if not lacking.isdisjoint(short) or not (lacking or pool in wait.spots or gang > 1):
            return None
        capacity = wait.spots[pool].capacity if pool in wait.spots else self._capacity(trial, pool)
        if not capacity or ((gang > 1 or pool.reach) and not self._could_ever_fit(trial, wait)):
            return None
        ready = min(room.get(name, 0) // amount for name, amount in shape.items())
        gap = {name: amount * (ready + 1) - room.get(name, 0) for name, amount in shape.items()}
        nearness = ready + 1 - dominant_share(gap, shape.milli)
        wait.spots.setdefault(pool, _Spot(capacity, 0)).ready = min(nearness, capacity)
        return lacking

    def _declined(self, client: Client, pool: Pool) -> bool:
        return client in self._ledger.filters.on.get(pool, ())

    def _capacity(self, trial: Trial, pool: Pool) -> int:
        gang = trial.queue.demand.gang
        if pool.reach is not None:
            return gang if trial.view.client.subscription.takes_external else 0
        lot = self._on_empty_cluster(trial).fit(pool, gang)
        return lot.tasks if isinstance(lot, Lot) else 0

    def _arrange(self, keep: Hold, wait: _Wait, now: float) -> None:
        """Keep one gang's worth: first what is ready, and then the agents that are nearest."""
        assert keep.queue is not None
        gang = left = keep.queue.demand.gang
        spots = wait.spots
        slots = {pool: gang for pool in spots if pool.reach is not None}
        agents = [pool for pool in spots if pool.reach is None]
        for pool in agents:
            slots[pool] = min(int(spots[pool].ready), left)
            left -= slots[pool]
        for pool in sorted(agents, key=lambda pool: (pool in wait.tried, -(spots[pool].ready % 1))):
            more = min(spots[pool].capacity - slots[pool], left)
            slots[pool] += more
            left -= more
        for pool, tasks in slots.items():
            if tasks < spots[pool].kept:
                self._ledger.pools.touch(pool)
            if not tasks:
                del spots[pool]
                keep.pools.pop(pool, None)
            elif tasks != spots[pool].kept:
                spots[pool].kept = tasks
                keep.pools[pool] = _supplied_by(pool, keep.queue) * tasks
        progress = sum(spot.ready for spot in spots.values())
        settled = gang == len(spots) == 1 and progress < 1 and wait.tried.isdisjoint(spots)
        keep.nearness = progress + _PROGRESS if settled else -1.0
        if progress > wait.best + _PROGRESS:
            wait.best, keep.until = progress, now + wait.patience_seconds

    def _begin(self, client: Client, queue: Queue, until: float) -> Hold:
        if client in self.by_client:
            self._end(client)
        keep = self.by_client[client] = Hold(client, queue, until)
        return keep

    def _end(self, client: Client) -> None:
        keep = self.by_client.pop(client)
        if keep.queue is not None and (wait := self._waits.get(keep.queue)):
            wait.spots, wait.best = {}, 0.0
        for pool in keep.pools:
            self._ledger.pools.touch(pool)
        if keep.promise:
            self._ledger.clients.quota_loosened(keep.promise.roles)


def _supplied_by(pool: Pool, queue: Queue) -> Quantities:
    has = takeable(pool.total)
    if all(name in has for name in queue.shape):
        return queue.demand.shape
    return Quantities({name: amount for name, amount in queue.shape.items() if name in has})
