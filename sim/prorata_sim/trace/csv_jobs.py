"""Jobs from a table."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from prorata_core import limits
from prorata_core.errors import Invalid, quoted
from prorata_core.units import parse_duration_beside_times
from prorata_sim.trace import sacct
from prorata_sim.trace.columns import (
    JOB_FIELDS,
    NO_TIME_LIMIT,
    RESOURCES,
    Layout,
    by_own_name,
    columns_of,
    parse_layout,
    read_count,
    read_owner,
    read_priority,
    read_role,
    read_shape,
)
from prorata_sim.trace.table import Row, Table
from prorata_sim.trace.workload import Job, Workload

# The years 2000 to 2049, in days since 1900.
_SPREADSHEET_DAYS = range(36_526, 54_789)
_ALIBABA_TIMES = ["submit=creation_time", "start=scheduled_time", "end=deletion_time"]
PRESETS = {
    "alibaba-gpu": parse_layout(
        [
            *_ALIBABA_TIMES,
            "role=qos",
            "cpus=cpu_milli/1000",
            "mem=memory_mib",
            "gpus=num_gpu*gpu_milli/1000",
        ]
    ),
    "alibaba-dlrm": parse_layout(
        [
            *_ALIBABA_TIMES,
            "role=app_name",
            "cpus=cpu_request",
            "mem=memory_request*1024",
            "disk=disk_request*1024",
            "gpus=gpu_request",
            "rdma=rdma_request",
        ]
    ),
}


def read_csv(path: Path, encoding: str, preset: str | None, columns: Sequence[str]) -> Workload:
    """Without `preset`, the header says whether it is sacct's output or fits a preset."""
    given = parse_layout(columns)
    plain = parse_layout(["submit=submit"])
    layouts = [PRESETS[preset]] if preset else [*PRESETS.values(), plain]
    layouts = [layout | given for layout in layouts]
    headers = [columns_of(layout) for layout in layouts]
    table = Table(path, encoding, [*sacct.HEADERS, *headers])
    if sacct.is_sacct(table.columns) and not preset and given.keys() <= {"role"}:
        workload = sacct.read_sacct(path, table, given.get("role"))
    else:
        chosen = table.first_fit(headers)
        open_ended = chosen < len(layouts) - 1 or bool(preset)
        workload = _read_jobs(path, table, layouts[chosen], open_ended)
    if table.rows_above_header:
        workload.remarks["above the header, and taken for a title"] = table.rows_above_header
    workload.remarks += _look_alikes("in the role", (job.role for job in workload.jobs))
    workload.remarks += _look_alikes("with the owner", (job.owner for job in workload.jobs))
    return workload


def _read_jobs(path: Path, table: Table, named: Layout, open_ended: bool) -> Workload:
    layout = by_own_name((*JOB_FIELDS, *RESOURCES), table.columns) | named
    if not layout.keys() & {"duration", "end"} or not layout.keys() - {*JOB_FIELDS}:
        raise Invalid(
            f"{path} needs a column for duration or end, and one for a resource such as cpus; "
            "name them with --column"
        )
    reader = _Reader(layout, Counter(), open_ended, has_steps=sacct.is_sacct(table.columns))
    entries = table.read(columns_of(layout), reader.read)
    jobs = _close_ends([entry for entry in entries if entry])
    submits = [job.submitted_at for job in jobs]
    if all(int(time) in _SPREADSHEET_DAYS for time in submits) and any(t % 1 for t in submits):
        remark = "with a submit time that looks like a spreadsheet's date, taken as seconds"
        reader.remarks[remark] = len(jobs)
    return Workload(jobs, remarks=reader.remarks)


@dataclass(frozen=True, slots=True)
class _Entry:
    """A job whose times may lie outside the trace."""

    job: Job
    submit: float | None
    start: float | None
    end: float | None
    duration: float | None


