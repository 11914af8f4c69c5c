"""One channel to several masters. Only the leader listens for gRPC, so whoever answers leads."""

import asyncio
from collections.abc import AsyncIterator, Callable, Generator, Sequence
from typing import Any

import grpc

_State = grpc.ChannelConnectivity
# gRPC can wait for a change of state, but such a wait cannot be called off.
_POLL_SECONDS = 0.01


class LeaderChannel:
    """As much of `grpc.aio.Channel` as stubs and clients use.

    gRPC can try several addresses by itself, but not several names, each with its certificate.
    """

    def __init__(self, channels: Sequence[grpc.aio.Channel]) -> None:
        self._channels = channels
        self._current = channels[0]

    async def __aenter__(self) -> "LeaderChannel":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        await asyncio.gather(*(channel.close() for channel in self._channels))

    def get_state(self) -> grpc.ChannelConnectivity:
        return self._current.get_state()

    async def channel_ready(self) -> None:
        await self._find_leader(insist=True)

    def unary_unary(self, *method: Any, **codecs: Any) -> Callable[..., Any]:
        return self._routed({c: c.unary_unary(*method, **codecs) for c in self._channels})

    def unary_stream(self, *method: Any, **codecs: Any) -> Callable[..., Any]:
        return self._routed({c: c.unary_stream(*method, **codecs) for c in self._channels})

    def stream_stream(self, *method: Any, **codecs: Any) -> Callable[..., Any]:
        return self._routed({c: c.stream_stream(*method, **codecs) for c in self._channels})

    def _routed(self, methods: dict[grpc.aio.Channel, Any]) -> Callable[..., Any]:
        def call(*request: Any, **options: Any) -> Any:
            if self.get_state() is _State.READY:
                return methods[self._current](*request, **options)

            async def start() -> Any:
                await self._find_leader(insist=False)
                return methods[self._current](*request, **options)

            return _LateCall(asyncio.create_task(start()))

        return call

    async def _find_leader(self, *, insist: bool) -> None:
        """Try all at once, so that a dead machine delays nobody, until one answers or all fail."""
        while True:
            states = {channel: channel.get_state(try_to_connect=True) for channel in self._channels}
            if ready := [channel for channel, state in states.items() if state is _State.READY]:
                self._current = ready[0]
                return
            if not insist and set(states.values()) == {_State.TRANSIENT_FAILURE}:
                return
            await asyncio.sleep(_POLL_SECONDS)


class _LateCall:
    """A call that is made once the leader has been found."""

    def __init__(self, starting: "asyncio.Task[Any]") -> None:
        self._starting = starting

    def __await__(self) -> Generator[Any, None, Any]:
        call = yield from self._starting.__await__()
        return (yield from call.__await__())

    async def __aiter__(self) -> AsyncIterator[Any]:
        async for answer in await self._starting:
            yield answer

    async def read(self) -> Any:
        return await (await self._starting).read()

    def cancel(self) -> None:
        if not (
            self._starting.cancel() or self._starting.cancelled() or self._starting.exception()
        ):
            self._starting.result().cancel()
