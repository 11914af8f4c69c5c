"""The packages that Ray's client has uploaded. Each principal has names of its own.

A job takes a copy of those that it names, so these are only a cache, which forgets when it is full.
"""

import asyncio
import io
import re
import zipfile

from prorata_core import limits
from prorata_core.errors import Invalid, NotFound, StorageError, quoted
from prorata_core.records import RecordKey
from prorata_core.retention import Retention
from prorata_jobs.core.records import PACKAGE_KIND
from prorata_jobs.service.storage import Storage

_NAME = re.compile(r"\w[\w.+!-]{0,200}\.(zip|whl)", re.ASCII)
# Charging each package this much bounds their number too.
_LEAST_BYTES = 64 << 10


class Packages:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._archives = storage.archives
        self._digests: dict[RecordKey, str] = {}
        self._kept = Retention[RecordKey]()
        stored = storage.package_records
        for key in sorted(stored, key=lambda key: stored[key]["uploaded_at"]):
            self._add(key, stored[key]["owner"], stored[key]["digest"])
            if not self._archives.size(self._digests[key]):
                self._forget(key)

    def find(self, owner: str, name: str) -> int:
        """Its size. A package that is looked for is about to be used, so it becomes the newest."""
        if (key := _key(owner, name)) not in self._digests:
            raise _missing(owner, name)
        self._kept.discard(key)
        self._add(key, owner, self._digests[key])
        return self._archives.size(self._digests[key])

    def read(self, owner: str, name: str) -> bytes:
        self.find(owner, name)
        try:
            return self._archives.read(self._digests[_key(owner, name)])
        except OSError:
            self._forget(_key(owner, name))
            raise _missing(owner, name) from None

    async def put(self, owner: str, name: str, data: bytes) -> None:
        """Return once it is stored."""
        if not _NAME.fullmatch(name):
            raise Invalid(f"{quoted(name)} cannot be a package; give a directory, a zip or a wheel")
        await asyncio.to_thread(_check_archive, name, data)
        digest, key = await self._archives.keep(data, owner), _key(owner, name)
        try:
            record = {"owner": owner, "digest": digest, "uploaded_at": self._storage.now()}
            if key in self._digests:
                self._forget(key)
            self._archives.retain(digest, None)
            self._add(key, owner, digest)
            self._storage.write(key, record)
        finally:
            self._archives.release(digest, owner)
        for oldest in self._kept.trim(limits.RAY_PACKAGES_BYTES):
            self._forget(oldest)
        try:
            await self._storage.save()
        except StorageError:
            if key in self._digests:
                self._forget(key)
            raise

    def _add(self, key: RecordKey, owner: str, digest: str) -> None:
        self._digests[key] = digest
        self._kept.put(key, max(self._archives.size(digest), _LEAST_BYTES), owner)

    def _forget(self, key: RecordKey) -> None:
        self._kept.discard(key)
        self._storage.write(key, None)
        self._archives.release(self._digests.pop(key), None)


def _key(owner: str, name: str) -> RecordKey:
    return PACKAGE_KIND, f"{owner} {name}"


def _missing(owner: str, name: str) -> NotFound:
    return NotFound(f"{owner} has no package {quoted(name)}; submit again, which uploads it")


def _check_archive(name: str, data: bytes) -> None:
    try:
        zipfile.ZipFile(io.BytesIO(data)).close()
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        raise Invalid(f"{quoted(name)} is not a zip archive; make it again") from None
