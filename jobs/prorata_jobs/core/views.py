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
from prorata_jobs.core import rights
from prorata_jobs.core.model import Job
from prorata_jobs.core.queue import JobQueue
from prorata_jobs.core.rights import Right

PAGE_JOBS = 1_000
_PAGE_BYTES = 8 << 20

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
        if not rights.allows(caller, job, Right.SEE) or owner not in ("", job.owner):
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


def may_change_terms(job: Job) -> bool:
    """Whether the master may have promoted or demoted a task of the job since its launch."""
    if not job.running:
        return False
    if job.spec.booking:
        return True
    ordinary = (group for group in job.groups if group.needs.revocable == "by_role")
    return not all(launch.began_firm for group in ordinary for launch in group.live_launches)


def summary(queue: JobQueue, job: Job, master_view: MasterView) -> jobs_pb2.Job:
    roles = _borrowing(job, master_view)
    reason = _reason(queue, job, master_view, roles)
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
        waiting=job.waiting,
        running=job.running,
        restarts=job.restarts,
        restart_reason=job.restart_reason or None,
        submitted_at=job.submitted_at,
        started_at=job.started_at,
        ended_at=job.ended_at,
    )
    if job.spec.booking and roles and len(roles) == job.running:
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


def _reason(queue: JobQueue, job: Job, master_view: MasterView, roles: list[str]) -> Reason:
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
    if roles and job.spec.booking:
        return Reason(
            "borrowing",
            f"booking {job.spec.booking} no longer covers {len(roles):,} of {job.running:,} "
            f"running; borrowed from {roles[0]}, and may be preempted",
        )
    if job.waiting:
        return _why_waiting(queue, job, master_view)
    if roles:
        which = "it" if job.running == 1 else f"{len(roles):,} of its {job.running:,} replicas"
        text = f"{which} may be preempted, being above the guarantee of {roles[0]}"
        return Reason("borrowing", text)
    return Reason()


def _borrowing(job: Job, master_view: MasterView) -> list[str]:
    """The present role of each of its tasks that borrows, and could have been firm."""
    if not (job.running and master_view.borrowers):
        return []
    groups = (group for group in job.groups if group.needs.revocable != "only")
    task_ids = (launch.task_id for group in groups for launch in group.live_launches)
    return [
        master_view.borrowers[task_id] for task_id in task_ids if task_id in master_view.borrowers
    ]


def _preemptible(job: Job) -> int:
    """How many of its running replicas borrow because that is all that they asked to do."""
    if job.spec.preemptible:
        return job.running
    return job.running - job.groups[0].running if job.spec.ray else 0


def _why_waiting(queue: JobQueue, job: Job, master_view: MasterView) -> Reason:
    role, role_queue = job.spec.role, queue.role_queues[job.spec.role]
    booking = master_view.bookings.get(role)
    if booking and booking.state == Booking.PENDING:
        starts = [slot.start for slot in booking.slots if slot.end > master_view.now]
        start = min(starts, default=None)
        wait = format_duration(max(0, round((start or 0) - master_view.now)))
        return Reason("booking", f"booking {job.spec.booking} starts in {wait}", "", start)
    group = next(group for group in job.groups if group in role_queue)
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
        # The master's estimate is for the first of them.
        return reason._replace(text=f"{reason.text}; {like_it} ahead", expected_start=None)
    return reason
