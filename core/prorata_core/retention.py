"""What to let go when a history that all share is full, so that a flood harms only itself.

An owner loses nothing while it has less than an even part of what is kept.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import filterfalse
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


@dataclass(slots=True)
class _Account(Generic[T]):
    sizes: OrderedDict[T, int] = field(default_factory=OrderedDict)
    """The size of each item, oldest first. A plain dict is slow to find its first after deletes."""
    total: int = 0
    below: dict[str, _Account[T]] = field(default_factory=dict)

    @property
    def dispensable(self) -> int:
        """The size of all but the newest item, which somebody may be about to look at."""
        return self.total - next(reversed(self.sizes.values()))


class Retention(Generic[T]):
    """Each item is charged to an owner and, within that, to a role."""

    def __init__(self) -> None:
        self._root = _Account[T]()
        self._paths = OrderedDict[T, tuple[str, str]]()

    def __contains__(self, item: T) -> bool:
        return item in self._paths

    def __iter__(self) -> Iterator[T]:
        return iter(self._paths)

    def __reversed__(self) -> Iterator[T]:
        return reversed(self._paths)

    @property
    def total(self) -> int:
        return self._root.total

    def put(self, item: T, size: int, owner: str, role: str = "") -> None:
        """An item that is there already keeps its place."""
        self._paths[item] = owner, role
        accounts = [self._root]
        for name in owner, role:
            below = accounts[-1].below
            accounts.append(below.get(name) or below.setdefault(name, _Account()))
        for account in accounts:
            account.total += size - account.sizes.get(item, 0)
            account.sizes[item] = size

    def discard(self, item: T) -> None:
        if item not in self._paths:
            return
        account = self._root
        account.total -= account.sizes.pop(item)
        for name in self._paths.pop(item):
            above, account = account, account.below[name]
            account.total -= account.sizes.pop(item)
            if not account.sizes:
                del above.below[name]

    def victim(self, is_in_use: Callable[[T], bool] = lambda _: False) -> T:
        """The oldest item in the fullest role of the fullest owner. One in use goes last."""
        owners = self._root.below.values()
        even_part = self.total // len(owners)
        account = max((each for each in owners if each.total >= even_part), key=_fullness)
        if (role := max(account.below.values(), key=_fullness)).dispensable:
            account = role
        return next(filterfalse(is_in_use, account.sizes), next(iter(account.sizes)))

    def pop_victim(self, is_in_use: Callable[[T], bool] = lambda _: False) -> T:
        self.discard(victim := self.victim(is_in_use))
        return victim

    def trim(self, limit: int) -> list[T]:
        """Let go until the rest is within the limit, and return what has gone."""
        gone = []
        while self.total > limit:
            gone.append(self.pop_victim())
        return gone


def _fullness(account: _Account[T]) -> int:
    return account.dispensable
