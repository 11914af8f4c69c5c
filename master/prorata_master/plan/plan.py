"""One bookable role's plan: its agents, its load, and what each owner holds of it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from prorata_core.errors import Conflict, Invalid
from prorata_core.pieces import Pieces
from prorata_core.resources import Quantities
from prorata_core.units import format_duration
from prorata_master.plan.admission import Rejection, admit
from prorata_master.plan.caps import OwnerUsage
from prorata_master.plan.draft import Draft
from prorata_master.plan.model import Booking, Definition, PlanTerms, Slot, format_time, until
from prorata_master.plan.refusal import explain
from prorata_master.plan.resource_profile import ResourceProfile
from prorata_master.plan.timetable import Timetable
from prorata_master.plan.windows import stages_of, window_of, windows_of


class Plan:
    """Its bookings are changed in a fork, which may take many turns, and which it then adopts."""

    def __init__(self, role: str, terms: PlanTerms) -> None:
        self.role = role
        self.terms = terms
        self.shares: dict[str, Quantities] = {}
        """What is set aside on each agent."""
        self.table = Timetable()
        self._held: defaultdict[str, ResourceProfile] = defaultdict(ResourceProfile)
        self.refit_cause = ""
        """If its bookings may no longer fit, this says why."""
        self.lost_agent_ids: set[str] = set()
        """Those that have left it since its bookings were last made to fit."""
        self.forgotten: list[Booking] = []
        """These have left the history, and still count towards their owners' caps."""

    @property
    def capacity(self) -> Quantities:
        return Quantities.sum(self.shares.values())

    def set_agents(
        self, shares: Mapping[str, Quantities], capacity: Mapping[str, Quantities]
    ) -> None:
        """`capacity` is each agent's share, and all that it has of the best-effort resources."""
        self.shares = dict(shares)
        self.table.set_capacity(capacity)

    def fork(self) -> Plan:
        fork = Plan(self.role, self.terms)
        fork.shares, fork.table = self.shares, self.table.fork()
        fork._held.update((owner, held.fork()) for owner, held in self._held.items())
        return fork

    def adopt(self, fork: Plan) -> None:
        """Take over its bookings. The agents and the terms stay, since they may be newer."""
        if fork.table.capacity is not self.table.capacity:
            fork.table.set_capacity(self.table.capacity)
        self.table, self._held = fork.table, fork._held

    def add(self, booking: Booking) -> Pieces[None]:
        """A finished booking takes no room, but what it held counts towards its owner's caps."""
        yield from self.table.add(() if booking.outcome else booking.slots)
        for slot in booking.slots + booking.spent:
            self._held[booking.owner].add(slot.start, slot.end, slot.amount)
            yield

    def remove(self, booking: Booking) -> Pieces[None]:
        yield from self.table.remove(() if booking.outcome else booking.slots)
        for slot in booking.slots + booking.spent:
            self._held[booking.owner].subtract(slot.start, slot.end, slot.amount)
            yield
        if not self._held[booking.owner]:
            del self._held[booking.owner]

    def place(self, booking: Booking, definition: Definition, now: int) -> Pieces[Booking]:
        """Give `booking` this definition, in a fork that is to be thrown away if it is refused.

        A booking that has slots is in the plan, and they are not counted against it.
        """
        self._check_promised(definition)
        yield from self.remove(replace(booking, spent=()))
        usage = OwnerUsage(self.terms, self._held[booking.owner])
        draft = Draft(self.table, definition, now, usage)
        rejection = yield from admit(draft, booking if booking.slots else None)
        slots = yield from draft.result()
        rejection = rejection or _violation_with_spent(draft, usage, booking.slots)
        yield from draft.undo_to(0)
        if rejection:
            why = yield from explain(self.table, usage, definition, rejection, now)
            raise Conflict(f"{definition.name} does not fit the plan of {self.role}: {why}")
        if not slots:
            raise Invalid(
                f"the window of {definition.name} has passed, or too much of it: it is "
                f"{format_time(now)} now; give a later start or deadline"
            )
        placed = self.with_slots(booking, slots, now)
        yield from self.remove(replace(booking, slots=()))
        yield from self.add(placed)
        warnings = self._warnings(definition)
        return replace(placed, definition=definition, warnings=warnings, notice=None, drops=())

    def with_slots(self, booking: Booking, slots: tuple[Slot, ...], now: int) -> Booking:
        """`booking` with other slots, remembering what it has already held for its owner's caps."""
        recent = now - self.terms.caps.window_seconds
        spent = (*booking.spent, *_given_up(booking.slots, slots, now))
        return replace(booking, slots=slots, spent=tuple(s for s in spent if s.end > recent))

    def validate(self, bookings: Sequence[Booking]) -> None:
        self.table.validate(slot for b in bookings if not b.outcome for slot in b.slots)
        held: defaultdict[str, list[Slot]] = defaultdict(list)
        for booking in (*bookings, *self.forgotten):
            held[booking.owner] += booking.slots + booking.spent
        expected = {owner: ResourceProfile(slots) for owner, slots in held.items() if slots}
        assert {owner: profile for owner, profile in self._held.items() if profile} == expected
        assert self.capacity <= self.terms.target

    def _check_promised(self, definition: Definition) -> None:
        target = self.terms.target
        if not target:
            raise Conflict(
                f"{self.role} has nothing to book: its guarantee, less its children's, is empty; "
                f"raise it with `prorata role set {self.role} --guarantee`"
            )
        for stage in definition.stages:
            if not any(name in target for name in stage.shape):
                raise Conflict(
                    f"the plan of {self.role} is {target}, so it can promise none of "
                    f"{stage.shape}; book a resource that it has, or add this to its guarantee"
                )
        if not self.shares:
            raise Conflict(
                f"the plan of {self.role} has no capacity yet: no agent has any of {target} free "
                "of work that cannot be taken back; add agents, or wait for that work to end"
            )

    def _warnings(self, definition: Definition) -> tuple[str, ...]:
        target = self.terms.target
        shapes = Quantities.sum(stage.shape for stage in definition.stages)
        return (
            *(
                f"{name} is best effort: the guarantee of {self.role} does not include it"
                for name in sorted(shapes)
                if name not in target
            ),
            *(
                f"the shape has no {name}: tasks that need it must find it outside the plan"
                for name in sorted(target)
                if name not in shapes
            ),
            *_clock_change_warnings(definition),
        )


