"""Which jobs use which archives. Finished jobs keep theirs for `rerun`, while there is room."""

from collections.abc import Collection

from prorata_core import limits
from prorata_core.retention import Retention
from prorata_jobs.core.model import Job
from prorata_jobs.service.archives import Archives
from prorata_jobs.service.blobs import Blobs


class ArchiveUsers:
    def __init__(self, blobs: Blobs, jobs: Collection[Job], packages: Collection[str] = ()) -> None:
        """`packages` are the digests of uploads, which are kept although no job needs them."""
        in_use = [(digest, job.owner) for job in jobs for digest in job.working_dirs]
        self.archives = Archives(blobs, [*in_use, *((digest, None) for digest in packages)])
        self._users = {job for job in jobs if job.working_dirs}
        self._finished: dict[str, set[Job]] = {}
        """By digest. Together they count as one user of the archive."""
        self._kept = Retention[str]()
        for job in sorted((j for j in self._users if j.result), key=lambda j: j.ended_at or 0):
            self.ended(job)

    def add(self, job: Job) -> None:
        for digest in job.working_dirs:
            self._users.add(job)
            self.archives.retain(digest, job.owner)

    def remove(self, job: Job) -> None:
        if job in self._users:
            self._users.remove(job)
            for digest in job.working_dirs:
                self.archives.release(digest, job.owner)

    def ended(self, job: Job) -> None:
        """The job's end has been stored."""
        if job in self._users and (digest := job.working_dir):
            if digest not in self._finished:
                self.archives.retain(digest, None)
            self._finished.setdefault(digest, set()).add(job)
            self._kept.discard(digest)
            self._kept.put(digest, self.archives.size(digest), job.owner, job.spec.role)
        self.remove(job)
        self.shrink_to(limits.FINISHED_WORKING_DIRS_BYTES)

    def dropped(self, job: Job) -> None:
        """The job has left the history."""
        if jobs := self._finished.get(job.working_dir):
            jobs.discard(job)
            if not jobs:
                self._let_go(job.working_dir)

    def shrink_to(self, most_bytes: int) -> None:
        for digest in self._kept.trim(most_bytes):
            self._let_go(digest)

    def _let_go(self, digest: str) -> None:
        self._kept.discard(digest)
        del self._finished[digest]
        self.archives.release(digest, None)
