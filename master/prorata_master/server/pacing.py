"""Keeping one client from taking the master's one thread from the others."""

import asyncio
import time

from prorata_core import limits
from prorata_core.errors import OverLimit

_TURN_SECONDS = 0.01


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
