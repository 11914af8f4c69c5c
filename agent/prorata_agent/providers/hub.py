"""The agent's one way to its providers and volumes."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from prorata_agent.providers import confined
from prorata_agent.providers.command import Command
from prorata_agent.providers.directory import Directory
from prorata_agent.providers.file_threads import FileThreads
from prorata_agent.providers.pool import Pool
from prorata_agent.providers.roster import Provider, Publication, Roster, log
from prorata_agent.providers.server import ProviderServer
from prorata_agent.providers.storage import Storage
from prorata_core.errors import ProrataError, Unavailable
from prorata_core.provider_link import ENDPOINT_FILE, write_endpoint
from prorata_core.resources import Resources
from prorata_core.settings import Settings
from prorata_core.settings.providers import DEFAULT_TIMEOUT_SECONDS
from prorata_core.units import format_duration
from prorata_core.wire import agent_link_pb2 as link
from prorata_core.wire import common_pb2 as pb

_OWN_DISK = ""
"""Stands where a provider's name would, for the agent's own resources."""
_LINKING_THREADS = 4
_REMEMBERED_OPERATIONS = 1_000
_ATTEMPTS = 3


class ProviderHub:
    def __init__(
        self,
        settings: Settings,
        work_dir: Path,
        labels: Mapping[str, str],
        on_change: Callable[[list[link.Provider]], None],
        environment: Mapping[str, str] | None = None,
    ) -> None:
        """`environment` is added to that of the commands that it starts."""
        self._configured = {provider.name: provider for provider in settings.providers}
        self._work_dir = work_dir.absolute()
        self._labels = labels
        self._environment = environment or {}
        self._on_change = on_change
        self._running = False
        self._roster = Roster(self._announce)
        self._server = ProviderServer(self._configured, self._roster)
        self._own_disk = Storage(self._work_dir / "storage")
        self._linking = FileThreads(_LINKING_THREADS)
        self._keepers: list[asyncio.Task[None]] = []
        self._applying: dict[bytes, asyncio.Task[pb.OperationStatus]] = {}
        self._finished: OrderedDict[bytes, pb.OperationStatus] = OrderedDict()

    async def start(self) -> None:
        """Returns once the built-in providers have reported."""
        self._running = True
        self._own_disk.root.mkdir(parents=True, exist_ok=True)
        write_endpoint(self._work_dir, await self._server.start())
        directories = []
        for settings in self._configured.values():
            if not settings.runs_on(self._labels):
                log.info("provider %s is not for a node with these labels", settings.name)
            elif settings.type == "pool":
                Pool(settings).join(self._roster)
            elif settings.type == "directory":
                directories.append(Directory(settings, self._work_dir.name, self._roster))
            else:
                command = Command(settings, self._work_dir, self._environment)
                self._keepers.append(asyncio.create_task(command.keep_running()))
        await asyncio.gather(*(directory.check() for directory in directories))
        self._keepers += [asyncio.create_task(directory.watch()) for directory in directories]

    async def stop(self) -> None:
        if not self._running:
            return
        self._running = False
        (self._work_dir / ENDPOINT_FILE).unlink(missing_ok=True)
        tasks = [*self._keepers, *self._applying.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._server.stop()

    @property
    def providers(self) -> list[link.Provider]:
        """Those that are alive now."""
        return self._roster.reports

    def needs_publishing(self, resources: Resources) -> bool:
        return any(kind.provider or kind.volume for kind in resources)

    async def publish(
        self, resources: Resources, units: Sequence[pb.Units], sandbox: Path
    ) -> Publication:
        """Links a task's volumes and disks into its sandbox."""
        environment: dict[str, str] = {}
        links: dict[str, Path] = {}
        for name in sorted({kind.provider for kind in resources if kind.provider or kind.volume}):
            timeout_seconds = self._timeout_seconds(name)
            try:
                async with asyncio.timeout(timeout_seconds):
                    added = await self._publish_one(name, resources, units, sandbox)
            except TimeoutError:
                raise Unavailable(
                    f"{_title(name)} did not publish within {format_duration(timeout_seconds)}; "
                    "check on it, or raise its timeout"
                ) from None
            except ProrataError as error:
                raise type(error)(f"{_title(name)} could not publish: {error}") from None
            links |= added.links
            for variable, value in added.environment.items():
                # Two providers of one resource each add to the list of what the task holds.
                listed = variable in environment and variable.startswith("PRORATA_")
                environment[variable] = f"{environment[variable]},{value}" if listed else value
        return Publication(environment, links)

    async def apply(self, order: link.Order.Apply) -> pb.OperationStatus:
        """Never raises. A repeated order is tried again only if it did not finish."""
        if order.uuid in self._finished:
            return self._finished[order.uuid]
        if order.uuid not in self._applying:
            self._applying[order.uuid] = asyncio.create_task(self._apply_and_remember(order))
        return await asyncio.shield(self._applying[order.uuid])

    async def _publish_one(
        self, name: str, resources: Resources, units: Sequence[pb.Units], sandbox: Path
    ) -> Publication:
        publication = await self._find(name).publish(
            resources.where(lambda kind: kind.provider == name),
            [unit for unit in units if unit.provider == name],
            sandbox,
        )
        if publication.links:
            await self._linking.run(lambda: _link(publication, sandbox))
        return publication

    async def _apply_and_remember(self, order: link.Order.Apply) -> pb.OperationStatus:
        try:
            status = await self._apply(order)
        except ProrataError as error:
            state = pb.OPERATION_DROPPED if isinstance(error, Unavailable) else pb.OPERATION_FAILED
            status = pb.OperationStatus(state=state, message=str(error))
        except Exception as error:
            log.exception("operation %s has failed", order.uuid.hex())
            status = pb.OperationStatus(state=pb.OPERATION_FAILED, message=repr(error))
        del self._applying[order.uuid]
        if status.state == pb.OPERATION_FINISHED:
            self._finished[order.uuid] = status
            if len(self._finished) > _REMEMBERED_OPERATIONS:
                self._finished.popitem(last=False)
        else:
            status.message = f"{_title(order.provider)}: {status.message or 'it gave no reason'}"
        return status

    async def _apply(self, order: link.Order.Apply) -> pb.OperationStatus:
        """There is no time limit: to call a slow deletion failed would not stop it."""
        name = order.provider
        if name == _OWN_DISK:
            return await self._own_disk.apply(order.operation, order.uuid)
        for _ in range(_ATTEMPTS):
            try:
                async with asyncio.timeout(self._timeout_seconds(name)):
                    await self._roster.wait_for(name)
            except TimeoutError:
                break
            provider = self._roster.find(name)
            if order.version and order.version != self._roster.version(name):
                raise Unavailable("its capacity has changed since the offer; use a new offer")
            try:
                return await provider.apply(order.operation, order.uuid)
            except Unavailable:  # It may have got halfway, so let its successor finish.
                log.warning("provider %s went away during operation %s", name, order.uuid.hex())
        raise Unavailable("it went away and did not answer; try again when it is back")

    def _find(self, name: str) -> Provider:
        return self._own_disk if name == _OWN_DISK else self._roster.find(name)

    def _timeout_seconds(self, name: str) -> float:
        settings = self._configured.get(name)
        return settings.timeout if settings else DEFAULT_TIMEOUT_SECONDS

    def _announce(self, reports: list[link.Provider]) -> None:
        if self._running:
            self._on_change(reports)


def _link(publication: Publication, sandbox: Path) -> None:
    for place, target in publication.links.items():
        confined.make_link(sandbox, place, target)


def _title(name: str) -> str:
    return "the agent's disk" if name == _OWN_DISK else f"provider {name}"
