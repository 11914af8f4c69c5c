"""What happened in a replay, and what that comes to."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal, NamedTuple

from prorata_core.resources import Quantities
from prorata_core.roles import lineage, parent
from prorata_core.units import MILLI
from prorata_core.wire.master_pb2 import Response
from prorata_sim.trace.workload import Job

_SAMPLES = 500
_PERCENTILES = (50, 90, 99)

Outcome = Literal["completed", "timed_out", "reclaimed"]
"""How one run of a job ended. One that was reclaimed runs again."""


class Standing(NamedTuple):
    share: float
    due: float
    waiting: int


@dataclass(frozen=True, slots=True)
class Sample:
    allocated: dict[str, float]
    roles: dict[str, Standing]
    """Those that have work, parents included."""


class History:
    def __init__(self, jobs: Sequence[Job], total: Quantities) -> None:
        self.jobs = jobs
        self.total = total
        self.never_started: Counter[str] = Counter()
        """By the reason that the allocator, or the queue, gave."""
        self.samples: list[Sample] = []
        """Evenly spaced from time 0. Whenever they grow too many, every other one is dropped."""
        self.sample_seconds = (
            max(job.submitted_at + job.duration_seconds for job in jobs) / _SAMPLES or 1.0
        )
        self.makespan_seconds = 0.0
        self.wait_of: dict[int, float] = {}
        """By the index of each job that has started."""
        self._started_at: dict[int, float] = {}
        self._completed_in: Counter[str] = Counter()
        self._outcomes: Counter[Outcome] = Counter()
        self._used: dict[str, float] = dict.fromkeys(total, 0.0)

    @property
    def next_sample(self) -> float:
        return len(self.samples) * self.sample_seconds

    @property
    def finished(self) -> int:
        return self._outcomes["completed"] + self._outcomes["timed_out"]

    def started(self, job: int, now: float) -> None:
        self.wait_of.setdefault(job, now - self.jobs[job].submitted_at)
        self._started_at[job] = now

    def ended(self, job: int, now: float, outcome: Outcome) -> None:
        seconds = now - self._started_at.pop(job)
        for name, amount in (self.jobs[job].shape * self.jobs[job].tasks).items():
            self._used[name] += amount * seconds
        self.makespan_seconds = now
        self._outcomes[outcome] += 1
        self._completed_in[self.jobs[job].role] += outcome == "completed"

    def sample(self, until: float, tree: Response.GetRoleTree, waiting: Mapping[str, int]) -> None:
        """Nothing changes from now until `until`."""
        below: Counter[str] = Counter()
        for role, jobs in waiting.items():
            below.update(dict.fromkeys(lineage(role), jobs) if jobs else ())
        allocated: dict[str, float] = dict.fromkeys(self.total, 0.0)
        roles = {}
        for entry in tree.roles:
            role = entry.config.role
            if entry.share or below[role]:
                roles[role] = Standing(entry.share, entry.due, below[role])
            for name in allocated if not parent(role) else ():
                allocated[name] += entry.allocated.amounts.get(name, 0) * MILLI / self.total[name]
        sample = Sample(allocated, roles)
        while self.next_sample < until:
            self.samples.append(sample)
            if len(self.samples) == 2 * _SAMPLES:
                self.samples, self.sample_seconds = self.samples[::2], 2 * self.sample_seconds

    def waits(self) -> list[float]:
        return sorted(self.wait_of.values())

    def summary(self) -> dict[str, Any]:
        span = self.makespan_seconds or math.inf
        utilisation = {
            name: used / self.total[name] / span for name, used in sorted(self._used.items())
        }
        members: dict[str, list[int]] = {}
        for index, job in enumerate(self.jobs):
            for role in lineage(job.role):
                members.setdefault(role, []).append(index)
        return {
            "jobs": len(self.jobs),
            "completed": self._outcomes["completed"],
            "timed_out": self._outcomes["timed_out"],
            "utilisation": round(max(utilisation.values()), 6),
            "utilisation_by_resource": {name: round(part, 6) for name, part in utilisation.items()},
            "makespan_seconds": round(self.makespan_seconds, 3),
            "wait_seconds": percentiles(self.waits()),
            "reclaimed": self._outcomes["reclaimed"],
            "never_started": dict(+self.never_started),
            "roles": {
                role: self._role(role, members[role])
                for role in sorted(members, key=lambda r: r.split("/"))
            },
        }

    def _role(self, role: str, jobs: list[int]) -> dict[str, Any]:
        busy = [sample.roles[role] for sample in self.samples if role in sample.roles]
        waiting = [standing for standing in busy if standing.waiting]
        own_and_below = {self.jobs[job].role for job in jobs}
        return {
            "jobs": len(jobs),
            "completed": sum(self._completed_in[each] for each in own_and_below),
            "wait_seconds": percentiles(sorted(self.wait_of[j] for j in jobs if j in self.wait_of)),
            "share": _mean([standing.share for standing in busy]),
            "due": _mean([standing.due for standing in busy]),
            "share_while_waiting": _mean([standing.share for standing in waiting]),
            "due_while_waiting": _mean([standing.due for standing in waiting]),
        }


def percentiles(ordered: Sequence[float]) -> dict[str, float | None]:
    """By nearest rank."""
    ranks = {f"p{p}": math.ceil(p * len(ordered) / 100) - 1 for p in _PERCENTILES} | {"max": -1}
    return {name: round(ordered[rank], 3) if ordered else None for name, rank in ranks.items()}


def _mean(values: Sequence[float]) -> float | None:
    return round(fmean(values), 6) if values else None
