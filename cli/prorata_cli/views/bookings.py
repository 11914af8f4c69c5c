"""Bookings and plans as text, as a timeline, and as JSON."""

import math
from collections.abc import Sequence

from prorata_cli import output
from prorata_cli.times import localized, show_time
from prorata_core.resources import Quantities
from prorata_core.resources.messages import quantities_from_wire
from prorata_core.units import format_duration
from prorata_core.wire import bookings_pb2 as pb

_COLUMNS = 60
_BARS = "·▁▂▃▄▅▆▇█"
_WEEK_SECONDS = 7 * 86_400
_SLOTS_SHOWN = 20
_STATE_STYLES = {"active": "green", "pending": "cyan", "dropped": "red"}


def state_of(booking: pb.Booking) -> str:
    return pb.Booking.State.Name(booking.state).lower()


def show_summary(booking: pb.Booking, now: float) -> None:
    """What a create or an update has promised."""
    definition = booking.definition
    span = _next_span(booking, now)
    when = f" from {show_time(span[0])} to {show_time(span[1])}" if span else ""
    repeats = f", {_recurrence(definition)}" if definition.HasField("recurrence") else ""
    output.say(f"Booked {definition.name}: {_work(definition)}{when}{repeats}")
    for warning in booking.warnings:
        output.warn(localized(warning))


def show_booking(booking: pb.Booking, now: float) -> None:
    definition = booking.definition
    facts = {
        "name": definition.name,
        "state": _styled_state(booking),
        "owner": booking.owner,
        "task role": booking.task_role,
        "tasks": _work(definition),
        "window": f"{show_time(definition.start)} to {show_time(definition.deadline)}",
        "placement": pb.Definition.Placement.Name(definition.placement).lower(),
        "priority": definition.priority,
        "repeats": definition.HasField("recurrence") and _recurrence(definition),
        "notice": booking.HasField("notice") and _notice(booking),
        "warnings": localized("; ".join(booking.warnings)) or False,
    }
    output.fields({name: value for name, value in facts.items() if value is not False})
    slots = [slot for slot in booking.slots if slot.end > now] or list(booking.slots)
    if slots:
        output.say()
        output.table(
            ["start", "end", "stage", "tasks", "agent"],
            [
                [show_time(s.start), show_time(s.end), s.stage + 1, s.count, s.agent_id]
                for s in slots[:_SLOTS_SHOWN]
            ],
        )
    if len(slots) > _SLOTS_SHOWN:
        output.say(f"and {len(slots) - _SLOTS_SHOWN} more slots; --json has them all")


def show_list(listing: pb.Response, until: int | None) -> None:
    if not listing.plans:
        output.say("No role is bookable. Give one a guarantee and `bookable: true`.")
        return
    rows = [_row(booking, listing.now) for booking in listing.bookings]
    output.table(["name", "role", "owner", "state", "tasks", "start", "end"], rows, "No bookings.")
    if listing.omitted:
        output.say(f"and {listing.omitted} more; narrow the list with --role or --until")
    for booking in listing.bookings:
        if booking.HasField("notice"):
            output.say(f"{booking.definition.name} was {_notice(booking)}")
    for plan in listing.plans:
        output.say()
        members = [b for b in listing.bookings if b.definition.role == plan.role]
        _show_plan(plan, members, listing.now, until)


def _show_plan(plan: pb.Plan, bookings: Sequence[pb.Booking], now: int, until: int | None) -> None:
    capacity, target = quantities_from_wire(plan.capacity), quantities_from_wire(plan.target)
    short = f", {output.amounts(target - capacity)} short of its guarantee"
    output.say(
        output.Styled(f"Plan {plan.role}", "bold"),
        f": {output.amounts(capacity) or 'nothing'} on {output.count(len(plan.shares), 'agent')}",
        output.Styled(short if capacity != target else "", "yellow"),
    )
    if not plan.load:
        return
    end = until or min(plan.load[-1].end, max(now + _WEEK_SECONDS, plan.load[0].end))
    timeline = _Timeline(now, end)
    rows = {f"[{name}]": timeline.load(plan, name, capacity) for name in sorted(capacity)}
    rows |= {b.definition.name: timeline.slots(b) for b in bookings if timeline.shows(b)}
    output.fields({" ": timeline.axis(), **rows})


