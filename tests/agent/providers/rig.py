"""Real hubs and providers in one process, and the messages that a master would send them."""

import asyncio
import contextlib
import itertools
from uuid import uuid4

from prorata_agent.providers import ProviderHub
from prorata_core.provider_link import STORAGE_POOL
from prorata_core.resources import Kind, Reservation, Resources, Volume, format_resources
from prorata_core.resources.messages import resources_from_wire, resources_to_wire
from prorata_core.settings import parse_settings
from prorata_core.wire import agent_link_pb2 as link
from prorata_core.wire import common_pb2 as pb
from prorata_sdk import Provider

Operation = pb.Offer.Operation
Source = pb.Resource.DiskInfo.Source


class Rig:
    def __init__(self, root):
        self.root = root
        self.changes = []
        self._hubs = []
        self._serving = []
        self._sandboxes = itertools.count()

    async def hub(self, *providers, agent="a", labels=None):
        settings = parse_settings({"providers": list(providers)}, self.root)
        hub = ProviderHub(settings, self.root / agent, labels or {}, self.changes.append)
        self._hubs.append(hub)
        await hub.start()
        return hub

    def serve(self, provider, agent="a"):
        self._serving.append(asyncio.create_task(provider.serve(self.root / agent)))
        return self._serving[-1]

    def sandbox(self):
        path = self.root / f"sandbox-{next(self._sandboxes)}"
        path.mkdir()
        return path

    async def publish(self, hub, resources):
        sandbox = self.sandbox()
        await hub.publish(resources, [], sandbox)
        return sandbox

    async def close(self):
        for task in self._serving:
            await cancel(task)
        await asyncio.gather(*(hub.stop() for hub in self._hubs))


class Mine(Provider):
    """A third party's provider, whose capacity and methods a test sets."""

    name = "mine"
    poll_seconds = 0.01

    def __init__(self, has="seats:2", **methods):
        self.has = has
        vars(self).update(methods)

    async def capacity(self):
        if isinstance(self.has, Exception):
            raise self.has
        return self.has


async def cancel(task):
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError, Exception):
        await task


async def until(condition, timeout_seconds=30):
    async with asyncio.timeout(timeout_seconds):
        while not (result := condition()):
            await asyncio.sleep(0.01)
    return result


def capacities(hub):
    return [format_resources(resources_from_wire(report.resources)) for report in hub.providers]


def volume(name="data", role="eng", *, provider="", source=None, path="", mib=10):
    kind = Kind(
        "disk",
        (Reservation(role, dynamic=True),),
        provider=provider,
        source=source or (STORAGE_POOL if provider else None),
        volume=Volume(name, container_path=path),
        size=mib * 1000,
    )
    return Resources({kind: kind.size})


def raw_disk(provider, mib=10):
    reserved = (Reservation("eng", dynamic=True),)
    return Resources({Kind("disk", reserved, provider=provider, source=STORAGE_POOL): mib * 1000})


def destroy(volumes):
    body = Operation.Destroy(volumes=resources_to_wire(volumes))
    return _order(Operation(type=Operation.DESTROY, destroy=body), volumes)


def create_disk(source, target_type=Source.MOUNT):
    body = Operation.CreateDisk(source=resources_to_wire(source)[0], target_type=target_type)
    return _order(Operation(type=Operation.CREATE_DISK, create_disk=body), source)


def destroy_disk(disk):
    body = Operation.DestroyDisk(source=resources_to_wire(disk)[0])
    return _order(Operation(type=Operation.DESTROY_DISK, destroy_disk=body), disk)


def _order(operation, resources):
    provider = next(iter(resources)).provider
    return link.Order.Apply(uuid=uuid4().bytes, operation=operation, provider=provider)
