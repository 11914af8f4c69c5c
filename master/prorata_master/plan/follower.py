"""The plan follower: each step makes the allocator match the plans."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from prorata_core.pieces import Pace, unhurried
from prorata_core.resources import Quantities
from prorata_core.roles import parent
from prorata_master.allocator.allocator import Allocator
from prorata_master.allocator.model import UNBOOKED, RolePolicy
from prorata_master.plan.agent_selector import AgentSelector
from prorata_master.plan.model import FOREVER, Booking, PlanTerms
from prorata_master.plan.plan import Plan
from prorata_master.plan.registry import BookingRegistry
from prorata_master.plan.snapshot import Snapshot, take_snapshot

# Time for a killed borrower's end to reach the master.
MARGIN_SECONDS = 2
# A clock that is set back by no more than this is waited for, so that no booking starts twice.
_SETBACK_SECONDS = 60

CapacityByAgent = Mapping[str, Quantities]
Expire = Callable[[str, CapacityByAgent], None]
"""Ends the firm tasks of a booking's role that its room, by agent, no longer covers."""


@dataclass(slots=True)
class Changes:
    """What the master must store and announce after a step."""

    saved: list[Booking] = field(default_factory=list)
    forgotten: list[Booking] = field(default_factory=list)
    state_changed: list[Booking] = field(default_factory=list)
    """Bookings that only went from pending to active, or back."""
    reassigned: list[Plan] = field(default_factory=list)


