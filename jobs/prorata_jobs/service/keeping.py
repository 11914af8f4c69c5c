"""The three things that the queue keeps, opened together: in files, or in PostgreSQL."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from prorata_core.store import FencedStore, RecordStore
from prorata_core.store_url import StoreUrl
from prorata_jobs.core import records
from prorata_jobs.service.blobs import Blobs, FileBlobs
from prorata_jobs.service.logs.store import FileLogs, LogStore

STORE_FILE = "jobs.db"
ARCHIVES_DIRECTORY = "working-dirs"


@dataclass(frozen=True, slots=True)
class Kept:
    store: FencedStore
    working_dirs: Blobs
    logs: LogStore


@asynccontextmanager
async def in_files(state_dir: Path, archive_dir: Path) -> AsyncIterator[Kept]:
    store = RecordStore(state_dir / STORE_FILE, records.VERSION)
    try:
        (working_dirs := state_dir / ARCHIVES_DIRECTORY).mkdir(exist_ok=True, mode=0o700)
        yield Kept(store, FileBlobs(working_dirs), FileLogs(archive_dir / store.store_id))
    finally:
        store.close()


@asynccontextmanager
async def in_postgres(url: StoreUrl, term: int | None) -> AsyncIterator[Kept]:
    """`term` is that of the leader whose queue this is."""
    # psycopg is an extra, and the first of these says so if it is missing.
    from prorata_core.store.postgres.writer import PostgresStore
    from prorata_jobs.service.postgres.blobs import PostgresBlobs
    from prorata_jobs.service.postgres.database import Database
    from prorata_jobs.service.postgres.logs import PostgresLogs

    async with AsyncExitStack() as stack:
        store = PostgresStore(url, Path(STORE_FILE).stem, records.VERSION, term)
        stack.callback(store.close)
        # A long read of output must not hold up a launch.
        for_dirs, for_logs = Database(store), Database(store)
        stack.push_async_callback(for_dirs.close)
        stack.push_async_callback(for_logs.close)
        yield Kept(store, PostgresBlobs(for_dirs), await asyncio.to_thread(PostgresLogs, for_logs))
