"""One real master with many simulated agents, and 100 frameworks that keep them full.

Tasks end at the same rate at every size: the larger the cluster, the longer they last.
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from itertools import pairwise
from typing import Any, Self

from benchmarks import simulated_agents
from benchmarks.processes import cpu_seconds, resident_mib
from benchmarks.report import report
from prorata_cluster.credentials import make_credentials
from prorata_cluster.scratch import ScratchCluster
from prorata_core.endpoint import Endpoint
from prorata_core.settings import load_settings
from prorata_core.wire.scheduler_pb2 import Call, Event
from prorata_sdk import Driver
from prorata_sdk.testing import Batch
from prorata_sdk.transport import GrpcTransport

_FRAMEWORKS = 100
_FULL = 0.97
_SETTLE_SECONDS = 3.0


class _Stethoscope:
    """A framework's transport, which notes each connection and when each heartbeat came."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.connections = 0
        self.beats: list[float] = []
        self._transport = GrpcTransport(endpoint)

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[Self]:
        self.connections += 1
        async with self._transport.open() as self._stream:
            yield self

    def send(self, calls: Iterable[Call]) -> None:
        self._stream.send(calls)

    def finish(self) -> None:
        self._stream.finish()

    async def receive(self) -> Sequence[Event] | None:
        events = await self._stream.receive()
        self.beats += [time.monotonic() for e in events or () if e.type == Event.HEARTBEAT]
        return events


async def _load(cluster: ScratchCluster, agents: int, seconds: float, fleet: Any) -> dict[str, Any]:
    master = cluster.json("status")["master"]["pid"]
    roles = [f"team-{number % 10}/project-{number}" for number in range(_FRAMEWORKS)]
    batches = [Batch("true", role=role) for role in roles]
    transports = [_Stethoscope(cluster.endpoint()) for _ in batches]
    drivers = [Driver(b, transport=t) for b, t in zip(batches, transports, strict=True)]
    running = asyncio.gather(*(driver.run() for driver in drivers))

    def ended() -> int:
        return sum(batch.ended.total() for batch in batches)

    def fullness() -> float:
        return sum(len(driver.tasks) for driver in drivers) / (agents * simulated_agents.CPUS)

    began = time.monotonic()
    fleet.start()
    while fullness() < _FULL and fleet.is_alive():
        await asyncio.sleep(0.1)
    fill_seconds = time.monotonic() - began
    await asyncio.sleep(_SETTLE_SECONDS)

    ended_before, cpu_before = ended(), cpu_seconds(master)
    await asyncio.sleep(seconds)
    tasks, spent_seconds = ended() - ended_before, cpu_seconds(master) - cpu_before
    gaps = [b - a for t in transports for a, b in pairwise([*t.beats, time.monotonic()])]
    interval = load_settings(cluster.config).heartbeat_interval
    figures = {
        "agents": agents,
        "seconds_to_join_and_fill": fill_seconds,
        "percent_full": 100 * fullness(),
        "tasks_per_second": tasks / seconds,
        "master_cpu_ms_per_task": 1e3 * spent_seconds / tasks,
        "master_percent_of_a_core": 100 * spent_seconds / seconds,
        "master_mib": resident_mib(master),
        "longest_heartbeat_gap_seconds": max(gaps),
        "missed_heartbeats": sum(max(0, round(gap / interval) - 1) for gap in gaps),
        "reconnections": sum(transport.connections - 1 for transport in transports),
        "every_agent_stayed": fleet.is_alive(),
    }
    for driver in drivers:
        driver.stop()
    await running
    return figures


def _measure(agents: int, options: argparse.Namespace) -> dict[str, Any]:
    # The one real agent offers no CPU, so that it runs nothing.
    with ScratchCluster({"agent": {"withhold": ["cpus"]}}, resources="mem:64") as cluster:
        token = make_credentials(cluster.home, load_settings(cluster.config)).agent_token
        endpoint = Endpoint(cluster.endpoint().address, token)
        task_seconds = agents * simulated_agents.CPUS / options.rate
        fleet = multiprocessing.get_context("spawn").Process(
            target=simulated_agents.run,
            args=(endpoint, agents, options.per_connection, task_seconds),
            daemon=True,
        )
        try:
            return asyncio.run(_load(cluster, agents, options.seconds, fleet))
        finally:
            if fleet.is_alive():
                fleet.kill()


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks scale", description=__doc__)
    parser.add_argument("--agents", type=int, nargs="+", default=[200, 2_000])
    parser.add_argument("--rate", type=float, default=200, help="tasks that end each second")
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument(
        "--per-connection", type=int, default=1, help="agents that share a TCP connection"
    )
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(argv)
    runs = [_measure(agents, options) for agents in options.agents]
    figures: dict[str, Any] = {name: [run[name] for run in runs] for name in runs[0]}
    costs = figures["master_cpu_ms_per_task"]
    report(figures | {"cpu_per_task_last_over_first": costs[-1] / costs[0]}, as_json=options.json)
