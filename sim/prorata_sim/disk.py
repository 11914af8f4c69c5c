"""A record store in memory, which outlives the simulated process that writes it."""

from collections.abc import Mapping
from typing import Any

import msgpack

from prorata_core.records import Record, RecordKey


class Disk:
    def __init__(self) -> None:
        # Encoded as on a real disk, so that nothing is shared with the writer's memory.
        self._records: dict[RecordKey, bytes] = {}

    def commit(self, writes: Mapping[RecordKey, Mapping[str, Any] | None]) -> None:
        for key, record in writes.items():
            if record is None:
                self._records.pop(key, None)
            else:
                self._records[key] = msgpack.packb(record)

    def load(self) -> dict[RecordKey, Record]:
        return {
            key: msgpack.unpackb(body, strict_map_key=False) for key, body in self._records.items()
        }
