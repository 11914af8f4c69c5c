"""The working directories of unfinished jobs. However many jobs share one, it is kept once."""

import asyncio
import hashlib
import io
import zipfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from prorata_core import limits
from prorata_core.disk import replacing, sync_directory
from prorata_core.errors import Invalid, OverLimit, StorageError
from prorata_sdk.jobs.working_dir import MOST_BYTES, too_large


class Archives:
    def __init__(self, directory: Path, in_use: Iterable[str]) -> None:
        """`in_use` has a digest for each job that has one. All else is deleted."""
        self._directory = directory
        self._users = Counter(in_use)
        self._sizes: dict[str, int] = {}
        self._last_read = "", b""
        """A job's replicas are launched one after another, and share one reading and check."""
        for path in directory.glob("*"):
            if path.name in self._users:
                self._sizes[path.name] = path.stat().st_size
            else:
                path.unlink()

    async def keep(self, data: bytes) -> str:
        """Returns its digest, once it is on disk. It stays until as many calls of `release`."""
        if len(data) > MOST_BYTES:
            raise too_large()
        if not zipfile.is_zipfile(io.BytesIO(data)):
            raise Invalid("the working directory is not a zip archive")
        digest = digest_of(data)
        if sum((self._sizes | {digest: len(data)}).values()) > limits.WORKING_DIRS_BYTES:
            raise OverLimit(
                f"unfinished jobs have {limits.WORKING_DIRS_BYTES >> 30} GiB of working "
                "directories; wait for some to end"
            )
        self._users[digest] += 1
        self._sizes[digest] = len(data)
        try:
            await asyncio.to_thread(self._write, digest, data)
        except OSError as error:
            self.release(digest)
            raise StorageError(
                f"cannot write to {self._directory} ({error.strerror}); check its free space"
            ) from None
        return digest

    def read(self, digest: str) -> bytes:
        """Raises `OSError` if it is missing, or no longer what was submitted."""
        if self._last_read[0] != digest:
            path = self._directory / digest
            if digest_of(data := path.read_bytes()) != digest:
                raise OSError(f"{path} is damaged; submit the job again")
            self._last_read = digest, data
        return self._last_read[1]

    def release(self, digest: str) -> None:
        self._users[digest] -= 1
        if self._users[digest] <= 0:
            del self._users[digest]
            self._sizes.pop(digest, None)
            self._last_read = "", b""
            (self._directory / digest).unlink(missing_ok=True)

    def _write(self, digest: str, data: bytes) -> None:
        """A copy that is there already is kept, unless it has been damaged."""
        path = self._directory / digest
        if path.exists() and path.read_bytes() == data:
            sync_directory(self._directory)  # Another submission may be about to.
            return
        with replacing(path) as file:
            file.write(data)


def digest_of(data: bytes) -> str:
    """The name under which an archive is kept."""
    return hashlib.sha256(data).hexdigest()
