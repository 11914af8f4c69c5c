"""The options of a job. Each is a flag of `prorata run`, a key in a file for `prorata submit`, and
after `prorata.`, a key in the metadata of Ray's Jobs API.

A new option is one field here, with the name that it has in the SDK's `JobOptions`.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from prorata_core.demands import parse_lease
from prorata_core.errors import Invalid, quoted
from prorata_core.resources.quantities import split_items
from prorata_core.units import parse_duration
from prorata_sdk.jobs import JobRequest

Text = str | None
Texts = list[str] | None


def option(metavar: str, help: str, *names: str) -> typer.models.OptionInfo:
    info: typer.models.OptionInfo = typer.Option(*names, metavar=metavar, help=help)
    return info


After = Annotated[Texts, option("JOB", "Start once that job has succeeded. Repeatable.")]
AfterAny = Annotated[Texts, option("JOB", "Start once that job has ended. Repeatable.")]
AfterFailed = Annotated[Texts, option("JOB", "Start only if that job fails. Repeatable.")]


@dataclass(frozen=True)
class JobFlags:
    role: Annotated[
        Text, option("ROLE", "Whose share it runs on. Default: your only role, or *.", "--role")
    ] = None
    name: Annotated[Text, option("NAME", "To know it by in `prorata jobs`.", "--name")] = None
    cpus: Annotated[Text, option("N", "For each replica. Default: its role's, or 1.")] = None
    mem: Annotated[Text, option("SIZE", "Default: its share of a node's memory.")] = None
    gpus: Annotated[Text, option("N", "For each replica. Less than 1 shares a GPU.")] = None
    disk: Annotated[Text, option("SIZE", "For each replica's sandbox.")] = None
    resource: Annotated[Texts, option("NAME:N", "Any other resource. Repeatable.")] = None
    volume: Annotated[Texts, option("ID[:PATH]", "A volume, in the sandbox. Repeatable.")] = None
    replicas: Annotated[
        int | None, option("N", "Copies to run, each told its PRORATA_RANK. Default: 1.")
    ] = None
    max_parallel: Annotated[int | None, option("N", "Run no more replicas at once.")] = None
    gang: Annotated[bool, typer.Option("--gang", help="Start all replicas or none.")] = False
    ray: Annotated[
        bool, typer.Option("--ray", help="Run it once, on a Ray cluster made of the replicas.")
    ] = False
    min_replicas: Annotated[
        int | None, option("N", "With --ray: start with these, and borrow the rest.")
    ] = None
    priority: Annotated[int, option("N", "Within the role, the highest goes first.")] = 0
    preemptible: Annotated[
        bool | None,
        typer.Option(
            "--preemptible/--no-preemptible",
            help="Borrow, and queue again when it is taken back; or never. Default: as its role.",
            show_default=False,
        ),
    ] = None
    booking: Annotated[Text, option("NAME", "Run in this booking, once it starts.")] = None
    after: After = None
    after_any: AfterAny = None
    after_failed: AfterFailed = None
    retries: Annotated[int, option("N", "Run it again this many times if it fails.")] = 0
    time_limit: Annotated[Text, option("DURATION", "For each attempt, as in 1h30m.")] = None
    rerun_after: Annotated[
        Text,
        option("DURATION", "Kill it and run it elsewhere if its node is cut off for this long."),
    ] = None
    constraint: Annotated[
        Texts, option("TEST", "On node labels or hostname: a=x, a!=x, a~regex, a, !a. Repeatable.")
    ] = None
    same: Annotated[Text, option("LABEL", "Keep all replicas within one value of it.")] = None
    spread: Annotated[Text, option("LABEL", "Spread the replicas over its values.")] = None
    env: Annotated[
        Texts, option("NAME[=VALUE]", "With no value, this shell's. Repeatable.", "--env", "-e")
    ] = None
    image: Annotated[Text, option("REF", "Run in this container image.")] = None
    working_dir: Annotated[Path | None, option("DIR", "Run in a copy of this directory.")] = None
    exclude: Annotated[Texts, option("GLOB", "Leave it out of the copy. Repeatable.")] = None
    output: Annotated[
        Texts, option("PATH", "Keep it off the node, for `cp`. Repeatable.", "--output")
    ] = None
    dashboard: Annotated[
        bool | None, typer.Option("--dashboard", help="With --ray: its dashboard, and ray://.")
    ] = None
    service: Annotated[
        bool | None, typer.Option("--service", help="Grant a $PORT, which is found by --name.")
    ] = None
    restart: Annotated[
        Text, option("POLICY", "With `always`, a service that runs until it is killed.")
    ] = None
    health_check: Annotated[Text, option("CHECK", "tcp, http:/PATH or cmd:LINE.")] = None
    health_interval: Annotated[Text, option("DURATION", "Between checks. Default: 10s.")] = None
    health_grace: Annotated[
        Text, option("DURATION", "The time that it has to pass its first check. Default: 10m.")
    ] = None

    def request(self, command: Sequence[str]) -> JobRequest:
        if self.exclude and self.working_dir is None:
            raise Invalid(
                "--exclude leaves files out of --working-dir; add that, or drop --exclude"
            )
        given = {name: value for name, value in vars(self).items() if value is not None}
        amounts = {name: given.pop(name) for name in _RESOURCES if name in given}
        resources = _resources(amounts, given.pop("resource", ()))
        for flag, (name, parse) in _PARSED.items():
            if flag in given:
                given[name] = parse(given.pop(flag))
        return JobRequest(command, resources, **given)


def job_ids(texts: Texts) -> list[str]:
    """Several may share a flag, with commas between."""
    return [each.strip() for text in texts or () for each in text.split(",")]


def _resources(amounts: dict[str, str], others: Sequence[str]) -> dict[str, str]:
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


_RESOURCES = ("cpus", "mem", "gpus", "disk")
# These flags have another name or form in the SDK.
_PARSED: dict[str, tuple[str, Callable[[Any], object]]] = {
    "time_limit": ("time_limit_seconds", parse_duration),
    "rerun_after": ("rerun_after_seconds", parse_lease),
    "constraint": ("constraints", list),
    "output": ("outputs", list),
    "health_interval": ("health_interval_seconds", parse_duration),
    "health_grace": ("health_grace_seconds", parse_duration),
    "env": ("env", lambda texts: dict(map(_variable, texts))),
    "volume": ("volumes", _volumes),
    "after": ("after", job_ids),
    "after_any": ("after_any", job_ids),
    "after_failed": ("after_failed", job_ids),
}
