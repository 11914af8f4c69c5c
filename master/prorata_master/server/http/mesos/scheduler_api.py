"""POST /api/v1/scheduler: a framework's events on one request, and each call on another."""

import uuid
from dataclasses import dataclass

from aiohttp import web

from prorata_core.access import Principal
from prorata_core.errors import Denied, Invalid, ProrataError, StorageError, Unavailable, quoted
from prorata_core.mesos_http import RecordStream, read_message
from prorata_core.wire import master_pb2
from prorata_core.wire.scheduler_pb2 import Call, Event
from prorata_master.server.engine import Link
from prorata_master.server.http.mesos import streams
from prorata_master.server.http.site import Site

_STREAM_ID = "Mesos-Stream-Id"


@dataclass(frozen=True, slots=True)
class _Subscription:
    stream_id: str
    link: Link


class SchedulerApi:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._by_framework: dict[str, _Subscription] = {}

    async def post(self, request: web.Request) -> web.StreamResponse:
        call = await read_message(request, Call)
        principal = self._site.principal(request)
        if call.type == Call.SUBSCRIBE:
            return await self._subscribe(request, principal, call)
        try:
            link = await self._link_of(request, principal, call)
            await self._site.engine.call(link, principal, call)
        except Unavailable:
            # Clients take a lost connection for a failover and retry, but die of an error status.
            streams.hang_up(request)
            raise
        return web.Response(status=200 if call.type == Call.UPDATE_FRAMEWORK else 202)

    async def _link_of(self, request: web.Request, principal: Principal, call: Call) -> Link:
        if not call.HasField("framework_id"):
            raise Invalid("every call but SUBSCRIBE needs a framework_id")
        framework_id = call.framework_id.value
        subscription = self._by_framework.get(framework_id)
        if subscription is None:
            if not await self._is_known(principal, framework_id):
                raise Invalid(f"there is no framework {quoted(framework_id)}; send SUBSCRIBE")
            raise Denied(f"framework {quoted(framework_id)} is not subscribed; send SUBSCRIBE")
        if request.headers.get(_STREAM_ID) != subscription.stream_id:
            raise Invalid(f"send the {_STREAM_ID} header that came with the latest subscription")
        return subscription.link

    async def _is_known(self, principal: Principal, framework_id: str) -> bool:
        question = master_pb2.Call(type=master_pb2.Call.GET_FRAMEWORKS)
        known = (await self._site.engine.execute(principal, question)).get_frameworks.frameworks
        return any(framework.framework_info.id.value == framework_id for framework in known)

    async def _subscribe(
        self, request: web.Request, principal: Principal, call: Call
    ) -> web.StreamResponse:
        _check_subscribe(request, call)
        stream_id = str(uuid.uuid4())
        stream = RecordStream(request, {_STREAM_ID: stream_id})
        with self._site.engine.link(principal) as link:
            try:
                await self._site.engine.call(link, principal, call)
            except (Unavailable, StorageError):
                raise
            except ProrataError as error:
                return await _refuse(stream, principal, call, error)
            batches = link.batches()
            first = await streams.opening(batches)
            framework_id = first[0].subscribed.framework_id.value
            subscription = self._by_framework[framework_id] = _Subscription(stream_id, link)
            try:
                return await streams.relay(request, stream, link, first, batches)
            finally:
                if self._by_framework.get(framework_id) is subscription:
                    del self._by_framework[framework_id]


def _check_subscribe(request: web.Request, call: Call) -> None:
    if _STREAM_ID in request.headers:
        raise Invalid(f"SUBSCRIBE starts a new stream; leave out the {_STREAM_ID} header")
    if not call.HasField("subscribe"):
        raise Invalid("SUBSCRIBE needs the field subscribe")
    if call.framework_id.value != call.subscribe.framework_info.id.value:
        raise Invalid("framework_id and subscribe.framework_info.id differ; set both, or neither")


async def _refuse(
    stream: RecordStream, principal: Principal, call: Call, error: ProrataError
) -> web.StreamResponse:
    """Mesos answers 200 and one ERROR event, unless the framework names another principal."""
    if not principal.may_touch(call.subscribe.framework_info.principal or principal.name):
        raise Invalid(str(error))
    await stream.send([Event(type=Event.ERROR, error=Event.Error(message=str(error)))])
    return stream.response
