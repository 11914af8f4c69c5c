"""`prorata run`."""

import asyncio
import difflib
import os
import sys
from collections.abc import Awaitable, Sequence
from pathlib import Path
from typing import Annotated

import typer

from prorata_cli import options, output
from prorata_cli.following import StatusPrinter, print_logs
from prorata_core.endpoint import Endpoint
from prorata_core.errors import Invalid, quoted
from prorata_core.resources.quantities import split_items
from prorata_core.roles import is_within
from prorata_core.units import parse_duration
from prorata_sdk import Operator
from prorata_sdk.jobs import Job, JobClient, LogChunk

app = typer.Typer()

# eng/adds is this much like eng/ads, and team-b is not this much like team-a.
_LIKENESS = 0.85


def _option(metavar: str, help: str, *names: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(*names, metavar=metavar, help=help)
    return option


Text = str | None
Texts = list[str] | None


@app.command(context_settings={"allow_interspersed_args": False})
@options.blocking
async def run(
    command: Annotated[
        list[str],
        typer.Argument(metavar="COMMAND", help="After `--`: a program and its arguments."),
    ],
    role: Annotated[Text, _option("ROLE", "Whose share it runs on. Default: *.", "--role")] = None,
    name: Annotated[Text, _option("NAME", "To know it by in `prorata jobs`.", "--name")] = None,
    cpus: Annotated[Text, _option("N", "For each replica. Default: 1.")] = None,
    mem: Annotated[Text, _option("SIZE", "Default: its share of a node's memory.")] = None,
    gpus: Annotated[Text, _option("N", "For each replica. Less than 1 shares a GPU.")] = None,
    disk: Annotated[Text, _option("SIZE", "For each replica's sandbox.")] = None,
    resource: Annotated[Texts, _option("NAME:N", "Any other resource. Repeatable.")] = None,
    volume: Annotated[Texts, _option("ID[:PATH]", "A volume, in the sandbox. Repeatable.")] = None,
    replicas: Annotated[int, _option("N", "Copies to run, each told its PRORATA_RANK.")] = 1,
    gang: Annotated[bool, typer.Option("--gang", help="Start all replicas or none.")] = False,
    ray: Annotated[
        bool, typer.Option("--ray", help="Run it once, on a Ray cluster made of the replicas.")
    ] = False,
    min_replicas: Annotated[
        int | None, _option("N", "With --ray: start with these, and borrow the rest.")
    ] = None,
    priority: Annotated[int, _option("N", "Within the role, the highest goes first.")] = 0,
    preemptible: Annotated[
        bool | None,
        typer.Option(
            "--preemptible/--no-preemptible",
            help="Borrow, and queue again when it is taken back; or never. Default: as its role.",
            show_default=False,
        ),
    ] = None,
    booking: Annotated[Text, _option("NAME", "Run in this booking, once it starts.")] = None,
    retries: Annotated[int, _option("N", "Run it again this many times if it fails.")] = 0,
    time_limit: Annotated[Text, _option("DURATION", "For each attempt, as in 1h30m.")] = None,
    constraint: Annotated[
        Texts, _option("TEST", "On node labels or hostname: a=x, a!=x, a~regex, a, !a. Repeatable.")
    ] = None,
    same: Annotated[Text, _option("LABEL", "Keep all replicas within one value of it.")] = None,
    spread: Annotated[Text, _option("LABEL", "Spread the replicas over its values.")] = None,
    env: Annotated[
        Texts, _option("NAME[=VALUE]", "With no value, this shell's. Repeatable.", "--env", "-e")
    ] = None,
    working_dir: Annotated[Path | None, _option("DIR", "Run in a copy of this directory.")] = None,
    exclude: Annotated[Texts, _option("GLOB", "Leave it out of the copy. Repeatable.")] = None,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Print the job's id, and do not wait.")
    ] = False,
    master: options.Master = None,
) -> None:
    """Run a command on the cluster, show its output, and exit with its code."""
    if exclude and working_dir is None:
        raise Invalid("--exclude leaves files out of --working-dir; add that, or drop --exclude")
    endpoint = Endpoint.find(master)
    if role and "/" in role:
        await _warn_if_misspelt(endpoint, role)
    async with JobClient(endpoint) as client:
        submitting = client.submit(
            command,
            _resources({"cpus": cpus, "mem": mem, "gpus": gpus, "disk": disk}, resource or ()),
            name=name,
            role=role,
            booking=booking,
            replicas=replicas,
            gang=gang,
            priority=priority,
            preemptible=preemptible,
            retries=retries,
            time_limit_seconds=None if time_limit is None else parse_duration(time_limit),
            constraints=constraint or (),
            same=same,
            spread=spread,
            env=dict(map(_variable, env or ())),
            volumes=_volumes(volume or ()),
            working_dir=working_dir,
            exclude=exclude or (),
            ray=ray,
            min_replicas=min_replicas,
        )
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


def _resources(flags: dict[str, str | None], others: Sequence[str]) -> dict[str, str]:
    amounts = {name: amount for name, amount in flags.items() if amount is not None}
    for name, amount in split_items(";".join(others)):
        if name in amounts:
            raise Invalid(f"{quoted(name)} is given twice; keep one")
        amounts[name] = amount
    return amounts


def _variable(text: str) -> tuple[str, str]:
    name, given, value = text.partition("=")
    if not given and name not in os.environ:
        raise Invalid(f"{quoted(name)} is not set in this shell; write --env NAME=VALUE")
    return name, value if given else os.environ[name]


def _volumes(texts: Sequence[str]) -> dict[str, str]:
    paths = {text.partition(":")[0]: text.partition(":")[2] for text in texts}
    if len(paths) < len(texts):
        raise Invalid("a volume is given twice; keep one")
    return paths
