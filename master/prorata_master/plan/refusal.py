"""Why a booking does not fit, and when it would."""

from dataclasses import replace

from prorata_core.errors import OverLimit
from prorata_core.pieces import Pieces
from prorata_core.resources import Quantities
from prorata_core.units import format_amount, format_duration
from prorata_master.plan.admission import Rejection, admit, fit
from prorata_master.plan.caps import CapViolation, OwnerUsage
from prorata_master.plan.draft import Draft
from prorata_master.plan.model import FOREVER, Definition, Stage, format_time, only, shortest_window
from prorata_master.plan.resource_profile import ResourceProfile, Segment
from prorata_master.plan.timetable import Timetable
from prorata_master.plan.windows import Window, window_of

# The search for a start that fits gives up after trying this many windows.
_SEARCH_WINDOWS = 400


def explain(
    table: Timetable, usage: OwnerUsage, definition: Definition, rejection: Rejection, now: int
) -> Pieces[str]:
    """One line: what is short and when, then what to do about it. It spoils `table`."""
    refusal = _Refusal(table, usage, definition, now)
    cause = yield from refusal.cause(rejection)
    window = window_of(definition, rejection.window.occurrence)
    if (length := window.end - window.start) != definition.window_seconds:
        cause += f" (the clocks change then, so that window lasts {format_duration(length)})"
    remedy = yield from refusal.remedy(rejection)
    return f"{cause}; {remedy}"


