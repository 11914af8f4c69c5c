"""Putting the routes together, and serving them."""

import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from prorata_core import limits
from prorata_core.endpoint import join_address
from prorata_core.errors import Conflict, Invalid
from prorata_core.mesos_http import browser_guard, refusals
from prorata_core.settings import TlsSettings
from prorata_master.server.http import dashboard, mesos, monitoring, ray_jobs
from prorata_master.server.http.auth import credential_check
from prorata_master.server.http.site import Site


def bind(host: str, port: int, key: str = "http_port") -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        raise Conflict(
            f"cannot listen on {join_address(host, port)} ({error.strerror}); "
            f"stop what is using it, or change {key} or bind"
        ) from None


@asynccontextmanager
async def serving(
    app: web.Application, listener: socket.socket, tls: TlsSettings | None
) -> AsyncIterator[None]:
    runner = web.AppRunner(
        app,
        access_log=None,
        handler_cancellation=True,
        shutdown_timeout=0.2,
        # Mesos never closes an idle connection, and pymesos loses a call if one has been closed.
        keepalive_timeout=limits.DURATION_SECONDS,
    )
    await runner.setup()
    try:
        await web.SockSite(runner, listener, ssl_context=_tls(tls)).start()
        yield
    finally:
        await runner.cleanup()


def application(site: Site) -> web.Application:
    # A page that has rebound its name to this machine has no token, so names matter only without.
    names = (site.host, site.engine.settings.bind) if site.engine.keyring.open else None
    app = web.Application(
        client_max_size=limits.MESSAGE_BYTES,
        middlewares=[refusals, browser_guard(names), credential_check(site.engine)],
    )
    for part in mesos, dashboard, monitoring, ray_jobs:
        app.add_routes(part.routes(site))
    return app


def _tls(settings: TlsSettings | None) -> ssl.SSLContext | None:
    if settings is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.cert, settings.key)
    except OSError as error:
        raise Invalid(f"cannot use {settings.cert} and its key ({error}); check `tls`") from None
    return context
