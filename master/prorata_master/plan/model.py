"""What is asked for, and what is promised. Times are whole seconds; intervals are [start, end)."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from prorata_core.resources import Quantities

FOREVER = 1 << 62

Combination = Literal["all", "any", "order", "order_no_gap"]
Placement = Literal["earliest", "latest", "spread"]
Outcome = Literal["ended", "cancelled", "dropped"]
State = Literal["pending", "active"] | Outcome


@dataclass(frozen=True, slots=True)
class Stage:
    shape: Quantities
    count: int
    duration_seconds: int
    gang: int = 1


@dataclass(frozen=True, slots=True)
class Recurrence:
    period: Literal["daily", "weekly"]
    times: int
    time_zone: str = "UTC"


@dataclass(frozen=True, slots=True)
class Definition:
    name: str
    role: str
    stages: tuple[Stage, ...]
    start: int
    deadline: int
    """For a series, it is as if the clocks did not change. `window_of` gives the true one."""
    combination: Combination = "all"
    placement: Placement = "earliest"
    priority: int = 0
    recurrence: Recurrence | None = None

    @property
    def task_role(self) -> str:
        return f"{self.role}/{self.name}"

    @property
    def window_seconds(self) -> int:
        return self.deadline - self.start

    @property
    def is_ordered(self) -> bool:
        return self.combination in ("order", "order_no_gap")

    def starting_at(self, start: int) -> Definition:
        """The same, with its window moved."""
        return replace(self, start=start, deadline=start + self.window_seconds)


def shortest_window(stages: Iterable[Stage], combination: Combination) -> int:
    """The least time in which the stages could run, given room for everything."""
    durations = [stage.duration_seconds for stage in stages]
    if combination == "any":
        return min(durations)
    return max(durations) if combination == "all" else sum(durations)


class Slot(NamedTuple):
    """Room for `tasks` tasks of one stage on one agent. Slots sort by start."""

    start: int
    end: int
    booking: str
    occurrence: int
    stage: int
    agent_id: str
    tasks: int
    shape: Quantities

    @property
    def amount(self) -> Quantities:
        return self.shape * self.tasks


def until(slots: Iterable[Slot], now: int) -> tuple[Slot, ...]:
    """The part of `slots` that lies before `now`."""
    return tuple(slot._replace(end=min(slot.end, now)) for slot in slots if slot.start < now)


@dataclass(frozen=True, slots=True)
class Notice:
    kind: Literal["moved", "dropped"]
    time: int
    message: str


@dataclass(frozen=True, slots=True)
class Drop:
    """The occurrences that a booking lost at one time."""

    notice: Notice
    occurrences: tuple[int, ...]
    agent_ids: tuple[str, ...]
    """The agents that its plan had just lost, if that was the cause."""


@dataclass(frozen=True, slots=True)
class Booking:
    definition: Definition
    owner: str
    sequence: int
    """Counts bookings in order of acceptance. Unlike a name, it is never used again."""
    accepted_at: int
    slots: tuple[Slot, ...] = ()
    """The booking's slots, in order of start."""
    spent: tuple[Slot, ...] = ()
    """Time that was held before an update or a move. It still counts towards the owner's caps."""
    outcome: Outcome | None = None
    notice: Notice | None = None
    warnings: tuple[str, ...] = ()
    drops: tuple[Drop, ...] = ()
    """The oldest first. An occurrence is in at most one, since it does not come back."""

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def end(self) -> int:
        return max(slot.end for slot in self.slots)

    def state(self, now: int) -> State:
        if self.outcome:
            return self.outcome
        first = next((slot for slot in self.slots if slot.end > now), None)
        if first is None:  # The outcome is recorded once the plan is free for it.
            return "ended"
        return "active" if first.start <= now else "pending"


@dataclass(frozen=True, slots=True)
class Caps:
    """How much of a plan one owner may hold, as fractions of it."""

    at_once: float = 1.0
    average: float = 1.0
    window_seconds: int = 86_400


@dataclass(frozen=True, slots=True)
class PlanTerms:
    """What a bookable role puts into its plan."""

    target: Quantities
    """The role's guarantee, less its children's."""
    caps: Caps = field(default_factory=Caps)


def format_time(seconds: int) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def only(amounts: Quantities, names: Quantities) -> Quantities:
    """`amounts` of just the resources that `names` has."""
    return Quantities({name: milli for name, milli in amounts.items() if name in names})
