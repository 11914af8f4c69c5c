"""When each leased process must be dead. Times are on the clock that counts from the boot."""

import math
from collections.abc import Iterable


class Leases:
    def __init__(self) -> None:
        self.due_at = math.inf
        """No lease runs out before this."""
        self._running: dict[str, tuple[float, float]] = {}
        """The length and the end of each, by its process's id."""
        self._expired: set[str] = set()

    def grant(self, name: str, seconds: float, at: float, now: float) -> None:
        end = min(at, now) + seconds
        self._running[name] = seconds, end
        self.due_at = min(self.due_at, end)

    def renew(self, at: float, released: Iterable[str], now: float) -> None:
        """It comes too late for a lease that has run out, even if `expire` has yet to say so."""
        for name, (seconds, end) in self._running.items():
            if now < end:
                self._running[name] = seconds, max(end, min(at, now) + seconds)
        for name in released:
            self._running.pop(name, None)

    def expire(self, now: float) -> list[str]:
        """The processes to kill, each once."""
        if now < self.due_at:
            return []
        expired = [name for name, (_, end) in self._running.items() if end <= now]
        for name in expired:
            del self._running[name]
        self._expired.update(expired)
        self.due_at = min((end for _, end in self._running.values()), default=math.inf)
        return expired

    def has_expired(self, name: str) -> bool:
        return name in self._expired

    def forget(self, name: str) -> None:
        self._running.pop(name, None)
        self._expired.discard(name)
