"""Mesos's HTTP APIs, as a second transport onto the engine. No rule of the protocol is here."""

from aiohttp import web

from prorata_core.mesos_http import with_aliases
from prorata_master.server.http.mesos.endpoints import Endpoints
from prorata_master.server.http.mesos.operator_api import OperatorApi
from prorata_master.server.http.mesos.scheduler_api import SchedulerApi
from prorata_master.server.http.site import Site


def routes(site: Site) -> list[web.RouteDef]:
    own = [*SchedulerApi(site).routes(), *OperatorApi(site).routes(), *Endpoints(site).routes()]
    return with_aliases(own, "master")
