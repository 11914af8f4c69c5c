"""Which launch a user means by a job's id or name, a replica's rank and a port."""

from prorata_core.access import Principal
from prorata_core.errors import Conflict, Invalid, NotFound, quoted
from prorata_core.wire.tunnels_pb2 import Target
from prorata_jobs.core import rights, services, views
from prorata_jobs.core.model import Job, Launch
from prorata_jobs.core.queue import JobQueue
from prorata_jobs.core.rights import Right

# Ray's users know its ports by these numbers, which no two jobs on a node could both have.
_RAY_PORTS = {"8000": services.SERVICE, "8265": services.DASHBOARD, "10001": services.RAY_CLIENT}
_NAMED_IDS = 5


def jobs_called(queue: JobQueue, name: str, caller: Principal, right: Right) -> list[Job]:
    """Newest first. A name stands for the jobs of one owner: the caller's own, if it has any."""
    if not isinstance(name, str) or not name:
        raise Invalid("name a job, by its id or its name")
    if name.isdecimal():
        return [views.find(queue, name, caller, right)]
    seen = [job for job in queue.catalog.named(name) if rights.allows(caller, job, Right.SEE)]
    jobs = [job for job in seen if not job.schedule]
    jobs = [job for job in jobs if job.owner == caller.name] or jobs
    if not jobs:
        raise NotFound(f"{caller.name} has no unfinished job {quoted(name)}; see `prorata jobs`")
    if len({job.owner for job in jobs}) > 1:
        raise _ambiguous(jobs)
    rights.check(caller, jobs[0], right)
    return sorted(jobs, key=lambda job: -job.number)


def locate(queue: JobQueue, target: Target, caller: Principal) -> tuple[Job, Launch, int]:
    """The job, the launch and the number of its attempt."""
    jobs = jobs_called(queue, target.job, caller, Right.OWN)
    if len(jobs) > 1 and not (target.port and all(job.spec.service for job in jobs)):
        raise _ambiguous(jobs)
    job, rank = jobs[0], target.rank
    if target.port and not target.HasField("rank"):
        job, rank = next(((j, x.rank) for j in jobs for x in ready_launches(j)), (job, rank))
    if rank >= job.spec.replicas:
        raise Invalid(f"job {job.id} has no replica {rank}; use 0 to {job.spec.replicas - 1}")
    group = job.group_of(rank)
    if job.spec.ranks and rank not in job.spec.ranks:
        raise Invalid(f"job {job.id} leaves out replica {rank}; name another with --replica")
    if not group.attempts:
        raise Conflict(
            f"replica {rank} of job {job.id} has not started; see `prorata why {job.id}`"
        )
    return job, group.attempts[-1].launches[rank - group.ranks.start], group.attempt_count


def ready_launches(job: Job) -> list[Launch]:
    """Those that run, are not being stopped, and passed their last health check, if any."""
    groups = job.groups[:1] if job.spec.ray else job.groups
    live = [x for g in groups if g.running and not g.attempts[-1].stopping for x in g.live_launches]
    return [
        launch
        for launch in live
        if launch.state == "running"
        and (launch.healthy or not job.spec.health_check)
        and not (job.spec.ray and launch.rank)
    ]


def port_of(job: Job, launch: Launch, text: str) -> int:
    name = _RAY_PORTS.get(text, text) if job.spec.ray else text
    if name in launch.ports:
        return launch.ports[name]
    if name in (services.DASHBOARD, services.RAY_CLIENT):
        raise NotFound(f"job {job.id} has no {name} port here; submit it with --ray --dashboard")
    if text == services.SERVICE:
        raise NotFound(f"job {job.id} has no port of its own here; name one, or use --service")
    if not (isinstance(text, str) and text.isdecimal() and len(text) < 6 and 0 < int(text) < 2**16):
        raise Invalid(
            f"{quoted(str(text))} is not a port; use 1 to 65535, service, dashboard or ray"
        )
    return int(text)


def _ambiguous(jobs: list[Job]) -> Conflict:
    ids = ", ".join(job.id for job in jobs[:_NAMED_IDS]) + ", ..." * (len(jobs) > _NAMED_IDS)
    return Conflict(f"several jobs are named {quoted(jobs[0].spec.name)} ({ids}); use an id")
