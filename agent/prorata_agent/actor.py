"""The agent on Ray: one named actor for each node, which reserves what it offers."""

import asyncio
import dataclasses
import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import ray
from ray.exceptions import RayError

from prorata_agent.node import Node
from prorata_agent.reservation import Devices, Reservation, release
from prorata_agent.service import AgentService
from prorata_agent.spec import AgentSpec
from prorata_agent.work_directory import WorkDirectory, directory_for
from prorata_core import logs, oom
from prorata_core.endpoint import Endpoint
from prorata_core.errors import ProrataError, Unavailable
from prorata_core.garbage import collect_seldom
from prorata_core.node_memory import NodeMemory
from prorata_core.ray_glue import NAMESPACE, driver, private
from prorata_core.settings import Settings

log = logging.getLogger("prorata.agent")

_STOP_SECONDS = 120.0
_GROW_SECONDS = 1.0
_CHECK_SECONDS = 5.0


class Guardian(Protocol):
    """What keeps a machine's agent and raylet going when Ray does not. Its calls may block."""

    def make_way(self, node: Node) -> None:
        """Called before the node chooses its work directory."""

    def watch(self, node: Node, work_dir: Path) -> None:
        """Stand by for this process and its raylet. Returns once no other agent runs there."""

    def check(self) -> None:
        """Called every few seconds while the agent runs."""

    def release(self, work_dir: Path) -> None: ...


class AgentActor:
    def __init__(self, spec: AgentSpec, work_root: Path, guardian: Guardian) -> None:
        """This is all that Ray runs again after a restart, so it starts the service."""
        collect_seldom()
        oom.protect()
        raylet = int(os.environ["RAY_RAYLET_PID"])
        node = dataclasses.replace(
            spec.node,
            held={},
            pid=raylet,
            ray_paths=private.own_paths(),
            ray_is_open=not private.wants_token(),
        )
        node = node.within_memory(NodeMemory.read().threshold_bytes)
        self._spec = dataclasses.replace(spec, node=node)
        self._reservation = Reservation(node, spec.settings.agent)
        self._growing: asyncio.Task[None] | None = None
        self._work_root = work_root
        self._guardian = guardian
        self._work_dir: Path | None = None
        self._enlisted = self._retired = False
        self._checking: asyncio.Task[None] | None = None
        self._starting = asyncio.ensure_future(self._start())

    async def ready(self) -> str:
        """The agent's id. If it could not start, it tries again and raises the `ProrataError`."""
        if self._starting.done() and self._starting.exception():
            self._starting = asyncio.ensure_future(self._start())
        return (await asyncio.shield(self._starting)).info.id.value

    async def process_id(self) -> int | None:
        """None once it has retired, which shows only if its caller died before killing it."""
        return None if self._retired else os.getpid()

    async def stop(self) -> None:
        """End the tasks, and leave nothing behind."""
        with suppress(ProrataError):
            await (await self._starting).stop()
        await self._release()

    async def retire(self) -> bool:
        """Stop, unless it has been given work after all. Returns whether it has stopped."""
        with suppress(ProrataError):
            if (await self._starting).is_busy:
                return False
        self._retired = True
        await self.stop()
        return True

    async def hand_over(self) -> bool:
        """Leave the tasks to the next agent. Returns whether there are any."""
        try:
            busy = await (await self._starting).hand_over()
        except ProrataError:
            busy = bool(self._work_dir and WorkDirectory(self._work_dir).is_supervised)
        if not busy:
            await self._release()
        return busy

    async def _start(self) -> AgentService:
        await asyncio.to_thread(self._guardian.make_way, self._spec.node)
        work_dir = self._work_dir = directory_for(self._spec.node, self._work_root)
        logs.log_to(work_dir / "agent.log")
        await self._guard(self._enlist, work_dir)
        self._checking = self._checking or asyncio.create_task(self._keep_checking())
        service = self._spec.service(work_dir)
        try:
            await service.start(self._reserve)
        except ProrataError as error:
            log.error("the agent cannot start: %s", error)
            raise
        self._growing = asyncio.create_task(self._keep_growing(service))
        return service

    async def _reserve(self, devices_in_use: Devices) -> Node:
        try:
            await asyncio.to_thread(self._reservation.resume, devices_in_use)
        except RayError as error:
            raise Unavailable(f"Ray did not reserve the node: {error}") from error
        return await self._note_reservation()

    async def _keep_growing(self, service: AgentService) -> None:
        # Each look fetches what is free of every node, so a large cluster is looked at less often.
        seconds = max(_GROW_SECONDS, len(await asyncio.to_thread(driver.living_nodes)) / 50)
        while not self._reservation.is_complete:
            await asyncio.sleep(seconds)
            try:
                await asyncio.to_thread(self._reservation.grow)
            except RayError as error:
                log.warning("could not reserve more of the node: %s", error)
            if self._reservation.node != self._spec.node:
                service.offer(await self._note_reservation())

    async def _note_reservation(self) -> Node:
        """An agent that stands in without Ray is to offer the same."""
        self._spec = dataclasses.replace(self._spec, node=self._reservation.node)
        await self._guard(self._spec.save, self._work_dir)
        return self._spec.node

    def _enlist(self, work_dir: Path) -> None:
        # Until this actor has reserved its node, what the last one offered is the better guess.
        if self._growing or not AgentSpec.is_saved(work_dir):
            self._spec.save(work_dir)
        self._guardian.watch(self._spec.node, work_dir)
        self._enlisted = True

    async def _keep_checking(self) -> None:
        while self._work_dir:
            await asyncio.sleep(_CHECK_SECONDS)
            if self._enlisted:
                await self._guard(self._guardian.check)
            else:
                await self._guard(self._enlist, self._work_dir)

    async def _release(self) -> None:
        for task in filter(None, (self._checking, self._growing)):
            task.cancel()
        if self._work_dir:
            await self._guard(self._guardian.release, self._work_dir)

    async def _guard(self, call: Callable[..., None], *arguments: object) -> None:
        """On a full disk the agent must still run, to take over its tasks and to make room."""
        try:
            await asyncio.to_thread(call, *arguments)
        except (OSError, ProrataError) as error:
            log.error("nothing would stand in for this agent if Ray failed: %s", error)


