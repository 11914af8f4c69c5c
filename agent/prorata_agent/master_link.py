"""The stream to the master, opened again for as long as the agent lives."""

import asyncio
import logging
import random
from collections.abc import AsyncIterable, Callable, Iterable
from typing import Any

import grpc

from prorata_agent.core import events
from prorata_core import errors, rpc, tls
from prorata_core.endpoint import Endpoint
from prorata_core.wire import agent_link_pb2 as link
from prorata_core.wire.agent_link_pb2_grpc import AgentLinkStub

log = logging.getLogger("prorata.agent")

_PATIENCE_SECONDS = 5.0
_FIRST_RETRY_SECONDS = 0.05
_LONGEST_RETRY_SECONDS = 1.0
# A master that is this far behind is hung up on. Registering again tells it all that matters.
_BACKLOG_BYTES = 4 << 30
_REGISTER_PART_BYTES = 8 << 20


class MasterLink:
    def __init__(self, endpoint: Endpoint, handle: Callable[[events.Event], None]) -> None:
        self.connected = False
        self._endpoint = endpoint
        self._handle = handle
        self._outbox: rpc.Outbox[link.Report] | None = None
        self._keeper: asyncio.Task[None] | None = None
        self._reader: asyncio.Task[None] | None = None
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self._last_complaint = ""

    def start(self) -> None:
        self._keeper = asyncio.create_task(self._keep_connected())

    async def stop(self) -> None:
        if self._keeper:
            self._keeper.cancel()
            await asyncio.wait([self._keeper])

    def send(self, reports: Iterable[link.Report], *, can_wait: bool = False) -> None:
        if self._outbox:
            for report in reports:
                for part in _in_parts(report) if report.HasField("register") else [report]:
                    self._outbox.put(part, can_wait=can_wait)
            if self._outbox.pending_bytes > _BACKLOG_BYTES:
                self.hang_up("it is not reading")

    def hang_up(self, reason: str) -> None:
        self._complain(reason)
        self._retry_seconds = _LONGEST_RETRY_SECONDS
        if self._reader:
            self._reader.cancel()

    async def _keep_connected(self) -> None:
        async with rpc.open_channel(self._endpoint) as channel:
            while True:
                if await self._can_reach(channel):
                    await self._converse(AgentLinkStub(channel))
                # At random, so that a restarted master's agents do not all return at once.
                await asyncio.sleep(self._retry_seconds * random.uniform(0.5, 1))
                self._retry_seconds = min(2 * self._retry_seconds, _LONGEST_RETRY_SECONDS)

    async def _can_reach(self, channel: grpc.aio.Channel) -> bool:
        """Asked first, because a registration is costly to build."""
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await channel.channel_ready()
        except TimeoutError:
            self._complain(str(await tls.find_mismatch(self._endpoint) or "it cannot be reached"))
            self._retry_seconds = _FIRST_RETRY_SECONDS  # the channel has a back-off of its own
            return False
        return True

    async def _converse(self, stub: Any) -> None:
        outbox = self._outbox = rpc.Outbox[link.Report]()
        batches = (link.Reports(reports=reports) async for reports in outbox.batches())
        call = stub.Connect(batches, metadata=self._endpoint.metadata)
        reader = self._reader = asyncio.create_task(self._read(call))
        self._handle(events.Connected())
        try:
            await asyncio.wait([reader])
        finally:
            self._outbox, self.connected = None, False
            self._handle(events.Disconnected())
            reader.cancel()
            call.cancel()
            outbox.close(discard=True)

    async def _read(self, call: AsyncIterable[link.Orders]) -> None:
        try:
            async for batch in call:
                if not self.connected:
                    self.connected = True
                    self._retry_seconds, self._last_complaint = _FIRST_RETRY_SECONDS, ""
                for order in batch.orders:
                    self._handle(events.OrderReceived(order))
            self._complain("it closed the stream")
        except grpc.aio.AioRpcError as failure:
            error = rpc.error_from(failure)
            unreachable = isinstance(error, errors.Unavailable)
            self._complain("it cannot be reached" if unreachable else str(error))
        except Exception:
            log.exception("could not obey an order; registering again")

    def _complain(self, reason: str) -> None:
        if reason != self._last_complaint:
            log.warning("not connected to the master at %s: %s", self._endpoint.address, reason)
            self._last_complaint = reason


def _in_parts(whole: link.Report) -> list[link.Report]:
    """With its tasks' unacknowledged results, a registration can be larger than a message."""
    tasks = list(whole.register.tasks)
    whole.register.ClearField("tasks")
    parts, room_bytes = [whole], _REGISTER_PART_BYTES
    for task in tasks:
        if room_bytes < 0:
            parts[-1].register.more = True
            parts.append(link.Report())
            room_bytes = _REGISTER_PART_BYTES
        parts[-1].register.tasks.append(task)
        room_bytes -= task.ByteSize()
    return parts
