"""Mesos's HTTP APIs, as a second transport onto the engine. No rule of the protocol is here."""

from functools import partial

from aiohttp import web

from prorata_core.mesos_http import with_aliases
from prorata_master.server.http.mesos import operator_api
from prorata_master.server.http.mesos.endpoints import Endpoints
from prorata_master.server.http.mesos.scheduler_api import SchedulerApi
from prorata_master.server.http.site import Site


def routes(site: Site) -> list[web.RouteDef]:
    scheduler = web.post("/api/v1/scheduler", SchedulerApi(site).post)
    operator = web.post("/api/v1", partial(operator_api.post, site))
    return with_aliases([scheduler, operator, *Endpoints(site).routes()], "master")
