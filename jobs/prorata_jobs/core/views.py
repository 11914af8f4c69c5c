"""Jobs as their owners see them, with the reason for each."""

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice
from operator import attrgetter
from typing import NamedTuple

from prorata_core.access import Principal
from prorata_core.errors import Invalid, NotFound, quoted
from prorata_core.roles import ROOT, check_role, is_within
from prorata_core.units import format_duration
from prorata_core.wire import jobs_pb2
from prorata_core.wire.bookings_pb2 import Booking
from prorata_core.wire.common_pb2 import TaskStatus
from prorata_core.wire.master_pb2 import Response
from prorata_jobs.core import rights
from prorata_jobs.core.dependencies import describe_wait, title
from prorata_jobs.core.model import Job, Launch
from prorata_jobs.core.queue import JobQueue
from prorata_jobs.core.rights import Right

PAGE_JOBS = 1_000
_PAGE_BYTES = 8 << 20

Used = TaskStatus.Used
UsedSoFar = Mapping[str, Used]
"""What running launches have used, by the ids of their tasks."""
Explanations = Mapping[tuple[str, str], Response.Explain.Explanation]
"""The master's explanations, by role and demand id."""


class Reason(NamedTuple):
    code: str = ""
    text: str = ""
    remedy: str = ""
    expected_start: float | None = None


@dataclass(frozen=True, slots=True)
class MasterView:
    """What the master has said of the demand that is waiting, and of the tasks that borrow."""

    now: float
    explanations: Explanations = field(default_factory=dict)
    bookings: Mapping[str, Booking] = field(default_factory=dict)
    """The bookings that jobs wait for, by the role in which those jobs run."""
    borrowers: Mapping[str, str] = field(default_factory=dict)
    """The role of each borrowed task, by its id. One that has outlived its booking has moved."""


class Selection(NamedTuple):
    jobs: list[Job]
    more: bool
    counts: dict[str, int]


def find(queue: JobQueue, job_id: str, caller: Principal, right: Right = Right.OWN) -> Job:
    """A job that the caller may not see does not exist for it."""
    job = queue.jobs.get(job_id)
    if job is None or not rights.allows(caller, job, Right.SEE):
        raise NotFound(f"{caller.name} has no job {quoted(str(job_id))}; see `prorata jobs`")
    rights.check(caller, job, right)
    return job


def find_dependency(queue: JobQueue, job_id: str, caller: Principal) -> Job:
    job = queue.jobs.get(job_id)
    if job is None or not rights.allows(caller, job, Right.SEE):
        raise NotFound(
            f"{caller.name} has no job {quoted(job_id)} to wait for, or it has left the history; "
            "see `prorata jobs`"
        )
    if job.schedule:
        raise Invalid(f"job {job_id} is a schedule; wait for one of the jobs that it submits")
    return job


def select(queue: JobQueue, query: jobs_pb2.Query, caller: Principal) -> Selection:
    if not 1 <= query.limit <= PAGE_JOBS:
        raise Invalid(f"the limit is {query.limit}; ask for 1 to {PAGE_JOBS:,} jobs at a time")
    if query.after and not (query.after.isascii() and query.after[:20].isdigit()):
        raise Invalid("`after` must be the `next` of an earlier page")
    before = int(query.after[:20]) if query.after else float("inf")
    counts: dict[str, int] = Counter()
    wanted = []
    for state, jobs in _matching(queue, query, caller):
        counts[jobs_pb2.State.Name(state)] += len(jobs)
        if not query.states or state in query.states:
            wanted.append(jobs)
    # A category is mostly in the order of numbers, and the heap has least to do with the highest.
    older = (job for job in chain.from_iterable(map(reversed, wanted)) if job.number < before)
    newest = heapq.nlargest(query.limit + 1, older, key=attrgetter("number"))
    page, room_bytes = [], _PAGE_BYTES
    for job in islice(newest, query.limit):
        page.append(job)
        if (room_bytes := room_bytes - job.spec.ByteSize()) < 0:
            break
    return Selection(page, len(page) < len(newest), dict(counts))


def _matching(
    queue: JobQueue, query: jobs_pb2.Query, caller: Principal
) -> Iterable[tuple[jobs_pb2.State.ValueType, dict[Job, None]]]:
    """The jobs that meet all of a query but its states, in parts that each have one state."""
    subtree, name = check_role(query.role) if query.role else ROOT, query.name
    for (owner, role, state), jobs in queue.catalog.by_category.items():
        if query.owner not in ("", owner) or not is_within(role, subtree):
            continue
        if not rights.allows(caller, next(iter(jobs)), Right.SEE):
            continue
        if named := {job: None for job in jobs if job.spec.name == name} if name else jobs:
            yield state, named


