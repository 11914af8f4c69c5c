"""A machine's two clocks."""

import time


class Clock:
    """The real ones. The simulator has others."""

    def now(self) -> float:
        """The wall clock, in seconds since the epoch. Anybody may set it."""
        return time.time()

    def steady(self) -> float:
        """The monotonic clock, by which the event loop's timers run too."""
        return time.monotonic()
