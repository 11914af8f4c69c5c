"""What a supervisor has started and seen succeed, in a file from which its successor goes on.

The successor takes over its id and those outcomes. So a death loses no finished work, and a process
that the file does not name is known never to have started. Nothing waits for the disk, so the file
is believed only within its boot. If it cannot be written, it is removed.
"""

import os
from contextlib import suppress
from pathlib import Path

from prorata_agent.supervisor.messages import Codec, Ended, Forget, Started
from prorata_core.disk import boot_id

_LEAST_REWRITE_BYTES = 1 << 20


class Journal:
    def __init__(self, path: Path) -> None:
        self.supervisor_id = os.urandom(8).hex()
        self.outcomes: dict[str, tuple[int, Ended]] = {}
        """The pid and the end of each process that has ended, until it is forgotten."""
        self.lost: set[str] = set()
        """Those that a predecessor started, and did not see succeed."""
        self.is_stopping = False
        """What stops the supervisor may have told its processes to stop too, and they exit well."""
        self._path = path
        self._codec = Codec()
        self._entries: dict[str, bytes] = {}
        self._unwritten = bytearray()
        self._descriptor: int | None = None
        self._room_bytes = 0
        with suppress(OSError, ValueError, TypeError, KeyError):
            self._inherit(path.read_bytes())
        self._write()

    def note_start(self, name: str) -> None:
        """Call it before the process can exist."""
        self._add(name, self._codec.encode(Started(name, 0)))
        self._write()

    def note_end(self, pid: int, ended: Ended) -> None:
        """Only a success is written. Any other end may come of what is killing the supervisor."""
        self.outcomes[ended.id] = pid, ended
        if ended.exit_code == 0 and not (ended.signalled or self.is_stopping):
            entry = self._codec.encode(Started(ended.id, pid)) + self._codec.encode(ended)
            self._add(ended.id, entry)
            if not ended.handed_on:  # Its follower's start comes next, and takes it along.
                self._write()

    def forget(self, name: str) -> None:
        self.outcomes.pop(name, None)
        self.lost.discard(name)
        if self._entries.pop(name, None):
            self._unwritten += self._codec.encode(Forget(name))

    def _inherit(self, data: bytes) -> None:
        header, _, body = data.partition(b"\n")
        written_in, supervisor_id = header.decode().split()
        if written_in != boot_id():
            return
        pids = {}
        for message in list(Codec().decode(body)):
            match message:
                case Started(name, pid):
                    pids[name] = pid
                    self._add(name, self._codec.encode(message))
                    self.lost.add(name)
                case Ended(name):
                    self.lost.discard(name)
                    self.outcomes[name] = pids[name], message
                    self._entries[name] += self._codec.encode(message)
                case Forget(name):
                    self.forget(name)
        self.supervisor_id = supervisor_id

    def _add(self, name: str, entry: bytes) -> None:
        self._entries[name] = entry
        self._unwritten += entry

    def _write(self) -> None:
        data, self._unwritten = self._unwritten, bytearray()
        self._room_bytes -= len(data)
        try:
            appending = self._descriptor if self._room_bytes > 0 else None
            if appending is None or os.write(appending, data) < len(data):
                self._rewrite()
        except OSError:
            self._room_bytes = 0
            with suppress(OSError):
                self._path.unlink()

    def _rewrite(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
        header = f"{boot_id()} {self.supervisor_id}\n".encode()
        body = b"".join(self._entries.values())
        fresh = self._path.with_suffix(".new")
        fresh.write_bytes(header + body)
        fresh.replace(self._path)
        self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND)
        self._room_bytes = max(_LEAST_REWRITE_BYTES, 3 * len(body))
