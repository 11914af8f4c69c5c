"""What every store offers, wherever it keeps its records."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from prorata_core.errors import StorageError
from prorata_core.records import Record, RecordKey


class Superseded(StorageError):
    """Another process has opened the store since this one did."""


class Store(ABC):
    """Records that outlive the process that writes them. Every failure is a `StorageError`."""

    blocks = False
    """Whether a commit waits for a disk or a network, and so belongs on another thread."""

    @abstractmethod
    def load(self) -> dict[RecordKey, Record]:
        """Every record, in the order in which they were first written."""

    @abstractmethod
    def commit(self, writes: Mapping[RecordKey, Record | None]) -> None:
        """Write all or nothing, before returning. None erases a record."""

    @abstractmethod
    def close(self) -> None: ...


class FencedStore(Store):
    """A store that knows each of its writers apart, and refuses all but the latest."""

    store_id: str
    epoch: int
    """Higher than that of any earlier writer, also if an older copy has been put back."""
    last_id: int
    """The highest that `commit` has been told of, also if an older copy has been put back."""

    @abstractmethod
    def commit(self, writes: Mapping[RecordKey, Record | None], *, last_id: int = 0) -> None:
        """`last_id` is the highest number that these writes give out, never to be used again."""

    def tend(self) -> str | None:
        """Call it now and then, for upkeep. Returns what an operator should be told."""
        return None

    def damaged(self, cause: str) -> StorageError:
        """The error for records that can be read and make no sense."""
        return StorageError(f"the store {self.store_id} is damaged ({cause})")
