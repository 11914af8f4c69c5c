"""Things kept in the order of a number, so that a question need not sort them."""

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator
from itertools import count
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class Ranking(Generic[T]):
    """The lowest come first, and of equals the oldest."""

    def __init__(self) -> None:
        self._entries: list[tuple[float, int, T]] = []
        self._entry_of: dict[T, tuple[float, int, T]] = {}
        self._serials = count()

    def put(self, item: T, number: float) -> None:
        self.discard(item)
        entry = self._entry_of[item] = number, next(self._serials), item
        insort(self._entries, entry)

    def discard(self, item: T) -> None:
        if entry := self._entry_of.pop(item, None):
            del self._entries[bisect_left(self._entries, entry)]

    def __iter__(self) -> Iterator[tuple[float, T]]:
        return ((number, item) for number, _, item in self._entries)

    def __len__(self) -> int:
        return len(self._entries)
