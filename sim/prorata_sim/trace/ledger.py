"""Jobs from a cluster's own ledger."""

from collections.abc import Iterable

from prorata_core.resources import Quantities
from prorata_core.units import MILLI
from prorata_core.wire.accounting_pb2 import Attempt
from prorata_sim.trace.workload import Job, Workload


def read_ledger(attempts: Iterable[Attempt]) -> Workload:
    """Each attempt is a job, and so is each gang. They come in the order of their launches."""
    workload, gangs = Workload(), dict[tuple[str, Quantities], int]()
    for attempt in attempts:
        shape = Quantities({name: round(n * MILLI) for name, n in attempt.resources.items()})
        if attempt.outcome == "preempted":
            workload.remarks["left out, preempted: the replay decides what is preempted"] += 1
        elif attempt.outcome == "dropped" or not shape:
            workload.remarks["left out, having held nothing"] += 1
        elif (index := gangs.get((attempt.gang_id, shape))) is not None:
            workload.jobs[index] = _joined(workload.jobs[index], attempt)
        else:
            if attempt.gang_id:
                gangs[attempt.gang_id, shape] = len(workload.jobs)
            if attempt.outcome == "running":
                workload.remarks["still running, taken to end now"] += 1
            workload.jobs.append(_job(attempt, shape))
    workload.jobs.sort(key=lambda job: job.submitted_at)
    return workload


def _job(attempt: Attempt, shape: Quantities) -> Job:
    """A framework other than the queue does not say how long its task has waited."""
    seconds, limit = attempt.ended_at - attempt.launched_at, attempt.time_limit_seconds
    return Job(
        submitted_at=attempt.queued_at or attempt.launched_at,
        duration_seconds=seconds,
        role=attempt.phases[0].role,
        shape=shape,
        time_limit_seconds=max(limit, seconds) if limit else None,
        priority=attempt.priority,
        owner=attempt.owner,
    )


def _joined(gang: Job, member: Attempt) -> Job:
    seconds = max(gang.duration_seconds, member.ended_at - member.launched_at)
    limit = gang.time_limit_seconds and max(gang.time_limit_seconds, seconds)
    return gang._replace(tasks=gang.tasks + 1, duration_seconds=seconds, time_limit_seconds=limit)
