"""`prorata sim trace`."""

import asyncio
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from prorata_cli import options, output
from prorata_cli.times import parse_past
from prorata_core.errors import Invalid
from prorata_core.garbage import collect_seldom
from prorata_core.resources import Quantities

if TYPE_CHECKING:
    from prorata_core.settings import Settings
    from prorata_sim.trace.workload import Workload

Format = Literal["swf", "csv", "alibaba-gpu", "alibaba-dlrm"]
_POLICIES = ("hdrf", "mesos")
_PROGRESS_STEPS = 5


def trace(
    file: Annotated[
        Path | None,
        typer.Argument(
            help="SWF, CSV or the output of sacct -P, gzipped or not. Default: the ledger."
        ),
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Of the ledger: a date, or 30d for ago.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="As --since.")] = None,
    config: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A prorata.yaml whose roles to try. Repeat to compare."),
    ] = None,
    fairness: Annotated[
        list[str] | None, typer.Option(metavar="hdrf|mesos", help="Repeat to compare.")
    ] = None,
    time_limits: Annotated[
        list[str] | None,
        typer.Option(
            metavar="given|none|exact",
            help="The file's, none, or each job's run time. Repeat to compare.",
        ),
    ] = None,
    file_format: Annotated[
        Format | None, typer.Option("--format", "--preset", help="Default: by its name and header.")
    ] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FIELD=COLUMN",
            help="Where a CSV has submit, duration, start, end, role, count, time_limit, "
            "priority, owner or a resource, as in cpus=cpu_milli/1000.",
        ),
    ] = None,
    encoding: Annotated[str, typer.Option(metavar="NAME", help="Of the files.")] = "utf-8-sig",
    node_list: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A CSV with a row for each node.")
    ] = None,
    nodes: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The number of nodes.")
    ] = None,
    resources: Annotated[
        str | None, typer.Option(metavar="RESOURCES", help="Of each node: 'cpus:64;mem:256GiB'.")
    ] = None,
    compress: Annotated[
        float, typer.Option(metavar="FACTOR", help="Jobs arrive this many times as fast.")
    ] = 1.0,
    seed: Annotated[int, typer.Option(metavar="N", help="Orders nodes, and jobs that tie.")] = 0,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw a PNG, SVG or PDF.")
    ] = None,
    master: options.Master = None,
    as_json: options.Json = False,
) -> None:
    """Replay a workload through the master, to try weights and quota before applying them."""
    from prorata_sim.trace.nodes import fitted, nodes_for, read_nodes
    from prorata_sim.trace.run import Replay
    from prorata_sim.trace.workload import TIME_LIMITS, compressed, with_time_limits

    if node_list and (nodes or resources):
        raise Invalid("--node-list says what the nodes are; leave out --nodes and --resources")
    draw = _drawer(plot)
    policies = _policies(config or [], fairness or [])
    limit_rules = _chosen("--time-limits", time_limits or [], TIME_LIMITS)
    own_nodes: list[Quantities] = []
    if file is None:
        if file_format or column:
            raise Invalid("--format and --column describe a file; name one")
        workload, own_nodes = asyncio.run(
            _read_ledger(master, parse_past(since), parse_past(until))
        )
    elif since or until:
        raise Invalid("--since and --until choose a part of the ledger; leave out the file")
    else:
        workload = _read(file, file_format, column or [], encoding)
    workload.jobs = compressed(workload.jobs, compress)
    if "given" in limit_rules and not any(job.time_limit_seconds for job in workload.jobs):
        output.warn(f"{file or 'the ledger'} gives no time limits; try --time-limits none,exact")
    if node_list:
        cluster = read_nodes(
            node_list, encoding, sorted({n for job in workload.jobs for n in job.shape})
        )
    elif own_nodes and not (nodes or resources):
        cluster = own_nodes
    else:
        cluster = nodes_for(workload, nodes, Quantities.parse(resources) if resources else None)
    workload = fitted(workload, cluster)
    jobs, total = workload.jobs, Quantities.sum(cluster)
    for remark, rows in workload.remarks.items():
        output.warn(f"{output.count(rows, 'row')} {remark}")
    output.note(
        f"{output.count(len(jobs), 'job')} on {output.count(len(cluster), 'node')} "
        f"with {output.amounts(total)}"
    )

    collect_seldom()
    histories = {}
    for (policy, settings), rule in product(policies.items(), limit_rules or ["given"]):
        name = f"{policy} limits={rule}" if limit_rules else policy
        replay = Replay(with_time_limits(jobs, rule), cluster, settings, seed)
        with _progress(name, len(jobs)) as advance:
            histories[name] = replay.run(advance)
    summaries = {name: history.summary() for name, history in histories.items()}
    if as_json:
        facts = {"nodes": len(cluster), "resources": total.to_floats(), "remarks": workload.remarks}
        output.print_json(next(iter(summaries.values())) | facts | {"policies": summaries})
    else:
        _show(summaries)
    draw(histories)


