"""Roles, their policies, and what each subtree consumes and still needs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from prorata_core import limits, roles
from prorata_core.errors import Conflict, Invalid, OverLimit, ProrataError
from prorata_core.resources import Resources
from prorata_core.units import format_amount
from prorata_master.allocator.model import Policy, RolePolicy
from prorata_master.allocator.state.amounts import NOTHING, Amounts, Charge, Tally, add
from prorata_master.allocator.state.entities import DEFAULT_POLICY, Client, Role
from prorata_master.allocator.state.fair_order import FairOrder


class RoleTree:
    def __init__(self, order: FairOrder[Client], policy: Policy) -> None:
        self._order = order
        self._rescales = policy.fairness == "hdrf"
        self._bursts_by_default = policy.burst_revocable
        self.root = Role(roles.ROOT, None, order.root, order.root)
        self.by_name = {roles.ROOT: self.root}
        self.capacity: Tally = {}  # Capacity leaves out what is revocable.
        self.unaccounted: dict[str, Tally] = {}  # What roles may hold on awaited agents.
        self.under_guarantee: dict[Role, None] = {}  # These roles have something unmet.

    def ensure(self, name: str) -> Role:
        role = self.by_name.get(name)
        if role is None:
            parent = self.ensure(roles.parent(name))
            share = self._order.add(parent.share)
            role = Role(name, parent, share, self._order.add(share))
            self.by_name[name] = parent.children[name] = role
            parent.share.rescales = self._rescales
            self._inherit(role)
        return role

    def prune(self, role: Role) -> None:
        """Forget a role, and then its ancestors, if nothing refers to it."""
        while (parent := role.parent) and parent.children.get(role.name) is role:
            if role.clients or role.children or role.reserved or role.policy != DEFAULT_POLICY:
                return
            self._order.remove(role.own)
            self._order.remove(role.share)
            del self.by_name[role.name], parent.children[role.name]
            parent.share.rescales = self._rescales and bool(parent.children)
            role = parent

    def policy(self, name: str) -> RolePolicy:
        return self.by_name[name].policy if name in self.by_name else DEFAULT_POLICY

    def set_policies(self, policies: Mapping[str, RolePolicy]) -> bool:
        """Set all of the policies or none, and return whether anything changed."""
        changes = {name: new for name, new in policies.items() if new != self.policy(name)}
        for name, policy in changes.items():
            _check_numbers(name, policy)
        known = len(self.by_name)
        before = {role: role.policy for role in map(self.ensure, changes)}
        try:
            for role in before:
                self._set_policy(role, changes[role.name])
            if len(self.by_name) > max(known, limits.ROLES + 1) and self._has_too_many_set():
                raise OverLimit(f"too many roles; keep at most {limits.ROLES:,}")
            for affected in dict.fromkeys(node for role in before for node in role.path):
                _check_quota(affected)
        except ProrataError:
            for role, policy in before.items():
                self._set_policy(role, policy)
            raise
        finally:
            for role in before:
                self.prune(role)
        return bool(changes)

    def charge(self, role: Role, charge: Charge, sign: int) -> None:
        add(role.consumed_here, charge.firm, sign)
        if role.quota_ancestors or self.root.child_guarantees:
            self._consume(role, charge.firm, sign)
        if charge.revocable:
            for node in role.path:
                add(node.borrowed, charge.revocable, sign)

    def count_pool(self, total: Resources, sign: int) -> None:
        """A reservation is consumed by its role whether or not it is used."""
        if total.is_plain:
            add(self.capacity, total.scalars.milli, sign)
            return
        for kind, amount in total.items():
            counted = {kind.name: amount} if isinstance(amount, int) and not kind.revocable else {}
            if kind.role is not None:
                role = self.ensure(kind.role)
                role.reserved += sign
                self.charge(role, Charge(counted, counted, NOTHING), sign)
                self.prune(role)
            if kind.role is not None or not kind.shared:
                add(self.capacity, counted, sign)

    def available(self, name: str) -> int:
        """Available headroom. What is lent counts as available, since it can be taken back."""
        assert self.root.child_guarantees, "it is kept only while there is a guarantee"
        return self.capacity.get(name, 0) - self.root.consumed.get(name, 0)

    def spare(self) -> Tally:
        """The headroom that no guarantee needs, for each resource that one still does."""
        return {name: self.available(name) - need for name, need in self.root.need.items()}

    def has_waiting_guarantee(self) -> bool:
        """Whether a client that wants something is under a guarantee that is unmet."""
        return any(role.share.ready for role in self.under_guarantee)

    def _has_too_many_set(self) -> bool:
        """Roles that are only in use do not count, or anyone could keep others from setting one."""
        with_policy = (role for role in self.by_name.values() if role.policy != DEFAULT_POLICY)
        return len({node for role in with_policy for node in role.path}) > limits.ROLES + 1

    def _consume(self, role: Role, amounts: Amounts, sign: int) -> None:
        if self.root.child_guarantees:
            add(self.root.consumed, amounts, sign)
        for node in role.quota_ancestors:
            add(node.consumed, amounts, sign)
            self._update_need(node, node.policy.guarantee.milli)

    def _update_need(self, role: Role, names: Iterable[str]) -> None:
        guarantee = role.policy.guarantee.milli
        change = {}
        for name in names:
            before = role.unmet.get(name, 0)
            below = role.need.get(name, 0) - before
            after = max(guarantee.get(name, 0) - role.consumed.get(name, 0) - below, 0)
            if after != before:
                change[name] = after - before
        if change:
            add(role.unmet, change)
            for node in role.path:
                add(node.need, change)
            if role.unmet:
                self.under_guarantee[role] = None
            else:
                del self.under_guarantee[role]

    def _set_policy(self, role: Role, policy: RolePolicy) -> None:
        had_quota, had_headroom = self._has_quota(role), bool(self.root.child_guarantees)
        burst_changed = policy.burst_revocable != role.policy.burst_revocable
        path = role.path if policy.guarantee.milli != role.policy.guarantee.milli else ()
        guarantees = [node.guarantee for node in path]
        role.policy = policy
        if quota_changed := had_quota != self._has_quota(role):
            role.consumed = {} if had_quota else role.sum_consumed()
        self._order.set_weight(role.share, policy.weight)
        for node, before in zip(path, guarantees, strict=True):
            if node.parent:
                add(node.parent.child_guarantees, before, -1)
                add(node.parent.child_guarantees, node.guarantee)
            self._update_need(node, [*{**node.unmet, **node.policy.guarantee.milli}])
        if had_headroom != bool(self.root.child_guarantees):
            self.root.consumed = {} if had_headroom else self.root.sum_consumed()
        if burst_changed or quota_changed:
            for node in role.subtree() if role.children else (role,):
                self._inherit(node)

    def _inherit(self, role: Role) -> None:
        """The cluster's default is that of the top-level role, where nothing on the path says."""
        above = role.path[1].quota_ancestors
        role.quota_ancestors = (role, *above) if self._has_quota(role) else above
        role.burst_ancestors = tuple([node for node in role.path if node.policy.burst_revocable])
        if self._bursts_by_default and all(n.policy.burst_revocable is None for n in role.path):
            role.burst_ancestors = role.path[-2:-1]

    def _has_quota(self, role: Role) -> bool:
        policy = role.policy
        by_default = self._bursts_by_default and role.parent is self.root
        return bool(by_default or policy.guarantee.milli or policy.limit or policy.burst_revocable)


