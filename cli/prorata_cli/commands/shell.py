"""`prorata shell`, `exec`, `cp`, `forward` and `service`."""

import asyncio
import signal
import socket
from typing import Annotated

import typer

from prorata_cli import options, output, terminal
from prorata_cli.following import StatusPrinter
from prorata_cli.job_options import takes_fields
from prorata_core.endpoint import Endpoint
from prorata_core.errors import Invalid, Unavailable, quoted
from prorata_core.tunnel import running
from prorata_jobs.options.flags import JobFlags
from prorata_sdk.jobs import JobClient

app = typer.Typer()

JobName = Annotated[str, typer.Argument(metavar="JOB", help="Its id or, until it ends, its name.")]
Replica = Annotated[int | None, typer.Option(metavar="RANK", help="Default: 0.")]
Tty = Annotated[
    bool | None,
    typer.Option(
        "--tty/--no-tty",
        "-t/-T",
        help="Give it a terminal. Default: if this has one.",
        show_default=False,
    ),
]

_USUAL_PORTS = {"dashboard": 8265, "ray": 10_001}


@app.command(context_settings={"allow_interspersed_args": False})
@takes_fields
@options.blocking
async def shell(
    flags: JobFlags,
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[COMMAND]", help="Default: bash, or sh.")
    ] = None,
    tty: Tty = None,
    master: options.Master = None,
) -> None:
    """Open a terminal on the cluster, with the options of `run`. The job ends with it."""
    request, window = flags.request(command or []), terminal.window(tty)
    _cancel_on_termination()
    async with JobClient(Endpoint.find(master)) as client, client.interactive(request) as job:
        async with running(StatusPrinter().follow(client, job.id)):
            await client.wait_until_running(job.id)
        restarts = (await client.get(job.id)).restarts
        if window:
            output.note(f"job {job.id} has started, and ends with this shell")
        env = terminal.variables(bool(window))
        async with client.shell_in(job, command or [], env=env, terminal=window) as process:
            code = await terminal.attach(process, has_terminal=bool(window))
        job = await client.get(job.id)
    # A shell that is ended from outside, as at its time limit, would otherwise just vanish.
    if job.ended_at:
        StatusPrinter().conclude(job)
    elif job.restarts > restarts:
        output.note(f"job {job.id} ended: {job.restart_reason}")
    raise typer.Exit(job.exit_code if job.ended_at else code)


@app.command("exec")
@options.blocking
async def exec_command(
    job: JobName,
    command: Annotated[
        list[str],
        typer.Argument(metavar="COMMAND", help="After `--`: a program and its arguments."),
    ],
    replica: Replica = None,
    tty: Tty = None,
    master: options.Master = None,
) -> None:
    """Run a command inside a running replica, and exit with its code."""
    window = terminal.window(tty)
    env = terminal.variables(bool(window))
    _cancel_on_termination()
    async with (
        JobClient(Endpoint.find(master)) as client,
        client.exec(job, command, rank=replica, env=env, terminal=window) as process,
    ):
        code = await terminal.attach(process, has_terminal=bool(window))
    raise typer.Exit(code)


@app.command()
@options.blocking
async def cp(
    source: Annotated[str, typer.Argument(metavar="JOB:PATH", help="A path in the sandbox.")],
    destination: Annotated[str, typer.Argument(metavar="DEST", help="A path on this machine.")],
    replica: Replica = None,
    checkpoint: Annotated[
        bool, typer.Option("--checkpoint", help="PATH is in the checkpoint that was last kept.")
    ] = False,
    master: options.Master = None,
) -> None:
    """Fetch a file or a directory from a job, also after its end."""
    job, colon, path = source.partition(":")
    if not colon:
        raise Invalid(
            f"{quoted(source)} names no job; write JOB:PATH, as in 7:out. "
            "To send files, use --working-dir"
        )
    _cancel_on_termination()
    async with JobClient(Endpoint.find(master)) as client:
        await client.copy(job, path, destination, rank=replica, checkpoint=checkpoint)


@app.command()
@options.blocking
async def forward(
    job: JobName,
    port: Annotated[
        str,
        typer.Argument(metavar="[[LOCAL:]PORT]", help="A number, service, dashboard or ray."),
    ] = "service",
    replica: Annotated[
        int | None, typer.Option(metavar="RANK", help="Default: the first that is ready.")
    ] = None,
    master: options.Master = None,
) -> None:
    """Reach a job's port at 127.0.0.1, until Ctrl-C. It prints the address to use."""
    local, colon, port = port.rpartition(":")
    if colon and not (local.isdecimal() and len(local) < 6 and int(local) < 2**16):
        raise Invalid(f"{quoted(local)} is not a port; use 1 to 65535, or 0 for any")
    async with JobClient(Endpoint.find(master)) as client:
        local_port = int(local) if colon else _free_or_any(port)
        async with client.forward(
            job, port, local_port=local_port, rank=replica, on_problem=output.warn
        ) as listening:
            print(f"127.0.0.1:{listening}", flush=True)
            output.note(f"this leads to port {port} of job {job}; press Ctrl-C to stop")
            if port in ("dashboard", "ray", "8265", "10001"):
                output.note(f"for Ray's token: prorata exec {job} -- printenv RAY_AUTH_TOKEN")
            await asyncio.Future()


@app.command()
@options.blocking
async def service(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The job's name, or its id.")],
    wait: Annotated[bool, typer.Option("--wait", help="Wait until a replica is ready.")] = False,
    master: options.Master = None,
) -> None:
    """Print the address of each ready replica of a service."""
    async with JobClient(Endpoint.find(master)) as client:
        while not (addresses := await client.find_service(name)):
            if not wait:
                raise Unavailable(f"no replica of {quoted(name)} is ready; add --wait")
            await asyncio.sleep(0.5)
    for address in addresses:
        output.say(address)


def _free_or_any(port: str) -> int:
    """The same number here, unless it is taken, as it is by the job itself on a local cluster."""
    try:
        with socket.create_server(("127.0.0.1", _USUAL_PORTS.get(port) or int(port))) as trial:
            return int(trial.getsockname()[1])
    except (OSError, ValueError, OverflowError):
        return 0


def _cancel_on_termination() -> None:
    """As Ctrl-C does, so that the terminal is put back, and the job or the copy cleared away."""
    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))
