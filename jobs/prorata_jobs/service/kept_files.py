"""Replicas' outputs and checkpoints. Each archive is pieces in a `Blobs`, and a record of them.

The record is written last, so an archive is there whole or not at all, and an upload that fails
leaves the one before it.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from prorata_core.errors import NotFound, OverLimit, StorageError, Unavailable
from prorata_core.parts import Parts
from prorata_core.records import RecordKey
from prorata_core.retention import Retention
from prorata_core.settings.logs import LogSettings
from prorata_core.units import format_duration, format_size
from prorata_core.wire import jobs_pb2
from prorata_core.wire.replicas_pb2 import Piece
from prorata_jobs.core import records
from prorata_jobs.core.model import Job
from prorata_jobs.service.archives import digest_of
from prorata_jobs.service.blobs import Blobs
from prorata_jobs.service.storage import Storage

Kept = jobs_pb2.Job.Kept

_PROBLEM_LENGTH = 500


class Slot(NamedTuple):
    """Each replica has one archive of each kind."""

    rank: int
    kind: Kept.Kind.ValueType


@dataclass(slots=True)
class _Archive:
    attempt: int = 0
    kept_at: float = 0.0
    size: int = 0
    pieces: list[str] = field(default_factory=list)
    problem: str = ""


class KeptFiles:
    def __init__(self, storage: Storage, blobs: Blobs, settings: LogSettings) -> None:
        self._storage = storage
        self._blobs = blobs
        self._settings = settings
        self._archives: dict[Job, dict[Slot, _Archive]] = {}
        self._uploads: dict[tuple[Job, Slot], _Archive] = {}
        self._users = Counter[str]()
        """How many archives, uploads and readers have each piece."""
        self._unfinished = Parts("kept files", "keep less, or use a volume", format_size)
        self._ended: set[Job] = set()
        """The jobs whose archives no longer count among those."""
        self._finished = Retention[Job]()
        """Those of them that still have files."""
        self._tending = asyncio.Lock()
        self.store_problem = ""
        """While the store is short of room or failing, no upload is taken."""

    async def load(self) -> None:
        """Pieces that no record names are deleted."""
        present = await asyncio.to_thread(self._blobs.sizes)
        for key, record in self._storage.kept_records.items():
            job_id, rank, kind = key[1].split("/")
            if (job := self._storage.queue.jobs.get(job_id)) is None:
                self._storage.write(key, None)
                continue
            archive = _Archive(**record)
            if not all(digest in present for digest in archive.pieces):
                archive = _Archive(problem="its files are gone from the store; backups lack them")
            archive.pieces = list(archive.pieces)
            self._archives.setdefault(job, {})[Slot(int(rank), Kept.Kind.Value(kind))] = archive
            self._users.update(archive.pieces)
            self._unfinished.add(job.owner, archive.size)
        for digest in present.keys() - self._users.keys():
            self._blobs.remove(digest)

    def of(self, job: Job, rank: int | None = None) -> list[Kept]:
        return [
            Kept(
                kind=slot.kind,
                rank=slot.rank,
                attempt=archive.attempt or None,
                kept_at=archive.kept_at or None,
                size=archive.size or None,
                problem=archive.problem or None,
            )
            for slot, archive in sorted(self._archives.get(job, {}).items())
            if rank in (None, slot.rank)
        ]

    async def take(self, job: Job, slot: Slot, attempt: int, piece: Piece) -> None:
        """One step of an upload, for a launch that is live."""
        if piece.problem:
            self._abandon(job, slot)
            await self._note(job, slot, f"attempt {attempt}: {piece.problem[:_PROBLEM_LENGTH]}")
            return
        if self._unfinished.total + piece.expected_bytes > self._settings.files_total_bytes // 2:
            await self.tend()  # Room may be short, and jobs that have just ended no longer count.
        if not piece.offset:
            self._abandon(job, slot)
            self._uploads[job, slot] = _Archive(attempt)
        upload = self._uploads.get((job, slot))
        if upload is None or (upload.attempt, upload.size) != (attempt, piece.offset):
            raise Unavailable("the upload was interrupted, and must begin again")
        try:
            self._check_room(job, upload, max(piece.expected_bytes, len(piece.data)))
            if piece.data:
                await self._add(job, upload, piece.data)
        except BaseException:
            if self._uploads.get((job, slot)) is upload:
                self._abandon(job, slot)
            raise
        if piece.last and self._uploads.get((job, slot)) is upload:
            upload.kept_at = self._storage.now()
            await self._replace(job, {slot: self._uploads.pop((job, slot))})

    async def read(self, job: Job, slot: Slot) -> AsyncIterator[bytes]:
        """A later upload does not disturb it."""
        archive = self._archives.get(job, {}).get(slot, _Archive())
        if not archive.pieces:
            what = "outputs" if slot.kind == Kept.OUTPUTS else "checkpoint"
            why = f" ({archive.problem})" if archive.problem else ""
            raise NotFound(f"replica {slot.rank} of job {job.id} has no kept {what}{why}")
        self._users.update(pieces := list(archive.pieces))
        try:
            for digest in pieces:
                yield await asyncio.to_thread(self._read, digest)
        finally:
            self._release(pieces)

    async def tend(self) -> None:
        """Call it now and then. Only the files of jobs that have ended are ever dropped."""
        async with self._tending:
            await self._tend()

    async def _tend(self) -> None:
        settings = self._settings
        for job, slot in [key for key in self._uploads if key[0].result]:
            self._abandon(job, slot)
        ended = [job for job in self._archives if job.result and job not in self._ended]
        for job in sorted(ended, key=lambda job: job.ended_at or 0):
            await self._retire(job)
        for job in list(self._ended):
            if job.id not in self._storage.queue.jobs:
                await self._drop(job, None)
            elif (job.ended_at or 0) + settings.keep_for < self._storage.now():
                await self._drop(
                    job, f"they were dropped after {format_duration(settings.keep_for)}"
                )
        while self._finished.total > settings.files_total_bytes:
            await self._drop(self._finished.pop_victim(), "they were dropped to make room")

    def _check_room(self, job: Job, upload: _Archive, more_bytes: int) -> None:
        if self.store_problem and more_bytes:
            raise StorageError(self.store_problem)
        if upload.size + more_bytes > (most := self._settings.files_bytes):
            raise OverLimit(f"they pass logs.files_size, {format_size(most)}; use a volume")
        self._unfinished.check(job.owner, more_bytes, self._settings.files_total_bytes)

    async def _add(self, job: Job, upload: _Archive, data: bytes) -> None:
        digest = digest_of(data)
        upload.pieces.append(digest)
        upload.size += len(data)
        self._users[digest] += 1
        self._unfinished.add(job.owner, len(data))
        await self._blobs.write(digest, data)

    def _read(self, digest: str) -> bytes:
        try:
            if digest_of(data := self._blobs.read(digest)) == digest:
                return data
        except OSError as error:
            raise StorageError(f"a kept file cannot be read: {error}") from None
        raise StorageError(f"{self._blobs.name_of(digest)} is damaged")

    async def _note(self, job: Job, slot: Slot, problem: str) -> None:
        """An earlier checkpoint is better than none. Earlier outputs would pass for these."""
        earlier = self._archives.get(job, {}).get(slot)
        if earlier and slot.kind == Kept.CHECKPOINT:
            earlier.problem = problem
            self._storage.write(_key(job, slot), asdict(earlier))
            await self._storage.save()
        else:
            await self._replace(job, {slot: _Archive(problem=problem)})

    async def _replace(self, job: Job, new: Mapping[Slot, _Archive | None]) -> None:
        """The old pieces stay until the change is stored, or else until the next start."""
        archives, freed = self._archives.setdefault(job, {}), []
        for slot, archive in new.items():
            old = archives.pop(slot, _Archive())
            freed += old.pieces
            if job not in self._ended:
                self._unfinished.add(job.owner, -old.size)
            if archive and (archive.pieces or archive.problem):
                archives[slot] = archive
            record = asdict(archives[slot]) if slot in archives else None
            self._storage.write(_key(job, slot), record)
        if not archives:
            del self._archives[job]
        await self._storage.save()
        self._release(freed)

    async def _retire(self, job: Job) -> None:
        if job.state == jobs_pb2.SUCCEEDED:
            slots = [slot for slot in self._archives[job] if slot.kind == Kept.CHECKPOINT]
            await self._replace(job, dict.fromkeys(slots))
        if job in self._archives:
            size = sum(archive.size for archive in self._archives[job].values())
            self._unfinished.add(job.owner, -size)
            self._ended.add(job)
            self._finished.put(job, size, job.owner, job.spec.role)

    async def _drop(self, job: Job, why: str | None) -> None:
        """With no `why`, the job itself has been forgotten."""
        self._finished.discard(job)
        slots = [
            slot for slot, each in self._archives.get(job, {}).items() if each.pieces or not why
        ]
        if slots:
            await self._replace(job, {s: _Archive(problem=why) if why else None for s in slots})
        if not why:
            self._ended.discard(job)

    def _abandon(self, job: Job, slot: Slot) -> None:
        if upload := self._uploads.pop((job, slot), None):
            self._unfinished.add(job.owner, -upload.size)
            self._release(upload.pieces)

    def _release(self, pieces: Iterable[str]) -> None:
        for digest in pieces:
            self._users[digest] -= 1
            if not self._users[digest]:
                del self._users[digest]
                self._blobs.remove(digest)


def _key(job: Job, slot: Slot) -> RecordKey:
    return records.KEPT_KIND, f"{job.id}/{slot.rank}/{Kept.Kind.Name(slot.kind)}"
