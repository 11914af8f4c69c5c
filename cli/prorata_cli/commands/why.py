"""`prorata why`."""

import contextlib
from typing import Annotated

import typer

from prorata_cli import options, output
from prorata_cli.output import Styled
from prorata_cli.views.jobs import expected_start
from prorata_core.endpoint import Endpoint
from prorata_core.errors import NotFound, quoted
from prorata_core.presenters import Json
from prorata_core.presenters.jobs import job_json, state_of
from prorata_sdk import Operator
from prorata_sdk.jobs import Job, JobClient, State

app = typer.Typer()


@app.command()
@options.blocking
async def why(
    subject: Annotated[str, typer.Argument(metavar="JOB|FRAMEWORK|ROLE", show_default=False)],
    master: options.Master = None,
    as_json: options.Json = False,
) -> None:
    """Say why a job, framework or role is waiting, and what would unblock it."""
    endpoint = Endpoint.find(master)
    if subject.isascii() and subject.isdecimal():
        async with JobClient(endpoint) as client:
            with contextlib.suppress(NotFound):
                _tell_of_job(await client.get(subject), as_json)
                return
    async with Operator(endpoint) as operator:
        reasons = await _reasons(operator, subject)
    if as_json:
        output.print_json(reasons)
        return
    for each in reasons:
        who = f"{each['framework'] or 'a framework'} in {each['role']}"
        output.say(Styled(who, "bold"), f": {each['reason']}")
        _say_outlook(each["expected_start"], each["remedy"])
    if not reasons:
        output.say(f"Nothing is waiting in {subject}.")


def _tell_of_job(job: Job, as_json: bool) -> None:
    if as_json:
        output.print_json(job_json(job))
        return
    state = state_of(job)
    if job.state == State.FAILED:
        state = f"failed with exit code {job.exit_code}"
    elif job.state == State.RUNNING and job.waiting:
        state = f"has {job.running} running and {job.waiting} waiting"
    elif job.state != State.SUCCEEDED:
        state = f"{'was' if job.ended_at else 'is'} {state}"
    output.say(Styled(f"job {job.id} {state}", "bold"), f": {job.reason}" if job.reason else "")
    _say_outlook(job.expected_start, job.remedy)
    if job.restarts:
        times = output.count(job.restarts, "time")
        output.say(f"  It was queued again {times}. The last time, {job.restart_reason}")


def _say_outlook(start: float | None, remedy: str) -> None:
    if start:
        output.say(f"  Expected start: {expected_start(start)}")
    if remedy:
        output.say(f"  To unblock it: {remedy}")


async def _reasons(operator: Operator, subject: str) -> list[Json]:
    """Why the role or the frameworks that `subject` names are waiting, each reason once."""
    frameworks = [each.framework_info for each in (await operator.frameworks()).frameworks]
    names = {info.id.value: info.name for info in frameworks}
    named = [id for id, name in names.items() if subject in (id, name)]
    is_role = any(role.config.role == subject for role in (await operator.roles()).roles)
    if not (named or is_role or subject == "*"):
        raise NotFound(
            f"{quoted(subject)} is no job, framework or role of yours; "
            "see `prorata jobs`, `frameworks` and `roles`"
        )
    said = await operator.explain(role=subject) if is_role else []
    for framework_id in named:
        said += await operator.explain(framework_id=framework_id)
    reasons = {
        (each.framework_id.value, each.role, each.reason, each.expected_start): {
            "framework": names.get(each.framework_id.value, ""),
            "framework_id": each.framework_id.value,
            "role": each.role,
            "reason": each.reason,
            "reason_code": each.code,
            "remedy": each.remedy,
            "expected_start": each.expected_start or None,
        }
        for each in said
    }
    return list(reasons.values())
