"""The things that the queue keeps, opened together: in files, or in PostgreSQL."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path

from prorata_core.store import FencedStore, RecordStore
from prorata_core.store_url import StoreUrl
from prorata_jobs.core import records
from prorata_jobs.service.blobs import Blobs, FileBlobs
from prorata_jobs.service.logs.store import FileLogs, LogStore

STORE_FILE = "jobs.db"
ARCHIVES_DIRECTORY = "working-dirs"
FILES_DIRECTORY = "kept-files"


@dataclass(frozen=True, slots=True)
class Kept:
    store: FencedStore
    working_dirs: Blobs
    logs: LogStore
    files: Blobs


@asynccontextmanager
async def in_files(state_dir: Path, archive_dir: Path) -> AsyncIterator[Kept]:
    store = RecordStore(state_dir / STORE_FILE, records.VERSION)
    try:
        (working_dirs := state_dir / ARCHIVES_DIRECTORY).mkdir(exist_ok=True, mode=0o700)
        (files := state_dir / FILES_DIRECTORY).mkdir(exist_ok=True, mode=0o700)
        with closing(FileLogs(archive_dir / store.store_id)) as logs:
            yield Kept(store, FileBlobs(working_dirs), logs, FileBlobs(files))
    finally:
        store.close()


@asynccontextmanager
async def in_postgres(url: StoreUrl, term: int | None) -> AsyncIterator[Kept]:
    """`term` is that of the leader whose queue this is."""
    # psycopg is an extra, and the first of these says so if it is missing.
    from prorata_core.store.postgres.writer import PostgresStore
    from prorata_jobs.service.postgres.blobs import KEPT_FILES, PostgresBlobs
    from prorata_jobs.service.postgres.database import Database
    from prorata_jobs.service.postgres.logs import PostgresLogs

    async with AsyncExitStack() as stack:
        store = PostgresStore(url, Path(STORE_FILE).stem, records.VERSION, term)
        stack.callback(store.close)
        # A long read of output must not hold up a launch.
        for_dirs, for_logs, for_files = databases = [Database(store) for _ in range(3)]
        for database in databases:
            stack.push_async_callback(database.close)
        logs = await asyncio.to_thread(PostgresLogs, for_logs)
        yield Kept(store, PostgresBlobs(for_dirs), logs, PostgresBlobs(for_files, KEPT_FILES))
