"""POST /api/v1/executor. Executors send no credential, so the kernel says who is calling."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache

from aiohttp import web

from prorata_agent.core import Agent, effects, events
from prorata_agent.http.peer import Peer, find_peer
from prorata_core import mesos_http
from prorata_core.errors import Denied, Invalid, NotFound
from prorata_core.rpc import Outbox
from prorata_core.wire.executor_pb2 import Call, Event

_BACKLOG_BYTES = 128 << 20
_START_SECONDS = 0.01
# A connection is looked into once, however many calls it carries.
_is_beside = lru_cache(maxsize=1024)(Peer.is_beside)
_DIALECT = mesos_http.Dialect({})


class ExecutorApi:
    def __init__(
        self, core: Agent, handle: Callable[[events.Event], None], settle: Callable[[], None]
    ) -> None:
        """`settle` stores and carries out the effects of all that has been handled."""
        self._core = core
        self._handle = handle
        self._settle = settle
        self._streams: dict[str, tuple[Outbox[Event], web.Request]] = {}

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/api/v1/executor", self._call), web.route("*", "/state", self._state)]

    def tell(self, tell: effects.TellExecutor) -> None:
        if tell.launch_id not in self._streams:
            return
        outbox, request = self._streams[tell.launch_id]
        if tell.event is None:
            outbox.close()
        elif outbox.pending_bytes < _BACKLOG_BYTES:
            outbox.put(tell.event)
        elif request.transport:
            request.transport.abort()  # it is not reading, and may subscribe again

    async def _state(self, request: web.Request) -> web.Response:
        """Toil's executor reads this before it subscribes. Tasks are the master's to list."""
        peer = _peer(request)
        if peer.uid != os.geteuid():
            for launch_id in self._core.executor_launches():
                if await self._is_of(peer, launch_id):
                    break
            else:
                raise Denied("only executors and the agent's own user may read its state")
        info = self._core.info
        state = {
            "id": info.id.value,
            "hostname": info.hostname,
            "version": mesos_http.MESOS_VERSION,
        }
        return web.json_response(state)

    async def _call(self, request: web.Request) -> web.StreamResponse:
        call = await mesos_http.read_message(request, Call)
        if request.content_type == mesos_http.PROTOBUF:
            call = mesos_http.mended(call)
        try:
            launch_id = self._core.executor_launch(call.framework_id.value, call.executor_id.value)
        except NotFound as error:
            raise Invalid(str(error)) from None  # Mesos's clients read 404 as "not up yet"
        if not await self._is_of(_peer(request), launch_id):
            raise Denied("only the executor's own processes may act as the executor")
        if call.type == Call.SUBSCRIBE:
            return await self._subscribe(request, launch_id, call)
        self._handle(events.ExecutorCalled(launch_id, call))
        self._settle()
        return web.Response(status=202)

    async def _subscribe(
        self, request: web.Request, launch_id: str, call: Call
    ) -> web.StreamResponse:
        stream = mesos_http.RecordStream(request)
        self._settle()  # what is meant for an earlier stream must not open this one
        self._handle(events.ExecutorCalled(launch_id, call))
        if launch_id in self._streams:
            self._streams[launch_id][0].close(discard=True)
        outbox = Outbox[Event]()
        self._streams[launch_id] = outbox, request
        try:
            with suppress(ConnectionError):
                async for batch in outbox.batches():
                    await stream.send(map(_DIALECT.translate, batch))
        finally:
            if self._streams.get(launch_id, (None,))[0] is outbox:
                del self._streams[launch_id]
                self._handle(events.ExecutorLeft(launch_id))
        return stream.response

    async def _is_of(self, peer: Peer, launch_id: str) -> bool:
        while (pid := self._core.pid_of(launch_id)) == 0:
            await asyncio.sleep(_START_SECONDS)  # An executor may outrun the news of its start.
        return pid is not None and await asyncio.to_thread(_is_beside, peer, pid, os.geteuid())


def _peer(request: web.Request) -> Peer:
    address, own = request.get_extra_info("peername"), request.get_extra_info("sockname")
    if not (address and (peer := find_peer(address, own))):
        raise Denied("the caller has closed its connection")
    return peer
