"""A process's stdout or stderr on disk, of which only the start and the end are kept.

It is a row of segments, each a file named `STREAM.OFFSET`. Offsets count all that was written, so
a reader knows exactly what has been cut. A node and the job queue keep output in the same way.
"""

import os
from contextlib import suppress
from typing import NamedTuple

STREAMS = ("stdout", "stderr")

_SEGMENTS = 8
_SEGMENTS_OF_THE_START = 2


class Part(NamedTuple):
    skipped: int
    """The bytes that were cut between the offset that was asked for and `data`."""
    data: bytes
    size: int


class Segment(NamedTuple):
    start: int
    end: int


def cut_note(skipped: int) -> str:
    return f"[prorata: {skipped:,} bytes of output were not kept here]"


def cut_of(size: int, limit_bytes: int) -> range:
    """The offsets that are not kept of so long a stream. Every copy of it is cut alike."""
    segment_bytes = _segment_bytes(limit_bytes)
    start_bytes = _SEGMENTS_OF_THE_START * segment_bytes
    end_begins = size - (limit_bytes - start_bytes)
    return range(start_bytes, end_begins + -end_begins % segment_bytes)


def _segment_bytes(limit_bytes: int) -> int:
    return max(1, limit_bytes // _SEGMENTS)


class StreamLog:
    """What is on disk when it is made, and what it writes itself. Only one at a time may write."""

    def __init__(self, directory: str, stream: str, *, is_new: bool = False) -> None:
        self._directory = directory
        self._prefix = f"{directory}/{stream}."
        self._segments = [] if is_new else self._scan(stream)

    @property
    def size(self) -> int:
        """The offset just past its last byte."""
        return self._segments[-1].end if self._segments else 0

    @property
    def kept_bytes(self) -> int:
        return sum(end - start for start, end in self._segments)

    def append(self, offset: int, data: bytes, limit_bytes: int) -> None:
        """`offset` is `size` or, after a gap, more. If it raises, `size` says how far it got."""
        segment_bytes = _segment_bytes(limit_bytes)
        rest = memoryview(data)
        while rest:
            continues = self._segments and offset == self.size and offset % segment_bytes
            start = self._segments[-1].start if continues else offset
            piece = rest[: segment_bytes - offset % segment_bytes]
            self._remove(cut_of(offset + len(piece), limit_bytes))
            written = self._write(start, piece)
            offset, rest = offset + written, rest[written:]
            if continues:
                self._segments.pop()
            self._segments.append(Segment(start, offset))
        self._remove(cut_of(self.size, limit_bytes))

    def read(self, offset: int, length: int) -> Part:
        """The first bytes that are kept at or after `offset`, up to the next cut."""
        first, data = None, b""
        for start, end in self._segments:
            at = max(offset, start) if first is None else first + len(data)
            if start <= at < end and len(data) < length:
                # The writer may have cut the segment meanwhile.
                with suppress(FileNotFoundError), open(f"{self._prefix}{start}", "rb") as file:
                    data += os.pread(file.fileno(), min(length - len(data), end - at), at - start)
                    first = at if first is None else first
        return Part(0 if first is None else first - offset, data, self.size)

    def read_as_file(self, offset: int, length: int) -> Part:
        """Read from the file that has what is kept, with a line in place of each cut."""
        data, size, previous_end = b"", 0, 0
        for start, end in self._segments:
            if start > previous_end:
                note = f"\n{cut_note(start - previous_end)}\n".encode()
                data += note[max(0, offset - size) :][: length - len(data)]
                size += len(note)
            at = start + max(0, offset - size)
            if (wanted := min(length - len(data), end - at)) > 0:
                data += self.read(at, wanted).data
            size, previous_end = size + end - start, end
        return Part(0, data, size)

    def _scan(self, stream: str) -> list[Segment]:
        segments = []
        with suppress(FileNotFoundError):
            for entry in list(os.scandir(self._directory)):
                name, _, start = entry.name.partition(".")
                with suppress(FileNotFoundError):
                    if name == stream and start.isdecimal() and (size := entry.stat().st_size):
                        segments.append(Segment(int(start), int(start) + size))
        return sorted(segments)

    def _remove(self, cut: range) -> None:
        """The last segment stays until there is a later one, since it tells the size."""
        for segment in [each for each in self._segments[:-1] if each.start in cut]:
            with suppress(FileNotFoundError):
                os.unlink(f"{self._prefix}{segment.start}")
            self._segments.remove(segment)

    def _write(self, start: int, data: memoryview) -> int:
        if not self._segments:
            os.makedirs(self._directory, exist_ok=True)
        descriptor = os.open(
            f"{self._prefix}{start}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644
        )
        try:
            return os.write(descriptor, data)
        finally:
            os.close(descriptor)
