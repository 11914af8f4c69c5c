"""The queue: which jobs exist, what they wait for, and what to do with each offer and update."""

import heapq
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from prorata_core import limits
from prorata_core.errors import OverLimit
from prorata_core.records import Record, RecordKey
from prorata_core.wire import bookings_pb2, jobs_pb2
from prorata_jobs.core import records, verdicts
from prorata_jobs.core.admission import why_booking_is_over
from prorata_jobs.core.line import Line
from prorata_jobs.core.model import EXIT_NOT_RUN, Attempt, Crew, Job, Launch, Result, Seat
from prorata_jobs.core.retention import Retention
from prorata_jobs.core.retries import retry_of
from prorata_sdk.demand import Demand
from prorata_sdk.updates import TaskState, Update

_ATTEMPTS_KEPT = 10
_DEMANDS_PER_ROLE = 256


@dataclass(slots=True)
class Orders:
    """For the master, once the changes that led to them are stored."""

    kills: list[str] = field(default_factory=list)
    demands: dict[str, list[Demand]] = field(default_factory=dict)
    """Of each role in which they have changed."""


@dataclass(slots=True)
class Changes:
    """For the store, and then for those who watch the jobs."""

    writes: records.Writes = field(default_factory=dict)
    jobs: dict[Job, None] = field(default_factory=dict)


