"""The port itself."""

import logging
import socket

from aiohttp import web

from prorata_agent.http.executor_api import ExecutorApi
from prorata_agent.http.operator_api import OperatorApi
from prorata_core import limits, mesos_http

log = logging.getLogger("prorata.agent")


def bind(wanted_port: int) -> socket.socket:
    """Any free port if `wanted_port` is 0 or taken."""
    try:
        return socket.create_server(("127.0.0.1", wanted_port))
    except OSError:
        log.warning("port %d is taken, so running executors cannot find the agent", wanted_port)
        return socket.create_server(("127.0.0.1", 0))


async def serve(
    listener: socket.socket, executors: ExecutorApi, operators: OperatorApi
) -> web.AppRunner:
    application = web.Application(
        middlewares=[mesos_http.refusals, mesos_http.browser_guard()],
        client_max_size=limits.MESSAGE_BYTES,
    )
    routes = [*executors.routes(), *operators.routes()]
    application.add_routes(mesos_http.with_aliases(routes, "slave(1)"))
    runner = web.AppRunner(
        application,
        handler_cancellation=True,
        access_log=None,
        shutdown_timeout=0.1,
        keepalive_timeout=limits.DURATION_SECONDS,  # pymesos dies if its idle connection is closed
    )
    await runner.setup()
    await web.SockSite(runner, listener).start()
    return runner
