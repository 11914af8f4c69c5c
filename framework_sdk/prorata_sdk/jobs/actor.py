"""The job queue as a Ray actor. Ray and the server are imported only when they are needed."""

import asyncio
import contextlib
from pathlib import Path
from typing import Any

from prorata_core.endpoint import Endpoint
from prorata_core.logs import log_to
from prorata_core.ray_glue import NAMESPACE

ACTOR_NAME = "jobs"


def start_queue(endpoint: Endpoint, state_dir: Path, log_file: Path, head_node_id: str) -> Any:
    """Start the actor unless it is there, and return its handle. Ray must be initialised.

    The handle's `ready` returns once the queue has subscribed, or raises why it could not start.
    """
    import ray

    actor_class: Any = ray.remote(QueueActor)
    options = actor_class.options(
        name=ACTOR_NAME,
        namespace=NAMESPACE,
        lifetime="detached",
        get_if_exists=True,
        num_cpus=0,
        max_restarts=-1,
        max_task_retries=-1,
        label_selector={"ray.io/node-id": head_node_id},
    )
    return options.remote(endpoint, state_dir, log_file)


def stop_queue() -> None:
    """All that it has promised is stored, so it needs no warning."""
    import ray

    with contextlib.suppress(ValueError):
        ray.kill(ray.get_actor(ACTOR_NAME, NAMESPACE))


class QueueActor:
    """After a restart Ray runs only `__init__`, so that starts the server."""

    def __init__(self, endpoint: Endpoint, state_dir: Path, log_file: Path) -> None:
        from prorata_sdk.jobs.server import QueueServer

        log_to(log_file)
        self._server = QueueServer(endpoint, state_dir)
        self._starting = asyncio.ensure_future(self._server.start())

    async def ready(self) -> None:
        await asyncio.shield(self._starting)
