"""Checks of what work may ask for, which the SDK, the job queue and the master all make."""

import math
from collections.abc import Mapping

from prorata_core import limits
from prorata_core.errors import Invalid, OverLimit, quoted
from prorata_core.units import MILLI, format_amount, format_duration, parse_duration
from prorata_core.wire.jobs_pb2 import Spec

DEFAULT_REPLICAS_KEY = "replicas"

# A shorter lease would not outlast a restart of the master.
_SHORTEST_LEASE_SECONDS = 10.0


def check_duration(seconds: float, what: str) -> float:
    if not 0 < seconds <= limits.DURATION_SECONDS:
        raise Invalid(f"{what} is {seconds:g} s; use one such as 10m, of at most 100 years")
    return seconds


def check_lease(seconds: float) -> float:
    """Infinity stands for no lease."""
    if not (_SHORTEST_LEASE_SECONDS <= seconds <= limits.DURATION_SECONDS or seconds == math.inf):
        shortest = format_duration(_SHORTEST_LEASE_SECONDS)
        raise Invalid(f"a lease of {seconds:g} s cannot be kept; use {shortest} to 100 years")
    return seconds


def parse_lease(typed: str) -> float:
    """A duration, or `never`."""
    return math.inf if typed.strip().lower() == "never" else check_lease(parse_duration(typed))


def check_gpus(milli: int) -> None:
    """A fraction lies on one device, so it cannot be more than one."""
    if milli > MILLI and milli % MILLI:
        raise Invalid(f"gpus is {format_amount(milli)}; use a whole number, or less than 1")


def check_topology(same: str, spread: str) -> None:
    if same and spread:
        raise Invalid("same and spread cannot be combined; keep one")
    label = same or spread
    if len(label) > limits.NAME_LENGTH:
        raise OverLimit(f"the label is too long; use at most {limits.NAME_LENGTH} characters")
    if not label.isprintable() or set(label) & set(" !=~"):
        raise Invalid(f"{quoted(label)} is not a label; give its name alone, such as rack")


def check_time_limits(default_seconds: float, max_seconds: float) -> None:
    """A role's two time limits, of which 0 is none."""
    if default_seconds > max_seconds > 0:
        raise Invalid(
            f"the default time limit, {format_duration(default_seconds)}, is above the maximum, "
            f"{format_duration(max_seconds)}; lower it, or raise the maximum"
        )


def check_job_defaults(amounts: Mapping[str, int]) -> None:
    """Any name is a resource, so a job's other options would become ones that no node has."""
    for name in sorted(amounts.keys() & Spec.DESCRIPTOR.fields_by_name.keys()):
        if name != DEFAULT_REPLICAS_KEY:
            raise Invalid(f"job_defaults holds resources and replicas, and not {name}; drop it")
    replicas, fraction = divmod(amounts.get(DEFAULT_REPLICAS_KEY, MILLI), MILLI)
    if fraction or not 1 <= replicas <= limits.JOB_REPLICAS:
        raise Invalid(
            f"job_defaults needs a whole number of replicas, 1 to {limits.JOB_REPLICAS:,}"
        )
    check_gpus(amounts.get("gpus", 0))
