"""Jobs from Slurm's accounting, as `sacct -P` or `sacct -p` prints them."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

from prorata_core import limits
from prorata_core.errors import Invalid, quoted
from prorata_core.resources import Quantities
from prorata_core.units import MILLI, parse_amount, parse_duration
from prorata_sim.trace.columns import (
    NO_TIME_LIMIT,
    RESOURCES,
    Source,
    read_owner,
    read_priority,
    read_role,
)
from prorata_sim.trace.table import Row, Table
from prorata_sim.trace.workload import Job, Workload

COMMAND = (
    "sacct -aP -S START -o JobID,Account,User,Submit,Start,End,Elapsed,Timelimit,State,AllocTRES"
)
STEPS_REMARK = "left out, being steps of jobs"

# Each lists the fields that can give one fact, the best first.
_ID = ("jobid", "jobidraw")
_ELAPSED = ("elapsedraw", "elapsed")
_CPUS = ("alloccpus", "ncpus", "reqcpus")
_NODES = ("allocnodes", "nnodes", "reqnodes")
_TRES = ("alloctres", "reqtres")
_TELLTALE = (*_ID, *_ELAPSED, *_CPUS, *_NODES, *_TRES, "reqmem")
_USED = (
    *_TELLTALE,
    *("submit", "start", "end", "state", "account", "user", "cluster", "allocgres", "reqgres"),
    *("timelimit", "timelimitraw", "priority"),
)
# sacct quotes nothing, and these may hold a bar.
_FREE_TEXT = (
    *("jobname", "constraints", "submitline", "workdir", "extra", "stdin", "stdout", "stderr"),
    *("comment", "admincomment", "systemcomment"),
)

HEADERS = list(combinations(_TELLTALE, 2))
"""A header of sacct's has one of these pairs."""

_STEP = re.compile(r"[0-9]+([_+][0-9]+)?\.(batch|extern|interactive|TBD|[0-9]+(\+[0-9]+)?)", re.I)
_NO_TIME = ("", "unknown", "none")
# Slurm is younger. A smaller number is a date that a spreadsheet has made into a count of days.
_EARLIEST_TIME = 10**9
# Slurm before 21.08 says whether the memory is for each CPU or each node, or `?` for neither.
_MEMORY = re.compile(r"(?P<size>.*?)(?P<each>[cn?]?)")
_COUNT = re.compile(r"(?P<number>[0-9]{1,9}(\.[0-9]+)?)(?P<kilo>K?)")
_GRES_GPUS = re.compile(r"(?:gres[/:])?gpu(?::[^:(]+)??(?::([0-9]{1,9}))?(?:\(.*\))?")
_TAKEN_TRES = re.compile(r"cpu|mem|node|billing|energy|gres/gpu(:.*|mem|util)?")


def is_sacct(columns: Collection[str]) -> bool:
    """A table that uses our own names for its columns is not, whatever else it has."""
    ours = {"duration", "role", "count", *RESOURCES}
    return sum(name in columns for name in _TELLTALE) > 1 and ours.isdisjoint(columns)


def is_step(row: Row) -> bool:
    """Without an id, a step is known by having no user or partition."""
    if job_id := _first(row, _ID):
        return bool(_STEP.fullmatch(job_id))
    return any(row.cells.get(name) == "" for name in ("user", "partition"))


def read_sacct(path: Path, table: Table, role: Source | None) -> Workload:
    """Without `role`, a job's role is its account and user."""
    joined = {column: column.replace("_", "") for column in table.columns}
    table.columns = [joined[name] if joined[name] in _USED else name for name in table.columns]
    _check_fields(path, {*table.columns}, role)
    reader = _Reader(role)
    table.read(_USED, reader.read, unquoted=_FREE_TEXT)
    return reader.workload()