@dataclass(frozen=True, slots=True)
class _Reader:
    layout: Layout
    remarks: Counter[str]
    open_ended: bool
    """An empty submit or end means before or after the trace, as in the presets' traces."""
    has_steps: bool
    """It is sacct's output, though the user has said what its columns mean."""

    def read(self, row: Row) -> _Entry | None:
        if self.has_steps and sacct.is_step(row):
            self.remarks[sacct.STEPS_REMARK] += 1
            return None
        layout = self.layout
        submit, start, end = (self._time(row, field) for field in ("submit", "start", "end"))
        duration = self._duration(row, "duration")
        self._check_times(submit, start, end, duration)
        amounts = {name: source for name, source in layout.items() if name not in JOB_FIELDS}
        shape = read_shape(row, amounts)
        if not shape:
            self.remarks["left out, asking for no resources"] += 1
            return None
        self.remarks.update(
            f"with no {name}, taken as 0" for name, s in amounts.items() if not s.text(row)
        )
        job = Job(
            submitted_at=0,
            duration_seconds=0,
            role=read_role(self._text(row, "role")),
            shape=shape,
            tasks=read_count(row, layout.get("count"), limits.GANG_SIZE),
            time_limit_seconds=self._time_limit(row),
            priority=read_priority(row, layout.get("priority")),
            owner=read_owner(self._text(row, "owner")),
        )
        return _Entry(job, submit, start, end, duration)

    def _text(self, row: Row, field: str) -> str:
        return self.layout[field].text(row) if field in self.layout else ""

    def _time_limit(self, row: Row) -> float | None:
        """As in Slurm, a limit of 0 is none."""
        if self._text(row, "time_limit").lower() in NO_TIME_LIMIT:
            return None
        return self._duration(row, "time_limit") or None

    def _check_times(
        self, submit: float | None, start: float | None, end: float | None, duration: float | None
    ) -> None:
        no_end = end is None and duration is None
        if not self.open_ended and (submit is None or no_end):
            raise Invalid(
                "it needs a submit time, and a duration or an end; fill it in or remove it"
            )
        known = [time for time in (submit, start, end) if time is not None]
        if known != sorted(known):
            raise Invalid("its times are out of order; they must go submit, start, end")
        if submit is None:
            self.remarks["with no submit time, taken to be there from the start"] += 1
        elif start is None and duration is None and "start" in self.layout:
            self.remarks["with no start time, taken to have run from their submission"] += 1
        if no_end:
            self.remarks["with no end, taken to run until the trace's"] += 1

    def _time(self, row: Row, field: str) -> float | None:
        source = self.layout.get(field)
        if source is None:
            return None
        seconds = source.number(row)
        time = row.time(source.columns[0]) if seconds is None else seconds
        if time is not None and not 0 <= time <= 2 * limits.DURATION_SECONDS:
            raise Invalid(
                f"{field} is {quoted(source.text(row))}, which is out of range for seconds; "
                f"if it is milliseconds, use --column {field}={source.columns[0]}/1000"
            )
        return time

    def _duration(self, row: Row, field: str) -> float | None:
        source = self.layout.get(field)
        if source is None or not source.text(row):
            return None
        seconds = source.number(row)
        return parse_duration_beside_times(source.text(row) if seconds is None else f"{seconds:f}")


def _look_alikes(what: str, names: Iterable[str]) -> Counter[str]:
    """Names are told apart as the master does, but `Sales` beside `sales` is probably a slip."""
    usual: dict[str, str] = {}
    remarks: Counter[str] = Counter()
    for name, rows in Counter(names).most_common():
        letters = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if (twin := usual.setdefault(letters, name)) != name:
            remarks[f"{what} {quoted(name)}, which is kept apart from {quoted(twin)}"] = rows
    return remarks


def _close_ends(entries: list[_Entry]) -> list[Job]:
    times = [
        t for entry in entries for t in (entry.submit, entry.start, entry.end) if t is not None
    ]
    first, last = min(times, default=0.0), max(times, default=0.0)
    jobs = []
    for entry in entries:
        submit = first if entry.submit is None else entry.submit
        began = submit if entry.start is None else entry.start
        ended = last if entry.end is None else entry.end
        duration = ended - began if entry.duration is None else entry.duration
        jobs.append(entry.job._replace(submitted_at=submit, duration_seconds=duration))
    return jobs
