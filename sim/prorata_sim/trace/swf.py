"""The Standard Workload Format of the Parallel Workloads Archive."""

import io
import re
from pathlib import Path

from prorata_core.demands import check_duration
from prorata_core.errors import Invalid, ProrataError, quoted
from prorata_core.resources import Quantities
from prorata_core.units import to_milli
from prorata_sim.trace.lines import read_text
from prorata_sim.trace.workload import Job, Workload

_COLUMNS = 18
_SUBMIT, _RUN, _ALLOCATED, _REQUESTED, _REQUESTED_TIME, _USER, _GROUP = 1, 3, 4, 7, 8, 11, 12
_NUMBER = re.compile(r"-?[0-9]{1,15}(\.[0-9]*)?")
_SIZE = re.compile(r";\s*(MaxProcs|MaxNodes)\s*:\s*([0-9]{1,9})\b", re.IGNORECASE)


def read_swf(path: Path, encoding: str) -> Workload:
    workload, sizes = Workload(), {}
    for number, line in enumerate(io.StringIO(read_text(path, encoding), newline=None), start=1):
        if size := _SIZE.match(line.strip()):
            sizes[size[1].lower()] = int(size[2])
        elif cells := line.partition(";")[0].split():
            try:
                _add_job(workload, cells)
            except ProrataError as error:
                raise Invalid(f"{path}, line {number}: {error}") from None
    workload.processors = sizes.get("maxprocs") or sizes.get("maxnodes")
    return workload


def _add_job(workload: Workload, cells: list[str]) -> None:
    if len(cells) != _COLUMNS:
        raise Invalid(f"it has {len(cells)} columns, and SWF has {_COLUMNS}; mend or remove it")
    for cell in cells:
        if not _NUMBER.fullmatch(cell):
            raise Invalid(f"{quoted(cell)} is not a number; write -1 for what is unknown")
    values = [float(cell) for cell in cells]
    processors = values[_ALLOCATED] if values[_ALLOCATED] > 0 else values[_REQUESTED]
    if values[_SUBMIT] < 0 or values[_RUN] < 0 or processors <= 0:
        workload.remarks["left out, with an unknown submit time, run time or size"] += 1
        return
    group, user = (
        f"{values[column]:.0f}" if values[column] >= 0 else "-unknown" for column in (_GROUP, _USER)
    )
    shape = Quantities({"cpus": to_milli(processors, "the number of processors")})
    job = Job(values[_SUBMIT], values[_RUN], f"group{group}/user{user}", shape, owner=f"user{user}")
    if (limit := values[_REQUESTED_TIME]) > 0:
        job = job._replace(time_limit_seconds=check_duration(limit, "the requested time"))
    workload.jobs.append(job)
