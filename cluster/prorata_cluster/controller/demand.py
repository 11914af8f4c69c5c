"""The work that waits for more nodes."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from prorata_core.resources import Quantities


@dataclass(frozen=True, slots=True)
class Demand:
    """Tasks that wait, and that their roles' limits would allow."""

    counts: Mapping[Quantities, int] = field(default_factory=dict)
    required_headroom: Quantities = field(default_factory=Quantities)
    available_headroom: Quantities = field(default_factory=Quantities)

    def fits(self, room: Quantities) -> bool:
        return any(shape <= room for shape in self.counts)
