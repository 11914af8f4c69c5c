"""`prorata jobs`, `logs` and `wait`."""

import math
from typing import Annotated

import typer

from prorata_cli import job_options, options, output
from prorata_cli.following import StatusPrinter, print_logs
from prorata_cli.views import jobs as jobs_view
from prorata_core.endpoint import Endpoint
from prorata_core.presenters.jobs import job_json, launch_json
from prorata_core.units import parse_bytes
from prorata_sdk.jobs import Job, JobClient

app = typer.Typer()

JobId = Annotated[str, typer.Argument(metavar="JOB", show_default=False)]
JobIds = Annotated[list[str], typer.Argument(metavar="JOB...", show_default=False)]

_TABLE_JOBS = 50
_PAGE_JOBS = 1_000


@app.command()
@options.blocking
async def jobs(
    job_id: Annotated[str | None, typer.Argument(metavar="[JOB]", show_default=False)] = None,
    state: job_options.States = None,
    role: job_options.InRole = None,
    owner: job_options.Owner = None,
    name: job_options.Named = None,
    limit: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help=f"Default: {_TABLE_JOBS}, or all with --json."),
    ] = None,
    master: options.Master = None,
    as_json: options.Json = False,
) -> None:
    """List jobs, newest first, or show one with its attempts."""
    states = job_options.states(state)
    async with JobClient(Endpoint.find(master)) as client:
        if job_id is not None:
            _show(await client.get(job_id, measure=True), as_json)
            return
        most = limit or (math.inf if as_json else _TABLE_JOBS)
        found: list[Job] = []
        after = None
        while after != "" and len(found) < most:
            size = int(min(most - len(found), _PAGE_JOBS))
            page = await client.list(
                states=states, role=role, owner=owner, name=name, limit=size, after=after
            )
            found += page.jobs
            after = page.next
    if as_json:
        output.print_json([job_json(job) for job in found])
        return
    filtered = states or role or owner or name
    jobs_view.print_table(found, "No job matches." if filtered else "No jobs. Try `prorata run`.")
    if after:
        listed = [word for word, each in job_options.STATES.items() if not states or each in states]
        counts = [f"{n:,} {word}" for word in listed if (n := page.counts[word.upper()])]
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


def _show(job: Job, as_json: bool) -> None:
    if as_json:
        output.print_json(job_json(job) | {"launches": [*map(launch_json, job.launches)]})
    else:
        jobs_view.print_details(job)
