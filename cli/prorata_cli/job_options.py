"""The options of a job. Each is a flag of `prorata run`, and a key in a file for `prorata submit`.

A new option is one field here, with the name that it has in the SDK's `JobOptions`.
"""

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from prorata_cli.times import local_zone_name
from prorata_core.demands import parse_lease
from prorata_core.errors import Invalid, quoted
from prorata_core.resources.quantities import split_items
from prorata_core.units import parse_duration
from prorata_sdk.jobs import JobRequest, State

STATES = {name.lower(): state for name, state in State.items() if state != State.UNKNOWN}

Text = str | None
Texts = list[str] | None


def _option(metavar: str, help: str, *names: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(*names, metavar=metavar, help=help)
    return option


After = Annotated[Texts, _option("JOB", "Start once that job has succeeded. Repeatable.")]
AfterAny = Annotated[Texts, _option("JOB", "Start once that job has ended. Repeatable.")]
AfterFailed = Annotated[Texts, _option("JOB", "Start only if that job fails. Repeatable.")]
Schedule = Annotated[Text, _option("CRON", "Submit it at these times, as in '30 2 * * *'.")]
TimeZone = Annotated[Text, _option("ZONE", "Of --schedule. Default: this machine's.")]
Detach = Annotated[
    bool, typer.Option("--detach", "-d", help="Print the job's id, and do not wait.")
]

# These select jobs.
States = Annotated[Texts, _option("STATE", f"{', '.join(STATES)}. Repeatable.", "--state")]
InRole = Annotated[Text, _option("ROLE", "Only in this role's subtree.", "--role")]
Owner = Annotated[Text, _option("PRINCIPAL", "Only theirs.")]
Named = Annotated[Text, _option("NAME", "Only those with this name.", "--name")]


@dataclass(frozen=True)
class JobFlags:
    role: Annotated[
        Text, _option("ROLE", "Whose share it runs on. Default: your only role, or *.", "--role")
    ] = None
    name: Annotated[Text, _option("NAME", "To know it by in `prorata jobs`.", "--name")] = None
    cpus: Annotated[Text, _option("N", "For each replica. Default: 1.")] = None
    mem: Annotated[Text, _option("SIZE", "Default: its share of a node's memory.")] = None
    gpus: Annotated[Text, _option("N", "For each replica. Less than 1 shares a GPU.")] = None
    disk: Annotated[Text, _option("SIZE", "For each replica's sandbox.")] = None
    resource: Annotated[Texts, _option("NAME:N", "Any other resource. Repeatable.")] = None
    volume: Annotated[Texts, _option("ID[:PATH]", "A volume, in the sandbox. Repeatable.")] = None
    replicas: Annotated[int, _option("N", "Copies to run, each told its PRORATA_RANK.")] = 1
    max_parallel: Annotated[int | None, _option("N", "Run no more replicas at once.")] = None
    gang: Annotated[bool, typer.Option("--gang", help="Start all replicas or none.")] = False
    ray: Annotated[
        bool, typer.Option("--ray", help="Run it once, on a Ray cluster made of the replicas.")
    ] = False
    min_replicas: Annotated[
        int | None, _option("N", "With --ray: start with these, and borrow the rest.")
    ] = None
    priority: Annotated[int, _option("N", "Within the role, the highest goes first.")] = 0
    preemptible: Annotated[
        bool | None,
        typer.Option(
            "--preemptible/--no-preemptible",
            help="Borrow, and queue again when it is taken back; or never. Default: as its role.",
            show_default=False,
        ),
    ] = None
    booking: Annotated[Text, _option("NAME", "Run in this booking, once it starts.")] = None
    after: After = None
    after_any: AfterAny = None
    after_failed: AfterFailed = None
    retries: Annotated[int, _option("N", "Run it again this many times if it fails.")] = 0
    time_limit: Annotated[Text, _option("DURATION", "For each attempt, as in 1h30m.")] = None
    rerun_after: Annotated[
        Text,
        _option("DURATION", "Kill it and run it elsewhere if its node is cut off for this long."),
    ] = None
    constraint: Annotated[
        Texts, _option("TEST", "On node labels or hostname: a=x, a!=x, a~regex, a, !a. Repeatable.")
    ] = None
    same: Annotated[Text, _option("LABEL", "Keep all replicas within one value of it.")] = None
    spread: Annotated[Text, _option("LABEL", "Spread the replicas over its values.")] = None
    env: Annotated[
        Texts, _option("NAME[=VALUE]", "With no value, this shell's. Repeatable.", "--env", "-e")
    ] = None
    image: Annotated[Text, _option("REF", "Run in this container image.")] = None
    working_dir: Annotated[Path | None, _option("DIR", "Run in a copy of this directory.")] = None
    exclude: Annotated[Texts, _option("GLOB", "Leave it out of the copy. Repeatable.")] = None
    output: Annotated[
        Texts, _option("PATH", "Keep it off the node, for `cp`. Repeatable.", "--output")
    ] = None
    dashboard: Annotated[
        bool | None, typer.Option("--dashboard", help="With --ray: its dashboard, and ray://.")
    ] = None
    service: Annotated[
        bool | None, typer.Option("--service", help="Grant a $PORT, which is found by --name.")
    ] = None
    restart: Annotated[
        Text, _option("POLICY", "With `always`, a service that runs until it is killed.")
    ] = None
    health_check: Annotated[Text, _option("CHECK", "tcp, http:/PATH or cmd:LINE.")] = None
    health_interval: Annotated[Text, _option("DURATION", "Between checks. Default: 10s.")] = None
    health_grace: Annotated[
        Text, _option("DURATION", "The time that it has to pass its first check. Default: 10m.")
    ] = None

    def request(self, command: Sequence[str]) -> JobRequest:
        if self.exclude and self.working_dir is None:
            raise Invalid(
                "--exclude leaves files out of --working-dir; add that, or drop --exclude"
            )
        given = {name: value for name, value in vars(self).items() if value is not None}
        amounts = {name: given.pop(name) for name in _RESOURCES if name in given}
        resources = _resources(amounts, given.pop("resource", ()))
        for flag, (option, parse) in _PARSED.items():
            if flag in given:
                given[option] = parse(given.pop(flag))
        return JobRequest(command, resources, **given)


def takes_fields(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of a dataclass, in the place of the parameter that has its type."""
    own = inspect.signature(command).parameters.values()
    [group] = [parameter for parameter in own if is_dataclass(parameter.annotation)]
    members = inspect.signature(group.annotation).parameters

    @functools.wraps(command)
    def run(**given: Any) -> None:
        values = {name: given.pop(name) for name in members}
        command(**given, **{group.name: group.annotation(**values)})

    parameters = [x for each in own for x in (members.values() if each is group else [each])]
    run.__dict__["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def zone_for(schedule: Text, time_zone: Text) -> Text:
    if schedule is None and time_zone is not None:
        raise Invalid("--time-zone is that of --schedule; add that, or drop --time-zone")
    return local_zone_name() if schedule is not None and time_zone is None else time_zone


def states(texts: Texts) -> list[State.ValueType]:
    words = [word.strip().lower() for text in texts or () for word in text.split(",")]
    if unknown := [word for word in words if word not in STATES]:
        raise Invalid(f"{quoted(unknown[0])} is not a job's state; use one of {', '.join(STATES)}")
    return [STATES[word] for word in words]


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
