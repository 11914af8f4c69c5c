"""`prorata tasks`."""

import asyncio
import time
from typing import Annotated

import typer

from prorata_cli import options, output
from prorata_cli.views import agents
from prorata_core.endpoint import Endpoint
from prorata_core.presenters.cluster import agent_name, task_json
from prorata_core.resources.messages import resources_from_wire
from prorata_core.roles import ROOT, check_role, is_within
from prorata_core.wire.common_pb2 import Task
from prorata_sdk import Operator

app = typer.Typer()

_STATE_STYLES = {"running": "green", "failed": "red", "error": "red", "finished": "dim"}


@app.command()
@options.blocking
async def tasks(
    ended: Annotated[bool, typer.Option("--all", help="Include those that ended lately.")] = False,
    role: Annotated[str | None, typer.Option(help="Only this role and those below it.")] = None,
    framework: Annotated[
        str | None, typer.Option(metavar="ID", help="Only this framework's.")
    ] = None,
    master: options.Master = None,
    as_json: options.Json = False,
) -> None:
    """List the running tasks, oldest first."""
    subtree = ROOT if role is None else check_role(role)
    async with Operator(Endpoint.find(master)) as operator:
        listing = await operator.tasks(framework, completed=ended)
        known_agents, frameworks = await asyncio.gather(operator.agents(), operator.frameworks())
    every = [*listing.completed_tasks, *listing.unreachable_tasks, *listing.tasks]
    found = sorted((t for t in every if is_within(t.role, subtree)), key=lambda t: t.launched_at)
    if as_json:
        output.print_json([task_json(task) for task in found])
        return
    names = {a.agent_info.id.value: agent_name(a) for a in agents.every(known_agents, gone=True)}
    for known in (*frameworks.frameworks, *frameworks.completed_frameworks):
        names[known.framework_info.id.value] = known.framework_info.name
    columns = ["task", "framework", "role", "node", "state", "age", "resources"]
    empty = "No tasks" if ended else "No tasks are running; --all shows those that have ended"
    output.table(columns, [_row(task, names) for task in found], empty)


def _row(task: Task, names: dict[str, str]) -> list[object]:
    row = task_json(task)
    code = f" ({row['exit_code']})" if row["exit_code"] else ""
    return [
        row["id"],
        names.get(row["framework"], row["framework"]),
        row["role"],
        names.get(row["agent"], row["agent"]),
        output.Styled(row["state"] + code, _STATE_STYLES.get(row["state"], "yellow")),
        output.duration(time.time() - task.launched_at),
        output.amounts(resources_from_wire(task.resources).quantities)
        + " (revocable)" * row["revocable"],
    ]
