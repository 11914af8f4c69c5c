"""How jobs are stored. A replica group has a record of its own once something has happened to it.

While others of a gang still run, the end of a launch is a small record of its own. Writing the
whole replica group for each would cost the square of the gang's size.
"""

from collections.abc import Mapping

from prorata_core.records import Record, RecordKey
from prorata_core.wire import jobs_pb2
from prorata_jobs.core.model import Attempt, Job, Launch, ReplicaGroup, Result, Schedule, Step

VERSION = 1

Writes = dict[RecordKey, Record | None]

COUNTER_KEY = ("counter", "jobs")
GROUP_KIND = "crew"
"""As version 0.1.0 named it."""
KEPT_KIND = "kept"
"""The archives of replicas' files, which the service keeps track of."""
PACKAGE_KIND = "package"
"""What Ray's client has uploaded, which the service keeps track of too."""

_JOB_FIELDS = (
    "number",
    "owner",
    "submitted_at",
    "key",
    "working_dir",
    "booked_by",
    "ray_token",
    "killed_by",
    "started_at",
    "ended_at",
    "restarts",
    "restart_reason",
)
# These are stored only if they are set.
_OPTIONAL_JOB_FIELDS = (
    "held_by",
    "unmet_dependency",
    "scheduled_by",
    "rerun_of",
    "requeue_key",
    "time_limit_changed",
)
_SCHEDULE_FIELDS = ("cron", "time_zone", "due_at", "last_job_ids", "runs", "skipped", "skip_reason")


def job_key(job: Job) -> RecordKey:
    return "job", job.id


def group_key(group: ReplicaGroup) -> RecordKey:
    return GROUP_KIND, f"{group.job.id}/{group.ranks.start}"


def end_key(job: Job, launch: Launch) -> RecordKey:
    return "end", f"{job.id}/{launch.rank}"


def launch_record(launch: Launch) -> Record:
    record: Record = {
        "rank": launch.rank,
        "task_id": launch.task_id,
        "agent_id": launch.agent_id,
        "hostname": launch.hostname,
        "address": launch.address,
        "started_at": launch.started_at,
        "state": launch.state,
        "exit_code": launch.exit_code,
        "message": launch.message,
        "ended_at": launch.ended_at,
        "over_limit": launch.over_limit,
        "cpu_seconds": launch.cpu_seconds,
        "peak_memory_bytes": launch.peak_memory_bytes,
    }
    return record | {"ports": dict(launch.ports)} if launch.ports else record


def job_record(job: Job) -> Record:
    record = {name: getattr(job, name) for name in _JOB_FIELDS}
    record |= {name: value for name in _OPTIONAL_JOB_FIELDS if (value := getattr(job, name))}
    if job.awaited:
        record["awaited"] = dict(job.awaited)
    if job.schedule:
        record["schedule"] = _schedule_record(job.schedule)
    return record | {"spec": job.spec.SerializeToString(), "result": job.result}


def group_record(group: ReplicaGroup) -> Record:
    attempts = [
        {
            "number": attempt.number,
            "stopping": attempt.stopping,
            "requeued_by": attempt.requeued_by,
            "launches": list(map(launch_record, attempt.launches)),
        }
        for attempt in group.attempts
    ]
    record: Record = {"attempts": attempts, "failures": group.failures, "result": group.result}
    return record | {"count": group.count} if group.count > 1 else record


def read_jobs(records: Mapping[RecordKey, Record]) -> list[Job]:
    """The stored jobs, oldest first."""
    jobs = [_read_job(record) for (kind, _), record in records.items() if kind == "job"]
    groups: dict[str, dict[int, Record]] = {}
    for (kind, name), record in records.items():
        if kind == GROUP_KIND:
            job_id, _, rank = name.partition("/")
            groups.setdefault(job_id, {})[int(rank)] = record
    for job in jobs:
        for first, record in sorted(groups.get(job.id, {}).items()):
            _fill_group(_split_off(job, first, record.get("count", 1)), record)
        for attempt in job.groups[0].attempts[-1:]:
            ends = (records.get(end_key(job, launch)) for launch in attempt.launches)
            attempt.launches = [
                Launch(**end) if end else launch
                for launch, end in zip(attempt.launches, ends, strict=True)
            ]
    return sorted(jobs, key=lambda job: job.number)


def _read_job(record: Record) -> Job:
    job = Job(
        **{name: record[name] for name in _JOB_FIELDS},
        **{name: record[name] for name in _OPTIONAL_JOB_FIELDS if name in record},
        schedule=_read_schedule(record["schedule"]) if "schedule" in record else None,
        spec=jobs_pb2.Spec.FromString(record["spec"]),
        result=_read_result(record),
    )
    job.awaited = dict(record.get("awaited", {}))
    return job


def _schedule_record(schedule: Schedule) -> Record:
    steps = [[s.spec.SerializeToString(), s.working_dir, s.booked_by] for s in schedule.steps]
    return {name: getattr(schedule, name) for name in _SCHEDULE_FIELDS} | {"steps": steps}


def _read_schedule(record: Record) -> Schedule:
    steps = [Step(jobs_pb2.Spec.FromString(spec), *rest) for spec, *rest in record["steps"]]
    return Schedule(steps=steps, **{name: record[name] for name in _SCHEDULE_FIELDS})


def _split_off(job: Job, first: int, count: int) -> ReplicaGroup:
    group = job.group_of(first)
    if before := first - group.ranks.start:
        group.split(before)
    return group.split(count) if group.count > count else group


def _fill_group(group: ReplicaGroup, record: Record) -> None:
    group.failures, group.result = record["failures"], _read_result(record)
    group.attempts = [
        Attempt(
            stored["number"],
            [Launch(**x) for x in stored["launches"]],
            stored["stopping"],
            stored.get("requeued_by", ""),
        )
        for stored in record["attempts"]
    ]


def _read_result(record: Record) -> Result | None:
    return Result(*record["result"]) if record["result"] else None
