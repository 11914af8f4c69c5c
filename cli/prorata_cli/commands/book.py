"""`prorata book`: capacity that is promised for a time."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from typing import Annotated

import typer

from prorata_cli import options, output
from prorata_cli.booking_options import Request, as_options
from prorata_cli.commands.principal import own_role
from prorata_cli.times import localized, parse_time
from prorata_cli.views import bookings as view
from prorata_core.endpoint import Endpoint
from prorata_core.errors import Conflict, Denied, Invalid, NotFound, ProrataError
from prorata_sdk.bookings import Booking, Bookings, Definition
from prorata_sdk.operator import Operator

app = typer.Typer()
group = typer.Typer(help="Book capacity for a time, and see the plan.")
app.add_typer(group, name="book")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The booking's name.")]
_SKEW_SECONDS = 3  # between reading this machine's clock and the master's accepting


@group.command()
@as_options
@options.blocking
async def create(
    name: Name,
    request: Request,
    role: Annotated[
        str | None, typer.Option(metavar="ROLE", help="A bookable role. Default: your only one.")
    ] = None,
    master: options.Master = None,
    as_json: options.Json = False,
) -> None:
    """Book capacity, or learn why it does not fit and when it would."""
    blank = Definition(name=name, role=await own_role(master) if role is None else role)
    definition = request.applied_to(blank, datetime.now(UTC))
    async with _connected(master) as bookings:
        try:
            booking = await bookings.create(definition)
        except Conflict:
            if not (repeated := await _as_first_typed(bookings, request, blank)):
                raise
            booking = await bookings.create(repeated)
    _show_promise(booking, as_json)
    if not as_json:
        output.note(f"Use it with: prorata run --booking {name} -- COMMAND")


@group.command("list")
@options.blocking
async def list_bookings(
    role: Annotated[str | None, typer.Option(metavar="ROLE", help="Only this subtree.")] = None,
    finished: Annotated[bool, typer.Option("--all", help="Include finished bookings.")] = False,
    until: Annotated[
        str | None, typer.Option(metavar="WHEN", help="Look no further ahead: +1d, or ISO 8601.")
    ] = None,
    master: options.Master = None,
    as_json: options.Json = False,
) -> None:
    """List bookings, and draw each plan as a timeline."""
    end = None if until is None else parse_time(until, datetime.now(UTC), None)
    async with _connected(master) as bookings:
        listing = await bookings.list(role=role, finished=finished, until=end)
    if as_json:
        output.print_json(view.list_json(listing))
    else:
        view.show_list(listing, int(end.timestamp()) if end else None)


@group.command()
@options.blocking
async def show(name: Name, master: options.Master = None, as_json: options.Json = False) -> None:
    """Show a booking, and when and where it was placed."""
    async with _connected(master) as bookings:
        booking = await bookings.get(name)
    if as_json:
        output.print_json(view.booking_json(booking))
    else:
        view.show_booking(booking, time.time())


@group.command()
@as_options
@options.blocking
async def update(
    name: Name, request: Request, master: options.Master = None, as_json: options.Json = False
) -> None:
    """Change only the options given. If the result does not fit, nothing changes."""
    if request == Request():
        raise Invalid("say what to change, such as --count 4 or --duration 3h")
    async with _connected(master) as bookings:
        old = await bookings.get(name)
        booking = await bookings.update(request.applied_to(old.definition, datetime.now(UTC)))
    _show_promise(booking, as_json)


@group.command()
@options.blocking
async def cancel(name: Name, master: options.Master = None, as_json: options.Json = False) -> None:
    """Give a booking's room back."""
    async with _connected(master) as bookings:
        booking = await bookings.cancel(name)
    if as_json:
        output.print_json(view.booking_json(booking))
    elif booking.state == Booking.CANCELLED:
        output.say(f"Cancelled {name}")
    else:
        output.say(f"{name} was already over ({view.state_of(booking)})")


async def _as_first_typed(
    bookings: Bookings, request: Request, blank: Definition
) -> Definition | None:
    """What `+10m` meant when the booking of this name was made, if that gives its window."""
    try:
        existing = await bookings.get(blank.name)
    except (NotFound, Denied):
        return None
    if existing.state not in (Booking.PENDING, Booking.ACTIVE):
        return None
    made = existing.definition
    for seconds in range(-_SKEW_SECONDS, _SKEW_SECONDS + 1):
        then = request.applied_to(
            blank, datetime.fromtimestamp(existing.accepted_at + seconds, UTC)
        )
        given = [field for field in ("start", "deadline") if getattr(then, field)]
        if all(getattr(then, field) == getattr(made, field) for field in given):
            return then
    return None


def _show_promise(booking: Booking, as_json: bool) -> None:
    if as_json:
        output.print_json(view.booking_json(booking))
    else:
        view.show_summary(booking, time.time())


@asynccontextmanager
async def _connected(master: str | None) -> AsyncIterator[Bookings]:
    try:
        async with Operator(Endpoint.find(master)) as operator:
            yield Bookings(operator)
    except ProrataError as error:
        raise type(error)(localized(str(error))) from None
