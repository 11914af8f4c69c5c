"""The options that several commands on jobs share. Those of a job itself are in `JobFlags`."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Annotated, Any

import typer

from prorata_cli.times import local_zone_name
from prorata_core.errors import Invalid, quoted
from prorata_jobs.options.flags import Text, Texts, option
from prorata_sdk.jobs import State

STATES = {name.lower(): state for name, state in State.items() if state != State.UNKNOWN}

Schedule = Annotated[Text, option("CRON", "Submit it at these times, as in '30 2 * * *'.")]
TimeZone = Annotated[Text, option("ZONE", "Of --schedule. Default: this machine's.")]
Detach = Annotated[
    bool, typer.Option("--detach", "-d", help="Print the job's id, and do not wait.")
]

# These select jobs.
States = Annotated[Texts, option("STATE", f"{', '.join(STATES)}. Repeatable.", "--state")]
InRole = Annotated[Text, option("ROLE", "Only in this role's subtree.", "--role")]
Owner = Annotated[Text, option("PRINCIPAL", "Only theirs.")]
Named = Annotated[Text, option("NAME", "Only those with this name.", "--name")]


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