class JobQueue:
    def __init__(self, store_id: str, stored: Mapping[RecordKey, Record]) -> None:
        self.jobs: dict[str, Job] = {}
        """Oldest first."""
        self.lines: dict[str, Line] = {}
        """Of each role that has unfinished jobs."""
        # Keeps tasks that an earlier store launched from being taken for ours.
        self._task_suffix = store_id[:4]
        self._last_number: int = stored.get(records.COUNTER_KEY, {}).get("last", 0)
        self._by_key: dict[tuple[str, str], Job] = {}
        self._live: dict[str, tuple[Crew, Launch]] = {}
        self._unfinished_replicas: Counter[str] = Counter()
        self._finished = Retention[Job]()
        self._kills: list[str] = []
        # A heap of when to look at a retry again, with its job's id, crew's index and attempt.
        self._reminders: list[tuple[float, str, int, int]] = []
        self._changes = Changes()
        self._changed_crews: dict[Crew, None] = {}
        self._changed_roles: set[str] = set()
        self._demands_per_role = _DEMANDS_PER_ROLE
        for job in records.read_jobs(stored):
            self.add(job)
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
        if spec.role not in self.lines and len(self.lines) >= limits.ROLES_PER_FRAMEWORK:
            raise OverLimit(f"{len(self.lines):,} roles have jobs already; use one of those")
        self._last_number += 1
        self._changes.writes[records.COUNTER_KEY] = {"last": self._last_number}
        return self._last_number

    def add(self, job: Job) -> None:
        self.jobs[job.id] = job
        if job.key:
            self._by_key[job.owner, job.key] = job
        if job.result:
            self._remember(job)
            return
        self.lines.setdefault(job.spec.role, Line(job.spec.role))
        self._unfinished_replicas[job.spec.role] += job.spec.replicas
        self._changed_roles.add(job.spec.role)
        for crew in job.crews:
            self._track(crew)
            self._line_up(crew)

    def kill(self, job: Job, by: str, now: float) -> None:
        if job.result is None and not job.killed_by:
            job.killed_by = by
            for crew in job.crews:
                self._stop(crew)
            self._touch(job, now)

    # The master

    def next_for(self, role: str, demand_id: str) -> Crew | None:
        """Whose turn it is to take an offer that was cut to this demand."""
        return self.lines[role].first_for(demand_id) if role in self.lines else None

    def begin_attempt(self, crew: Crew, seats: Sequence[Seat], now: float) -> list[Launch]:
        job, number = crew.job, crew.attempt_count + 1
        self._step_out(crew)
        launches = [
            Launch(rank, f"job-{job.id}.{rank}.{number}-{self._task_suffix}", *seat, now)
            for rank, seat in zip(crew.ranks, seats, strict=True)
        ]
        crew.attempts = [*crew.attempts, Attempt(number, launches)][-_ATTEMPTS_KEPT:]
        self._track(crew)
        job.started_at = job.started_at or now
        for spare in _spares_of(crew):
            self._line_up(spare)
        self._changed_crews[crew] = None
        self._touch(job, now)
        return launches

    def give_up(self, crew: Crew, problem: str, now: float) -> None:
        """On a waiting crew that can never be launched."""
        crew.result = Result(EXIT_NOT_RUN, problem)
        self._step_out(crew)
        self._changed_crews[crew] = None
        self._touch(crew.job, now)

    def updated(self, update: Update, now: float) -> None:
        if update.task_id not in self._live:
            if not update.ended:
                self._kills.append(update.task_id)  # written off, or an earlier store's
            return
        crew, launch = self._live[update.task_id]
        if update.ended:
            self._end(crew, launch, update, now)
        elif update.state is TaskState.UNREACHABLE:
            launch.state = "unreachable"  # It may still be running, so it is not run again yet.
        elif update.state in (TaskState.RUNNING, TaskState.KILLING):
            launch.state = "running"  # Not worth a write: reconciliation would tell it again.

    def awaited_bookings(self) -> dict[str, str]:
        """By role, the name of the booking that jobs are waiting for there."""
        firsts = [next(iter(line), None) for line in self.lines.values()]
        specs = [crew.job.spec for crew in firsts if crew]
        return {spec.role: spec.booking for spec in specs if spec.booking}

    def booking_seen(
        self, waiting: Sequence[Crew], booking: bookings_pb2.Booking | None, now: float
    ) -> None:
        """Fail those that waited when it was asked for, if it will not come or is not there."""
        for crew in waiting:
            still_waits = crew in self.lines.get(crew.job.spec.role, ())
            if still_waits and (problem := why_booking_is_over(crew.job, booking)):
                self.give_up(crew, problem, now)

    def live_launch(self, task_id: str) -> tuple[Crew, Launch] | None:
        return self._live.get(task_id)

    def live_launches(self) -> Iterator[Launch]:
        return (launch for _, launch in self._live.values())

    def restate(self) -> None:
        """Put every standing order among the next, for a driver that knows of none."""
        self._changed_roles.update(self.lines)
        self._kills += [id for id, (crew, _) in self._live.items() if crew.attempts[-1].stopping]

    # Time

    def next_wake(self) -> float | None:
        """When to call `advance`."""
        return self._reminders[0][0] if self._reminders else None

    def advance(self, now: float) -> None:
        """Let the retries that are due ask for other nodes, and after a while for any."""
        while self._reminders and self._reminders[0][0] <= now:
            _, job_id, index, attempt_count = heapq.heappop(self._reminders)
            job = self.jobs.get(job_id)
            if job is None or job.result:
                continue
            crew, line = job.crews[index], self.lines[job.spec.role]
            if crew in line and crew.attempt_count == attempt_count and (retry := retry_of(crew)):
                patient = now < retry.patient_until
                line.remove(crew)
                line.add(crew, retry.avoid if patient else (), retry=True)
                self._changed_roles.add(job.spec.role)
                if patient:
                    self._remind(crew, retry.patient_until)

    # What has come of it

    def take_orders(self) -> Orders:
        self._share_out_demands()
        orders = Orders(self._kills)
        for role in sorted(self._changed_roles):
            line = self.lines.get(role)
            orders.demands[role] = line.demands(self._demands_per_role) if line else []
        self._kills, self._changed_roles = [], set()
        return orders

    def take_changes(self) -> Changes:
        changes, self._changes = self._changes, Changes()
        # What is there already has been forgotten since it changed.
        for crew in self._changed_crews:
            changes.writes.setdefault(records.crew_key(crew), records.crew_record(crew))
        for job in changes.jobs:
            changes.writes.setdefault(records.job_key(job), records.job_record(job))
        self._changed_crews = {}
        return changes

    def validate(self) -> None:
        """Recompute what is derived."""
        unfinished: Counter[str] = Counter()
        for job in self.jobs.values():
            line = self.lines.get(job.spec.role, Line(job.spec.role))
            assert all((crew in line) == _wants_to_run(crew) for crew in job.crews), job
            assert job.waiting == sum(len(crew.ranks) for crew in job.crews if crew in line), job
            assert all(crew.running == len(crew.live_launches) for crew in job.crews), job
            assert job.running == sum(crew.running for crew in job.crews), job
            assert (job.result is None) == bool(job.waiting or job.running), job
            assert (job.result is None) != (job in self._finished), job
            if job.result is None:
                unfinished[job.spec.role] += job.spec.replicas
        assert unfinished == self._unfinished_replicas
        assert unfinished.keys() == self.lines.keys()
        assert len(self._live) == sum(job.running for job in self.jobs.values())
        assert self._finished.total == sum(job.spec.replicas for job in self._finished)

    # Starting

    def _track(self, crew: Crew) -> None:
        for launch in crew.live_launches:
            self._live[launch.task_id] = crew, launch
            crew.running += 1
            crew.job.running += 1

    def _line_up(self, crew: Crew) -> None:
        line = self.lines[crew.job.spec.role]
        if not _wants_to_run(crew) or crew in line:
            return
        if retry := retry_of(crew):
            line.add_resting(crew)
            self._remind(crew, retry.due)
        else:
            line.add(crew)
            self._changed_roles.add(crew.job.spec.role)

    def _remind(self, crew: Crew, at: float) -> None:
        index = crew.ranks.stop - crew.job.crews[0].ranks.stop
        heapq.heappush(self._reminders, (at, crew.job.id, index, crew.attempt_count))

    def _step_out(self, crew: Crew) -> None:
        line = self.lines[crew.job.spec.role]
        if crew in line:
            line.remove(crew)
            self._changed_roles.add(crew.job.spec.role)

    def _share_out_demands(self) -> None:
        """The master limits the demands of all roles together. Halving keeps this rare."""
        each = _DEMANDS_PER_ROLE
        while each > 1 and 2 * each * len(self.lines) > limits.DEMANDS_PER_FRAMEWORK:
            each //= 2
        if each != self._demands_per_role:
            self._demands_per_role = each
            self._changed_roles.update(self.lines)

    # Ending

    def _end(self, crew: Crew, launch: Launch, update: Update, now: float) -> None:
        del self._live[launch.task_id]
        crew.running -= 1
        crew.job.running -= 1
        verdicts.end_launch(crew, launch, update, now)
        if verdicts.ends_its_crew(crew, launch) and not crew.attempts[-1].stopping:
            for stopped in (crew, *_spares_of(crew)):
                self._stop(stopped)
        if crew.running:
            self._changes.writes[records.end_key(crew.job, launch)] = records.launch_record(launch)
        else:
            self._end_attempt(crew, launch)
        self._touch(crew.job, now)

    def _end_attempt(self, crew: Crew, last: Launch) -> None:
        verdicts.judge_attempt(crew)
        if _wants_to_run(crew):
            crew.job.restarts += 1
            crew.job.restart_reason = verdicts.why_again(crew)
            self._line_up(crew)
        self._changed_crews[crew] = None
        earlier = (launch for launch in crew.attempts[-1].launches if launch is not last)
        self._changes.writes |= {records.end_key(crew.job, launch): None for launch in earlier}

    def _stop(self, crew: Crew) -> None:
        self._step_out(crew)
        if crew.attempts and not crew.attempts[-1].stopping and (live := crew.live_launches):
            crew.attempts[-1].stopping = True
            self._kills += [launch.task_id for launch in live]
            self._changed_crews[crew] = None

    def _touch(self, job: Job, now: float) -> None:
        self._changes.jobs[job] = None
        if job.waiting or job.running:
            return
        job.result, job.ended_at = verdicts.job_result(job), now
        role = job.spec.role
        self._unfinished_replicas[role] -= job.spec.replicas
        if not self._unfinished_replicas[role]:
            del self._unfinished_replicas[role], self.lines[role]
            self._changed_roles.add(role)
        self._remember(job)
        while self._finished.total > limits.FINISHED_REPLICAS:
            self._forget(self._finished.pop_victim())

    def _remember(self, job: Job) -> None:
        self._finished.put(job, job.spec.replicas, job.owner, job.spec.role)

    def _forget(self, job: Job) -> None:
        del self.jobs[job.id]
        self._by_key.pop((job.owner, job.key), None)
        keys = [records.job_key(job), *map(records.crew_key, job.crews)]
        self._changes.writes |= dict.fromkeys(keys)


def _wants_to_run(crew: Crew) -> bool:
    job = crew.job
    if crew.result or job.result or job.killed_by or crew.running:
        return False
    return not crew.spare or job.head_is_up


def _spares_of(crew: Crew) -> list[Crew]:
    """Spare workers run only while the gang that has their head does."""
    return crew.job.crews[1:] if crew.job.spec.ray and not crew.spare else []
