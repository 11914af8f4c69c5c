"""How far one client has got in a pass: through its demands, or through the pools."""

from __future__ import annotations

import math
from collections.abc import Iterable
from heapq import heappop, heappush
from typing import NamedTuple

from prorata_master.allocator.placement.placer import Placer
from prorata_master.allocator.state.amounts import NOTHING, Amounts, add, dominant_share
from prorata_master.allocator.state.demand import DemandGroup, PendingDemand
from prorata_master.allocator.state.entities import Client, Pool


class LastPlaced(NamedTuple):
    """A demand, the placer that has just placed it, and the size of its batches."""

    pending: PendingDemand
    placer: Placer
    most: int


class DemandTurns:
    """A client's demands by priority, then with their owners taking turns, then as declared."""

    __slots__ = ("_client", "_longest", "_owner", "_total", "by_owner")

    def __init__(self, client: Client, heads: Iterable[PendingDemand], total: Amounts) -> None:
        self._client = client
        self._total = total
        self._owner = ""
        self._longest: dict[DemandGroup, float] = {}  # Only demands this short can be backfilled.
        self.by_owner: dict[str, list[PendingDemand]] = {}
        for pending in heads:  # They are sorted, so each list is a heap.
            self.by_owner.setdefault(pending.demand.owner, []).append(pending)

    def next(self) -> PendingDemand | None:
        owners = self.by_owner
        if not owners:
            return None
        self._owner = min(owners, key=self._rank) if len(owners) > 1 else next(iter(owners))
        return owners[self._owner][0]

    def advance(self, longest: float | None = None) -> bool:
        """Go on to the group's next demand that ends within `longest` seconds, if it has one."""
        group = self.by_owner[self._owner][0].group
        if longest is not None:
            self._longest[group] = longest
        longest = self._longest.get(group, math.inf)
        successor = group.head() if longest == math.inf else group.first_within(longest)
        self.skip(successor)
        return successor is not None

    def skip(self, successor: PendingDemand | None = None) -> None:
        heap = self.by_owner[self._owner]
        heappop(heap)
        if successor:
            heappush(heap, successor)
        elif not heap:
            del self.by_owner[self._owner]

    def _rank(self, name: str) -> tuple[int, float, int, int]:
        first, owner = self.by_owner[name][0], self._client.owners.get(name)
        held, served = (owner.held, owner.served) if owner else (NOTHING, 0)
        if beside := self._client.owners_nodes.get(name):
            add(held := dict(held), beside.allocated)
        return -first.demand.priority, dominant_share(held, self._total), served, first.place


class PoolTurns:
    """Pools to offer whole. Each client goes through them once, and all skip the used ones."""

    def __init__(self, pools: list[Pool]) -> None:
        self._pools = pools
        self._skip_to = [*range(1, len(pools) + 1)]
        self._place: dict[Client, int] = {}

    def next(self, client: Client) -> Pool | None:
        pools, skip_to = self._pools, self._skip_to
        start = place = self._place.get(client, 0)
        while place < len(pools) and not pools[place].free:
            place = skip_to[place]
        while start < place:
            skip_to[start], start = place, skip_to[start]
        self._place[client] = place + 1
        return pools[place] if place < len(pools) else None

    def repeat(self, client: Client) -> None:
        self._place[client] -= 1
