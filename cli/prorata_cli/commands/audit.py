"""`prorata audit`."""

from typing import Annotated

import typer

from prorata_cli import options, output
from prorata_cli.times import parse_past
from prorata_cli.views import principals as view
from prorata_core import limits
from prorata_core.endpoint import Endpoint
from prorata_sdk import Operator

app = typer.Typer()


@app.command()
@options.blocking
async def audit(
    principal: Annotated[
        str | None, typer.Option("--principal", metavar="NAME", help="Only what this one did.")
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="A date and time, or how long ago: 2h.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="As --since.")] = None,
    limit: Annotated[
        int, typer.Option(metavar="N", min=1, max=limits.AUDIT_ENTRIES, help="The latest N.")
    ] = 100,
    jobs: Annotated[bool, typer.Option("--jobs/--no-jobs", help="Changes to jobs too.")] = True,
    master: options.Master = None,
    as_json: options.Json = False,
) -> None:
    """Show who changed what, oldest first."""
    start, end = parse_past(since), parse_past(until)
    async with Operator(Endpoint.find(master)) as operator:
        changes = await operator.audit(
            principal=principal, since=start, until=end, limit=limit, jobs=jobs
        )
    changes.reverse()
    if as_json:
        output.print_json([view.change_json(each) for each in changes])
        return
    view.show_changes(changes)
    if len(changes) == limit:
        output.note(f"These are the latest {limit}; --limit and --until show earlier ones")
