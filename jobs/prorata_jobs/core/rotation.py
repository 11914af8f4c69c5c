"""A window on more items than can be shown at once, through which each passes in turn."""

from collections.abc import Hashable, Iterable
from itertools import islice
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class Rotation(Generic[T]):
    def __init__(self) -> None:
        # In each of these, the item that has been there longest is first.
        self._shown: dict[T, None] = {}
        self._hidden: dict[T, None] = {}
        self._turning: list[T] = []
        """The part of the last window that was not pinned."""

    def add(self, item: T) -> None:
        """A new item is shown at once."""
        self._shown[item] = None

    def remove(self, item: T) -> None:
        del (self._shown if item in self._shown else self._hidden)[item]

    def window(self, size: int, pinned: Iterable[T]) -> list[T]:
        """At most `size` items: those that are `pinned`, and those whose turn it is."""
        chosen = dict.fromkeys(pinned)
        room = size - len(chosen)
        turning = [item for item in self._shown if item not in chosen]
        excess = max(len(turning) - room, 0)
        self._hide(turning[:excess])
        waiting = (item for item in self._hidden if item not in chosen)
        entering = list(islice(waiting, max(room - len(turning), 0)))
        for item in entering:
            self._shown[item] = self._hidden.pop(item)
        self._turning = [*turning[excess:], *entering]
        return [*chosen, *self._turning]

    def turn(self) -> None:
        """Hide the older half of what takes turns, so that each item stays for a whole turn."""
        older = self._turning[: (len(self._turning) + 1) // 2]
        self._hide(item for item in older if item in self._shown)

    def _hide(self, items: Iterable[T]) -> None:
        for item in items:
            self._hidden[item] = self._shown.pop(item)
