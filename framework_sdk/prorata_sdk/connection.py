"""One stream to the master, read ahead while handlers run, and watched for silence."""

import asyncio
from collections.abc import Iterable
from typing import Self

from prorata_core.errors import ProrataError, Unavailable
from prorata_core.wire.scheduler_pb2 import Call, Event
from prorata_sdk.transport import Stream

_READ_AHEAD_EVENTS = 2_000
_SUBSCRIBE_SECONDS = 15.0
_FINISH_SECONDS = 10.0
_MISSED_HEARTBEATS = 3


class Connection:
    def __init__(self, stream: Stream, wakeup: asyncio.Event) -> None:
        """`wakeup` is set whenever events come or the stream ends."""
        self.ended = False
        self.finished = False
        """Whether this side chose to end it."""
        self.error: ProrataError | None = Unavailable("the master ended the stream")
        """Why the stream ended. It is None only if the master has read all that was sent."""
        self._stream = stream
        self._wakeup = wakeup
        self._events: list[Event] = []
        self._taken = asyncio.Event()
        self._silence_seconds: float | None = _SUBSCRIBE_SECONDS

    async def __aenter__(self) -> Self:
        self._reader = asyncio.create_task(self._read())
        return self

    async def __aexit__(self, *exception: object) -> None:
        if self._reader.done():
            self._reader.result()
        self._reader.cancel()

    @property
    def drained(self) -> bool:
        return not self._events

    def send(self, calls: Iterable[Call]) -> None:
        self._stream.send(calls)

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        self._taken.set()
        return events

    async def finish(self) -> None:
        """Wait for the master to read what was sent. Events that still come are dropped."""
        self.finished = True
        self._stream.finish()
        self._taken.set()
        await asyncio.wait([self._reader], timeout=_FINISH_SECONDS)

    async def _read(self) -> None:
        try:
            while await self._read_batch():
                if len(self._events) >= _READ_AHEAD_EVENTS and not self.finished:
                    self._taken.clear()
                    await self._taken.wait()
            if self.finished:
                self.error = None
        except ProrataError as error:
            self.error = error
        except TimeoutError:
            self.error = Unavailable(f"the master was silent for {self._silence_seconds:g} s")
        finally:
            self.ended = True
            self._wakeup.set()

    async def _read_batch(self) -> bool:
        async with asyncio.timeout(self._silence_seconds):
            events = await self._stream.receive()
        if events and events[0].type == Event.SUBSCRIBED:
            interval = events[0].subscribed.heartbeat_interval_seconds
            self._silence_seconds = _MISSED_HEARTBEATS * interval or None
        if events and not self.finished:
            self._events += events
            self._wakeup.set()
        return events is not None
