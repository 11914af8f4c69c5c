"""`prorata run`."""

import difflib
from typing import Annotated

import typer

import prorata_sdk
from prorata_cli import job_options, options, output
from prorata_cli.following import run_attached
from prorata_cli.job_options import takes_fields
from prorata_cli.views.pipelines import print_new_schedule
from prorata_core.endpoint import Endpoint
from prorata_core.roles import is_within
from prorata_jobs.options.flags import JobFlags
from prorata_sdk.jobs import JobClient

app = typer.Typer()

# eng/adds is this much like eng/ads, and team-b is not this much like team-a.
_LIKENESS = 0.85


@app.command(context_settings={"allow_interspersed_args": False})
@takes_fields
@options.blocking
async def run(
    command: Annotated[
        list[str],
        typer.Argument(metavar="COMMAND", help="After `--`: a program and its arguments."),
    ],
    flags: JobFlags,
    schedule: job_options.Schedule = None,
    time_zone: job_options.TimeZone = None,
    detach: job_options.Detach = False,
    master: options.Master = None,
) -> None:
    """Run a command on the cluster, show its output, and exit with its code."""
    job = flags.request(command)
    time_zone = job_options.zone_for(schedule, time_zone)
    endpoint = Endpoint.find(master)
    if flags.role and "/" in flags.role:
        await _warn_if_misspelt(endpoint, flags.role)
    async with JobClient(endpoint) as client:
        if schedule is not None:
            [made] = await client.submit_all([job], schedule=schedule, time_zone=time_zone)
            print_new_schedule(made)
            return
        submitting = client.submit_request(job)
        if detach:
            output.say((await submitting).id)
        else:
            raise typer.Exit(await run_attached(client, submitting))


async def _warn_if_misspelt(endpoint: Endpoint, role: str) -> None:
    """The queue refuses an unknown top-level role. Below one, any name is a role."""
    async with prorata_sdk.Operator(endpoint) as operator:
        roles = (await operator.roles()).roles
    top = role.partition("/")[0]
    known = [each.config.role for each in roles if each.is_set and is_within(each.config.role, top)]
    if any(is_within(other, role) for other in known):
        return
    others = [other for other in known if not is_within(role, other)]
    for close in difflib.get_close_matches(role, others, n=1, cutoff=_LIKENESS):
        output.warn(f"the role {role} has no settings; did you mean {close}?")
