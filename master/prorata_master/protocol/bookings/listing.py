"""The answer to LIST: the plans that a principal may use, and their bookings."""

from typing import NamedTuple

from prorata_core.access import Principal
from prorata_core.errors import Invalid
from prorata_core.pieces import Pieces
from prorata_core.resources import Quantities
from prorata_core.roles import ROOT, check_role, is_within
from prorata_core.wire import bookings_pb2 as pb
from prorata_master.plan.model import FOREVER, Booking, Slot
from prorata_master.plan.registry import BookingRegistry
from prorata_master.protocol.bookings.wire import LISTED_INTERVALS, booking_to_wire, describe_plan


class Diary(NamedTuple):
    """The plans as one principal may see them. Nothing in it changes, so any thread may read it."""

    now: int
    capacities: dict[str, Quantities]
    """Of the bookable roles that the principal may use."""
    other_roles: list[str]
    bookings: list[Booking]
    shares: list[dict[str, Quantities]]
    """What each plan, whoever may use it, has set aside on each agent."""


def diary(registry: BookingRegistry, principal: Principal, now: int) -> Diary:
    own = {role: plan.capacity for role, plan in registry.plans.items() if principal.may_use(role)}
    everything = (*registry.live.values(), *registry.finished.values())
    bookings = [booking for booking in everything if booking.definition.role in own]
    shares = [dict(plan.shares) for plan in registry.plans.values()]
    return Diary(now, own, sorted(registry.plans.keys() - own.keys()), bookings, shares)


def listing(
    registry: BookingRegistry, principal: Principal, call: pb.Call.List, now: int
) -> Pieces[pb.Response]:
    subtree = check_role(call.role) if call.role else ROOT
    start = call.start if call.HasField("start") else now
    end = call.end if call.HasField("end") else FOREVER
    if not 0 <= start < end <= FOREVER:
        raise Invalid("the interval to list is empty; let it end after it starts, and after now")
    roles = {r for r in registry.plans if is_within(r, subtree) and principal.may_use(r)}
    live, finished = [*registry.live.values()], [*reversed(registry.finished.values())]
    plans = [registry.plans[role].fork() for role in sorted(roles)]

    found: list[tuple[Booking, list[Slot]]] = []
    for booking in live:
        yield
        slots = [slot for slot in booking.slots if slot.start < end and slot.end > start]
        if slots and booking.definition.role in roles:
            found.append((booking, slots))
    found.sort(key=lambda pair: (pair[1][0].start, pair[0].sequence))
    if call.finished:
        found += [(b, list(b.slots)) for b in finished if b.definition.role in roles]

    response = pb.Response(now=now)
    for plan in plans:
        yield from describe_plan(plan, start, end, response.plans.add())
    room = LISTED_INTERVALS
    for booking, slots in found:
        room -= len(slots) + len(booking.definition.stages)
        if room < 0:
            break
        response.bookings.append(booking_to_wire(booking, now, slots))
        yield
    response.omitted = len(found) - len(response.bookings)
    return response
