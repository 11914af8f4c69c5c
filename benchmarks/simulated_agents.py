"""Agents that speak the real protocol over real gRPC, and only pretend to run their tasks.

As real ones do, they keep each update until it is acknowledged, and when their stream breaks they
all try again at once, with the same back-off, and register with their tasks. But only one in each
process knocks at a port that is closed: for all to do so would take more than this machine's cores.
"""

import asyncio
import contextlib
import math
import multiprocessing
import os
import random
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

import grpc
import uvloop

from prorata_core import __version__, rpc
from prorata_core.endpoint import Endpoint
from prorata_core.garbage import collect_in_short_pauses
from prorata_core.open_files import allow_most_open_files
from prorata_core.resources import parse_resources
from prorata_core.resources.messages import resources_to_wire
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.agent_link_pb2 import Order, Report, Reports
from prorata_core.wire.agent_link_pb2_grpc import AgentLinkStub

CPUS = 4

_RESOURCES = resources_to_wire(parse_resources(f"cpus:{CPUS};mem:16GiB;disk:100GiB"))
# New machines come up a few at a time. After a master's restart, nothing holds them back.
_JOINING_AT_ONCE = 200
# Nothing is sent until a round of the loop ends. On its own machine, no agent would wait like that
# for thousands of others to build their calls.
_CALLS_PER_ROUND = 64
_PROCESSES = min(os.cpu_count() or 1, 4)
_FIRST_RETRY_SECONDS = 0.05
_LONGEST_RETRY_SECONDS = 1.0

_spawning = multiprocessing.get_context("spawn")


def _counter() -> Any:
    return _spawning.RawArray("q", _PROCESSES)


@dataclass(frozen=True)
class Fleet:
    """Its counters are in shared memory, with a place for each of the agents' processes."""

    endpoint: Endpoint
    agents: int
    per_connection: int
    mean_task_seconds: float
    registrations: Any = field(default_factory=_counter)
    broken_streams: Any = field(default_factory=_counter)
    """Of those on which the master had taken the agent in."""
    refused_streams: Any = field(default_factory=_counter)
    """The others."""
    kills: Any = field(default_factory=_counter)

    def processes(self) -> list[multiprocessing.process.BaseProcess]:
        parts = range(min(_PROCESSES, math.ceil(self.agents / self.per_connection)))
        return [_spawning.Process(target=self._run, args=[part], daemon=True) for part in parts]

    def _run(self, part: int) -> None:
        allow_most_open_files()
        collect_in_short_pauses()  # No real agent pauses for the heaps of all the others.
        uvloop.run(self._serve(part))

    async def _serve(self, part: int) -> None:
        joining = asyncio.Semaphore(_JOINING_AT_ONCE // _PROCESSES)
        lookout = _Lookout(self.endpoint)
        async with asyncio.TaskGroup() as serving:
            for number in range(self.agents):
                if number // self.per_connection % _PROCESSES != part:
                    continue
                await joining.acquire()
                if number % self.per_connection == 0:
                    channel = rpc.open_channel(self.endpoint)
                agent = _Agent(self, part, f"agent-{number}", joining)
                serving.create_task(agent.serve(channel, lookout))


class _Lookout:
    def __init__(self, endpoint: Endpoint) -> None:
        self._channel = rpc.open_channel(endpoint)
        self._looking: asyncio.Task[None] | None = None
        self._round = asyncio.Semaphore(_CALLS_PER_ROUND)

    async def port_is_open(self) -> None:
        if self._looking is None or self._looking.done():
            self._looking = asyncio.create_task(self._channel.channel_ready())
        await self._looking
        async with self._round:
            await asyncio.sleep(0)


class _Agent:
    def __init__(self, fleet: Fleet, part: int, name: str, joining: asyncio.Semaphore) -> None:
        self._fleet = fleet
        self._part = part
        self._name = name
        self._joining: asyncio.Semaphore | None = joining
        self._outbox: rpc.Outbox[Report] | None = None
        self._tasks: dict[str, Report.Register.KnownTask] = {}

    async def serve(self, channel: grpc.aio.Channel, lookout: _Lookout) -> None:
        stub, retry_seconds = AgentLinkStub(channel), _FIRST_RETRY_SECONDS
        while True:
            await lookout.port_is_open()
            if await self._converse(stub):
                self._fleet.broken_streams[self._part] += 1
                retry_seconds = _FIRST_RETRY_SECONDS
            else:
                self._fleet.refused_streams[self._part] += 1
            await asyncio.sleep(retry_seconds * random.uniform(0.5, 1))
            retry_seconds = min(2 * retry_seconds, _LONGEST_RETRY_SECONDS)

    async def _converse(self, stub: Any) -> bool:
        """Until the stream breaks. Returns whether the master took it in."""
        outbox = self._outbox = rpc.Outbox[Report]()
        outbox.put(self._registration())
        batches = (Reports(reports=reports) async for reports in outbox.batches())
        metadata, registered = self._fleet.endpoint.metadata, False
        with contextlib.suppress(grpc.aio.AioRpcError):
            async for batch in stub.Connect(batches, metadata=metadata, wait_for_ready=True):
                registered = True
                for order in batch.orders:
                    self._obey(order)
        self._outbox = None
        outbox.close(discard=True)
        return registered

    def _registration(self) -> Report:
        name = self._name
        info = pb.AgentInfo(
            id=pb.AgentID(value=name),
            hostname=name,
            machine_id=name,
            boot_id=name,
            resources=_RESOURCES,
        )
        register = Report.Register(
            agent_info=info,
            version=__version__,
            tasks=self._tasks.values(),
            held_seconds={
                launch_id: time.time() - known.task.launched_at
                for launch_id, known in self._tasks.items()
                if known.task.state == pb.TASK_RUNNING
            },
            clock=Report.Clock(seconds=time.monotonic()),
        )
        return Report(register=register)

    def _obey(self, order: Order) -> None:
        match order.WhichOneof("order"):
            case "registered":
                self._fleet.registrations[self._part] += 1
                if self._joining:
                    self._joining.release()
                    self._joining = None
            case "launch":
                for item in order.launch.items:
                    self._run(item.task)
            case "acknowledge":
                self._acknowledge(order.acknowledge)
            case "kill":
                self._fleet.kills[self._part] += 1

    def _run(self, task: pb.Task) -> None:
        known = self._tasks[task.launch_id] = Report.Register.KnownTask(task=task)
        self._update(known, pb.TASK_RUNNING)
        # With no memory in the lengths, tasks end at a steady rate from the first second.
        seconds = random.expovariate(1 / self._fleet.mean_task_seconds)
        asyncio.get_running_loop().call_later(seconds, self._update, known, pb.TASK_FINISHED)

    def _update(self, known: Report.Register.KnownTask, state: "pb.TaskState.ValueType") -> None:
        known.task.state, known.sequence = state, known.sequence + 1
        update = known.unacknowledged.add(launch_id=known.task.launch_id, sequence=known.sequence)
        status = update.status
        status.task_id.value, status.agent_id.value = known.task.task_id.value, self._name
        status.state, status.uuid, status.timestamp = state, uuid.uuid4().bytes, time.time()
        if self._outbox:
            self._outbox.put(Report(update=update))

    def _acknowledge(self, order: Order.Acknowledge) -> None:
        if known := self._tasks.get(order.launch_id):
            covered = sum(update.sequence <= order.sequence for update in known.unacknowledged)
            del known.unacknowledged[:covered]
            if known.task.state == pb.TASK_FINISHED and not known.unacknowledged:
                del self._tasks[order.launch_id]
