"""The paths at which Mesos answers, which are more than those that it documents."""

from collections.abc import Iterable

from aiohttp import web


def with_aliases(routes: Iterable[web.RouteDef], process: str) -> list[web.RouteDef]:
    """Each route also under `/process`, and for every path below it that has no route of its own.

    Clients count on both: pymesos calls the operator API at /api/v1/operator.
    """
    longest_first = sorted(routes, key=lambda route: len(route.path), reverse=True)
    return [
        web.route(route.method, prefix + route.path + below, route.handler)
        for route in longest_first
        for prefix in (("",) if route.path.startswith(f"/{process}/") else ("", f"/{process}"))
        for below in ("", "/{below:.*}")
    ]
