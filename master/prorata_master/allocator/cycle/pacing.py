"""What time alone changes, and so when a cycle has work to do."""

from itertools import count

from prorata_master.allocator.cycle.cycle import Cycle
from prorata_master.allocator.cycle.holds import Holds
from prorata_master.allocator.model import Grant
from prorata_master.allocator.preemption.claims import Claims
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.entities import Pool

_PAUSE_SECONDS = 0.05  # for the master's other work, between the parts of a long cycle


class Cycles:
    def __init__(self, state: ClusterState, holds: Holds, claims: Claims) -> None:
        self._state = state
        self._holds = holds
        self._claims = claims
        self._bundles = count(1)
        self._shared_due = self._resume_at = 0.0
        self._cut_short = False
        self._contested: dict[Pool, None] = {}
        self._quota_contested = False
        self._contested_due = 0.0

    def run(self, now: float, everything: bool) -> list[Grant]:
        state = self._state
        pools, clients = state.pools, state.clients
        state.order.refresh()
        clients.settle_changed()
        state.filters.expire(now)
        self._holds.review(now)
        self._claims.review(now)
        if everything:
            self._shared_due = now + state.policy.interval_seconds
            for pool in pools.with_shared:
                pools.mark_dirty(pool)
        clients.woken |= clients.postponed
        clients.postponed.clear()
        self._cut_short = False
        if not state.is_dirty:
            return []
        if (self._contested or self._quota_contested) and now >= self._contested_due:
            self._contested_due = now + state.policy.interval_seconds
            self.reconsider_holds()
        cycle = Cycle(state, self._holds, self._claims, self._bundles, now, everything)
        offers = cycle.run()
        self._cut_short = state.is_dirty
        self._contested |= cycle.contested
        self._quota_contested |= cycle.quota_contested
        for pool in cycle.unfinished:
            pools.mark_dirty(pool)
        self._resume_at = now + _PAUSE_SECONDS
        return offers

    def reconsider_holds(self) -> None:
        """Revisit held pools, since the clients that a hold turned away may now be ahead of it."""
        for pool in self._contested:
            self._state.pools.mark_dirty(pool)
        self._contested.clear()
        if self._quota_contested:
            self._quota_contested = False
            self._state.clients.all_quota_loosened()

    def next_wake(self) -> float | None:
        state = self._state
        times = [state.filters.next_expiry(), self._holds.next_lapse(), self._claims.next_lapse()]
        if state.clients.postponed or self._cut_short:
            times.append(self._resume_at)
        if state.pools.with_shared and state.clients.undeclared:
            times.append(self._shared_due)
        return min((time for time in times if time is not None), default=None)