class _Refusal:
    def __init__(self, table: Timetable, usage: OwnerUsage, definition: Definition, now: int):
        self._table = table
        self._usage = usage
        self._definition = definition
        self._now = now

    def cause(self, rejection: Rejection) -> Pieces[str]:
        if rejection.violation:
            return self._average_cap(rejection.violation)
        if problem := self._too_large():
            return problem
        uncapped = Draft(self._table.fork(), self._definition, self._now)
        uncapped.select_occurrence(rejection.window.occurrence)
        if not rejection.begun and not (yield from fit(uncapped, rejection.window)):
            return self._cap_at_once(rejection.window)
        if shortage := self._shortage(rejection.window):
            return shortage
        if rejection.begun:
            return "it has begun, and the agents that it runs on have no room for the change"
        return self._crowding(rejection.window)

    def remedy(self, rejection: Rejection) -> Pieces[str]:
        if rejection.begun:
            return "ask for less, or cancel it and book again"
        alone = self._definition
        unbooked = OwnerUsage(self._usage.terms, ResourceProfile())
        if (yield from admit(Draft(Timetable(self._table.capacity), alone, alone.start, unbooked))):
            sizes = self._table.capacity.values()
            if not all(any(s.shape <= size for size in sizes) for s in alone.stages):
                return "no start would fit, so ask for a smaller shape"
            return "no start would fit, so ask for less or allow a longer window"
        try:
            start, fits = yield from self._earliest_start(rejection)
        except OverLimit:
            return "try a later start"
        if fits:
            return f"the earliest start that would fit is {format_time(start)}"
        return f"no start before {format_time(start)} would fit"

    # Causes

    def _too_large(self) -> str | None:
        """A shape that no agent of the plan could hold even if nothing were booked."""
        rooms = self._table.capacity.values()
        shapes = [stage.shape for stage in self._definition.stages]
        unheld = [shape for shape in shapes if not any(shape <= room for room in rooms)]
        if not unheld or (self._definition.combination == "any" and unheld != shapes):
            return None
        shape = unheld[0]
        nearest = max(rooms, key=lambda room: min(room[n] / shape[n] for n in shape))
        has = ";".join(f"{name}:{format_amount(nearest[name])}" for name in sorted(shape))
        return f"no agent of the plan can hold one task of {shape} (the nearest has {has})"

    def _average_cap(self, violation: CapViolation) -> str:
        terms = self._usage.terms
        allowed = round(terms.target[violation.name] * terms.caps.average)
        return (
            f"its owner would hold {violation.name}:{format_amount(round(violation.average))} "
            f"on average over the {format_duration(terms.caps.window_seconds)} from "
            f"{format_time(violation.start)}, and the cap is {format_amount(allowed)} "
            f"({terms.caps.average * 100:g}% of the plan)"
        )

    def _cap_at_once(self, window: Window) -> str:
        terms = self._usage.terms
        names = only(terms.target, Quantities.sum(s.shape for s in self._definition.stages))
        cap = Quantities({name: round(n * terms.caps.at_once) for name, n in names.items()})
        text = f"one owner may hold {cap} at once ({terms.caps.at_once * 100:g}% of the plan)"
        segment = _fullest(self._usage.held, window, names)
        if held := only(segment.level, names):
            return f"{text}, and this one already has {held} {_during(segment)}"
        return f"{text}, which is too little for this booking"

    def _shortage(self, window: Window) -> str | None:
        """The first time at which the plan as a whole has less than must run together."""
        capacity = self._table.total_capacity
        for stage in self._definition.stages:
            need = stage.shape * (stage.count if self._is_tight(stage) else stage.gang)
            if not need <= capacity:
                return (
                    f"it needs {need} at once, and the whole plan is {need - capacity} short "
                    f"of that {_during(window)}"
                )
            for segment in self._table.total.segments(window.start, window.end):
                if short := need - (capacity - segment.level):
                    return f"it needs {need} at once, and is {short} short {_during(segment)}"
        return None

    def _crowding(self, window: Window) -> str:
        shapes = Quantities.sum(stage.shape for stage in self._definition.stages)
        segment = _fullest(self._table.total, window, shapes)
        free = only(self._table.total_capacity - segment.level, shapes)
        agents = len(self._table.capacity)
        split = f", split over {agents} agents," if agents > 1 else ""
        return (
            f"its tasks do not all fit {_during(window)}: the {free} that is free "
            f"{_during(segment)}{split} is too little"
        )

    # The earliest start

    def _earliest_start(self, rejection: Rejection) -> Pieces[tuple[int, bool]]:
        """Slide the windows later until they fit. Each step skips what certainly would not."""
        definition = self._definition
        times = definition.recurrence.times if definition.recurrence else 1
        for _ in range(max(4, _SEARCH_WINDOWS // times)):
            delay = yield from self._delay_for(rejection.window)
            definition = definition.starting_at(definition.start + delay)
            draft = Draft(self._table, definition, self._now, self._usage)
            if not (again := (yield from admit(draft))):
                return definition.start, True
            yield from draft.undo_to(0)
            rejection = again
        return definition.start, False

    def _delay_for(self, window: Window) -> Pieces[int]:
        """How much later the window must close, judging by where it ends if given all time."""
        stages = tuple(
            replace(stage, gang=stage.count) if self._is_tight(stage) else stage
            for stage in self._definition.stages
        )
        choices = [(s,) for s in stages] if self._definition.combination == "any" else [stages]
        length = self._definition.window_seconds
        ends = []
        for choice in choices:
            unhurried = replace(self._definition, stages=choice, placement="earliest")
            if shortest_window(choice, unhurried.combination) <= length:
                draft = Draft(self._table, unhurried, self._now, self._usage)
                draft.select_occurrence(window.occurrence)
                if not (yield from fit(draft, window._replace(end=FOREVER // 2))):
                    ends.append(max(slot.end for slot in draft.slots))
                yield from draft.undo_to(0)
        delay = min(ends, default=0) - window.end
        if delay > 0:
            return delay
        change = self._table.change_after(window.start)
        return change - window.start if change < FOREVER else length

    def _is_tight(self, stage: Stage) -> bool:
        """Whether the window leaves the stage's tasks no choice but to run together."""
        definition = self._definition
        length = definition.window_seconds
        if definition.is_ordered:
            return length == shortest_window(definition.stages, definition.combination)
        return length == stage.duration_seconds


def _fullest(profile: ResourceProfile, window: Window, names: Quantities) -> Segment:
    def weight(segment: Segment) -> float:
        return sum(segment.level[name] / milli for name, milli in names.items())

    return max(profile.segments(window.start, window.end), key=weight)


def _during(span: Segment | Window) -> str:
    return f"from {format_time(span.start)} to {format_time(span.end)}"