def may_change_terms(job: Job) -> bool:
    """Whether the master may have promoted or demoted a task of the job since its launch."""
    if not job.running:
        return False
    if job.spec.booking:
        return True
    ordinary = (g for g in job.running_groups if g.needs.revocable == "by_role")
    return not all(launch.began_firm for group in ordinary for launch in group.live_launches)


def summary(queue: JobQueue, job: Job, master_view: MasterView) -> jobs_pb2.Job:
    roles = _borrowing(job, master_view)
    reason = _reason(queue, job, master_view, roles)
    prefetched = sum(launch.waits for launch in job.live_launches)
    message = jobs_pb2.Job(
        id=job.id,
        owner=job.owner,
        spec=job.spec,
        state=job.state,
        exit_code=job.result.exit_code if job.result else None,
        reason=reason.text or None,
        remedy=reason.remedy or None,
        reason_code=reason.code or None,
        expected_start=reason.expected_start,
        borrowed=len(roles) + _preemptible(job),
        waiting=job.waiting + _withheld(job) + prefetched,
        running=job.running - prefetched,
        restarts=job.restarts,
        restart_reason=job.restart_reason or None,
        submitted_at=job.submitted_at,
        started_at=job.started_at,
        ended_at=job.ended_at,
        waits_for=job.awaited,
        held_by=None if job.result else job.held_by or None,
        schedule=_schedule(job),
        scheduled_by=job.scheduled_by or None,
        rerun_of=job.rerun_of or None,
    )
    if job.spec.booking and roles and len(roles) == job.running:
        message.spec.role, message.spec.preemptible = roles[0], True
    return message


def launches(job: Job, so_far: UsedSoFar | None = None) -> list[jobs_pb2.Job.Launch]:
    return [
        launch_message(launch, attempt.number, (so_far or {}).get(launch.task_id))
        for group in job.groups
        for attempt in group.attempts
        for launch in attempt.launches
    ]


def launch_message(launch: Launch, attempt: int, so_far: Used | None = None) -> jobs_pb2.Job.Launch:
    message = jobs_pb2.Job.Launch(
        rank=launch.rank,
        attempt=attempt,
        task_id=launch.task_id,
        agent_id=launch.agent_id,
        hostname=launch.hostname,
        state=launch.state,
        exit_code=launch.exit_code,
        cpu_seconds=launch.cpu_seconds,
        peak_memory_bytes=launch.peak_memory_bytes,
        message=launch.message or None,
        started_at=launch.started_at,
        ended_at=launch.ended_at,
        address=launch.service_address or None,
        healthy=launch.healthy if launch.live else None,
    )
    if so_far and launch.live:
        message.cpu_seconds, message.measured_seconds = so_far.cpu_seconds, so_far.run_seconds
        message.peak_memory_bytes = so_far.peak_memory_bytes
    return message


def _reason(queue: JobQueue, job: Job, master_view: MasterView, roles: list[str]) -> Reason:
    if job.unmet_dependency:
        remedy = f"to run it anyway, use `prorata rerun {job.id}`"
        return Reason("dependency_failed", job.unmet_dependency, remedy)
    if job.result:
        return Reason("ended", job.result.message) if job.result.message else Reason()
    if silent := [launch for launch in job.live_launches if launch.state == "unreachable"]:
        return _why_unreachable(job, silent, master_view.now)
    if job.killed_by:
        return Reason("killed", f"killed by {job.killed_by}; {job.running} still to stop")
    if roles and job.spec.booking:
        return Reason(
            "borrowing",
            f"booking {job.spec.booking} no longer covers {len(roles):,} of {job.running:,} "
            f"running; borrowed from {roles[0]}, and may be preempted",
        )
    if job.waiting:
        return _why_waiting(queue, job, master_view)
    if job.withheld or job.held_by:
        return _why_withheld(queue, job)
    if roles:
        which = "it" if job.running == 1 else f"{len(roles):,} of its {job.running:,} replicas"
        text = f"{which} may be preempted, being above the guarantee of {roles[0]}"
        return Reason("borrowing", text)
    return Reason()


def _why_withheld(queue: JobQueue, job: Job) -> Reason:
    if job.held_by:
        text = f"it is held by {job.held_by}"
        text += ", so no more of it starts" * bool(job.running)
        text += f", and {_awaited(queue, job)}" if job.awaited else ""
        return Reason("held", text, f"prorata release {job.id}")
    if job.awaited:
        return Reason(
            "dependency", _awaited(queue, job), f"see `prorata why {next(iter(job.awaited))}`"
        )
    if schedule := job.schedule:
        text = f"it submits a run at {quoted(schedule.cron)} in {schedule.time_zone}"
        if schedule.skipped:
            text += f"; skipped {schedule.skipped:,}, the last because {schedule.skip_reason}"
        return Reason("schedule", text, expected_start=schedule.due_at)
    return Reason("max_parallel", f"it runs at most {job.spec.max_parallel:,} replicas at once")


