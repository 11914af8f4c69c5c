"""The replica groups that wait, and what the master is told of them.

A group that wants to run is in its role's queue, or else withheld in its job: the job is held,
waits for another, or runs as many replicas as it may. The master hears nothing of those.
"""

import heapq
from collections import Counter
from collections.abc import Mapping

from prorata_jobs.core.demand_budget import DemandBudget
from prorata_jobs.core.model import Job, ReplicaGroup
from prorata_jobs.core.retries import PATIENCE_SECONDS, retry_of
from prorata_jobs.core.role_queue import RoleQueue
from prorata_sdk.demand import Demand

# A role that has more kinds of job than it may declare shows others this often.
_ROTATION_SECONDS = 2.0
# A declaration repeats every kind of job in its role. Above this many, new jobs that follow one
# another closely are declared together.
_MANY_KINDS = 1000
_BATCH_SECONDS = 0.5


class Backlog:
    def __init__(self, jobs: Mapping[str, Job]) -> None:
        self.role_queues: dict[str, RoleQueue] = {}
        """A queue for each role that has unfinished jobs."""
        self._jobs = jobs
        self._unfinished: Counter[str] = Counter()
        # A heap of when to look at a retry again, with its job's id, group's rank and attempt.
        self._reminders: list[tuple[float, str, int, int]] = []
        self._changed_roles: set[str] = set()
        self._budget = DemandBudget()
        self._rotate_at = 0.0
        self._batched_roles: set[str] = set()
        self._batch_at = 0.0

    # Jobs

    def enter(self, job: Job, now: float) -> None:
        role = job.spec.role
        if role not in self.role_queues:
            self.role_queues[role] = RoleQueue(role)
        self._unfinished[role] += 1
        self._grew(role, now)
        self.enqueue_all(job, now)

    def leave(self, job: Job) -> None:
        role = job.spec.role
        self._unfinished[role] -= 1
        if not self._unfinished[role]:
            del self._unfinished[role], self.role_queues[role]
            self._changed_roles.add(role)

    def enqueue_all(self, job: Job, now: float) -> None:
        for group in [*job.groups]:
            self.enqueue(group, now)

    def dequeue_all(self, job: Job) -> None:
        for group in job.groups:
            self.dequeue(group)

    def admit(self, job: Job, now: float) -> None:
        """Queue as many of its withheld groups as it may now run."""
        while job.withheld and (room := job.room):
            group = next(iter(job.withheld))
            if group.count > room:
                group = group.split(room)
            else:
                del job.withheld[group]
            group.admitted_at = now
            self.enqueue(group, now)

    # Groups

    def enqueue(self, group: ReplicaGroup, now: float) -> None:
        job = group.job
        role_queue = self.role_queues[job.spec.role]
        if not group.wants_to_run or group in role_queue or group in job.withheld:
            return
        if group.count > job.room:
            job.withheld[group] = None
            self.admit(job, now)
        elif retry := retry_of(group, now):
            role_queue.add_backing_off(group)
            group.retry_at = retry.due
            self._remind(group, retry.due)
        else:
            role_queue.add(group)
            self._grew(job.spec.role, now)

    def dequeue(self, group: ReplicaGroup) -> None:
        group.job.withheld.pop(group, None)
        if group in group.job.queued:
            role = group.job.spec.role
            self.role_queues[role].remove(group)
            self._changed_roles.add(role)

    def dequeue_first(self, group: ReplicaGroup) -> ReplicaGroup:
        """The first of a run, or else the whole group."""
        if group.count == 1:
            self.dequeue(group)
            return group
        role = group.job.spec.role
        self._changed_roles.add(role)
        return self.role_queues[role].remove_first(group)

    # Time

    def next_wake(self) -> float | None:
        times = [at for at, *_ in self._reminders[:1]]
        times += [self._batch_at] if self._batched_roles else []
        return min([*times, self._rotate_at] if self._budget.short_roles else times, default=None)

    def advance(self, now: float) -> None:
        self._release_retries(now)
        if self._batched_roles and self._batch_at <= now:
            self._changed_roles |= self._batched_roles
            self._batch_at = now + _BATCH_SECONDS
        if self._rotate_at <= now:
            self._rotate_at = now + _ROTATION_SECONDS
            for role in self._budget.short_roles & self.role_queues.keys():
                self.role_queues[role].rotate()
                self._changed_roles.add(role)

    def clock_stepped(self, seconds: float) -> None:
        """The wall clock was set, which makes no back-off longer or shorter."""
        self._reminders = sorted((at + seconds, job, i, n) for at, job, i, n in self._reminders)
        self._rotate_at += seconds
        self._batch_at += seconds
        for role_queue in self.role_queues.values():
            for group in role_queue:
                group.retry_at += seconds

    # The master

    @property
    def has_changed(self) -> bool:
        return bool(self._changed_roles)

    def restate(self) -> None:
        self._changed_roles.update(self.role_queues)

    def take_demands(self) -> dict[str, list[Demand]]:
        """The demands of each role in which they have changed."""
        budget, queues = self._budget, self.role_queues
        changed, self._changed_roles = self._changed_roles, set()
        if changed:
            kinds = {role: queues[role].kind_count if role in queues else 0 for role in changed}
            changed |= budget.update(kinds)
            self._batched_roles -= changed
        return {
            role: queues[role].demands(budget.kinds, budget.extra) if role in queues else []
            for role in sorted(changed)
        }

    def validate(self) -> None:
        for job in self._jobs.values():
            role_queue = self.role_queues.get(job.spec.role, RoleQueue(job.spec.role))
            for group in job.groups:
                assert (group in role_queue) + (group in job.withheld) == group.wants_to_run, job
            assert job.queued.keys() == {group for group in job.groups if group in role_queue}, job
            assert job.waiting == sum(len(group.ranks) for group in job.queued), job
            assert not (job.withheld and job.room), job
            assert not (job.waiting and job.is_blocked), job
            assert job.waiting + job.running <= (job.spec.max_parallel or job.spec.replicas), job
        roles = Counter(job.spec.role for job in self._jobs.values() if job.result is None)
        assert roles == self._unfinished
        assert roles.keys() == self.role_queues.keys()

    def _grew(self, role: str, now: float) -> None:
        if self.role_queues[role].kind_count <= _MANY_KINDS:
            self._changed_roles.add(role)
        elif now < self._batch_at:
            self._batched_roles.add(role)
        else:
            self._changed_roles.add(role)
            self._batch_at = now + _BATCH_SECONDS

    def _remind(self, group: ReplicaGroup, at: float) -> None:
        heapq.heappush(self._reminders, (at, group.job.id, group.ranks.start, group.attempt_count))

    def _release_retries(self, now: float) -> None:
        """Let the retries that are due ask for other nodes, and after a while for any."""
        while self._reminders and self._reminders[0][0] <= now:
            _, job_id, rank, attempt_count = heapq.heappop(self._reminders)
            job = self._jobs.get(job_id)
            if job is None or job.result:
                continue
            group, role_queue = job.group_of(rank), self.role_queues[job.spec.role]
            if (
                group in role_queue
                and group.attempt_count == attempt_count
                and (retry := retry_of(group, now))
            ):
                patient_until = group.retry_at + PATIENCE_SECONDS
                patient = retry.avoid and now < patient_until
                role_queue.remove(group)
                role_queue.add(group, retry.avoid if patient else (), retry=True)
                self._changed_roles.add(job.spec.role)
                if patient:
                    self._remind(group, patient_until)
