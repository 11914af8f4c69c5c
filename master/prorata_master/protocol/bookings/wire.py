"""Bookings and plans as messages. Reading a definition is also what validates it."""

from collections.abc import Iterable
from itertools import islice
from typing import cast
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from prorata_core import limits
from prorata_core.errors import Invalid, OverLimit, quoted
from prorata_core.pieces import Pieces
from prorata_core.resources.messages import quantities_from_wire, quantities_to_wire
from prorata_core.roles import check_role
from prorata_core.units import format_duration
from prorata_core.wire import bookings_pb2 as pb
from prorata_master.plan.model import (
    FOREVER,
    Booking,
    Combination,
    Definition,
    Placement,
    Recurrence,
    Slot,
    Stage,
    shortest_window,
)
from prorata_master.plan.plan import Plan
from prorata_master.plan.windows import PERIOD_DAYS, clock_change, window_of

_DAY_SECONDS = 86_400
_DEFAULT_SERIES_DAYS = 90
# Keeps a listing well within one message.
LISTED_INTERVALS = 100_000


def definition_from_wire(message: pb.Definition, default_start: int, now: int) -> Definition:
    _check_names(message.name, message.role)
    if not message.stages:
        raise Invalid("a booking needs a stage: a shape, a count and a duration")
    if len(message.stages) > limits.STAGES_PER_BOOKING:
        raise OverLimit(f"too many stages; give at most {limits.STAGES_PER_BOOKING}")
    stages = tuple(map(_stage_from_wire, message.stages))
    combination = cast(Combination, pb.Definition.Combination.Name(message.combination).lower())
    shortest = shortest_window(stages, combination)
    start = message.start if message.HasField("start") else default_start
    deadline = message.deadline if message.HasField("deadline") else start + shortest
    if not all(0 <= time <= now + limits.DURATION_SECONDS for time in (start, deadline)):
        raise Invalid("a booking lies between 1970 and 100 years from now; times are in seconds")
    recurs = message.HasField("recurrence")
    recurrence = _recurrence_from_wire(message.recurrence) if recurs else None
    longest = PERIOD_DAYS[recurrence.period] * _DAY_SECONDS if recurrence else FOREVER
    if message.HasField("deadline"):
        # The first window of a series may be the odd one, in which the clocks change.
        usual = deadline - start + clock_change(recurrence, start, deadline)
        deadline = start + usual if shortest <= usual <= longest else deadline
    if deadline - start < shortest:
        raise Invalid(
            f"the deadline leaves {format_duration(max(0, deadline - start))} after the start, "
            f"and the tasks need {format_duration(shortest)}; move the deadline or the start"
        )
    if deadline - start > longest:
        raise Invalid(
            f"a window of {format_duration(deadline - start)} would overlap the next one, "
            f"{format_duration(longest)} later; shorten it"
        )
    return Definition(
        message.name,
        message.role,
        stages,
        start,
        deadline,
        combination,
        cast(Placement, pb.Definition.Placement.Name(message.placement).lower()),
        message.priority,
        recurrence,
    )


def default_deadline(message: pb.Definition) -> int:
    """The deadline that an accepted definition would have got, had it given none."""
    bare = pb.Definition()
    bare.CopyFrom(message)
    bare.ClearField("deadline")
    return window_of(definition_from_wire(bare, message.start, message.start), 0).end


def _check_names(name: str, role: str) -> None:
    if not name or "/" in name or name.startswith("."):
        raise Invalid(
            f"{quoted(name)} cannot name a booking; use a word such as nightly-train, "
            "with no '/' and no leading '.'"
        )
    check_role(role)
    try:
        check_role(f"{role}/{name}")
    except Invalid as error:
        raise Invalid(f"a booking's name becomes part of a role, and {error}") from None


