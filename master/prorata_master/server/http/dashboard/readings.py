"""Reading the ledger for a page. A year of it takes long, and so is read behind the requests."""

import asyncio
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from prorata_core.access import Principal
from prorata_core.retention import Retention
from prorata_core.wire.accounting_pb2 import Page, Query
from prorata_core.wire.master_pb2 import Call
from prorata_master.server.engine import Engine

_KEPT = 64
_PATIENCE_SECONDS = 0.25
_FRESH_SECONDS = 2.0
# A result is used for this many times as long as it took to read.
_REUSE = 20
# The time that a reading took may have been a stall of the master's, so what follows is bounded.
_LONGEST_REUSE_SECONDS = 600.0
_LONGEST_REST_SECONDS = 2.0
# A reading stops when nobody has asked for it for this long.
_ABANDONED_SECONDS = 40.0


class Summary(Protocol):
    query: Query
    """Its `until` is set, so that all pages have the same window."""

    def add(self, page: Page) -> None: ...


S = TypeVar("S", bound=Summary)


@dataclass(slots=True)
class Reading(Generic[S]):
    result: S | None = None
    """The latest that is complete."""
    read_to: float | None = None
    """While it is read, the time up to which launches have been counted."""
    fresh_until: float = 0.0
    asked_at: float = 0.0
    task: asyncio.Task[None] | None = None


class Readings(Generic[S]):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._readings: dict[Hashable, Reading[S]] = {}
        self._history = Retention[Hashable]()
        self._turn = asyncio.Lock()

    async def get(self, caller: Principal, name: Hashable, begin: Callable[[], S]) -> Reading[S]:
        """It waits only a moment. Those who have the same rights and `name` share a reading."""
        reading = self._find(caller, name)
        now = time.monotonic()
        if now > max(reading.asked_at, reading.fresh_until) + _ABANDONED_SECONDS:
            reading.result = None  # Nobody has kept it up, so it may be of any age.
        reading.asked_at = now
        if reading.task is None and now >= reading.fresh_until:
            reading.task = asyncio.create_task(self._read(reading, caller, begin()))
            # Whoever asked may be gone by the time that it fails.
            reading.task.add_done_callback(lambda task: task.cancelled() or task.exception())
            await asyncio.wait([reading.task], timeout=_PATIENCE_SECONDS)
        if (task := reading.task) and task.done():
            reading.task = None
            task.result()
        return reading

    def _find(self, caller: Principal, name: Hashable) -> Reading[S]:
        key = caller, name
        reading = self._readings.setdefault(key, Reading())
        self._history.discard(key)
        self._history.put(key, 1, caller.name)
        for oldest in self._history.trim(_KEPT):
            self._readings.pop(oldest).asked_at = 0.0
        return reading

    async def _read(self, reading: Reading[S], caller: Principal, summary: S) -> None:
        call, spent = Call(type=Call.GET_USAGE, get_usage=summary.query), 0.0
        while time.monotonic() < reading.asked_at + _ABANDONED_SECONDS:
            async with self._turn:
                started = time.monotonic()
                page = (await self._engine.execute(caller, call)).get_usage
                await asyncio.to_thread(summary.add, page)
                spent += (seconds := time.monotonic() - started)
                if not page.HasField("cursor"):
                    reading.result, reading.read_to = summary, None
                    reuse = min(max(_FRESH_SECONDS, _REUSE * spent), _LONGEST_REUSE_SECONDS)
                    reading.fresh_until = time.monotonic() + reuse
                    break
                reading.read_to = call.get_usage.cursor = page.cursor
                # A thread still takes the interpreter's lock, so the master gets as long alone.
                await asyncio.sleep(min(seconds, _LONGEST_REST_SECONDS))
        reading.task = None