def _clock_change_warnings(definition: Definition) -> Iterator[str]:
    for occurrence, start, end in windows_of(definition):
        if end - start >= definition.window_seconds:
            continue
        if start == end:
            yield f"the clocks skip the whole occurrence at {format_time(start)}"
        elif stages_of(definition, occurrence) != definition.stages:
            yield (
                f"the clocks go forward, so the occurrence from {format_time(start)} "
                f"lasts only {format_duration(end - start)}"
            )


def _given_up(old: Iterable[Slot], new: Iterable[Slot], now: int) -> list[Slot]:
    """The past of `old` that `new` no longer accounts for."""
    kept: Counter[tuple[int, int]] = Counter()
    shapes = {}
    for slot in new:
        kept[slot.start, slot.stage] += slot.tasks
        shapes[slot.start, slot.stage] = slot.shape
    given_up = []
    for slot in until(old, now):
        wave = slot.start, slot.stage
        covered = min(slot.tasks, kept[wave]) if kept[wave] and slot.shape <= shapes[wave] else 0
        kept[wave] -= covered
        if covered < slot.tasks:
            given_up.append(slot._replace(tasks=slot.tasks - covered))
    return given_up


def _violation_with_spent(draft: Draft, usage: OwnerUsage, old: Iterable[Slot]) -> Rejection | None:
    """Moving a booking on must not wipe out what it has held so far."""
    spent = _given_up(old, draft.slots, draft.now)
    for slot in spent:
        usage.held.add(slot.start, slot.end, slot.amount)
    violation = draft.violation([s for s in draft.slots if s.start >= draft.now]) if spent else None
    for slot in spent:
        usage.held.subtract(slot.start, slot.end, slot.amount)
    return Rejection(window_of(draft.definition, 0), violation, begun=True) if violation else None
