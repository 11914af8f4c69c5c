"""A gRPC server that takes in new calls many at a time.

grpc.aio asks its core for one new call of each method, and for the next when that has come. The
answer waits behind every message that the master has yet to read, so a busy master would take in
only a few agents a second. There is no public way to ask for more at once.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Coroutine
from functools import partial
from importlib import import_module
from typing import Any

import grpc

from prorata_core import rpc

_MOST_AT_ONCE = 64

_private: Any = import_module("grpc._cython.cygrpc")
_Plain = _private.AioServer


class _Line:
    """The requests for one method's calls. The more calls have come, the more are asked for."""

    def __init__(self) -> None:
        self.asked: set[asyncio.Task[Any]] = set()
        self.answered: asyncio.Queue[asyncio.Task[Any]] = asyncio.Queue()
        self._at_once = 0

    async def next_call(self, request: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        self._at_once = min(self._at_once + 1, _MOST_AT_ONCE)
        while len(self.asked) < self._at_once:
            self.asked.add(task := asyncio.create_task(request()))
            task.add_done_callback(self.answered.put_nowait)
        self.asked.remove(task := await self.answered.get())
        return task.result()


class _AskingAhead(_Plain):  # type: ignore[misc, valid-type]
    """gRPC's private half of a server."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.lines: defaultdict[bytes | None, _Line] = defaultdict(_Line)

    async def _request_registered_call(self, method: bytes) -> Any:
        return await self.lines[method].next_call(partial(super()._request_registered_call, method))

    async def _request_call(self) -> Any:
        return await self.lines[None].next_call(super()._request_call)

    async def _start_shutting_down(self) -> None:
        """The core fails each request now. None may outlive it, or keep the call that came."""
        await super()._start_shutting_down()
        asked = [task for line in self.lines.values() for task in line.asked]
        await asyncio.gather(*asked, return_exceptions=True)
        self.lines.clear()


def new_server() -> grpc.aio.Server:
    _private.AioServer = _AskingAhead
    try:
        return rpc.new_server()
    finally:
        _private.AioServer = _Plain
