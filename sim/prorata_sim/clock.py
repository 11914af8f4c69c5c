"""An event loop whose clock jumps to the next timer, so that a simulated hour takes no time."""

import asyncio
import math
import selectors
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from prorata_core.runtime import Clock

T = TypeVar("T")

START = 1_800_000_000.0
"""When every simulation begins, in seconds since the epoch."""
# More than the rounding error of a time since the epoch, so that no alarm rings early.
_TICK_SECONDS = 1e-6


class _Jump(selectors.SelectSelector):
    def __init__(self) -> None:
        super().__init__()
        self.elapsed = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:
            raise RuntimeError("the simulation waits for something that can never happen")
        if timeout:
            self.elapsed = math.nextafter(self.elapsed + timeout, math.inf)
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """It does no I/O and starts no thread, so the same calls always run in the same order."""

    def __init__(self) -> None:
        self._jump = _Jump()
        super().__init__(self._jump)

    def time(self) -> float:
        return self._jump.elapsed

    @property
    def now(self) -> float:
        """In seconds since the epoch."""
        return START + self._jump.elapsed

    def run_in_executor(  # type: ignore[override]
        self, executor: object, function: Callable[..., T], *args: Any
    ) -> "asyncio.Task[T]":
        async def inline() -> T:
            return function(*args)

        return self.create_task(inline())

    def run(self, work: Awaitable[T]) -> T:
        """`run_until_complete`, also from a coroutine of another loop, which waits meanwhile."""
        outer = asyncio._get_running_loop()
        if outer is self:
            raise RuntimeError("the simulation cannot be advanced from within; await instead")
        asyncio._set_running_loop(None)
        try:
            return self.run_until_complete(work)
        finally:
            asyncio._set_running_loop(outer)


class VirtualClock(Clock):
    """A simulated machine's clocks. Add to `ahead_seconds` to set its wall clock."""

    def __init__(self, loop: VirtualLoop) -> None:
        self._loop = loop
        self.ahead_seconds = 0.0

    def now(self) -> float:
        return self._loop.now + self.ahead_seconds

    def steady(self) -> float:
        return self._loop.time()


class Alarm:
    """Calls `ring` at the time that was last set."""

    def __init__(self, loop: VirtualLoop, ring: Callable[[], None]) -> None:
        self._loop = loop
        self._ring = ring
        self._timer: asyncio.TimerHandle | None = None
        self._at: float | None = None

    def set(self, at: float | None) -> None:
        at = None if at == math.inf else at
        if at == self._at:
            return
        if self._timer:
            self._timer.cancel()
        self._at = at
        if at is not None:
            due = max(at - START, self._loop.time()) + _TICK_SECONDS
            self._timer = self._loop.call_at(due, self._go_off)

    def _go_off(self) -> None:
        self._at = None
        self._ring()
