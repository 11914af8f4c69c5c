"""The HTTP port of a master that does not lead. As in Mesos, it redirects to the one that does."""

from collections.abc import Callable

from aiohttp import web

from prorata_core.endpoint import join_address


def application(leader: Callable[[], str | None], port: int) -> web.Application:
    """It asks for no credential, and tells nothing but the leader's name."""

    async def health(request: web.Request) -> web.Response:
        return web.Response() if leader() else _no_leader()

    async def redirect(request: web.Request) -> web.Response:
        if (host := leader()) is None:
            return _no_leader()
        path = "" if request.path in ("/redirect", "/master/redirect") else request.rel_url
        # With no scheme, the client keeps the one that it used.
        return web.Response(status=307, headers={"Location": f"//{join_address(host, port)}{path}"})

    app = web.Application()
    app.add_routes(
        [
            web.get("/health", health),
            web.get("/master/health", health),
            web.route("*", "/{path:.*}", redirect),
        ]
    )
    return app


def _no_leader() -> web.Response:
    return web.Response(status=503, text="No master is currently leading\n")
