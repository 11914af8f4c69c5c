"""The work that waits for more nodes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from prorata_core.resources import Quantities


class Requirement(NamedTuple):
    """A node's label must have one of these values or, if it is negated, none of them."""

    label: str
    values: tuple[str, ...]
    negated: bool = False


class Shape(NamedTuple):
    """What one task needs of a node."""

    amounts: Quantities
    requirements: tuple[Requirement, ...] = ()
    gang: int = 1
    """Room for fewer tasks than this is of no use."""

    def fits(self, room: Quantities, labels: Mapping[str, str]) -> bool:
        return self.amounts <= room and all(
            (labels.get(label) in values) != negated for label, values, negated in self.requirements
        )


@dataclass(frozen=True, slots=True)
class Demand:
    """Tasks that wait, and that their roles' limits would allow, in fair order."""

    counts: Mapping[Shape, int] = field(default_factory=dict)
    required_headroom: Quantities = field(default_factory=Quantities)
    available_headroom: Quantities = field(default_factory=Quantities)

    def fits(self, room: Quantities, labels: Mapping[str, str]) -> bool:
        return any(shape.fits(room, labels) for shape in self.counts)
