"""Where the archive's output is kept. By default, in files."""

import asyncio
import json
import os
import secrets
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from prorata_core.disk import DiskSpace, opened
from prorata_core.errors import StorageError
from prorata_core.stream_log import STREAMS, Part, StreamLog

_INDEX = "index.v1.jsonl"
_DISCARDED = "discarded-"
_APPENDING = os.O_WRONLY | os.O_CREAT | os.O_APPEND
_PART_OF_THE_DISK = 8


class LaunchName(NamedTuple):
    job: str
    launch: str


class LogStore(Protocol):
    """Only what is awaited may wait for a network. What it fails to remove, the next start does."""

    capacity_bytes: int

    def jobs(self) -> set[str]: ...

    def written_at(self, job: str) -> float: ...

    def launches(self, job: str) -> list[str]:
        """Those that have output here."""

    def index(self, job: str) -> list[list[Any]]:
        """What `record` had been given before this process started."""

    def record(self, name: LaunchName, row: list[Any]) -> None:
        """What cannot be written is asked of the agent again after a restart."""

    def size(self, name: LaunchName, stream: str) -> int:
        """The offset just past its last byte."""

    def kept_bytes(self, name: LaunchName) -> int: ...

    async def append(
        self, name: LaunchName, stream: str, offset: int, data: bytes, limit_bytes: int
    ) -> None:
        """What is there already is skipped. Past the limit, the middle is cut."""

    async def read(self, name: LaunchName, stream: str, offset: int, length: int) -> Part:
        """The first bytes that are kept at or after `offset`, up to the next cut."""

    def remove_output(self, name: LaunchName) -> None: ...

    def remove_job(self, job: str) -> None: ...


class FileLogs:
    """A job's directory has one for each launch that wrote anything, and the index."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.capacity_bytes = DiskSpace.of(directory).total // _PART_OF_THE_DISK
        self._unwritten: dict[str, list[list[Any]]] = {}
        self._remover = ThreadPoolExecutor(1, "log-remover")
        for left in directory.glob(f"{_DISCARDED}*"):
            self._remover.submit(shutil.rmtree, left, ignore_errors=True)

    def close(self) -> None:
        self._remover.shutdown(cancel_futures=True)

    def jobs(self) -> set[str]:
        names = (path.name for path in self._directory.glob("*"))
        return {name for name in names if not name.startswith(_DISCARDED)}

    def written_at(self, job: str) -> float:
        return (self._directory / job).stat().st_mtime

    def launches(self, job: str) -> list[str]:
        with suppress(FileNotFoundError):
            return sorted(set(os.listdir(self._directory / job)) - {_INDEX})
        return []

    def index(self, job: str) -> list[list[Any]]:
        rows = []
        with suppress(FileNotFoundError):
            for line in (self._directory / job / _INDEX).read_bytes().splitlines():
                with suppress(ValueError):
                    rows.append(json.loads(line))
        return rows

    def record(self, name: LaunchName, row: list[Any]) -> None:
        """Launches that end together share a write."""
        if not self._unwritten:
            asyncio.get_running_loop().call_soon(self._write_rows)
        self._unwritten.setdefault(name.job, []).append(row)

    def size(self, name: LaunchName, stream: str) -> int:
        return StreamLog(self._path(name), stream).size

    def kept_bytes(self, name: LaunchName) -> int:
        return sum(StreamLog(self._path(name), stream).kept_bytes for stream in STREAMS)

    async def append(
        self, name: LaunchName, stream: str, offset: int, data: bytes, limit_bytes: int
    ) -> None:
        """It does not take the last of the disk from the stores."""
        if DiskSpace.of(self._directory).is_critical:
            raise StorageError(f"the disk of {self._directory} is nearly full")
        try:
            log = StreamLog(self._path(name), stream)
            known_bytes = max(0, log.size - offset)
            log.append(offset + known_bytes, data[known_bytes:], limit_bytes)
        except OSError as error:
            raise StorageError(f"cannot write to {self._directory}: {error.strerror}") from None

    async def read(self, name: LaunchName, stream: str, offset: int, length: int) -> Part:
        return StreamLog(self._path(name), stream).read(offset, length)

    def remove_output(self, name: LaunchName) -> None:
        self._discard(self._path(name))

    def remove_job(self, job: str) -> None:
        self._unwritten.pop(job, None)
        self._discard(f"{self._directory}/{job}")

    def _discard(self, path: str) -> None:
        """It is only moved aside here. Deleting a sweep's thousands of files can take seconds."""
        try:
            os.rename(path, aside := f"{self._directory}/{_DISCARDED}{secrets.token_hex(8)}")
        except OSError:  # A full disk may have no room for the new name.
            shutil.rmtree(path, ignore_errors=True)
        else:
            self._remover.submit(shutil.rmtree, aside, ignore_errors=True)

    def _write_rows(self) -> None:
        unwritten, self._unwritten = self._unwritten, {}
        for job, rows in unwritten.items():
            with suppress(OSError):
                os.makedirs(directory := f"{self._directory}/{job}", mode=0o700, exist_ok=True)
                with opened(f"{directory}/{_INDEX}", _APPENDING) as index:
                    # The newline comes first, so that a row which was cut short spoils no other.
                    os.write(index, "".join(f"\n{json.dumps(row)}" for row in rows).encode())

    def _path(self, name: LaunchName) -> str:
        return f"{self._directory}/{name.job}/{name.launch}"
