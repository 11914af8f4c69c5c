"""What a task costs each of prorata's processes, what they spend when idle, and a launch's delay.

`peers` compares the rates with those of other systems.
"""

import argparse
import asyncio
import os
import time
from collections.abc import Mapping, Sequence
from statistics import median

import psutil

from benchmarks.launchers import PROGRAM, Run, prorata_framework, prorata_run
from benchmarks.processes import cpu_seconds, idle_percent
from benchmarks.report import report
from prorata_cluster.scratch import ScratchCluster
from prorata_sdk import Demand, Driver, Framework, Offer, Task, TaskState, Update

_TRIPS = 100
_PAUSE_SECONDS = 0.02  # Each trip is to find the cluster idle.


class _OneAtATime(Framework):
    """Declares one task, and times the way to its process."""

    def __init__(self) -> None:
        super().__init__()
        self.started_ms: list[float] = []

    async def on_reconciled(self) -> None:
        self._ask()

    async def on_offers(self, offers: Sequence[Offer]) -> None:
        offers[0].launch(Task([PROGRAM]))

    async def on_update(self, update: Update) -> None:
        if update.state is TaskState.RUNNING:
            self.started_ms.append(1e3 * (update.status.timestamp - self._asked_at))
        elif len(self.started_ms) < _TRIPS:
            asyncio.get_running_loop().call_later(_PAUSE_SECONDS, self._ask)
        else:
            self.driver.teardown()

    def _ask(self) -> None:
        self._asked_at = time.time()
        self.driver.declare(Demand("cpus:1;mem:32"))


def _daemons(cluster: ScratchCluster) -> dict[str, int]:
    status = cluster.json("status")
    running = (psutil.Process(each.pid) for each in cluster.processes("node-1"))
    return {
        "master": status["master"]["pid"],
        "queue": int((cluster.home.state / "jobs.lock").read_text()),
        "agent": status["agents"][0]["pid"],
        "supervisor": next(p.pid for p in running if "supervisor" in " ".join(p.cmdline())),
    }


def _costs(path: str, run: Run, tasks: int, pids: Mapping[str, int]) -> dict[str, float]:
    before, began = {name: cpu_seconds(pid) for name, pid in pids.items()}, time.perf_counter()
    run(tasks)
    figures = {f"{path}:_tasks_per_second": tasks / (time.perf_counter() - began)}
    for name, pid in pids.items():
        figures[f"{path}:_{name}_cpu_ms_per_task"] = 1e3 * (cpu_seconds(pid) - before[name]) / tasks
    return figures


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks launch", description=__doc__)
    parser.add_argument("--at-once", type=int, default=os.cpu_count())
    parser.add_argument("--tasks", type=int, default=5_000)
    parser.add_argument("--idle-seconds", type=float, default=10)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(argv)
    with prorata_run.cluster_for(options.at_once) as cluster:
        pids = _daemons(cluster)
        with prorata_framework.connected_to(cluster) as run:
            run(4 * options.at_once)  # It starts the shepherds.
            figures = _costs("framework", run, options.tasks, pids | {"driver": os.getpid()})
        figures |= _costs("run", prorata_run.run_on(cluster), options.tasks, pids)
        single = _OneAtATime()
        asyncio.run(Driver(single, cluster.endpoint()).run())
        figures["demand_to_process_ms"] = median(single.started_ms)
        for name, percent in idle_percent(pids, options.idle_seconds).items():
            figures[f"idle_{name}_percent_of_a_core"] = percent
    report(figures, as_json=options.json)
