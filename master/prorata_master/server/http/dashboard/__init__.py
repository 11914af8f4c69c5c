"""The dashboard: static pages, the JSON that they poll, and the changes that they ask for."""

from collections.abc import Awaitable, Callable
from functools import partial
from importlib.resources import files

from aiohttp import web

from prorata_core.errors import NotFound
from prorata_master.server.http.auth import public
from prorata_master.server.http.dashboard.actions import Actions
from prorata_master.server.http.dashboard.agent_data import AgentData
from prorata_master.server.http.dashboard.booking_data import BookingData
from prorata_master.server.http.dashboard.job_data import JobData
from prorata_master.server.http.dashboard.node_map import node_map
from prorata_master.server.http.dashboard.output_data import OutputData
from prorata_master.server.http.dashboard.role_data import roles
from prorata_master.server.http.dashboard.sign_in import SignIns
from prorata_master.server.http.dashboard.status import status
from prorata_master.server.http.dashboard.summary import summary
from prorata_master.server.http.dashboard.task_data import TaskData
from prorata_master.server.http.dashboard.usage_data import UsageData
from prorata_master.server.http.site import Site

_CONTENT_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}

_Reader = Callable[[web.Request], Awaitable[object]]


def routes(site: Site) -> list[web.RouteDef]:
    assets = {asset.name: asset for asset in (files(__name__) / "static").iterdir()}
    jobs = JobData(site)
    agents, tasks, output = AgentData(site), TaskData(site), OutputData(site)
    bookings, usage = BookingData(site), UsageData(site)
    sign_ins, actions = SignIns(site), Actions(site)

    @public
    async def static(request: web.Request) -> web.Response:
        name = request.match_info.get("name", "index.html")
        if name not in assets:
            raise NotFound("no such file")
        content_type = _CONTENT_TYPES[name.rpartition(".")[2]]
        body = assets[name].read_bytes()
        return web.Response(body=body, content_type=content_type, charset="utf-8", headers=_HEADERS)

    async def status_and_viewer(request: web.Request) -> object:
        return await status(site, request) | {"viewer": sign_ins.viewer(request)}

    return [
        web.get("/", static),
        web.get("/dashboard/static/{name}", static),
        web.post("/dashboard/api/codes", _as_json(sign_ins.new_link)),
        web.post("/dashboard/api/sign-in", public(_as_json(sign_ins.with_code))),
        web.post("/dashboard/api/sign-in-with-token", _as_json(sign_ins.with_token)),
        web.post("/dashboard/api/sign-out", _as_json(sign_ins.sign_out)),
        web.post("/dashboard/api/control", _as_json(actions.control)),
        web.post("/dashboard/api/rerun", _as_json(actions.rerun)),
        web.post("/dashboard/api/operate", _as_json(actions.operate)),
        web.get("/dashboard/api/status", _as_json(status_and_viewer)),
        web.get("/dashboard/api/summary", _as_json(partial(summary, site))),
        web.get("/dashboard/api/roles", _as_json(partial(roles, site))),
        web.get("/dashboard/api/agents", _as_json(agents.agents)),
        web.get("/dashboard/api/providers", _as_json(agents.providers)),
        web.get("/dashboard/api/volumes", _as_json(agents.volumes)),
        web.get("/dashboard/api/tasks", _as_json(tasks.tasks)),
        web.get("/dashboard/api/frameworks", _as_json(tasks.frameworks)),
        web.get("/dashboard/api/jobs", _as_json(jobs.jobs)),
        web.get("/dashboard/api/job", _as_json(jobs.job)),
        web.get("/dashboard/api/output", _as_json(output.tail)),
        web.get("/dashboard/api/download", output.download),
        web.get("/dashboard/api/bookings", _as_json(bookings.page)),
        web.get("/dashboard/api/booked-days", _as_json(bookings.days)),
        web.get("/dashboard/api/booking", _as_json(bookings.one)),
        web.get("/dashboard/api/use", _as_json(usage.chart)),
        web.get("/dashboard/api/usage", _as_json(usage.bill)),
        web.get("/dashboard/api/node-map", _as_json(partial(node_map, site))),
    ]


def _as_json(read: _Reader) -> Callable[[web.Request], Awaitable[web.Response]]:
    async def handle(request: web.Request) -> web.Response:
        return web.json_response(await read(request), headers=_HEADERS)

    return handle
