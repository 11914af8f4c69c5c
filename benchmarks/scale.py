"""One real master with many simulated agents, and 100 frameworks that keep them full.

The agents join and are filled. Then tasks end at the same rate at every size: the larger the
cluster, the longer they last. Last, the master is killed, and all come back with their tasks.
"""

import argparse
import asyncio
import contextlib
import math
import os
import signal
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

from benchmarks.processes import cpu_seconds, resident_mib
from benchmarks.report import report
from benchmarks.simulated_agents import CPUS, Fleet
from prorata_cluster.credentials import make_credentials
from prorata_cluster.scratch import ScratchCluster
from prorata_core.endpoint import Endpoint
from prorata_core.garbage import collect_seldom
from prorata_core.open_files import allow_most_open_files
from prorata_core.settings import load_settings
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.scheduler_pb2 import Call, Event
from prorata_sdk import Driver, Operator, TaskState
from prorata_sdk.testing import Batch
from prorata_sdk.transport import GrpcTransport

_FRAMEWORKS = 100
_FULL = 0.97
_SETTLE_SECONDS = 3.0
_SPARE_SOCKETS = 1_000
_PROGRESS_SECONDS = 5.0

Figures = dict[str, Any]


class _Stethoscope:
    """A framework's transport, which notes its connections, heartbeats and tasks' states."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.connections = 0
        self.gaps: list[float] = []
        self.last_beat = self.subscribed_at = -math.inf
        self.states: Counter[int] = Counter()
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
        for event in events or ():
            if event.type == Event.UPDATE:
                self.states[event.update.status.state] += 1
            elif event.type in (Event.SUBSCRIBED, Event.HEARTBEAT):
                self.gaps.append(time.monotonic() - self.last_beat)
                self.last_beat = time.monotonic()
                if event.type == Event.SUBSCRIBED:
                    self.subscribed_at = self.last_beat
        return events


class _Run:
    def __init__(self, cluster: ScratchCluster, fleet: Fleet) -> None:
        self._cluster, self._fleet, self._processes = cluster, fleet, fleet.processes()
        self._master: int = cluster.json("status")["master"]["pid"]
        roles = [f"team-{number % 10}/project-{number}" for number in range(_FRAMEWORKS)]
        self._batches = [Batch("true", role=role) for role in roles]
        self._transports = [_Stethoscope(cluster.endpoint()) for _ in roles]
        pairs = zip(self._batches, self._transports, strict=True)
        self._drivers = [Driver(batch, transport=transport) for batch, transport in pairs]
        self._phase = "filling"

    async def measure(self, seconds: float) -> Figures:
        running = [asyncio.create_task(driver.run()) for driver in self._drivers]
        for process in self._processes:
            process.start()
        running.append(asyncio.create_task(self._show_progress()))
        try:
            figures = await self._fill() | await self._turn_over(seconds) | self._heartbeats()
            return figures | await self._restart()
        finally:
            for process in self._processes:
                process.kill()
            for task in running:
                task.cancel()
            await asyncio.wait(running)

    async def _show_progress(self) -> None:
        fleet, began = self._fleet, time.monotonic()
        while True:
            ended, since = self._heard(pb.TASK_FINISHED), time.monotonic()
            pids: dict[str, list[int | None]] = {
                "master": [self._master],
                "agents": [process.pid for process in self._processes],
                "frameworks": [os.getpid()],
            }
            spent = {name: _cpu_seconds_of(some) for name, some in pids.items()}
            await asyncio.sleep(_PROGRESS_SECONDS)
            seconds, broken = time.monotonic() - since, sum(fleet.broken_streams)
            busy = {name: (_cpu_seconds_of(pids[name]) - spent[name]) / seconds for name in pids}
            print(
                f"{time.monotonic() - began:4.0f} s, {self._phase}:",
                f"{sum(fleet.registrations) - broken:,} of {fleet.agents:,} agents,",
                f"{self._fullness():.0%} full,",
                f"{(self._heard(pb.TASK_FINISHED) - ended) / seconds:.0f} tasks/s,",
                f"{broken + sum(fleet.refused_streams):,} streams ended; CPU:",
                ", ".join(f"{name} {part:.0%}" for name, part in busy.items() if part > 0),
                file=sys.stderr,
            )

    async def _fill(self) -> Figures:
        fleet, began, spent = self._fleet, time.monotonic(), cpu_seconds(self._master)
        await self._until(lambda: sum(fleet.registrations) >= fleet.agents)
        await self._until(lambda: self._fullness() >= _FULL)
        return {
            "agents": fleet.agents,
            "agents_per_connection": fleet.per_connection,
            "seconds_to_join_and_fill": time.monotonic() - began,
            "master_cpu_ms_to_fill_an_agent": 1e3
            * (cpu_seconds(self._master) - spent)
            / fleet.agents,
        }

    async def _turn_over(self, seconds: float) -> Figures:
        self._phase = "turning over"
        await asyncio.sleep(_SETTLE_SECONDS)
        ended, spent = self._heard(pb.TASK_FINISHED), cpu_seconds(self._master)
        await asyncio.sleep(seconds)
        ended, spent = self._heard(pb.TASK_FINISHED) - ended, cpu_seconds(self._master) - spent
        return {
            "percent_full": 100 * self._fullness(),
            "tasks_per_second": ended / seconds,
            "master_cpu_ms_per_task": 1e3 * spent / ended,
            "master_percent_of_a_core": 100 * spent / seconds,
            "master_mib": resident_mib(self._master),
        }

    def _heartbeats(self) -> Figures:
        """From the start until now. A heartbeat is missed if it is half an interval late."""
        transports, now = self._transports, time.monotonic()
        gaps = [gap for t in transports for gap in (*t.gaps[1:], now - t.last_beat)]
        interval = load_settings(self._cluster.config).heartbeat_interval
        return {
            "longest_heartbeat_gap_seconds": max(gaps),
            "missed_heartbeats": sum(max(0, round(gap / interval) - 1) for gap in gaps),
            "frameworks_reconnections": sum(t.connections - 1 for t in transports),
            "agents_reconnections": sum(self._fleet.broken_streams),
        }

    async def _restart(self) -> Figures:
        """The time runs from the kill, and includes Ray's restart and the reading of the store."""
        fleet, began = self._fleet, time.monotonic()
        broken = sum(fleet.broken_streams) + fleet.agents
        registered = sum(fleet.registrations)
        os.kill(self._master, signal.SIGKILL)
        self._phase, self._master = "joining again", 0
        await self._until(lambda: sum(fleet.registrations) > registered)
        async with Operator(self._cluster.endpoint()) as operator:
            first_back_at = time.monotonic()
            self._master = (await operator.master()).master_info.process_id
            answer_seconds = time.monotonic() - first_back_at
            await self._until(
                lambda: (
                    sum(fleet.broken_streams) >= broken
                    and sum(fleet.registrations) == sum(fleet.broken_streams) + fleet.agents
                )
            )
            seconds, spent = time.monotonic() - began, cpu_seconds(self._master)
            metrics = await operator.metrics()
        await self._until(lambda: all(t.subscribed_at > began for t in self._transports))
        frameworks_back_at = max(transport.subscribed_at for transport in self._transports)
        expected = pb.TASK_STAGING, pb.TASK_RUNNING, pb.TASK_FINISHED, pb.TASK_UNKNOWN
        return {
            "seconds_to_join_again": seconds,
            "seconds_to_join_again_per_10000": seconds * 10_000 / fleet.agents,
            "seconds_until_the_first_agent_is_back": first_back_at - began,
            "seconds_for_frameworks_to_subscribe_again": frameworks_back_at - began,
            "seconds_to_answer_a_user_meanwhile": answer_seconds,
            "new_master_cpu_seconds": spent,
            "refused_streams": sum(fleet.refused_streams),
            "tasks_running_afterwards": round(metrics["master/tasks_running"]),
            "agents_given_up": round(metrics["master/slave_removals"]),
            "tasks_killed": sum(fleet.kills),
            # A launch that was on its way when the master died is unknown to the next.
            "launches_lost_on_their_way": sum(b.ended[TaskState.UNKNOWN] for b in self._batches),
            "tasks_unreachable_or_lost": sum(
                self._heard(state) for state in pb.TaskState.values() if state not in expected
            ),
        }

    def _heard(self, state: int) -> int:
        return sum(transport.states[state] for transport in self._transports)

    def _fullness(self) -> float:
        return sum(len(driver.tasks) for driver in self._drivers) / (self._fleet.agents * CPUS)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if not all(process.is_alive() for process in self._processes):
                raise SystemExit("a process of the agents has failed")
            await asyncio.sleep(0.1)


