"""Every booking, live or recently finished, and the plans that hold them."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from prorata_core import limits
from prorata_core.errors import Conflict, NotFound, quoted
from prorata_core.parts import Parts
from prorata_core.retention import Retention
from prorata_master.plan.model import (
    Booking,
    Definition,
    Notice,
    Outcome,
    PlanTerms,
    Slot,
    format_time,
    until,
)
from prorata_master.plan.plan import Plan
from prorata_master.plan.replan import replan
from prorata_master.plan.windows import window_of


class BookingRegistry:
    """Bookings are values: each change replaces one, through `_put`."""

    def __init__(self) -> None:
        self.plans: dict[str, Plan] = {}
        self.live: dict[str, Booking] = {}
        self.finished: dict[int, Booking] = {}
        """Finished bookings by sequence number, in the order in which they finished."""
        self._parts = Parts("bookings", "cancel some")
        self._history = Retention[int]()
        self._by_task_role: dict[str, Booking] = {}
        self._ends: list[tuple[int, str]] = []
        self._last_sequence = 0
        self._changed: dict[int, Booking] = {}
        self._forgotten: list[Booking] = []

    # What owners do

    def create(self, definition: Definition, owner: str, now: int) -> Booking:
        """Repeating the call returns the booking that the first call made."""
        if existing := self.live.get(definition.name):
            if (existing.definition, existing.owner) == (definition, owner):
                return existing
            raise Conflict(
                f"a different booking named {definition.name} exists; "
                "update or cancel it, or choose another name"
            )
        self._parts.check(owner, 1, limits.BOOKINGS)
        blank = Booking(definition, owner, self._last_sequence + 1, now)
        return self._put(self._plan_for(definition).try_place(blank, definition, now))

    def update(self, definition: Definition, now: int) -> Booking:
        """Replace a booking's definition, or raise and leave it as it was."""
        booking = self.get(definition.name)
        if booking.outcome:
            raise Conflict(f"booking {booking.name} is over ({booking.outcome}); create it again")
        if definition.role != booking.definition.role:
            raise Conflict(
                f"booking {booking.name} is in {booking.definition.role} and cannot change its "
                "role; cancel it and create another"
            )
        if definition == booking.definition:
            return booking
        placed = self._plan_for(definition).try_place(booking, definition, now)
        return self._put(replace(placed, notice=None), instead_of=booking)

    def cancel(self, name: str, now: int) -> Booking:
        """A booking that has already finished stays as it is."""
        booking = self.get(name)
        return booking if booking.outcome else self._finish(booking, "cancelled", now)

    # Questions

    def get(self, name: str) -> Booking:
        """The live booking of this name, or else the last one that had it."""
        recent = (booking for booking in reversed(self.finished.values()) if booking.name == name)
        if booking := self.live.get(name) or next(recent, None):
            return booking
        raise NotFound(f"there is no booking named {quoted(name)}; see `prorata book list`")

    def of_task_role(self, role: str) -> Booking | None:
        """The latest booking whose tasks run in `role`."""
        return self._by_task_role.get(role)

    # What time and the cluster do

    def set_terms(self, terms: Mapping[str, PlanTerms]) -> None:
        """Which roles are bookable. The caller has seen to it that no other has a live booking."""
        for booking in list(self.finished.values()):
            if booking.definition.role not in terms:
                self.forget(booking)
        self.plans = {role: self.plans.get(role) or Plan(role, terms[role]) for role in terms}
        for role, plan in self.plans.items():
            plan.terms = terms[role]

    def restore(self, bookings: Iterable[Booking]) -> None:
        """Load what was stored, as it is."""
        for booking in sorted(bookings, key=lambda booking: booking.sequence):
            self._put(booking)
        self._changed.clear()

    def end_due(self, now: int) -> None:
        while self._ends and self._ends[0][0] <= now:
            self._finish(self.live[self._ends[0][1]], "ended", now)

    def refit(self, plan: Plan, now: int, cause: str) -> None:
        """Move or drop bookings until the plan holds them all. `cause` begins their notices."""
        for name, changes in replan(plan.table, self.live, now).items():
            booking = self.live[name]
            others = (slot for slot in booking.slots if slot.occurrence not in changes)
            slots = tuple(sorted([*others, *(s for new in changes.values() for s in new)]))
            notice = _notice(booking, changes, cause, now)
            if any(slot.end > now for slot in slots):
                self._put(replace(plan.with_slots(booking, slots, now), notice=notice), booking)
            else:
                self._finish(booking, "dropped", now, notice)

    def forget(self, booking: Booking) -> None:
        """Drop a finished booking from the history."""
        self._take_out(booking)
        self._changed.pop(booking.sequence, None)
        self._forgotten.append(booking)
        if self.of_task_role(booking.definition.task_role) is booking:
            del self._by_task_role[booking.definition.task_role]

    def take_changes(self) -> tuple[list[Booking], list[Booking]]:
        """The bookings that have changed since the last call, and those that were forgotten."""
        changes = list(self._changed.values()), self._forgotten
        self._changed, self._forgotten = {}, []
        return changes

    def validate(self) -> None:
        everything = [*self.live.values(), *self.finished.values()]
        for role, plan in self.plans.items():
            plan.validate([booking for booking in everything if booking.definition.role == role])
        assert self._parts.held == Counter(booking.owner for booking in self.live.values())
        assert set(self._history) == self.finished.keys()
        assert self._ends == sorted((booking.end, name) for name, booking in self.live.items())
        assert all(self.of_task_role(b.definition.task_role) is b for b in self.live.values())

    def _plan_for(self, definition: Definition) -> Plan:
        if plan := self.plans.get(definition.role):
            return plan
        others = f"book in {', '.join(sorted(self.plans)[:5])}, or " if self.plans else ""
        raise Conflict(
            f"role {quoted(definition.role)} is not bookable; {others}have an operator give it a "
            "guarantee and `bookable: true`"
        )

    def _finish(
        self, booking: Booking, outcome: Outcome, now: int, notice: Notice | None = None
    ) -> Booking:
        slots, notice = until(booking.slots, now), notice or booking.notice
        done = self._put(replace(booking, slots=slots, outcome=outcome, notice=notice), booking)
        for sequence in self._history.trim(limits.FINISHED_BOOKINGS):
            self.forget(self.finished[sequence])
        return done

    def _put(self, booking: Booking, instead_of: Booking | None = None) -> Booking:
        if instead_of:
            self._take_out(instead_of)
        self.plans[booking.definition.role].add(booking)
        if booking.outcome:
            self.finished[booking.sequence] = booking
            self._history.put(booking.sequence, 1, booking.owner)
        else:
            self._parts.add(booking.owner, 1)
            self.live[booking.name] = booking
            insort(self._ends, (booking.end, booking.name))
        self._by_task_role[booking.definition.task_role] = booking
        self._last_sequence = max(self._last_sequence, booking.sequence)
        self._changed[booking.sequence] = booking
        return booking

    def _take_out(self, booking: Booking) -> None:
        self.plans[booking.definition.role].remove(booking)
        if booking.outcome:
            del self.finished[booking.sequence]
            self._history.discard(booking.sequence)
        else:
            self._parts.add(booking.owner, -1)
            del self.live[booking.name]
            del self._ends[bisect_left(self._ends, (booking.end, booking.name))]


def _notice(
    booking: Booking, changes: Mapping[int, tuple[Slot, ...]], cause: str, now: int
) -> Notice:
    dropped = [occurrence for occurrence, slots in changes.items() if not slots]
    if dropped:
        window = window_of(booking.definition, min(dropped))
        span = f"from {format_time(window.start)} to {format_time(window.end)}"
        what = f"{len(dropped)} of its occurrences, the first" if len(dropped) > 1 else "it"
        if len(dropped) == 1 and booking.definition.recurrence:
            what = "one occurrence"
        return Notice("dropped", now, f"{cause}, and no room was left for {what} {span}")
    old = set(booking.slots)
    new = [slot for slots in changes.values() for slot in slots if slot not in old]
    was = {(slot.start, slot.stage) for slot in old}
    if starts := [slot.start for slot in new if (slot.start, slot.stage) not in was]:
        return Notice(
            "moved", now, f"{cause}; what did not fit starts at {format_time(min(starts))}"
        )
    return Notice("moved", now, f"{cause}; it keeps its times, and its tasks were rearranged")
