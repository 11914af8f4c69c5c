"""The scheduler, agent and operator services: gRPC in, engine events out."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import grpc

from prorata_core import rpc
from prorata_core.access import Principal
from prorata_core.errors import Invalid, ProrataError
from prorata_core.wire import (
    agent_link_pb2,
    agent_link_pb2_grpc,
    master_pb2,
    master_pb2_grpc,
    scheduler_pb2,
    scheduler_pb2_grpc,
)
from prorata_master.protocol.state.events import (
    AgentReported,
    Event,
    FrameworkCalled,
    OperatorCalled,
)
from prorata_master.server.engine import Engine, Link
from prorata_master.server.pacing import Pacer

Context = grpc.aio.ServicerContext[Any, Any]

SERVICE_NAMES = (
    "prorata.v1.scheduler.Scheduler",
    "prorata.v1.agent_link.AgentLink",
    "prorata.v1.master.Operator",
)
_LAST_WORDS_SECONDS = 5.0


def add_services(server: grpc.aio.Server, engine: Engine) -> None:
    scheduler_pb2_grpc.add_SchedulerServicer_to_server(_Scheduler(engine), server)
    agent_link_pb2_grpc.add_AgentLinkServicer_to_server(_AgentLink(engine), server)
    master_pb2_grpc.add_OperatorServicer_to_server(_Operator(engine), server)


@asynccontextmanager
async def authenticated(engine: Engine, context: Context) -> AsyncIterator[Principal]:
    """A refusal raised inside becomes the call's status."""
    try:
        yield engine.authenticate(rpc.bearer_token(context))
    except ProrataError as error:
        await context.abort(rpc.status_code(error), str(error)[:2000])


class _Service:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def _converse(
        self, link: Link, listen: Awaitable[None], write: Callable[[list[Any]], Awaitable[None]]
    ) -> None:
        """Relay both ways until either side ends the link. A peer that never reads is cut off."""

        async def speak() -> None:
            async for batch in link.batches():
                await write(batch)

        def stop(_task: object = None) -> None:
            if not stopped.done():
                stopped.set_result(None)

        stopped = asyncio.get_running_loop().create_future()
        listening, speaking = asyncio.ensure_future(listen), asyncio.ensure_future(speak())
        listening.add_done_callback(stop)
        speaking.add_done_callback(stop)
        link.on_end = stop
        try:
            await stopped
            if listening.done():
                listening.result()
            if link.ended.is_set():
                await asyncio.wait([speaking], timeout=_LAST_WORDS_SECONDS)
            if link.error:
                raise link.error
        finally:
            for task in (listening, speaking):
                if not task.cancel() and not task.cancelled():
                    task.exception()  # a write to a peer that has left is no news

    async def _listen(
        self, link: Link, batches: AsyncIterator[Iterable[Event]], *, limited: bool
    ) -> None:
        pacer = Pacer(limited=limited)
        async for events in batches:
            for event in events:
                if link.ended.is_set():
                    break
                started = time.perf_counter()
                self._engine.submit(event)
                if pacer.spend(time.perf_counter() - started):
                    await pacer.give_way()
        # It has said all that it will. What the master makes of that is still to go out.
        await self._engine.settled()


class _Scheduler(_Service, scheduler_pb2_grpc.SchedulerServicer):
    async def Connect(  # type: ignore[override]
        self, batches: AsyncIterator[scheduler_pb2.Calls], context: Context
    ) -> None:
        async with authenticated(self._engine, context) as principal:
            with self._engine.link(principal) as link:
                called = partial(FrameworkCalled, link.id, principal)
                await self._converse(
                    link,
                    self._listen(link, (map(called, b.calls) async for b in batches), limited=True),
                    lambda events: context.write(scheduler_pb2.Events(events=events)),
                )


class _AgentLink(_Service, agent_link_pb2_grpc.AgentLinkServicer):
    async def Connect(  # type: ignore[override]
        self, batches: AsyncIterator[agent_link_pb2.Reports], context: Context
    ) -> None:
        engine = self._engine
        async with authenticated(engine, context) as principal:
            with engine.link(principal) as link, engine.cadence.agent_stream(engine.clock.steady()):
                reported = partial(AgentReported, link.id, principal)
                # Only a real agent may make the master gather more than one message.
                whole = _whole_reports(batches, gather=principal.agent)
                await self._converse(
                    link,
                    self._listen(link, (map(reported, b) async for b in whole), limited=False),
                    lambda orders: context.write(agent_link_pb2.Orders(orders=orders)),
                )


async def _whole_reports(
    batches: AsyncIterator[agent_link_pb2.Reports], *, gather: bool
) -> AsyncIterator[list[agent_link_pb2.Report]]:
    """Put together a registration that came in parts."""
    parts = agent_link_pb2.Report()
    async for batch in batches:
        reports = []
        for report in batch.reports:
            if not gather or not (report.register.more or parts.HasField("register")):
                reports.append(report)
                continue
            parts.register.MergeFrom(report.register)
            if not report.register.more:
                reports.append(parts)
                parts = agent_link_pb2.Report()
        yield reports


class _Operator(_Service, master_pb2_grpc.OperatorServicer):
    async def Execute(self, request: master_pb2.Call, context: Context) -> master_pb2.Response:
        async with authenticated(self._engine, context) as principal:
            if request.type == master_pb2.Call.SUBSCRIBE:
                raise Invalid("SUBSCRIBE is a stream; use the method Subscribe")
            return await self._engine.execute(principal, request)

    async def Subscribe(self, request: master_pb2.Call, context: Context) -> None:  # type: ignore[override]
        async with authenticated(self._engine, context) as principal:
            if request.type != master_pb2.Call.SUBSCRIBE:
                raise Invalid("the method Subscribe takes a SUBSCRIBE call; use Execute")
            with self._engine.link(principal) as link:
                self._engine.submit(OperatorCalled(link.id, principal, request))
                await self._converse(
                    link,
                    asyncio.Future(),
                    lambda events: context.write(master_pb2.Events(events=events)),
                )
