"""The agent on Ray: one named actor for each node, inside a group that holds what it offers."""

import asyncio
import dataclasses
import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from prorata_agent.node import Node
from prorata_agent.service import AgentService
from prorata_agent.work_directory import directory_for
from prorata_core import logs
from prorata_core.endpoint import Endpoint
from prorata_core.errors import ProrataError
from prorata_core.garbage import collect_seldom
from prorata_core.ray_glue import NAMESPACE, private
from prorata_core.settings import Settings

log = logging.getLogger("prorata.agent")

_STOP_SECONDS = 120.0


class AgentActor:
    def __init__(
        self,
        node: Node,
        settings: Settings,
        endpoint: Endpoint,
        work_root: Path,
        task_environment: Mapping[str, str],
    ) -> None:
        """This is all that Ray runs again after a restart, so it starts the service."""
        collect_seldom()
        devices = ray.get_runtime_context().get_accelerator_ids()
        devices["gpus"] = devices.pop("GPU")
        raylet = int(os.environ["RAY_RAYLET_PID"])
        self._node = dataclasses.replace(node, device_ids=devices, pid=raylet)
        self._settings = settings
        self._endpoint = endpoint
        self._work_root = work_root
        self._task_environment = task_environment
        self._starting = asyncio.ensure_future(self._start())

    async def ready(self) -> str:
        """The agent's id. If it could not start, it tries again and raises the `ProrataError`."""
        if self._starting.done() and self._starting.exception():
            self._starting = asyncio.ensure_future(self._start())
        return (await asyncio.shield(self._starting)).info.id.value

    async def process_id(self) -> int:
        return os.getpid()

    async def stop(self) -> None:
        with suppress(ProrataError):
            await (await self._starting).stop()

    async def _start(self) -> AgentService:
        work_dir = directory_for(self._node, self._work_root)
        logs.log_to(work_dir / "agent.log")
        service = AgentService(
            self._settings, self._endpoint, work_dir, self._node, self._task_environment
        )
        try:
            await service.start()
        except ProrataError as error:
            log.error("the agent cannot start: %s", error)
            raise
        return service


def start_agent(
    node: Mapping[str, Any],
    settings: Settings,
    endpoint: Endpoint,
    work_root: Path,
    task_environment: Mapping[str, str],
) -> Any:
    """The actor for this entry of `ray.nodes()`, made if need be.

    It returns at once. On a busy node the actor starts when Ray's own work has left it room.
    """
    described = Node.from_ray(node)
    name = _name(described.id)
    # A group cannot be empty, and a node may have nothing that Ray counts.
    bundle = described.bundle(settings.agent) or {f"node:{described.ip}": 0.001}
    group = _find_group(name) or ray.util.placement_group(
        [bundle],
        name=name,
        lifetime="detached",
        bundle_label_selector=[{"ray.io/node-id": described.id}],
    )
    options: dict[str, Any] = {
        "name": name,
        "namespace": NAMESPACE,
        "lifetime": "detached",
        "get_if_exists": True,
        "max_restarts": -1,
        "num_cpus": 0,
        "num_gpus": group.bundle_specs[0].get("GPU", 0),
        # Ray tells an actor the ids of only those accelerators that it asks for.
        "resources": private.requestable_accelerators(group.bundle_specs[0]),
        "scheduling_strategy": PlacementGroupSchedulingStrategy(group, 0),
    }
    if os.nice(0) > 0 or ray.get_runtime_context().get_actor_id() is None:
        # Only root could undo the niceness that Ray gives its workers, and tasks would inherit it.
        # Asking slows the start, so a worker that sees that there is none does not ask.
        options["runtime_env"] = {"env_vars": {"RAY_worker_niceness": "0"}}
    actor = ray.remote(AgentActor).options(**options)
    return actor.remote(described, settings, endpoint, work_root, dict(task_environment))


def stop_agent(node_id: str) -> None:
    """End the node's tasks, supervisor, actor and group, or as many of them as there are."""
    name = _name(node_id)
    group = _find_group(name)
    with suppress(ValueError):  # no such actor
        actor = ray.get_actor(name, NAMESPACE)
        if group and ray.util.placement_group_table(group)["state"] == "CREATED":
            with suppress(RayError):
                # Retried, so that an actor which is just restarting still ends its tasks.
                ray.get(actor.stop.options(max_task_retries=-1).remote(), timeout=_STOP_SECONDS)
        ray.kill(actor, no_restart=True)
    if group:
        ray.util.remove_placement_group(group)


def _name(node_id: str) -> str:
    return f"agent-{node_id}"


def _find_group(name: str) -> Any:
    try:
        return ray.util.get_placement_group(name)
    except ValueError:
        return None
