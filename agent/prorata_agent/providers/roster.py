"""What the agent asks of any provider, and which providers it has now."""

import asyncio
import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from prorata_core.errors import Invalid, Unavailable
from prorata_core.provider_link import STORAGE_POOL
from prorata_core.resources import Kind, Resources, format_resources
from prorata_core.resources.messages import quantities_to_wire, resources_to_wire
from prorata_core.resources.notation import format_kind
from prorata_core.settings.providers import ProviderSettings, check_countable
from prorata_core.wire import agent_link_pb2 as link
from prorata_core.wire import common_pb2 as pb

log = logging.getLogger("prorata.providers")


@dataclass(frozen=True, slots=True)
class Publication:
    """What a task needs in order to use what it was given."""

    environment: dict[str, str] = field(default_factory=dict)
    links: dict[str, Path] = field(default_factory=dict)
    """Where each path in the sandbox leads."""


class Provider(Protocol):
    """Both methods raise a `ProrataError` to refuse, and `Unavailable` if the provider has gone."""

    async def publish(
        self, resources: Resources, units: Sequence[pb.Units], sandbox: Path
    ) -> Publication: ...

    async def apply(self, operation: pb.Offer.Operation, uuid: bytes) -> pb.OperationStatus: ...


def describe(
    settings: ProviderSettings, own: pb.ResourceProviderInfo | None = None
) -> pb.ResourceProviderInfo:
    """What the provider says of itself, overruled by whatever the operator has stated."""
    info = pb.ResourceProviderInfo()
    if own is not None:
        info.MergeFrom(own)
    info.name = info.id.value = settings.name
    info.type = settings.type
    if settings.scope:
        info.external = settings.scope == "external"
    if settings.smallest_unit:
        info.smallest_unit.CopyFrom(quantities_to_wire(settings.smallest_unit))
    return info


class Roster:
    """The providers that are alive, each with its latest capacity."""

    def __init__(self, on_change: Callable[[list[link.Provider]], None]) -> None:
        self._on_change = on_change
        self._alive: dict[str, tuple[Provider, link.Provider]] = {}
        self._arrival = asyncio.Event()

    @property
    def reports(self) -> list[link.Provider]:
        return [self._alive[name][1] for name in sorted(self._alive)]

    def report(
        self, provider: Provider, info: pb.ResourceProviderInfo, capacity: Resources
    ) -> None:
        entry = provider, _report_of(info, capacity)
        if self._alive.get(info.name) != entry:
            log.info("provider %s has %s", info.name, format_resources(capacity) or "nothing")
            self._alive[info.name] = entry
            self._arrival.set()
            self._on_change(self.reports)

    def remove(self, name: str) -> None:
        if self._alive.pop(name, None):
            self._on_change(self.reports)

    def find(self, name: str) -> Provider:
        if name not in self._alive:
            raise Unavailable("it is not running on this agent; see `prorata providers`")
        return self._alive[name][0]

    def version(self, name: str) -> bytes:
        return self._alive[name][1].version

    async def wait_for(self, name: str) -> None:
        while name not in self._alive:
            self._arrival.clear()
            await self._arrival.wait()


def _report_of(info: pb.ResourceProviderInfo, capacity: Resources) -> link.Provider:
    def stamp(kind: Kind) -> Kind:
        if kind._replace(provider="") not in (Kind(kind.name), Kind("disk", source=STORAGE_POOL)):
            raise Invalid(
                f"{format_kind(kind)} is not plain capacity; leave out reservations, volumes and "
                "made disks, which the master records"
            )
        source = STORAGE_POOL if kind.name == "disk" else None
        return Kind(kind.name, provider=info.name, source=source)

    stamped = capacity.relabel(stamp)
    if info.numbered:
        if stamped.scalars != stamped.quantities:
            raise Invalid("a numbered provider has only scalars; ranges and sets need no numbers")
        check_countable(stamped.scalars)
    # Derived from the capacity, so that all instances of an external provider agree on it, and
    # one that restarts unchanged outdates nothing.
    version = hashlib.sha256(format_resources(stamped).encode()).digest()[:16]
    resources = sorted(resources_to_wire(stamped), key=lambda resource: resource.name)
    return link.Provider(info=info, resources=resources, version=version)