def start_agent(
    node: Mapping[str, Any],
    settings: Settings,
    endpoint: Endpoint,
    work_root: Path,
    task_environment: Mapping[str, str],
    guardian: Guardian,
) -> Any:
    """The actor for this entry of `ray.nodes()`, made if need be. It returns at once."""
    described = Node.from_ray(node)
    name = _name(described.id)
    options: dict[str, Any] = {
        "name": name,
        "namespace": NAMESPACE,
        "lifetime": "detached",
        "get_if_exists": True,
        "max_restarts": -1,
        "num_cpus": 0,
        "label_selector": {"ray.io/node-id": described.id},
    }
    if os.nice(0) > 0 or ray.get_runtime_context().get_actor_id() is None:
        # Only root could undo the niceness that Ray gives its workers, and tasks would inherit it.
        # Asking slows the start, so a worker that sees that there is none does not ask.
        options["runtime_env"] = {"env_vars": {"RAY_worker_niceness": "0"}}
    actor = ray.remote(AgentActor).options(**options)
    spec = AgentSpec(settings, endpoint, described, dict(task_environment))
    return actor.remote(spec, work_root, guardian)


def find_agent(node_id: str) -> Any:
    """The node's actor, or None."""
    with suppress(ValueError):
        return ray.get_actor(_name(node_id), NAMESPACE)
    return None


def stop_agent(node_id: str, *, keep_tasks: bool = False) -> bool:
    """End the node's actor, and its tasks and reservation unless they are kept for the next.

    Returns whether the actor answered that no task is left.
    """
    is_alive, emptied = _is_alive(node_id), False
    if actor := find_agent(node_id):
        if is_alive:
            with suppress(RayError):
                emptied = not _insist(actor.hand_over if keep_tasks else actor.stop)
        ray.kill(actor, no_restart=True)
    if emptied or not (keep_tasks and is_alive):
        release(node_id)
    return emptied


def retire_agent(node_id: str) -> bool:
    """Like `stop_agent`, but it ends no task. Returns whether the node is rid of its agent.

    The process that the master has retired may have had a successor by now.
    """
    if actor := find_agent(node_id):
        with suppress(RayError):
            if _is_alive(node_id) and not _insist(actor.retire):
                return False
        ray.kill(actor, no_restart=True)
    release(node_id)
    return True


def _insist(method: Any) -> Any:
    """The call is retried, so that an actor which is just restarting still answers it."""
    return ray.get(method.options(max_task_retries=-1).remote(), timeout=_STOP_SECONDS)


def _is_alive(node_id: str) -> bool:
    return any(node["NodeID"] == node_id for node in driver.living_nodes())


def _name(node_id: str) -> str:
    return f"agent-{node_id}"
