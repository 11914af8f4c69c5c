"""`prorata submit`, `rerun` and `schedules`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from prorata_cli import job_options, options, output
from prorata_cli.following import run_attached
from prorata_cli.views import pipelines as pipelines_view
from prorata_core.endpoint import Endpoint
from prorata_core.presenters.jobs import job_json
from prorata_jobs.options.flags import After, AfterAny, AfterFailed, job_ids
from prorata_sdk.jobs import JobClient

app = typer.Typer()


@app.command()
@options.blocking
async def submit(
    file: Annotated[Path, typer.Argument(metavar="FILE", show_default=False)],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Say when each would start, and change nothing.")
    ] = False,
    schedule: job_options.Schedule = None,
    time_zone: job_options.TimeZone = None,
    master: options.Master = None,
    as_json: options.Json = False,
) -> None:
    """Queue the jobs of a YAML file, all or none, and print their ids."""
    from prorata_cli.job_file import read_job_file  # Only this command needs YAML.

    read = read_job_file(file)
    schedule = read.schedule if schedule is None else schedule
    time_zone = job_options.zone_for(schedule, time_zone or read.time_zone)
    async with JobClient(Endpoint.find(master)) as client:
        jobs = await client.submit_all(
            read.jobs,
            schedule=schedule,
            time_zone=time_zone,
            name=read.name or (file.stem if len(read.jobs) > 1 else None),
            dry_run=dry_run,
        )
    if as_json:
        output.print_json([job_json(job) for job in jobs])
    elif dry_run:
        pipelines_view.print_forecast(jobs)
    elif schedule is not None:
        pipelines_view.print_new_schedule(jobs[0])
    elif sys.stdout.isatty():
        pipelines_view.print_submitted(jobs)
    else:
        for job in jobs:
            output.say(job.id)


@app.command()
@options.blocking
async def rerun(
    job_id: Annotated[str, typer.Argument(metavar="JOB", show_default=False)],
    failed: Annotated[
        bool, typer.Option("--failed", help="Only the replicas that did not succeed.")
    ] = False,
    after: After = None,
    after_any: AfterAny = None,
    after_failed: AfterFailed = None,
    detach: job_options.Detach = False,
    master: options.Master = None,
) -> None:
    """Run a job that has ended again, as a new job, and follow it as `run` does."""
    async with JobClient(Endpoint.find(master)) as client:
        submitting = client.rerun(
            job_id,
            failed=failed,
            after=job_ids(after),
            after_any=job_ids(after_any),
            after_failed=job_ids(after_failed),
        )
        if detach:
            output.say((await submitting).id)
        else:
            raise typer.Exit(await run_attached(client, submitting))


@app.command()
@options.blocking
async def schedules(master: options.Master = None, as_json: options.Json = False) -> None:
    """List the schedules. `hold` pauses one, and `kill` ends it."""
    async with JobClient(Endpoint.find(master)) as client:
        found = await client.schedules()
    if as_json:
        output.print_json([job_json(job) for job in found])
    else:
        pipelines_view.print_schedules(found)
