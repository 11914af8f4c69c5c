"""Roles and the headroom that their guarantees need."""

import difflib
from collections.abc import Iterator

from prorata_cli import output
from prorata_core.resources.messages import amounts_from_wire
from prorata_core.units import format_duration
from prorata_core.wire.common_pb2 import Quantities
from prorata_core.wire.master_pb2 import Response, RoleConfig

Tree = Response.GetRoleTree


def show(tree: Tree) -> None:
    columns = ["role", "weight", "share", "due", "guarantee", "limit", "consumed", "need", "flags"]
    rows = [
        [
            # A role is indented under its parent, and named in full so that grep finds all of it.
            "  " * role.config.role.count("/") + role.config.role,
            f"{role.config.weight:g}",
            output.percent(role.share),
            output.percent(role.due),
            *map(_text, (role.guarantee, role.config.limit, role.consumed, role.need)),
            ", ".join(_flags(role.config, role.bursts)),
        ]
        for role in tree.roles
    ]
    output.table(columns, rows, "No roles yet; add one with `prorata role set NAME --weight 2`")
    output.say()
    output.fields(
        {
            "Total": _text(tree.total),
            "Required headroom": _text(tree.required_headroom),
            "Available headroom": _text(tree.available_headroom),
        }
    )
    warn_of_problems(tree)


def warn_of_problems(tree: Tree) -> None:
    present = list(tree.total.amounts)
    for config in (role.config for role in tree.roles):
        for name in sorted({*config.guarantee.amounts, *config.limit.amounts} - {*present}):
            # A cluster may lack GPUs for now, but a limit on `cpu` holds nothing back.
            close = difflib.get_close_matches(name.lower(), present, n=1, cutoff=0.66)
            if close and name not in ("cpus", "gpus"):
                output.warn(
                    f"{config.role} has quota on {name}, which no agent has; is it {close[0]}?"
                )
    if shortfall := _text(tree.shortfall):
        output.warn(f"the guarantees exceed the cluster by {shortfall}; add nodes, or lower them")


def describe(config: RoleConfig) -> str:
    """`eng: weight 3, guarantee cpus:90`."""
    parts = [f"weight {config.weight:g}"]
    for name, amounts in (("guarantee", config.guarantee), ("limit", config.limit)):
        parts += [f"{name} {_text(amounts)}"] if amounts.amounts else []
    return f"{config.role}: {', '.join([*parts, *_flags(config, config.burst_revocable)])}"


def _flags(config: RoleConfig, bursts: bool) -> Iterator[str]:
    if bursts or config.HasField("burst_revocable"):
        yield "burst revocable" if bursts else "burst firm"
    for name, seconds in (
        ("min run time", config.min_run_seconds),
        ("usage half-life", config.usage_half_life_seconds),
        ("default time limit", config.default_time_limit_seconds),
        ("max time limit", config.max_time_limit_seconds),
    ):
        if seconds:
            yield f"{name} {format_duration(seconds)}"
    if config.job_defaults.amounts:
        yield f"job defaults {_text(config.job_defaults)}"
    if config.bookable:
        yield "bookable"
    if config.on_expiry == RoleConfig.KILL:
        yield "on expiry kill"


def _text(amounts: Quantities) -> str:
    return output.amounts(amounts_from_wire(amounts.amounts))
