"""The options of `book create` and `book update`, and the definition that they make."""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal

import typer

from prorata_cli.times import local_zone_name, parse_time
from prorata_core import limits
from prorata_core.errors import Invalid, quoted
from prorata_core.resources.messages import quantities_from_wire
from prorata_core.units import parse_duration_beside_times
from prorata_core.wire import bookings_pb2 as pb
from prorata_core.zones import find_zone
from prorata_master.protocol.bookings.wire import default_deadline
from prorata_sdk.bookings import stage

_STAGE_KEYS = ("shape", "count", "duration", "gang")


@dataclass(frozen=True)
class Request:
    """What was typed. `None` leaves a part of the definition as it is."""

    shape: Annotated[
        str | None, typer.Option(metavar="RESOURCES", help="What one task needs: 'gpus:1;cpus:4'.")
    ] = None
    count: Annotated[int | None, typer.Option(metavar="N", help="How many tasks. Default: 1.")] = (
        None
    )
    duration: Annotated[
        str | None, typer.Option(metavar="TIME", help="How long each runs: 2h.")
    ] = None
    gang: Annotated[
        int | None, typer.Option(metavar="N", help="Tasks that must start together.")
    ] = None
    stages: Annotated[
        list[str] | None,
        typer.Option(
            "--stage",
            metavar="STAGE",
            help="Instead of the four above, once for each stage: "
            "'shape=gpus:1;cpus:4,count=8,duration=2h,gang=4'.",
        ),
    ] = None
    combine: Annotated[
        Literal["all", "any", "order", "order-no-gap"] | None,
        typer.Option(help="How the stages go together. Default: all."),
    ] = None
    start: Annotated[
        str | None,
        typer.Option(
            metavar="WHEN", help="The window opens: now (default), +10m, 09:00 or ISO 8601."
        ),
    ] = None
    deadline: Annotated[
        str | None,
        typer.Option(
            metavar="WHEN", help="The window closes. Default: the start plus the duration."
        ),
    ] = None
    placement: Annotated[
        Literal["earliest", "latest", "spread"] | None,
        typer.Option(help="Where in the window. Default: earliest."),
    ] = None
    priority: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=-1_000_000,
            max=1_000_000,
            help="When capacity is lost, the lowest is dropped first. Default: 0.",
        ),
    ] = None
    repeat: Annotated[
        Literal["daily", "weekly", "never"] | None,
        typer.Option(help="Book the window again and again."),
    ] = None
    times: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=limits.OCCURRENCES_PER_BOOKING,
            help="How many occurrences in all. Default: 90 days' worth.",
        ),
    ] = None
    time_zone: Annotated[
        str | None,
        typer.Option(
            metavar="ZONE", help="Of the recurrence and of times without an offset. Default: local."
        ),
    ] = None

    def applied_to(self, base: pb.Definition, now: datetime) -> pb.Definition:
        definition = pb.Definition()
        definition.CopyFrom(base)
        definition.ClearField("stages")
        definition.stages.extend(self._stages(base.stages))
        if self.combine:
            name = self.combine.upper().replace("-", "_")
            definition.combination = pb.Definition.Combination.Value(name)
        if self.placement:
            definition.placement = pb.Definition.Placement.Value(self.placement.upper())
        if self.priority is not None:
            definition.priority = self.priority
        if _deadline_is_default(base):
            definition.ClearField("deadline")
        self._set_window(definition, now)
        self._set_recurrence(definition)
        return definition

    def _stages(self, old: Sequence[pb.Stage]) -> Sequence[pb.Stage]:
        parts = (self.shape, self.count, self.duration, self.gang)
        changes_one = any(part is not None for part in parts)
        if changes_one and (self.stages or len(old) > 1):
            raise Invalid(
                "--shape, --count, --duration and --gang describe a booking of one stage; "
                "for several, give each in full with --stage"
            )
        if self.stages:
            return [_parse_stage(text) for text in self.stages]
        if old and not changes_one:
            return old
        if not old and (self.shape is None or self.duration is None):
            raise Invalid("say what to book, such as --shape 'gpus:1' --count 8 --duration 2h")
        was = old[0] if old else pb.Stage()
        seconds = (
            was.duration_seconds
            if self.duration is None
            else parse_duration_beside_times(self.duration)
        )
        return [
            stage(
                quantities_from_wire(was.shape) if self.shape is None else self.shape,
                timedelta(seconds=seconds),
                count=was.count if self.count is None else self.count,
                gang=was.gang if self.gang is None else self.gang,
            )
        ]

    def _set_window(self, definition: pb.Definition, now: datetime) -> None:
        zone = None if self.time_zone is None else find_zone(self.time_zone)
        if self.start is not None:
            definition.start = int(parse_time(self.start, now, zone).timestamp())
        if self.deadline is not None:
            start = datetime.fromtimestamp(definition.start, UTC)
            definition.deadline = int(parse_time(self.deadline, now, zone, start).timestamp())

    def _set_recurrence(self, definition: pb.Definition) -> None:
        if self.repeat == "never":
            definition.ClearField("recurrence")
        elif self.repeat:
            definition.recurrence.period = pb.Recurrence.Period.Value(self.repeat.upper())
        if not definition.HasField("recurrence"):
            if self.times:
                raise Invalid("--times counts occurrences; add --repeat daily or --repeat weekly")
            return
        every = definition.recurrence
        if self.times:
            every.times = self.times
        if self.time_zone or not every.HasField("time_zone"):
            every.time_zone = find_zone(self.time_zone or local_zone_name()).key


def as_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer an option for each field of a `Request`, in place of the parameter `request`."""
    fields = inspect.signature(Request).parameters
    parameters = list((own := inspect.signature(command)).parameters.values())
    index = list(own.parameters).index("request")
    parameters[index : index + 1] = fields.values()

    @functools.wraps(command)
    def run(**given: Any) -> None:
        command(request=Request(**{name: given.pop(name) for name in fields}), **given)

    run.__signature__ = own.replace(parameters=parameters)  # type: ignore[attr-defined]
    return run


def _deadline_is_default(definition: pb.Definition) -> bool:
    """A default deadline follows the start and the durations when an update changes them."""
    return bool(definition.stages) and definition.deadline == default_deadline(definition)


def _parse_stage(text: str) -> pb.Stage:
    pairs = [item.partition("=") for item in text.split(",") if item.strip()]
    values = {key.strip().lower(): value.strip() for key, _, value in pairs}
    count, gang = values.get("count", "1"), values.get("gang", "1")
    if (
        len(values) != len(pairs)
        or not {"shape", "duration"} <= values.keys() <= {*_STAGE_KEYS}
        or not all(re.fullmatch("[0-9]{1,18}", number) for number in (count, gang))
    ):
        raise Invalid(
            f"cannot read the stage {quoted(text)}; write it like "
            "'shape=gpus:1;cpus:4,count=8,duration=2h', with gang=N if need be"
        )
    duration = timedelta(seconds=parse_duration_beside_times(values["duration"]))
    return stage(values["shape"], duration, count=int(count), gang=int(gang))
