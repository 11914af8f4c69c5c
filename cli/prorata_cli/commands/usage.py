"""`prorata usage`."""

import math
from typing import Annotated, Literal

import typer

from prorata_cli import options, output
from prorata_cli.times import parse_past
from prorata_cli.views import usage as view
from prorata_core.endpoint import Endpoint
from prorata_core.errors import Invalid
from prorata_core.presenters.usage import attempt_json, total_json
from prorata_core.wire.accounting_pb2 import Attempt
from prorata_sdk import Operator

app = typer.Typer()


@app.command()
@options.blocking
async def usage(
    by: Annotated[
        Literal["role", "owner", "job", "attempt"], typer.Option(help="What each row is.")
    ] = "role",
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="A date, a time, or how long ago: 30d.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="As --since.")] = None,
    role: Annotated[
        str | None, typer.Option("--role", metavar="ROLE", help="Only this, and those below it.")
    ] = None,
    owner: Annotated[str | None, typer.Option(metavar="NAME", help="Only this one's.")] = None,
    job: Annotated[str | None, typer.Option("--job", metavar="JOB", help="Only this one.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
    master: options.Master = None,
    as_json: options.Json = False,
) -> None:
    """Show who held how much for how long, in resource-hours."""
    if as_csv and as_json:
        raise Invalid("--csv and --json are two formats; choose one")
    start, end = parse_past(since), parse_past(until)
    async with Operator(Endpoint.find(master)) as operator:
        if by == "attempt":
            found = operator.attempts(since=start, until=end, role=role, owner=owner, job=job)
            _show_attempts([each async for each in found], start, end, as_csv, as_json)
            return
        totals = await operator.usage(by, since=start, until=end, role=role, owner=owner, job=job)
    if as_json:
        output.print_json([total_json(by, total) for total in totals])
    elif as_csv:
        view.print_totals_csv(by, totals)
    else:
        view.print_totals(by, totals)


def _show_attempts(
    attempts: list[Attempt], since: float | None, until: float | None, as_csv: bool, as_json: bool
) -> None:
    if as_json:
        output.print_json([attempt_json(attempt) for attempt in attempts])
    elif as_csv:
        view.print_attempts_csv(attempts, since or 0, math.inf if until is None else until)
    else:
        view.print_attempts(attempts)
