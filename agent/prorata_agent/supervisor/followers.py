"""Prefetched processes, each held until the one that it follows has succeeded.

A slot thus passes along a chain without waiting for the agent, which hears of it in batches.
"""

from typing import Generic, TypeVar

T = TypeVar("T")


class Followers(Generic[T]):
    """`T` is what it takes to start one. Times are on the monotonic clock."""

    def __init__(self) -> None:
        self._held: dict[str, tuple[str, T]] = {}
        """The leader of each, and its order."""
        self._behind: dict[str, tuple[str, float]] = {}
        """The follower of each leader, and until when that may start unasked."""

    def __len__(self) -> int:
        return len(self._held)

    def hold(self, name: str, order: T, leader: str, start_by: float) -> None:
        self._held[name] = leader, order
        self._behind[leader] = name, start_by

    def next_after(self, leader: str, now: float) -> str | None:
        name, start_by = self._behind.get(leader, (None, now))
        return name if now < start_by else None

    def take(self, name: str) -> T | None:
        """Hold it no longer. Returns its order, if it was held."""
        if name not in self._held:
            return None
        leader, order = self._held.pop(name)
        self._behind.pop(leader, None)
        return order

    def clear(self) -> None:
        self._held.clear()
        self._behind.clear()
