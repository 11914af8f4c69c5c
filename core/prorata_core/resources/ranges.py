"""Sets of integers kept as inclusive spans, such as ports."""

from __future__ import annotations

from collections.abc import Iterable, Iterator


class Ranges:
    """Immutable. Has the operators of `frozenset` that resources need."""

    __slots__ = ("spans",)

    def __init__(self, spans: Iterable[tuple[int, int]] = ()) -> None:
        merged: list[tuple[int, int]] = []
        for begin, end in sorted(spans):
            if merged and begin <= merged[-1][1] + 1:
                merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
            else:
                merged.append((begin, end))
        self.spans = tuple(merged)

    def __or__(self, other: Ranges) -> Ranges:
        return Ranges(self.spans + other.spans)

    def __sub__(self, other: Ranges) -> Ranges:
        kept = []
        holes = other.spans
        next_hole = 0
        for begin, end in self.spans:
            while next_hole < len(holes) and holes[next_hole][0] <= end:
                hole_begin, hole_end = holes[next_hole]
                if hole_begin > begin:
                    kept.append((begin, hole_begin - 1))
                begin = max(begin, hole_end + 1)
                if hole_end > end:
                    break  # it may cut the next span too
                next_hole += 1
            if begin <= end:
                kept.append((begin, end))
        return Ranges(kept)

    def __le__(self, other: Ranges) -> bool:
        return not self - other

    def lowest(self, count: int) -> Ranges:
        """The `count` smallest members, or all of them if there are fewer."""
        taken = []
        for begin, end in self.spans:
            if count <= 0:
                break
            taken.append((begin, min(end, begin + count - 1)))
            count -= end - begin + 1
        return Ranges(taken)

    def __len__(self) -> int:
        return sum(end - begin + 1 for begin, end in self.spans)

    def __bool__(self) -> bool:
        return bool(self.spans)

    def __iter__(self) -> Iterator[int]:
        for begin, end in self.spans:
            yield from range(begin, end + 1)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ranges) and self.spans == other.spans

    def __hash__(self) -> int:
        return hash(self.spans)

    def __str__(self) -> str:
        return "[" + ",".join(f"{begin}-{end}" for begin, end in self.spans) + "]"

    def __repr__(self) -> str:
        return f"Ranges({list(self.spans)})"
