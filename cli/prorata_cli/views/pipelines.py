"""Pipelines and schedules as tables."""

from collections.abc import Sequence

from prorata_cli import output
from prorata_cli.views.jobs import expected_start, title_of
from prorata_sdk.jobs import Job


def print_submitted(jobs: Sequence[Job]) -> None:
    rows = [(job.id, title_of(job), job.reason) for job in jobs]
    output.table(("job", "name", "reason"), rows)


def print_forecast(jobs: Sequence[Job]) -> None:
    rows = [(title_of(job), job.spec.role, _start(job), job.reason) for job in jobs]
    output.table(("name", "role", "would start", "reason"), rows)
    output.note("Nothing was submitted.")


def print_new_schedule(job: Job) -> None:
    output.say(job.id)
    output.note(
        f"job {job.id} is a schedule in {job.schedule.time_zone}. Its first run is "
        f"{expected_start(job.schedule.next_at)}; `prorata kill {job.id}` ends it"
    )


def print_schedules(jobs: Sequence[Job]) -> None:
    rows = [
        (
            job.id,
            title_of(job),
            job.owner,
            job.schedule.cron,
            job.schedule.time_zone,
            f"held by {job.held_by}" if job.held_by else output.time_to(job.schedule.next_at),
            job.schedule.runs,
            job.schedule.skipped,
            _span(job.schedule.last_job_ids),
        )
        for job in jobs
    ]
    columns = ("job", "name", "owner", "cron", "zone", "next", "runs", "skipped", "last jobs")
    output.table(columns, rows, "No schedules. Try `prorata run --schedule`.")


def _start(job: Job) -> str:
    if job.reason_code == "now":
        return "now"
    if job.reason_code == "dependency_failed":
        return "never"
    return expected_start(job.expected_start) if job.expected_start else "not known"


def _span(job_ids: Sequence[str]) -> str:
    """The jobs of one run are numbered in a row."""
    return f"{job_ids[0]}-{job_ids[-1]}" if len(job_ids) > 1 else "".join(job_ids)
