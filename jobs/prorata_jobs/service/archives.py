"""The working directories of jobs. However many jobs share one, it is kept once."""

import hashlib
import io
import zipfile
from collections import Counter
from collections.abc import Iterable

from prorata_core import limits
from prorata_core.errors import Invalid, OverLimit, StorageError
from prorata_jobs.service.blobs import Blobs
from prorata_sdk.jobs.working_dir import MOST_BYTES, too_large


class Archives:
    def __init__(self, blobs: Blobs, in_use: Iterable[str]) -> None:
        """`in_use` has a digest for each job that has one. All else is deleted."""
        self._blobs = blobs
        self._users = Counter(in_use)
        self._sizes: dict[str, int] = {}
        self.dispensable_bytes = 0
        """What is kept for finished jobs has a limit of its own."""
        self._last_read = "", b""
        """A job's replicas are launched one after another, and share one reading and check."""
        for digest, size in blobs.sizes().items():
            if digest in self._users:
                self._sizes[digest] = size
            else:
                blobs.remove(digest)
        self._total_bytes = sum(self._sizes.values())

    async def keep(self, data: bytes) -> str:
        """Returns its digest, once it is stored. It stays until as many calls of `release`."""
        if len(data) > MOST_BYTES:
            raise too_large()
        if not zipfile.is_zipfile(io.BytesIO(data)):
            raise Invalid("the working directory is not a zip archive")
        digest = digest_of(data)
        growth = len(data) - self.size(digest)
        if self._total_bytes + growth - self.dispensable_bytes > limits.WORKING_DIRS_BYTES:
            raise OverLimit(
                f"unfinished jobs have {limits.WORKING_DIRS_BYTES >> 30} GiB of working "
                "directories; wait for some to end"
            )
        self.retain(digest)
        self._total_bytes += growth
        self._sizes[digest] = len(data)
        try:
            await self._blobs.write(digest, data)
        except StorageError:
            self.release(digest)
            raise
        return digest

    def read(self, digest: str) -> bytes:
        """Raises `OSError` if it is missing, or no longer what was submitted."""
        if self._last_read[0] != digest:
            if digest_of(data := self._blobs.read(digest)) != digest:
                raise OSError(f"{self._blobs.name_of(digest)} is damaged; submit the job again")
            self._last_read = digest, data
        return self._last_read[1]

    def size(self, digest: str) -> int:
        """0 if it is not there."""
        return self._sizes.get(digest, 0)

    def retain(self, digest: str) -> None:
        self._users[digest] += 1

    def release(self, digest: str) -> None:
        self._users[digest] -= 1
        if self._users[digest] <= 0:
            del self._users[digest]
            self._total_bytes -= self._sizes.pop(digest, 0)
            self._last_read = "", b""
            self._blobs.remove(digest)


def digest_of(data: bytes) -> str:
    """The name under which an archive is kept."""
    return hashlib.sha256(data).hexdigest()
