"""What must outlive a process: versioned, checksummed msgpack records in SQLite."""

from prorata_core.store.writer import RecordStore, Superseded

__all__ = ["RecordStore", "Superseded"]
