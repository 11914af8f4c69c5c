"""The job queue as a Ray actor. Ray and the server are imported only in its own process."""

from __future__ import annotations

import asyncio
import logging
from typing import TYPE_CHECKING

from prorata_core import oom
from prorata_core.endpoint import Endpoint
from prorata_core.errors import ProrataError
from prorata_core.garbage import collect_seldom
from prorata_core.home import Home
from prorata_core.logs import log_to
from prorata_core.store_url import StoreUrl

if TYPE_CHECKING:
    from prorata_core.settings.logs import LogSettings

_log = logging.getLogger("prorata.jobs")

_RETRY_SECONDS = 2.0


class QueueActor:
    """After a restart Ray runs only `__init__`, so that starts the server."""

    def __init__(
        self, endpoint: Endpoint, home: Home, settings: LogSettings, store: StoreUrl | None = None
    ) -> None:
        import ray

        from prorata_jobs.service.server import QueueServer

        log_to(home.logs / "jobs.log")
        collect_seldom()
        oom.protect()
        self._server = QueueServer(endpoint, home.state, home.job_logs, settings, store)
        restarted = ray.get_runtime_context().was_current_actor_reconstructed
        self._starting = asyncio.ensure_future(self._start(insist=restarted))

    async def ready(self) -> None:
        """Return once the queue has subscribed, or raise why it could not start."""
        await asyncio.shield(self._starting)

    async def stop(self) -> None:
        """Close the store, so that the one file holds every job."""
        self._starting.cancel()
        await asyncio.wait([self._starting])
        await self._server.stop()

    async def _start(self, *, insist: bool) -> None:
        """After a restart nobody is waiting to be told, and a full disk or a lock may pass."""
        while True:
            try:
                return await self._server.start()
            except ProrataError as error:
                _log.error("the job queue cannot start: %s", error)
                if not insist:
                    raise
            await asyncio.sleep(_RETRY_SECONDS)
