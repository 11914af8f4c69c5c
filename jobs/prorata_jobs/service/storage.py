"""The queue on the runner: what it changes is stored, and then told to those who wait for it."""

import asyncio
import contextlib
import copy
import logging
import math
import secrets
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prorata_core import audit
from prorata_core.access import Principal
from prorata_core.errors import StorageError, Unavailable
from prorata_core.records import Record, RecordKey
from prorata_core.runtime import Clock, Runner, Writes
from prorata_core.runtime.audit_log import expire_audit_log, read_audit_log
from prorata_core.store import FencedStore, Superseded
from prorata_core.wire.principals_pb2 import AuditLog, AuditQuery
from prorata_jobs.core import records
from prorata_jobs.core.model import Job
from prorata_jobs.core.queue import JobQueue
from prorata_jobs.core.spec import dependencies_of
from prorata_jobs.service.archive_users import ArchiveUsers
from prorata_jobs.service.blobs import Blobs
from prorata_jobs.service.slices import JOBS_AT_A_TIME

_log = logging.getLogger("prorata.jobs")

# The alarm is on the steady clock, so only a step notices that the wall clock has been set.
_LONGEST_SLEEP_SECONDS = 30.0


@dataclass(slots=True)
class _Step:
    writes: Writes
    changed: dict[Job, None]
    ended: list[Job]
    dropped: list[Job]
    arriving: list[Job]
    answers: list[asyncio.Future[None]]


