"""The endpoints from before the v1 API. They only read, and as in Mesos they take any method."""

import asyncio
import re
from collections.abc import Callable
from functools import partial

from aiohttp import web

from prorata_core import __version__
from prorata_core.access import ADMIN
from prorata_core.endpoint import join_address
from prorata_core.errors import Invalid, NotFound, Unavailable, Unsupported, quoted
from prorata_core.mesos_http import MESOS_VERSION, dump_json
from prorata_core.wire.master_pb2 import Call, Response
from prorata_master.server.http.auth import public
from prorata_master.server.http.mesos import documents
from prorata_master.server.http.site import Site

_DEFAULT_TASK_LIMIT = 100

# A key that Mesos lacks could break a strict client, so our own version goes in `git_tag`.
_VERSION = {
    "version": MESOS_VERSION,
    "git_tag": f"prorata-{__version__}",
    "build_date": "",
    "build_time": 0,
    "build_user": "",
}

_REFUSED = {
    "/state-summary": "use /state",
    "/weights": "use GET_WEIGHTS or UPDATE_WEIGHTS at /api/v1",
    "/quota": "use GET_QUOTA or UPDATE_QUOTA at /api/v1",
    "/teardown": "use TEARDOWN at /api/v1",
    "/reserve": "use RESERVE_RESOURCES at /api/v1",
    "/unreserve": "use UNRESERVE_RESOURCES at /api/v1",
    "/create-volumes": "use CREATE_VOLUMES at /api/v1",
    "/destroy-volumes": "use DESTROY_VOLUMES at /api/v1",
    "/maintenance/schedule": "use DRAIN_AGENT at /api/v1",
    "/maintenance/status": "use DRAIN_AGENT at /api/v1",
    "/machine/down": "use DRAIN_AGENT at /api/v1",
    "/machine/up": "use REACTIVATE_AGENT at /api/v1",
    "/flags": "the settings are in prorata.yaml",
}


class Endpoints:
    def __init__(self, site: Site) -> None:
        self._site = site

    def routes(self) -> list[web.RouteDef]:
        return [
            web.route("*", "/version", self._version),
            web.route("*", "/redirect", self._redirect),
            web.route("*", "/master/health", self._health),
            web.route("*", "/state", self._state),
            web.route("*", "/slaves", self._slaves),
            web.route("*", "/frameworks", self._frameworks),
            web.route("*", "/tasks", self._tasks),
            web.route("*", "/roles", self._roles),
            web.route("*", "/metrics/snapshot", self._metrics),
            *(web.route("*", path, partial(_refuse, path)) for path in _REFUSED),
        ]

    @public  # pymesos sends no credential with it
    async def _version(self, request: web.Request) -> web.Response:
        return web.json_response(_VERSION)

    @public
    async def _redirect(self, request: web.Request) -> web.Response:
        if request.match_info.get("below"):
            raise NotFound("there is nothing below /redirect")
        leader = join_address(self._site.host, self._site.engine.info.port)
        return web.Response(status=307, headers={"Location": f"//{leader}"})

    @public
    async def _health(self, request: web.Request) -> web.Response:
        response = await self._site.engine.execute(ADMIN, Call(type=Call.GET_HEALTH))
        if not response.get_health.healthy:
            raise Unavailable("the cluster is unhealthy; `prorata status` says why")
        return web.Response()

    async def _state(self, request: web.Request) -> web.Response:
        master, state = await self._ask(request, Call.GET_MASTER, Call.GET_STATE)
        return await _write(lambda: _VERSION | documents.state(master.get_master, state.get_state))

    async def _slaves(self, request: web.Request) -> web.Response:
        (agents,) = await self._ask(request, Call.GET_AGENTS)
        return await _write(
            partial(documents.slaves, agents.get_agents, request.query.get("slave_id"))
        )

    async def _frameworks(self, request: web.Request) -> web.Response:
        (state,) = await self._ask(request, Call.GET_STATE)
        return await _write(
            partial(documents.frameworks, state.get_state, request.query.get("framework_id"))
        )

    async def _tasks(self, request: web.Request) -> web.Response:
        offset = max(_number(request, "offset", 0), 0)
        limit = _number(request, "limit", _DEFAULT_TASK_LIMIT)
        page = slice(offset, None if limit < 0 else offset + limit)
        (tasks,) = await self._ask(request, Call.GET_TASKS)
        return await _write(partial(documents.tasks, tasks.get_tasks, request.query, page))

    async def _roles(self, request: web.Request) -> web.Response:
        tree, agents = await self._ask(request, Call.GET_ROLE_TREE, Call.GET_AGENTS)
        return await _write(partial(documents.roles, tree.get_role_tree, agents.get_agents))

    async def _metrics(self, request: web.Request) -> web.Response:
        (metrics,) = await self._ask(request, Call.GET_METRICS)
        return web.json_response({m.name: m.value for m in metrics.get_metrics.metrics})

    async def _ask(self, request: web.Request, *types: "Call.Type.ValueType") -> list[Response]:
        principal = self._site.principal(request)
        execute = self._site.engine.execute
        return await asyncio.gather(*(execute(principal, Call(type=each)) for each in types))


async def _write(make_document: Callable[[], object]) -> web.Response:
    """A large state takes long to write, and offers must go on meanwhile."""
    return web.json_response(text=await asyncio.to_thread(lambda: dump_json(make_document())))


async def _refuse(path: str, request: web.Request) -> web.Response:
    raise Unsupported(f"{path} is not supported; {_REFUSED[path]}")


def _number(request: web.Request, name: str, default: int) -> int:
    text = request.query.get(name, str(default))
    if not re.fullmatch(r"-?[0-9]{1,18}", text):
        raise Invalid(f"{name} is {quoted(text)}; use a whole number")
    return int(text)
