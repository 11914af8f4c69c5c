"""Each principal's part of a limit that all share, so that none can use it up.

A principal may hold half of what the others leave, so that as much again is still free. However
many have done so, each may hold a thousandth of the limit. The built-in admin may hold all that the
others leave. `retention.py` has the rule for history, which refuses nothing and forgets instead.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from prorata_core.access import ADMIN
from prorata_core.errors import OverLimit

# The least part is promised to this many principals, so the total stays within twice the limit.
_LEAST_PARTS = 1_000


def part_of(limit: int, owner: str, held_by_others: int) -> int:
    left = limit - held_by_others
    least = min(limit // _LEAST_PARTS, limit + left)
    return max(left if owner == ADMIN.name else left // 2, least, 0)


class Parts:
    """How much of one thing each principal holds."""

    def __init__(self, what: str, remedy: str, show: Callable[[int], str] = "{:,}".format) -> None:
        """`what`, `remedy` and `show`, which writes an amount, make up the refusal."""
        self._what, self._remedy, self._show = what, remedy, show
        self.held: Counter[str] = Counter()
        self.total = 0

    def check(self, owner: str, more: int, limit: int) -> None:
        held, show = self.held[owner], self._show
        if more > 0 and held + more > (part := part_of(limit, owner, self.total - held)):
            raise OverLimit(
                f"too many {self._what}: {owner} would have {show(held + more)}, and its part of "
                f"the {show(limit)} that all share is {show(part)}; {self._remedy}"
            )

    def add(self, owner: str, amount: int) -> None:
        """A negative amount gives back. Nothing is refused, so that stored state always loads."""
        self.total += amount
        self.held[owner] += amount
        if not self.held[owner]:
            del self.held[owner]

    @contextmanager
    def holding(self, owner: str, amount: int, limit: int) -> Iterator[None]:
        self.check(owner, amount, limit)
        self.add(owner, amount)
        try:
            yield
        finally:
            self.add(owner, -amount)


class SharedItems:
    """Things that count once however many use them, against whoever has done so longest."""

    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self._items: dict[Hashable, tuple[int, Counter[str]]] = {}

    def __contains__(self, item: Hashable) -> bool:
        return item in self._items

    def use(self, item: Hashable, owner: str, size: int = 1) -> None:
        if item not in self._items:
            self._items[item] = size, Counter()
            self.parts.add(owner, size)
        self._items[item][1][owner] += 1

    def release(self, item: Hashable, owner: str) -> None:
        size, users = self._items[item]
        users[owner] -= 1
        if not users[owner]:
            self.parts.add(next(iter(users)), -size)
            del users[owner]
            if users:
                self.parts.add(next(iter(users)), size)
            else:
                del self._items[item]
