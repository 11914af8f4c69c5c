"""Mesos's HTTP APIs, as a second transport onto the engine."""

from aiohttp import web

from prorata_master.http.site import Site


def routes(site: Site) -> list[web.RouteDef]:
    return []
