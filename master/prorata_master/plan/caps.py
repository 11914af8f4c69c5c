"""Per-owner caps, which keep any one team from hoarding a plan."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from prorata_core.resources import Quantities
from prorata_master.plan.model import FOREVER, Recurrence, Slot, Terms
from prorata_master.plan.skyline import Skyline
from prorata_master.plan.windows import clock_change


class Breach(NamedTuple):
    """A window over which the owner would hold too much of a resource on average."""

    delay_seconds: int
    """The new slots must move at least this much later to mend it."""
    name: str
    start: int
    average: float
    """In thousandths."""


@dataclass(frozen=True, slots=True)
class Allowance:
    """One owner's standing in one plan."""

    terms: Terms
    held: Skyline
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

    def breach(self, slots: Sequence[Slot], recurrence: Recurrence | None) -> Breach | None:
        """The average cap's worst breach by `slots`, which `held` already includes."""
        caps = self.terms.caps
        if caps.average >= 1 or not slots:
            return None
        new = Skyline(slots)
        start, end = min(s.start for s in slots), max(s.end for s in slots)
        breaches = [
            breach
            for name, most in new.peak(start, end).items()
            if name in self.terms.target
            for breach in self._breaches(name, most, new, start, end, recurrence)
        ]
        return max(breaches, default=None)

    def _breaches(
        self,
        name: str,
        most: int,
        new: Skyline,
        start: int,
        end: int,
        recurrence: Recurrence | None,
    ) -> list[Breach]:
        length = self.terms.caps.window_seconds
        allowed = round(self.terms.target[name] * self.terms.caps.average * length)
        held = _Integral(self.held, name, start - length, end + length)
        added = _Integral(new, name, start - length, end + length)
        breaches = []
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
                breaches.append(Breach(delay, name, opens, total / length))
        return breaches


class _Integral:
    """Thousandths times seconds of one resource, over any part of a fixed interval."""

    def __init__(self, skyline: Skyline, name: str, start: int, end: int) -> None:
        runs = list(skyline.runs(start, end))
        self.edges = [run.start for run in runs]
        self._heights = [run.level[name] for run in runs]
        self._sums = [0, *accumulate(run.level[name] * (run.end - run.start) for run in runs)]

    def between(self, start: int, end: int) -> int:
        return self._up_to(end) - self._up_to(start)

    def _up_to(self, time: int) -> int:
        i = bisect_right(self.edges, time) - 1
        return self._sums[i] + self._heights[i] * (time - self.edges[i])
