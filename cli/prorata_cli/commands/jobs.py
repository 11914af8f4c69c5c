"""`prorata jobs`, `logs`, `wait` and `kill`."""

import asyncio
import contextlib
import math
from typing import Annotated

import typer

from prorata_cli import options, output
from prorata_cli.following import StatusPrinter, print_logs
from prorata_cli.views import jobs as jobs_view
from prorata_core.endpoint import Endpoint
from prorata_core.errors import Invalid, quoted
from prorata_core.presenters.jobs import job_json, launch_json, state_of
from prorata_core.units import parse_bytes
from prorata_sdk.jobs import Job, JobClient, State

app = typer.Typer()

JobId = Annotated[str, typer.Argument(metavar="JOB", show_default=False)]
JobIds = Annotated[list[str], typer.Argument(metavar="JOB...", show_default=False)]

_STATES = {name.lower(): state for name, state in State.items() if state != State.UNKNOWN}
_TABLE_JOBS = 50
_PAGE_JOBS = 1_000
_KILL_WAIT_SECONDS = 15.0


@app.command()
@options.blocking
async def jobs(
    job_id: Annotated[str | None, typer.Argument(metavar="[JOB]", show_default=False)] = None,
    state: Annotated[
        list[str] | None,
        typer.Option("--state", metavar="STATE", help=f"{', '.join(_STATES)}. Repeatable."),
    ] = None,
    role: Annotated[
        str | None, typer.Option("--role", metavar="ROLE", help="Only in this role's subtree.")
    ] = None,
    owner: Annotated[str | None, typer.Option(metavar="PRINCIPAL", help="Only theirs.")] = None,
    limit: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help=f"Default: {_TABLE_JOBS}, or all with --json."),
    ] = None,
    master: options.Master = None,
    as_json: options.Json = False,
) -> None:
    """List jobs, newest first, or show one with its attempts."""
    states = [_state(word) for words in state or () for word in words.split(",")]
    async with JobClient(Endpoint.find(master)) as client:
        if job_id is not None:
            _show(await client.get(job_id), as_json)
            return
        most = limit or (math.inf if as_json else _TABLE_JOBS)
        found: list[Job] = []
        after = None
        while after != "" and len(found) < most:
            size = int(min(most - len(found), _PAGE_JOBS))
            page = await client.list(states=states, role=role, owner=owner, limit=size, after=after)
            found += page.jobs
            after = page.next
    if as_json:
        output.print_json([job_json(job) for job in found])
        return
    filtered = states or role or owner
    jobs_view.print_table(found, "No job matches." if filtered else "No jobs. Try `prorata run`.")
    if after:
        listed = [name for name, each in _STATES.items() if not states or each in states]
        counts = [f"{n:,} {name}" for name in listed if (n := page.counts[name.upper()])]
        output.note(f"The newest {len(found):,} of {', '.join(counts)}. See --state and --limit.")


@app.command()
@options.blocking
async def logs(
    job_id: JobId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Until the job ends.")] = False,
    replica: Annotated[
        int | None, typer.Option(metavar="RANK", min=0, max=2**31, help="Only this one.")
    ] = None,
    tail: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Only the end of each file, as in 4KiB.")
    ] = None,
    master: options.Master = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print an object a line.")] = False,
) -> None:
    """Show a job's output: its stdout on stdout, and its stderr on stderr.

    Exits with 1 if any of it is missing.
    """
    tail_bytes = None if tail is None else parse_bytes("--tail", tail)
    async with JobClient(Endpoint.find(master)) as client:
        job = await client.get(job_id)
        if not job.launches:
            output.note(f"job {job.id} has not run: {job.reason}")
        gaps = await print_logs(
            client, job, follow=follow, rank=replica, tail_bytes=tail_bytes, as_json=as_json
        )
    raise typer.Exit(1 if gaps else 0)


@app.command()
@options.blocking
async def wait(
    job_ids: JobIds, master: options.Master = None, as_json: options.Json = False
) -> None:
    """Wait for jobs to end, and exit with the code of the first that failed."""
    ended = []
    async with JobClient(Endpoint.find(master)) as client:
        for job_id in job_ids[1:]:
            await client.get(job_id)  # A wrong id should not show only hours later.
        for job_id in job_ids:
            printer = StatusPrinter()
            ended.append(await printer.follow(client, job_id))
            printer.conclude(ended[-1])
    if as_json:
        output.print_json([job_json(job) for job in ended])
    raise typer.Exit(next((job.exit_code for job in ended if job.exit_code), 0))


@app.command()
@options.blocking
async def kill(job_ids: JobIds, master: options.Master = None) -> None:
    """Stop jobs: SIGTERM, and SIGKILL after a grace period."""
    async with JobClient(Endpoint.find(master)) as client:
        before = [await client.get(job_id) for job_id in job_ids]
        latest = [await client.kill(job_id) for job_id in job_ids]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_KILL_WAIT_SECONDS):
                for index, job in enumerate(latest):
                    latest[index] = job if job.ended_at else await client.wait(job.id)
    for was, job in zip(before, latest, strict=True):
        if was.ended_at:
            output.say(f"job {job.id} had already ended ({state_of(job)})")
        else:
            output.say(f"job {job.id} {state_of(job)}")


def _show(job: Job, as_json: bool) -> None:
    if as_json:
        output.print_json(job_json(job) | {"launches": [*map(launch_json, job.launches)]})
    else:
        jobs_view.print_details(job)


def _state(word: str) -> "State.ValueType":
    if (name := word.strip().lower()) not in _STATES:
        raise Invalid(f"{quoted(word)} is not a job's state; use one of {', '.join(_STATES)}")
    return _STATES[name]