class PlanFollower:
    def __init__(
        self, registry: BookingRegistry, allocator: Allocator, grace_seconds: float, expire: Expire
    ) -> None:
        self._registry = registry
        self._allocator = allocator
        self._expire = expire
        self._selector = AgentSelector(registry, allocator)
        self.lead_seconds = math.ceil(grace_seconds) + MARGIN_SECONDS
        self.now = -FOREVER
        self._snapshots: dict[str, Snapshot] = {}
        self._guarantees: dict[str, dict[str, Quantities]] = {}
        self._stale: set[str] = set()
        self._arrivals: dict[str, set[str]] = {}
        self._changes = Changes()

    # What the master tells it

    def set_agent(self, agent_id: str, size: Quantities, task_roles: Iterable[str] = ()) -> None:
        """An agent has joined with tasks in these roles, or its unreserved scalars changed."""
        self._selector.set_agent(agent_id, size)
        self._arrivals.setdefault(agent_id, set()).update(task_roles)

    def remove_agent(self, agent_id: str) -> None:
        """It takes no more bookings. If the allocator still has it, clear what is booked there."""
        self._selector.set_agent(agent_id, None)
        self._arrivals.pop(agent_id, None)

    def set_expected(self, agent_ids: Iterable[str]) -> None:
        """These missing agents may yet return, and until then keep their bookings."""
        if (expected := set(agent_ids)) != self._selector.expected:
            self._selector.expected = expected
            self._selector.invalidate()

    def suspend_guarantees(self) -> None:
        """Withdraw the plans' guarantees until the next step, so that role policies can change."""
        roles = [role for guarantees in self._guarantees.values() for role in guarantees]
        self._allocator.set_roles({role: self._policy(role, Quantities()) for role in roles})
        self._guarantees.clear()
        self._stale.update(self._registry.plans)

    def set_terms(self, terms: Mapping[str, PlanTerms]) -> None:
        """Which roles are bookable, and on what terms. Call it right after a step."""
        self._registry.set_terms(terms)
        self._stale.update(terms, self._snapshots)
        self._selector.invalidate()
        self._take_capacity()

    def make_burst_revocable(self, bookings: Iterable[Booking]) -> None:
        """Keep firm offers from these bookings' roles, other than inside their guarantees."""
        roles = (booking.definition.task_role for booking in bookings)
        firm = [r for r in roles if not self._allocator.role_policy(r).burst_revocable]
        if firm:
            self._allocator.set_roles({r: self._policy(r, Quantities()) for r in firm})

    # Time

    def read_clock(self, clock: float) -> int:
        """Set the plans' time, and return it."""
        now = math.floor(clock)
        if now < self.now - _SETBACK_SECONDS:
            self.now = now
            self._selector.invalidate()
            self.refit_all("the master's clock was set back")
        self.now = max(self.now, now)
        return self.now

    def refit_all(self, cause: str) -> None:
        """Plans are kept sound only from the present on, so a time that comes again may not be."""
        self._stale.update(self._registry.plans)
        for plan in self._registry.plans.values():
            plan.refit_cause = plan.refit_cause or cause

    def next_wake(self) -> int | None:
        """When time alone next gives `step` something to do."""
        if self._registry.has_work(self.now):
            return self.now
        wakes = [snapshot.valid_until for snapshot in self._snapshots.values()]
        wake = min([*wakes, self._selector.next_wake()])
        return max(wake, self.now) if wake < FOREVER // 2 else None

    def first_start(self, agent_id: str, since: int) -> int | None:
        """When a slot on an agent first begins from `since`, if one does soon."""
        soon = self.now, self.now + self.lead_seconds + 1
        plans = (plan for plan in self._registry.plans.values() if agent_id in plan.shares)
        near = (slot for plan in plans for slot in plan.table.overlapping(*soon))
        starts = (s.start for s in near if s.agent_id == agent_id and s.start >= since)
        return min(starts, default=None)

    # The step

    def step(self, clock: float, pace: Pace = unhurried) -> Changes:
        """It costs next to nothing unless a slot is due, or the cluster or a booking changed."""
        now = self.read_clock(clock)
        changes = self._changes
        self._receive_arrivals()
        # 1. Take the real capacity, and go on with the change of bookings that is under way.
        self._take_capacity()
        self._registry.work(now, pace)
        changes.saved, changes.forgotten = self._registry.take_changes()
        self.make_burst_revocable(changes.saved)
        self._stale.update(booking.definition.role for booking in changes.saved)
        self._follow_plans()
        self._reset_roles(changes.forgotten)
        if changes.state_changed:
            saved = {booking.sequence for booking in changes.saved}
            changes.state_changed = [b for b in changes.state_changed if b.sequence not in saved]
        self._changes = Changes()
        return changes

    def _take_capacity(self) -> None:
        reassigned = self._selector.run(self.now)
        self._changes.reassigned += reassigned
        self._stale.update(plan.role for plan in reassigned)

    def _receive_arrivals(self) -> None:
        """An agent's bookings come into force first, so that the selector can tell their tasks."""
        arrivals, self._arrivals = self._arrivals, {}
        if not arrivals:
            return
        self._follow_plans()
        for role in sorted(set().union(*arrivals.values())):
            if self._registry.of_task_role(role):
                self._expire(role, self._snapshots[parent(role)].rooms.get(role, {}))
        for agent_id in arrivals:
            self._set_booked_capacity(agent_id)

    def _follow_plans(self) -> None:
        due = {role for role, s in self._snapshots.items() if s.valid_until <= self.now}
        stale, self._stale = due | self._stale, set()
        agent_ids: set[str] = set()
        for role in sorted(stale):
            old = self._snapshots.pop(role, Snapshot())
            new, target = Snapshot(), Quantities()
            if plan := self._registry.plans.get(role):
                new = self._snapshots[role] = take_snapshot(plan, self.now, self.lead_seconds)
                target = plan.terms.target
            # 2. Expire what is no longer active.
            for task_role, rooms in old.rooms.items():
                if not _covers(new.rooms.get(task_role, {}), rooms):
                    self._expire(task_role, new.rooms.get(task_role, {}))
            # 3. Set the guarantees.
            self._set_guarantees(role, new, target)
            agent_ids.update(_differing(old.booked_capacity, new.booked_capacity))
            state_changed = map(
                self._registry.of_task_role, sorted(old.rooms.keys() ^ new.rooms.keys())
            )
            self._changes.state_changed += [
                b for b in state_changed if b and b.state(self.now) in ("pending", "active")
            ]
        # 4. Lend the rest, and take back what the next slots need.
        for agent_id in sorted(agent_ids):
            self._set_booked_capacity(agent_id)

    def _set_guarantees(self, role: str, snapshot: Snapshot, target: Quantities) -> None:
        """Shrink first, then grow from the smallest up, so the sum never passes the plan."""
        new, left, unbooked = {}, target, f"{role}/{UNBOOKED}"
        for task_role, rooms in snapshot.rooms.items():
            # A plan that has shrunk is overbooked until it has been refitted.
            new[task_role] = Quantities.sum(rooms.values()) & left
            left -= new[task_role]
        new[unbooked] = left
        old = self._guarantees.get(role, {})
        kept = {r: amount & new.get(r, Quantities()) for r, amount in old.items()}
        if releases := {r: self._policy(r, kept[r]) for r in old if kept[r] != old[r]}:
            self._allocator.set_roles(releases)

        def growth(r: str) -> tuple[bool, float, str]:
            more = new[r] - kept.get(r, Quantities())
            return r == unbooked, max(n / target[name] for name, n in more.items()), r

        for r in sorted((r for r in new if new[r] != kept.get(r, Quantities())), key=growth):
            self._allocator.set_roles({r: self._policy(r, new[r])})
        self._guarantees[role] = {r: amount for r, amount in new.items() if amount}

    def _set_booked_capacity(self, agent_id: str) -> None:
        if agent_id in self._selector.sizes:
            snapshots = (snapshot for _, snapshot in sorted(self._snapshots.items()))
            marks = [mark for s in snapshots for mark in s.booked_capacity.get(agent_id, ())]
            self._allocator.set_booked_capacity(agent_id, marks)

    def _policy(self, role: str, guarantee: Quantities) -> RolePolicy:
        is_booking = self._registry.of_task_role(role) is not None
        return RolePolicy(guarantee=guarantee, burst_revocable=is_booking or None)

    def _reset_roles(self, forgotten: Iterable[Booking]) -> None:
        """Reset forgotten bookings' roles, unless a newer booking or an operator has them."""
        of_a_booking = RolePolicy(burst_revocable=True)
        roles = (booking.definition.task_role for booking in forgotten)
        unowned = (role for role in roles if not self._registry.of_task_role(role))
        if reset := [r for r in unowned if self._allocator.role_policy(r) == of_a_booking]:
            self._allocator.set_roles(dict.fromkeys(reset, RolePolicy()))


def _covers(new: CapacityByAgent, old: CapacityByAgent) -> bool:
    return all(room <= new.get(agent_id, Quantities()) for agent_id, room in old.items())


def _differing(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    return [key for key in old.keys() | new.keys() if old.get(key) != new.get(key)]
