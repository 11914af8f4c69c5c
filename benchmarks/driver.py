"""What a task costs the SDK's driver: from an offer, through two updates, to the acknowledgements.

A script plays the master, on encoded messages. Its time is included, so the figure is a floor.
"""

import argparse
import asyncio
import contextlib
import resource
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Self

from benchmarks.report import report
from prorata_core.resources import parse_resources
from prorata_core.resources.messages import resources_to_wire
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.scheduler_pb2 import Call, Calls, Event, Events
from prorata_sdk import Driver
from prorata_sdk.testing import Batch


class ScriptedMaster:
    """Keeps one offer of `width` tasks out, and says that each task ran and finished."""

    def __init__(self, width: int) -> None:
        resources = resources_to_wire(parse_resources(f"cpus:{width};mem:{32 * width}"), "*")
        self._offer = pb.Offer(
            id=pb.OfferID(value="offer"),
            framework_id=pb.FrameworkID(value="framework"),
            agent_id=pb.AgentID(value="agent"),
            hostname="agent",
            resources=resources,
            allocation_info=pb.Resource.AllocationInfo(role="*"),
            demand_id="default",
            task_count=width,
        )
        self._batches = asyncio.Queue[bytes | None]()
        self._offering = False

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[Self]:
        yield self

    def send(self, calls: Iterable[Call]) -> None:
        events = Events()
        for call in Calls.FromString(Calls(calls=calls).SerializeToString()).calls:
            self._answer(call, events)
        if events.events:
            self._batches.put_nowait(events.SerializeToString())

    def finish(self) -> None:
        self._batches.put_nowait(None)

    async def receive(self) -> Sequence[Event] | None:
        batch = await self._batches.get()
        return None if batch is None else Events.FromString(batch).events

    def _answer(self, call: Call, events: Events) -> None:
        if call.type == Call.SUBSCRIBE:
            events.events.add(type=Event.SUBSCRIBED).subscribed.framework_id.value = "framework"
        for asked in call.reconcile.tasks:
            _add_update(events, asked.task_id, pb.TASK_UNKNOWN)
        for operation in call.accept.operations:
            for task in operation.launch.task_infos:
                _add_update(events, task.task_id, pb.TASK_RUNNING)
                _add_update(events, task.task_id, pb.TASK_FINISHED)
        if call.type == Call.ACCEPT or (call.type == Call.REQUEST and not self._offering):
            self._offering = True
            events.events.add(type=Event.OFFERS).offers.offers.append(self._offer)


def _add_update(events: Events, task_id: pb.TaskID, state: "pb.TaskState.ValueType") -> None:
    status = events.events.add(type=Event.UPDATE).update.status
    status.task_id.value, status.agent_id.value, status.state = task_id.value, "agent", state
    status.uuid = f"{task_id.value}/{state}".encode()


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks driver", description=__doc__)
    parser.add_argument("--tasks", type=int, default=100_000)
    parser.add_argument("--per-offer", type=int, default=8)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(argv)
    began = time.process_time()
    driver = Driver(Batch("true", options.tasks), transport=ScriptedMaster(options.per_offer))
    asyncio.run(driver.run())
    figures = {
        "tasks_per_cpu_second": round(options.tasks / (time.process_time() - began)),
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }
    report(figures, as_json=options.json)
