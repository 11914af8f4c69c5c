"""`prorata kill`, `hold`, `release`, `requeue` and `update`."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import typer

from prorata_cli import job_options, options, output
from prorata_cli.job_options import takes_fields
from prorata_core.endpoint import Endpoint
from prorata_core.errors import NotFound
from prorata_core.presenters.jobs import state_of
from prorata_core.units import parse_duration
from prorata_sdk.jobs import JobClient
from prorata_sdk.jobs.options import Filters

app = typer.Typer()

_KILL_WAIT_SECONDS = 15.0
_IDS_SHOWN = 20


@dataclass(frozen=True)
class Selection:
    job_ids: Annotated[list[str] | None, typer.Argument(metavar="[JOB]...")] = None
    state: job_options.States = None
    role: job_options.InRole = None
    owner: job_options.Owner = None
    name: job_options.Named = None

    @property
    def ids(self) -> list[str]:
        return list(dict.fromkeys(self.job_ids or ()))

    @property
    def filters(self) -> Filters:
        states = job_options.states(self.state)
        return Filters(states=states, role=self.role, owner=self.owner, name=self.name)

    @property
    def is_by_id(self) -> bool:
        return bool(self.job_ids) and not any(self.filters.values())


@app.command()
@takes_fields
@options.blocking
async def kill(which: Selection, master: options.Master = None) -> None:
    """Stop jobs, by their ids or by filters: SIGTERM, and SIGKILL after a grace period."""
    async with JobClient(Endpoint.find(master)) as client:
        before = [await client.get(job_id) for job_id in which.ids if which.is_by_id]
        killed = await client.kill_all(*which.ids, **which.filters)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_KILL_WAIT_SECONDS):
                for job_id in (*killed.running, *(job.id for job in before if job.running)):
                    with contextlib.suppress(NotFound):
                        await client.wait(job_id)
        for was in before:
            if was.ended_at:
                output.say(f"job {was.id} had already ended ({state_of(was)})")
            else:
                output.say(f"job {was.id} {await _state_after_kill(client, was.id)}")
    if not which.is_by_id:
        _tell("killed", killed.job_ids, "No job matches.")


@app.command()
@takes_fields
@options.blocking
async def hold(which: Selection, master: options.Master = None) -> None:
    """Start no more of these jobs until they are released. What runs goes on."""
    async with JobClient(Endpoint.find(master)) as client:
        changed = await client.hold(*which.ids, **which.filters)
    _tell("held", changed.job_ids, "No job matches that is not held already.")


@app.command()
@takes_fields
@options.blocking
async def release(which: Selection, master: options.Master = None) -> None:
    """Let held jobs start, each from its old place in the queue."""
    async with JobClient(Endpoint.find(master)) as client:
        changed = await client.release(*which.ids, **which.filters)
    _tell("released", changed.job_ids, "No job matches that is held.")


@app.command()
@takes_fields
@options.blocking
async def requeue(which: Selection, master: options.Master = None) -> None:
    """Stop running jobs, and queue them again. It uses no retry."""
    async with JobClient(Endpoint.find(master)) as client:
        changed = await client.requeue(*which.ids, **which.filters)
    _tell("requeued", changed.job_ids, "No job matches that is running.")


@app.command()
@takes_fields
@options.blocking
async def update(
    which: Selection,
    priority: Annotated[int | None, typer.Option(metavar="N", help="The new priority.")] = None,
    time_limit: Annotated[
        str | None, typer.Option(metavar="DURATION", help="The new limit, from an attempt's start.")
    ] = None,
    master: options.Master = None,
) -> None:
    """Change the priority or the time limit of waiting or running jobs."""
    seconds = None if time_limit is None else parse_duration(time_limit)
    async with JobClient(Endpoint.find(master)) as client:
        changed = await client.update(
            *which.ids, priority=priority, time_limit_seconds=seconds, **which.filters
        )
    _tell("updated", changed.job_ids, "No job matches.")


async def _state_after_kill(client: JobClient, job_id: str) -> str:
    try:
        return state_of(await client.get(job_id))
    except NotFound:
        return "killed"  # So many ended with it that it has left the history.


def _tell(done: str, job_ids: Sequence[str], if_none: str) -> None:
    if len(job_ids) > 1:
        shown = ", ".join(job_ids[:_IDS_SHOWN]) + ", ..." * (len(job_ids) > _IDS_SHOWN)
        output.say(f"{len(job_ids):,} jobs {done}: {shown}")
    else:
        output.say(f"job {job_ids[0]} {done}" if job_ids else if_none)
