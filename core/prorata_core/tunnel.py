"""Either end of a tunnel through the master: the client's, or the agent's."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any

import grpc

from prorata_core import rpc
from prorata_core.endpoint import Endpoint
from prorata_core.errors import ProrataError, Unavailable
from prorata_core.refusals import refusal_from_wire, refusal_to_wire
from prorata_core.wire.tunnels_pb2 import Frame

FRAME_BYTES = 256 << 10


class Tunnel:
    """`send` waits while the other end does not read."""

    def __init__(self, method: Callable[..., Any], first: Frame, endpoint: Endpoint) -> None:
        self._outgoing = asyncio.Queue[Frame | None](1)
        self._outgoing.put_nowait(first)
        self._reading: asyncio.Task[Frame] | None = None
        self._call = method(self._frames(), metadata=endpoint.metadata)

    async def send(self, frame: Frame) -> None:
        await self._outgoing.put(frame)

    async def receive(self) -> Frame:
        """The next frame. A refusal or a broken connection is a `ProrataError`."""
        # Cancelling gRPC's own read would end the call.
        self._reading = self._reading or asyncio.create_task(self._read())
        await asyncio.wait([self._reading])
        frame, self._reading = self._reading.result(), None
        if frame.end.HasField("refusal"):
            raise refusal_from_wire(frame.end.refusal)
        return frame

    def close(self) -> None:
        self._call.cancel()
        if self._outgoing.empty():  # Once a call has ended, gRPC would wait for a frame for ever.
            self._outgoing.put_nowait(None)

    async def _read(self) -> Frame:
        error: ProrataError = Unavailable("the connection to the master was lost")
        try:
            if isinstance(frame := await self._call.read(), Frame):
                return frame
        except grpc.aio.AioRpcError as failure:
            if type(refusal := rpc.error_from(failure)) not in (Unavailable, ProrataError):
                error = refusal
        return refusing(error)

    async def _frames(self) -> AsyncIterator[Frame]:
        while (frame := await self._outgoing.get()) is not None:
            yield frame


def refusing(error: ProrataError) -> Frame:
    return Frame(end=Frame.End(refusal=refusal_to_wire(error)))


async def splice(
    tunnel: Tunnel, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, *, until_end: bool
) -> None:
    """Join a connection to the tunnel, until both directions have ended or either has failed.

    The client goes on `until_end`, the frame that says whether the job was given all that was sent.
    """

    async def outward() -> None:
        while data := await reader.read(FRAME_BYTES):
            await tunnel.send(Frame(data=data))
        await tunnel.send(Frame(eof=True))

    async def inward() -> None:
        while not (frame := await tunnel.receive()).eof:
            writer.write(frame.data)
            await writer.drain()
        writer.write_eof()
        if until_end:
            await tunnel.receive()

    async with running(outward(), inward()) as directions:
        await asyncio.gather(*directions)


@asynccontextmanager
async def running(*work: Coroutine[Any, Any, Any]) -> AsyncIterator[list[asyncio.Task[Any]]]:
    """Tasks that end with the block. Unlike in a `TaskGroup`, their errors are not gathered."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def first_of(*work: Coroutine[Any, Any, Any]) -> Any:
    """The outcome of whichever ends first. The others are cancelled."""
    async with running(*work) as tasks:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task.done()).result()
