"""How long jobs wait, and how busy the machine is, when a log arrives faster than it was recorded.

The machine is one node, and each user has a role. "With limits", a job's time limit is its true run
time. The targets are for the NASA iPSC/860 log at twice its rate.
"""

import argparse
import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from benchmarks import references
from benchmarks.report import Target, show_against
from prorata_core.errors import ProrataError
from prorata_core.garbage import collect_seldom
from prorata_core.resources import Quantities
from prorata_core.settings import Settings
from prorata_sim.trace.history import percentiles
from prorata_sim.trace.nodes import nodes_for
from prorata_sim.trace.run import Replay
from prorata_sim.trace.swf import read_swf
from prorata_sim.trace.workload import Job, compressed, with_time_limits

HOUR = 3600
TARGETS = {
    "prorata with limits": {
        "percent_utilisation": Target("at least", 90),
        "hours_waited_p90": Target("at most", 55),
        "hours_waited_max": Target("at most", 200),
    },
    "prorata without limits": {
        "percent_utilisation": Target("at least", 80),
        "hours_waited_p90": Target("at most", 60),
        "hours_waited_max": Target("at most", 740),
    },
}

Scheduler = Callable[[Sequence[Job], Quantities], list[tuple[Job, float]]]
"""It gives each job with its wait."""


def through_prorata(jobs: Sequence[Job], node: Quantities) -> list[tuple[Job, float]]:
    history = Replay(jobs, [node], Settings(), seed=0).run()
    assert history.finished == len(jobs), history.never_started
    return [(history.jobs[index], wait) for index, wait in history.wait_of.items()]


def through(
    discipline: references.Discipline, jobs: Sequence[Job], node: Quantities
) -> list[tuple[Job, float]]:
    jobs = sorted(jobs, key=lambda job: job.submitted_at)
    starts = references.start_times(discipline, jobs, node["cpus"])
    return [(job, start - job.submitted_at) for job, start in zip(jobs, starts, strict=True)]


# Each with the time limits that it is given.
SCHEDULERS: dict[str, tuple[Scheduler, str]] = {
    "first come, first served": (partial(through, references.first_come_first_served), "none"),
    "start whatever fits": (partial(through, references.whatever_fits), "none"),
    "EASY with limits": (partial(through, references.easy_backfill), "exact"),
    "prorata with limits": (through_prorata, "exact"),
    "prorata without limits": (through_prorata, "none"),
}


def measure(name: str, jobs: Sequence[Job], node: Quantities) -> dict[str, float]:
    """The first job arrives at time 0."""
    scheduler, rule = SCHEDULERS[name]
    waits = scheduler(with_time_limits(jobs, rule), node)
    work = sum(job.shape["cpus"] * job.duration_seconds for job in jobs)
    last_end = max(job.submitted_at + wait + job.duration_seconds for job, wait in waits)
    ranked = percentiles(sorted(wait for _, wait in waits))
    hours = {f"hours_waited_{rank}": (seconds or 0) / HOUR for rank, seconds in ranked.items()}
    return {"percent_utilisation": 100 * work / node["cpus"] / last_end} | hours


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks waiting", description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE", help="a log in SWF, gzipped or not")
    parser.add_argument("--compress", type=float, default=2, help="how much faster jobs arrive")
    parser.add_argument("--only", nargs="+", choices=SCHEDULERS, default=SCHEDULERS)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(argv)
    try:
        workload = read_swf(options.file, "utf-8")
        if not workload.processors or not any(job.duration_seconds for job in workload.jobs):
            parser.error("the log needs MaxProcs in its header, and jobs that ran")
        [node], jobs = nodes_for(workload, 1, None), compressed(workload.jobs, options.compress)
    except ProrataError as error:
        parser.error(str(error))
    if not all(job.shape <= node for job in jobs):
        parser.error("the log has a job that is larger than its MaxProcs")
    collect_seldom()
    results = {}
    for name in options.only:
        results[name] = measure(name, jobs, node)
        if not options.json:
            show_against(TARGETS.get(name, {}), name, results[name])
    if options.json:
        print(json.dumps(results, indent=2))