class _Timeline:
    """A column shows the most that is booked at any time within it."""

    def __init__(self, start: int, end: int) -> None:
        self._start, self._end = start, max(end, start + 1)

    def axis(self) -> str:
        first, last = f"|{show_time(self._start)}", f"{show_time(self._end)}|"
        return first + last.rjust(_COLUMNS - len(first))

    def load(self, plan: pb.Plan, name: str, capacity: Quantities) -> str:
        heights = [0] * _COLUMNS
        for load in plan.load:
            for column in self._columns(load.start, load.end):
                heights[column] = max(heights[column], quantities_from_wire(load.booked)[name])
        top, whole = len(_BARS) - 1, capacity[name]
        # Only a plan that is full looks full.
        steps = (top if n >= whole else min(top - 1, math.ceil(top * n / whole)) for n in heights)
        peak = f"peak {output.amount(name, max(heights))} of {output.amount(name, whole)}"
        return f"{''.join(_BARS[step] for step in steps)}  {peak}"

    def shows(self, booking: pb.Booking) -> bool:
        return any(self._columns(slot.start, slot.end) for slot in booking.slots)

    def slots(self, booking: pb.Booking) -> str:
        held = {c for slot in booking.slots for c in self._columns(slot.start, slot.end)}
        return "".join("━" if column in held else _BARS[0] for column in range(_COLUMNS))

    def _columns(self, start: int, end: int) -> range:
        start, end = max(start, self._start) - self._start, min(end, self._end) - self._start
        length = self._end - self._start
        if start >= end:
            return range(0)
        return range(start * _COLUMNS // length, -(-end * _COLUMNS // length))


def _row(booking: pb.Booking, now: float) -> list[object]:
    definition = booking.definition
    span = _next_span(booking, now) or (definition.start, definition.deadline)
    work = _work(definition)
    if definition.HasField("recurrence"):
        work += f", {pb.Recurrence.Period.Name(definition.recurrence.period).lower()}"
    state = _styled_state(booking)
    return [definition.name, definition.role, booking.owner, state, work, *map(show_time, span)]


def _next_span(booking: pb.Booking, now: float) -> tuple[int, int] | None:
    """The start and the end of the occurrence that is running, or else of the next."""
    coming = next((slot for slot in booking.slots if slot.end > now), None)
    slots = [slot for slot in booking.slots if not coming or slot.occurrence == coming.occurrence]
    return (min(s.start for s in slots), max(s.end for s in slots)) if slots else None


def _work(definition: pb.Definition) -> str:
    joint = {
        pb.Definition.ALL: " and ",
        pb.Definition.ANY: " or ",
        pb.Definition.ORDER: ", then ",
        pb.Definition.ORDER_NO_GAP: ", then at once ",
    }[definition.combination]
    return joint.join(
        f"{stage.count} x {output.amounts(quantities_from_wire(stage.shape))}"
        + (f" in gangs of {stage.gang}" if stage.gang > 1 else "")
        + f" for {format_duration(stage.duration_seconds)}"
        for stage in definition.stages
    )


def _recurrence(definition: pb.Definition) -> str:
    every = definition.recurrence
    period = pb.Recurrence.Period.Name(every.period).lower()
    return f"{period}, {every.times} times, by the clock of {every.time_zone}"


def _notice(booking: pb.Booking) -> str:
    notice = booking.notice
    kind = pb.Notice.Type.Name(notice.type).lower()
    return f"{kind} at {show_time(notice.time)}: {localized(notice.message)}"


def _styled_state(booking: pb.Booking) -> output.Styled:
    return output.Styled(state_of(booking), _STATE_STYLES.get(state_of(booking), "dim"))


def booking_json(booking: pb.Booking) -> dict[str, object]:
    definition, every, notice = booking.definition, booking.definition.recurrence, booking.notice
    combination = pb.Definition.Combination.Name(definition.combination)
    return {
        "name": definition.name,
        "role": definition.role,
        "task_role": booking.task_role,
        "owner": booking.owner,
        "state": state_of(booking),
        "start": show_time(definition.start),
        "deadline": show_time(definition.deadline),
        "priority": definition.priority,
        "placement": pb.Definition.Placement.Name(definition.placement).lower(),
        "combination": combination.lower().replace("_", "-"),
        "stages": [
            {
                "shape": dict(sorted(stage.shape.amounts.items())),
                "count": stage.count,
                "gang": stage.gang,
                "duration_seconds": stage.duration_seconds,
            }
            for stage in definition.stages
        ],
        "recurrence": {
            "period": pb.Recurrence.Period.Name(every.period).lower(),
            "times": every.times,
            "time_zone": every.time_zone,
        }
        if definition.HasField("recurrence")
        else None,
        "slots": [
            {
                "start": show_time(slot.start),
                "end": show_time(slot.end),
                "agent": slot.agent_id,
                "stage": slot.stage,
                "count": slot.count,
                "occurrence": slot.occurrence,
            }
            for slot in booking.slots
        ],
        "notice": {
            "type": pb.Notice.Type.Name(notice.type).lower(),
            "time": show_time(notice.time),
            "message": localized(notice.message),
        }
        if booking.HasField("notice")
        else None,
        "warnings": [localized(warning) for warning in booking.warnings],
    }


def list_json(listing: pb.Response) -> dict[str, object]:
    return {
        "now": show_time(listing.now),
        "bookings": [booking_json(booking) for booking in listing.bookings],
        "omitted": listing.omitted,
        "plans": [_plan_json(plan) for plan in listing.plans],
    }


def _plan_json(plan: pb.Plan) -> dict[str, object]:
    return {
        "role": plan.role,
        "target": quantities_from_wire(plan.target).to_floats(),
        "capacity": quantities_from_wire(plan.capacity).to_floats(),
        "agents": {s.agent_id: quantities_from_wire(s.resources).to_floats() for s in plan.shares},
        "load": [
            {
                "start": show_time(load.start),
                "end": show_time(load.end),
                "booked": quantities_from_wire(load.booked).to_floats(),
            }
            for load in plan.load
        ],
    }
