"""The task that runs one replica."""

import json

from prorata_core import limits
from prorata_core.resources import Resources
from prorata_sdk.jobs.core.model import Crew, Job, Launch
from prorata_sdk.jobs.core.spec import gang_size
from prorata_sdk.task import Task

# Only the agent knows its interpreter. The user's arguments pass through "$@" unread, and -P
# keeps the user's modules in the sandbox from shadowing those that start Ray.
_RAY_NODE = ("/bin/sh", "-c", 'exec "$PRORATA_PYTHON" -P -m prorata_sdk.jobs.ray_node "$@"', "ray")
_LOWEST_PRIORITY = -(2**31)
# Each time that a worker is given back, the Ray tasks on it use up a retry. Ray allows them 3.
_ELASTIC_TASK_RETRIES = 20


def task_for(crew: Crew, launch: Launch, resources: Resources, archive: bytes | None) -> Task:
    job, spec = crew.job, crew.job.spec
    return Task(
        [*_RAY_NODE, _ray_grant(job), *spec.command] if spec.ray else list(spec.command),
        resources,
        id=launch.task_id,
        name=f"job {job.id} {spec.name}".rstrip()[: limits.NAME_LENGTH],
        env=_environment(crew, launch),
        archive=archive,
        volumes={mount.volume_id: mount.path for mount in spec.volumes},
        # A job goes on without a spare worker, so those are reclaimed first.
        priority=max(spec.priority - crew.spare, _LOWEST_PRIORITY),
        time_limit_seconds=None if crew.spare else spec.time_limit_seconds or None,
    )


def _environment(crew: Crew, launch: Launch) -> dict[str, str]:
    job, spec = crew.job, crew.job.spec
    # Into a file, Python would hold back its output until it exits.
    defaults = {"PYTHONUNBUFFERED": "1"}
    facts = {
        "PRORATA_JOB_ID": job.id,
        "PRORATA_RANK": str(launch.rank),
        "PRORATA_REPLICAS": str(spec.replicas),
        "PRORATA_ATTEMPT": str(crew.attempt_count),
    }
    if spec.gang:
        peers = [peer.address for peer in job.crews[0].attempts[-1].launches]
        facts["PRORATA_PEERS"] = ",".join(peers)
        if spec.ray:
            facts["PRORATA_RAY_TOKEN"] = job.ray_token
            if len(job.crews) > 1:
                defaults["RAY_TASK_MAX_RETRIES"] = str(_ELASTIC_TASK_RETRIES)
        else:
            host, _, port = peers[0].rpartition(":")
            defaults |= {"MASTER_ADDR": host.strip("[]"), "MASTER_PORT": port}
            defaults |= {"RANK": str(launch.rank), "WORLD_SIZE": str(spec.replicas)}
    return defaults | dict(spec.environment) | facts


def _ray_grant(job: Job) -> str:
    return json.dumps({"resources": dict(job.spec.resources.amounts), "nodes": gang_size(job.spec)})
