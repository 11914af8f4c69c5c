"""Jobs as tables and as JSON."""

import shlex
import time
from collections.abc import Sequence

from prorata_cli import output
from prorata_cli.output import Styled
from prorata_core.resources.messages import quantities_from_wire
from prorata_core.units import format_moment
from prorata_sdk.jobs import Job, State

_STYLES = {
    "waiting": "yellow",
    "running": "green",
    "stopping": "yellow",
    "failed": "red",
    "node_failed": "red",
}
_NAME_WIDTH = 40


def state_of(job: Job) -> str:
    return State.Name(job.state).lower()


def as_json(job: Job) -> dict[str, object]:
    spec = job.spec
    return {
        "id": job.id,
        "name": spec.name or None,
        "state": state_of(job),
        "owner": job.owner,
        "role": spec.role,
        "command": list(spec.command),
        "resources": dict(sorted(spec.resources.amounts.items())),
        "replicas": spec.replicas,
        "priority": spec.priority,
        "booking": spec.booking or None,
        "waiting": job.waiting,
        "running": job.running,
        "restarts": job.restarts,
        "exit_code": _exit_code(job),
        "reason": job.reason or None,
        "reason_code": job.reason_code or None,
        "remedy": job.remedy or None,
        "submitted_at": job.submitted_at,
        "started_at": job.started_at or None,
        "ended_at": job.ended_at or None,
    }


def launches_as_json(job: Job) -> list[dict[str, object]]:
    return [
        {
            "replica": launch.rank,
            "attempt": launch.attempt,
            "task_id": launch.task_id,
            "agent_id": launch.agent_id,
            "hostname": launch.hostname,
            "state": launch.state,
            "exit_code": _exit_code(launch),
            "message": launch.message or None,
            "started_at": launch.started_at,
            "ended_at": launch.ended_at or None,
        }
        for launch in job.launches
    ]


def print_table(jobs: Sequence[Job], empty: str) -> None:
    rows = [
        (
            job.id,
            _state_cell(job),
            job.spec.role,
            job.owner,
            f"{job.running}/{job.spec.replicas}",
            output.duration(time.time() - job.submitted_at),
            _exit_code(job),
            _title(job),
            job.reason,
        )
        for job in jobs
    ]
    columns = ("job", "state", "role", "owner", "running", "age", "exit", "name", "reason")
    output.table(columns, rows, empty)


def print_details(job: Job) -> None:
    spec = job.spec
    facts = {
        "job": job.id,
        "name": spec.name,
        "state": _state_cell(job),
        "exit code": _exit_code(job),
        "reason": job.reason,
        "remedy": job.remedy,
        "command": shlex.join(spec.command),
        "role": spec.role,
        "owner": job.owner,
        "replicas": f"{spec.replicas} of {output.amounts(quantities_from_wire(spec.resources))}",
        "priority": spec.priority or None,
        "restarts": f"{job.restarts}; the last time, {job.restart_reason}"
        if job.restarts
        else None,
        "submitted": format_moment(job.submitted_at),
    }
    output.fields({name: value for name, value in facts.items() if value not in (None, "")})
    rows = [
        (
            launch.rank,
            launch.attempt,
            Styled(launch.state, _STYLES.get(launch.state, "")),
            _exit_code(launch),
            output.duration((launch.ended_at or time.time()) - launch.started_at),
            launch.agent_id,
            launch.task_id,
            launch.message,
        )
        for launch in job.launches
    ]
    if rows:
        output.say()
        output.table(("replica", "attempt", "state", "exit", "ran", "agent", "task", "note"), rows)


def _state_cell(job: Job) -> Styled:
    return Styled(state_of(job), _STYLES.get(state_of(job), ""))


def _exit_code(ended: Job | Job.Launch) -> int | None:
    return ended.exit_code if ended.HasField("exit_code") else None


def _title(job: Job) -> str:
    title = job.spec.name or shlex.join(job.spec.command)
    return title if len(title) <= _NAME_WIDTH else title[: _NAME_WIDTH - 3] + "..."
