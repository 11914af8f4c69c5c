"""What has changed since the last round, and so what a round has to look at.

After a round no waiting demand can use anything that is free. A demand that has been searched for
can then fit only on a dirty pool, and a round can stop as soon as those have no more room.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from prorata_master.allocator.placement.placer import Placer
from prorata_master.allocator.state.amounts import Amounts, add, has_room
from prorata_master.allocator.state.booked import withheld_from_all
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.demand import DemandGroup
from prorata_master.allocator.state.entities import EMPTY, Client, Pool

_FEW_POOLS = 16
"""With more dirty pools than this, the free index finds room faster than a look at each."""
_FEW_GROUPS = 64


class Changes:
    def __init__(self, state: ClusterState) -> None:
        """Take the changes from the state, which then gathers those for the next round."""
        pools, clients = state.pools, state.clients
        self._state = state
        self.dirty, pools.dirty = pools.dirty, {}
        self.woken = {client: None for client in clients.woken if client.active}
        self._headroom_grew = clients.headroom_grew
        self._few = len(self.dirty) <= _FEW_POOLS and not (
            pools.externals and any(not pool.is_agent for pool in self.dirty)
        )
        clients.woken.clear()
        if clients.headroom_grew:
            clients.short_of_headroom = clients.headroom_grew = False

    def put_back(self, offered: Iterable[Pool]) -> None:
        """The round was cut short, so the next looks first at what this one has not used up."""
        pools, clients = self._state.pools, self._state.clients
        self.discard([pool for pool in offered if pool.free is EMPTY])
        self.dirty |= pools.dirty
        pools.dirty = self.dirty
        clients.woken |= self.woken
        clients.headroom_grew |= self._headroom_grew

    def discard(self, pools: Iterable[Pool]) -> None:
        """These pools need no second look if the round is cut short."""
        for pool in pools:
            self.dirty.pop(pool, None)

    def may_help(self, client: Client, group: DemandGroup) -> bool:
        """A quick test that fails for a group that is sure to fit nowhere."""
        if self._must_search(client, group):
            return True
        shape = self._state.pools.on_agents(group.shape)
        return any(has_room(pool.free.quantities.milli, shape) for pool in self.dirty)

    def candidates(self, placer: Placer) -> Iterable[Pool]:
        """The agents that are worth trying, best first."""
        client, group = placer.view.client, placer.group
        if self._must_search(client, group) or group.demand.gang > 1:
            return placer.candidates(group.demand.gang)
        return sorted(self.dirty, key=placer.score) if len(self.dirty) > 1 else self.dirty

    def may_help_anyone(self, done: Collection[Client], heeds_holds: bool) -> bool:
        """A quick test that spares a walk over every client when only crumbs are left."""
        clients = self._state.clients
        if self.woken or not self._few:
            return True
        if clients.undeclared and any(pool.free for pool in self.dirty):
            return True
        if self._headroom_grew:
            return any(self._has_headroom(need.shape.milli, need.borrows) for need in clients.needs)
        return any(self._is_wanted(pool, done, heeds_holds) for pool in self.dirty)

    def dismiss_hopeless(self) -> None:
        """Forget woken clients for whose new demands no agent has room, as is usual in a queue.

        It pays if it spares a walk over many other clients, or over many groups of their own.
        """
        pools, clients = self._state.pools, self._state.clients
        are_few = len(self.woken) * 2 < len(clients.active)
        if not are_few and len(clients.needs) <= _FEW_GROUPS:
            return
        for client in [c for c in self.woken if c.declares and (are_few or _has_many_groups(c))]:
            for group in (pending.group for pending in client.heads):
                if group not in client.searched:
                    if any(True for _ in pools.with_room(group.shape, group.demand.gang)):
                        break
                    client.searched.add(group)
            else:
                del self.woken[client]

    def _must_search(self, client: Client, group: DemandGroup) -> bool:
        return self._headroom_grew or not self._few or group not in client.searched

    def _is_wanted(self, pool: Pool, done: Collection[Client], heeds_holds: bool) -> bool:
        state, free = self._state, pool.free.quantities.milli
        unheld = firm = free
        if pool in state.set_asides.on and heeds_holds:
            unheld = firm = dict(free)
            for aside in state.set_asides.on[pool]:
                if aside.client not in done and any(
                    has_room(free, state.pools.on_agents(pending.group.shape))
                    for pending in aside.client.heads
                ):
                    return True
                binds_all = aside.start is None and not aside.may_yield(state.usage)
                if binds_all and pool.free.is_plain:
                    add(unheld, aside.pools[pool].milli, -1)
        if pool.bookings:
            firm = dict(unheld)
            add(firm, withheld_from_all(state, pool, pool.free).scalars.milli, -1)
        for need in state.clients.needs:
            shape = state.pools.on_agents(need.shape.milli)
            room = free if need.timed else unheld if need.borrows else firm
            if has_room(room, shape) and self._has_headroom(shape, need.borrows):
                return True
        return False

    def _has_headroom(self, shape: Amounts, borrows: bool) -> bool:
        state = self._state
        tree = state.tree
        if borrows or not tree.root.need or state.pools.with_reservations:
            return True
        if all(shape.get(name, 0) <= max(spare, 0) for name, spare in tree.spare().items()):
            return True
        state.clients.short_of_headroom = True
        return tree.has_waiting_guarantee()


def _has_many_groups(client: Client) -> bool:
    return len(client.heads) > _FEW_GROUPS
