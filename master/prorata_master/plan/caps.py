"""Per-owner caps, which keep any one team from hoarding a plan."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from prorata_core.resources import Quantities
from prorata_master.plan.model import FOREVER, PlanTerms, Recurrence, Slot
from prorata_master.plan.resource_profile import ResourceProfile
from prorata_master.plan.windows import clock_change


class CapViolation(NamedTuple):
    """A window over which the owner would hold too much of a resource on average."""

    delay_seconds: int
    """The new slots must move at least this much later to mend it."""
    name: str
    start: int
    average: float
    """The owner's average over that window, in thousandths."""


@dataclass(frozen=True, slots=True)
class OwnerUsage:
    """What one owner holds of one plan, and the caps on it."""

    terms: PlanTerms
    held: ResourceProfile
    """All that the owner has booked, in the past too."""

    def tasks_at_once(self, shape: Quantities, start: int, end: int) -> int:
        """How many more tasks of `shape` the owner may hold throughout the interval."""
        fraction, target = self.terms.caps.at_once, self.terms.target
        if fraction >= 1:
            return FOREVER
        held = self.held.peak(start, end)
        return min(
            max(0, round(target[name] * fraction) - held[name]) // milli
            for name, milli in shape.items()
            if name in target
        )

    def violation(
        self, slots: Sequence[Slot], recurrence: Recurrence | None
    ) -> CapViolation | None:
        """The average cap's worst violation by `slots`, which `held` already includes."""
        caps = self.terms.caps
        if caps.average >= 1 or not slots:
            return None
        new = ResourceProfile(slots)
        start, end = min(s.start for s in slots), max(s.end for s in slots)
        violations = [
            violation
            for name, most in new.peak(start, end).items()
            if name in self.terms.target
            for violation in self._violations(name, most, new, start, end, recurrence)
        ]
        return max(violations, default=None)

    def _violations(
        self,
        name: str,
        most: int,
        new: ResourceProfile,
        start: int,
        end: int,
        recurrence: Recurrence | None,
    ) -> list[CapViolation]:
        length = self.terms.caps.window_seconds
        allowed = round(self.terms.target[name] * self.terms.caps.average * length)
        held = _Integral(self.held, name, start - length, end + length)
        added = _Integral(new, name, start - length, end + length)
        violations = []
        # The sum over a sliding window peaks where one of its edges meets a change of level.
        for opens in {edge - offset for edge in held.edges for offset in (0, length)}:
            closes = opens + length
            if not start - length < opens < end or not added.between(opens, closes):
                continue
            total = held.between(opens, closes)
            excess = total - allowed
            if excess > 0 and (change := clock_change(recurrence, opens, closes)):
                # A change of the clocks stretches a series or crowds it, which is not hoarding.
                excess -= abs(change) * self.held.peak(opens, closes)[name]
            if excess > 0:
                # Moving later helps only once the slots stick out of the window, or if they
                # already do; and then by at most their height each second.
                delay = max(0, closes - end) - (-excess // most)
                violations.append(CapViolation(delay, name, opens, total / length))
        return violations


class _Integral:
    """Thousandths times seconds of one resource, over any part of a fixed interval."""

    def __init__(self, profile: ResourceProfile, name: str, start: int, end: int) -> None:
        segments = list(profile.segments(start, end))
        self.edges = [segment.start for segment in segments]
        self._heights = [segment.level[name] for segment in segments]
        self._sums = [
            0,
            *accumulate(
                segment.level[name] * (segment.end - segment.start) for segment in segments
            ),
        ]

    def between(self, start: int, end: int) -> int:
        return self._up_to(end) - self._up_to(start)

    def _up_to(self, time: int) -> int:
        i = bisect_right(self.edges, time) - 1
        return self._sums[i] + self._heights[i] * (time - self.edges[i])
