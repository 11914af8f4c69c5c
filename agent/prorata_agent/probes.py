"""Running one health check. When, and what follows from it, is the core's to decide."""

import asyncio

import aiohttp

from prorata_agent.drivers.execs import Execs
from prorata_agent.urls import as_given
from prorata_core.units import format_duration
from prorata_core.wire import common_pb2 as pb

_HOST = "127.0.0.1"


class Prober:
    def __init__(self, execs: Execs) -> None:
        self._execs = execs

    async def probe(self, launch_id: str, check: pb.HealthCheck) -> str:
        """What is wrong, or nothing."""
        try:
            async with asyncio.timeout(
                check.timeout_seconds if check.timeout_seconds > 0 else None
            ):
                if check.type == check.TCP or (not check.type and check.HasField("tcp")):
                    return await _connect(check.tcp.port)
                if check.type == check.HTTP or (not check.type and check.HasField("http")):
                    return await _get(check.http)
                return await self._run(launch_id, check.command)
        except TimeoutError:
            return f"no answer within {format_duration(check.timeout_seconds)}"
        except (OSError, aiohttp.ClientError, ValueError, OverflowError) as error:
            return " ".join(str(error).split()) or type(error).__name__

    async def _run(self, launch_id: str, command: pb.CommandInfo) -> str:
        ended = await self._execs.run(launch_id, command)
        failure = f"the check exited with status {ended.exit_code}" if ended.exit_code else ""
        return ended.error or failure


async def _connect(port: int) -> str:
    _, writer = await asyncio.open_connection(_HOST, port)
    writer.close()
    return ""


async def _get(check: pb.HealthCheck.HTTPCheckInfo) -> str:
    """A redirect counts as health and is not followed, so a check never leaves the machine."""
    scheme = "https" if check.scheme == "https" else "http"
    url = as_given(f"{scheme}://{_HOST}:{check.port}/{check.path.removeprefix('/')}")
    # The task's certificate would not name this address, and nothing secret is sent.
    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session,
        session.get(url, ssl=False, allow_redirects=False) as response,
    ):
        return "" if 200 <= response.status < 400 else f"the task answered {response.status}"
