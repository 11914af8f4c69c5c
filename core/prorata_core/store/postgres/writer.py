"""A store in PostgreSQL that is open, for one writer at a time."""

import threading
from collections.abc import Callable, Mapping
from typing import TypeVar

import msgpack

from prorata_core.errors import Conflict, StorageError
from prorata_core.records import Record, RecordKey, Row
from prorata_core.store import faults
from prorata_core.store.file import Contents
from prorata_core.store.interface import FencedStore, Superseded
from prorata_core.store.postgres import records, tables
from prorata_core.store.postgres.session import Connection, Session
from prorata_core.store_url import StoreUrl

T = TypeVar("T")

_RETRY_SECONDS = 0.2


class PostgresStore(FencedStore):
    """An advisory lock keeps a second writer out, and the epoch fences out one that has lost it.

    It may be used from any thread, and outlasts a restart of the server.
    """

    blocks = True

    def __init__(self, url: StoreUrl, name: str, version: int, term: int | None = None) -> None:
        """With the `term` of the leader, it evicts any writer that is there."""
        self.url = url
        self._place = tables.Place(url, name)
        self._version = version
        self._term = term
        self._backend_pid: int | None = None
        self._commits = 0
        self._committing = threading.Lock()
        self._session = Session(url, self._on_connect)
        # A long report must not hold up commits.
        self._reading = Session(url)
        self._session.run(lambda _: None)

    def load(self) -> dict[RecordKey, Record]:
        return self._decoded(self._run(lambda db: records.read(db, self._place.stem)))

    def commit(self, writes: Mapping[RecordKey, Record | None], *, last_id: int = 0) -> None:
        """If the answer to COMMIT is lost, this waits until the server can say what it did."""
        bodies = {
            k: r if r is None else msgpack.packb([self._version, r]) for k, r in writes.items()
        }
        in_doubt = False

        def write(db: Connection) -> None:
            nonlocal in_doubt
            # A new connection has the lock only after the old has ended, so this count is final.
            if in_doubt and self._checked_counts(db).commits > self._commits:
                return
            in_doubt = False
            with db.transaction():
                self._count_commit(db, last_id)
                records.write(db, self._place.stem, bodies)
                in_doubt = True

        with self._committing:
            while True:
                try:
                    self._run(write)
                    break
                except StorageError as error:
                    if isinstance(error, Superseded) or not in_doubt:
                        raise
                if self._session.closed.wait(_RETRY_SECONDS):
                    raise Superseded(f"{self._place} was closed during a commit")
            self._commits += 1
            self.last_id = max(self.last_id, last_id)

    def check(self, db: Connection) -> None:
        """Fence work that is done on another connection."""
        self._checked_counts(db)

    def tend(self) -> str | None:
        """Regain the connection and its lock."""
        try:
            self._run(self.check)
        except StorageError as error:
            return str(error)
        return None

    def close(self) -> None:
        self._session.close()
        self._reading.close()

    def damaged(self, cause: str) -> StorageError:
        return faults.damaged(self._place, cause)

    def _page(self, kind: str, low: str, high: str, but: str, descending: bool) -> list[Row]:
        which = self._place.stem, kind, low, high, but, descending
        page = self._decoded(self._reading.run(lambda db: records.page(db, *which)))
        return [Row(key[1], record) for key, record in page.items()]

    def _decoded(self, bodies: records.Bodies) -> dict[RecordKey, Record]:
        return Contents(bodies=bodies).records(self._place, self._version)

    def _run(self, work: Callable[[Connection], T]) -> T:
        try:
            return self._session.run(work)
        except Conflict as error:
            raise StorageError(str(error)) from None

    def _on_connect(self, db: Connection) -> None:
        if self._backend_pid is None:
            self._take_over(db)
        else:
            self.check(db)
            # The server may not have noticed that the last connection is dead.
            tables.evict(db, self._place.stem, pid=self._backend_pid)
            tables.lock(db, self._place)
        self._backend_pid = db.info.backend_pid

    def _take_over(self, db: Connection) -> None:
        name = self._place.stem
        if not tables.exist(db, self.url):
            raise faults.unusable(self._place, "is missing")
        tables.evict(db, name, term=self._term)
        tables.lock(db, self._place)
        leading = db.execute("SELECT term FROM prorata_leader").fetchone()
        if self._term is not None and leading != (self._term,):
            raise Superseded(f"a later leader has {self._place}")
        records.next_epoch(db, name)
        if (counts := records.counts(db, name)) is None:
            raise faults.unusable(self._place, "is missing")
        self.store_id, self.epoch, self.last_id, self._commits, _ = counts

    def _count_commit(self, db: Connection, last_id: int) -> None:
        counted = db.execute(
            "UPDATE prorata_stores SET commits = commits + 1, last_id = greatest(last_id, %s) "
            "WHERE name = %s AND store_id = %s AND epoch = %s AND commits = %s",
            (last_id, self._place.stem, self.store_id, self.epoch, self._commits),
        )
        if not counted.rowcount:
            self.check(db)
            raise self._taken_over()

    def _checked_counts(self, db: Connection) -> records.Counts:
        mine = self.epoch, self._commits
        counts = records.counts(db, self._place.stem)
        if counts is None or counts.store_id != self.store_id or counts.epoch > self.epoch:
            raise self._taken_over()
        if (counts.epoch, counts.commits) < mine:
            raise Superseded(
                f"{self._place} has lost its latest commits, as after a turn to a replica that "
                "lagged; start again from what it has with `prorata up`"
            )
        return counts

    def _taken_over(self) -> Superseded:
        return Superseded(f"another process has taken over {self._place}")
