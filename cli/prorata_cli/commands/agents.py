"""`prorata agents`, and taking one out of service."""

import asyncio
from typing import Annotated

import typer

from prorata_cli import options, output
from prorata_cli.views import agents as view
from prorata_core.endpoint import Endpoint
from prorata_core.errors import Conflict, Invalid, NotFound
from prorata_core.presenters.cluster import Agent, agent_json, agent_name
from prorata_core.units import parse_duration
from prorata_sdk import Operator

app = typer.Typer()
group = typer.Typer()
app.add_typer(group, name="agents")

_POLL_SECONDS = 0.25

Name = Annotated[str, typer.Argument(metavar="AGENT", help="Its id, node name or host name.")]


@group.callback(invoke_without_command=True)
@options.blocking
async def agents(
    context: typer.Context,
    gone: Annotated[bool, typer.Option("--all", help="Include those that are gone.")] = False,
    master: options.Master = None,
    as_json: options.Json = False,
) -> None:
    """List the agents, or drain one, resume it or declare it gone."""
    if options.has_subcommand(context):
        return
    async with Operator(Endpoint.find(master)) as operator:
        found = view.every(await operator.agents(), gone=gone)
    if as_json:
        output.print_json([agent_json(agent) for agent in found])
    else:
        view.show(found)


@group.command()
@options.blocking
async def drain(
    agent: Name,
    grace: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="The most time from SIGTERM to SIGKILL."),
    ] = None,
    let_finish: Annotated[
        bool, typer.Option("--let-finish", help="Let its tasks finish, and kill none.")
    ] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Return once it has no tasks.")] = False,
    master: options.Master = None,
    as_json: options.Json = False,
) -> None:
    """Stop offering an agent, and kill its tasks so that they start elsewhere."""
    if let_finish and grace:
        raise Invalid("--let-finish kills nothing, so --grace has no meaning; drop one")
    grace_seconds = None if grace is None else parse_duration(grace)
    async with Operator(Endpoint.find(master)) as operator:
        agent_id = (await _find(operator, agent)).agent_info.id.value
        if let_finish:
            await operator.deactivate(agent_id)
        else:
            await operator.drain(agent_id, max_grace_seconds=grace_seconds)
        while (found := await _find(operator, agent_id)).task_count and wait:
            if not found.deactivated:
                raise Conflict(f"{agent_name(found)} was resumed while it drained")
            await asyncio.sleep(_POLL_SECONDS)
    _report(found, as_json)


@group.command()
@options.blocking
async def resume(agent: Name, master: options.Master = None, as_json: options.Json = False) -> None:
    """Offer a drained or quarantined agent again."""
    async with Operator(Endpoint.find(master)) as operator:
        agent_id = (await _find(operator, agent)).agent_info.id.value
        await operator.resume(agent_id)
        _report(await _find(operator, agent_id), as_json)


@group.command("gone")
@options.blocking
async def declare_gone(
    agent: Name, master: options.Master = None, as_json: options.Json = False
) -> None:
    """Vouch that nothing runs on an unreachable node, so that its jobs may start elsewhere."""
    async with Operator(Endpoint.find(master)) as operator:
        listing = await operator.agents()
        try:
            found = view.find(view.every(listing), agent)
        except NotFound:
            found = view.find(view.every(listing, gone=True), agent)
        agent_id = found.agent_info.id.value
        await operator.mark_gone(agent_id)
        found = view.find(view.every(await operator.agents(), gone=True), agent_id)
    if as_json:
        output.print_json(agent_json(found))
    else:
        output.say(f"{agent_name(found)} is gone, and its tasks are released")


async def _find(operator: Operator, typed: str) -> Agent:
    return view.find(view.every(await operator.agents()), typed)


def _report(agent: Agent, as_json: bool) -> None:
    if as_json:
        output.print_json(agent_json(agent))
    else:
        tasks = output.count(agent.task_count, "task")
        output.say(f"{agent_name(agent)} is {agent.state}, with {tasks}")
