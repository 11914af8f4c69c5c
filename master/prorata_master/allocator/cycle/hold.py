"""The record of one hold."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from prorata_master.allocator.placement.openings import Opening
from prorata_master.allocator.state.demand import DemandGroup
from prorata_master.allocator.state.entities import Pool
from prorata_master.allocator.state.set_asides import SetAside


@dataclass(eq=False, slots=True, kw_only=True)
class Hold(SetAside):
    """Room for one task or one gang."""

    group: DemandGroup
    borrowing: bool
    scarce: str
    """The resource that it waits for. A second hold for it on one agent would only idle more."""
    patience_seconds: float
    rationed: bool = False
    is_overdue: bool = False
    outranks: bool = False
    """It was made against a lower priority of its own client."""
    progressed: float = 0.0
    """More of its room last came free then."""
    openings: dict[Pool, list[Opening]] = field(default_factory=dict)
    least_missing: float = math.inf
    idle_share: float = 0.0
    idle_since: float = 0.0
    wasted_seconds: float = 0.0
    """The time for which it has idled resources, as seconds of the whole cluster."""

    def count_waste(self, now: float) -> None:
        self.wasted_seconds += self.idle_share * (now - self.idle_since)
        self.idle_since = now
