"""What to let go when something that all teams share is full, so that a flood harms only itself."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import filterfalse
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


@dataclass(slots=True)
class _Account(Generic[T]):
    sizes: dict[T, int] = field(default_factory=dict)
    """The size of each item, oldest first."""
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
        self._paths: dict[T, tuple[str, str]] = {}

    def __contains__(self, item: T) -> bool:
        return item in self._paths

    def __iter__(self) -> Iterator[T]:
        return iter(self._paths)

    @property
    def total(self) -> int:
        return self._root.total

    def put(self, item: T, size: int, owner: str, role: str) -> None:
        """An item that is there already keeps its place."""
        self._paths[item] = owner, role
        accounts = [self._root]
        for name in owner, role:
            accounts.append(accounts[-1].below.setdefault(name, _Account()))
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

    def pop_victim(self, is_in_use: Callable[[T], bool] = lambda _: False) -> T:
        """The oldest item in the fullest role of the fullest owner. One in use goes last."""
        account = self._root
        while account.below:
            fullest = max(account.below.values(), key=lambda each: each.dispensable)
            if not fullest.dispensable:
                break
            account = fullest
        victim = next(filterfalse(is_in_use, account.sizes), next(iter(account.sizes)))
        self.discard(victim)
        return victim
