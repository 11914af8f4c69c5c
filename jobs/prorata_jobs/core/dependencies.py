"""Which jobs wait for which, and what the end of one means for the others."""

from collections.abc import Iterable, Mapping
from itertools import islice

from prorata_core.wire import jobs_pb2
from prorata_jobs.core.model import Job

_JOBS_SHOWN = 3
_ENDS = {"after": "succeed", "after_any": "end", "after_failed": "fail"}


class Dependencies:
    """It keeps each job's `awaited` and `unmet_dependency` up to date."""

    def __init__(self, jobs: Mapping[str, Job]) -> None:
        self._jobs = jobs
        self._dependents: dict[str, dict[Job, None]] = {}
        """By the id of the unfinished job that they wait for."""

    def add(self, job: Job) -> None:
        """A dependency that has been met is stored as met, so the history may drop it."""
        for job_id in [*job.awaited]:
            other = self._jobs.get(job_id)
            if other is None:
                job.unmet_dependency = f"job {job_id}, which it waits for, has left the history"
            elif other.result:
                _settle(job, other)
            else:
                self._dependents.setdefault(job_id, {})[job] = None

    def ended(self, job: Job) -> list[Job]:
        """Returns the jobs that were waiting for it."""
        for job_id in job.awaited:
            if dependents := self._dependents.get(job_id):
                dependents.pop(job, None)
                if not dependents:
                    del self._dependents[job_id]
        job.awaited = {}
        waiting = list(self._dependents.pop(job.id, ()))
        for dependent in waiting:
            _settle(dependent, job)
        return waiting

    def validate(self) -> None:
        edges = {(job_id, job) for job in self._jobs.values() for job_id in job.awaited}
        assert edges == {(job_id, job) for job_id, jobs in self._dependents.items() for job in jobs}
        assert all(self._jobs[job_id].result is None for job_id in self._dependents)


def _settle(job: Job, ended: Job) -> None:
    unmet = why_unmet(job.awaited.pop(ended.id), ended)
    job.unmet_dependency = job.unmet_dependency or unmet


def why_unmet(condition: str, ended: Job) -> str:
    """Why a job that has ended does not meet the condition, or "" if it does."""
    succeeded = ended.state == jobs_pb2.SUCCEEDED
    if condition == "after_any" or succeeded == (condition == "after"):
        return ""
    if succeeded:
        return f"it was to run only if {title(ended)} failed, and that succeeded"
    how = "was killed" if ended.killed_by else "never ran" if ended.unmet_dependency else "failed"
    return f"it was to run only if {title(ended)} succeeded, and that {how}"


def describe_wait(awaited: Iterable[tuple[str, str]], count: int) -> str:
    """`awaited` has a title and a condition for each of `count` jobs."""
    parts = [f"{job} to {_ENDS[condition]}" for job, condition in islice(awaited, _JOBS_SHOWN)]
    if more := count - len(parts):
        parts.append(f"{more:,} more")
    return f"it waits for {', '.join(parts)}"


def title(job: Job) -> str:
    return f"job {job.id} ({job.spec.name})" if job.spec.name else f"job {job.id}"
