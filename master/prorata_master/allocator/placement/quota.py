"""How much more of the unreserved resources quota lets a role take."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Literal, NamedTuple

from prorata_master.allocator.state.amounts import Amounts, Tally
from prorata_master.allocator.state.entities import Role
from prorata_master.allocator.state.role_tree import RoleTree
from prorata_master.allocator.state.set_asides import QuotaHold


class Ceiling(NamedTuple):
    name: str
    amount: int
    role: Role
    rule: Literal["limit", "guarantees", "burst"]
    """`guarantees` is room that `role`, which may be the root, keeps for others below it."""


class Quota(NamedTuple):
    """Quota as one role sees it."""

    tree: RoleTree
    role: Role
    quota_holds: Sequence[QuotaHold] = ()
    after_reclaim: bool = False
    """Whether to suppose that all that is borrowed has been given back."""

    def allowance(self, names: Collection[str], borrowing: bool) -> Tally:
        """The most of each resource that the role may take. One that is missing has no bound."""
        most: Tally = {}
        if self.role.quota_ancestors or self.tree.root.need:
            for name, amount, _, _ in self.ceilings(names, borrowing):
                if name not in most or amount < most[name]:
                    most[name] = amount
        return most

    def ceilings(self, names: Collection[str], borrowing: bool) -> Iterator[Ceiling]:
        for name in names:
            if not borrowing:
                yield from self._firm_ceilings(name, names)
                continue
            for node in self.role.quota_ancestors:
                if name in node.policy.limit:
                    yield Ceiling(name, max(self.lendable(node, name), 0), node, "limit")

    def lendable(self, node: Role, name: str) -> int:
        """Room under one limit for borrowing, which may use what guarantees leave idle."""
        return self._under_limit(node, name) - self._held(node, name)

    def unmet_guarantee(self, name: str) -> int:
        """How much the role can take off the required headroom."""
        return sum(self._unmet(node, name) for node in self.role.quota_ancestors)

    def _firm_ceilings(self, name: str, names: Collection[str]) -> Iterator[Ceiling]:
        """Each ceiling is what the offer takes off the need there, plus what nobody needs."""
        owed = 0
        for node in self.role.quota_ancestors:
            owed += self._unmet(node, name)
            if name in node.policy.limit:
                available = self._under_limit(node, name)
                yield Ceiling(name, max(available, 0), node, "limit")
                if node.need or self.quota_holds:
                    # What is borrowed lies in the idle guarantees first, as it does at the root.
                    lent = min(self._borrowed(node, name), node.need.get(name, 0))
                    yield self._headroom(node, name, owed, available + lent)
            # What the guarantee omits rides along with what it names, and is not had alone.
            if node in self.role.burst_ancestors and (
                name in node.guarantee or node.need.keys().isdisjoint(names)
            ):
                yield Ceiling(name, self._surely(owed, name), node, "burst")
        root = self.tree.root
        if name in root.need:
            yield self._headroom(root, name, owed, self.tree.available(name))

    def _headroom(self, node: Role, name: str, owed: int, available: int) -> Ceiling:
        most = owed + self._spare(node, name, available)
        if self.tree.unaccounted:
            # It may have what it is surely owed, or else what leaves enough for all the others.
            most = max(self._surely(owed, name), self._spare(node, name, available + owed))
        return Ceiling(name, most, node, "guarantees")

    def _surely(self, owed: int, name: str) -> int:
        """What the role is owed even if it holds all that it may on awaited agents."""
        if not self.tree.unaccounted:
            return owed
        unseen = (self._unaccounted(node, name) for node in self.role.quota_ancestors)
        return max(owed - max(unseen, default=0), 0)

    def _unaccounted(self, node: Role, name: str) -> int:
        amounts = self.tree.unaccounted.get(node.name)
        return amounts.get(name, 0) if amounts else 0

    def _under_limit(self, node: Role, name: str) -> int:
        held = node.consumed.get(name, 0) + self._unaccounted(node, name)
        return node.policy.limit[name] - held - self._borrowed(node, name)

    def _borrowed(self, node: Role, name: str) -> int:
        return 0 if self.after_reclaim else node.borrowed.get(name, 0)

    def _unmet(self, node: Role, name: str) -> int:
        unmet = node.unmet.get(name, 0)
        return max(unmet - self._held(node, name), 0) if self.quota_holds else unmet

    def _spare(self, node: Role, name: str, available: int) -> int:
        return max(available - node.need.get(name, 0) - self._held(node, name), 0)

    def _held(self, node: Role, name: str) -> int:
        if not self.quota_holds:
            return 0
        return sum(amounts.get(name, 0) for roles, amounts in self.quota_holds if node in roles)


def is_under_guarantee(role: Role) -> bool:
    return any(node.unmet for node in role.quota_ancestors)


def within(amounts: Amounts, allowance: Amounts, times: int = 1) -> bool:
    return all(amounts.get(name, 0) * times <= most for name, most in allowance.items())


def open_guarantee(role: Role, name: str) -> int:
    """The guarantees of a role and its ancestors, less those of their children."""
    return sum(
        node.guarantee.get(name, 0) - node.child_guarantees.get(name, 0)
        for node in role.quota_ancestors
    )


def most_ever(tree: RoleTree, role: Role, names: Collection[str], borrowing: bool) -> Tally:
    """The allowance that the role would have if every task ended."""
    bounds = {name: [*_idle_ceilings(tree, role, name, names, borrowing)] for name in names}
    return {name: min(amounts) for name, amounts in bounds.items() if amounts}


def _idle_ceilings(
    tree: RoleTree, role: Role, name: str, names: Collection[str], borrowing: bool
) -> Iterator[int]:
    """On an idle cluster every role's need is its whole guarantee."""
    owed = 0
    for node in role.quota_ancestors:
        guarantee = node.guarantee
        owed += guarantee.get(name, 0) - node.child_guarantees.get(name, 0)
        if name in node.policy.limit:
            limit = node.policy.limit[name]
            yield limit if borrowing else owed + limit - guarantee.get(name, 0)
        is_bounded = name in guarantee or all(each not in guarantee for each in names)
        if node in role.burst_ancestors and is_bounded and not borrowing:
            yield owed
    if name in tree.root.child_guarantees and not borrowing:
        yield owed + max(tree.capacity.get(name, 0) - tree.root.child_guarantees[name], 0)
