"""Which jobs there are, how they are found, and which finished ones the history lets go."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from prorata_core import limits
from prorata_core.parts import Parts, SharedItems
from prorata_core.retention import Retention
from prorata_core.roles import is_within
from prorata_core.wire.jobs_pb2 import Spec, State
from prorata_jobs.core.model import Job

K = TypeVar("K", bound=Hashable)

_REMEDY = "wait for some jobs to end, or kill some"


class _Index(dict[K, dict[Job, None]]):
    def add(self, key: K, job: Job) -> None:
        self.setdefault(key, {})[job] = None

    def remove(self, key: K, job: Job) -> None:
        del self[key][job]
        if not self[key]:
            del self[key]


class Category(NamedTuple):
    """All that a listing selects by, but for the name. Rights depend on no more than this."""

    owner: str
    role: str
    state: State.ValueType

    @staticmethod
    def of(job: Job) -> "Category":
        return Category(job.owner, job.spec.role, job.state)


class Catalog:
    def __init__(self) -> None:
        self.jobs: dict[str, Job] = {}
        """Every job by its id, oldest first."""
        self.by_category = _Index[Category]()
        """Every job too. A listing counts these, and reads only those that it is asked for."""
        self._categories: dict[Job, Category] = {}
        self._unfinished = Parts("unfinished jobs", _REMEDY)
        self._replicas = Parts("unfinished replicas", _REMEDY)
        self._roles = SharedItems(Parts("roles with jobs", "use a role that has jobs already"))
        self._arriving: set[Job] = set()
        self._by_key = _Index[tuple[str, str]]()
        self._finished = Retention[Job]()
        # These hold only unfinished jobs.
        self._by_role, self._by_owner, self._by_name = _Index[str](), _Index[str](), _Index[str]()

    def submitted(self, owner: str, key: str) -> list[Job]:
        """The jobs of one submission that are still known."""
        return list(self._by_key.get((owner, key), ()))

    def release_key(self, job: Job) -> None:
        self._by_key.remove((job.owner, job.key), job)
        job.key = ""

    def of_owner(self, owner: str) -> Collection[Job]:
        return self._by_owner.get(owner, ())

    def named(self, name: str) -> Collection[Job]:
        return self._by_name.get(name, ())

    def within(self, subtree: str) -> list[Collection[Job]]:
        """The unfinished jobs of each role in the subtree."""
        return [jobs for role, jobs in self._by_role.items() if is_within(role, subtree)]

    def check_room(self, owner: str, specs: Sequence[Spec]) -> None:
        replicas = sum(spec.replicas for spec in specs)
        self._replicas.check(owner, replicas, limits.UNFINISHED_REPLICAS)
        self._unfinished.check(owner, len(specs), limits.UNFINISHED_JOBS)
        new_roles = {spec.role for spec in specs if spec.role not in self._roles}
        self._roles.parts.check(owner, len(new_roles), limits.ROLES_WITH_JOBS)

    def expect(self, job: Job) -> None:
        """The job counts while it is being stored, or those sent together would all find room."""
        self._arriving.add(job)
        self._charge(job)

    def is_expected(self, job: Job) -> bool:
        return job in self._arriving

    def stop_expecting(self, job: Job) -> None:
        self._arriving.remove(job)
        self._refund(job)

    def add(self, job: Job) -> None:
        self.jobs[job.id] = job
        self._list(job)
        if job.key:
            self._by_key.add((job.owner, job.key), job)
        if job.result:
            self._remember(job)
            return
        self._charge(job)
        for index, key in self._places_of(job):
            index.add(key, job)

    def changed(self, job: Job) -> None:
        """Its state may be another."""
        if job.state != self._categories[job].state:
            self._unlist(job)
            self._list(job)

    def ended(self, job: Job) -> list[Job]:
        """Returns the jobs that the history has dropped to make room for it."""
        self.changed(job)
        self._refund(job)
        for index, key in self._places_of(job):
            index.remove(key, job)
        self._remember(job)
        dropped = self._finished.trim(limits.FINISHED_REPLICAS)
        for victim in dropped:
            del self.jobs[victim.id]
            self._unlist(victim)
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
        replicas: Counter[str] = Counter()
        for job in (counted := unfinished | self._arriving):
            replicas[job.owner] += job.spec.replicas
        assert self._replicas.held == replicas
        assert self._unfinished.held == Counter(job.owner for job in counted)
        listed = {job: category for category, jobs in self.by_category.items() for job in jobs}
        assert listed == self._categories == {job: Category.of(job) for job in self.jobs.values()}
        assert self._roles.parts.total == len({job.spec.role for job in counted})
        assert all(job in index[key] for job in unfinished for index, key in self._places_of(job))
        for index in self._by_role, self._by_owner, self._by_name:
            assert sum(map(len, index.values())) == len(unfinished)

    def _list(self, job: Job) -> None:
        self._categories[job] = category = Category.of(job)
        self.by_category.add(category, job)

    def _unlist(self, job: Job) -> None:
        self.by_category.remove(self._categories.pop(job), job)

    def _charge(self, job: Job) -> None:
        self._unfinished.add(job.owner, 1)
        self._replicas.add(job.owner, job.spec.replicas)
        self._roles.use(job.spec.role, job.owner)

    def _refund(self, job: Job) -> None:
        self._unfinished.add(job.owner, -1)
        self._replicas.add(job.owner, -job.spec.replicas)
        self._roles.release(job.spec.role, job.owner)

    def _places_of(self, job: Job) -> Iterator[tuple[_Index[str], str]]:
        yield self._by_role, job.spec.role
        yield self._by_owner, job.owner
        yield self._by_name, job.spec.name

    def _remember(self, job: Job) -> None:
        self._finished.put(job, job.spec.replicas, job.owner, job.spec.role)
