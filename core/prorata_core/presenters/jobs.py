"""Jobs and their launches."""

import math

from prorata_core.presenters import Json
from prorata_core.wire.jobs_pb2 import Job, State


def state_of(job: Job) -> str:
    return State.Name(job.state).lower()


def job_json(job: Job) -> Json:
    spec, lease = job.spec, job.spec.rerun_after_seconds
    return {
        "id": job.id or None,
        "name": spec.name or None,
        "state": state_of(job),
        "owner": job.owner,
        "role": spec.role,
        "command": list(spec.command),
        "image": spec.image or None,
        "resources": dict(sorted(spec.resources.amounts.items())),
        "replicas": spec.replicas,
        "priority": spec.priority,
        "booking": spec.booking or None,
        "time_limit_seconds": spec.time_limit_seconds or None,
        "rerun_after_seconds": "never" if lease == math.inf else lease or None,
        "same": spec.same or None,
        "spread": spec.spread or None,
        "max_parallel": spec.max_parallel or None,
        "ranks": list(spec.ranks) or None,
        "after": list(spec.after),
        "after_any": list(spec.after_any),
        "after_failed": list(spec.after_failed),
        "outputs": list(spec.outputs),
        "restart": spec.restart or None,
        "health_check": spec.health_check or None,
        "waits_for": list(job.waits_for),
        "held_by": job.held_by or None,
        "rerun_of": job.rerun_of or None,
        "scheduled_by": job.scheduled_by or None,
        "schedule": _schedule_json(job.schedule) if job.HasField("schedule") else None,
        "waiting": job.waiting,
        "running": job.running,
        "borrowed": job.borrowed,
        "restarts": job.restarts,
        "exit_code": exit_code_of(job),
        "reason": job.reason or None,
        "reason_code": job.reason_code or None,
        "remedy": job.remedy or None,
        "submitted_at": job.submitted_at,
        "expected_start": job.expected_start or None,
        "started_at": job.started_at or None,
        "ended_at": job.ended_at or None,
    }


def _schedule_json(schedule: Job.Schedule) -> Json:
    return {
        "cron": schedule.cron,
        "time_zone": schedule.time_zone,
        "next_at": schedule.next_at or None,
        "last_job_ids": list(schedule.last_job_ids),
        "runs": schedule.runs,
        "skipped": schedule.skipped,
        "skip_reason": schedule.skip_reason or None,
    }


def launch_json(launch: Job.Launch) -> Json:
    return {
        "replica": launch.rank,
        "attempt": launch.attempt,
        "task_id": launch.task_id,
        "agent_id": launch.agent_id,
        "hostname": launch.hostname,
        "state": launch.state,
        "exit_code": exit_code_of(launch),
        "message": launch.message or None,
        "started_at": launch.started_at,
        "ended_at": launch.ended_at or None,
        "cpu_seconds": launch.cpu_seconds if launch.HasField("cpu_seconds") else None,
        "peak_memory_bytes": launch.peak_memory_bytes or None,
        "address": launch.address or None,
        "healthy": launch.healthy if launch.HasField("healthy") else None,
    }


def exit_code_of(ended: Job | Job.Launch) -> int | None:
    return ended.exit_code if ended.HasField("exit_code") else None
