"""What one agent spends on each task, under a master that only launches.

The agent has a process of its own, so that its CPU time can be told from the master's.
"""

import argparse
import asyncio
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import psutil

from benchmarks.processes import cpu_seconds, resident_mib
from benchmarks.report import report
from prorata_agent.service import AgentService
from prorata_core import logs, rpc
from prorata_core.endpoint import Endpoint
from prorata_core.resources import parse_resources
from prorata_core.resources.messages import resources_to_wire
from prorata_core.settings import parse_settings
from prorata_core.wire import agent_link_pb2_grpc
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.agent_link_pb2 import Order, Orders, Reports

_RESOURCES = resources_to_wire(parse_resources("cpus:1;mem:64"), "*")
_TRUE = pb.CommandInfo(shell=False, value="/bin/true")


class _Master:
    def __init__(self, operator: bool) -> None:
        self._operator = operator
        self.registered: asyncio.Future[pb.AgentInfo] = asyncio.Future()
        self.latencies: list[float] = []
        self._outbox = rpc.Outbox[Order]()
        self._sent_at: dict[str, float] = {}
        self._launched = self._last = 0
        self._done = asyncio.Event()

    async def Connect(self, batches: AsyncIterator[Reports], _: Any) -> AsyncIterator[Orders]:
        self._outbox.put(Order(registered=Order.Registered(epoch=1, store_id="benchmark")))
        reader = asyncio.create_task(self._read(batches))
        async for orders in self._outbox.batches():
            yield Orders(orders=orders)
        reader.cancel()

    async def run(self, tasks: int, at_once: int) -> None:
        self._done.clear()
        self.latencies, self._last = [], self._launched + tasks
        for _ in range(at_once):
            self._launch()
        await self._done.wait()

    async def _read(self, batches: AsyncIterator[Reports]) -> None:
        async for batch in batches:
            for told in batch.reports:
                if told.HasField("register"):
                    self.registered.set_result(told.register.agent_info)
                elif told.HasField("update"):
                    self._hear(told.update.launch_id, told.update.sequence, told.update.status)

    def _hear(self, name: str, sequence: int, status: pb.TaskStatus) -> None:
        self._outbox.put(Order(acknowledge=Order.Acknowledge(launch_id=name, sequence=sequence)))
        if status.state == pb.TASK_RUNNING:
            self.latencies.append(time.perf_counter() - self._sent_at[name])
            return
        assert status.state == pb.TASK_FINISHED, status
        del self._sent_at[name]
        self._launch()
        if not self._sent_at:
            self._done.set()

    def _launch(self) -> None:
        if self._launched == self._last:
            return
        self._launched += 1
        name = f"task-{self._launched}"
        order = Order()
        order.launch.owner.name, order.launch.owner.operator = "benchmark", self._operator
        item = order.launch.items.add()
        for message in item.info, item.task:
            message.name = message.task_id.value = name
            message.agent_id.value = "agent"
            message.resources.extend(_RESOURCES)
        item.info.command.CopyFrom(_TRUE)
        item.task.framework_id.value, item.task.launch_id = "benchmark", name
        item.task.state = pb.TASK_STAGING
        self._sent_at[name] = time.perf_counter()
        self._outbox.put(order)


def _serve_agent(address: str, directory: Path, isolation: str, pipe: Any) -> None:
    async def serve() -> None:
        logs.log_to(directory / "agent.log")
        settings = parse_settings({"agent": {"isolation": isolation}})
        agent = AgentService(settings, Endpoint(address), directory)
        await agent.start()
        pipe.send(agent.supervisor_pid)
        await asyncio.to_thread(pipe.recv)
        await agent.stop()

    asyncio.run(serve())


def _spawn_seconds(count: int = 500) -> float:
    """What a parent spends on posix_spawn and waitpid alone."""
    began = time.process_time()
    for _ in range(count):
        os.waitpid(os.posix_spawn("/bin/true", ["true"], {}), 0)
    return (time.process_time() - began) / count


async def _measure(options: argparse.Namespace, directory: Path) -> dict[str, Any]:
    master, server = _Master(not options.isolated), rpc.new_server()
    agent_link_pb2_grpc.add_AgentLinkServicer_to_server(master, server)  # type: ignore[arg-type]
    address = f"127.0.0.1:{rpc.listen(server, '127.0.0.1', 0)}"
    await server.start()
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(
        target=_serve_agent, args=(address, directory, options.isolation, theirs)
    )
    child.start()
    try:
        info = await master.registered
        return await _figures(master, info, await asyncio.to_thread(ours.recv), options) | {
            "checkpoint_mib": (directory / "checkpoint").stat().st_size / 2**20,
            "sandboxes": len(os.listdir(directory / "sandboxes")),
        }
    finally:
        ours.send("stop")
        await asyncio.to_thread(child.join)
        await server.stop(None)


async def _figures(
    master: _Master, info: pb.AgentInfo, supervisor_pid: int, options: argparse.Namespace
) -> dict[str, Any]:
    pids = {"agent": info.process_id, "supervisor": supervisor_pid}
    figures: dict[str, Any] = {"isolation": info.isolation}
    if options.isolated:
        figures["confinement"] = info.confinement
    await master.run(200, at_once=1)
    figures["order_to_running_ms"] = 1e3 * statistics.median(master.latencies)

    def shepherds_seconds() -> float:
        return sum(cpu_seconds(child.pid) for child in psutil.Process(supervisor_pid).children())

    def tasks_seconds() -> float:
        """Of all below the supervisor: shepherds, commands, and the inits of namespaces."""
        supervisor = psutil.Process(supervisor_pid)
        times = [each.cpu_times() for each in (supervisor, *supervisor.children())]
        return shepherds_seconds() + sum(t.children_user + t.children_system for t in times)

    shepherds_before, tasks_before = shepherds_seconds(), tasks_seconds()
    before, began = {name: cpu_seconds(pid) for name, pid in pids.items()}, time.perf_counter()
    for half in "halfway", "at_end":
        await master.run(options.tasks // 2, options.at_once)
        figures[f"memory_{half}_mib"] = sum(map(resident_mib, pids.values()))
    figures["tasks_per_second"] = options.tasks / (time.perf_counter() - began)
    for name, pid in pids.items():
        figures[f"{name}_cpu_ms_per_task"] = 1e3 * (cpu_seconds(pid) - before[name]) / options.tasks
    if not options.isolated:  # Then shepherds come and go, and only the sum below is right.
        shepherds_spent = shepherds_seconds() - shepherds_before
        figures["shepherds_cpu_ms_per_task"] = 1e3 * shepherds_spent / options.tasks
    figures["below_supervisor_cpu_ms_per_task"] = (
        1e3 * (tasks_seconds() - tasks_before) / options.tasks
    )
    figures["bare_spawn_cpu_ms"] = 1e3 * _spawn_seconds()
    return figures


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks agent", description=__doc__)
    parser.add_argument("--tasks", type=int, default=4_000)
    parser.add_argument("--at-once", type=int, default=16)
    parser.add_argument("--isolation", choices=["auto", "watch"], default="auto")
    parser.add_argument("--isolated", action="store_true", help="as a principal who is no operator")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as directory:
        figures = asyncio.run(_measure(options, Path(directory)))
    report(figures, as_json=options.json)
