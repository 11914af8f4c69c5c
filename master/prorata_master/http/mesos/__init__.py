"""Mesos's HTTP APIs, as a second transport onto the engine. No rule of the protocol is here."""

from aiohttp import web

from prorata_master.http.mesos.endpoints import Endpoints
from prorata_master.http.mesos.operator_api import OperatorApi
from prorata_master.http.mesos.scheduler_api import SchedulerApi
from prorata_master.http.site import Site


def routes(site: Site) -> list[web.RouteDef]:
    """Mesos serves each path under /master too, and with a trailing slash."""
    own = [*SchedulerApi(site).routes(), *OperatorApi(site).routes(), *Endpoints(site).routes()]
    return [
        web.route(route.method, path, route.handler)
        for route in own
        for prefix in (("",) if route.path.startswith("/master/") else ("", "/master"))
        for path in (prefix + route.path, f"{prefix}{route.path}/")
    ]
