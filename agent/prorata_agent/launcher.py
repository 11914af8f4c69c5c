"""Turns the core's instructions about processes into sandboxes and words to the supervisor."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from prorata_agent.core import effects, events
from prorata_agent.drivers.choice import Drivers
from prorata_agent.drivers.execs import Execs
from prorata_agent.drivers.interface import Driver, TaskConfig
from prorata_agent.drivers.process import ProcessDriver
from prorata_agent.keeping import Keeper
from prorata_agent.providers import ProviderHub
from prorata_agent.sandboxes.fetching import fetch
from prorata_agent.sandboxes.layout import Sandbox, Sandboxes, make_directory
from prorata_agent.sandboxes.private import CHECKPOINT_VARIABLE, PrivateDirectories
from prorata_agent.sandboxes.unpacking import write_files
from prorata_agent.supervisor import messages
from prorata_agent.supervisor.group import Supervisors
from prorata_core.disk import DiskSpace
from prorata_core.errors import ProrataError, StorageError
from prorata_core.resources import Resources
from prorata_core.units import size_in_bytes
from prorata_core.wire import common_pb2 as pb

log = logging.getLogger("prorata.agent")

_NOTHING = pb.CommandInfo(value=":")


class Launcher:
    def __init__(
        self,
        sandboxes: Sandboxes,
        supervisor: Supervisors,
        hub: ProviderHub,
        drivers: Drivers,
        execs: Execs,
        keeper: Keeper,
        private: PrivateDirectories,
        handle: Callable[[events.Event], None],
    ) -> None:
        self._sandboxes = sandboxes
        self._supervisor = supervisor
        self._hub = hub
        self._drivers = drivers
        self._execs = execs
        self._keeper = keeper
        self._private = private
        self._handle = handle
        self._preparing: dict[str, asyncio.Task[None]] = {}
        self._amended: dict[str, effects.Start] = {}
        """Each that is being prepared, as later instructions have changed it."""

    def start(self, start: effects.Start) -> None:
        sandbox, command = self._sandboxes[start.sandbox], start.command
        try:
            driver = self._drivers.choose(start)
            provided = self._make(sandbox, start, on_host=isinstance(driver, ProcessDriver))
        except ProrataError as error:
            self._fail(start.launch_id, str(error), node_fault=isinstance(error, StorageError))
            return
        start = replace(start, variables={**start.variables, **provided})
        needs_files = command.files or command.uris or self._hub.needs_publishing(start.resources)
        if isinstance(driver, ProcessDriver) and not (needs_files or command.keeping.restore):
            self._send(start, driver.spawn_at_once(TaskConfig(start, sandbox)))
        else:
            preparation = asyncio.create_task(self._prepare(driver, start, sandbox))
            self._preparing[start.launch_id], self._amended[start.launch_id] = preparation, start

    def release(self, launch_id: str) -> None:
        if start := self._amended.get(launch_id):
            self._amended[launch_id] = replace(start, follows="")
        else:
            self._supervisor.send(messages.Release(launch_id))

    def end(self, order: effects.Signal | effects.Recall) -> None:
        if self._abandon(order.launch_id):
            self._handle(events.ProcessEnded(order.launch_id, None, signalled=True))
        elif isinstance(order, effects.Signal):
            self._supervisor.send(messages.Signal(order.launch_id, order.force))
        else:
            self._supervisor.send(messages.Recall(order.launch_id))

    def resize(self, resize: effects.Resize) -> None:
        if start := self._amended.get(resize.launch_id):
            self._amended[resize.launch_id] = replace(start, resources=resize.resources)
        else:
            self._supervisor.send(messages.Resize(resize.launch_id, *_limits(resize.resources)))

    def forget(self, launch_id: str) -> None:
        self._abandon(launch_id)
        self._supervisor.send(messages.Forget(launch_id))

    async def publish(self, publish: effects.Publish) -> None:
        problem = ""
        try:
            sandbox = Path(self._sandboxes[publish.sandbox].files)
            published = await self._hub.publish(publish.resources, publish.units, sandbox)
            if added := await self._drivers.extend(publish, published):
                if executor_start := self._preparing.get(publish.executor):
                    await asyncio.wait([executor_start])
                problem = (await self._execs.run(publish.executor, _NOTHING, added)).error
        except ProrataError as error:
            problem = str(error)
        self._handle(events.Published(publish.launch_id, problem))

    def stop(self) -> None:
        for launch_id in list(self._preparing):
            self._abandon(launch_id)

    def _abandon(self, launch_id: str) -> bool:
        self._amended.pop(launch_id, None)
        preparation = self._preparing.pop(launch_id, None)
        return preparation is not None and preparation.cancel()

    def _make(self, sandbox: Sandbox, start: effects.Start, *, on_host: bool) -> dict[str, str]:
        """Returns the variables by which the task finds the master and its checkpoint."""
        try:
            if DiskSpace.of(self._sandboxes.work_dir).is_full:
                raise StorageError("the node's disk is full")
            make_directory(sandbox.files)
            is_kept = start.command.HasField("keeping")
            return self._private.provide(sandbox, start.token, checkpoint=is_kept, on_host=on_host)
        except OSError as error:
            raise StorageError(f"cannot make the sandbox: {error.strerror}") from None

    async def _prepare(self, driver: Driver, start: effects.Start, sandbox: Sandbox) -> None:
        directory = Path(sandbox.files)
        # An archive is refused for want of room long before the disk is full.
        short_of_room = DiskSpace.of(directory).is_critical
        try:
            for uri in start.command.uris:
                await fetch(directory, uri, partial(driver.may_read, start.owner))
            if start.command.files:
                await asyncio.to_thread(write_files, directory, start.command.files)
            if start.command.keeping.restore:
                await self._keeper.restore(start.variables["PRORATA_TASK_ID"], sandbox)
            # Last, so that no archive is unpacked through a volume's link.
            published = await self._hub.publish(start.resources, start.units, directory)
            spawn = await driver.spawn(TaskConfig(start, sandbox, published))
        except Exception as error:
            if not isinstance(error, ProrataError):
                log.exception("cannot prepare %s", directory)
            message = str(error) or type(error).__name__
            self._fail(start.launch_id, message, node_fault=short_of_room)
        else:
            self._send(self._amended[start.launch_id], spawn)
            self._supervisor.flush()
        self._preparing.pop(start.launch_id, None)
        self._amended.pop(start.launch_id, None)

    def _send(self, start: effects.Start, spawn: messages.Spawn) -> None:
        cpus, memory = _limits(start.resources)
        spawn = spawn._replace(
            millicpus=cpus,
            memory_bytes=memory,
            follows=start.follows,
            start_by=start.start_by,
            checkpoint=start.variables.get(CHECKPOINT_VARIABLE, ""),
        )
        self._supervisor.send(spawn)

    def _fail(self, launch_id: str, message: str, *, node_fault: bool) -> None:
        self._handle(events.ProcessEnded(launch_id, None, error=message, node_fault=node_fault))


def _limits(resources: Resources) -> tuple[int, int]:
    scalars = resources.scalars
    return scalars["cpus"], size_in_bytes(scalars["mem"])
