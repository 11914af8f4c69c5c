"""Making borrowed tasks firm once quota has room for them: oldest first, and gangs whole."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from prorata_core.resources import Quantities, Resources
from prorata_master.allocator.model import Grant
from prorata_master.allocator.placement.availability import Availability
from prorata_master.allocator.placement.quota import (
    Quota,
    is_under_guarantee,
    most_ever,
    within,
)
from prorata_master.allocator.preemption.claims import Claims
from prorata_master.allocator.preemption.victims import freed_by, gang_of, with_pairs
from prorata_master.allocator.state.amounts import charge_for
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.entities import Allocation, Role, modes
from prorata_master.allocator.state.set_asides import QuotaHold

Gang = list[Allocation]
"""Tasks that are promoted together, by what they hold on their agents. Most are alone."""


class Promoter:
    """The end of a firm task is looked at at once, and other changes once an interval."""

    def __init__(self, state: ClusterState, claims: Claims) -> None:
        self._state = state
        self._claims = claims
        self._gangs: dict[Role, dict[Hashable, Gang]] = {}
        self._vacated: dict[Role, None] = {}  # Firm tasks have ended under these quotas.
        self._seen_revision = 0
        self._stale = False
        self._due = 0.0

    def started(self, alloc: Allocation) -> None:
        task = self._state.allocs.get(alloc.grant.paired_with or alloc.grant)
        if task and task.terms.promotable and alloc.charge.revocable:
            gang = self._gangs.setdefault(task.client.role, {}).setdefault(gang_of(task), [])
            if task not in gang:
                gang.append(task)

    def ended(self, alloc: Allocation) -> None:
        if not self._gangs or alloc.is_offer:
            return
        role, key = alloc.client.role, gang_of(alloc)
        if alloc.charge.firm and role.quota_ancestors:
            self._vacated[role.quota_ancestors[-1]] = None
        if alloc in (gang := self._gangs.get(role, {}).get(key, [])):
            gang.remove(alloc)
            if not gang:
                self._forget(role, key)

    def reconsider(self) -> None:
        self._due = 0.0

    def next_wake(self) -> float | None:
        changed = self._gangs and self._state.revision != self._seen_revision
        return self._due if changed or self._stale else None

    def run(self, now: float) -> list[Grant]:
        state = self._state
        self._stale |= bool(self._gangs and state.clients.changed)
        if state.clients.undeclared and state.is_dirty:
            return []  # Only an offer can tell whether such a framework wants the quota.
        roles: Iterable[Role] = (role for top in self._vacated for role in top.subtree())
        if (due := self.next_wake()) is not None and now >= due:
            self._due = now + state.policy.interval_seconds
            self._seen_revision, self._stale = state.revision, False
            roles = self._gangs
        gangs = [
            gang for role in filter(_may_grow, roles) for gang in self._gangs.get(role, {}).values()
        ]
        self._vacated.clear()
        promoted = [*self._promote(sorted(gangs, key=lambda gang: gang[0].started))]
        self._stale |= bool(promoted)  # A need that is met leaves more for others to be offered.
        return promoted

    def _promote(self, gangs: Sequence[Gang]) -> Iterator[Grant]:
        kept: list[QuotaHold] | None = None
        refused: set[tuple[Role, Quantities]] = set()
        for gang in gangs:
            role = gang[0].client.role
            if not _may_grow(role):
                continue
            parts = [part for task in gang for part in with_pairs(self._state, task)]
            amounts = Quantities.sum(Quantities(part.charge.revocable) for part in parts)
            if (role, amounts) in refused or not self._quota_allows(role, amounts, ()):
                refused.add((role, amounts))
                continue
            kept = [*self._kept_for_waiting_work()] if kept is None else kept
            if self._quota_allows(role, amounts, kept) and self._can_stay(parts):
                self._forget(role, gang_of(gang[0]))
                yield from map(self._make_firm, parts)

    def _quota_allows(self, role: Role, amounts: Quantities, kept: Sequence[QuotaHold]) -> bool:
        quota = Quota(self._state.tree, role, kept, after_reclaim=True)
        return within(amounts.milli, quota.allowance(amounts.milli, borrowing=False))

    def _kept_for_waiting_work(self) -> Iterator[QuotaHold]:
        """Work that cannot borrow would starve if promotions took all quota as it came free."""
        tree, claims = self._state.tree, self._claims.by_claimant
        yield from (claim.quota_hold for claim in claims.values() if claim.quota_hold)
        self._state.clients.settle_changed()
        for client in self._state.clients.active:
            for group in (pending.group for pending in client.heads):
                if modes(client, group) != (False,) or (client, group) in claims:
                    continue
                amounts = (group.demand.shape * group.demand.gang).milli
                if within(amounts, most_ever(tree, client.role, amounts, borrowing=False)):
                    yield QuotaHold((*client.role.quota_ancestors, tree.root), amounts)

    def _can_stay(self, parts: Sequence[Allocation]) -> bool:
        """Whether firm work could be where these are: not on extra resources, nor booked ones."""
        state, client = self._state, parts[0].client
        if any(part in state.preempting for part in parts):
            return False
        if parts[0].terms.gang_id and any(
            alloc.is_offer and alloc.grant.bundle and alloc.charge.revocable
            for alloc in client.allocs
        ):
            return False  # More of the gang may be about to start.
        view = Availability(state, client)
        return all(
            drawn <= view.available(pool, pool.free + drawn, borrowing=False)
            for pool, drawn in freed_by(parts).items()
        )

    def _make_firm(self, alloc: Allocation) -> Grant:
        grant = alloc.grant
        self._state.remove(alloc)
        grant.resources = _as_firm(grant.resources)
        self._state.enter(replace(alloc, charge=charge_for(grant.resources)))
        return grant

    def _forget(self, role: Role, key: Hashable) -> None:
        del self._gangs[role][key]
        if not self._gangs[role]:
            del self._gangs[role]


def _may_grow(role: Role) -> bool:
    """A quick test that fails for a role that can have no more firm work of any shape."""
    return not role.bursts or is_under_guarantee(role)


def _as_firm(resources: Resources) -> Resources:
    return resources.relabel(lambda kind: kind._replace(revocable=False))
