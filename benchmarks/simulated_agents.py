"""Agents that speak the real protocol over real gRPC, and only pretend to run their tasks."""

import asyncio
import random
import resource
import time
import uuid
from typing import Any

import grpc

from prorata_core import __version__, rpc
from prorata_core.endpoint import Endpoint
from prorata_core.resources import parse_resources
from prorata_core.resources.messages import resources_to_wire
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.agent_link_pb2 import Order, Report, Reports
from prorata_core.wire.agent_link_pb2_grpc import AgentLinkStub

CPUS = 4

_RESOURCES = resources_to_wire(parse_resources(f"cpus:{CPUS};mem:16GiB;disk:100GiB"))
_JOINING_AT_ONCE = 200


class _Agent:
    def __init__(self, name: str, mean_task_seconds: float) -> None:
        self._name = name
        self._mean_task_seconds = mean_task_seconds
        self._dice = random.Random(name)
        self._outbox = rpc.Outbox[Report]()

    async def serve(self, stub: Any, endpoint: Endpoint, joining: asyncio.Semaphore) -> None:
        """Until its stream breaks. It never reconnects, so that no break goes unseen."""
        info = pb.AgentInfo(id=pb.AgentID(value=self._name), hostname=self._name)
        info.resources.extend(_RESOURCES)
        self._outbox.put(Report(register=Report.Register(agent_info=info, version=__version__)))
        await joining.acquire()
        batches = (Reports(reports=reports) async for reports in self._outbox.batches())
        async for batch in stub.Connect(batches, metadata=endpoint.metadata):
            for order in batch.orders:
                if order.HasField("registered"):
                    joining.release()
                for item in order.launch.items:
                    self._run(item)

    def _run(self, item: Order.Launch.Item) -> None:
        ids = item.task.launch_id, item.task.task_id.value
        self._update(*ids, 1, pb.TASK_RUNNING)
        # With no memory in the lengths, tasks end at a steady rate from the first second.
        seconds = self._dice.expovariate(1 / self._mean_task_seconds)
        asyncio.get_running_loop().call_later(seconds, self._update, *ids, 2, pb.TASK_FINISHED)

    def _update(
        self, launch_id: str, task_id: str, sequence: int, state: "pb.TaskState.ValueType"
    ) -> None:
        report = Report()
        report.update.launch_id, report.update.sequence = launch_id, sequence
        status = report.update.status
        status.task_id.value, status.agent_id.value, status.state = task_id, self._name, state
        status.uuid, status.timestamp = uuid.uuid4().bytes, time.time()
        self._outbox.put(report)


def run(endpoint: Endpoint, count: int, per_connection: int, mean_task_seconds: float) -> None:
    """For a process of its own, which fails as soon as any stream does."""

    async def serve_all() -> None:
        joining = asyncio.Semaphore(_JOINING_AT_ONCE)
        channels: list[grpc.aio.Channel] = []
        serving = []
        for number in range(count):
            if number % per_connection == 0:
                channels.append(rpc.open_channel(endpoint))
                stub = AgentLinkStub(channels[-1])
            agent = _Agent(f"agent-{number}", mean_task_seconds)
            serving.append(asyncio.create_task(agent.serve(stub, endpoint, joining)))
        broken, _ = await asyncio.wait(serving, return_when=asyncio.FIRST_COMPLETED)
        raise SystemExit(f"an agent's stream ended: {broken.pop().exception()}")

    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    asyncio.run(serve_all())
