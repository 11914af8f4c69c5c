"""`prorata up`."""

from typing import TYPE_CHECKING, Annotated

import typer

from prorata_cli import options, output
from prorata_core import logins
from prorata_core.errors import Invalid
from prorata_core.home import Home

if TYPE_CHECKING:
    from prorata_cli.views.status import Status
    from prorata_cluster.launch import Outcome

app = typer.Typer()


@app.command()
def up(
    config: options.Config = None,
    nodes: Annotated[
        int | None, typer.Option(metavar="N", help="Start N Ray nodes on this machine. Default: 1.")
    ] = None,
    resources: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="What each node offers, such as 'cpus:4;mem:4096'."),
    ] = None,
    ray_address: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Deploy onto this running Ray, from its head node."),
    ] = None,
    bind: Annotated[
        str | None,
        typer.Option(metavar="HOST", help="Where the master listens, in place of the file's bind."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Start a cluster, or apply changed settings and a new version to the running one."""
    from prorata_cluster import launch, machine
    from prorata_cluster.request import Request
    from prorata_core.settings import load_settings, parse_settings

    if nodes is not None and ray_address:
        raise Invalid("--nodes starts a new Ray and --ray-address names a running one; drop one")
    if nodes is not None and not 1 <= nodes <= machine.MOST_NODES:
        raise Invalid(f"--nodes is {nodes}; use a number from 1 to {machine.MOST_NODES}")
    named, config = config, options.settings_file(config)
    settings = load_settings(config) if config else parse_settings({})
    if bind is not None:
        settings = settings.bound_to(parse_settings({"bind": bind}).bind)
    options.clean_up_on_termination()
    request = Request(config, settings, nodes, resources, ray_address, bind)
    outcome = launch.bring_up(Home.find(), request)
    if config and not named:
        output.note(f"Settings are from {config.absolute()}")
    _report(outcome, as_json)


@options.blocking
async def _report(outcome: "Outcome", as_json: bool) -> None:
    from prorata_cli.views import principals, roles
    from prorata_cli.views.status import Status
    from prorata_core.presenters.cluster import config_json
    from prorata_sdk import Operator

    async with Operator(outcome.endpoint) as operator:
        status = await Status.read(operator, outcome.record)
    if as_json:
        changes = {
            "started": outcome.started,
            "changed_roles": [config_json(role) for role in outcome.roles.changed],
            "changed_principals": list(outcome.principals.changes),
            "changed_settings": list(outcome.changed),
            "upgraded_from": outcome.earlier_version,
        }
        output.print_json(status.to_json() | changes)
    else:
        if outcome.earlier_version:
            version = status.master.master_info.version
            output.say(f"Upgraded from {outcome.earlier_version} to {version}")
        if outcome.changed:
            output.say("Changed ", ", ".join(outcome.changed))
        for role in outcome.roles.changed:
            output.say("Set ", roles.describe(role))
        for change in outcome.principals.changes:
            output.say("The ", change)
        is_new = outcome.started or outcome.changed or outcome.earlier_version
        output.say(
            output.Styled("prorata is up" if is_new else "prorata is already up", "green"),
            f" at {status.address}, with {_count_agents(status, outcome)}: ",
            output.amounts(status.total),
        )
    for problem in (*outcome.principals.warnings, *status.master.problems):
        output.warn(problem)
    roles.warn_of_problems(status.tree)
    principals.warn_of_ignored_users(status.with_unix_user, status.agents)
    if (saved := logins.load(Home.find())) and not saved[0].covers(outcome.endpoint.address):
        output.warn(f"commands go to {saved[0].address} until you run `prorata logout`")


def _count_agents(status: "Status", outcome: "Outcome") -> str:
    """Such as `3 agents`, or `1 of 3 agents` while some have not connected."""
    from prorata_cluster.controller.core import CONNECTED_STATES

    connected = sum(agent.state in CONNECTED_STATES for agent in status.agents)
    expected = max(len(status.agents), connected + len(outcome.absent))
    whole = output.count(expected, "agent")
    return whole if connected == expected else f"{connected} of {whole}"
