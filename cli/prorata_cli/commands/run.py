"""`prorata run`."""

import asyncio
import difflib
import sys
from collections.abc import Awaitable
from typing import Annotated

import typer

from prorata_cli import options, output
from prorata_cli.following import StatusPrinter, print_logs
from prorata_cli.job_options import JobFlags, takes_job_flags
from prorata_core.endpoint import Endpoint
from prorata_core.roles import is_within
from prorata_sdk import Operator
from prorata_sdk.jobs import Job, JobClient, LogChunk

app = typer.Typer()

# eng/adds is this much like eng/ads, and team-b is not this much like team-a.
_LIKENESS = 0.85


@app.command(context_settings={"allow_interspersed_args": False})
@takes_job_flags
@options.blocking
async def run(
    command: Annotated[
        list[str],
        typer.Argument(metavar="COMMAND", help="After `--`: a program and its arguments."),
    ],
    flags: JobFlags,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Print the job's id, and do not wait.")
    ] = False,
    master: options.Master = None,
) -> None:
    """Run a command on the cluster, show its output, and exit with its code."""
    job = flags.request(command)
    endpoint = Endpoint.find(master)
    if flags.role and "/" in flags.role:
        await _warn_if_misspelt(endpoint, flags.role)
    async with JobClient(endpoint) as client:
        submitting = client.submit_request(job)
        if detach:
            output.say((await submitting).id)
        else:
            raise typer.Exit(await _run_attached(client, submitting))


async def _warn_if_misspelt(endpoint: Endpoint, role: str) -> None:
    """The queue refuses an unknown top-level role. Below one, any name is a role."""
    async with Operator(endpoint) as operator:
        roles = (await operator.roles()).roles
    top = role.partition("/")[0]
    known = [each.config.role for each in roles if each.is_set and is_within(each.config.role, top)]
    if any(is_within(other, role) for other in known):
        return
    others = [other for other in known if not is_within(role, other)]
    for close in difflib.get_close_matches(role, others, n=1, cutoff=_LIKENESS):
        output.warn(f"the role {role} has no settings; did you mean {close}?")


async def _run_attached(client: JobClient, submitting: Awaitable[Job]) -> int:
    # Shielded, so that a job which Ctrl-C catches on its way is known, and stopped too.
    submitted = asyncio.ensure_future(submitting)
    following = asyncio.create_task(_follow(client, submitted))
    try:
        return await asyncio.shield(following)
    except asyncio.CancelledError:
        await asyncio.wait([submitted], timeout=2)
        if submitted.done() and not submitted.exception():
            job_id = submitted.result().id
            await client.kill(job_id)
            if not following.done():
                output.note(f"stopping job {job_id}; press Ctrl-C again not to wait for that")
            await asyncio.wait([following])
        raise
    except BrokenPipeError:
        await client.kill(submitted.result().id)  # as SIGPIPE would end a local command
        raise
    finally:
        following.cancel()
        await asyncio.gather(following, return_exceptions=True)


async def _follow(client: JobClient, submitted: Awaitable[Job]) -> int:
    job = await submitted
    printer = StatusPrinter()
    watching = asyncio.create_task(printer.follow(client, job.id))
    try:
        gaps = await print_logs(client, job, follow=True)
        job = await watching
    finally:
        watching.cancel()
    printer.conclude(job)
    # A script that goes on after `prorata run ... > data` must not take a part for the whole.
    cut = any(gap.stream == LogChunk.STDOUT and gap.data for gap in gaps)
    return job.exit_code or int(cut and not sys.stdout.isatty())
