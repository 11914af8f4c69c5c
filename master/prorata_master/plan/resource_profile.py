"""Amounts over time, stored as segments, so that a year costs no more than a second."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from prorata_core.resources import Quantities
from prorata_master.plan.model import FOREVER, Slot


class Segment(NamedTuple):
    start: int
    end: int
    level: Quantities


class ResourceProfile:
    """A step function for each resource. Neighbouring segments always differ."""

    __slots__ = ("_is_shared", "_levels", "_times")

    def __init__(self, slots: Iterable[Slot] = ()) -> None:
        # `_levels[i]` holds from `_times[i]` until the next time.
        self._times = [-FOREVER]
        self._levels = [Quantities()]
        self._is_shared = False
        for slot in slots:
            self.add(slot.start, slot.end, slot.amount)

    def fork(self) -> ResourceProfile:
        """A copy. The two share their segments until one of them is changed."""
        fork = ResourceProfile.__new__(ResourceProfile)
        fork._times, fork._levels = self._times, self._levels
        fork._is_shared = self._is_shared = True
        return fork

    def add(self, start: int, end: int, amount: Quantities) -> None:
        self._change(start, end, lambda level: level + amount)

    def subtract(self, start: int, end: int, amount: Quantities) -> None:
        """Undo an `add`."""
        self._change(start, end, lambda level: level - amount)

    def peak(self, start: int, end: int) -> Quantities:
        """The most of each resource at any time in the interval."""
        levels = self._levels[bisect_right(self._times, start) - 1 : bisect_left(self._times, end)]
        if len(levels) == 1:
            return levels[0]
        most: dict[str, int] = {}
        for level in levels:
            for name, milli in level.items():
                if milli > most.get(name, 0):
                    most[name] = milli
        return Quantities(most)

    def segments(self, start: int, end: int) -> Iterator[Segment]:
        """The whole interval in order, empty segments included."""
        times = self._times
        for i in range(bisect_right(times, start) - 1, bisect_left(times, end)):
            following = times[i + 1] if i + 1 < len(times) else FOREVER
            yield Segment(max(times[i], start), min(following, end), self._levels[i])

    def first_gap(self, start: int, end: int, length: int, ceiling: Mapping[str, int]) -> int:
        """The first time from `start` after which it stays within `ceiling` for `length`.

        It looks no further than `end`.
        """
        i = bisect_right(self._times, start) - 1
        while i + 1 < len(self._times) and self._times[i] < start + length <= end:
            level = self._levels[i]
            i += 1
            if any(level[name] > most for name, most in ceiling.items()):
                start = self._times[i]
        return start

    def change_after(self, time: int) -> int:
        i = bisect_right(self._times, time)
        return self._times[i] if i < len(self._times) else FOREVER

    def change_before(self, time: int) -> int:
        return self._times[bisect_left(self._times, time) - 1]

    def __bool__(self) -> bool:
        return len(self._times) > 1

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, ResourceProfile)
            and self._times == other._times
            and self._levels == other._levels
        )

    def _change(self, start: int, end: int, change: Callable[[Quantities], Quantities]) -> None:
        if self._is_shared:
            self._times, self._levels, self._is_shared = [*self._times], [*self._levels], False
        first, last = self._split_at(start), self._split_at(end)
        self._levels[first:last] = map(change, self._levels[first:last])
        for i in (last, first):
            if self._levels[i] == self._levels[i - 1]:
                del self._times[i], self._levels[i]

    def _split_at(self, time: int) -> int:
        i = bisect_left(self._times, time)
        if i == len(self._times) or self._times[i] != time:
            self._times.insert(i, time)
            self._levels.insert(i, self._levels[i - 1])
        return i
