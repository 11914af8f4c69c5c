"""Writing a resource provider: a process that offers something of its own through an agent."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterable, AsyncIterator, Coroutine, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from uuid import uuid4

import grpc

from prorata_core import provider_link, rpc
from prorata_core.errors import (
    Conflict,
    Invalid,
    ProrataError,
    Unauthenticated,
    Unavailable,
    Unsupported,
)
from prorata_core.home import Home
from prorata_core.resources import Kind, Quantities, Resources, parse_resources
from prorata_core.resources.messages import (
    quantities_to_wire,
    resources_from_wire,
    resources_to_wire,
)
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.resource_provider_pb2 import Call, Event
from prorata_core.wire.resource_provider_pb2_grpc import ResourceProvidersStub

log = logging.getLogger("prorata.provider")

_RECONNECT_SECONDS = 0.5
_Published = Call.UpdatePublishResourcesStatus


@dataclass(frozen=True, slots=True)
class Grant:
    """What one task holds of this provider. Fill in `env` and `links` for it."""

    resources: Resources
    units: Mapping[str, tuple[int, ...]]
    """By resource, the numbers that no other task holds. Only if the provider is `numbered`."""
    sandbox: Path
    env: dict[str, str] = field(default_factory=dict)
    """Variables for the task."""
    links: dict[str, Path] = field(default_factory=dict)
    """Paths in the sandbox, each with the absolute path that the agent is to link it to."""


class Provider:
    """Set `name`, override `capacity` and whichever other methods apply, and call `run`.

    The master records who holds what, so a provider need remember nothing. An exception from a
    method fails the task or the operation, with its text as the reason. Methods run concurrently.
    """

    name = ""
    """An agent that starts it gives it the name in `prorata.yaml` instead."""
    external = False
    """Belongs to no agent, and is counted once however many instances run."""
    numbered = False
    """Its scalars are whole things numbered from 0, and each `Grant` says which."""
    smallest_unit = ""
    """The least that is worth offering, as in `"disk:1GiB"`."""
    poll_seconds = 1.0
    """The time between one call of `capacity` and the next."""

    async def capacity(self) -> str | Resources:
        """All that it has, in use or not, as in `"seats:4"`. Asked every `poll_seconds`.

        For as long as this raises, the provider is not offered.
        """
        raise NotImplementedError("override capacity()")

    async def publish(self, grant: Grant) -> None:
        """Prepare for a task, which starts when this returns."""

    # These three are for a provider of `disk`. Each may be called again for the same thing.

    async def create_disk(self, disk: Kind, size_mib: float) -> None:
        """`disk.source` has its id, type and profile."""
        raise Unsupported("it does not make disks")

    async def destroy_disk(self, disk: Kind) -> None:
        """Delete the data of the disk whose id is `disk.source.id`."""
        raise Unsupported("it does not destroy disks")

    async def destroy_volume(self, volume: Kind) -> None:
        """`volume.role` and `volume.volume.id` identify it. It may never have been published."""
        raise Unsupported("it does not destroy volumes")

    def run(self) -> None:
        """`serve`, as the whole of a program."""
        logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
        try:
            with contextlib.suppress(KeyboardInterrupt):
                asyncio.run(self.serve())
        except ProrataError as error:
            raise SystemExit(f"error: {error}") from None

    async def serve(self, *agent_dirs: Path) -> None:
        """Stay subscribed to the agents with these work directories, through their restarts.

        The default is `PRORATA_AGENT_DIR`, or else the local cluster's agents. It ends only when
        cancelled, or by raising a refusal that trying again would not cure.
        """
        info = pb.ResourceProviderInfo(
            name=os.environ.get(provider_link.NAME_VARIABLE) or self.name,
            type="custom",
            external=self.external,
            numbered=self.numbered,
            smallest_unit=quantities_to_wire(Quantities.parse(self.smallest_unit)),
        )
        agents = agent_dirs or _find_agents(self.external)
        await _until_one_ends(*(_stay_subscribed(self, info, agent) for agent in agents))


def _find_agents(external: bool) -> list[Path]:
    if named := os.environ.get(provider_link.AGENT_VARIABLE):
        return [Path(named).expanduser()]
    root = Home.find().agents
    found = sorted(path for path in root.glob("*") if (path / provider_link.ENDPOINT_FILE).exists())
    if not found:
        raise Unavailable(
            f"no agent is running in {root}; start a cluster with `prorata up`, "
            f"or set {provider_link.AGENT_VARIABLE} to an agent's work directory"
        )
    if len(found) > 1 and not external:
        raise Invalid(
            f"a local provider belongs to one agent, and {len(found)} are running; "
            f"set {provider_link.AGENT_VARIABLE} to one of them, such as {found[0]}"
        )
    return found


async def _stay_subscribed(
    provider: Provider, info: pb.ResourceProviderInfo, agent_dir: Path
) -> None:
    told = ""
    while True:
        subscription = _Subscription(provider, info, agent_dir)
        try:
            await subscription.run()
        # A restarted agent has a new token, and a predecessor may not have been missed yet.
        except (Unavailable, Unauthenticated, Conflict) as error:
            if subscription.accepted or str(error) != told:
                log.warning("not offered on %s, and trying again: %s", agent_dir.name, error)
            told = str(error)
        await asyncio.sleep(_RECONNECT_SECONDS)


class _Subscription:
    """One stream to one agent."""

    def __init__(self, provider: Provider, info: pb.ResourceProviderInfo, agent_dir: Path) -> None:
        self.accepted = False
        self._agent_dir = agent_dir
        self._provider = provider
        self._version = pb.UUID()
        self._outbox: rpc.Outbox[Call] = rpc.Outbox()
        self._outbox.put(
            Call(type=Call.SUBSCRIBE, subscribe=Call.Subscribe(resource_provider_info=info))
        )

    async def run(self) -> None:
        """Ends only by raising the reason."""
        endpoint = provider_link.read_endpoint(self._agent_dir)
        capacity = await self._capacity()
        async with rpc.open_channel(endpoint) as channel:
            stub: Any = ResourceProvidersStub(channel)  # Typed as if it were synchronous.
            events = stub.Connect(self._calls(), metadata=endpoint.metadata)
            try:
                await _until_one_ends(self._report_capacity(capacity), self._handle(events))
            except grpc.aio.AioRpcError as failure:
                raise rpc.error_from(failure) from None
            finally:
                self._outbox.close(discard=True)

    async def _calls(self) -> AsyncIterator[Call]:
        async for batch in self._outbox.batches():
            for call in batch:
                yield call

    async def _capacity(self) -> Resources:
        try:
            capacity = await self._provider.capacity()
        except NotImplementedError:
            raise
        except Exception as error:
            raise Unavailable(f"capacity() raised {error!r}") from error
        if not isinstance(capacity, str | Resources):
            raise Invalid(f'capacity() returned {capacity!r}; return text such as "seats:4"')
        return parse_resources(capacity) if isinstance(capacity, str) else capacity

    async def _report_capacity(self, capacity: Resources) -> None:
        while True:
            self._version = pb.UUID(value=uuid4().bytes)
            state = Call.UpdateState(
                resources=resources_to_wire(capacity), resource_version_uuid=self._version
            )
            self._outbox.put(Call(type=Call.UPDATE_STATE, update_state=state))
            sent = capacity
            while capacity == sent:
                await asyncio.sleep(self._provider.poll_seconds)
                capacity = await self._capacity()

    async def _handle(self, events: AsyncIterable[Event]) -> None:
        working: set[asyncio.Task[None]] = set()
        try:
            async for event in events:
                if event.type == Event.SUBSCRIBED:
                    self.accepted = True
                    name = event.subscribed.provider_id.value
                    log.info("subscribed to %s as %s", self._agent_dir.name, name)
                    continue
                task = asyncio.create_task(self._answer(event))
                working.add(task)
                task.add_done_callback(working.discard)
            raise Unavailable("the agent has stopped")
        finally:
            for task in working:
                task.cancel()

    async def _answer(self, event: Event) -> None:
        if event.type == Event.PUBLISH_RESOURCES:
            call = Call(
                type=Call.UPDATE_PUBLISH_RESOURCES_STATUS,
                update_publish_resources_status=await self._publish(event.publish_resources),
            )
            self._outbox.put(call)
        elif event.type == Event.APPLY_OPERATION:
            request = event.apply_operation
            update = Call.UpdateOperationStatus(
                status=await self._apply(request), operation_uuid=request.operation_uuid
            )
            self._outbox.put(
                Call(type=Call.UPDATE_OPERATION_STATUS, update_operation_status=update)
            )

    async def _publish(self, request: Event.PublishResources) -> _Published:
        try:
            units = {unit.resource: tuple(unit.numbers) for unit in request.units}
            grant = Grant(resources_from_wire(request.resources), units, Path(request.sandbox))
            await self._provider.publish(grant)
            links = {place: str(target) for place, target in grant.links.items()}
            return _Published(
                uuid=request.uuid, status=_Published.OK, environment=grant.env, links=links
            )
        except Exception as error:
            return _Published(uuid=request.uuid, status=_Published.FAILED, message=_reason(error))

    async def _apply(self, request: Event.ApplyOperation) -> pb.OperationStatus:
        if request.resource_version_uuid != self._version:
            message = "its capacity has changed since the offer; use a new offer"
            return pb.OperationStatus(state=pb.OPERATION_DROPPED, message=message)
        operation, uuid = request.info, request.operation_uuid.value
        try:
            consumed = provider_link.consumed_by(operation)
            for kind in consumed:
                if operation.type == operation.DESTROY:
                    await self._provider.destroy_volume(kind)
                elif operation.type == operation.DESTROY_DISK:
                    await self._provider.destroy_disk(kind)
                else:
                    disk = kind._replace(source=provider_link.disk_to_create(operation, uuid))
                    await self._provider.create_disk(disk, consumed.scalars.to_floats()["disk"])
            return provider_link.finished(operation, uuid)
        except Exception as error:
            return pb.OperationStatus(state=pb.OPERATION_FAILED, message=_reason(error))


def _reason(error: Exception) -> str:
    if isinstance(error, ProrataError):
        return str(error)
    log.error("a method has raised", exc_info=error)
    return f"{type(error).__name__}: {error}"


async def _until_one_ends(*work: Coroutine[Any, Any, None]) -> None:
    """Raises what it raised, and cancels the others."""
    tasks = [asyncio.create_task(coroutine) for coroutine in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
