"""A store in memory, which outlives the simulated process that writes it."""

from collections.abc import Mapping

import msgpack

from prorata_core.records import Record, RecordKey, Row, is_row
from prorata_core.store.interface import PAGE_ROWS, FencedStore


class MemoryStore(FencedStore):
    def __init__(self, store_id: str = "sim") -> None:
        self.store_id, self.epoch, self.last_id = store_id, 0, 0
        # Encoded as on a real disk, so that nothing is shared with the writer's memory.
        self._bodies: dict[RecordKey, bytes] = {}

    def load(self) -> dict[RecordKey, Record]:
        return {key: self._read(key) for key in self._bodies if not is_row(key)}

    def commit(self, writes: Mapping[RecordKey, Record | None], *, last_id: int = 0) -> None:
        self._bodies |= {key: msgpack.packb(record) for key, record in writes.items()}
        for key, record in writes.items():
            if record is None:
                del self._bodies[key]
        self.last_id = max(self.last_id, last_id)

    def close(self) -> None:
        """The records stay, for the next process."""

    def _page(self, kind: str, low: str, high: str, but: str, descending: bool) -> list[Row]:
        ids = [i for k, i in self._bodies if k == kind and low <= i < high and i != but]
        return [Row(i, self._read((kind, i))) for i in sorted(ids, reverse=descending)[:PAGE_ROWS]]

    def _read(self, key: RecordKey) -> Record:
        return dict(msgpack.unpackb(self._bodies[key], strict_map_key=False))
