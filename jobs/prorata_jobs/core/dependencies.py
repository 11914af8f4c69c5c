"""Which jobs wait for which, and what the end of one means for the others."""

from collections.abc import Mapping

from prorata_core.wire import jobs_pb2
from prorata_jobs.core.model import Job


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
    condition, succeeded = job.awaited.pop(ended.id), ended.state == jobs_pb2.SUCCEEDED
    if job.unmet_dependency or condition == "after_any" or succeeded == (condition == "after"):
        return
    if succeeded:
        job.unmet_dependency = f"it was to run only if {title(ended)} failed, and that succeeded"
        return
    how = "was killed" if ended.killed_by else "never ran" if ended.unmet_dependency else "failed"
    job.unmet_dependency = f"it was to run only if {title(ended)} succeeded, and that {how}"


def title(job: Job) -> str:
    return f"job {job.id} ({job.spec.name})" if job.spec.name else f"job {job.id}"
