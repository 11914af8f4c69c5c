"""Letting a message that nobody waits for share a write with the next one.

A write wakes a thread or two on each side, which costs more than all that is done with it.
"""

import asyncio
from collections.abc import Callable

_SECONDS = 0.1


class Linger:
    def __init__(self, flush: Callable[[], None]) -> None:
        self._flush = flush
        self._started = False

    def start(self) -> None:
        """`flush` is called within a moment, whether or not it is still needed by then."""
        if not self._started:
            self._started = True
            asyncio.get_running_loop().call_later(_SECONDS, self._end)

    def _end(self) -> None:
        self._started = False
        self._flush()
