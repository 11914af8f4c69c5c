"""A workload and the cluster that it runs on, whatever file they came from."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from prorata_core.resources import Quantities


class Job(NamedTuple):
    submitted_at: float
    duration_seconds: float
    role: str
    shape: Quantities
    tasks: int = 1
    """They start together."""


@dataclass(slots=True)
class Workload:
    jobs: list[Job] = field(default_factory=list)
    processors: int | None = None
    """The size of the machine, if the file states one."""
    remarks: Counter[str] = field(default_factory=Counter)
    """Everything that was assumed or left out, with the number of rows that it concerns."""
