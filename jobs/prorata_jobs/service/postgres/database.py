"""The queue's connections for bulk, apart from its store's so that they hold up no commit."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from prorata_core.store.postgres.session import Connection, Session
from prorata_core.store.postgres.writer import PostgresStore

T = TypeVar("T")

_CLOSING_SECONDS = 5.0


class Database:
    """Writes are made in the order in which they are asked for, and only while `store` is ours."""

    def __init__(self, store: PostgresStore) -> None:
        self.reading = Session(store.url)
        self._store = store
        self._writing = Session(store.url)
        self._thread = ThreadPoolExecutor(1)

    def write(self, work: Callable[[Connection], T]) -> Future[T]:
        """`work` is one transaction, and must be safe to repeat."""

        def fenced(db: Connection) -> T:
            with db.transaction():
                self._store.check(db)
                return work(db)

        return self._thread.submit(self._writing.run, fenced)

    async def close(self) -> None:
        last = asyncio.wrap_future(self._thread.submit(lambda: None))
        await asyncio.wait([last], timeout=_CLOSING_SECONDS)
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._writing.close()
        self.reading.close()