def _stage_from_wire(message: pb.Stage) -> Stage:
    shape = quantities_from_wire(message.shape)
    if not shape:
        raise Invalid("the shape is empty; say what one task needs, such as 'cpus:1;mem:4GiB'")
    if not (message.count and message.gang and message.duration_seconds):
        raise Invalid("the count, the gang size and the duration in seconds must be at least 1")
    for what, value, most in (
        ("count", message.count, limits.TASKS_PER_DEMAND),
        ("gang size", message.gang, limits.GANG_SIZE),
        ("duration in seconds", message.duration_seconds, limits.DURATION_SECONDS),
    ):
        if value > most:
            raise OverLimit(f"the {what} is {value:,}; use at most {most:,}")
    if message.count % message.gang:
        raise Invalid(
            f"{message.count} tasks do not make whole gangs of {message.gang}; "
            "make the count a multiple of the gang size"
        )
    return Stage(shape, message.count, message.duration_seconds, message.gang)


def _recurrence_from_wire(message: pb.Recurrence) -> Recurrence:
    if message.period == pb.Recurrence.UNKNOWN:
        raise Invalid("a recurrence needs a period: daily or weekly")
    days = PERIOD_DAYS["daily" if message.period == pb.Recurrence.DAILY else "weekly"]
    times = message.times if message.HasField("times") else -(-_DEFAULT_SERIES_DAYS // days)
    if not 1 <= times <= limits.OCCURRENCES_PER_BOOKING:
        raise OverLimit(
            f"a booking recurs 1 to {limits.OCCURRENCES_PER_BOOKING} times, not {times}"
        )
    try:
        ZoneInfo(message.time_zone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise Invalid(
            f"there is no time zone {quoted(message.time_zone)}; use a name such as Europe/Berlin"
        ) from None
    return Recurrence("daily" if days == 1 else "weekly", times, message.time_zone)


def definition_to_wire(definition: Definition) -> pb.Definition:
    recurrence = definition.recurrence
    return pb.Definition(
        name=definition.name,
        role=definition.role,
        stages=[
            pb.Stage(
                shape=quantities_to_wire(stage.shape),
                count=stage.count,
                gang=stage.gang,
                duration_seconds=stage.duration_seconds,
            )
            for stage in definition.stages
        ],
        combination=pb.Definition.Combination.Value(definition.combination.upper()),
        start=definition.start,
        deadline=window_of(definition, 0).end,
        placement=pb.Definition.Placement.Value(definition.placement.upper()),
        priority=definition.priority,
        recurrence=pb.Recurrence(
            period=pb.Recurrence.Period.Value(recurrence.period.upper()),
            times=recurrence.times,
            time_zone=recurrence.time_zone,
        )
        if recurrence
        else None,
    )


def booking_to_wire(booking: Booking, now: int, slots: Iterable[Slot] | None = None) -> pb.Booking:
    """The message has all of the booking's slots, unless `slots` says which."""
    message = pb.Booking(
        definition=definition_to_wire(booking.definition),
        owner=booking.owner,
        state=pb.Booking.State.Value(booking.state(now).upper()),
        task_role=booking.definition.task_role,
        slots=map(_slot_to_wire, booking.slots if slots is None else slots),
        accepted_at=booking.accepted_at,
        warnings=booking.warnings,
    )
    if notice := booking.notice:
        kind = pb.Notice.Type.Value(notice.kind.upper())
        message.notice.CopyFrom(pb.Notice(type=kind, time=notice.time, message=notice.message))
    return message


def _slot_to_wire(slot: Slot) -> pb.Slot:
    return pb.Slot(
        start=slot.start,
        end=slot.end,
        agent_id=slot.agent_id,
        stage=slot.stage,
        count=slot.tasks,
        occurrence=slot.occurrence,
    )


def describe_plan(plan: Plan, start: int, end: int, message: pb.Plan) -> Pieces[None]:
    message.role = plan.role
    message.target.CopyFrom(quantities_to_wire(plan.terms.target))
    message.capacity.CopyFrom(quantities_to_wire(plan.capacity))
    for agent_id, share in sorted(plan.shares.items()):
        message.shares.add(agent_id=agent_id, resources=quantities_to_wire(share))
        yield
    segments = (segment for segment in plan.table.total.segments(start, end) if segment.level)
    for since, until, level in islice(segments, LISTED_INTERVALS):
        message.load.add(start=since, end=until, booked=quantities_to_wire(level))
        yield