def _drawer(path: Path | None) -> Callable[[Any], None]:
    """Check now that the plot can be drawn, and not after a long replay."""
    if path is None:
        return lambda histories: None
    try:
        from prorata_sim.trace import plot
    except ImportError:
        raise Invalid("--plot needs matplotlib; run `pip install matplotlib`") from None
    plot.check_format(path)
    if not path.absolute().parent.is_dir():
        raise Invalid(f"there is no directory {path.parent}; create it, or draw elsewhere")
    return lambda histories: plot.draw(histories, path)


def _chosen(option: str, typed: list[str], choices: Collection[str]) -> list[str]:
    """From an option that is repeated, or lists its values with commas."""
    chosen = dict.fromkeys(choice.strip() for listed in typed for choice in listed.split(","))
    if unknown := chosen.keys() - choices:
        raise Invalid(f"there is no {option} {min(unknown)!r}; use {' or '.join(choices)}")
    return list(chosen)


def _policies(files: list[Path], fairness: list[str]) -> dict[str, "Settings"]:
    from prorata_core.settings import Settings, load_settings

    rules = _chosen("--fairness", fairness, _POLICIES)
    bases = {str(path): load_settings(path) for path in files} or {"": Settings()}
    return {
        f"{name} {rule}".strip(): settings.model_copy(update={"fairness": rule})
        for name, settings in bases.items()
        for rule in rules or [settings.fairness]
    }


def _read(path: Path, file_format: Format | None, columns: list[str], encoding: str) -> "Workload":
    from prorata_sim.trace.csv_jobs import read_csv
    from prorata_sim.trace.swf import read_swf

    if file_format == "swf" or (file_format is None and ".swf" in map(str.lower, path.suffixes)):
        if columns:
            raise Invalid("SWF's columns are fixed; leave out --column")
        workload = read_swf(path, encoding)
    else:
        workload = read_csv(path, encoding, None if file_format == "csv" else file_format, columns)
    if not workload.jobs:
        raise Invalid(f"{path} has no jobs that can be replayed; check that it is the right file")
    return workload


async def _read_ledger(
    master: str | None, since: float | None, until: float | None
) -> tuple["Workload", list[Quantities]]:
    """The attempts that the caller may see, and the cluster's nodes as they are now."""
    from prorata_core.endpoint import Endpoint
    from prorata_core.resources.messages import resources_from_wire
    from prorata_sdk import Operator
    from prorata_sim.trace.ledger import read_ledger

    async with Operator(Endpoint.find(master)) as operator:
        workload = read_ledger([each async for each in operator.attempts(since=since, until=until)])
        agents = (await operator.agents()).agents
    if not workload.jobs:
        raise Invalid("the ledger has no attempts of that time; widen it, or name a file")
    return workload, [resources_from_wire(agent.total_resources).scalars for agent in agents]


@contextmanager
def _progress(policy: str, jobs: int) -> Iterator[Callable[[int], None]]:
    """A line that updates on a terminal, and a few lines anywhere else."""
    live = sys.stderr.isatty()
    steps, shown = 100 if live else _PROGRESS_STEPS, 0

    def advance(finished: int) -> None:
        nonlocal shown
        if (step := finished * steps // jobs) > shown:
            shown = step
            line = f"{output.safe(policy)}: {finished:,} of {jobs:,} jobs"
            print(
                f"\r{line}" if live else line, end="" if live else "\n", file=sys.stderr, flush=True
            )

    try:
        yield advance
    finally:
        if live:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _show(summaries: Mapping[str, Any]) -> None:
    def waits(entry: Mapping[str, Any]) -> list[str | None]:
        return [None if s is None else output.duration(s) for s in entry["wait_seconds"].values()]

    def against(share: float | None, due: float) -> str | None:
        return None if share is None else f"{share:.1%} / {due:.1%}"

    wait_columns = ["wait p50", "p90", "p99", "max"]
    first = next(iter(summaries.values()))
    output.table(
        ["role", "policy", "jobs", *wait_columns, "share / due", "while waiting"],
        [
            [
                role,
                policy,
                entry["jobs"],
                *waits(entry),
                against(entry["share"], entry["due"]),
                against(entry["share_while_waiting"], entry["due_while_waiting"]),
            ]
            for role in first["roles"]
            for policy, summary in summaries.items()
            if (entry := summary["roles"][role])
        ],
    )
    output.say()
    output.table(
        ["policy", "completed", "took", *wait_columns, "utilisation"],
        [
            [
                policy,
                f"{s['completed']} of {s['jobs']}",
                output.duration(s["makespan_seconds"]),
                *waits(s),
                ", ".join(
                    f"{name} {part:.1%}" for name, part in s["utilisation_by_resource"].items()
                ),
            ]
            for policy, s in summaries.items()
        ],
    )
    for policy, summary in summaries.items():
        if jobs := summary["timed_out"]:
            output.warn(f"{policy}: {output.count(jobs, 'job')} ended at a time limit")
        for reason, jobs in summary["never_started"].items():
            output.warn(f"{policy}: {output.count(jobs, 'job')} never started: {reason}")
