"""`prorata volumes`: list, create and destroy."""

import asyncio
import itertools
from typing import Annotated

import typer

from prorata_cli import options, output
from prorata_cli.commands.principal import own_role
from prorata_cli.views import agents
from prorata_core.endpoint import Endpoint
from prorata_core.errors import StorageError
from prorata_core.presenters import Json
from prorata_core.presenters.cluster import volume_json
from prorata_core.resources.messages import resources_from_wire
from prorata_core.states import EXTERNAL_POOL_PREFIX, TERMINAL_OPERATION_STATES
from prorata_core.units import MILLI
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.master_pb2 import Call
from prorata_sdk import Operator

_POLL_SECONDS = 0.1
_QUIET_POLLS = 30

app = typer.Typer()
group = typer.Typer(help="Show, create and destroy persistent volumes.")
app.add_typer(group, name="volumes")

VolumeId = Annotated[str, typer.Argument(metavar="ID", help="The volume's id.")]


@group.callback(invoke_without_command=True)
def list_by_default(
    context: typer.Context, master: options.Master = None, as_json: options.Json = False
) -> None:
    if context.invoked_subcommand is None:
        list_volumes(master, as_json)
    else:
        # Options typed before the subcommand are meant for it.
        context.default_map = {context.invoked_subcommand: {"master": master, "as_json": as_json}}


@group.command("list")
@options.blocking
async def list_volumes(master: options.Master = None, as_json: options.Json = False) -> None:
    """Show the volumes, where they are, and how many tasks use each."""
    async with Operator(Endpoint.find(master)) as operator:
        volumes = await _volumes(operator)
    if as_json:
        output.print_json(volumes)
        return
    output.table(
        ["id", "role", "size", "access", "where", "state"],
        map(_as_row, volumes),
        empty="No volumes. Make one with `prorata volumes create`.",
    )


@group.command()
@options.blocking
async def create(
    volume_id: VolumeId,
    size: Annotated[str, typer.Option(help="Such as 10GiB. A bare number is MiB.")],
    role: Annotated[
        str | None,
        typer.Option(help="It serves this role and those below it. Default: your only one."),
    ] = None,
    shared: Annotated[bool, typer.Option("--shared", help="Let tasks use it at once.")] = False,
    provider: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: an agent's own disk.")
    ] = None,
    agent: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: the one with the most free disk.")
    ] = None,
    master: options.Master = None,
    as_json: options.Json = False,
) -> None:
    """Reserve disk for a role and make a volume of it. Repeating this changes nothing."""
    role = await own_role(master) if role is None else role
    async with Operator(Endpoint.find(master)) as operator:
        agent = await _agent_id(operator, agent)
        await operator.create_volume(
            volume_id, role, size, shared=shared, agent_id=agent, provider=provider
        )
        volumes = await _volumes(operator)
    for made in volumes:
        if (made["id"], made["role"]) == (volume_id, role) and agent in (None, made["agent_id"]):
            if as_json:
                output.print_json(made)
            else:
                output.say(f"Volume {volume_id} has {_size(made)} on {_place(made)}.")
            return


@group.command()
@options.blocking
async def destroy(
    volume_id: VolumeId,
    role: Annotated[str | None, typer.Option(help="Needed only if ids repeat.")] = None,
    agent: Annotated[
        str | None, typer.Option(metavar="NAME", help="Needed only if ids repeat.")
    ] = None,
    master: options.Master = None,
) -> None:
    """Delete a volume and its data, for good. One that is in use is refused."""
    async with Operator(Endpoint.find(master)) as operator:
        agent = await _agent_id(operator, agent)
        await operator.destroy_volume(volume_id, role=role, agent_id=agent)
        polls = itertools.count()
        while deletion := await _deletion_of(operator, volume_id, role, agent):
            if problem := deletion.latest_status.message:
                raise StorageError(
                    f"the data of {volume_id} is not deleted yet, and the master goes on trying: "
                    f"{problem}"
                )
            if next(polls) == _QUIET_POLLS:
                output.note("Waiting for the data to be deleted. That goes on after Ctrl-C too.")
            await asyncio.sleep(_POLL_SECONDS)
    output.say(f"Destroyed volume {volume_id}.")


async def _agent_id(operator: Operator, typed: str | None) -> str | None:
    if typed is None or typed.startswith(EXTERNAL_POOL_PREFIX):
        return typed
    known = agents.every(await operator.agents(), gone=True)
    return agents.find(known, typed).agent_info.id.value


async def _deletion_of(
    operator: Operator, volume_id: str, role: str | None, agent: str | None
) -> pb.Operation | None:
    """The master answers once the volume is off its books, and has the data deleted afterwards."""
    response = await operator.execute(Call(type=Call.GET_OPERATIONS))
    pending = (
        operation
        for operation in response.get_operations.operations
        if operation.latest_status.state not in TERMINAL_OPERATION_STATES
        and agent in (None, operation.agent_id.value)
        for kind in resources_from_wire(operation.info.destroy.volumes)
        if kind.volume and kind.volume.id == volume_id and role in (None, kind.role)
    )
    return next(pending, None)


async def _volumes(operator: Operator) -> list[Json]:
    volumes = map(volume_json, await operator.volumes())
    return sorted(volumes, key=lambda volume: (volume["id"], volume["role"], volume["agent_id"]))


def _as_row(volume: Json) -> list[object]:
    state = output.Styled(f"used by {volume['users']}" if volume["users"] else "idle", "")
    return [
        volume["id"],
        volume["role"],
        _size(volume),
        "shared" if volume["shared"] else "exclusive",
        _place(volume),
        state if volume["available"] else output.Styled("unavailable", "red"),
    ]


def _size(volume: Json) -> str:
    return output.size(round(volume["size"] * MILLI))


def _place(volume: Json) -> str:
    provider, agent = volume["provider"], volume["agent_id"]
    return f"{agent} ({provider})" if provider and agent != f"provider:{provider}" else agent
