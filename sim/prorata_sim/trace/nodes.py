"""The cluster that a workload is replayed on."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, reduce
from operator import or_
from pathlib import Path

from prorata_core import limits
from prorata_core.errors import Invalid, OverLimit
from prorata_core.resources import Quantities
from prorata_core.units import MILLI
from prorata_sim.trace.columns import (
    RESOURCES,
    Source,
    by_own_name,
    columns_of,
    parse_layout,
    read_count,
    read_shape,
)
from prorata_sim.trace.table import Row, Table
from prorata_sim.trace.workload import Job, Workload

_ALIBABA = parse_layout(["cpus=cpu_milli/1000", "mem=memory_mib", "gpus=gpu"])


def read_nodes(path: Path, encoding: str, resources: Sequence[str]) -> list[Quantities]:
    """A row for each node, or with `count` for each kind. `resources` are those that jobs use."""
    layouts = [_ALIBABA, *({name: Source((name,))} for name in (*resources, "cpus"))]
    headers = [columns_of(layout) for layout in layouts]
    table = Table(path, encoding, headers)
    layout = (
        by_own_name((*RESOURCES, *resources), table.columns) | layouts[table.first_fit(headers)]
    )

    def read(row: Row) -> tuple[Quantities, int]:
        shape = read_shape(row, layout)
        if not shape:
            raise Invalid("the node has no resources; fill it in or remove it")
        return shape, read_count(row, Source(("count",)), limits.AGENTS)

    kinds = table.read([*columns_of(layout), "count"], read)
    check_size(sum(count for _, count in kinds))
    return [shape for shape, count in kinds for _ in range(count)]


def nodes_for(workload: Workload, count: int | None, each: Quantities | None) -> list[Quantities]:
    """What is not given comes from the file's header, or else from the workload's peak."""
    if workload.processors and not each:
        return [
            Quantities({"cpus": math.ceil(workload.processors / (count or 1)) * MILLI})
        ] * check_size(count or 1)
    each = each or _with_whole_gpus(reduce(or_, {job.shape for job in workload.jobs}))
    if count is None:
        wanted = (
            Quantities({"cpus": workload.processors * MILLI})
            if workload.processors
            else _peak(workload.jobs)
        )
        count = max((math.ceil(wanted[name] / n) for name, n in each.items()), default=1)
    return [each] * check_size(max(1, count))


def fitted(workload: Workload, nodes: Sequence[Quantities]) -> Workload:
    """Make a gang of each job whose tasks are larger than any node, over as few as will hold it."""
    kinds = Counter(nodes)
    split = cache(lambda shape, tasks: _split(shape, tasks, kinds))
    jobs, remarks = [], workload.remarks.copy()
    for job in workload.jobs:
        if (asked := _runnable(job.shape)) != job.shape:
            remarks["with more than one GPU and part of another, rounded up"] += 1
        shape, tasks = split(asked, job.tasks)
        jobs.append(job._replace(shape=shape, tasks=tasks))
        if tasks != job.tasks:
            remarks["larger than any node, and spread over several as a gang"] += 1
    return replace(workload, jobs=jobs, remarks=remarks)


def _split(shape: Quantities, tasks: int, kinds: Counter[Quantities]) -> tuple[Quantities, int]:
    """Equal parts, sized for some kind of node. What no such gang would fit is left as it is."""
    if any(shape <= node for node in kinds):
        return shape, tasks
    usable = [node for node in kinds if all(name in node for name in shape)]
    needed = {max(math.ceil(n / node[name]) for name, n in shape.items()) for node in usable}
    for parts in sorted(n for n in needed if n * tasks <= limits.GANG_SIZE):
        part = _runnable(Quantities({name: max(1, n // parts) for name, n in shape.items()}))
        if sum(kinds[node] * (node // part) for node in usable) >= parts * tasks:
            return part, parts * tasks
    return shape, tasks


def _runnable(shape: Quantities) -> Quantities:
    """A task has either whole GPUs or a part of one."""
    return _with_whole_gpus(shape) if shape["gpus"] > MILLI else shape


def _with_whole_gpus(shape: Quantities) -> Quantities:
    return shape | Quantities({"gpus": math.ceil(shape["gpus"] / MILLI) * MILLI})


def check_size(count: int) -> int:
    if not count:
        raise Invalid("the cluster has no nodes; list at least one")
    if count > limits.AGENTS:
        raise OverLimit(f"{count:,} nodes are too many; use at most {limits.AGENTS:,}")
    return count


def _peak(jobs: Sequence[Job]) -> Quantities:
    """The most of each resource that is in use at once, if no job waits."""
    changes = [(job.submitted_at, 1, index) for index, job in enumerate(jobs)]
    changes += [(j.submitted_at + max(j.duration_seconds, 1e-3), -1, i) for i, j in enumerate(jobs)]
    used = peak = Quantities()
    for _, sign, index in sorted(changes):
        size = jobs[index].shape * jobs[index].tasks
        used = used + size if sign > 0 else used - size
        peak |= used
    return peak
