"""Bookings: capacity that is promised for a time."""

import math
from datetime import datetime, timedelta
from typing import Literal

from prorata_core import limits
from prorata_core.errors import Invalid
from prorata_core.wire import bookings_pb2 as pb
from prorata_core.wire import master_pb2
from prorata_core.wire.bookings_pb2 import Booking, Definition
from prorata_sdk.demand import Shape, amounts_to_wire
from prorata_sdk.operator import Operator

__all__ = ["Booking", "Bookings", "Definition", "define", "stage"]


def stage(shape: Shape, duration: timedelta, *, count: int = 1, gang: int = 1) -> pb.Stage:
    """`count` tasks that each need `shape` for `duration`, and get it `gang` at a time."""
    if not (1 <= gang <= count <= limits.TASKS_PER_DEMAND):
        raise Invalid(
            f"cannot book {count} tasks in gangs of {gang}; use a count from 1 to "
            f"{limits.TASKS_PER_DEMAND:,}, and a gang size from 1 to the count"
        )
    if duration <= timedelta(0):
        raise Invalid("the duration must be at least 1s")
    seconds = math.ceil(duration.total_seconds())
    return pb.Stage(shape=amounts_to_wire(shape), count=count, gang=gang, duration_seconds=seconds)


def define(
    name: str,
    *stages: pb.Stage,
    role: str,
    start: datetime | None = None,
    deadline: datetime | None = None,
    combination: Literal["all", "any", "order", "order_no_gap"] = "all",
    placement: Literal["earliest", "latest", "spread"] = "earliest",
    priority: int = 0,
    repeat: Literal["daily", "weekly"] | None = None,
    times: int | None = None,
    time_zone: str = "UTC",
) -> Definition:
    """By default the window opens now, and is just long enough for the stages."""
    if times is not None and not repeat:
        raise Invalid("times counts occurrences; say whether to repeat daily or weekly")
    period = pb.Recurrence.Period.Value(repeat.upper()) if repeat else None
    return Definition(
        name=name,
        role=role,
        stages=stages,
        start=_seconds(start),
        deadline=_seconds(deadline),
        combination=Definition.Combination.Value(combination.upper()),
        placement=Definition.Placement.Value(placement.upper()),
        priority=priority,
        recurrence=pb.Recurrence(period=period, times=times, time_zone=time_zone)
        if repeat
        else None,
    )


class Bookings:
    """A booking that does not fit is refused with a `Conflict` that says why."""

    def __init__(self, operator: Operator) -> None:
        self._operator = operator

    async def create(self, definition: Definition) -> Booking:
        """Repeating the call returns the booking that the first call made."""
        return (await self._call(pb.Call(type=pb.Call.CREATE, definition=definition))).booking

    async def update(self, definition: Definition) -> Booking:
        """Replace the definition of the booking with this name, or leave it as it was."""
        return (await self._call(pb.Call(type=pb.Call.UPDATE, definition=definition))).booking

    async def cancel(self, name: str) -> Booking:
        return (await self._call(pb.Call(type=pb.Call.CANCEL, name=name))).booking

    async def get(self, name: str) -> Booking:
        return (await self._call(pb.Call(type=pb.Call.GET, name=name))).booking

    async def list(
        self, *, role: str | None = None, finished: bool = False, until: datetime | None = None
    ) -> pb.Response:
        """The `bookings` and `plans` in a role's subtree, and the master's time, `now`."""
        which = pb.Call.List(role=role, finished=finished, end=_seconds(until))
        return await self._call(pb.Call(type=pb.Call.LIST, list=which))

    async def _call(self, call: pb.Call) -> pb.Response:
        wrapped = master_pb2.Call(type=master_pb2.Call.BOOKINGS, bookings=call)
        return (await self._operator.execute(wrapped)).bookings


def _seconds(time: datetime | None) -> int | None:
    if time and time.tzinfo is None:
        raise Invalid(f"{time.isoformat()} has no time zone; give it a tzinfo")
    return math.floor(time.timestamp()) if time else None
