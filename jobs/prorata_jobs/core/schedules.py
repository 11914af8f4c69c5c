"""When a schedule is due, and whether it then submits its jobs.

The time at which it is next due is stored in the same commit as the jobs that it has just
submitted. So whenever the queue dies, a run is neither lost nor made twice.
"""

import heapq
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime

from cronsim import CronSim, CronSimError

from prorata_core import limits
from prorata_core.errors import Invalid, OverLimit, quoted
from prorata_core.zones import find_zone
from prorata_jobs.core.model import Job, Schedule, Step
from prorata_jobs.core.pipelines import is_job_id
from prorata_jobs.core.spec import dependencies_of

# As in Debian's cron, a clock that is set back by more than this was wrong, and is now right.
_CORRECTION_SECONDS = 3 * 3600
_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_FORM = "write minute, hour, day of month, month and day of week, as in '30 2 * * 1-5'"


def checked_schedule(cron: str, time_zone: str, steps: Sequence[Step], now: float) -> Schedule:
    if not isinstance(cron, str) or len(cron) > limits.NAME_LENGTH:
        raise Invalid(f"a cron line is text of at most {limits.NAME_LENGTH} characters")
    line = _NICKNAMES.get(cron.strip().lower(), " ".join(cron.split()))
    if len(line.split()) != 5:
        raise Invalid(f"the cron line {quoted(cron)} does not have five fields; {_FORM}")
    if any(is_job_id(each) for step in steps for each in dependencies_of(step.spec)):
        raise Invalid("a schedule's jobs can wait only for one another; put them in one file")
    if sum(step.spec.ByteSize() for step in steps) > limits.SCHEDULE_BYTES:
        raise OverLimit(f"a schedule's jobs pass {limits.SCHEDULE_BYTES >> 20} MiB; give fewer")
    schedule = Schedule(line, find_zone(str(time_zone)).key, list(steps))
    try:
        schedule.due_at = next_time(schedule, now)
    except CronSimError as error:
        raise Invalid(f"the cron line {quoted(cron)} has a {str(error).lower()}; {_FORM}") from None
    if schedule.due_at == math.inf:
        raise Invalid(f"the cron line {quoted(cron)} matches no date; {_FORM}")
    return schedule


def next_time(schedule: Schedule, after: float) -> float:
    start = datetime.fromtimestamp(after, find_zone(schedule.time_zone))
    # In an hour that the clocks repeat, the first match may lie in the hour that is over.
    times = (match.timestamp() for match in CronSim(schedule.cron, start))
    return next((time for time in times if time > after), math.inf)


def why_skip(job: Job, jobs: Mapping[str, Job]) -> str:
    """Why a schedule that is due submits nothing, or ""."""
    assert job.schedule
    if job.held_by:
        return f"it was held by {job.held_by}"
    for job_id in job.schedule.last_job_ids:
        if job_id in jobs and jobs[job_id].result is None:
            return f"job {job_id} of the run before had not ended"
    return ""


class Timetable:
    """The schedules that have not ended, by when they are due."""

    def __init__(self) -> None:
        self._schedules: dict[Job, Schedule] = {}
        self._owners: Counter[str] = Counter()
        self._heap: list[tuple[float, int, Job]] = []
        self._clock_is_doubted = False

    @property
    def jobs(self) -> Collection[Job]:
        return self._schedules.keys()

    def check_room(self, owner: str) -> None:
        if self._owners[owner] >= limits.SCHEDULES_PER_OWNER:
            raise OverLimit(f"{owner} has {limits.SCHEDULES_PER_OWNER:,} schedules; kill some")

    def add(self, job: Job, schedule: Schedule) -> None:
        self._schedules[job] = schedule
        self._owners[job.owner] += 1
        heapq.heappush(self._heap, (schedule.due_at, job.number, job))

    def remove(self, job: Job) -> None:
        del self._schedules[job]
        self._owners[job.owner] -= 1
        if len(self._heap) > 2 * len(self._schedules):
            self._rebuild()

    def doubt_clock(self) -> None:
        """The clock may have been set back. The next `take_due` looks."""
        self._clock_is_doubted = bool(self._schedules)

    def next_wake(self) -> float | None:
        if self._clock_is_doubted:
            return -math.inf
        return self._heap[0][0] if self._heap else None

    def take_due(self, now: float) -> Iterator[Job]:
        """Each that is due, once however many times it has missed. It is then due after `now`."""
        if self._clock_is_doubted:
            self._clock_is_doubted = False
            for schedule in self._schedules.values():
                if schedule.due_at > next_time(schedule, now + _CORRECTION_SECONDS):
                    schedule.due_at = next_time(schedule, now)
            self._rebuild()
        while self._heap and self._heap[0][0] <= now:
            job = heapq.heappop(self._heap)[2]
            if due := self._schedules.get(job):
                due.due_at = next_time(due, now)
                heapq.heappush(self._heap, (due.due_at, job.number, job))
                yield job

    def _rebuild(self) -> None:
        self._heap = sorted((each.due_at, job.number, job) for job, each in self._schedules.items())
