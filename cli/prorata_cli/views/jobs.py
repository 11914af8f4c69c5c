"""Jobs as tables."""

import math
import shlex
import textwrap
import time
from collections.abc import Iterable, Sequence

from prorata_cli import output
from prorata_cli.output import Styled
from prorata_core.presenters.jobs import exit_code_of, state_of
from prorata_core.resources.messages import quantities_from_wire
from prorata_core.units import format_duration, format_moment, format_size
from prorata_sdk.jobs import Job

_STYLES = {
    "waiting": "yellow",
    "running": "green",
    "stopping": "yellow",
    "failed": "red",
    "node_failed": "red",
}
_NAME_WIDTH = 40
_LIST_WIDTH = 200


def print_table(jobs: Sequence[Job], empty: str) -> None:
    rows = [
        (
            job.id,
            _state_cell(job),
            job.spec.role,
            job.owner,
            f"{job.running}/{job.spec.replicas}",
            output.duration(time.time() - job.submitted_at),
            exit_code_of(job),
            title_of(job),
            f"expected to start {output.time_to(job.expected_start)}: {job.reason}"
            if job.expected_start
            else job.reason,
        )
        for job in jobs
    ]
    columns = ("job", "state", "role", "owner", "running", "age", "exit", "name", "reason")
    output.table(columns, rows, empty)
    if lost := next((job for job in jobs if job.reason_code == "unreachable"), None):
        output.warn(f"job {lost.id} is on a node that is unreachable: {lost.remedy}")


def print_details(job: Job) -> None:
    spec = job.spec
    facts = {
        "job": job.id,
        "name": spec.name,
        "state": _state_cell(job),
        "exit code": exit_code_of(job),
        "reason": job.reason,
        "remedy": job.remedy,
        "expected start": expected_start(job.expected_start) if job.expected_start else None,
        "command": shlex.join(spec.command),
        "image": spec.image,
        "role": spec.role,
        "owner": job.owner,
        "replicas": f"{spec.replicas} of {output.amounts(quantities_from_wire(spec.resources))}",
        "used": _used(job),
        "ranks": _listed(map(str, spec.ranks)),
        "max parallel": spec.max_parallel or None,
        "after": _listed(spec.after),
        "after any": _listed(spec.after_any),
        "after failed": _listed(spec.after_failed),
        "rerun of": job.rerun_of,
        "scheduled by": job.scheduled_by,
        "runs": job.schedule.runs or None,
        "last jobs": _listed(job.schedule.last_job_ids),
        "borrowed": job.borrowed or None,
        "same": spec.same,
        "spread": spec.spread,
        "time limit": format_duration(spec.time_limit_seconds) if spec.time_limit_seconds else None,
        "rerun after": _lease(spec.rerun_after_seconds),
        "restart": spec.restart,
        "health check": spec.health_check,
        "address": _listed(_address(x) for x in job.launches if x.address and not x.ended_at),
        "outputs": _listed(spec.outputs),
        "kept": _listed(_kept(each) for each in job.kept if each.size),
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
            exit_code_of(launch),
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
    warn_of_unkept_files(job)


def warn_of_unkept_files(job: Job) -> None:
    for kind, what in (Job.Kept.OUTPUTS, "outputs"), (Job.Kept.CHECKPOINT, "latest checkpoint"):
        if lost := next((each for each in job.kept if each.kind == kind and each.problem), None):
            output.warn(f"job {job.id} lacks the {what} of replica {lost.rank}: {lost.problem}")


def _address(launch: Job.Launch) -> str:
    return launch.address + " (unhealthy)" * (launch.HasField("healthy") and not launch.healthy)


def _kept(kept: Job.Kept) -> str:
    what = Job.Kept.Kind.Name(kept.kind).lower()
    return f"{what} of replica {kept.rank}, attempt {kept.attempt} ({format_size(kept.size)})"


def expected_start(moment: float) -> str:
    return f"{output.time_to(moment)}, at {format_moment(moment)}"


def _used(job: Job) -> str | None:
    """The most that any attempt has used, against what each replica asks for."""
    measured = [e for e in job.launches if e.HasField("cpu_seconds") and _seconds_measured(e) > 0]
    if not measured:
        return None
    asked = quantities_from_wire(job.spec.resources)
    cpus = max(each.cpu_seconds / _seconds_measured(each) for each in measured)
    said = f"{cpus:.2f} of {output.amount('cpus', asked['cpus'])} cpus on average"
    if peak_bytes := max(each.peak_memory_bytes for each in measured):
        limit = f" of {output.size(asked['mem'])}" if asked["mem"] else ""
        said += f", {format_size(peak_bytes)}{limit} mem at the peak"
    running = [each for each in job.launches if not each.ended_at]
    covered = sum(each.HasField("cpu_seconds") for each in running)
    if covered < len(running):
        return f"{said} so far; this covers {covered:,} of {len(running):,} running launches"
    return said + " so far" * bool(running)


def _seconds_measured(launch: Job.Launch) -> float:
    return launch.measured_seconds or launch.ended_at - launch.started_at


def _lease(seconds: float) -> str | None:
    return "never" if seconds == math.inf else format_duration(seconds) if seconds else None


def _listed(items: Iterable[str]) -> str:
    return textwrap.shorten(", ".join(items), _LIST_WIDTH, placeholder=" ...")


def _state_cell(job: Job) -> Styled:
    return Styled(state_of(job), _STYLES.get(state_of(job), ""))


def title_of(job: Job) -> str:
    title = job.spec.name or shlex.join(job.spec.command)
    return title if len(title) <= _NAME_WIDTH else title[: _NAME_WIDTH - 3] + "..."
