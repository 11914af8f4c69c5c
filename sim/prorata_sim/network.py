"""Streams between simulated processes, and the faults that can befall both."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from google.protobuf.message import Message

from prorata_core.errors import ProrataError, StorageError, Unavailable
from prorata_core.records import Record, RecordKey
from prorata_core.store import MemoryStore
from prorata_sim.clock import VirtualLoop

M = TypeVar("M", bound=Message)


class Faults:
    """Asked at each point where something could go wrong. As it stands, nothing does."""

    def delay_seconds(self) -> float:
        """Of one batch of messages. Never 0, or a busy cluster would keep the clock still."""
        return 0.001

    def drops(self, message: Message) -> bool:
        """As in gRPC, a stream that loses a message is broken from there on."""
        return False

    def repeats(self, message: Message) -> bool:
        return False

    def crashes(self, process: str, point: str) -> bool:
        """Whether `process`, "master" or an agent's id, dies at this point of a step."""
        return False

    def commit_seconds(self) -> float:
        """Of a commit that waits for a disk. Steps go on meanwhile."""
        return 0

    def fails_write(self, process: str) -> bool:
        return False


class FaultyStore(MemoryStore):
    """Its writer can die on either side of a commit, and the commit can fail."""

    def __init__(self, faults: Faults, process: str, dies: Callable[[str], bool]) -> None:
        """`dies` is given a point, and says whether the writer has died by then."""
        super().__init__()
        self._faults = faults
        self._process = process
        self._dies = dies

    def commit(self, writes: Mapping[RecordKey, Record | None], *, last_id: int = 0) -> None:
        if self._dies("before the commit"):
            return
        if self._faults.fails_write(self._process):
            raise StorageError(f"the disk of {self._process} is full")
        super().commit(writes, last_id=last_id)
        self._dies("after the commit")


@dataclass(frozen=True, slots=True)
class _End:
    error: ProrataError | None


class Pipe(Generic[M]):
    """One direction of a stream. What arrives is a copy, and in order."""

    def __init__(self, loop: VirtualLoop, faults: Faults, on_drop: Callable[[], None]) -> None:
        self._loop = loop
        self._faults = faults
        self._on_drop = on_drop
        self._in_flight: deque[list[M] | _End] = deque()
        self._closed = False
        self._read = False
        self._stalled_until = 0.0
        self._listener: (
            tuple[Callable[[list[M]], None], Callable[[ProrataError | None], None]] | None
        ) = None

    def listen(
        self, receive: Callable[[list[M]], None], ended: Callable[[ProrataError | None], None]
    ) -> None:
        self._listener = receive, ended

    def ignore(self) -> None:
        """The receiver has gone."""
        self._listener = None

    def lose_if_unread(self) -> None:
        """A server never sees a call that is cancelled before it has begun to read it."""
        if not self._read:
            self._in_flight = deque(i if isinstance(i, _End) else [] for i in self._in_flight)

    def send(self, messages: Sequence[M]) -> None:
        if self._closed:
            return
        batch: list[M] = []
        for message in messages:
            if self._faults.drops(message):
                self._put(batch)
                self._on_drop()
                return
            encoded = message.SerializeToString()
            batch += [message.FromString(encoded) for _ in range(1 + self._faults.repeats(message))]
        self._put(batch)

    def close(self, error: ProrataError | None = None) -> None:
        if not self._closed:
            self._closed = True
            self._put(_End(error))

    def stall(self, seconds: float) -> None:
        """Nothing arrives for a time, and nothing says so."""
        self._stalled_until = max(self._stalled_until, self._loop.time() + seconds)

    def time_out(self) -> None:
        """The receiver gives up on it. What is in flight never arrives."""
        self._closed = True
        listener, self._listener = self._listener, None
        if listener:
            listener[1](Unavailable("the connection timed out"))

    def _put(self, item: list[M] | _End) -> None:
        if item:
            self._in_flight.append(item)
            # Whichever timer is first delivers the oldest, so delays never reorder.
            self._loop.call_later(self._faults.delay_seconds(), self._arrive)

    def _arrive(self) -> None:
        if (seconds := self._stalled_until - self._loop.time()) > 0:
            self._loop.call_later(seconds, self._arrive)
            return
        item = self._in_flight.popleft()
        if self._listener is None:
            return
        receive, ended = self._listener
        if isinstance(item, _End):
            self._listener = None
            ended(item.error)
        elif item:
            self._read = True
            receive(item)


Up = TypeVar("Up", bound=Message)
Down = TypeVar("Down", bound=Message)


class Link(Generic[Up, Down]):
    """A stream between a client and the master."""

    def __init__(self, loop: VirtualLoop, faults: Faults) -> None:
        self.up = Pipe[Up](loop, faults, self.cut)
        self.down = Pipe[Down](loop, faults, self.cut)

    def cut(self) -> None:
        """What is in flight still arrives, and each end learns of the break in its own time."""
        self.up.close(Unavailable("the connection broke"))
        self.down.close(Unavailable("the connection broke"))

    def hang_up(self) -> None:
        """The client has died, or wants no more of it."""
        self.down.ignore()
        self.up.lose_if_unread()
        self.cut()
