"""The ledger as tables and as CSV."""

import csv
import re
import sys
from collections.abc import Iterable, Mapping, Sequence

from prorata_cli import output
from prorata_cli.times import show_time
from prorata_core.presenters.usage import attempt_json
from prorata_core.units import MILLI, SIZED_RESOURCES, format_size
from prorata_core.wire.accounting_pb2 import Attempt, Total

_NOTHING_RAN = "Nothing that you may see ran in that time."
# Where a cell could begin, and would be a formula.
_BEFORE_FORMULA = re.compile(r'(?:^|(?<=;))(?=[\s"]*[-=+@])')
_ATTEMPT_COLUMNS = (
    "job", "task_id", "launch_id", "owner", "role", "hostname", "outcome", "estimated",
    "exit_code", "cpu_seconds", "peak_memory_bytes",
)  # fmt: skip


def print_totals(by: str, totals: Sequence[Total]) -> None:
    names = _names(total.hours for total in totals)
    headings = [f"{name} GiB-h" if name in SIZED_RESOURCES else f"{name}-h" for name in names]
    rows = [
        [
            total.name,
            total.attempts,
            *(_hours(name, total.hours.get(name, 0)) for name in names),
            _borrowed(total),
            _hours("cpus", total.cpu_hours_used),
            _size(total.peak_memory_bytes),
        ]
        for total in totals
    ]
    columns = [by, "attempts", *headings, "borrowed", "cpus-h used", "peak mem"]
    output.table(columns, rows, _NOTHING_RAN)


def print_totals_csv(by: str, totals: Sequence[Total]) -> None:
    names = _names(total.hours for total in totals)
    held = [f"{name}_mib_hours" if name in SIZED_RESOURCES else f"{name}_hours" for name in names]
    borrowed = [f"borrowed_{column}" for column in held]
    _print_csv(
        [by, "attempts", *held, *borrowed, "cpu_hours_used", "peak_memory_bytes"],
        (
            [
                total.name,
                total.attempts,
                *(total.hours.get(name, 0.0) for name in names),
                *(total.borrowed_hours.get(name, 0.0) for name in names),
                total.cpu_hours_used,
                total.peak_memory_bytes or None,
            ]
            for total in totals
        ),
    )


def print_attempts(attempts: Sequence[Attempt]) -> None:
    rows = [
        [
            each.job,
            each.task_id,
            each.owner,
            each.phases[0].role,
            each.hostname,
            output.amounts({name: round(n * MILLI) for name, n in each.resources.items()}),
            _terms(each),
            show_time(each.launched_at),
            output.duration(each.ended_at - each.launched_at) + "+" * each.estimated,
            each.outcome,
        ]
        for each in attempts
    ]
    columns = "job task owner role node resources terms launched ran outcome"
    output.table(columns.split(), rows, _NOTHING_RAN)


def print_attempts_csv(attempts: Sequence[Attempt], since: float, until: float) -> None:
    """Only the seconds in the window count, so that no two months' files bill the same ones."""
    names = _names(attempt.resources for attempt in attempts)
    held = [f"{name}_mib" if name in SIZED_RESOURCES else name for name in names]
    _print_csv(
        [*_ATTEMPT_COLUMNS, "terms", "launched_at", "ended_at", "seconds", *held],
        (
            [
                *map(attempt_json(each).get, _ATTEMPT_COLUMNS),
                _terms(each),
                show_time(each.launched_at),
                None if each.outcome == "running" else show_time(each.ended_at),
                min(each.ended_at, until) - max(each.launched_at, since),
                *(each.resources.get(name, 0.0) for name in names),
            ]
            for each in attempts
        ),
    )


def _print_csv(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    # Every text is quoted, since some spreadsheets also split cells at a semicolon.
    writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_cell, columns))
    writer.writerows(map(_cell, row) for row in rows)


def _cell(value: object) -> object:
    """A spreadsheet would run text that looks like a formula."""
    if isinstance(value, float):
        return round(value, 6)
    return _BEFORE_FORMULA.sub("'", output.safe(value)) if isinstance(value, str) else value


def _names(amounts: Iterable[Mapping[str, float]]) -> list[str]:
    return sorted({"cpus"}.union(*amounts))


def _hours(name: str, hours: float) -> str | None:
    hours /= 1024 if name in SIZED_RESOURCES else 1
    return f"{hours:,.2f}" if hours >= 0.1 else f"{hours:.4f}" if hours else None


def _size(size_bytes: int) -> str | None:
    return format_size(size_bytes) if size_bytes else None


def _borrowed(total: Total) -> str | None:
    """The largest part of any one resource's hours."""
    parts = [hours / total.hours[name] for name, hours in total.borrowed_hours.items() if hours]
    return output.percent(max(parts)) if parts else None


def _terms(attempt: Attempt) -> str:
    return " then ".join("borrowed" if phase.borrowed else "firm" for phase in attempt.phases)
