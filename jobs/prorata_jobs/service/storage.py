"""The queue on disk. Whoever asks while a write is under way shares the next one."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Iterator
from pathlib import Path

from prorata_core.errors import StorageError
from prorata_core.records import Record, RecordKey
from prorata_core.runtime import Clock
from prorata_core.store import FencedStore, RecordStore
from prorata_jobs.core import records
from prorata_jobs.core.model import Job
from prorata_jobs.core.queue import Changes, JobQueue
from prorata_jobs.service.archives import Archives

_log = logging.getLogger("prorata.jobs")

STORE_FILE = "jobs.db"
ARCHIVES_DIRECTORY = "working-dirs"


class Storage:
    def __init__(
        self,
        state_dir: Path,
        store: FencedStore | None = None,
        clock: Clock | None = None,
        task_suffix: str = "",
    ) -> None:
        """With a `store` of the caller's, only a job's working directory needs `state_dir`."""
        if store is None:
            store = RecordStore(state_dir / STORE_FILE, records.VERSION)
            (state_dir / ARCHIVES_DIRECTORY).mkdir(exist_ok=True, mode=0o700)
        self._store = store
        self.clock = clock or Clock()
        self.store_id = self._store.store_id
        # Tasks' ids differ with each start, since a restored store would make earlier ones again.
        self.queue = JobQueue(task_suffix or secrets.token_hex(2), self._load())
        unfinished = [job for job in self.queue.jobs.values() if job.result is None]
        digests = [job.working_dir for job in unfinished if job.working_dir]
        self.archives = Archives(state_dir / ARCHIVES_DIRECTORY, digests)
        self._writing = asyncio.Lock()
        self._unsaved = Changes()
        self._arriving: list[Job] = []
        self.failure = ""
        """Why the last write failed, if it did."""
        self._refusal = ""
        self._watchers: dict[Job, set[asyncio.Event]] = {}

    async def save(self) -> None:
        """Return once all that has happened so far is stored. A failed write is kept for later."""
        await asyncio.shield(self._save())

    async def add(self, job: Job) -> None:
        """Store a new job and then queue it, or do neither."""
        self._arriving.append(job)
        # The write that fails may be a later one than the job's.
        with contextlib.suppress(StorageError):
            await self.save()
        if job.id not in self.queue.jobs:
            raise StorageError(self._refusal)

    async def tend(self) -> str:
        """Store what could not be stored before. Returns what is wrong with the store, or ""."""
        await self._catch_up()
        warning = await asyncio.to_thread(self._store.tend)
        return self.failure or warning or ""

    @contextlib.contextmanager
    def watching(self, job: Job) -> Iterator[asyncio.Event]:
        """An event that is set whenever a change to the job has been stored, or cannot be."""
        event = asyncio.Event()
        events = self._watchers.setdefault(job, set())
        events.add(event)
        try:
            yield event
        finally:
            events.remove(event)
            if not events:
                del self._watchers[job]

    async def close(self) -> None:
        await self._catch_up()
        async with self._writing:
            self._store.close()

    async def _catch_up(self) -> None:
        if self.failure:
            with contextlib.suppress(StorageError):
                await self.save()

    def _load(self) -> dict[RecordKey, Record]:
        """A store that was put back has not counted the jobs that came after its backup."""
        stored = self._store.load()
        counted = stored.get(records.COUNTER_KEY, {}).get("last", 0)
        if counted > self._store.last_id:
            self._store.commit({}, last_id=counted)
        return stored | {records.COUNTER_KEY: {"last": self._store.last_id}}

    async def _save(self) -> None:
        async with self._writing:
            changes = self.queue.take_changes()
            self._unsaved.writes |= changes.writes
            self._unsaved.jobs |= changes.jobs
            ended = [job for job in self._unsaved.jobs if job.result]
            arriving, self._arriving = self._arriving, []
            new: records.Writes = {records.job_key(j): records.job_record(j) for j in arriving}
            try:
                if writes := self._unsaved.writes | new:
                    last_id = max((job.number for job in arriving), default=0)
                    await asyncio.to_thread(self._store.commit, writes, last_id=last_id)
            except StorageError as error:
                if not self.failure:
                    _log.error("%s; starting nothing until it can be written", error)
                self.failure = self._refusal = str(error)
                self._wake_watchers(changes)
                raise
            self.failure = ""
            saved, self._unsaved = self._unsaved, Changes()
            for job in arriving:
                self.queue.add(job)
            for job in ended:
                if job.working_dir:
                    self.archives.release(job.working_dir)
            self._wake_watchers(saved)

    def _wake_watchers(self, changes: Changes) -> None:
        for job in changes.jobs:
            for event in self._watchers.get(job, ()):
                event.set()