def _check_fields(path: Path, columns: set[str], role: Source | None) -> None:
    if role and role.columns[0] not in columns:
        raise Invalid(f"{path} has no column {role.columns[0]}; add it to sacct's -o")
    needs = {
        "JobID": not columns.isdisjoint((*_ID, "user", "partition")),
        "Submit": not columns.isdisjoint(("submit", "start")),
        "Elapsed": not columns.isdisjoint(_ELAPSED) or {"start", "end"} <= columns,
        "AllocTRES": not columns.isdisjoint((*_TRES, *_CPUS)),
    }
    if missing := [name for name, met in needs.items() if not met]:
        raise Invalid(f"{path} is sacct's output without {' or '.join(missing)}; run `{COMMAND}`")


@dataclass(slots=True)
class _Reader:
    role: Source | None
    remarks: Counter[str] = field(default_factory=Counter)
    jobs: dict[object, tuple[Job, float | None]] = field(default_factory=dict)
    """Each with its start, if its duration is not known and so runs to `last_time`."""
    last_time: float = 0.0

    def read(self, row: Row) -> None:
        if is_step(row):
            self.remarks[STEPS_REMARK] += 1
            return
        submit, start, end = (_time(row, name) for name in ("submit", "start", "end"))
        self.last_time = max(self.last_time, submit or 0, start or 0, end or 0)
        duration = _duration(row, start, end)
        if _never_ran(row, start, duration):
            self.remarks["left out, having never run"] += 1
            return
        arrival = start if submit is None else submit
        if arrival is None:
            raise Invalid("it has no submit time; fill it in or remove it")
        shape, nodes = self._size(row)
        if not shape:
            self.remarks["left out, asking for no resources"] += 1
            return
        self._remark_on(row, submit, end)
        job = Job(
            arrival,
            duration or 0,
            self._role(row),
            shape,
            nodes,
            _time_limit(row),
            read_priority(row, Source(("priority",))),
            read_owner(row.text("user")),
        )
        # A job that spans two months is in the output for each. A requeued one has another start.
        job_id = _first(row, _ID)
        key = (row.text("cluster"), job_id, submit, start) if job_id else len(self.jobs)
        if key in self.jobs:
            self.remarks["left out, being repeated further down"] += 1
        self.jobs[key] = job, start if duration is None else None

    def workload(self) -> Workload:
        jobs = [
            job if start is None else job._replace(duration_seconds=self.last_time - start)
            for job, start in self.jobs.values()
        ]
        return Workload(jobs, remarks=self.remarks)

    def _remark_on(self, row: Row, submit: float | None, end: float | None) -> None:
        if submit is None:
            self.remarks["with no submit time, taken to arrive when they started"] += 1
        if ("end" in row.cells and end is None) or _state(row) in ("RUNNING", "SUSPENDED"):
            self.remarks["still running, taken to end when the trace does"] += 1
        if "+" in row.text("jobid"):
            self.remarks["in heterogeneous jobs, whose parts start on their own"] += 1

    def _role(self, row: Row) -> str:
        path = "/".join(filter(None, (row.text("account"), row.text("user"))))
        return read_role(self.role.text(row) if self.role else "-".join(path.split()))

    def _size(self, row: Row) -> tuple[Quantities, int]:
        """What it had on each node, and how many nodes. What it got comes before what it asked."""
        got, asked = (_tres(row, name) for name in _TRES)
        cpus = _count(got.get("cpu") or _first(row, _CPUS) or asked.get("cpu"), "CPUs")
        stated = _count(got.get("node") or _first(row, _NODES) or asked.get("node"), "nodes")
        nodes = max(1, stated)
        if nodes > limits.GANG_SIZE:
            raise Invalid(f"it has over {limits.GANG_SIZE:,} nodes; remove it")
        memory = _memory(got.get("mem") or row.text("reqmem") or asked.get("mem", ""), cpus, nodes)
        gpus = (
            _tres_gpus(got)
            or _gres_gpus(row.text("allocgres"))
            or _tres_gpus(asked)
            or _gres_gpus(row.text("reqgres")) * nodes
        )
        if not stated:
            self.remarks["with no number of nodes, taken to be on one"] += 1
        if not memory and "reqmem" in row.cells:
            self.remarks["with no mem, taken as 0"] += 1
        self.remarks.update(
            f"with {quoted(name)}, which is not replayed"
            for name in got or asked
            if not _TAKEN_TRES.fullmatch(name)
        )
        total = {"cpus": cpus * MILLI, "mem": memory, "gpus": gpus * MILLI}
        return Quantities({name: milli // nodes for name, milli in total.items()}), nodes


def _first(row: Row, names: Collection[str]) -> str:
    return next(filter(None, map(row.text, names)), "")


def _state(row: Row) -> str:
    """Without the rest of `CANCELLED by 1000`."""
    return row.text("state").upper().partition(" ")[0].rstrip("+")


def _time(row: Row, name: str) -> float | None:
    time = None if row.text(name).lower() in _NO_TIME else row.time(name)
    if time is not None and not _EARLIEST_TIME <= time <= 2 * limits.DURATION_SECONDS:
        raise Invalid(
            f"{name} is {quoted(row.text(name))}, which is not seconds since 1970; "
            "use the file as sacct wrote it"
        )
    return time


def _duration(row: Row, start: float | None, end: float | None) -> float | None:
    """Elapsed is best, since Start and End are by a local clock that changes twice a year."""
    if (elapsed := _first(row, _ELAPSED)) not in ("", "INVALID"):
        return parse_duration(elapsed)
    if start is None and end is not None and not row.text("start"):
        raise Invalid("it has no elapsed time and no start; fill it in or remove it")
    if start is None or end is None:
        return None
    if end < start:
        raise Invalid("it ends before it starts, as when the clocks go back; add the field Elapsed")
    return end - start


def _time_limit(row: Row) -> float | None:
    """TimelimitRaw is in minutes. A limit of 0 is none."""
    typed = _first(row, ("timelimit", "timelimitraw"))
    if typed.lower() in NO_TIME_LIMIT:
        return None
    return parse_duration(f"{typed}m" if typed.isdecimal() else typed) or None


def _never_ran(row: Row, start: float | None, duration: float | None) -> bool:
    if _state(row) in ("PENDING", "REVOKED"):
        return True
    if duration:
        return False
    # Older Slurms give a job that was cancelled in the queue a start, equal to its end.
    return (
        (start is None and ("start" in row.cells or duration is None))
        or _state(row) == "CANCELLED"
        or row.cells.get("alloctres") == ""
        or row.text("nodelist") == "None assigned"
    )


def _tres(row: Row, name: str) -> dict[str, str]:
    """From `cpu=8,gres/gpu=2,mem=32G,node=1`."""
    items = [item.strip().partition("=") for item in row.text(name).split(",") if item.strip()]
    if not all(equals for _, equals, _ in items):
        raise Invalid(f"{name} is {quoted(row.text(name))}; write it like cpu=8,mem=32G,node=1")
    return {kind.lower(): amount for kind, _, amount in items}


def _count(text: str | None, what: str) -> int:
    """sacct writes 2048 as `2K`."""
    match = _COUNT.fullmatch(text or "0")
    if not match or not (match["kilo"] or float(match["number"]).is_integer()):
        raise Invalid(f"the number of {what} is {quoted(text or '')}; use a whole number")
    return round(float(match["number"]) * (1024 if match["kilo"] else 1))


def _memory(text: str, cpus: int, nodes: int) -> int:
    """Of the whole job, in thousandths of a MiB."""
    match = _MEMORY.fullmatch(text.lower())
    if not match or not match["size"]:
        return 0
    return parse_amount("mem", match["size"]) * {"c": cpus, "n": nodes}.get(match["each"], 1)


def _tres_gpus(tres: dict[str, str]) -> int:
    """`gres/gpu` is the total, and `gres/gpu:a100` counts the same GPUs again by their type."""
    by_type = (amount for kind, amount in tres.items() if kind.startswith("gres/gpu:"))
    return _count(tres.get("gres/gpu"), "GPUs") or sum(_count(n, "GPUs") for n in by_type)


def _gres_gpus(text: str) -> int:
    """From `gpu`, `gpu:2` or `gpu:v100:2`, as Slurm before 20.11 wrote them."""
    matches = map(_GRES_GPUS.fullmatch, text.split(","))
    return sum(int(match[1] or 1) for match in matches if match)
