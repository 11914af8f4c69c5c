"""How the master is, which every page asks before it believes anything else."""

import time

from aiohttp import web

from prorata_core.access import ADMIN
from prorata_core.presenters import Json
from prorata_core.queue_link import FRAMEWORK_KEY
from prorata_core.wire.master_pb2 import Call
from prorata_master.protocol.state.entities import Framework
from prorata_master.protocol.state.state import State
from prorata_master.server.http.site import Site


async def status(site: Site, request: web.Request) -> Json:
    viewer = site.principal(request)
    master = (await site.ask(request, Call.GET_MASTER)).get_master
    state = site.engine.core.state
    awaited = awaits_queue(state)
    return {
        "now": time.time(),
        "principal": viewer.name,
        "operator": viewer.operator,
        "problems": [p for p in master.problems if not (awaited and p.startswith("the job queue"))],
        "recovering": master.recovering,
        "awaited_agents": len(state.recovering_agents),
        "awaits_queue": awaited,
    }


def awaits_queue(state: State) -> bool:
    """After the master's restart the queue has as long to come back as an agent has."""
    young = state.steady - state.started_at < state.settings.agent_timeout
    return young and any(is_queue(f) and f.recovered for f in state.frameworks.values())


def is_queue(framework: Framework) -> bool:
    return (framework.key, framework.principal.name) == (FRAMEWORK_KEY, ADMIN.name)
