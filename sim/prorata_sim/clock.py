"""An event loop whose clock jumps to the next timer, so that a simulated hour takes no time."""

import asyncio
import math
import selectors
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

from prorata_core.runtime import Clock

T = TypeVar("T")

_PIECES_PER_TURN = 32

START = 1_800_000_000.0
"""When every simulation begins, in seconds since the epoch."""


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

    def __init__(self, thread_seconds: Callable[[], float] = lambda: 0) -> None:
        """`thread_seconds` says how long work that is meant for a thread takes."""
        self._thread_seconds = thread_seconds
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
            if seconds := self._thread_seconds():
                await asyncio.sleep(seconds)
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

    poll_seconds = math.inf  # or a simulated week would take a step each second

    def __init__(self, loop: VirtualLoop) -> None:
        self._loop = loop
        self.ahead_seconds = 0.0

    @property
    def loop(self) -> VirtualLoop:
        return self._loop

    def now(self) -> float:
        return self._loop.now + self.ahead_seconds

    def steady(self) -> float:
        return self._loop.time()

    def since_boot(self) -> float:
        return self._loop.time()

    def turn(self) -> Iterator[object]:
        """Work takes no virtual time, so a turn is a number of pieces."""
        return iter(range(_PIECES_PER_TURN))
