"""Every booking, live or recently finished, and the plans that hold them."""

from bisect import bisect_left, insort
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from prorata_core import limits
from prorata_core.errors import Conflict, NotFound, quoted
from prorata_core.parts import Parts
from prorata_core.pieces import Pace, Pieces, finish, take_turn
from prorata_core.retention import Retention
from prorata_master.plan.model import (
    Booking,
    Definition,
    Drop,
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

Confirm = Callable[[], None]


def _no_objection() -> None:
    pass


class BookingRegistry:
    """Bookings are values: each change replaces one, through `_put`.

    A change is worked out in pieces, in a fork of its plan, and takes effect in its last piece.
    So only one may be under way: `work` runs them one after another.
    """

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
        self._requests: deque[Pieces[None]] = deque()
        self._under_way: Pieces[None] | None = None

    # One change at a time

    def enqueue(self, request: Pieces[None]) -> None:
        """`request` may create, update or cancel when its turn comes."""
        self._requests.append(request)

    @property
    def is_under_way(self) -> bool:
        return self._under_way is not None

    def has_work(self, now: int) -> bool:
        if self._under_way or self._requests or self._has_ended(now):
            return True
        return any(plan.refit_cause or plan.forgotten for plan in self.plans.values())

    def work(self, now: int, pace: Pace) -> None:
        """Take a turn, which ends with a request, so that the next finds the plans followed."""
        if self.has_work(now):
            self._under_way = self._under_way or self._next_change(now)
            if take_turn(self._under_way, pace):
                self._under_way = None

    def _next_change(self, now: int) -> Pieces[None]:
        for plan in [plan for plan in self.plans.values() if plan.forgotten]:
            yield from _release_forgotten(plan)
        unfit = [plan for plan in self.plans.values() if plan.refit_cause]
        if self._requests and not (unfit or self._has_ended(now)):
            yield from self._requests.popleft()
            return
        for plan in unfit:  # Shrinking comes first, since it can end more bookings.
            yield from self._refit(plan, now)
        while self._has_ended(now):
            yield from self._finish(self.live[self._ends[0][1]], "ended", now)

    # What owners do. Whatever `confirm` raises, just before the change, refuses it.

    def create(
        self, definition: Definition, owner: str, now: int, confirm: Confirm = _no_objection
    ) -> Pieces[Booking]:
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
        return self._put((yield from self._place(blank, definition, now, confirm)))

    def update(
        self, definition: Definition, now: int, confirm: Confirm = _no_objection
    ) -> Pieces[Booking]:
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
        placed = yield from self._place(booking, definition, now, confirm)
        return self._put(placed, instead_of=booking)

    def cancel(self, name: str, now: int, confirm: Confirm = _no_objection) -> Pieces[Booking]:
        """A booking that has already finished stays as it is."""
        booking = self.get(name)
        if booking.outcome:
            return booking
        return (yield from self._finish(booking, "cancelled", now, confirm))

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
            finish(self.plans[booking.definition.role].add(booking))
            self._put(booking)
        self._changed.clear()

    def forget(self, booking: Booking) -> None:
        """Drop a finished booking from the history."""
        self._take_out(booking)
        self.plans[booking.definition.role].forgotten.append(booking)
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

    def _has_ended(self, now: int) -> bool:
        return bool(self._ends) and self._ends[0][0] <= now

    def _place(
        self, booking: Booking, definition: Definition, now: int, confirm: Confirm
    ) -> Pieces[Booking]:
        """It starts again if an operator has changed the plan's terms meanwhile."""
        while True:
            plan = self._plan_for(definition)
            fork = plan.fork()
            placed = yield from fork.place(booking, definition, now)
            if self.plans.get(plan.role) is plan and plan.terms == fork.terms:
                confirm()
                plan.adopt(fork)
                return placed

    def _finish(
        self, booking: Booking, outcome: Outcome, now: int, confirm: Confirm = _no_objection
    ) -> Pieces[Booking]:
        plan, done = self.plans[booking.definition.role], _finished(booking, outcome, now)
        fork = plan.fork()
        yield from fork.remove(booking)
        yield from fork.add(done)
        confirm()
        plan.adopt(fork)
        self._put(done, instead_of=booking)
        self._trim_history()
        return done

    def _refit(self, plan: Plan, now: int) -> Pieces[None]:
        """Move or drop bookings until the plan holds them all."""
        cause, plan.refit_cause = plan.refit_cause, ""
        agent_ids, plan.lost_agent_ids = tuple(sorted(plan.lost_agent_ids)), set()
        fork, changed = plan.fork(), []
        for name, changes in (yield from replan(fork.table, self.live, now)).items():
            old = self.live[name]
            others = (slot for slot in old.slots if slot.occurrence not in changes)
            slots = tuple(sorted([*others, *(s for some in changes.values() for s in some)]))
            has_future = any(slot.end > now for slot in slots)
            new = fork.with_slots(old, slots, now) if has_future else _finished(old, "dropped", now)
            if dropped := tuple(sorted(number for number, some in changes.items() if not some)):
                drop = Drop(_notice_of_drop(old, dropped, cause, now), dropped, agent_ids)
                changed.append(replace(new, notice=drop.notice, drops=(*old.drops, drop)))
            else:
                changed.append(replace(new, notice=_notice_of_move(old, changes, cause, now)))
            yield from fork.remove(old)
            yield from fork.add(new)
        plan.adopt(fork)
        for booking in changed:
            self._put(booking, instead_of=self.live[booking.name])
        self._trim_history()

    def _trim_history(self) -> None:
        for sequence in self._history.trim(limits.FINISHED_BOOKINGS):
            self.forget(self.finished[sequence])

    def _put(self, booking: Booking, instead_of: Booking | None = None) -> Booking:
        if instead_of:
            self._take_out(instead_of)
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
        if booking.outcome:
            del self.finished[booking.sequence]
            self._history.discard(booking.sequence)
        else:
            self._parts.add(booking.owner, -1)
            del self.live[booking.name]
            del self._ends[bisect_left(self._ends, (booking.end, booking.name))]


def _finished(booking: Booking, outcome: Outcome, now: int) -> Booking:
    return replace(booking, slots=until(booking.slots, now), outcome=outcome)


def _release_forgotten(plan: Plan) -> Pieces[None]:
    fork, released = plan.fork(), [*plan.forgotten]
    for booking in released:
        yield from fork.remove(booking)
    plan.adopt(fork)
    del plan.forgotten[: len(released)]


def _notice_of_drop(booking: Booking, dropped: tuple[int, ...], cause: str, now: int) -> Notice:
    window = window_of(booking.definition, dropped[0])
    span = f"from {format_time(window.start)} to {format_time(window.end)}"
    what = f"{len(dropped)} of its occurrences, the first" if len(dropped) > 1 else "it"
    if len(dropped) == 1 and booking.definition.recurrence:
        what = "one occurrence"
    return Notice("dropped", now, f"{cause}, and no room was left for {what} {span}")


def _notice_of_move(
    booking: Booking, changes: Mapping[int, tuple[Slot, ...]], cause: str, now: int
) -> Notice:
    old = set(booking.slots)
    new = [slot for slots in changes.values() for slot in slots if slot not in old]
    was = {(slot.start, slot.stage) for slot in old}
    if starts := [slot.start for slot in new if (slot.start, slot.stage) not in was]:
        return Notice(
            "moved", now, f"{cause}; what did not fit starts at {format_time(min(starts))}"
        )
    return Notice("moved", now, f"{cause}; it keeps its times, and its tasks were rearranged")
