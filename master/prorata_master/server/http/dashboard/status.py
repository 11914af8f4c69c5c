"""How the master is, which every page asks before it believes anything else."""

import time

from aiohttp import web

from prorata_core.presenters import Json
from prorata_core.wire.master_pb2 import Call
from prorata_master.protocol.views.health import QUEUE_AWAY, awaits_queue
from prorata_master.server.http.site import Site


async def status(site: Site, request: web.Request) -> Json:
    master = (await site.ask(request, Call.GET_MASTER)).get_master
    state = site.engine.core.state
    awaited = awaits_queue(state)
    return {
        "now": time.time(),
        "problems": [p for p in master.problems if not (awaited and p == QUEUE_AWAY)],
        "recovering": master.recovering,
        "awaited_agents": len(state.recovering_agents),
        "awaits_queue": awaited,
    }
