"""Jobs as their owners see them, with the reason for each."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from prorata_core.access import Principal
from prorata_core.errors import Invalid, NotFound, quoted
from prorata_core.roles import ROOT, check_role, is_within
from prorata_core.units import format_duration
from prorata_core.wire import jobs_pb2
from prorata_core.wire.bookings_pb2 import Booking
from prorata_core.wire.master_pb2 import Response
from prorata_jobs.core.model import Job
from prorata_jobs.core.queue import JobQueue

PAGE_JOBS = 1_000
_PAGE_BYTES = 8 << 20

Explanations = Mapping[tuple[str, str], Response.Explain.Explanation]
"""The master's explanations, by role and demand id."""


class Reason(NamedTuple):
    code: str = ""
    text: str = ""
    remedy: str = ""


@dataclass(frozen=True, slots=True)
class MasterView:
    """What the master has said of the demand that is waiting, and of the tasks that borrow."""

    now: float
    explanations: Explanations = field(default_factory=dict)
    bookings: Mapping[str, Booking] = field(default_factory=dict)
    """The bookings that jobs wait for, by the role in which those jobs run."""
    task_roles: Mapping[str, str] = field(default_factory=dict)
    """Each task's role, by its id. A task leaves its job's role if it outlives its booking."""


class Selection(NamedTuple):
    jobs: list[Job]
    more: bool
    counts: dict[str, int]


def find(queue: JobQueue, job_id: str, caller: Principal) -> Job:
    job = queue.jobs.get(job_id)
    if job is None or not caller.may_touch(job.owner):
        raise NotFound(f"{caller.name} has no job {quoted(str(job_id))}; see `prorata jobs`")
    return job


def select(queue: JobQueue, query: jobs_pb2.Query, caller: Principal) -> Selection:
    if not 1 <= query.limit <= PAGE_JOBS:
        raise Invalid(f"the limit is {query.limit}; ask for 1 to {PAGE_JOBS:,} jobs at a time")
    if query.after and not (query.after.isascii() and query.after[:20].isdigit()):
        raise Invalid("`after` must be the `next` of an earlier page")
    before = int(query.after[:20]) if query.after else float("inf")
    role, owner = check_role(query.role) if query.role else ROOT, query.owner
    states = set(query.states)
    counts: Counter[jobs_pb2.State.ValueType] = Counter()
    jobs: list[Job] = []
    room_bytes, more = _PAGE_BYTES, False
    for job in reversed(queue.jobs.values()):
        if not caller.may_touch(job.owner) or owner not in ("", job.owner):
            continue
        if role and not is_within(job.spec.role, role):
            continue
        counts[state := job.state] += 1
        if not more and job.number < before and (not states or state in states):
            more = len(jobs) == query.limit or room_bytes < 0
            if not more:
                jobs.append(job)
                room_bytes -= job.spec.ByteSize()
    return Selection(jobs, more, {jobs_pb2.State.Name(state): n for state, n in counts.items()})


def summary(queue: JobQueue, job: Job, master_view: MasterView) -> jobs_pb2.Job:
    reason = _reason(queue, job, master_view)
    message = jobs_pb2.Job(
        id=job.id,
        owner=job.owner,
        spec=job.spec,
        state=job.state,
        exit_code=job.result.exit_code if job.result else None,
        reason=reason.text or None,
        remedy=reason.remedy or None,
        reason_code=reason.code or None,
        waiting=job.waiting,
        running=job.running,
        restarts=job.restarts,
        restart_reason=job.restart_reason or None,
        submitted_at=job.submitted_at,
        started_at=job.started_at,
        ended_at=job.ended_at,
    )
    if (roles := _borrowing(job, master_view)) and len(roles) == job.running:
        message.spec.role, message.spec.preemptible = roles[0], True
    return message


def launches(job: Job) -> list[jobs_pb2.Job.Launch]:
    return [
        jobs_pb2.Job.Launch(
            rank=launch.rank,
            attempt=attempt.number,
            task_id=launch.task_id,
            agent_id=launch.agent_id,
            hostname=launch.hostname,
            state=launch.state,
            exit_code=launch.exit_code,
            message=launch.message or None,
            started_at=launch.started_at,
            ended_at=launch.ended_at,
        )
        for group in job.groups
        for attempt in group.attempts
        for launch in attempt.launches
    ]


def _reason(queue: JobQueue, job: Job, master_view: MasterView) -> Reason:
    if job.result:
        return Reason("ended", job.result.message) if job.result.message else Reason()
    live = [launch for group in job.groups for launch in group.live_launches] if job.running else []
    if silent := next((launch for launch in live if launch.state == "unreachable"), None):
        return Reason(
            "unreachable",
            f"agent {silent.agent_id} on {silent.hostname} is unreachable, and replica "
            f"{silent.rank} may still be running there",
            "wait for the agent to come back, or for Ray to confirm that its node is dead",
        )
    if job.killed_by:
        return Reason("killed", f"killed by {job.killed_by}; {job.running} still to stop")
    if roles := _borrowing(job, master_view):
        return Reason(
            "borrowing",
            f"booking {job.spec.booking} no longer covers {len(roles):,} of {job.running:,} "
            f"running; borrowed from {roles[0]}, and may be preempted",
        )
    return _why_waiting(queue, job, master_view) if job.waiting else Reason()


def _borrowing(job: Job, master_view: MasterView) -> list[str]:
    """The present role of each of its tasks that has outlived its booking."""
    if not (job.running and job.spec.booking):
        return []
    live = (launch for group in job.groups for launch in group.live_launches)
    roles = (master_view.task_roles.get(launch.task_id, job.spec.role) for launch in live)
    return [role for role in roles if role != job.spec.role]


def _why_waiting(queue: JobQueue, job: Job, master_view: MasterView) -> Reason:
    role, role_queue = job.spec.role, queue.role_queues[job.spec.role]
    booking = master_view.bookings.get(role)
    if booking and booking.state == Booking.PENDING:
        starts = [slot.start for slot in booking.slots if slot.end > master_view.now]
        wait = format_duration(max(0, round(min(starts, default=0) - master_view.now)))
        return Reason("booking", f"booking {job.spec.booking} starts in {wait}")
    group = next(group for group in job.groups if group in role_queue)
    if role_queue.is_backing_off(group):
        wait = format_duration(max(1, round(group.retry_at - master_view.now)))
        return Reason("backoff", f"it is tried again within {wait}")
    demand_id, ahead = role_queue.place_of(group)
    if said := master_view.explanations.get((role, demand_id)):
        reason = Reason(said.code, said.reason, said.remedy)
    else:
        reason = Reason("queued", f"it is in line in {role}")
    if ahead:
        like_it = "1 replica like it is" if ahead == 1 else f"{ahead:,} replicas like it are"
        return reason._replace(text=f"{reason.text}; {like_it} ahead")
    return reason