def _awaited(queue: JobQueue, job: Job) -> str:
    awaited = ((title(queue.jobs[id]), condition) for id, condition in job.awaited.items())
    return describe_wait(awaited, len(job.awaited))


def _withheld(job: Job) -> int:
    return 0 if job.schedule else sum(len(group.ranks) for group in job.withheld)


def _schedule(job: Job) -> jobs_pb2.Job.Schedule | None:
    if (schedule := job.schedule) is None:
        return None
    return jobs_pb2.Job.Schedule(
        cron=schedule.cron,
        time_zone=schedule.time_zone,
        next_at=None if job.result else schedule.due_at,
        last_job_ids=schedule.last_job_ids,
        runs=schedule.runs,
        skipped=schedule.skipped,
        skip_reason=schedule.skip_reason or None,
    )


def _why_unreachable(job: Job, silent: list[Launch], now: float) -> Reason:
    """It names a launch with no lease if there is one, since that may need an operator."""
    launch = max(silent, key=lambda each: (each.gone_at or math.inf, -each.rank))
    who = f"replica {launch.rank}" if job.spec.replicas > 1 else "it"
    text = f"{launch.hostname} is unreachable, and {who} may still be running there"
    if others := len({each.agent_id for each in silent}) - 1:
        text += f" ({others:,} more of its nodes too)"
    if job.killed_by:
        text = f"killed by {job.killed_by}, but {text}"
    if launch.gone_at:
        wait = format_duration(max(1, round(launch.gone_at - now)))
        text += f"; its lease releases it in {wait}"
    remedy = (
        "wait for the node to come back or, if you are sure that nothing runs there, "
        f"`prorata agents gone {launch.agent_id}`"
    )
    return Reason("unreachable", text, remedy)


def _borrowing(job: Job, master_view: MasterView) -> list[str]:
    """The present role of each of its tasks that borrows, and could have been firm."""
    if not (job.running and master_view.borrowers):
        return []
    groups = (group for group in job.running_groups if group.needs.revocable != "only")
    task_ids = (launch.task_id for group in groups for launch in group.live_launches)
    return [
        master_view.borrowers[task_id] for task_id in task_ids if task_id in master_view.borrowers
    ]


def _preemptible(job: Job) -> int:
    """How many of its running replicas borrow because that is all that they asked to do."""
    if job.spec.preemptible:
        return job.running
    return job.running - job.groups[0].running if job.spec.ray else 0


def wait_for_booking(booking: Booking | None, now: float) -> Reason | None:
    if booking is None or booking.state != Booking.PENDING:
        return None
    start = min((slot.start for slot in booking.slots if slot.end > now), default=None)
    wait = format_duration(max(0, round((start or 0) - now)))
    return Reason("booking", f"booking {booking.definition.name} starts in {wait}", "", start)


def _why_waiting(queue: JobQueue, job: Job, master_view: MasterView) -> Reason:
    role, role_queue = job.spec.role, queue.role_queues[job.spec.role]
    if reason := wait_for_booking(master_view.bookings.get(role), master_view.now):
        return reason
    group = min(job.queued, key=lambda group: group.ranks.start)
    if role_queue.is_backing_off(group):
        wait = format_duration(max(1, round(group.retry_at - master_view.now)))
        return Reason("backoff", f"it is tried again within {wait}")
    demand_id, ahead = role_queue.place_of(group)
    if said := master_view.explanations.get((role, demand_id)):
        reason = Reason(said.code, said.reason, said.remedy, said.expected_start or None)
    else:
        reason = Reason("queued", f"it is in line in {role}")
    if ahead:
        like_it = "1 replica like it is" if ahead == 1 else f"{ahead:,} replicas like it are"
        turns = (master_view.explanations.get((role, each)) for each in role_queue.turns_of(group))
        start = _start_behind(ahead // group.needs.gang, turns)
        return reason._replace(text=f"{reason.text}; {like_it} ahead", expected_start=start)
    return reason


def _start_behind(ahead: int, turns: Iterable[Response.Explain.Explanation | None]) -> float | None:
    """The expected start of the group that has so many like it ahead, over a queue's demands."""
    for said in turns:
        if not said or not said.expected_start:
            break
        if ahead <= len(said.later_starts):
            return said.later_starts[ahead - 1] if ahead else said.expected_start
        ahead -= 1 + len(said.later_starts)
    return None
