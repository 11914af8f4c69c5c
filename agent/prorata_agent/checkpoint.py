"""The core's records on disk: a log of checksummed msgpack frames, rewritten when it has grown.

It has to outlive the agent's process, not the machine, since a reboot ends the tasks too. So
nothing waits for the disk, and a log that an earlier boot left torn is read as far as it goes.
An agent that stops in good order leaves one synced frame, in which any loss is noticed.
"""

import os
import struct
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgpack

from prorata_core.disk import boot_id
from prorata_core.errors import StorageError, storage_errors
from prorata_core.records import Record, RecordKey
from prorata_core.store import Store

VERSION = 2

_FRAME = struct.Struct("<III")
"""The body's length, a checksum of that length, and one of the body."""
_LEAST_REWRITE_BYTES = 4 << 20


class Checkpoint(Store):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._header = {"version": VERSION, "boot": boot_id()}
        self._packer = msgpack.Packer()
        self._packed: dict[RecordKey, bytes] = {}
        self._descriptor: int | None = None
        self._room_bytes = 0

    def load(self) -> dict[RecordKey, Record]:
        """In the order of their first writing. A log that is refused is left as it is."""
        with storage_errors("read", self._path):
            data = self._path.read_bytes() if self._path.exists() else None
        records: dict[RecordKey, Record] = {}
        for kind, name, record in self._changes(data) if data is not None else ():
            if record is None:
                records.pop((kind, name), None)
            else:
                records[kind, name] = record
        self._packed = {key: self._packer.pack((*key, r)) for key, r in records.items()}
        # On a full disk it still has tasks to take over. Its next commit tries again.
        with suppress(StorageError):
            self.commit({})
        return records

    def commit(self, writes: Mapping[RecordKey, Record | None]) -> None:
        """All or none. What fails to be written is kept, and goes with the next commit."""
        changes = []
        for key, record in writes.items():
            changes.append(self._packer.pack((*key, record)))
            if record is None:
                self._packed.pop(key, None)
            else:
                self._packed[key] = changes[-1]
        frame = _frame(self._packer.pack_array_header(len(changes)) + b"".join(changes))
        self._room_bytes -= len(frame)
        try:
            appending = self._descriptor if self._room_bytes > 0 else None
            if appending is None or os.write(appending, frame) < len(frame):
                self._rewrite()
        except OSError as error:
            self._stop_appending()
            raise StorageError(f"cannot write {self._path}: {error.strerror}") from None

    def close(self) -> None:
        if self._descriptor is not None:
            with suppress(OSError):  # The log says the same.
                self._rewrite()
        self._stop_appending()

    def _stop_appending(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _rewrite(self) -> None:
        self._stop_appending()
        body = self._packer.pack_array_header(len(self._packed)) + b"".join(self._packed.values())
        fresh = self._path.with_suffix(".new")
        with fresh.open("wb") as file:
            file.write(_frame(self._packer.pack(self._header)) + _frame(body))
            file.flush()
            os.fsync(file.fileno())  # or a power cut could leave it without even a header
        fresh.replace(self._path)
        self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND)
        self._room_bytes = max(_LEAST_REWRITE_BYTES, 3 * len(body))

    def _changes(self, data: bytes) -> Iterator[Any]:
        bodies = _bodies(data)
        header = next(bodies, None)
        if not isinstance(header, dict):
            raise self._damaged()
        if header["version"] > VERSION:
            raise StorageError(
                f"{self._path} has version {header['version']}, and this prorata reads up to "
                f"{VERSION}; upgrade prorata"
            )
        # The first frame was synced, so that neither a crash nor a power cut can have torn it.
        if (first := next(bodies, None)) is None:
            raise self._damaged()
        for body in (first, *bodies):
            if body is not None:
                yield from map(_from_version_1, body) if header["version"] == 1 else body
            elif header["boot"] == self._header["boot"]:
                raise self._damaged()

    def _damaged(self) -> StorageError:
        return unusable(self._path, "is damaged")


def unusable(checkpoint: Path, state: str) -> StorageError:
    return StorageError(
        f"{checkpoint} {state}; to give up the node's tasks and their files, remove it and "
        f"{checkpoint.with_name('sandboxes')}"
    )


def _from_version_1(change: Any) -> Any:
    """GPUs were the only accelerators that had ids."""
    *_, record = change
    if record and "gpus" in record:
        gpus = record.pop("gpus")
        record["devices"] = {"gpus": gpus} if gpus else {}
    return change


def _frame(body: bytes) -> bytes:
    return _FRAME.pack(len(body), _length_checksum(len(body)), zlib.crc32(body)) + body


def _length_checksum(length: int) -> int:
    """It tells a damaged length from a last frame that a crash cut short."""
    return zlib.crc32(length.to_bytes(4))


def _bodies(data: bytes) -> Iterator[Any]:
    """Each whole frame's content. At damage it gives None, and stops."""
    offset = 0
    while offset + _FRAME.size <= len(data):
        length, length_checksum, checksum = _FRAME.unpack_from(data, offset)
        offset += _FRAME.size + length
        if length_checksum == _length_checksum(length) and offset > len(data):
            return
        body = data[offset - length : offset]
        if length_checksum != _length_checksum(length) or checksum != zlib.crc32(body):
            yield None
            return
        yield msgpack.unpackb(body)
