"""POST /api/v1: an operator's calls, and the stream of the cluster's events."""

import asyncio

from aiohttp import web

from prorata_core.errors import Invalid, NotFound
from prorata_core.mesos_http import RecordStream, accepted_type, is_ours, read_message, respond
from prorata_core.wire.master_pb2 import Call
from prorata_master.protocol.state.events import OperatorCalled
from prorata_master.server.http.mesos import streams
from prorata_master.server.http.mesos.dialect import as_mesos
from prorata_master.server.http.site import Site

# Mesos answers these with 202, and other changes with 200.
_OPERATIONS = {
    Call.RESERVE_RESOURCES,
    Call.UNRESERVE_RESOURCES,
    Call.CREATE_VOLUMES,
    Call.DESTROY_VOLUMES,
    Call.GROW_VOLUME,
    Call.SHRINK_VOLUME,
}
# To these, an unknown agent or framework is 400 in Mesos, and not 404.
_NEVER_404 = {
    *_OPERATIONS,
    Call.TEARDOWN,
    Call.DRAIN_AGENT,
    Call.DEACTIVATE_AGENT,
    Call.REACTIVATE_AGENT,
}


async def post(site: Site, request: web.Request) -> web.StreamResponse:
    call = await read_message(request, Call)
    # A token may be revoked while a slow body arrives, so it is looked up afterwards.
    principal = site.principal(request)
    if call.type == Call.SUBSCRIBE:
        stream = RecordStream(request)
        with site.engine.link(principal) as link:
            site.engine.submit(OperatorCalled(link.id, principal, call))
            batches = link.batches()
            first = await streams.opening(batches)
            return await streams.relay(request, stream, link, first, batches)
    accepted_type(request)  # refuse now, and not after a change
    try:
        response = await site.engine.execute(principal, call)
    except NotFound as error:
        raise Invalid(str(error)) if call.type in _NEVER_404 else error from None
    if not response.HasField("type"):
        return web.Response(status=202 if call.type in _OPERATIONS else 200)
    # Whoever makes one of our own calls can read our own fields. A large state takes long to
    # write, and offers must go on meanwhile.
    return await asyncio.to_thread(
        lambda: respond(request, response if is_ours(call.type) else as_mesos(response))
    )
