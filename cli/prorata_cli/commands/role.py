"""`prorata role set` and `prorata role reset`."""

import math
from typing import Annotated, Literal

import typer

from prorata_cli import options, output
from prorata_cli.views import roles as view
from prorata_core.endpoint import Endpoint
from prorata_core.errors import Invalid
from prorata_core.presenters.cluster import config_json
from prorata_core.resources.messages import quantities_to_wire
from prorata_core.resources.quantities import parse_amounts
from prorata_core.roles import check_role
from prorata_core.units import parse_duration
from prorata_core.wire.common_pb2 import Quantities
from prorata_core.wire.master_pb2 import Response, RoleConfig
from prorata_sdk import Operator

app = typer.Typer()
group = typer.Typer(help="Change a role's weight and quota.")
app.add_typer(group, name="role")

Role = Annotated[str, typer.Argument(metavar="ROLE", help="A path, such as eng/ads.")]


@group.command("set")
@options.blocking
async def set_role(
    role: Role,
    weight: Annotated[
        float | None, typer.Option(metavar="N", help="Its part beside its siblings'.")
    ] = None,
    guarantee: Annotated[
        list[str] | None,
        typer.Option(metavar="AMOUNTS", help="Kept free for it: 'cpus:50;mem:64GiB', or none."),
    ] = None,
    limit: Annotated[
        list[str] | None,
        typer.Option(metavar="AMOUNTS", help="The most that it may hold, or none."),
    ] = None,
    burst: Annotated[
        Literal["firm", "revocable"] | None,
        typer.Option(help="What it gets above its guarantee."),
    ] = None,
    min_run_time: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Before borrowed work is preempted, or none."),
    ] = None,
    default_time_limit: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="For jobs that state no limit, or none."),
    ] = None,
    max_time_limit: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="The most that a job may state, or none."),
    ] = None,
    job_defaults: Annotated[
        list[str] | None,
        typer.Option(metavar="AMOUNTS", help="For jobs that state no size, or none."),
    ] = None,
    usage_half_life: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Past use lowers its weight and fades, or none."),
    ] = None,
    bookable: Annotated[
        bool | None, typer.Option("--bookable/--no-bookable", help="Let its guarantee be booked.")
    ] = None,
    on_expiry: Annotated[
        Literal["revocable", "kill"] | None,
        typer.Option(help="What becomes of tasks when their booking ends."),
    ] = None,
    master: options.Master = None,
    as_json: options.Json = False,
) -> None:
    """Set the given options of a role, and keep its others.

    A guarantee or a limit is replaced whole, so name every resource that it should cover.
    """
    if weight is not None and not 0 < weight < math.inf:
        raise Invalid(f"--weight is {weight:g}; use a number above 0")
    config = RoleConfig(
        role=check_role(role),
        weight=weight,
        guarantee=_amounts(guarantee),
        limit=_amounts(limit),
        burst_revocable=None if burst is None else burst == "revocable",
        min_run_seconds=_seconds(min_run_time),
        default_time_limit_seconds=_seconds(default_time_limit),
        max_time_limit_seconds=_seconds(max_time_limit),
        job_defaults=_amounts(job_defaults),
        usage_half_life_seconds=_seconds(usage_half_life),
        bookable=bookable,
        on_expiry=RoleConfig.OnExpiry.Value(on_expiry.upper()) if on_expiry else None,
    )
    if config == RoleConfig(role=role):
        raise Invalid(f"nothing to set on {role}; give --weight, --guarantee or --limit")
    async with Operator(Endpoint.find(master)) as operator:
        await _report(operator, role, await operator.update_roles(config), as_json)


@group.command()
@options.blocking
async def reset(role: Role, master: options.Master = None, as_json: options.Json = False) -> None:
    """Clear all of a role's settings: weight 1, no guarantee, no limit."""
    check_role(role)
    async with Operator(Endpoint.find(master)) as operator:
        await _report(operator, role, await operator.reset_role(role), as_json)


def _amounts(typed: list[str] | None) -> Quantities | None:
    """The option may be repeated, one resource at a time."""
    if not typed:
        return None
    text = ";".join(typed)
    return quantities_to_wire({} if text.strip().lower() == "none" else parse_amounts(text))


def _seconds(typed: str | None) -> float | None:
    if typed is None:
        return None
    return 0 if typed.strip().lower() == "none" else parse_duration(typed)


async def _report(
    operator: Operator, role: str, answer: Response.UpdateRoles, as_json: bool
) -> None:
    tree = await operator.roles()
    if as_json:
        changed = [config_json(config) for config in answer.changed]
        output.print_json({"changed": changed, "warnings": list(answer.warnings)})
    elif answer.changed:
        output.say("Set ", view.describe(answer.changed[0]))
    else:
        output.say(f"{role} is that way already")
    view.warn_of_problems(tree)
