"""`prorata frameworks`, and ending one."""

from typing import Annotated

import typer

from prorata_cli import options, output
from prorata_core.endpoint import Endpoint
from prorata_core.presenters import Json
from prorata_core.presenters.cluster import framework_json
from prorata_core.units import MILLI
from prorata_sdk import Operator

app = typer.Typer()
group = typer.Typer()
app.add_typer(group, name="frameworks")


_STATE_STYLES = {"connected": "green", "disconnected": "yellow", "ended": "dim"}
_ROLES_SHOWN = 5


@group.callback(invoke_without_command=True)
@options.blocking
async def frameworks(
    context: typer.Context,
    ended: Annotated[bool, typer.Option("--all", help="Include those that ended lately.")] = False,
    master: options.Master = None,
    as_json: options.Json = False,
) -> None:
    """List the frameworks, or tear one down."""
    if options.has_subcommand(context):
        return
    async with Operator(Endpoint.find(master)) as operator:
        listing = await operator.frameworks()
    found = [framework_json(each) for each in listing.frameworks]
    found += [framework_json(each, ended=True) for each in listing.completed_frameworks if ended]
    if as_json:
        output.print_json(found)
    else:
        columns = ["framework", "name", "principal", "state", "roles", "in use", "offered"]
        output.table(columns, map(_row, found), "No frameworks")


@group.command()
@options.blocking
async def teardown(
    framework: Annotated[str, typer.Argument(metavar="ID")], master: options.Master = None
) -> None:
    """End a framework for good, and kill its tasks."""
    async with Operator(Endpoint.find(master)) as operator:
        await operator.teardown(framework)
    output.say(f"{framework} is torn down")


def _row(framework: Json) -> list[object]:
    roles, state = framework["roles"], framework["state"]
    more = f" and {len(roles) - _ROLES_SHOWN} more" if len(roles) > _ROLES_SHOWN else ""
    return [
        *(framework[key] for key in ("id", "name", "principal")),
        output.Styled(state, _STATE_STYLES[state]),
        ",".join(roles[:_ROLES_SHOWN]) + more,
        _amounts(framework["allocated"]),
        _amounts(framework["offered"]),
    ]


def _amounts(floats: dict[str, float]) -> str:
    return output.amounts({name: round(amount * MILLI) for name, amount in floats.items()})
