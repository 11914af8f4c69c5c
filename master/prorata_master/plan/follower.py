"""The plan follower: each step makes the allocator match the plans."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from prorata_core.resources import Quantities
from prorata_core.roles import parent
from prorata_master.allocator.allocator import Allocator
from prorata_master.allocator.model import UNBOOKED, RolePolicy
from prorata_master.plan.ledger import Ledger
from prorata_master.plan.model import FOREVER, Booking, Terms
from prorata_master.plan.plan import Plan
from prorata_master.plan.snapshot import Snapshot, take_snapshot
from prorata_master.plan.survey import Survey

# Time for a killed borrower's end to reach the master.
MARGIN_SECONDS = 2
# A clock that is set back by no more than this is waited for, so that no booking starts twice.
_SETBACK_SECONDS = 60

Rooms = Mapping[str, Quantities]
Expire = Callable[[str, Rooms], None]
"""Ends the firm tasks of a booking's role that its room, by agent, no longer covers."""


@dataclass(slots=True)
class Changes:
    """What the master must store and announce after a step."""

    saved: list[Booking] = field(default_factory=list)
    forgotten: list[Booking] = field(default_factory=list)
    turned: list[Booking] = field(default_factory=list)
    """Otherwise unchanged, they went from pending to active or back."""
    reshared: list[Plan] = field(default_factory=list)


