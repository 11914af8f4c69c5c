"""The task that runs one replica."""

import json

from prorata_core import limits
from prorata_core.resources import Resources
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire import jobs_pb2
from prorata_jobs.core import services
from prorata_jobs.core.environment import environment_for, thread_counts
from prorata_jobs.core.model import Launch, ReplicaGroup
from prorata_jobs.core.retries import culprit_of
from prorata_jobs.core.spec import gang_size
from prorata_sdk.task import Task

# Only the agent knows its interpreter. The user's arguments pass through "$@" unread, and -P
# keeps the user's modules in the sandbox from shadowing those that start Ray.
_RAY_NODE = 'exec "$PRORATA_PYTHON" -P -m prorata_jobs.ray_job.replica "$@"'
# Without bash, Ray would wait for ever for its workers to start.
_CHECK_IMAGE = (
    '{ command -v bash && "$PRORATA_PYTHON" -Pc "import prorata_jobs"; } > /dev/null 2>&1 || '
    "{ echo 'prorata: --ray needs bash, and python3 with prorata, in the image' >&2; exit 127; }; "
)
_LOWEST_PRIORITY = -(2**31)


def task_for(
    group: ReplicaGroup, launch: Launch, resources: Resources, archive: bytes | None
) -> Task:
    job, spec = group.job, group.job.spec
    extra = pb.TaskInfo()
    keeping = extra.command.keeping
    keeping.restore = group.attempt_count > 1
    # A Ray job's command runs only on its first replica.
    if not (spec.ray and launch.rank):
        if outputs := spec.outputs:
            keeping.outputs.extend(outputs)
        if spec.health_check:
            extra.health_check.CopyFrom(services.health_check(spec, launch.ports[services.SERVICE]))
    said = extra.provenance
    said.owner, said.job, said.work = job.owner, job.id, f"{job.id}.{group.ranks.start}"
    said.attempt, said.queued_at = group.attempt_count, _eligible_at(group)
    return Task(
        _ray_command(spec) if spec.ray else spec.command[:],
        resources,
        id=launch.task_id,
        name=f"job {job.id} {spec.name}".rstrip()[: limits.NAME_LENGTH],
        env=environment_for(group, launch),
        image=spec.image or None,
        archive=archive,
        volumes={mount.volume_id: mount.path for mount in spec.volumes[:]},
        # A job goes on without a spare worker, so those are reclaimed first.
        priority=max(spec.priority - group.spare, _LOWEST_PRIORITY),
        time_limit_seconds=group.needs.duration_seconds,
        rerun_after_seconds=spec.rerun_after_seconds or None,
        extra=extra,
    )


def _eligible_at(group: ReplicaGroup) -> float:
    """From when the latest attempt waited for nothing but room. An interruption changes nothing."""
    *earlier, latest = group.attempts
    ends = [
        launch.ended_at or 0
        for attempt in earlier
        if attempt.requeued_by or culprit_of(attempt)
        for launch in attempt.launches
    ]
    return min(max(group.job.submitted_at, group.admitted_at, *ends), latest.launches[0].started_at)


def _ray_command(spec: jobs_pb2.Spec) -> list[str]:
    line = _CHECK_IMAGE + _RAY_NODE if spec.image else _RAY_NODE
    return ["/bin/sh", "-c", line, "ray", _ray_grant(spec), *spec.command]


def _ray_grant(spec: jobs_pb2.Spec) -> str:
    grant = {"resources": dict(spec.resources.amounts), "nodes": gang_size(spec)}
    # Ray counts each worker's threads itself, unless it finds them counted.
    return json.dumps(grant | {"driver_defaults": thread_counts(spec), "service": spec.service})
