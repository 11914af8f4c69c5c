"""Clients, each one framework in one role, and which of them a cycle has to look at."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

from prorata_core.roles import is_within
from prorata_master.allocator.state.amounts import NOTHING, set_member
from prorata_master.allocator.state.demand import Backlog, DemandGroup, PendingDemand
from prorata_master.allocator.state.entities import UNSUBSCRIBED, Client, Need, Role, modes
from prorata_master.allocator.state.fair_order import FairOrder
from prorata_master.allocator.state.principals import Principals
from prorata_master.allocator.state.role_tree import RoleTree
from prorata_master.allocator.state.usage import Usage

_IDLE_OWNERS = 100


class Clients:
    """After a cycle no client can use any free resource, so the next looks only at what is new:
    pools that gained something, and clients that have been woken.
    """

    def __init__(self, tree: RoleTree, order: FairOrder[Client], usage: Usage) -> None:
        self._usage = usage
        self._tree = tree
        self._order = order
        self._stamped = 0.0
        self.principals = Principals(order, usage)
        self.by_framework: dict[str, dict[str, Client]] = {}
        self.changed: dict[Client, None] = {}
        self.settled: dict[Client, None] = {}  # Holds have not seen what these want now.
        self.woken: dict[Client, None] = {}
        self.postponed: dict[Client, None] = {}  # These used up their part of a cycle.
        self.active: dict[Client, None] = {}
        self.undeclared: dict[Client, None] = {}  # These are active, and take whole agents.
        self.needs: dict[Need, int] = {}  # This counts the waiting groups.
        self.short_of_quota: dict[Role, dict[Client, None]] = {}
        self.loosened: dict[Client, None] = {}  # These are parked, and may have room by now.
        # Those who declare demand and wait for headroom are not listed: it is often all of them.
        self.short_of_headroom = self.headroom_grew = False

    def __iter__(self) -> Iterator[Client]:
        return (client for roles in self.by_framework.values() for client in roles.values())

    def find(self, framework_id: str, role: str) -> Client | None:
        return self.by_framework.get(framework_id, {}).get(role)

    def subscribed(self, framework_id: str, roles: Iterable[str]) -> list[Client]:
        clients = (self.find(framework_id, role) for role in sorted(roles))
        return [c for c in clients if c and c.subscription is not UNSUBSCRIBED]

    def ensure(self, framework_id: str, role_name: str) -> Client:
        client = self.find(framework_id, role_name)
        if client is None:
            role = self._tree.ensure(role_name)
            client = Client(framework_id, role, self._order, Backlog(self._stamp))
            role.clients[framework_id] = client
            self.by_framework.setdefault(framework_id, {})[role_name] = client
        return client

    def matching(self, framework_id: str | None, subtree: str | None) -> list[Client]:
        clients = self if framework_id is None else self.by_framework.get(framework_id, {}).values()
        return [
            client
            for client in clients
            if client.subscription is not UNSUBSCRIBED
            and is_within(client.role.name, subtree or "")
        ]

    def unsubscribe(self, client: Client) -> None:
        client.subscription, client.suppressed, client.declares = UNSUBSCRIBED, True, False
        client.backlog.declare(())
        self.changed[client] = None
        self.prune(client)

    def prune(self, client: Client) -> None:
        """Forget a client that has left its role and holds nothing there."""
        if client.allocs or client.subscription is not UNSUBSCRIBED:
            return
        self.settle(client)
        self.changed.pop(client, None)
        self.woken.pop(client, None)
        self.postponed.pop(client, None)
        self.loosened.pop(client, None)
        for role in client.role.path:
            if role in self.short_of_quota:
                self.short_of_quota[role].pop(client, None)
                if not self.short_of_quota[role]:
                    del self.short_of_quota[role]
        self.principals.remove(client)
        roles = self.by_framework[client.framework_id]
        del roles[client.role.name], client.role.clients[client.framework_id]
        if not roles:
            del self.by_framework[client.framework_id]
        self._tree.prune(client.role)

    def wake(self, client: Client) -> None:
        """The client may now be able to use something that was free all along."""
        client.parked_at = None
        client.searched.clear()
        self.changed[client] = self.woken[client] = None

    def park(self, client: Client, role: Role) -> None:
        self.wait_for_quota(client)
        client.parked_at = role
        self.changed[client] = None

    def wait_for_quota(self, client: Client) -> None:
        roles, root = client.role.quota_ancestors, self._tree.root
        if not client.declares or any(role.reserved for role in client.role.path):
            roles = (*roles, root)
        elif root.need:
            self.short_of_headroom = True
        for role in roles:
            self.short_of_quota.setdefault(role, {})[client] = None

    def quota_loosened(self, roles: Iterable[Role]) -> None:
        for role in roles:
            if role is self._tree.root and self.short_of_headroom:
                self.headroom_grew = True
            for client in self.short_of_quota.pop(role, ()):
                if client.parked_at:
                    self.loosened[client] = None
                else:
                    self.wake(client)

    def all_quota_loosened(self) -> None:
        self.quota_loosened([self._tree.root, *self.short_of_quota])

    def settle_changed(self) -> None:
        """Settle once a cycle, since an accept takes a client into the order and out again."""
        principals = self.principals
        if principals.is_outdated:
            principals.is_outdated = False
            self.changed |= dict.fromkeys(principals.place(self))
        elif principals.names:
            principals.place(self.changed)
        for client in self.changed:
            self.settle(client)
        if principals.nodes:
            principals.reweigh({client.counts_in: None for client in self.changed})
        self.changed.clear()

    def settle(self, client: Client) -> None:
        """Bring a client's place in the fair order in line with what it wants."""
        heads = [] if client.suppressed else client.backlog.heads()
        self._set_heads(client, heads)
        self._usage.touched[client] = self.settled[client] = None
        wanting = bool(heads) if client.declares else not client.suppressed
        client.active = active = wanting and not client.parked_at
        set_member(self.active, client, active)
        set_member(self.undeclared, client, active and not client.declares)
        task = heads[0].group.shape if heads else NOTHING
        self._order.set_next_task(client.share, task if active else None)

    def _stamp(self) -> float:
        """The time of the last cycle, but later than any given before, so that order is kept."""
        self._stamped = max(self._usage.now, math.nextafter(self._stamped, math.inf))
        return self._stamped

    def _set_heads(self, client: Client, heads: Sequence[PendingDemand]) -> None:
        needs = {pending.group: _need_of(client, pending.group) for pending in heads}
        if needs != client.needs:
            for some, others, sign in ((needs, client.needs, 1), (client.needs, needs, -1)):
                for group, need in some.items():
                    if others.get(group) is not need:
                        self.needs[need] = self.needs.get(need, 0) + sign
                        if not self.needs[need]:
                            del self.needs[need]
        before, client.needs = client.needs, needs
        if heads == client.heads:
            return
        client.heads = heads
        if client.searched:
            client.searched &= before.keys() & needs.keys()
        if not needs.keys() <= before.keys():
            client.parked_at = None
            self.woken[client] = None
        if len(client.owners) > 2 * len(heads) + _IDLE_OWNERS:
            waiting = {pending.demand.owner for pending in heads}
            client.owners = {n: o for n, o in client.owners.items() if o.held or n in waiting}


def _need_of(client: Client, group: DemandGroup) -> Need:
    """One that has not changed stays the same object, which is quick to compare."""
    borrows, timed = True in modes(client, group), group.shortest < math.inf
    known = client.needs.get(group)
    if known and known.borrows == borrows and known.timed == timed:
        return known
    return Need(group.demand.shape, borrows, timed)
