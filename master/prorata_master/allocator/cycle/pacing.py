"""What time alone changes, and so when a cycle has work to do."""

import math
from itertools import count

from prorata_master.allocator.cycle.cycle import Cycle
from prorata_master.allocator.cycle.holds import Holds
from prorata_master.allocator.cycle.turns import LastPlaced
from prorata_master.allocator.model import Grant
from prorata_master.allocator.preemption.claims import Claims
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.entities import Client

_PAUSE_SECONDS = 0.05  # The master does its other work between the parts of a long cycle.


class Cycles:
    def __init__(self, state: ClusterState, holds: Holds, claims: Claims) -> None:
        self._state = state
        self._holds = holds
        self._claims = claims
        self._bundles = count(1)
        self._shared_due = self._resume_at = self._holds_due = 0.0
        self._cut_short = False
        self._full_since = math.inf  # Each cycle since then has made all the offers that it may.
        self._last_placed: dict[Client, LastPlaced] = {}
        self._holds_stale = False  # Something has changed since the holds were reconsidered.

    def run(self, now: float, everything: bool, most: int) -> list[Grant]:
        state = self._state
        pools, clients = state.pools, state.clients
        state.now = now
        state.order.refresh()
        clients.settle_changed()
        if not self.is_catching_up(now):  # To past usage, the steps of a cycle are one moment.
            state.usage.advance(now)
        state.filters.expire(now)
        self._holds.review()
        self._claims.review(now)
        if everything:
            self._shared_due = now + state.policy.interval_seconds
            for pool in pools.with_shared:
                pools.mark_dirty(pool)
        clients.woken |= clients.postponed
        clients.postponed.clear()
        offers, is_full = [], False
        self._holds_stale = bool(self._holds.by_group) and (self._holds_stale or state.is_dirty)
        if self._holds_stale and now >= self._holds_due:
            self._holds_stale, self._holds_due = False, now + state.policy.interval_seconds
            self._holds.reconsider()
        if state.is_dirty:
            clients.settle_changed()
            cycle = Cycle(
                state, self._holds, self._claims, self._bundles, everything, most, self._last_placed
            )
            offers, is_full = cycle.run(), cycle.offers.left <= 0
            self._resume_at = now if is_full else now + _PAUSE_SECONDS
        if not is_full:
            self._last_placed.clear()
        self._full_since = min(self._full_since, now) if is_full else math.inf
        self._cut_short = state.is_dirty
        if not self.is_catching_up(now):
            state.usage.observe()
        return offers

    def reconsider(self) -> None:
        """Roles have changed, so a cycle that was cut short must search afresh."""
        self._last_placed.clear()

    def is_catching_up(self, now: float) -> bool:
        """Whether what is free is still being handed out. That is waited for, for one interval."""
        return self._full_since <= now < self._full_since + self._state.policy.interval_seconds

    def next_wake(self) -> float | None:
        state = self._state
        times = [state.filters.next_expiry(), self._holds.next_lapse(), self._claims.next_lapse()]
        if state.clients.postponed or self._cut_short:
            times.append(self._resume_at)
        if self._holds_stale:
            times.append(self._holds_due)
        if state.pools.with_shared and state.clients.undeclared:
            times.append(self._shared_due)
        return min((time for time in times if time is not None), default=None)