def _check_numbers(name: str, policy: RolePolicy) -> None:
    roles.check_role(name)
    if not (math.isfinite(policy.weight) and policy.weight > 0):
        raise Invalid(f"the weight of {name} is {policy.weight}; use a number above 0")
    if not 0 <= (policy.min_run_seconds or 0) < math.inf:
        raise Invalid(f"the min_run_time of {name} is {policy.min_run_seconds}; use 0 s or more")
    for resource, limit in policy.limit.items():
        if limit < 0:
            raise Invalid(f"the {resource} limit of {name} is negative; use 0 or more")


def _check_quota(role: Role) -> None:
    stated = role.policy.guarantee
    for name, guarantee in role.guarantee.items():
        limit = role.policy.limit.get(name, guarantee)
        below = role.child_guarantees.get(name, 0)
        if name in stated and guarantee > limit:
            raise Invalid(
                f"{role.name} would be guaranteed {format_amount(guarantee)} {name}, above its "
                f"limit of {format_amount(limit)}; lower the guarantee or raise the limit"
            )
        if below > min(guarantee, limit):
            bound = "guarantee" if name in stated else "limit"
            raise Conflict(
                f"the roles under {role.name} would be guaranteed {format_amount(below)} {name}, "
                f"above its {bound} of {format_amount(min(guarantee, limit))}; "
                f"lower theirs or raise that of {role.name}"
            )
