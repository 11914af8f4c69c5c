"""A task's stdout and stderr are pipes, so nothing that it does can take back what it wrote."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from prorata_agent.supervisor.messages import Message, Spawn, Wrote
from prorata_agent.supervisor.poller import Poller
from prorata_core.stream_log import STREAMS, StreamLog

# No pipe holds more than this unless root has allowed it, so one read empties it.
_READ_BYTES = 1 << 20
# While the disk is full, so much of a stream's end waits in memory, and for so long after its task.
_BACKLOG_BYTES = 1 << 20
_BACKLOG_SECONDS = 60.0
_NEWS_SECONDS = 0.1


class _Stream:
    def __init__(self, log: StreamLog) -> None:
        self.log = log
        self.size = 0
        self.backlog = b""
        self.pipe: int | None = None
        self.is_watched = False

    def save(self, data: bytes, limit_bytes: int) -> None:
        self.size += len(data)
        data = self.backlog + data
        offset = self.size - len(data)
        with suppress(OSError):
            self.log.append(offset, data, limit_bytes)
        self.backlog = data[max(0, self.log.size - offset) :][-_BACKLOG_BYTES:]


class Captures:
    def __init__(self, poller: Poller, tell: Callable[[Message], None]) -> None:
        self.limit_bytes = 0
        self.due_at = float("inf")
        """When `attend` has something to do."""
        self._poller = poller
        self._tell = tell
        self._streams: dict[str, list[_Stream]] = {}
        self._grown: set[str] = set()
        self._unsaved: dict[_Stream, float] = {}

    def open(self, spawn: Spawn) -> list[int]:
        """The ends for the process to write to, which the caller closes."""
        streams = self._streams[spawn.id] = []
        ends: list[int] = []
        try:
            for name in STREAMS:
                streams.append(_Stream(StreamLog(spawn.output, name, is_new=True)))
                ends.append(self._connect(streams[-1]))
        except OSError:
            for end in ends:
                os.close(end)
            raise
        return ends

    def watch(self, name: str) -> None:
        """Read it as it comes. What a brief process writes can wait in the pipes for `close`."""
        for stream in self._streams.get(name, ()):
            assert stream.pipe is not None
            self._poller.watch(stream.pipe, partial(self._read, name, stream))
            stream.is_watched = True

    def close(self, name: str) -> list[int]:
        """Once its processes are gone, take their last bytes, and return each stream's size."""
        self._grown.discard(name)
        streams = self._streams.pop(name, [])
        for stream in streams:
            self._read(name, stream)
            self._disconnect(stream)
        return [stream.size for stream in streams]

    def is_open(self, name: str) -> bool:
        """Whether some process can still write to one of its streams."""
        return any(stream.pipe is not None for stream in self._streams.get(name, ()))

    def retell(self) -> None:
        """Say how much every running process has written, to an agent that has not heard."""
        for name, streams in self._streams.items():
            if any(stream.size for stream in streams):
                self._grew(name)

    def attend(self) -> None:
        now = time.monotonic()
        for name in self._grown:
            self._tell(Wrote(name, [stream.size for stream in self._streams[name]]))
        self._grown.clear()
        for stream, last_written_at in list(self._unsaved.items()):
            stream.save(b"", self.limit_bytes)
            abandoned = stream.pipe is None and now > last_written_at + _BACKLOG_SECONDS
            if abandoned or not stream.backlog:
                del self._unsaved[stream]
        self.due_at = now + _NEWS_SECONDS if self._unsaved else float("inf")

    def _connect(self, stream: _Stream) -> int:
        stream.pipe, end = os.pipe()
        os.set_blocking(stream.pipe, False)
        return end

    def _disconnect(self, stream: _Stream) -> None:
        if stream.pipe is not None:
            if stream.is_watched:
                self._poller.unwatch(stream.pipe)
            os.close(stream.pipe)
            stream.pipe = None

    def _read(self, name: str, stream: _Stream) -> None:
        if stream.pipe is None:
            return
        try:
            data = os.read(stream.pipe, _READ_BYTES)
        except BlockingIOError:
            return
        if not data:
            self._disconnect(stream)
            return
        stream.save(data, self.limit_bytes)
        if stream.backlog:
            self._unsaved[stream] = time.monotonic()
        self._grew(name)

    def _grew(self, name: str) -> None:
        if name in self._streams:
            self._grown.add(name)
        self.due_at = min(self.due_at, time.monotonic() + _NEWS_SECONDS)
