"""`prorata principal add`, `set`, `list`, `rotate` and `remove`."""

import contextlib
from dataclasses import replace
from typing import Annotated

import typer

from prorata_cli import options, output
from prorata_cli.views import principals as view
from prorata_core import logins
from prorata_core.access import Principal
from prorata_core.endpoint import Endpoint
from prorata_core.errors import Invalid, ProrataError
from prorata_core.home import Home, write_private
from prorata_core.roles import DEFAULT_ROLE
from prorata_sdk import Operator
from prorata_sdk.jobs import JobClient

app = typer.Typer()
group = typer.Typer(help="Add and remove the people and programs that may use the cluster.")
app.add_typer(group, name="principal")

Name = Annotated[str, typer.Argument(metavar="NAME", show_default=False)]
Roles = Annotated[
    list[str] | None,
    typer.Option("--role", metavar="ROLE", help="A subtree that it may use. Repeatable."),
]
IsOperator = Annotated[
    bool | None, typer.Option("--operator/--no-operator", help="Let it do everything.")
]
IsLead = Annotated[
    bool | None,
    typer.Option("--lead/--no-lead", help="Let it manage its subtrees' jobs and sub-roles."),
]
User = Annotated[
    str | None, typer.Option("--user", metavar="USER", help="The Unix user that its tasks run as.")
]


@group.command()
@options.blocking
async def add(
    name: Name,
    roles: Roles = None,
    is_operator: IsOperator = None,
    lead: IsLead = None,
    user: User = None,
    reuse: Annotated[
        bool, typer.Option("--reuse", help="Take a removed principal's name, and what it owned.")
    ] = False,
    master: options.Master = None,
) -> None:
    """Add a principal, and print its token. The token is shown only this once."""
    async with Operator(Endpoint.find(master)) as operator:
        token = await operator.add_principal(
            name, *roles or (), operator=bool(is_operator), lead=bool(lead), user=user, reuse=reuse
        )
        output.say(token)
        if user:
            view.warn_of_ignored_users([name], (await operator.agents()).agents)
    if not (roles or is_operator):
        output.warn(f"{name} has no role to run in; see `prorata principal set --help`")


@group.command("set")
@options.blocking
async def set_principal(
    name: Name,
    roles: Roles = None,
    is_operator: IsOperator = None,
    lead: IsLead = None,
    user: User = None,
    master: options.Master = None,
) -> None:
    """Change a principal's rights, and keep its token. Name every role that it should have."""
    if (roles, is_operator, lead, user) == (None,) * 4:
        raise Invalid(f"nothing to set on {name}; give --role, --lead, --operator or --user")
    async with Operator(Endpoint.find(master)) as operator:
        await operator.set_principal(name, roles=roles, operator=is_operator, lead=lead, user=user)
        output.say(f"Set {name}")
        if user:
            view.warn_of_ignored_users([name], (await operator.agents()).agents)


@group.command("list")
@options.blocking
async def list_principals(
    everyone: Annotated[bool, typer.Option("--all", help="Also those that were removed.")] = False,
    master: options.Master = None,
    as_json: options.Json = False,
) -> None:
    """List the principals. `admin` and `agent` are built in, and not listed."""
    async with Operator(Endpoint.find(master)) as operator:
        accounts = await operator.principals()
    accounts = [each for each in accounts if everyone or not each.HasField("removed_at")]
    if as_json:
        output.print_json([view.account_json(each) for each in accounts])
    else:
        view.show_accounts(accounts)


@group.command()
@options.blocking
async def rotate(name: Name, master: options.Master = None) -> None:
    """Print a new token. The old one stops working at once, and jobs go on."""
    endpoint = Endpoint.find(master)
    async with Operator(endpoint) as operator:
        is_own = (await operator.principal()).name == name
        token = await operator.rotate_token(name)
    output.say(token)
    home = Home.find()
    saved = logins.load(home)
    if is_own and any(each.token == endpoint.token for each in saved):
        renewed = [replace(e, token=token) if e.token == endpoint.token else e for e in saved]
        logins.save(home, renewed)
    is_local = home.address_file.exists() and endpoint.address in home.address_file.read_text()
    if is_local and (home.tokens / name).exists():
        write_private(home.tokens / name, token + "\n")


@group.command()
@options.blocking
async def remove(name: Name, master: options.Master = None) -> None:
    """Remove a principal. Its tokens stop working at once. No more of its jobs start.

    Those that run go on, until `prorata kill --owner NAME`.
    """
    endpoint = Endpoint.find(master)
    async with Operator(endpoint) as operator:
        await operator.remove_principal(name)
    output.say(f"Removed {name}")
    # The removal stands even if the queue is away.
    with contextlib.suppress(ProrataError):
        async with JobClient(endpoint, patience_seconds=0) as client:
            counts = (await client.list(owner=name, limit=1)).counts
        running, held = counts["RUNNING"], counts["WAITING"] + counts["SCHEDULED"]
        if running or held:
            output.warn(
                f"{name} leaves {output.count(running, 'job')} running, and {held} held; "
                f"end them with `prorata kill --owner {name}`"
            )


async def own_role(master: str | None) -> str:
    """The role for a command that names none: a principal with one role need not name it."""
    async with Operator(Endpoint.find(master)) as operator:
        role = Principal.from_wire(await operator.principal()).default_role
    if role == DEFAULT_ROLE:
        raise Invalid("say which role with --role")
    return role
