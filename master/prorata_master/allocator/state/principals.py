"""Where a principal's clients stand in the fair order, so that making up more gains it nothing.

A role is *named* if it is at the top level, or if it or one below it has settings or is granted to
a principal. Any other was made up by whoever uses it. A principal's clients count in the nearest
named role, under one node. Operators' clients stand alone in their own roles, as in Mesos.

An operator's client that works for principals, as the job queue's do, counts as its one owner's.
Those with several owners share a node, which has a weight of 1 for each owner.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterable

from prorata_core.roles import lineage
from prorata_master.allocator.state.entities import Client, Role
from prorata_master.allocator.state.fair_order import FairOrder, Share
from prorata_master.allocator.state.usage import Usage

# No principal has this name.
_SEVERAL = "/"


class Principals:
    def __init__(self, order: FairOrder[Client], usage: Usage) -> None:
        self._order = order
        self._usage = usage
        self.names: set[str] = set()  # Operators are left out.
        self.of_framework: dict[str, str] = {}
        self.nodes: dict[Role, dict[str, Share[Client]]] = {}
        self.is_outdated = False  # Any client may now belong elsewhere.
        self._named: dict[str, int] = {}
        self._named_by: dict[Hashable, Collection[str]] = {}
        self._owners: dict[Client, frozenset[str]] = {}
        self._sharing: dict[Role, Counter[str]] = {}  # These owners have work under _SEVERAL.

    def set_principal(self, name: str, operator: bool) -> None:
        self.is_outdated |= (name in self.names) == operator
        (self.names.discard if operator else self.names.add)(name)

    def name_roles(self, source: Hashable, roles: Collection[str]) -> None:
        """Replace the roles that `source` names."""
        for role in roles:
            self._count_name(role, 1)
        for role in self._named_by.pop(source, ()):
            self._count_name(role, -1)
        if roles:
            self._named_by[source] = roles

    def place(self, clients: Iterable[Client]) -> list[Client]:
        """Returns those that have moved, which are out of the order until they are settled."""
        moved = []
        for client in clients:
            owners = self._owners_of(client)
            role = self._nearest_named(client.role) if owners else client.role
            before = self._owners.get(client, frozenset())
            if role is not client.counts_in or _key(owners) != _key(before):
                self._move(client, role, owners)
                moved.append(client)
            elif owners != before:
                self._count(client, -1)
                self._owners[client] = owners
                self._count(client, 1)
        return moved

    def reweigh(self, roles: Iterable[Role]) -> None:
        """An owner that also waits under a node of its own has its weight there."""
        for role in roles:
            if sharing := self._sharing.get(role):
                nodes = self.nodes[role]
                elsewhere = sum(bool(node.ready) for name, node in nodes.items() if name in sharing)
                self._order.set_weight(nodes[_SEVERAL], max(len(sharing) - elsewhere, 1))

    def remove(self, client: Client) -> None:
        """Take a client that holds and wants nothing out of the fair order."""
        self._order.remove(client.share)
        if client in self._owners:
            self._count(client, -1)
            key, nodes = _key(self._owners.pop(client)), self.nodes[client.counts_in]
            if not (nodes[key].ready or nodes[key].resting):
                self._order.remove(nodes.pop(key))
            if not nodes:
                del self.nodes[client.counts_in]

    def _count_name(self, role: str, sign: int) -> None:
        for name in lineage(role):
            before = self._named.pop(name, 0)
            if after := before + sign:
                self._named[name] = after
            if self.names and not (before and after):
                self.is_outdated = True

    def _owners_of(self, client: Client) -> frozenset[str]:
        """Only an operator is taken at its word about whom it works for."""
        if (principal := self.of_framework.get(client.framework_id)) in self.names:
            return frozenset({str(principal)})
        owners = {pending.demand.owner for pending in client.backlog.heads()}
        owners.update(name for name, owner in client.owners.items() if owner.held)
        # An idle client stays where it is, and so its node keeps its past.
        owners = owners or {*self._owners.get(client, ())}
        return frozenset(() if self.names.isdisjoint(owners) else owners)

    def _nearest_named(self, role: Role) -> Role:
        return next((node for node in role.path if node.name in self._named), role.path[-2])

    def _move(self, client: Client, role: Role, owners: frozenset[str]) -> None:
        order = self._order
        order.refresh()
        if has_copies := bool(client.share.copies):
            self._charge_copies(client, -1)
        order.charge(client.share, held := dict(client.share.allocated), -1)
        order.set_next_task(client.share, None)
        self.remove(client)
        self._usage.leave(client)

        parent, client.counts_in, client.owners_nodes = role.own, role, {}
        if owners:
            nodes, key = self.nodes.setdefault(role, {}), _key(owners)
            parent = nodes.get(key) or nodes.setdefault(key, order.add(role.own))
            client.owners_nodes = nodes if key == _SEVERAL else {}
            self._owners[client] = owners
            self._count(client, 1)
        client.share = order.add(parent, client)
        order.charge(client.share, held, 1)
        if has_copies:
            self._charge_copies(client, 1)
        order.refresh()

    def _charge_copies(self, client: Client, sign: int) -> None:
        for alloc in client.allocs:
            for kind in alloc.charge.shared:
                volume = alloc.pool, kind
                self._order.charge_copy(client.share, volume, {kind.name: kind.size}, sign)

    def _count(self, client: Client, sign: int) -> None:
        if len(owners := self._owners[client]) > 1:
            sharing = self._sharing.setdefault(client.counts_in, Counter())
            for name in owners:
                sharing[name] += sign
                if not sharing[name]:
                    del sharing[name]
            if not sharing:
                del self._sharing[client.counts_in]


def _key(owners: frozenset[str]) -> str:
    return _SEVERAL if len(owners) > 1 else next(iter(owners), "")
