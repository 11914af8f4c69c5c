"""For how long a master that has been elected may act."""

import time
from dataclasses import dataclass


def steady() -> float:
    """Unlike `time.monotonic`, it runs on while the machine is suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


@dataclass(slots=True)
class Term:
    """One spell of leading. Once it has ended, no renewal brings it back."""

    number: int
    ends_at: float
    ended: bool = False

    def holds(self) -> bool:
        self.ended |= steady() >= self.ends_at
        return not self.ended
