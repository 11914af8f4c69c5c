"""`prorata frameworks`, and ending one."""

from typing import Annotated

import typer

from prorata_cli import options, output
from prorata_cli.views.agents import scalars
from prorata_core.endpoint import Endpoint
from prorata_core.wire.master_pb2 import Response
from prorata_sdk import Operator

app = typer.Typer()
group = typer.Typer()
app.add_typer(group, name="frameworks")

Framework = Response.GetFrameworks.Framework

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
    found = [(f, "connected" if f.connected else "disconnected") for f in listing.frameworks]
    found += [(framework, "ended") for framework in listing.completed_frameworks if ended]
    if as_json:
        output.print_json([_json(*entry) for entry in found])
    else:
        columns = ["framework", "name", "principal", "state", "roles", "in use", "offered"]
        output.table(columns, [_row(*entry) for entry in found], "No frameworks")


@group.command()
@options.blocking
async def teardown(
    framework: Annotated[str, typer.Argument(metavar="ID")], master: options.Master = None
) -> None:
    """End a framework for good, and kill its tasks."""
    async with Operator(Endpoint.find(master)) as operator:
        await operator.teardown(framework)
    output.say(f"{framework} is torn down")


def _row(framework: Framework, state: str) -> list[object]:
    info, roles = framework.framework_info, _roles(framework)
    more = f" and {len(roles) - _ROLES_SHOWN} more" if len(roles) > _ROLES_SHOWN else ""
    return [
        info.id.value,
        info.name,
        info.principal,
        output.Styled(state, _STATE_STYLES[state]),
        ",".join(roles[:_ROLES_SHOWN]) + more,
        output.amounts(scalars(framework.allocated_resources)),
        output.amounts(scalars(framework.offered_resources)),
    ]


def _json(framework: Framework, state: str) -> dict[str, object]:
    info = framework.framework_info
    return {
        "id": info.id.value,
        "name": info.name,
        "principal": info.principal,
        "state": state,
        "roles": _roles(framework),
        "allocated": scalars(framework.allocated_resources).to_floats(),
        "offered": scalars(framework.offered_resources).to_floats(),
    }


def _roles(framework: Framework) -> list[str]:
    info = framework.framework_info
    multi_role = any(c.type == c.MULTI_ROLE for c in info.capabilities)
    return list(info.roles) if multi_role else [info.role]
