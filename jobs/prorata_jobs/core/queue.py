"""The queue: which jobs exist, what they wait for, and what to do with each offer and update."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from prorata_core import limits
from prorata_core.errors import OverLimit
from prorata_core.records import Record, RecordKey
from prorata_core.wire import bookings_pb2, jobs_pb2
from prorata_jobs.core import outcomes, records
from prorata_jobs.core.admission import why_booking_is_over
from prorata_jobs.core.demand_budget import DemandBudget
from prorata_jobs.core.model import (
    EXIT_NOT_RUN,
    Attempt,
    Job,
    Launch,
    Placement,
    ReplicaGroup,
    Result,
)
from prorata_jobs.core.retention import Retention
from prorata_jobs.core.retries import PATIENCE_SECONDS, retry_of
from prorata_jobs.core.role_queue import RoleQueue
from prorata_sdk.demand import Demand
from prorata_sdk.updates import TaskState, Update

_ATTEMPTS_KEPT = 10
# A role that has more kinds of job than it may declare shows others this often.
_ROTATION_SECONDS = 2.0


@dataclass(slots=True)
class Orders:
    """What the master is to be told, once the changes that led to it are stored."""

    kills: list[str] = field(default_factory=list)
    demands: dict[str, list[Demand]] = field(default_factory=dict)
    """The demands of each role in which they have changed."""


@dataclass(slots=True)
class Changes:
    """What is to be stored, and the jobs whose watchers are to be told afterwards."""

    writes: records.Writes = field(default_factory=dict)
    jobs: dict[Job, None] = field(default_factory=dict)


class JobQueue:
    def __init__(
        self, store_id: str, stored: Mapping[RecordKey, Record], now: float = math.inf
    ) -> None:
        self.jobs: dict[str, Job] = {}
        """Every job by its id, oldest first."""
        self.role_queues: dict[str, RoleQueue] = {}
        """A queue for each role that has unfinished jobs."""
        # Keeps tasks that an earlier store launched from being taken for ours.
        self._task_suffix = store_id[:4]
        self._last_number: int = stored.get(records.COUNTER_KEY, {}).get("last", 0)
        self._by_key: dict[tuple[str, str], Job] = {}
        self._live: dict[str, tuple[ReplicaGroup, Launch]] = {}
        self._unfinished_replicas: Counter[str] = Counter()
        self._finished = Retention[Job]()
        self._kills: list[str] = []
        # A heap of when to look at a retry again, with its job's id, group's index and attempt.
        self._reminders: list[tuple[float, str, int, int]] = []
        self._changes = Changes()
        self._changed_groups: dict[ReplicaGroup, None] = {}
        self._changed_roles: set[str] = set()
        self._budget = DemandBudget()
        self._rotate_at = 0.0
        for job in records.read_jobs(stored):
            self.add(job, now)
        for job in sorted(self._finished, key=lambda job: job.ended_at or 0):
            self._finished.discard(job)
            self._remember(job)

    # Users

    def submitted(self, owner: str, key: str) -> Job | None:
        return self._by_key.get((owner, key))

    def number_for(self, spec: jobs_pb2.Spec) -> int:
        """The number of a new job, which must be stored before it is added."""
        if self._unfinished_replicas.total() + spec.replicas > limits.UNFINISHED_REPLICAS:
            raise OverLimit(
                f"the queue is full at {limits.UNFINISHED_REPLICAS:,} replicas; "
                "wait for some jobs to end, or kill some"
            )
        if (
            spec.role not in self.role_queues
            and len(self.role_queues) >= limits.ROLES_PER_FRAMEWORK
        ):
            raise OverLimit(f"{len(self.role_queues):,} roles have jobs already; use one of those")
        self._last_number += 1
        self._changes.writes[records.COUNTER_KEY] = {"last": self._last_number}
        return self._last_number

    def add(self, job: Job, now: float = math.inf) -> None:
        self.jobs[job.id] = job
        if job.key:
            self._by_key[job.owner, job.key] = job
        if job.result:
            self._remember(job)
            return
        self.role_queues.setdefault(job.spec.role, RoleQueue(job.spec.role))
        self._unfinished_replicas[job.spec.role] += job.spec.replicas
        self._changed_roles.add(job.spec.role)
        for group in job.groups:
            self._track(group)
            self._enqueue(group, now)

    def kill(self, job: Job, by: str, now: float) -> None:
        if job.result is None and not job.killed_by:
            job.killed_by = by
            for group in job.groups:
                self._stop(group)
            self._touch(job, now)

    # The master

    def next_for(self, role: str, demand_id: str, *, trial: bool = False) -> ReplicaGroup | None:
        """Whose turn it is to take an offer that was cut to this demand."""
        role_queue = self.role_queues.get(role)
        return role_queue.next_for(demand_id, trial) if role_queue else None

    def begin_attempt(
        self, group: ReplicaGroup, placements: Sequence[Placement], now: float
    ) -> list[Launch]:
        job, number = group.job, group.attempt_count + 1
        self._dequeue(group)
        launches = [
            Launch(rank, f"job-{job.id}.{rank}.{number}-{self._task_suffix}", *placement, now)
            for rank, placement in zip(group.ranks, placements, strict=True)
        ]
        group.attempts = [*group.attempts, Attempt(number, launches)][-_ATTEMPTS_KEPT:]
        self._track(group)
        job.started_at = job.started_at or now
        for spare in _spares_of(group):
            self._enqueue(spare, now)
        self._changed_groups[group] = None
        self._touch(job, now)
        return launches

    def give_up(self, group: ReplicaGroup, problem: str, now: float) -> None:
        """Fail a waiting replica group that can never be launched."""
        group.result = Result(EXIT_NOT_RUN, problem)
        self._dequeue(group)
        self._changed_groups[group] = None
        self._touch(group.job, now)

    def updated(self, update: Update, now: float) -> None:
        if update.task_id not in self._live:
            if not update.ended:
                self._kills.append(update.task_id)  # written off, or an earlier store's
            return
        group, launch = self._live[update.task_id]
        if update.ended:
            self._end(group, launch, update, now)
        elif update.state is TaskState.UNREACHABLE:
            launch.state = "unreachable"  # It may still be running, so it is not run again yet.
        elif update.state in (TaskState.RUNNING, TaskState.KILLING):
            launch.state = "running"  # Not worth a write: reconciliation would tell it again.

    def awaited_bookings(self) -> dict[str, str]:
        """By role, the name of the booking that jobs are waiting for there."""
        firsts = [next(iter(role_queue), None) for role_queue in self.role_queues.values()]
        specs = [group.job.spec for group in firsts if group]
        return {spec.role: spec.booking for spec in specs if spec.booking}

    def booking_seen(
        self, waiting: Sequence[ReplicaGroup], booking: bookings_pb2.Booking | None, now: float
    ) -> None:
        """Fail those that waited when it was asked for, if it will not come or is not there."""
        for group in waiting:
            still_waits = group in self.role_queues.get(group.job.spec.role, ())
            if still_waits and (problem := why_booking_is_over(group.job, booking)):
                self.give_up(group, problem, now)

    def live_launch(self, task_id: str) -> tuple[ReplicaGroup, Launch] | None:
        return self._live.get(task_id)

    def live_launches(self) -> Iterator[Launch]:
        return (launch for _, launch in self._live.values())

    def restate(self) -> None:
        """Put every standing order among the next, for a driver that knows of none."""
        self._changed_roles.update(self.role_queues)
        self._kills += [id for id, (group, _) in self._live.items() if group.attempts[-1].stopping]

    # Time

    def next_wake(self) -> float | None:
        """When to call `advance`."""
        times = [at for at, *_ in self._reminders[:1]]
        return min([*times, self._rotate_at] if self._budget.short_roles else times, default=None)

    def advance(self, now: float) -> None:
        self._release_retries(now)
        if self._rotate_at <= now:
            self._rotate_at = now + _ROTATION_SECONDS
            for role in self._budget.short_roles & self.role_queues.keys():
                self.role_queues[role].rotate()
                self._changed_roles.add(role)

    def _release_retries(self, now: float) -> None:
        """Let the retries that are due ask for other nodes, and after a while for any."""
        while self._reminders and self._reminders[0][0] <= now:
            _, job_id, index, attempt_count = heapq.heappop(self._reminders)
            job = self.jobs.get(job_id)
            if job is None or job.result:
                continue
            group, role_queue = job.groups[index], self.role_queues[job.spec.role]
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

    def clock_stepped(self, seconds: float) -> None:
        """The wall clock was set, which makes no back-off longer or shorter."""
        self._reminders = sorted((at + seconds, job, i, n) for at, job, i, n in self._reminders)
        self._rotate_at += seconds
        for role_queue in self.role_queues.values():
            for group in role_queue:
                group.retry_at += seconds

    # What has come of it

    def take_orders(self) -> Orders:
        orders, budget, queues = Orders(self._kills), self._budget, self.role_queues
        if changed := self._changed_roles:
            kinds = {role: queues[role].kind_count if role in queues else 0 for role in changed}
            changed |= budget.update(kinds)
        for role in sorted(changed):
            queue = queues.get(role)
            orders.demands[role] = queue.demands(budget.kinds, budget.extra) if queue else []
        self._kills, self._changed_roles = [], set()
        return orders

    def take_changes(self) -> Changes:
        changes, self._changes = self._changes, Changes()
        # What is there already has been forgotten since it changed.
        for group in self._changed_groups:
            changes.writes.setdefault(records.group_key(group), records.group_record(group))
        for job in changes.jobs:
            changes.writes.setdefault(records.job_key(job), records.job_record(job))
        self._changed_groups = {}
        return changes

    def validate(self) -> None:
        """Recompute what is derived."""
        unfinished: Counter[str] = Counter()
        for job in self.jobs.values():
            role_queue = self.role_queues.get(job.spec.role, RoleQueue(job.spec.role))
            assert all((group in role_queue) == _wants_to_run(group) for group in job.groups), job
            assert job.waiting == sum(
                len(group.ranks) for group in job.groups if group in role_queue
            ), job
            assert all(group.running == len(group.live_launches) for group in job.groups), job
            assert job.running == sum(group.running for group in job.groups), job
            assert (job.result is None) == bool(job.waiting or job.running), job
            assert (job.result is None) != (job in self._finished), job
            if job.result is None:
                unfinished[job.spec.role] += job.spec.replicas
        assert unfinished == self._unfinished_replicas
        assert unfinished.keys() == self.role_queues.keys()
        assert len(self._live) == sum(job.running for job in self.jobs.values())
        assert self._finished.total == sum(job.spec.replicas for job in self._finished)

    # Starting

    def _track(self, group: ReplicaGroup) -> None:
        for launch in group.live_launches:
            self._live[launch.task_id] = group, launch
            group.running += 1
            group.job.running += 1

    def _enqueue(self, group: ReplicaGroup, now: float) -> None:
        role_queue = self.role_queues[group.job.spec.role]
        if not _wants_to_run(group) or group in role_queue:
            return
        if retry := retry_of(group, now):
            role_queue.add_backing_off(group)
            group.retry_at = retry.due
            self._remind(group, retry.due)
        else:
            role_queue.add(group)
            self._changed_roles.add(group.job.spec.role)

    def _remind(self, group: ReplicaGroup, at: float) -> None:
        index = group.ranks.stop - group.job.groups[0].ranks.stop
        heapq.heappush(self._reminders, (at, group.job.id, index, group.attempt_count))

    def _dequeue(self, group: ReplicaGroup) -> None:
        role_queue = self.role_queues[group.job.spec.role]
        if group in role_queue:
            role_queue.remove(group)
            self._changed_roles.add(group.job.spec.role)

    # Ending

    def _end(self, group: ReplicaGroup, launch: Launch, update: Update, now: float) -> None:
        del self._live[launch.task_id]
        group.running -= 1
        group.job.running -= 1
        outcomes.end_launch(group, launch, update, now)
        if outcomes.ends_its_group(group, launch) and not group.attempts[-1].stopping:
            for stopped in (group, *_spares_of(group)):
                self._stop(stopped)
        if group.running:
            self._changes.writes[records.end_key(group.job, launch)] = records.launch_record(launch)
        else:
            self._end_attempt(group, launch, now)
        self._touch(group.job, now)

    def _end_attempt(self, group: ReplicaGroup, last: Launch, now: float) -> None:
        outcomes.judge_attempt(group)
        if _wants_to_run(group):
            group.job.restarts += 1
            group.job.restart_reason = outcomes.why_again(group)
            self._enqueue(group, now)
        self._changed_groups[group] = None
        earlier = (launch for launch in group.attempts[-1].launches if launch is not last)
        self._changes.writes |= {records.end_key(group.job, launch): None for launch in earlier}

    def _stop(self, group: ReplicaGroup) -> None:
        self._dequeue(group)
        if group.attempts and not group.attempts[-1].stopping and (live := group.live_launches):
            group.attempts[-1].stopping = True
            self._kills += [launch.task_id for launch in live]
            self._changed_groups[group] = None

    def _touch(self, job: Job, now: float) -> None:
        self._changes.jobs[job] = None
        if job.waiting or job.running:
            return
        job.result, job.ended_at = outcomes.job_result(job), now
        role = job.spec.role
        self._unfinished_replicas[role] -= job.spec.replicas
        if not self._unfinished_replicas[role]:
            del self._unfinished_replicas[role], self.role_queues[role]
            self._changed_roles.add(role)
        self._remember(job)
        while self._finished.total > limits.FINISHED_REPLICAS:
            self._forget(self._finished.pop_victim())

    def _remember(self, job: Job) -> None:
        self._finished.put(job, job.spec.replicas, job.owner, job.spec.role)

    def _forget(self, job: Job) -> None:
        del self.jobs[job.id]
        self._by_key.pop((job.owner, job.key), None)
        keys = [records.job_key(job), *map(records.group_key, job.groups)]
        self._changes.writes |= dict.fromkeys(keys)


def _wants_to_run(group: ReplicaGroup) -> bool:
    job = group.job
    if group.result or job.result or job.killed_by or group.running:
        return False
    return not group.spare or job.head_is_up


def _spares_of(group: ReplicaGroup) -> list[ReplicaGroup]:
    """Spare workers run only while the gang that has their head does."""
    return group.job.groups[1:] if group.job.spec.ray and not group.spare else []
