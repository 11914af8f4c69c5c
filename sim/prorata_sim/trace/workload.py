"""A workload and the cluster that it runs on, whatever file they came from."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from prorata_core.errors import Invalid
from prorata_core.resources import Quantities


class Job(NamedTuple):
    submitted_at: float
    duration_seconds: float
    role: str
    shape: Quantities
    tasks: int = 1
    """They start together."""
    time_limit_seconds: float | None = None
    priority: int = 0
    owner: str = ""


@dataclass(slots=True)
class Workload:
    jobs: list[Job] = field(default_factory=list)
    processors: int | None = None
    """The size of the machine, if the file states one."""
    remarks: Counter[str] = field(default_factory=Counter)
    """Everything that was assumed or left out, with the number of rows that it concerns."""


TIME_LIMITS: dict[str, Callable[[Job], float | None]] = {
    "given": lambda job: job.time_limit_seconds,
    "none": lambda job: None,
    "exact": lambda job: job.duration_seconds or 1.0,  # A limit cannot be 0.
}
"""What a job's user is taken to have asked for."""


def with_time_limits(jobs: Sequence[Job], rule: str) -> list[Job]:
    return [job._replace(time_limit_seconds=TIME_LIMITS[rule](job)) for job in jobs]


def compressed(jobs: Sequence[Job], factor: float) -> list[Job]:
    """Make the jobs arrive `factor` times as fast, with the first at time 0."""
    if not 1e-3 <= factor <= 1e12:
        raise Invalid(f"--compress is {factor:g}; use a number such as 2, or 0.5 to slow it down")
    first = min(job.submitted_at for job in jobs)
    return [job._replace(submitted_at=(job.submitted_at - first) / factor) for job in jobs]
