"""Working directories and pieces of kept files, each under its digest. By default, in files."""

import asyncio
from pathlib import Path
from typing import Protocol

from prorata_core.disk import replacing, sync_directory
from prorata_core.errors import StorageError


class Blobs(Protocol):
    def sizes(self) -> dict[str, int]: ...

    async def write(self, digest: str, data: bytes) -> None:
        """Return once it would outlast a crash, or raise a `StorageError`."""

    def read(self, digest: str) -> bytes:
        """`OSError` means that it is lost, and `StorageError` that it cannot be had just now."""

    def remove(self, digest: str) -> None:
        """What cannot be removed now is at the next start."""

    def name_of(self, digest: str) -> str:
        """How a message names it."""


class FileBlobs:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def sizes(self) -> dict[str, int]:
        return {path.name: path.stat().st_size for path in self._directory.glob("*")}

    async def write(self, digest: str, data: bytes) -> None:
        try:
            await asyncio.to_thread(self._write, self._directory / digest, data)
        except OSError as error:
            raise StorageError(
                f"cannot write to {self._directory} ({error.strerror}); check its free space"
            ) from None

    def read(self, digest: str) -> bytes:
        return (self._directory / digest).read_bytes()

    def remove(self, digest: str) -> None:
        (self._directory / digest).unlink(missing_ok=True)

    def name_of(self, digest: str) -> str:
        return str(self._directory / digest)

    def _write(self, path: Path, data: bytes) -> None:
        """A copy that is there already is kept, unless it has been damaged."""
        if path.exists() and path.read_bytes() == data:
            sync_directory(self._directory)  # Another submission may be about to.
            return
        with replacing(path) as file:
            file.write(data)
