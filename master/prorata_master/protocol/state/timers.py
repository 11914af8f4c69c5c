"""Deadlines under a clock that is passed in."""

import heapq
from collections.abc import Callable, Hashable
from itertools import count

from prorata_core.pieces import Pace, unhurried

_SLACK = 64


class Timers:
    """At most one deadline for each key. Cancelled ones never outnumber the rest for long."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Hashable]] = []
        self._live: dict[Hashable, tuple[int, Callable[[], None]]] = {}
        self._serials = count()

    def set(self, key: Hashable, deadline: float, action: Callable[[], None]) -> None:
        serial = next(self._serials)
        self._live[key] = serial, action
        heapq.heappush(self._heap, (deadline, serial, key))
        if len(self._heap) > 2 * len(self._live) + _SLACK:
            self._heap = [entry for entry in self._heap if self._is_live(entry)]
            heapq.heapify(self._heap)

    def cancel(self, key: Hashable) -> None:
        self._live.pop(key, None)

    def next_deadline(self) -> float | None:
        while self._heap and not self._is_live(self._heap[0]):
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else None

    def run_due(self, now: float, pace: Pace = unhurried) -> None:
        """As many as one turn has time for, the earliest first."""
        for _ in pace() if self._is_due(now) else ():
            _, _, key = heapq.heappop(self._heap)
            _, action = self._live.pop(key)
            action()
            if not self._is_due(now):
                return

    def __contains__(self, key: Hashable) -> bool:
        return key in self._live

    def __len__(self) -> int:
        return len(self._heap)

    def _is_due(self, now: float) -> bool:
        return (deadline := self.next_deadline()) is not None and deadline <= now

    def _is_live(self, entry: tuple[float, int, Hashable]) -> bool:
        live = self._live.get(entry[2])
        return live is not None and live[0] == entry[1]
