"""The ledger's totals and attempts."""

from collections.abc import Mapping

from prorata_core.presenters import Json
from prorata_core.wire.accounting_pb2 import Attempt, Total

_DIGITS = 9


def add_total(total: Total, part: Total) -> None:
    """The totals of a query come in parts, one on each page."""
    total.name, total.start = part.name, part.start
    for ours, theirs in (total.hours, part.hours), (total.borrowed_hours, part.borrowed_hours):
        for name, hours in theirs.items():
            ours[name] += hours
    total.cpu_hours_used += part.cpu_hours_used
    total.peak_memory_bytes = max(total.peak_memory_bytes, part.peak_memory_bytes)
    total.attempts += part.attempts


def total_json(by: str, total: Total) -> Json:
    return {
        by: total.name,
        "hours": _hours(total.hours),
        "borrowed_hours": _hours(total.borrowed_hours),
        "cpu_hours_used": round(total.cpu_hours_used, _DIGITS),
        "peak_memory_bytes": total.peak_memory_bytes or None,
        "attempts": total.attempts,
    }


def attempt_json(attempt: Attempt) -> Json:
    return {
        "job": attempt.job,
        "task_id": attempt.task_id,
        "launch_id": attempt.launch_id,
        "framework_id": attempt.framework_id,
        "owner": attempt.owner,
        "role": attempt.phases[0].role,
        "agent_id": attempt.agent_id,
        "hostname": attempt.hostname,
        "resources": dict(sorted(attempt.resources.items())),
        "phases": [
            {"since": phase.since, "role": phase.role, "borrowed": phase.borrowed}
            for phase in attempt.phases
        ],
        "launched_at": attempt.launched_at,
        "ended_at": None if attempt.outcome == "running" else attempt.ended_at,
        "outcome": attempt.outcome,
        "estimated": attempt.estimated,
        "exit_code": attempt.exit_code if attempt.HasField("exit_code") else None,
        "cpu_seconds": attempt.cpu_seconds if attempt.HasField("cpu_seconds") else None,
        "peak_memory_bytes": attempt.peak_memory_bytes or None,
    }


def _hours(hours: Mapping[str, float]) -> dict[str, float]:
    return {name: round(amount, _DIGITS) for name, amount in sorted(hours.items())}
