"""Streams and calls to the master. The simulator puts its own in the place of gRPC."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from typing import Protocol, TypeVar, cast

import grpc

from prorata_core import rpc, tls
from prorata_core.access import Principal
from prorata_core.endpoint import DEFAULT_GRPC_PORT, DEFAULT_HTTP_PORT, Endpoint
from prorata_core.errors import Unavailable
from prorata_core.wire import master_pb2, master_pb2_grpc, scheduler_pb2, scheduler_pb2_grpc
from prorata_core.wire.scheduler_pb2 import Call, Event

T = TypeVar("T")

RETRY_SECONDS = 0.1
_CALL_SECONDS = 120.0


class Stream(Protocol):
    def send(self, calls: Iterable[Call]) -> None: ...

    def finish(self) -> None:
        """Send no more. The master ends the stream when it has read all that was sent."""

    async def receive(self) -> Sequence[Event] | None:
        """The next events, or None at a clean end. Any other end is a `ProrataError`."""


class Transport(Protocol):
    def open(self) -> contextlib.AbstractAsyncContextManager[Stream]: ...


class GrpcTransport:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[Stream]:
        # A channel of its own, so that a connection which has gone silent is not used again.
        async with rpc.open_channel(self._endpoint) as channel:
            stream = _GrpcStream(channel, self._endpoint)
            try:
                yield stream
            finally:
                stream.finish()

    async def default_role(self) -> str:
        """That of the endpoint's principal."""
        async with rpc.open_channel(self._endpoint) as channel:
            stub = cast("master_pb2_grpc.OperatorAsyncStub", master_pb2_grpc.OperatorStub(channel))
            call = master_pb2.Call(type=master_pb2.Call.GET_PRINCIPAL)
            try:
                said = await stub.Execute(
                    call, metadata=self._endpoint.metadata, timeout=_CALL_SECONDS
                )
            except grpc.aio.AioRpcError as failure:
                raise rpc.error_from(failure) from None
        return Principal.from_wire(said.get_principal).default_role


class _GrpcStream:
    def __init__(self, channel: grpc.aio.Channel, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._heard = False
        self._outbox = rpc.Outbox[Call]()
        stub = cast(
            "scheduler_pb2_grpc.SchedulerAsyncStub", scheduler_pb2_grpc.SchedulerStub(channel)
        )
        self._call = stub.Connect(self._batches(), metadata=endpoint.metadata)

    def send(self, calls: Iterable[Call]) -> None:
        for call in calls:
            self._outbox.put(call, can_wait=call.type == Call.ACKNOWLEDGE)

    def finish(self) -> None:
        self._outbox.close()

    async def receive(self) -> Sequence[Event] | None:
        try:
            batch = await self._call.read()
        except grpc.aio.AioRpcError as failure:
            error = rpc.error_from(failure)
            if type(error) is Unavailable:
                mismatch = None if self._heard else await tls.find_mismatch(self._endpoint)
                error = mismatch or _no_master(self._endpoint)
            raise error from failure
        self._heard = True
        return batch.events if isinstance(batch, scheduler_pb2.Events) else None

    async def _batches(self) -> AsyncIterator[scheduler_pb2.Calls]:
        async for calls in self._outbox.batches():
            yield scheduler_pb2.Calls(calls=calls)


class Client:
    """What the operator's client and the queue's share: calls that outlast a restart."""

    _channel: grpc.aio.Channel

    def __init__(self, endpoint: Endpoint | None = None, *, patience_seconds: float = 30) -> None:
        """A master or queue that is absent, as in a restart, is retried for `patience_seconds`."""
        self.endpoint = endpoint or Endpoint.find()
        self._patience_seconds = patience_seconds

    async def _unary(
        self, method: Callable[..., Awaitable[T]], request: object, caller: Endpoint | None = None
    ) -> T:
        """The call carries the token of `caller`, which by default is this client's endpoint."""
        metadata = (caller or self.endpoint).metadata
        give_up_at = time.monotonic() + self._patience_seconds
        while True:
            try:
                return await method(request, metadata=metadata, timeout=_CALL_SECONDS)
            except grpc.aio.AioRpcError as failure:
                await self._wait_or_raise(failure, give_up_at)

    async def _wait_or_raise(self, failure: grpc.aio.AioRpcError, give_up_at: float) -> None:
        """Pause before a failed call is made again, unless that cannot help or it is too late."""
        error = rpc.error_from(failure)
        if not isinstance(error, Unavailable):
            raise error from None
        connected = self._channel.get_state() is grpc.ChannelConnectivity.READY
        if not connected and (mismatch := await tls.find_mismatch(self.endpoint)):
            raise mismatch from None
        if time.monotonic() >= give_up_at:
            raise (error if connected else _no_master(self.endpoint)) from None
        await asyncio.sleep(RETRY_SECONDS)


def _no_master(endpoint: Endpoint) -> Unavailable:
    if endpoint.address.endswith(f":{DEFAULT_HTTP_PORT}"):
        return Unavailable(
            f"no master answers gRPC at {endpoint.address}; that is the default HTTP port, "
            f"so try {DEFAULT_GRPC_PORT}"
        )
    return Unavailable(
        f"no master answers at {endpoint.address}; start one with `prorata up`, "
        "or name another with --master or PRORATA_MASTER"
    )
