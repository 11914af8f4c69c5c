"""What every store offers, wherever it keeps its records."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping

from prorata_core.errors import StorageError
from prorata_core.records import Record, RecordKey, Row, row_key

PAGE_ROWS = 1_000


class Superseded(StorageError):
    """Another process has opened the store since this one did."""


class Store(ABC):
    """Records that outlive the process that writes them. Every failure is a `StorageError`."""

    blocks = False
    """Whether a commit waits for a disk or a network, and so belongs on another thread."""

    @abstractmethod
    def load(self) -> dict[RecordKey, Record]:
        """Every record but the rows, in the order in which they were first written."""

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

    def rows(
        self,
        series: str,
        since: float = 0,
        until: float = math.inf,
        *,
        newest_first: bool = False,
        after: str = "",
    ) -> Iterator[Row]:
        """The rows from `since` to just before `until`, fetched a page at a time.

        `after` is the id of the last row that an earlier call gave, to go on from there.
        """
        (kind, low), (_, high) = row_key(series, since, ""), row_key(series, until, "")
        while True:
            if newest_first:
                page = self._page(kind, low, min(high, after or high), "", newest_first)
            else:
                page = self._page(kind, max(low, after), high, after, newest_first)
            yield from page
            if len(page) < PAGE_ROWS:
                return
            after = page[-1].id

    def expire_rows(self, series: str, before: float) -> None:
        """Erase the older rows, in commits so small that they hold up no other for long."""
        kind, high = row_key(series, before, "")
        while page := self._page(kind, "", high, "", False):
            self.commit({(kind, row.id): None for row in page})

    @abstractmethod
    def _page(self, kind: str, low: str, high: str, but: str, descending: bool) -> list[Row]:
        """The first `PAGE_ROWS` of those with `low <= id < high`, except for the id `but`."""

    def tend(self) -> str | None:
        """Call it now and then, for upkeep. Returns what an operator should be told."""
        return None

    def damaged(self, cause: str) -> StorageError:
        """The error for records that can be read and make no sense."""
        return StorageError(f"the store {self.store_id} is damaged ({cause})")
