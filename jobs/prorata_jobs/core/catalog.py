"""Which jobs there are, how they are found, and which finished ones the history lets go."""

from collections.abc import Collection, Hashable, Iterator

from prorata_core import limits
from prorata_core.roles import is_within
from prorata_jobs.core.model import Job
from prorata_jobs.core.retention import Retention


class _Index(dict[Hashable, dict[Job, None]]):
    def add(self, key: Hashable, job: Job) -> None:
        self.setdefault(key, {})[job] = None

    def remove(self, key: Hashable, job: Job) -> None:
        del self[key][job]
        if not self[key]:
            del self[key]


class Catalog:
    def __init__(self) -> None:
        self.jobs: dict[str, Job] = {}
        """Every job by its id, oldest first."""
        self.unfinished_replicas = 0
        self._by_key = _Index()
        self._finished = Retention[Job]()
        # These hold only unfinished jobs.
        self._by_role, self._by_owner, self._by_name = _Index(), _Index(), _Index()

    def submitted(self, owner: str, key: str) -> list[Job]:
        """The jobs of one submission that are still known."""
        return list(self._by_key.get((owner, key), ()))

    def of_owner(self, owner: str) -> Collection[Job]:
        return self._by_owner.get(owner, ())

    def named(self, name: str) -> Collection[Job]:
        return self._by_name.get(name, ())

    def within(self, subtree: str) -> list[Collection[Job]]:
        """The unfinished jobs of each role in the subtree."""
        return [jobs for role, jobs in self._by_role.items() if is_within(str(role), subtree)]

    def add(self, job: Job) -> None:
        self.jobs[job.id] = job
        if job.key:
            self._by_key.add((job.owner, job.key), job)
        if job.result:
            self._remember(job)
            return
        self.unfinished_replicas += job.spec.replicas
        for index, key in self._places_of(job):
            index.add(key, job)

    def ended(self, job: Job) -> list[Job]:
        """Returns the jobs that the history has dropped to make room for it."""
        self.unfinished_replicas -= job.spec.replicas
        for index, key in self._places_of(job):
            index.remove(key, job)
        self._remember(job)
        dropped = []
        while self._finished.total > limits.FINISHED_REPLICAS:
            dropped.append(victim := self._finished.pop_victim())
            del self.jobs[victim.id]
            if victim.key:
                self._by_key.remove((victim.owner, victim.key), victim)
        return dropped

    def sort_history(self) -> None:
        """Stored jobs are read in the order of their ids, and dropped in that of their ends."""
        for job in sorted(self._finished, key=lambda job: job.ended_at or 0):
            self._finished.discard(job)
            self._remember(job)

    def validate(self) -> None:
        unfinished = {job for job in self.jobs.values() if job.result is None}
        assert set(self._finished) == set(self.jobs.values()) - unfinished
        assert self._finished.total == sum(job.spec.replicas for job in self._finished)
        assert self.unfinished_replicas == sum(job.spec.replicas for job in unfinished)
        assert all(job in index[key] for job in unfinished for index, key in self._places_of(job))
        for index in self._by_role, self._by_owner, self._by_name:
            assert sum(map(len, index.values())) == len(unfinished)

    def _places_of(self, job: Job) -> Iterator[tuple[_Index, str]]:
        yield self._by_role, job.spec.role
        yield self._by_owner, job.owner
        yield self._by_name, job.spec.name

    def _remember(self, job: Job) -> None:
        self._finished.put(job, job.spec.replicas, job.owner, job.spec.role)
