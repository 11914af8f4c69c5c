"""The resource algebra."""

from __future__ import annotations

from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping
from operator import add, or_
from typing import Any, TypeAlias

from prorata_core.errors import Invalid
from prorata_core.resources.identity import Kind
from prorata_core.resources.quantities import Quantities
from prorata_core.resources.ranges import Ranges
from prorata_core.units import MILLI

Amount: TypeAlias = int | Ranges | frozenset[str]
"""Thousandths of a scalar, or the members of a ranges or set resource."""

_BARE = Kind("")[1:]


class Resources:
    """An immutable amount of each of several kinds. None is empty."""

    __slots__ = ("_amounts", "_plain", "_quantities", "_scalars")

    def __init__(self, amounts: Mapping[Kind, Amount] | None = None) -> None:
        # Any, because `-` and `<=` apply to each of the three types but not across them.
        self._amounts: dict[Kind, Any] = {k: a for k, a in amounts.items() if a} if amounts else {}
        self._scalars: Quantities | None = None
        self._quantities: Quantities | None = None
        self._plain: bool | None = None

    @staticmethod
    def of(items: Iterable[tuple[Kind, Amount]]) -> Resources:
        """The sum of `items`."""
        amounts: dict[Kind, Any] = {}
        for kind, amount in items:
            held: Any = amounts.get(kind)
            if held is None:
                amounts[kind] = amount
            elif type(held) is not type(amount):
                raise Invalid(f"{kind.name} is given as two types; use one of scalar, ranges, set")
            else:
                amounts[kind] = (add if type(held) is int else or_)(held, amount)
        return Resources(amounts)

    @staticmethod
    def sum(parts: Iterable[Resources]) -> Resources:
        return Resources.of(item for part in parts for item in part._amounts.items())

    def __add__(self, other: Resources) -> Resources:
        if not self._amounts or not other._amounts:
            return self if self._amounts else other
        return Resources.sum((self, other))

    def __sub__(self, other: Resources) -> Resources:
        """What is left without `other`. Stops at nothing."""
        amounts = self._amounts.copy()
        for kind, amount in other._amounts.items():
            held: Any = amounts.get(kind)
            if type(held) is type(amount):
                amounts[kind] = 0 if held <= amount else held - amount
        return Resources(amounts)

    def __le__(self, other: Resources) -> bool:
        """Whether `other` contains all of these."""
        theirs = other._amounts
        for kind, amount in self._amounts.items():
            held: Any = theirs.get(kind)
            if type(held) is not type(amount) or not amount <= held:
                return False
        return True

    def where(self, wanted: Callable[[Kind], object]) -> Resources:
        return Resources({kind: a for kind, a in self._amounts.items() if wanted(kind)})

    def relabel(self, change: Callable[[Kind], Kind]) -> Resources:
        """The same amounts under other identities."""
        return Resources.of((change(kind), a) for kind, a in self._amounts.items())

    def take(self, shape: Quantities) -> Resources | None:
        """A part that amounts to exactly `shape`, or None if there is too little.

        It takes firm before revocable and the most refined reservation first, and leaves
        volumes and providers' disks alone: those are asked for by name.
        """
        taken = self.take_up_to(shape)
        return taken if taken.quantities == shape else None

    def take_up_to(self, shape: Quantities) -> Resources:
        """As much of `shape` as there is, chosen as by `take`."""
        wanted = dict(shape.items())
        taken: dict[Kind, Amount] = {}
        for kind in self._amounts if self.is_plain else sorted(self._amounts, key=_order_of_taking):
            if wanted.get(kind.name, 0) > 0 and kind.volume is None and kind.source is None:
                taken[kind] = _part_of(self._amounts[kind], wanted[kind.name])
                wanted[kind.name] -= _milli_in(taken[kind])
        return Resources(taken)

    @property
    def is_plain(self) -> bool:
        """Whether each kind is a bare name: firm, unreserved, no provider's and no volume."""
        if self._plain is None:
            self._plain = all(kind[1:] == _BARE for kind in self._amounts)
        return self._plain

    @property
    def is_revocable(self) -> bool:
        """Whether any part is."""
        return not self.is_plain and any(kind.revocable for kind in self._amounts)

    @property
    def scalars(self) -> Quantities:
        """The scalar amounts by name. A shared volume counts once, however many copies."""
        if self._scalars is None:
            self._scalars = _quantities(i for i in self._amounts.items() if type(i[1]) is int)
        return self._scalars

    @property
    def quantities(self) -> Quantities:
        """`scalars`, and the number of members of each ranges or set resource."""
        if self._quantities is None:
            self._quantities = _quantities(self._amounts.items())
        return self._quantities

    def items(self) -> ItemsView[Kind, Amount]:
        return self._amounts.items()

    def __getitem__(self, kind: Kind) -> Amount:
        amount: Amount = self._amounts[kind]
        return amount

    def __iter__(self) -> Iterator[Kind]:
        return iter(self._amounts)

    def __contains__(self, kind: Kind) -> bool:
        return kind in self._amounts

    def __len__(self) -> int:
        return len(self._amounts)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Resources) and self._amounts == other._amounts

    def __hash__(self) -> int:
        return hash(frozenset(self._amounts.items()))

    def __repr__(self) -> str:
        return f"Resources({self._amounts!r})"


def _order_of_taking(kind: Kind) -> tuple[bool, int, str]:
    return kind.revocable, -len(kind.reservations), kind.provider


def _milli_in(amount: Amount) -> int:
    return amount if isinstance(amount, int) else len(amount) * MILLI


def _part_of(amount: Amount, milli: int) -> Amount:
    if isinstance(amount, int):
        return min(amount, milli)
    if isinstance(amount, Ranges):
        return amount.lowest(milli // MILLI)
    return frozenset(sorted(amount)[: milli // MILLI])


def _quantities(items: Iterable[tuple[Kind, Amount]]) -> Quantities:
    milli: dict[str, int] = {}
    for kind, amount in items:
        milli[kind.name] = milli.get(kind.name, 0) + (kind.size or _milli_in(amount))
    return Quantities(milli)
