"""What frameworks have turned down, and until when."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from heapq import heapify, heappop, heappush
from itertools import count

from prorata_core import limits
from prorata_core.resources import Resources
from prorata_master.allocator.state.entities import Client, Pool
from prorata_master.allocator.state.pools import Pools


@dataclass(eq=False, slots=True)
class Filter:
    client: Client
    pool: Pool
    refused: Resources | None
    """`None` refuses all of the pool."""
    until: float
    lifted: bool = False

    def covers(self, offer: Resources | None) -> bool:
        refused = self.refused
        return refused is None or offer is refused or (offer is not None and offer <= refused)


class Filters:
    def __init__(self, pools: Pools, interval_seconds: float) -> None:
        self._pools = pools
        self._interval_seconds = interval_seconds
        self.on: dict[Pool, dict[Client, list[Filter]]] = {}
        self._of: dict[Client, dict[Filter, None]] = {}
        self._per_framework: Counter[str] = Counter()
        self._timers: list[tuple[float, int, Filter]] = []
        self._lifted = 0
        self._serials = count()

    def __len__(self) -> int:
        """The timers that are kept, those of lifted filters included."""
        return len(self._timers)

    def blocking(self, client: Client, pool: Pool, offer: Resources) -> Filter | None:
        if pool in self.on:
            for held in self.on[pool].get(client, ()):
                if held.covers(offer):
                    return held
        return None

    def refuses_all(self, client: Client, pool: Pool) -> bool:
        """A quick test that a client which takes whole agents has refused all that is free."""
        if (
            pool not in self.on
            or client not in self.on[pool]
            or client.subscription.takes_revocable
        ):
            return False
        return self.blocking(client, pool, pool.free) is not None

    def first_expiry(self, client: Client) -> float:
        return min(held.until for held in self._of[client])

    def add(
        self, client: Client, pool: Pool, refused: Resources | None, seconds: float, now: float
    ) -> None:
        if self._per_framework[client.framework_id] >= limits.FILTERS_PER_FRAMEWORK:
            seconds = 0  # The filter goes soon, and the framework still cannot spin.
        new = Filter(client, pool, refused, now + max(seconds, self._interval_seconds))
        for old in [*self.on.get(pool, {}).get(client, ())]:
            if old.until <= new.until and new.covers(old.refused):
                self._lift(old)
        self.on.setdefault(pool, {}).setdefault(client, []).append(new)
        self._of.setdefault(client, {})[new] = None
        self._per_framework[client.framework_id] += 1
        heappush(self._timers, (new.until, next(self._serials), new))

    def clear_client(self, client: Client) -> bool:
        """Lift a client's filters, and return whether it had any."""
        filters = [*self._of.get(client, ())]
        for held in filters:
            self._lift(held)
        return bool(filters)

    def clear_pool(self, pool: Pool) -> None:
        for held in [held for filters in self.on.get(pool, {}).values() for held in filters]:
            self._lift(held)

    def expire(self, now: float) -> None:
        while (until := self.next_expiry()) is not None and until <= now:
            held = self._timers[0][2]
            self._lift(held)
            self._pools.mark_dirty(held.pool)

    def next_expiry(self) -> float | None:
        while self._timers and self._timers[0][2].lifted:
            heappop(self._timers)
            self._lifted -= 1
        return self._timers[0][0] if self._timers else None

    def _lift(self, held: Filter) -> None:
        client, by_client = held.client, self.on[held.pool]
        by_client[client].remove(held)
        if not by_client[client]:
            del by_client[client]
        if not by_client:
            del self.on[held.pool]
        del self._of[client][held]
        if not self._of[client]:
            del self._of[client]
        self._per_framework[client.framework_id] -= 1
        if not self._per_framework[client.framework_id]:
            del self._per_framework[client.framework_id]
        held.lifted = True
        self._lifted += 1
        if self._lifted * 2 > len(self._timers):
            self._timers = [timer for timer in self._timers if not timer[2].lifted]
            heapify(self._timers)
            self._lifted = 0
