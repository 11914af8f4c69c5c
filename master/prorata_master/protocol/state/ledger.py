"""The part of the ledger that is in memory. Attempts that have ended are rows of the store."""

import math
from dataclasses import dataclass, field

from prorata_core.wire.accounting_pb2 import Attempt


@dataclass(slots=True)
class Ledger:
    """An `Attempt` here is replaced and never changed, since other threads read it."""

    open: dict[str, dict[str, Attempt]] = field(default_factory=dict)
    """The attempts that have not ended, by agent id and launch id."""
    stored: set[str] = field(default_factory=set)
    """The launch ids of the open attempts that the store has."""
    changed: dict[str, Attempt] = field(default_factory=dict)
    """The open attempts that the store lacks, or has an earlier form of."""
    ended: list[Attempt] = field(default_factory=list)
    """The ends that are yet to be stored."""
    held: dict[str, tuple[str, int]] = field(default_factory=dict)
    """For each of those, by launch id: its agent's id, and the acknowledgement that waits."""
    last_heard: dict[str, float] = field(default_factory=dict)
    """When each agent that is away was last heard from, less `clock_set_seconds` as it was then."""
    clock_set_seconds: float = 0.0
    """The sum of all steps of the wall clock."""
    ahead_seconds: float = 0.0
    """How far into the future an attempt may reach, because the clock has been set back."""
    contact_free_at: float = 0.0
    """When those three may next be stored, on the steady clock."""
    first_arrival_at: float = -math.inf
    last_arrival_at: float = -math.inf
    """The latest unbroken line of agents began and ended then, on the steady clock."""
    due: bool = False
    """Whether the next step is to write, even if nothing else does."""


@dataclass(slots=True)
class PastUse:
    """What a role with a `usage_half_life` has held."""

    share: float
    """Its dominant share, averaged with a weight that halves in each half-life."""
    as_of: float
    factor: float = 1.0
    """Its weight is multiplied by this."""
