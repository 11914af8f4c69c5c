"""Work on each job of a long pipeline, which must not hold up the queue's other calls."""

import asyncio
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")

JOBS_AT_A_TIME = 250


async def made_in_slices(items: Iterable[T]) -> list[T]:
    """`items` is lazy. One that is shorter than a slice lets nothing else run."""
    made = []
    for item in items:
        made.append(item)
        if not len(made) % JOBS_AT_A_TIME:
            await asyncio.sleep(0)
    return made
