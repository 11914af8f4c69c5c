"""Real /bin/true processes through offer, launch, update and acknowledgement, against plain Ray.

Both run with default settings and the same concurrency, one after the other. The headline is for a
busy node. Each is then run again with one task to a core, where the time of a round trip decides.
"""

import argparse
import asyncio
import os
import time
from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

from benchmarks import plain_ray
from benchmarks.processes import cpu_seconds, idle_percent, resident_mib
from benchmarks.report import report
from prorata_cluster.scratch import ScratchCluster
from prorata_core.endpoint import Endpoint
from prorata_sdk import Demand, Driver, Framework, Offer, Task, TaskState, Update
from prorata_sdk.testing import Batch

_TRUE = ["/bin/true"]
_TRIPS = 200


class _OneAtATime(Framework):
    """Declares one task to an idle cluster, and times the way to its process."""

    def __init__(self) -> None:
        super().__init__()
        self.started_ms: list[float] = []
        self.heard_ms: list[float] = []

    async def on_reconciled(self) -> None:
        self._ask()

    async def on_offers(self, offers: Sequence[Offer]) -> None:
        offers[0].launch(Task(_TRUE))

    async def on_update(self, update: Update) -> None:
        if update.state is TaskState.RUNNING:
            self.started_ms.append(1e3 * (update.status.timestamp - self._asked_at))
            self.heard_ms.append(1e3 * (time.time() - self._asked_at))
        elif len(self.heard_ms) < _TRIPS:
            asyncio.get_running_loop().call_later(plain_ray.PAUSE_SECONDS, self._ask)
        else:
            self.driver.teardown()

    def _ask(self) -> None:
        self._asked_at = time.time()
        self.driver.declare(Demand("cpus:1;mem:32"))


def _tasks_per_second(endpoint: Endpoint, tasks: int) -> float:
    batch = Batch(_TRUE, tasks)
    began = time.perf_counter()
    asyncio.run(Driver(batch, endpoint).run())
    assert batch.ended == {TaskState.FINISHED: tasks}, batch.ended
    return tasks / (time.perf_counter() - began)


def _rates(endpoint: Endpoint, tasks: int, rounds: int) -> Iterator[float]:
    _tasks_per_second(endpoint, tasks)  # as Ray's, the first round is not counted
    return (_tasks_per_second(endpoint, tasks) for _ in range(rounds))


def _busy(options: argparse.Namespace) -> dict[str, Any]:
    with ScratchCluster(resources=_node(options.concurrency)) as cluster:
        endpoint, status = cluster.endpoint(), cluster.json("status")
        actors = {"master": status["master"]["pid"], "agent": status["agents"][0]["pid"]}
        pids = actors | {"framework": os.getpid()}
        rounds = _rates(endpoint, options.tasks, options.rounds)

        before = {name: cpu_seconds(pid) for name, pid in pids.items()}
        measured = [(rate, round(resident_mib(actors["master"]))) for rate in rounds]
        rates, memory = map(list, zip(*measured, strict=True))
        figures: dict[str, Any] = {"rates": rates, "master_mib_by_round": memory}
        for name, pid in pids.items():
            spent_ms = 1e3 * (cpu_seconds(pid) - before[name])
            figures[f"{name}_cpu_ms_per_task"] = spent_ms / (options.tasks * options.rounds)

        single = _OneAtATime()
        asyncio.run(Driver(single, endpoint).run())
        figures["demand_to_process_ms"] = median(single.started_ms)
        figures["demand_to_running_update_ms"] = median(single.heard_ms)
        for name, percent in idle_percent(actors, options.idle_seconds).items():
            figures[f"idle_{name}_percent_of_a_core"] = percent
    return figures


def _one_to_a_core() -> dict[str, float]:
    cores, tasks, rounds = os.cpu_count() or 1, 500, 3
    with ScratchCluster(resources=_node(cores)) as cluster:
        ours = median(_rates(cluster.endpoint(), tasks, rounds))
    rays = plain_ray.measure(cores, tasks, rounds, _TRIPS)
    return {
        "one_to_a_core_prorata_per_second": ours,
        "one_to_a_core_ray_per_second": median(rays["rates"]),
        "one_to_a_core_rate_over_ray": ours / median(rays["rates"]),
        "ray_empty_round_trip_ms": rays["nothing_ms"],
        "ray_true_round_trip_ms": rays["true_ms"],
    }


def _node(concurrency: int) -> str:
    return f"cpus:{concurrency};mem:{64 * concurrency}"


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks launch", description=__doc__)
    parser.add_argument("--concurrency", type=int, default=32)
    parser.add_argument("--tasks", type=int, default=2_000, help="in each round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--idle-seconds", type=float, default=10)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(argv)
    ours = _busy(options)
    rates = ours.pop("rates")
    ray_rates = plain_ray.measure(options.concurrency, options.tasks, options.rounds, 1)["rates"]
    sparse = _one_to_a_core()
    headline = {
        "concurrency": options.concurrency,
        "prorata_tasks_per_second": median(rates),
        "ray_tasks_per_second": median(ray_rates),
        "rate_over_ray": median(rates) / median(ray_rates),
        "prorata_rounds": list(map(round, rates)),
        "ray_rounds": list(map(round, ray_rates)),
        "latency_over_ray": ours["demand_to_process_ms"] / sparse["ray_empty_round_trip_ms"],
    }
    report(headline | sparse | ours, as_json=options.json)
