"""Long work that gives way, so that one thread can answer others meanwhile.

The work is a generator with a bare `yield` after each small piece. Whoever runs it decides how many
pieces make a turn, so the work itself needs no clock.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import repeat
from typing import TypeVar

T = TypeVar("T")

Pieces = Generator[None, None, T]
Pace = Callable[[], Iterable[object]]
"""Begins a turn, which has an item for each piece that there is time for."""

_DONE = object()


def unhurried() -> Iterable[object]:
    """The pace at which all work is done in its first turn."""
    return repeat(None)


def take_turn(work: Iterator[None], pace: Pace) -> bool:
    """Returns whether the work is done."""
    return any(next(work, _DONE) is _DONE for _ in pace())


def finish(work: Pieces[T]) -> T:
    """Do it all at once."""
    try:
        while True:
            next(work)
    except StopIteration as end:
        result: T = end.value
        return result
