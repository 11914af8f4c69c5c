"""Killing, holding, releasing, requeueing and updating the jobs that a user selects."""

from collections.abc import Collection, Iterable, Sequence
from itertools import chain

from prorata_core.access import Principal
from prorata_core.demands import check_duration
from prorata_core.errors import Conflict, Denied, Invalid
from prorata_core.roles import check_role, is_within
from prorata_core.wire import jobs_pb2
from prorata_core.wire.jobs_pb2 import Change, Selector
from prorata_jobs.core import rights, views
from prorata_jobs.core.admission import RoleConfigs, apply_time_limits
from prorata_jobs.core.model import FINAL_STATES, Job
from prorata_jobs.core.queue import JobQueue
from prorata_jobs.core.rights import Right


def chosen_for(change: Change, queue: JobQueue, caller: Principal, roles: RoleConfigs) -> list[Job]:
    """The jobs to change, or a refusal if any of them cannot be.

    The newest is first. So a job that is killed with what it waits for never gets to start.
    """
    _check_change(change)
    named = [views.find(queue, id, caller, Right.MANAGE) for id in change.selector.job_ids]
    if change.action != Change.KILL and (ended := next((j for j in named if j.result), None)):
        raise Conflict(f"job {ended.id} has ended; to run it again, use `prorata rerun {ended.id}`")
    selector = change.selector
    candidates = set(named) if named else _candidates(queue, selector, caller)
    jobs = [
        j for j in candidates if _matches(j, selector) and rights.allows(caller, j, Right.MANAGE)
    ]
    if change.action == Change.RELEASE:
        _check_release(jobs, caller)
    if change.action == Change.UPDATE and change.HasField("time_limit_seconds"):
        for role in sorted({spec.role for job in jobs for spec in job.specs}):
            apply_time_limits(
                jobs_pb2.Spec(role=role, time_limit_seconds=change.time_limit_seconds), roles
            )
    return sorted(jobs, key=lambda job: -job.number)


def apply(change: Change, queue: JobQueue, job: Job, by: str, now: float) -> bool:
    """Returns whether it made a difference."""
    if job.result or job.killed_by:
        return False
    match change.action:
        case Change.KILL:
            queue.kill(job, by, now)
        # The owner's own hold does not replace another's, which the owner may not lift.
        case Change.HOLD if job.held_by in ("", job.owner) and job.held_by != by:
            queue.hold(job, by, now)
        case Change.RELEASE if job.held_by:
            queue.hold(job, "", now)
        case Change.REQUEUE if change.key and change.key == job.requeue_key:
            pass
        case Change.REQUEUE if job.running:
            job.requeue_key = change.key
            queue.requeue(job, by, now)
        case Change.UPDATE:
            priority = change.priority if change.HasField("priority") else None
            queue.update(job, priority, change.time_limit_seconds or None, now)
        case _:
            return False
    return True


def _check_change(change: Change) -> None:
    selector = change.selector
    if not change.action:
        raise Invalid("the change has no action; give one")
    for name in "role", "owner", "name":
        # An unset variable in a script must not widen the selection.
        text = getattr(selector, name)
        if selector.HasField(name) and not (text and isinstance(text, str)):
            raise Invalid(f"--{name} is empty or is not UTF-8; give one, or drop it")
    if not any((selector.job_ids, selector.states, selector.role, selector.owner, selector.name)):
        raise Invalid("say which jobs: give their ids, or --role, --owner, --state or --name")
    if selector.role:
        check_role(selector.role)
    if FINAL_STATES.intersection(selector.states):
        raise Invalid("a job that has ended cannot be changed; see `prorata rerun`")
    if change.HasField("time_limit_seconds"):
        check_duration(change.time_limit_seconds, "the time limit")
    elif change.action == Change.UPDATE and not change.HasField("priority"):
        raise Invalid("there is nothing to update; give --priority or --time-limit")


def _check_release(jobs: Iterable[Job], caller: Principal) -> None:
    if job := next((job for job in jobs if not caller.may_lift_hold(job.held_by)), None):
        raise Denied(f"job {job.id} is held by {job.held_by}; ask them, a lead or an operator")


def _candidates(queue: JobQueue, selector: Selector, caller: Principal) -> Iterable[Job]:
    """The shortest of the lists that are each sure to hold all that match."""
    catalog = queue.catalog
    lists: list[Sequence[Collection[Job]]] = [catalog.within(selector.role)]
    if selector.owner:
        lists.append([catalog.of_owner(selector.owner)])
    if not (caller.operator or caller.lead):
        lists.append([catalog.of_owner(caller.name)])
    if selector.name:
        lists.append([catalog.named(selector.name)])
    if selector.states and jobs_pb2.WAITING not in selector.states:
        lists.append([queue.running_jobs, queue.schedules])
    return chain.from_iterable(min(lists, key=lambda parts: sum(map(len, parts))))


def _matches(job: Job, selector: Selector) -> bool:
    return (
        job.result is None
        and (not selector.states or job.state in selector.states)
        and selector.owner in ("", job.owner)
        and selector.name in ("", job.spec.name)
        and is_within(job.spec.role, selector.role)
    )
