"""Passing the job queue's service through the master's port, so that users need one address."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AbstractContextManager, aclosing
from typing import Any

import grpc

from prorata_core import limits, rpc
from prorata_core.access import Principal
from prorata_core.endpoint import Endpoint
from prorata_core.errors import Unavailable
from prorata_core.parts import Parts
from prorata_core.queue_link import vouch_for
from prorata_core.units import format_size
from prorata_master.protocol.views.health import awaits_queue
from prorata_master.server.engine import Engine
from prorata_master.server.grpc_services import Context, authenticated

QUEUE_SERVICES = ("prorata.v1.jobs.Jobs", "prorata.v1.replicas.Replicas")


class JobsRelay(grpc.GenericRpcHandler):
    """It says who is calling, and moves bytes. The queue decides what the caller may do."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._uploads = Parts("uploads under way", "send less at once", format_size)
        self._address = ""
        self._channel: grpc.aio.Channel | None = None

    def service(self, details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any] | None":
        method = details.method
        if method.rpartition("/")[0].removeprefix("/") not in QUEUE_SERVICES:
            return None

        # On the wire a unary answer is a stream of one, so this serves both.
        async def relay(request: bytes, context: Context) -> AsyncIterator[bytes]:
            async with (
                authenticated(self._engine, context) as caller,
                aclosing(self.call(method, request, caller)) as answers,
            ):
                async for answer in answers:
                    yield answer

        return grpc.unary_stream_rpc_method_handler(relay)

    async def call(
        self, method: str, request: bytes, caller: Principal
    ) -> AsyncGenerator[bytes, None]:
        """The queue's answers, until they end or the caller's token is revoked."""
        with self.uploading(caller, len(request)), self._engine.link(caller) as link:
            stub: Any = (await self.channel()).unary_stream(method)
            call = stub(request, metadata=self.metadata(caller))
            cut_off = asyncio.ensure_future(link.ended.wait())
            cut_off.add_done_callback(lambda _: call.cancel())
            try:
                async for answer in call:
                    yield answer
            except grpc.aio.AioRpcError as failure:
                raise rpc.error_from(failure) from None
            except asyncio.CancelledError as cancellation:
                raise link.error or cancellation from None
            finally:
                cut_off.cancel()

    def uploading(self, caller: Principal, size: int) -> AbstractContextManager[None]:
        """Count the bytes against the caller's part of what the master holds for the queue."""
        return self._uploads.holding(caller.name, size, limits.RELAYED_BYTES)

    def metadata(self, caller: Principal) -> tuple[tuple[str, bytes], ...]:
        return vouch_for(caller, self._engine.keyring.relay_key)

    async def channel(self) -> grpc.aio.Channel:
        """A channel to the queue that is subscribed now."""
        address = self._engine.core.jobs_address()
        if address is None and awaits_queue(self._engine.core.state):
            raise Unavailable("the master has restarted, and is waiting for the job queue")
        if address is None:
            raise Unavailable("the job queue is not running; `prorata up` starts it")
        if self._channel is None or address != self._address:
            outdated = self._channel
            self._address, self._channel = address, rpc.open_channel(Endpoint(address))
            if outdated:
                await outdated.close()
        return self._channel

    async def close(self) -> None:
        if self._channel:
            await self._channel.close()
