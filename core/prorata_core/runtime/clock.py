"""A machine's clocks, and an alarm on the steady one."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator

_LONGEST_READING_SECONDS = 0.01
_LEAST_SLEEP_SECONDS = 0.001
# More than the rounding error of a time since the epoch, so that no alarm rings early.
_TICK_SECONDS = 1e-6
_TURN_SECONDS = 0.005


class Clock:
    """The real ones. The simulator has others."""

    poll_seconds = 1.0
    """How often to read the wall clock while waiting for a time on it, since it may be set."""

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()

    def now(self) -> float:
        """The wall clock, in seconds since the epoch. Anybody may set it."""
        return time.time()

    def steady(self) -> float:
        """The monotonic clock, by which the loop's timers run too."""
        return time.monotonic()

    def since_boot(self) -> float:
        """Like the steady clock, but it also counts the time for which the machine is suspended."""
        return time.clock_gettime(time.CLOCK_BOOTTIME)

    def turn(self) -> Iterator[object]:
        """The pace of long work. A turn has time for one piece at least."""
        end = self.steady() + _TURN_SECONDS
        yield None
        while self.steady() < end:
            yield None

    def wall_clock_ahead(self) -> float:
        """Of the steady one, in seconds."""
        while True:
            before, now, after = self.steady(), self.now(), self.steady()
            # A thread that is paused between two readings would take the pause for a step.
            if after - before < _LONGEST_READING_SECONDS:
                return now - after


class Alarm:
    def __init__(self, clock: Clock, ring: Callable[[], None]) -> None:
        self._clock = clock
        self._ring = ring
        self._timer: asyncio.TimerHandle | None = None
        self._due = math.inf

    def ring_by(self, due: float) -> None:
        """An alarm that is set for earlier is left alone: that costs less than moving it."""
        if due < self._due - _LEAST_SLEEP_SECONDS:
            self.cancel()
            seconds = max(due - self._clock.steady(), _LEAST_SLEEP_SECONDS) + _TICK_SECONDS
            self._due, self._timer = due, self._clock.loop.call_later(seconds, self._go_off)

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._due, self._timer = math.inf, None

    def _go_off(self) -> None:
        self.cancel()
        self._ring()
