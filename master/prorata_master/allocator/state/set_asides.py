"""Room and quota that are kept for a waiting demand: a hold, or a claim on what was reclaimed."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from prorata_core.resources import Quantities
from prorata_master.allocator.state.amounts import Amounts
from prorata_master.allocator.state.clients import Clients
from prorata_master.allocator.state.demand import DemandGroup
from prorata_master.allocator.state.entities import Client, Pool, Role
from prorata_master.allocator.state.pools import Pools, cuttable
from prorata_master.allocator.state.usage import Usage


class Rank(IntEnum):
    """A demand is bound only by set-asides of its own rank or a higher one."""

    HOLD = 1
    GUARANTEE = 2
    CLAIM = 3
    UNBOUND = 4


class QuotaHold(NamedTuple):
    """Quota that these roles keep for a demand that is waiting for room."""

    roles: Collection[Role]
    amounts: Amounts


@dataclass(eq=False, slots=True)
class SetAside:
    client: Client
    group: DemandGroup | None
    """A client that declares nothing has no group."""
    until: float
    pools: dict[Pool, Quantities] = field(default_factory=dict)
    tasks: dict[Pool, int] = field(default_factory=dict)
    """A group has room kept for this many tasks on each agent."""
    quota_hold: QuotaHold | None = None
    rank: Rank = Rank.CLAIM
    priority: int = 0
    start: float | None = None
    """Time limits say that the room will be free by then."""
    is_deferrable: bool = False
    """It is a reservation that is not overdue, so it waits for one to whom its role owes time."""
    is_open_ended: bool = False
    """It waits for a task that has no time limit."""
    grows: bool = False
    """It is for room on top of what short roles hold, so it does not count on their tasks' ends."""
    yields: bool = False
    """A hold that yields does not bind those who are ahead of its client in the fair order."""

    def yields_to(self, client: Client, duration: float | None, usage: Usage) -> bool:
        """Passing a reservation only delays it, by a known time. Passing a drain wastes it."""
        if self.yields or self.rank is not Rank.HOLD:
            return self.yields
        if self.is_deferrable and duration and usage.owes_time(self.client, client, duration):
            return True
        return usage.is_owed(client)

    def may_yield(self, usage: Usage) -> bool:
        """A quick test that fails if it yields to nobody."""
        return bool(self.yields or usage.owed or (self.is_deferrable and usage.short))


class SetAsides:
    """The index of set-asides by pool and by role, each oldest first."""

    def __init__(self, pools: Pools, clients: Clients) -> None:
        self._pools = pools
        self._clients = clients
        self.on: dict[Pool, dict[SetAside, None]] = {}
        self.under: dict[Role, dict[SetAside, None]] = {}
        self._indexed: dict[SetAside, tuple[dict[Pool, Quantities], QuotaHold | None]] = {}

    def __iter__(self) -> Iterator[SetAside]:
        return iter(self._indexed)

    def __bool__(self) -> bool:
        return bool(self._indexed)

    def put(self, aside: SetAside) -> None:
        """Index a new or changed set-aside. The next cycle looks at whatever it has let go."""
        if aside.group is not None:
            aside.pools = self._room_for(aside.group.demand.shape, aside.tasks)
        self._reindex(aside, dict(aside.pools), aside.quota_hold)

    def remove(self, aside: SetAside) -> None:
        self._reindex(aside, {}, None)
        del self._indexed[aside]

    def _reindex(
        self, aside: SetAside, pools: dict[Pool, Quantities], quota_hold: QuotaHold | None
    ) -> None:
        old_pools, old_hold = self._indexed.get(aside, ({}, None))
        self._indexed[aside] = pools, quota_hold
        for pool, kept in old_pools.items():
            if pool not in pools:
                del self.on[pool][aside]
                if not self.on[pool]:
                    del self.on[pool]
            if pool not in pools or not kept <= pools[pool]:
                self._pools.mark_dirty(pool)
        for pool in pools:
            self.on.setdefault(pool, {})[aside] = None
        if quota_hold == old_hold:
            return
        for role in dict.fromkeys(old_hold.roles if old_hold else ()):
            del self.under[role][aside]
            if not self.under[role]:
                del self.under[role]
            self._clients.quota_loosened((role,))
        for role in quota_hold.roles if quota_hold else ():
            self.under.setdefault(role, {})[aside] = None

    def _room_for(self, shape: Quantities, tasks: dict[Pool, int]) -> dict[Pool, Quantities]:
        """What an agent lacks altogether is kept on the external providers that it reaches."""
        room = {agent: shape if count == 1 else shape * count for agent, count in tasks.items()}
        for agent, count in tasks.items() if self._pools.externals else ():
            remote = Quantities({n: a for n, a in shape.items() if n not in cuttable(agent.total)})
            for external in self._pools.reached_by(agent) if remote else ():
                room[external] = room.get(external, Quantities()) + remote * count
        return room
