"""The working directories of jobs. However many jobs share one, it is kept once."""

import hashlib
import io
import zipfile
from collections import Counter
from collections.abc import Collection

from prorata_core import limits
from prorata_core.errors import Invalid, StorageError
from prorata_core.parts import Parts, SharedItems
from prorata_core.units import format_size
from prorata_jobs.service.blobs import Blobs
from prorata_sdk.jobs.working_dir import MOST_BYTES, too_large


class Archives:
    def __init__(self, blobs: Blobs, in_use: Collection[tuple[str, str | None]]) -> None:
        """`in_use` has a digest and an owner for each job that has one. All else is deleted."""
        self._blobs = blobs
        self._users = Counter[str]()
        self._sizes: dict[str, int] = {}
        self._needed = SharedItems(
            Parts("working directories", "wait for some jobs to end", format_size)
        )
        self._last_read = "", b""
        """A job's replicas are launched one after another, and share one reading and check."""
        used = {digest for digest, _ in in_use}
        for digest, size in blobs.sizes().items():
            if digest in used:
                self._sizes[digest] = size
            else:
                blobs.remove(digest)
        for digest, owner in in_use:
            self.retain(digest, owner)

    async def keep(self, data: bytes, owner: str) -> str:
        """Returns its digest, once it is stored. It stays until as many calls of `release`."""
        if len(data) > MOST_BYTES:
            raise too_large()
        if not zipfile.is_zipfile(io.BytesIO(data)):
            raise Invalid("the working directory is not a zip archive")
        digest = digest_of(data)
        if digest not in self._needed:
            self._needed.parts.check(owner, len(data), limits.WORKING_DIRS_BYTES)
        self._sizes[digest] = len(data)
        self.retain(digest, owner)
        try:
            await self._blobs.write(digest, data)
        except StorageError:
            self.release(digest, owner)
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

    def retain(self, digest: str, owner: str | None) -> None:
        """What is kept for finished jobs has a limit of its own, and here it has no owner."""
        self._users[digest] += 1
        if owner is not None:
            self._needed.use(digest, owner, self.size(digest))

    def release(self, digest: str, owner: str | None) -> None:
        if owner is not None:
            self._needed.release(digest, owner)
        self._users[digest] -= 1
        if self._users[digest] <= 0:
            del self._users[digest]
            self._sizes.pop(digest, None)
            self._last_read = "", b""
            self._blobs.remove(digest)


def digest_of(data: bytes) -> str:
    """The name under which an archive is kept."""
    return hashlib.sha256(data).hexdigest()
