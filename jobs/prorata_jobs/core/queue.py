"""The queue: which jobs exist, what they wait for, and what to do with each offer and update."""

import math
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from prorata_core.access import ADMIN
from prorata_core.errors import OverLimit
from prorata_core.records import Record, RecordKey
from prorata_core.wire import bookings_pb2, jobs_pb2
from prorata_jobs.core import outcomes, records
from prorata_jobs.core.admission import why_booking_is_over
from prorata_jobs.core.backlog import Backlog
from prorata_jobs.core.catalog import Catalog
from prorata_jobs.core.dependencies import Dependencies
from prorata_jobs.core.model import (
    EXIT_NOT_RUN,
    Attempt,
    Job,
    Launch,
    Placement,
    ReplicaGroup,
    Result,
)
from prorata_jobs.core.pipelines import jobs_from
from prorata_jobs.core.schedules import Timetable, why_skip
from prorata_sdk.demand import Demand
from prorata_sdk.updates import TaskState, Update

_ATTEMPTS_KEPT = 10


@dataclass(slots=True)
class Orders:
    """What the master is to be told, once the changes that led to it are stored."""

    kills: list[str] = field(default_factory=list)
    demands: dict[str, list[Demand]] = field(default_factory=dict)
    """The demands of each role in which they have changed."""
    time_limits: dict[str, float] = field(default_factory=dict)
    """The new limits of running tasks, by their ids."""


@dataclass(slots=True)
class Changes:
    """What is to be stored, and the jobs whose watchers are to be told afterwards."""

    writes: records.Writes = field(default_factory=dict)
    jobs: dict[Job, None] = field(default_factory=dict)
    fired: list[Job] = field(default_factory=list)
    """The jobs that schedules have submitted."""
    dropped: list[Job] = field(default_factory=list)
    """The jobs that have left the history."""