class Follower:
    def __init__(
        self, ledger: Ledger, allocator: Allocator, grace_seconds: float, expire: Expire
    ) -> None:
        self._ledger = ledger
        self._allocator = allocator
        self._expire = expire
        self._survey = Survey(ledger, allocator)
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
        self._survey.set_agent(agent_id, size)
        self._arrivals.setdefault(agent_id, set()).update(task_roles)

    def remove_agent(self, agent_id: str) -> None:
        """It takes no more bookings. If the allocator still has it, clear what is booked there."""
        self._survey.set_agent(agent_id, None)
        self._arrivals.pop(agent_id, None)

    def set_expected(self, agent_ids: Iterable[str]) -> None:
        """These missing agents may yet return, and until then keep their bookings."""
        if (expected := set(agent_ids)) != self._survey.expected:
            self._survey.expected = expected
            self._survey.look_again()

    def stand_aside(self) -> None:
        """Withdraw the plans' guarantees until the next step, so that role policies can change."""
        roles = [role for guarantees in self._guarantees.values() for role in guarantees]
        self._allocator.set_roles({role: self._policy(role, Quantities()) for role in roles})
        self._guarantees.clear()
        self._stale.update(self._ledger.plans)

    def set_terms(self, terms: Mapping[str, Terms]) -> None:
        """Which roles are bookable, and on what terms. Call it right after a step."""
        self._ledger.set_terms(terms)
        self._stale.update(terms, self._snapshots)
        self._survey.look_again()
        self._take_capacity()

    def fence(self, bookings: Iterable[Booking]) -> None:
        """Keep firm offers from these bookings' roles, other than inside their guarantees."""
        roles = (booking.definition.task_role for booking in bookings)
        unfenced = [r for r in roles if not self._allocator.role_policy(r).burst_revocable]
        if unfenced:
            self._allocator.set_roles({r: self._policy(r, Quantities()) for r in unfenced})

    # Time

    def read_clock(self, clock: float) -> int:
        """Set the plans' time, and return it."""
        now = math.floor(clock)
        if now < self.now - _SETBACK_SECONDS:
            self.now = now
            self._survey.look_again()
            self.refit_all()
        self.now = max(self.now, now)
        return self.now

    def refit_all(self) -> None:
        """Plans are kept sound only from the present on, so a time that comes again may not be."""
        self._stale.update(self._ledger.plans)
        for plan in self._ledger.plans.values():
            self._ledger.refit(plan, self.now, "the master's clock was set back")

    def next_wake(self) -> int | None:
        """When time alone next gives `step` something to do."""
        wakes = [snapshot.good_until for snapshot in self._snapshots.values()]
        wake = min([*wakes, self._survey.next_wake()])
        return max(wake, self.now) if wake < FOREVER // 2 else None

    def first_start(self, agent_id: str, since: int) -> int | None:
        """When a slot on an agent first begins from `since`, if one does soon."""
        soon = self.now, self.now + self.lead_seconds + 1
        plans = (plan for plan in self._ledger.plans.values() if agent_id in plan.shares)
        near = (slot for plan in plans for slot in plan.table.overlapping(*soon))
        starts = (s.start for s in near if s.agent_id == agent_id and s.start >= since)
        return min(starts, default=None)

    # The step

    def step(self, clock: float) -> Changes:
        """It costs next to nothing unless a slot is due, or the cluster or a booking changed."""
        now = self.read_clock(clock)
        changes = self._changes
        self._receive_arrivals()
        # 1. Take the real capacity. Shrinking comes first, since it can end more bookings.
        self._take_capacity()
        self._ledger.end_due(now)
        changes.saved, changes.forgotten = self._ledger.take_changes()
        self.fence(changes.saved)
        self._stale.update(booking.definition.role for booking in changes.saved)
        self._follow_plans()
        self._unfence(changes.forgotten)
        if changes.turned:
            saved = {booking.sequence for booking in changes.saved}
            changes.turned = [b for b in changes.turned if b.sequence not in saved]
        self._changes = Changes()
        return changes

    def _take_capacity(self) -> None:
        reshared = self._survey.run(self.now)
        self._changes.reshared += reshared
        self._stale.update(plan.role for plan in reshared)

    def _receive_arrivals(self) -> None:
        """An agent's bookings must be in force before a survey can tell their tasks from others."""
        arrivals, self._arrivals = self._arrivals, {}
        if not arrivals:
            return
        self._follow_plans()
        for role in sorted(set().union(*arrivals.values())):
            if self._ledger.of_task_role(role):
                self._expire(role, self._snapshots[parent(role)].rooms.get(role, {}))
        for agent_id in arrivals:
            self._set_booked_capacity(agent_id)

    def _follow_plans(self) -> None:
        due = {role for role, s in self._snapshots.items() if s.good_until <= self.now}
        stale, self._stale = due | self._stale, set()
        agent_ids: set[str] = set()
        for role in sorted(stale):
            old = self._snapshots.pop(role, Snapshot())
            new, target = Snapshot(), Quantities()
            if plan := self._ledger.plans.get(role):
                new = self._snapshots[role] = take_snapshot(plan, self.now, self.lead_seconds)
                target = plan.terms.target
            # 2. Expire what is no longer active.
            for task_role, rooms in old.rooms.items():
                if not _covers(new.rooms.get(task_role, {}), rooms):
                    self._expire(task_role, new.rooms.get(task_role, {}))
            # 3. Set the guarantees.
            self._set_guarantees(role, new, target)
            agent_ids.update(_differing(old.booked_capacity, new.booked_capacity))
            turned = map(self._ledger.of_task_role, sorted(old.rooms.keys() ^ new.rooms.keys()))
            self._changes.turned += [b for b in turned if b and not b.outcome]
        # 4. Lend the rest, and take back what the next slots need.
        for agent_id in sorted(agent_ids):
            self._set_booked_capacity(agent_id)

    def _set_guarantees(self, role: str, snapshot: Snapshot, target: Quantities) -> None:
        """All releases, then growth from the smallest up, so the sum never passes the plan."""
        new = {r: Quantities.sum(rooms.values()) for r, rooms in snapshot.rooms.items()}
        unbooked = f"{role}/{UNBOOKED}"
        new[unbooked] = target - Quantities.sum(new.values())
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
        if agent_id in self._survey.sizes:
            snapshots = (snapshot for _, snapshot in sorted(self._snapshots.items()))
            marks = [mark for s in snapshots for mark in s.booked_capacity.get(agent_id, ())]
            self._allocator.set_booked_capacity(agent_id, marks)

    def _policy(self, role: str, guarantee: Quantities) -> RolePolicy:
        is_booking = self._ledger.of_task_role(role) is not None
        return RolePolicy(guarantee=guarantee, burst_revocable=is_booking)

    def _unfence(self, forgotten: Iterable[Booking]) -> None:
        """Unless a newer booking or an operator has taken the role over."""
        fenced = RolePolicy(burst_revocable=True)
        for role in (booking.definition.task_role for booking in forgotten):
            if not self._ledger.of_task_role(role) and self._allocator.role_policy(role) == fenced:
                self._allocator.set_roles({role: RolePolicy()})


def _covers(new: Rooms, old: Rooms) -> bool:
    return all(room <= new.get(agent_id, Quantities()) for agent_id, room in old.items())


def _differing(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    return [key for key in old.keys() | new.keys() if old.get(key) != new.get(key)]
