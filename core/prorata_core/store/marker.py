"""What a home knows of a store, kept outside the stores' directory.

By it a store that is lost is told from one that never was, and another home's from its own. It
also remembers how far the store had counted, for when an earlier copy is put back.
"""

from __future__ import annotations

import os
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

from prorata_core.disk import opened, replacing
from prorata_core.errors import StorageError
from prorata_core.store.faults import unusable

# Of one size, so that it can be written over on a full disk.
_FIELDS = struct.Struct("<32sQQ")


@dataclass(frozen=True, slots=True)
class StoreMarker:
    store_id: str
    epoch: int = 0
    last_id: int = 0
    """The highest number that the store's owner has given out."""

    @staticmethod
    def path_for(store: Path) -> Path:
        return store.parent.with_name(f"{store.parent.name}-witness") / store.stem

    @staticmethod
    def of(store: Path) -> StoreMarker | None:
        path = StoreMarker.path_for(store)
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            return None
        fields = data[: _FIELDS.size]
        if len(fields) < _FIELDS.size or data != _with_checksum(fields):
            raise StorageError(f"{path} is damaged; remove it, and it is made again from {store}")
        store_id, epoch, last_id = _FIELDS.unpack(fields)
        return StoreMarker(store_id.decode(), epoch, last_id)

    def at_least(self, other: StoreMarker) -> StoreMarker:
        epoch, last_id = max(self.epoch, other.epoch), max(self.last_id, other.last_id)
        return StoreMarker(self.store_id, epoch, last_id)

    def check(self, store: Path, store_id: str | None) -> None:
        """`store_id` is that of the file that is there, if one is."""
        if store_id is None:
            raise unusable(store, "is missing")
        if store_id != self.store_id:
            raise StorageError(
                f"{store} is not the store that this home had; put back a backup with "
                f"`prorata restore FILE`, or accept this one by removing {self.path_for(store)}"
            )

    def create(self, store: Path) -> None:
        path = self.path_for(store)
        path.parent.mkdir(exist_ok=True, mode=0o700)
        with replacing(path) as file:
            file.write(self._packed())

    def update(self, store: Path) -> None:
        """In place, and with no wait for the disk: the store itself has the same counts."""
        with opened(self.path_for(store), os.O_WRONLY) as descriptor:
            os.write(descriptor, self._packed())

    def _packed(self) -> bytes:
        return _with_checksum(_FIELDS.pack(self.store_id.encode(), self.epoch, self.last_id))


def _with_checksum(fields: bytes) -> bytes:
    return fields + zlib.crc32(fields).to_bytes(4)