def _cpu_seconds_of(pids: Iterable[int | None]) -> float:
    """A process that has been killed, or is not yet known, counts for nothing."""
    try:
        return sum(cpu_seconds(pid) for pid in pids if pid)
    except OSError:
        return math.nan


def _most_connections() -> int:
    """Each takes an open file at both ends, and here a port of the one address too."""
    first, last = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    return max(1, min(allow_most_open_files(), last - first) - _SPARE_SOCKETS)


def _measure(runner: asyncio.Runner, agents: int, options: argparse.Namespace) -> Figures:
    # The one real agent offers no CPU, so that it runs nothing.
    with ScratchCluster({"agent": {"withhold": ["cpus"]}}, resources="mem:64") as cluster:
        token = make_credentials(cluster.home, load_settings(cluster.config)).agent_token
        fleet = Fleet(
            Endpoint(cluster.endpoint().address, token),
            agents,
            options.per_connection or math.ceil(agents / _most_connections()),
            mean_task_seconds=agents * CPUS / options.rate,
        )
        return runner.run(_Run(cluster, fleet).measure(options.seconds))


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks scale", description=__doc__)
    parser.add_argument("--agents", type=int, nargs="+", default=[200, 2_000])
    parser.add_argument("--rate", type=float, default=200, help="tasks that end each second")
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument(
        "--per-connection",
        type=int,
        help="agents that share a TCP connection; by default as few as there are files for",
    )
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(argv)
    collect_seldom()
    # gRPC reports a cancelled call's end later, to the loop that made it. So that one stays open.
    with asyncio.Runner() as runner:
        runs = [_measure(runner, agents, options) for agents in options.agents]
    figures: Figures = {name: [run[name] for run in runs] for name in runs[0]}
    costs = figures["master_cpu_ms_per_task"]
    report(figures | {"cpu_per_task_last_over_first": costs[-1] / costs[0]}, as_json=options.json)
