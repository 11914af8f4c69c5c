"""The copy of jobs' output that outlives their nodes.

It has what each launch wrote, and an index of how much that was in all. The index stays when the
output is let go, so that a reader can say what is missing.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from prorata_core.retention import Retention
from prorata_core.settings.logs import LogSettings
from prorata_core.stream_log import Part
from prorata_jobs.core.model import Job
from prorata_jobs.service.logs.store import LaunchName, LogStore

_LARGEST_STREAMS_KEPT = 4


class LaunchKey(NamedTuple):
    job: Job
    rank: int
    attempt: int
    task_id: str
    """After a restore, an attempt's number can come again."""

    @property
    def name(self) -> LaunchName:
        return LaunchName(self.job.id, f"{self.rank}.{self.attempt}.{self.task_id}")


class Totals(NamedTuple):
    """What a launch that has ended wrote in all."""

    sizes: tuple[int, ...]
    """What it wrote to each stream."""
    copied: bool
    """Whether all that could be had of that has been fetched."""
    certain: bool = True
    """If not, `sizes` are only what its node was found to have."""


class LogArchive:
    def __init__(self, store: LogStore, settings: LogSettings, jobs: Mapping[str, Job]) -> None:
        """`jobs` is a live view of the queue's."""
        self._store = store
        self._keep_seconds = settings.keep_for
        self._jobs = jobs
        self._limit_bytes = min(settings.total_bytes, store.capacity_bytes)
        self._stream_bytes = min(settings.stream_bytes, self._limit_bytes // _LARGEST_STREAMS_KEPT)
        self._totals: dict[Job, dict[LaunchKey, Totals]] = {}
        self._kept = Retention[LaunchKey]()
        for job in jobs.values():
            self._load(job)

    def knows(self, job: Job) -> bool:
        return job.id in self._jobs

    def totals(self, key: LaunchKey) -> Totals | None:
        return self._totals.get(key.job, {}).get(key)

    def ended_launches(self, job: Job) -> dict[tuple[int, int], LaunchKey]:
        """The job's ended launches by rank and attempt, further back than its own record goes."""
        return {(key.rank, key.attempt): key for key in self._totals.get(job, ())}

    def size(self, key: LaunchKey, stream: str) -> int:
        return self._store.size(key.name, stream) if key in self._kept else 0

    async def read(self, key: LaunchKey, stream: str, offset: int, length: int) -> Part:
        if key not in self._kept:
            return Part(0, b"", 0)
        return await self._store.read(key.name, stream, offset, length)

    async def append(self, key: LaunchKey, stream: str, offset: int, data: bytes) -> None:
        try:
            await self._store.append(key.name, stream, offset, data, self._stream_bytes)
        finally:
            self._account_for(key)
        while self._kept.total > self._limit_bytes:
            self._store.remove_output(self._kept.pop_victim(is_in_use=self._is_growing).name)

    def record(self, key: LaunchKey, totals: Totals) -> None:
        self._totals.setdefault(key.job, {})[key] = totals
        if key in self._kept:  # Its age counts from its end.
            self._kept.discard(key)
            self._account_for(key)
        self._store.record(key.name, [*key[1:], *totals])

    def expire(self, now: float) -> None:
        """Remove old output, and all that is kept of the jobs that the queue has forgotten."""
        too_old = now - self._keep_seconds
        for key in list(self._kept):
            if not self.knows(key.job) or (key.job.ended_at or now) < too_old:
                self._kept.discard(key)
                self._store.remove_output(key.name)
        forgotten = {job.id for job in self._totals if not self.knows(job)}
        self._totals = {job: rows for job, rows in self._totals.items() if self.knows(job)}
        # A job that was never known is of a store that a restore has put aside, and may return.
        for job_id in self._store.jobs() - self._jobs.keys():
            if job_id in forgotten or self._store.written_at(job_id) < too_old:
                self._store.remove_job(job_id)

    def _is_growing(self, key: LaunchKey) -> bool:
        return not (totals.copied if (totals := self.totals(key)) else key.job.result)

    def _account_for(self, key: LaunchKey) -> None:
        self._kept.put(key, self._store.kept_bytes(key.name), key.job.owner, key.job.spec.role)

    def _load(self, job: Job) -> None:
        for launch in self._store.launches(job.id):
            with suppress(ValueError):
                rank, attempt, task_id = launch.split(".", 2)
                self._account_for(LaunchKey(job, int(rank), int(attempt), task_id))
        for row in self._store.index(job.id):
            with suppress(ValueError):
                *which, sizes, copied, certain = row
                key = LaunchKey(job, *which)
                self._totals.setdefault(job, {})[key] = Totals(tuple(sizes), copied, certain)
