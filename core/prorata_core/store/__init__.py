"""What must outlive a process: msgpack records in SQLite, PostgreSQL or memory."""

from prorata_core.store.interface import FencedStore, Store, Superseded
from prorata_core.store.memory import MemoryStore
from prorata_core.store.opening import open_store
from prorata_core.store.writer import RecordStore

__all__ = ["FencedStore", "MemoryStore", "RecordStore", "Store", "Superseded", "open_store"]