class JobQueue:
    def __init__(
        self, store_id: str, stored: Mapping[RecordKey, Record], now: float = math.inf
    ) -> None:
        self.catalog = Catalog()
        self.jobs = self.catalog.jobs
        self.running_jobs: dict[Job, None] = {}
        self._backlog = Backlog(self.jobs)
        self.role_queues = self._backlog.role_queues
        self._dependencies = Dependencies(self.jobs)
        self._timetable = Timetable()
        # Keeps tasks that an earlier store launched from being taken for ours.
        self._task_suffix = store_id[:4]
        self._returns = 0
        self._last_number: int = stored.get(records.COUNTER_KEY, {}).get("last", 0)
        self._live: dict[str, tuple[ReplicaGroup, Launch]] = {}
        self._orders = Orders()
        self._changes = Changes()
        self._changed_groups: dict[ReplicaGroup, None] = {}
        for job in records.read_jobs(stored):
            self.add(job, now)
        self.catalog.sort_history()
        self._timetable.doubt_clock()

    # Users

    @property
    def schedules(self) -> Collection[Job]:
        return self._timetable.jobs

    def submitted(self, owner: str, key: str) -> Job | None:
        return next(iter(self.catalog.submitted(owner, key)), None)

    def check_room(
        self, owner: str, specs: Sequence[jobs_pb2.Spec], *, as_schedule: bool = False
    ) -> None:
        self.catalog.check_room(owner, specs)
        if as_schedule:
            self._timetable.check_room(owner)

    def number_for(self, *specs: jobs_pb2.Spec, owner: str = ADMIN.name) -> int:
        """The first of the numbers of new jobs, which must be stored before they are added."""
        self.check_room(owner, specs)
        self._last_number += len(specs)
        self._changes.writes[records.COUNTER_KEY] = {"last": self._last_number}
        return self._last_number - len(specs) + 1

    def add(self, job: Job, now: float = math.inf) -> None:
        """Add a job after those that it depends on."""
        self.catalog.add(job)
        if job.result:
            return
        awaited = len(job.awaited)
        self._dependencies.add(job)
        if job.schedule:
            self._timetable.add(job, job.schedule)
        for group in job.groups:
            self._track(group)
        self.catalog.changed(job)
        self._backlog.enter(job, now)
        if job.unmet_dependency or len(job.awaited) < awaited:
            self._touch(job, now)

    def kill(self, job: Job, by: str, now: float) -> None:
        if job.result is None and not job.killed_by:
            job.killed_by = by
            self._backlog.dequeue_all(job)
            for group in job.groups:
                self._stop(group)
            self._touch(job, now)

    def release_key(self, job: Job) -> None:
        """Let another submission have the key of a job that has ended."""
        self.catalog.release_key(job)
        self._changes.writes[records.job_key(job)] = records.job_record(job)

    def hold(self, job: Job, by: str, now: float) -> None:
        """Start no more of an unfinished job. A hold by nobody releases it."""
        self._backlog.dequeue_all(job)
        job.held_by = by
        self._backlog.enqueue_all(job, now)
        self._touch(job, now)

    def requeue(self, job: Job, by: str, now: float) -> None:
        """Stop what runs of an unfinished job, and run that again without using a retry."""
        for group in job.groups:
            if group.running and not group.attempts[-1].stopping:
                group.attempts[-1].requeued_by = by
            if group.running or group.spare:
                self._stop(group)
        self._touch(job, now)

    def update(self, job: Job, priority: int | None, seconds: float | None, now: float) -> None:
        """Change the priority or the time limit of an unfinished job."""
        self._backlog.dequeue_all(job)
        for spec in job.specs:
            spec.MergeFrom(jobs_pb2.Spec(priority=priority, time_limit_seconds=seconds))
        if seconds:
            job.time_limit_changed |= bool(job.running)
            needs = replace(job.groups[0].needs, duration_seconds=seconds)
            for group in job.groups:
                group.needs = group.needs if group.spare else needs
            self._order_time_limits(job)
        self._backlog.enqueue_all(job, now)
        self._touch(job, now)

    # The master

    def next_for(self, role: str, demand_id: str, *, trial: bool = False) -> ReplicaGroup | None:
        """Whose turn it is to take an offer that was cut to this demand."""
        role_queue = self.role_queues.get(role)
        return role_queue.next_for(demand_id, trial) if role_queue else None

    def begin_attempt(
        self, waiting: ReplicaGroup, placements: Sequence[Placement], now: float
    ) -> ReplicaGroup:
        """Returns the group that makes it. Of a run, that is the first replica."""
        group = self._backlog.dequeue_first(waiting)
        job, number = group.job, group.attempt_count + 1
        # News of a returned task may be repeated, and must not be taken for that of its successor.
        suffix = f"{self._task_suffix}-{self._returns}" if self._returns else self._task_suffix
        launches = [
            Launch(rank, f"job-{job.id}.{rank}.{number}-{suffix}", *placement, now)
            for rank, placement in zip(group.ranks, placements, strict=True)
        ]
        group.attempts = [*group.attempts, Attempt(number, launches)][-_ATTEMPTS_KEPT:]
        self._track(group)
        job.started_at = job.started_at or now
        for spare in _spares_of(group):
            self._backlog.enqueue(spare, now)
        self._changed_groups[group] = None
        self._touch(job, now)
        return group

    def give_up(self, group: ReplicaGroup, problem: str, now: float) -> None:
        """Fail a waiting replica group that can never be launched."""
        group.result = Result(EXIT_NOT_RUN, problem)
        self._backlog.dequeue(group)
        self._changed_groups[group] = None
        self._touch(group.job, now)

    def updated(self, update: Update, now: float) -> None:
        if update.task_id not in self._live:
            if not update.ended:
                self._orders.kills.append(update.task_id)  # written off, or an earlier store's
            return
        group, launch = self._live[update.task_id]
        if update.ended:
            self._end(group, launch, update, now)
        elif update.state is TaskState.UNREACHABLE:
            launch.state = "unreachable"  # It may still be running, so it is not run again yet.
            launch.gone_at = update.status.gone_at or None
        elif update.state in (TaskState.RUNNING, TaskState.KILLING):
            launch.state = "running"  # Not worth a write: reconciliation would tell it again.
            if update.status.HasField("healthy"):
                launch.healthy = update.status.healthy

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
        self._backlog.restate()
        stopping = (id for id, (group, _) in self._live.items() if group.attempts[-1].stopping)
        self._orders.kills += stopping
        for job in self.running_jobs:
            if job.time_limit_changed:
                self._order_time_limits(job)

    # Time

    def next_wake(self) -> float | None:
        """When to call `advance`."""
        times = self._backlog.next_wake(), self._timetable.next_wake()
        return min((time for time in times if time is not None), default=None)

    def advance(self, now: float) -> None:
        self._backlog.advance(now)
        for job in self._timetable.take_due(now):
            self._fire(job, now)

    def clock_stepped(self, seconds: float) -> None:
        self._backlog.clock_stepped(seconds)
        if seconds < 0:
            self._timetable.doubt_clock()

    # What has come of it

    @property
    def has_orders(self) -> bool:
        return bool(self._backlog.has_changed or self._orders.kills or self._orders.time_limits)

    def take_orders(self) -> Orders:
        orders, self._orders = self._orders, Orders()
        orders.demands = self._backlog.take_demands()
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
        for part in self.catalog, self._backlog, self._dependencies:
            part.validate()
        for job in self.jobs.values():
            assert all(group.running == len(group.live_launches) for group in job.groups), job
            assert job.running == sum(group.running for group in job.groups), job
            assert job.running_groups.keys() == {g for g in job.groups if g.running}, job
            assert (job.result is None) == bool(job.waiting or job.withheld or job.running), job
            assert (job in self.running_jobs) == bool(job.running), job
            assert (job in self.schedules) == (job.state == jobs_pb2.SCHEDULED), job
        assert len(self._live) == sum(job.running for job in self.jobs.values())

    # Starting

    def _fire(self, job: Job, now: float) -> None:
        schedule = job.schedule
        assert schedule
        self._changes.jobs[job] = None
        if not (problem := why_skip(job, self.jobs)):
            try:
                first = self.number_for(*(step.spec for step in schedule.steps), owner=job.owner)
            except OverLimit as error:
                problem = str(error)
        if problem:
            schedule.skipped, schedule.skip_reason = schedule.skipped + 1, problem
            return
        run = jobs_from(schedule.steps, first, job.owner, now, job.ray_token)
        schedule.runs, schedule.last_job_ids = schedule.runs + 1, [each.id for each in run]
        self._changes.fired += run
        for each in run:
            each.scheduled_by = job.id
            self._changes.jobs[each] = None
            self.add(each, now)

    def _track(self, group: ReplicaGroup) -> None:
        for launch in group.live_launches:
            self._live[launch.task_id] = group, launch
            self.running_jobs[group.job] = group.job.running_groups[group] = None
            group.running += 1
            group.job.running += 1

    def _order_time_limits(self, job: Job) -> None:
        for group in job.running_groups:
            if seconds := group.needs.duration_seconds:
                self._orders.time_limits |= {x.task_id: seconds for x in group.live_launches}

    # Ending

    def _end(self, group: ReplicaGroup, launch: Launch, update: Update, now: float) -> None:
        del self._live[launch.task_id]
        group.running -= 1
        group.job.running -= 1
        if not group.running:
            del group.job.running_groups[group]
        if not group.job.running:
            del self.running_jobs[group.job]
        launch.leader = None
        if update.returned:
            self._take_back(group, launch, now)
            return
        outcomes.end_launch(group, launch, update, now)
        if outcomes.ends_its_group(group, launch) and not group.attempts[-1].stopping:
            for stopped in (group, *_spares_of(group)):
                self._stop(stopped)
        if group.running:
            self._changes.writes[records.end_key(group.job, launch)] = records.launch_record(launch)
        else:
            self._end_attempt(group, launch, now)
        self._touch(group.job, now)

    def _take_back(self, group: ReplicaGroup, launch: Launch, now: float) -> None:
        """A prefetched replica has come back unstarted, so its attempt was none."""
        launch.state, launch.ended_at = "returned", now
        group.attempts = group.attempts[:-1]
        if not any(each.attempts for each in group.job.groups):
            group.job.started_at = None
        self._returns += 1
        self._backlog.enqueue(group, now)
        self._changed_groups[group] = None
        self._touch(group.job, now)

    def _end_attempt(self, group: ReplicaGroup, last: Launch, now: float) -> None:
        outcomes.judge_attempt(group)
        if group.wants_to_run:
            group.job.restarts += 1
            group.job.restart_reason = outcomes.why_again(group)
            self._backlog.enqueue(group, now)
        self._changed_groups[group] = None
        for launch in group.attempts[-1].launches:
            if launch is not last:
                self._changes.writes[records.end_key(group.job, launch)] = None

    def _stop(self, group: ReplicaGroup) -> None:
        self._backlog.dequeue(group)
        if group.attempts and not group.attempts[-1].stopping and (live := group.live_launches):
            group.attempts[-1].stopping = True
            self._orders.kills += [launch.task_id for launch in live]
            self._changed_groups[group] = None

    def _touch(self, job: Job, now: float) -> None:
        """Something has happened to the job. Its end may end a chain of others, however long."""
        touched = deque([job])
        while touched:
            if (job := touched.popleft()).result:
                continue
            self._changes.jobs[job] = None
            if job.unmet_dependency:
                self._backlog.dequeue_all(job)
            self._backlog.admit(job, now)
            self.catalog.changed(job)
            if not (job.waiting or job.withheld or job.running):
                job.result, job.ended_at = outcomes.job_result(job), now
                touched += self._dependencies.ended(job)
                self._retire(job)

    def _retire(self, job: Job) -> None:
        self._backlog.leave(job)
        if job.schedule:
            self._timetable.remove(job)
        for dropped in self.catalog.ended(job):
            self._changes.dropped.append(dropped)
            keys = [records.job_key(dropped), *map(records.group_key, dropped.groups)]
            self._changes.writes |= dict.fromkeys(keys)


def _spares_of(group: ReplicaGroup) -> list[ReplicaGroup]:
    """Spare workers run only while the gang that has their head does."""
    return group.job.groups[1:] if group.job.spec.ray and not group.spare else []