class Storage(Runner[_Step]):
    _store: FencedStore

    def __init__(
        self,
        store: FencedStore,
        working_dirs: Blobs,
        clock: Clock | None = None,
        task_suffix: str = "",
    ) -> None:
        super().__init__(store, clock or Clock(), _log)
        stored = self._load()
        # Tasks' ids differ with each start, since a restored store would make earlier ones again.
        self.queue = JobQueue(task_suffix or secrets.token_hex(2), stored, self.clock.now())
        self.kept_records = _of_kind(records.KEPT_KIND, stored)
        self.package_records = _of_kind(records.PACKAGE_KIND, stored)
        """Both are as they were at the start."""
        self._other_writes: Writes = {}
        packages = [record["digest"] for record in self.package_records.values()]
        self._archive_users = ArchiveUsers(working_dirs, self.queue.jobs.values(), packages)
        self.archives = self._archive_users.archives
        self.on_timer: Callable[[], None] = lambda: None
        """Called when the passing of time has changed the queue's orders."""
        self._arriving: list[Job] = []
        self._entering: deque[Job] = deque()
        """These are stored, and enter the queue a slice at a time."""
        self.audited = audit.DailyEntries()
        self._audit_entries: Writes = {}
        self._submissions: dict[Job, RecordKey] = {}
        """The entries of arriving jobs, which are taken back with a job that is refused."""
        self._answers: list[asyncio.Future[None]] = []
        self._dropped: list[Job] = []
        self._ended: list[Job] = []
        """Their working directories are kept until their ends are stored."""
        self._watchers: dict[Job, set[asyncio.Event]] = {}

    def now(self) -> float:
        """The wall clock, for the queue, which first hears of any step in it."""
        return self.read_clocks()[0]

    async def save(self) -> None:
        """Return once all that has happened so far is stored. A failed write is kept for later."""
        if self.stopped:
            raise Unavailable("the job queue is stopping")
        self._answers.append(answer := self.clock.loop.create_future())
        self.step()
        await answer

    async def save_change(self, what: str) -> None:
        """It is carried out even on a full disk, but is promised only once it is stored."""
        try:
            await self.save()
        except StorageError as error:
            raise StorageError(
                f"the {what} is under way, but a restart of the queue would forget it: {error}; "
                "repeat it once that is mended"
            ) from None

    async def add(self, *jobs: Job, caller: Principal | None = None) -> None:
        """Store new jobs in one commit and then queue them, or do neither."""
        self._arriving += jobs
        for job in jobs:
            self.queue.catalog.expect(job)
            self._archive_users.add(job)
            if caller:
                self._submissions[job] = self.audit(caller, "submit job", job)
        await self.save()
        while self.queue.catalog.is_expected(jobs[-1]):
            await asyncio.sleep(0)
            self._enter_some()

    def audit(self, caller: Principal, action: str, job: Job, detail: str = "") -> RecordKey:
        """Call it beside the change, with no `await` between, so that one commit holds both."""
        said = f"id={job.id} owner={job.owner} role={job.spec.role} {detail}".rstrip()
        unique = f"{job.number:012}-{secrets.token_hex(4)}"
        key, record = audit.entry(self.clock.now(), unique, caller, action, said)
        self._audit_entries[key] = record
        self.audited.count(caller, self.clock.now())
        return key

    def write(self, key: RecordKey, record: Record | None) -> None:
        """For a record that is not the core's. It goes with the next `save`."""
        self._other_writes[key] = record

    async def audit_log(self, query: AuditQuery) -> AuditLog:
        return await read_audit_log(self._store, query)

    async def expire_audit_log(self) -> None:
        await expire_audit_log(self._store, self.clock.now())

    async def tend(self) -> str:
        """Returns what is wrong with the store, or ""."""
        warning = await asyncio.to_thread(self._store.tend)
        if warning:
            self._archive_users.shrink_to(0)  # The disk is needed for the jobs that are to come.
        return str(self.failure or warning or "")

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
        await self.stop()
        await asyncio.to_thread(self._store.close)

    def halt(self) -> None:
        self._refuse_waiting(Unavailable("the job queue is stopping"))
        super().halt()

    def _load(self) -> dict[RecordKey, Record]:
        """A store that was put back has not counted the jobs that came after its backup."""
        stored = self._store.load()
        counted = stored.get(records.COUNTER_KEY, {}).get("last", 0)
        if counted > self._store.last_id:
            self._store.commit({}, last_id=counted)
        return stored | {records.COUNTER_KEY: {"last": self._store.last_id}}

    def _step_core(self, now: float, steady: float) -> tuple[_Step, float]:
        if self._wake_at() <= now:
            self.queue.advance(now)
            self.on_timer()
        changes = self.queue.take_changes()
        new: Writes = {records.job_key(job): records.job_record(job) for job in self._arriving}
        for job in changes.fired:
            self._archive_users.add(job)
        ended = [job for job in changes.jobs if job.result]
        step = _Step(
            changes.writes | new | self._other_writes | self._audit_entries,
            changes.jobs,
            ended,
            changes.dropped,
            self._arriving,
            self._answers,
        )
        self._arriving, self._answers, self._audit_entries = [], [], {}
        self._other_writes = {}
        longest = _LONGEST_SLEEP_SECONDS if self.queue.schedules else math.inf
        return step, min(max(self._wake_at() - now, 0), longest)

    def _wake_at(self) -> float:
        return math.inf if (wake := self.queue.next_wake()) is None else wake

    def _commit(self, writes: Writes) -> None:
        counter = writes.get(records.COUNTER_KEY) or {}
        try:
            self._store.commit(writes, last_id=counter.get("last", 0))
        except (TypeError, ValueError, OverflowError) as error:
            # The queue cannot start again by itself, so it must not get ahead of its store.
            raise StorageError(f"a job's record cannot be encoded: {error}") from error

    def _carry_out(self, step: _Step) -> None:
        # What became of the writes of a queue that has been replaced, only the next one knows.
        replaced = isinstance(self.failure, Superseded)
        _answer(step.answers, Unavailable(str(self.failure)) if replaced else self.failure)
        self._ended += step.ended
        self._dropped += step.dropped
        for job in step.arriving:
            entry = self._submissions.pop(job, None)
            if self.failure:
                self.queue.catalog.stop_expecting(job)
                if entry:
                    del self._unsaved[entry]
                del self._unsaved[records.job_key(job)]
                self._archive_users.remove(job)
            else:
                self._entering.append(job)
        if step.arriving:
            self._enter_some()
        for job in step.changed:
            for event in self._watchers.get(job, ()):
                event.set()
        if not self.failure:
            for job in self._ended:
                self._archive_users.ended(job)
            for job in self._dropped:
                self._archive_users.dropped(job)
            self._ended, self._dropped = [], []

    def _enter_some(self) -> None:
        for _ in range(min(len(self._entering), JOBS_AT_A_TIME)):
            job, wake_at = self._entering.popleft(), self._wake_at()
            self.queue.catalog.stop_expecting(job)
            self.queue.add(job, self.clock.now())
            if job.schedule or dependencies_of(job.spec) or self._wake_at() < wake_at:
                self.step_soon()  # It may be due before the next step, or have ended at once.

    def _on_clock_step(self, seconds: float, now: float, steady: float) -> None:
        self.queue.clock_stepped(seconds)

    def _on_bug(self, error: Exception) -> None:
        _log.error("failed in a step", exc_info=error)
        self._refuse_waiting(error)

    def _refuse_waiting(self, error: Exception) -> None:
        _answer(self._answers, error)
        for step in (*self._committing, *self._waiting):
            _answer(step.answers, error)


def _of_kind(kind: str, stored: dict[RecordKey, Record]) -> dict[RecordKey, Record]:
    return {key: record for key, record in stored.items() if key[0] == kind}


def _answer(answers: list[asyncio.Future[None]], error: Exception | None) -> None:
    for answer in answers:
        if answer.done():
            continue
        if error:
            answer.set_exception(copy.copy(error))  # or one traceback would grow with each raise
        else:
            answer.set_result(None)
