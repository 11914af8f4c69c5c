"""The built-in `pool`: counted tokens, such as licence seats."""

import re
from collections.abc import Sequence
from pathlib import Path

from prorata_agent.providers.roster import Publication, Roster, describe
from prorata_core.errors import Conflict, Unsupported
from prorata_core.resources import Kind, Resources
from prorata_core.settings.providers import ProviderSettings
from prorata_core.wire import common_pb2 as pb


class Pool:
    """The master picks each task's numbers, so pools on different agents need not talk."""

    def __init__(self, settings: ProviderSettings) -> None:
        self._settings = settings

    def join(self, roster: Roster) -> None:
        info = describe(self._settings)
        info.numbered = True
        capacity = Resources.of((Kind(name), n) for name, n in self._settings.resources.items())
        roster.report(self, info, capacity)

    async def publish(
        self, resources: Resources, units: Sequence[pb.Units], sandbox: Path
    ) -> Publication:
        held: dict[str, list[str]] = {}
        for unit in units:
            variable = "PRORATA_UNITS_" + re.sub(r"[^A-Z0-9]", "_", unit.resource.upper())
            held.setdefault(variable, []).extend(self._name(unit.resource, n) for n in unit.numbers)
        return Publication({variable: ",".join(names) for variable, names in held.items()})

    async def apply(self, operation: pb.Offer.Operation, uuid: bytes) -> pb.OperationStatus:
        raise Unsupported("a pool has no disks or volumes")

    def _name(self, resource: str, number: int) -> str:
        names = self._settings.tokens.get(resource)
        if names is None:
            return str(number)
        if number >= len(names):
            raise Conflict(f"this agent knows of no {resource} {number}; give all the same tokens")
        return names[number]
