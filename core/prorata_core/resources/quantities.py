"""Bare amounts by resource name: what shapes, quota and shares are made of."""

from __future__ import annotations

from collections.abc import ItemsView, Iterable, Iterator, Mapping

from prorata_core import limits
from prorata_core.errors import Invalid, OverLimit, quoted
from prorata_core.resources.identity import check_resource_name
from prorata_core.units import MILLI, format_amount, parse_amount


class Quantities:
    """Immutable thousandths by name. None is zero or negative: a missing name reads as 0."""

    __slots__ = ("_hash", "milli")

    def __init__(self, milli: Mapping[str, int] | None = None) -> None:
        self.milli: Mapping[str, int] = (
            {name: n for name, n in milli.items() if n > 0} if milli else {}
        )
        self._hash = 0

    @staticmethod
    def parse(typed: str | Mapping[str, str | float]) -> Quantities:
        """Read `"cpus:2;mem:4GiB"` or `{"cpus": 2, "mem": "4GiB"}`."""
        return Quantities(parse_amounts(typed))

    @staticmethod
    def sum(parts: Iterable[Quantities]) -> Quantities:
        total: dict[str, int] = {}
        for part in parts:
            for name, amount in part.milli.items():
                total[name] = total.get(name, 0) + amount
        return Quantities(total)

    def __getitem__(self, name: str) -> int:
        return self.milli.get(name, 0)

    def items(self) -> ItemsView[str, int]:
        return self.milli.items()

    def __add__(self, other: Quantities) -> Quantities:
        return Quantities.sum((self, other))

    def __sub__(self, other: Quantities) -> Quantities:
        """Subtract, and stop at zero for each resource."""
        theirs = other.milli
        return Quantities({name: n - theirs.get(name, 0) for name, n in self.milli.items()})

    def __mul__(self, times: int) -> Quantities:
        return Quantities({name: n * times for name, n in self.milli.items()})

    def __and__(self, other: Quantities) -> Quantities:
        """The smaller amount of each resource."""
        return Quantities({name: min(n, other[name]) for name, n in self.milli.items()})

    def __or__(self, other: Quantities) -> Quantities:
        """The larger amount of each resource."""
        return self + (other - self)

    def __le__(self, other: Quantities) -> bool:
        theirs = other.milli
        for name, n in self.milli.items():  # noqa: SIM110 (a generator is three times slower)
            if n > theirs.get(name, 0):
                return False
        return True

    def __floordiv__(self, shape: Quantities) -> int:
        """How many of `shape`, which must not be empty, fit."""
        return min(self[name] // n for name, n in shape.milli.items())

    def to_floats(self) -> dict[str, float]:
        """Whole units, for people and JSON."""
        return {name: n / MILLI for name, n in sorted(self.milli.items())}

    def __iter__(self) -> Iterator[str]:
        return iter(self.milli)

    def __contains__(self, name: str) -> bool:
        return name in self.milli

    def __len__(self) -> int:
        return len(self.milli)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Quantities) and self.milli == other.milli

    def __hash__(self) -> int:
        if not self._hash:
            self._hash = hash(frozenset(self.milli.items()))
        return self._hash

    def __reduce__(self) -> tuple[type[Quantities], tuple[Mapping[str, int]]]:
        """Leaves the hash behind: it differs from one process to the next."""
        return Quantities, (self.milli,)

    def __str__(self) -> str:
        return format_amounts(self.milli)

    def __repr__(self) -> str:
        return f"Quantities.parse({str(self)!r})"


def parse_amounts(typed: str | Mapping[str, str | float]) -> dict[str, int]:
    """Like `Quantities.parse`, but keeps zeros: a limit of 0 is not the same as no limit."""
    pairs = split_items(typed) if isinstance(typed, str) else typed.items()
    amounts: dict[str, int] = {}
    for name, value in pairs:
        if check_resource_name(name) in amounts:
            raise Invalid(f"{name} is given twice; keep one")
        amounts[name] = parse_amount(name, value)
    return amounts


def format_amounts(milli: Mapping[str, int]) -> str:
    return ";".join(f"{name}:{format_amount(n)}" for name, n in sorted(milli.items()))


def split_items(text: str) -> list[tuple[str, str]]:
    """`a:1;b:2` as pairs. A name may itself hold colons, as Ray's `accelerator_type:T4` does."""
    if text.count(";") > limits.RESOURCE_ITEMS:
        raise OverLimit(f"too many resources; give at most {limits.RESOURCE_ITEMS}")
    pairs = []
    for item in filter(str.strip, text.split(";")):
        brace = item.rfind("{") if item.rstrip().endswith("}") else len(item)
        colon = item.rfind(":", 0, brace)
        if colon < 0 or "," in item[:colon].partition("(")[0]:
            raise Invalid(f"cannot read {quoted(item)}; write resources like 'cpus:4;mem:4096'")
        pairs.append((item[:colon].strip(), item[colon + 1 :].strip()))
    return pairs
