"""Keeping one client, or a crowd of them, from taking the master's one thread from the others."""

import asyncio
import time
from collections import deque

from prorata_core import limits
from prorata_core.errors import OverLimit

_TURN_SECONDS = 0.01
# So many arrivals within a second are a crowd.
_CROWD = 8
_BATCH = 128
_BATCH_SECONDS = 0.5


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


class Turnstile:
    """Lets a crowd of new streams through in batches, and any other stream at once.

    gRPC hands over one new stream in each round of the loop. Each agent would have a step, a commit
    and a write to its frameworks all to itself, which cost several times what registering does.
    """

    def __init__(self) -> None:
        self._arrivals: deque[float] = deque(maxlen=_CROWD)
        self._waiting = 0
        self._opened = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    async def wait(self) -> None:
        loop = asyncio.get_running_loop()
        self._arrivals.append(now := loop.time())
        if len(self._arrivals) < _CROWD or now - self._arrivals[0] > 1:
            return
        self._waiting += 1
        self._timer = self._timer or loop.call_later(_BATCH_SECONDS, self._open)
        if self._waiting < _BATCH:
            await self._opened.wait()
        else:
            self._open()

    def _open(self) -> None:
        assert self._timer
        self._timer.cancel()
        self._opened.set()
        self._waiting, self._opened, self._timer = 0, asyncio.Event(), None
