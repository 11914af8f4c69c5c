"""Keeping one client, or a crowd of them, from taking the master's one thread from the others."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from prorata_core import limits
from prorata_core.errors import OverLimit

_TURN_SECONDS = 0.01

# The gap between steps grows with the agents, and with those that have just come, up to these.
_MANY_AGENTS, _GAP_SECONDS = 1_000, 0.02
_CROWD, _CROWD_GAP_SECONDS = 50, 0.1
_FEW = 16
_MEMORY_SECONDS = 1.0


class Pacer:
    """A link works in short turns. If `limited`, one that floods is cut off."""

    def __init__(self, *, limited: bool) -> None:
        self._limited = limited
        self._turn_seconds = 0.0
        self._turn_calls = 0
        self._allowance = float(limits.CALL_BURST)
        self._refilled_at = time.monotonic()

    def spend(self, seconds: float) -> bool:
        """Count one call. True if the link's turn is over."""
        self._turn_seconds += seconds
        self._turn_calls += 1
        return self._turn_seconds >= _TURN_SECONDS

    async def give_way(self) -> None:
        now = time.monotonic()
        earned = (now - self._refilled_at) * limits.CALLS_PER_SECOND
        self._allowance = min(self._allowance + earned, limits.CALL_BURST) - self._turn_calls
        self._refilled_at, self._turn_seconds, self._turn_calls = now, 0.0, 0
        if self._limited and self._allowance < 0:
            raise OverLimit(f"cut off for sending over {limits.CALLS_PER_SECOND:,} calls a second")
        # A real sleep, not a yield: gRPC's own thread needs the interpreter to serve the others.
        await asyncio.sleep(0.001)


class Cadence:
    """Spaces the steps of a busy master with many agents, so that each step serves many messages.

    Such a master is seldom without a message, and a step for each would take all of its time.
    gRPC then hands over next to no new streams, since it takes several rounds of the loop for one.
    A master that has been quiet still steps at once.
    """

    def __init__(self) -> None:
        self.next_step_at = -math.inf
        """On the steady clock."""
        self._agents = 0
        self._arrivals: deque[float] = deque(maxlen=_CROWD)

    @contextmanager
    def agent_stream(self, now: float) -> Iterator[None]:
        self._agents += 1
        self._arrivals.append(now)
        try:
            yield
        finally:
            self._agents -= 1

    def count_step(self, now: float) -> None:
        while self._arrivals and self._arrivals[0] < now - _MEMORY_SECONDS:
            self._arrivals.popleft()
        gap_seconds = max(
            _GAP_SECONDS * min(self._agents / _MANY_AGENTS, 1) if self._agents > _FEW else 0,
            _CROWD_GAP_SECONDS * len(self._arrivals) / _CROWD if len(self._arrivals) > _FEW else 0,
        )
        # A gap that was not waited out is not owed, and one that was not needed is kept a while.
        self.next_step_at = min(max(self.next_step_at, now - _MEMORY_SECONDS), now) + gap_seconds
