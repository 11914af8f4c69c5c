"""The job queue as a Ray actor. Ray and the server are imported only when they are needed."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from typing import TYPE_CHECKING, Any

from prorata_core.endpoint import Endpoint
from prorata_core.errors import ProrataError
from prorata_core.home import Home
from prorata_core.logs import log_to
from prorata_core.ray_glue import NAMESPACE

if TYPE_CHECKING:
    from prorata_core.settings.logs import LogSettings

_log = logging.getLogger("prorata.jobs")

_ACTOR_NAME = "jobs"
_RETRY_SECONDS = 2.0
_STOP_SECONDS = 5.0


def start_queue(endpoint: Endpoint, home: Home, settings: LogSettings, head_node_id: str) -> Any:
    """Start the actor unless it is there, and return its handle. Ray must be initialised.

    The handle's `ready` returns once the queue has subscribed, or raises why it could not start.
    """
    import ray

    actor_class: Any = ray.remote(QueueActor)
    options = actor_class.options(
        name=_ACTOR_NAME,
        namespace=NAMESPACE,
        lifetime="detached",
        get_if_exists=True,
        num_cpus=0,
        max_restarts=-1,
        max_task_retries=-1,
        label_selector={"ray.io/node-id": head_node_id},
    )
    return options.remote(endpoint, home, settings)


def stop_queue() -> None:
    """Have it close its store, so that the one file holds every job, and then end it."""
    import ray
    from ray.exceptions import RayError

    with contextlib.suppress(ValueError):
        actor = ray.get_actor(_ACTOR_NAME, NAMESPACE)
        with contextlib.suppress(RayError):
            ray.get(actor.stop.remote(), timeout=_STOP_SECONDS)
        ray.kill(actor)


class QueueActor:
    """After a restart Ray runs only `__init__`, so that starts the server."""

    def __init__(self, endpoint: Endpoint, home: Home, settings: LogSettings) -> None:
        import ray

        from prorata_jobs.service.server import QueueServer

        log_to(home.logs / "jobs.log")
        self._server = QueueServer(endpoint, home.state, home.job_logs, settings)
        restarted = ray.get_runtime_context().was_current_actor_reconstructed
        self._starting = asyncio.ensure_future(self._start(insist=restarted))

    async def ready(self) -> None:
        await asyncio.shield(self._starting)

    async def stop(self) -> None:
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
