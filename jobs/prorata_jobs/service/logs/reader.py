"""A job's output for a user: from the archive, else from its agents, with a word on each gap."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from prorata_core import limits
from prorata_core.errors import Invalid, NotFound, ProrataError, Unavailable
from prorata_core.stream_log import STREAMS, Part, cut_note
from prorata_core.wire.jobs_pb2 import LogChunk, LogQuery
from prorata_jobs.core.model import Job, Launch, ReplicaGroup
from prorata_jobs.service.logs.archive import LaunchKey
from prorata_jobs.service.logs.collector import (
    LATE_OUTPUT_SECONDS,
    LogCollector,
    never_ran,
    was_cut_off,
)
from prorata_jobs.service.watching import let_changes_gather

_STREAM_IDS = (LogChunk.STDOUT, LogChunk.STDERR)
_LAUNCHES_AT_ONCE = 8
_FIRST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 0.1


@dataclass(slots=True)
class _Cursor:
    """A reader's place in the output of one launch. Streams are known by their index."""

    key: LaunchKey
    launch: Launch | None
    """This is None for an attempt so early that the job no longer has its record."""
    offsets: dict[int, int]
    stops: dict[int, int] = field(default_factory=dict)
    """Each stream's size, once no more of it is wanted."""
    finished: set[int] = field(default_factory=set)
    failing_since: float | None = None


class LogReader:
    def __init__(self, collector: LogCollector, job: Job, query: LogQuery) -> None:
        if query.rank >= job.spec.replicas:
            raise Invalid(f"job {job.id} has no replica {query.rank}; they count from 0")
        self._collector = collector
        self._archive = collector.archive
        self._job = job
        self._query = query
        one = query.HasField("rank") or job.spec.ray
        self._unsettled = [range(query.rank, query.rank + 1) if one else range(job.spec.replicas)]
        """The ranks that may have more to give. A sweep's others cost a look nothing."""
        self._resume = {(c.rank, c.attempt, c.stream): c.end for c in query.resume}
        self._cursors: dict[int, _Cursor] = {}
        """The cursor of each replica, by its rank."""
        self._unlisted: dict[tuple[int, int], LaunchKey] = {}

    async def chunks(self, changed: asyncio.Event) -> AsyncIterator[LogChunk]:
        pause_seconds = _FIRST_PAUSE_SECONDS
        while True:
            changed.clear()
            unread = self._unread()
            if not unread and (self._job.result or not self._query.follow):
                return
            due, idle = [cursor for cursor in unread if self._may_have_more(cursor)], True
            for start in range(0, len(due), _LAUNCHES_AT_ONCE):
                some = due[start : start + _LAUNCHES_AT_ONCE]
                for chunks in await asyncio.gather(*map(self._read, some)):
                    for chunk in chunks:
                        idle = False
                        yield chunk
            if not idle or any(map(_is_finished, due)):
                pause_seconds = _FIRST_PAUSE_SECONDS
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause_seconds if unread or self._job.running else None):
                    await changed.wait()
            await let_changes_gather(self._job, changed)
            pause_seconds = min(1.5 * pause_seconds, _LONGEST_PAUSE_SECONDS)

    def _unread(self) -> list[_Cursor]:
        """The cursor of each replica's earliest launch that has more to give."""
        unread: list[_Cursor] = []
        unsettled = []
        groups, index = self._job.groups, 0
        for ranks in self._unsettled:
            while ranks:
                # Those that are unsettled are mostly neighbours.
                if index == len(groups) or ranks.start not in groups[index].ranks:
                    index = self._job.index_of(ranks.start)
                group, index = groups[index], index + 1
                count = group.ranks.stop - ranks.start
                own, ranks = ranks[:count], ranks[count:]
                worth_a_look = own if self._may_have_written(group) else ()
                cursors = [cursor for rank in worth_a_look if (cursor := self._cursor(group, rank))]
                unread += cursors
                if cursors or not group.result:
                    unsettled.append(own)
        self._unsettled = unsettled
        return unread

    def _may_have_written(self, group: ReplicaGroup) -> bool:
        """Most of a sweep has yet to start or has said nothing, and needs no cursor."""
        if group.attempt_count != 1 or len(group.ranks) > 1:
            return bool(group.attempts)
        [launch] = group.attempts[0].launches
        if launch.live:
            return not (self._query.follow and launch.waits)
        return not self._was_silent(LaunchKey(self._job, launch.rank, 1, launch.task_id))

    def _was_silent(self, key: LaunchKey) -> bool:
        totals = self._archive.totals(key)
        return totals is not None and totals.certain and not any(totals.sizes)

    def _cursor(self, group: ReplicaGroup, rank: int) -> _Cursor | None:
        cursor = self._cursors.get(rank)
        while cursor is None or _is_finished(cursor) or _was_returned(cursor):
            number = self._query.attempt or 1
            if cursor:
                number = cursor.key.attempt + (not _was_returned(cursor))
            if number > group.attempt_count or self._query.attempt not in (0, number):
                return None
            cursor = self._open(group, rank, number)
        return cursor

    def _open(self, group: ReplicaGroup, rank: int, attempt: int) -> _Cursor:
        listed = next((each.launches for each in group.attempts if each.number == attempt), None)
        launch = listed[rank - group.ranks.start] if listed else None
        key = LaunchKey(self._job, rank, attempt, launch.task_id if launch else "")
        if launch is None:
            if (rank, attempt) not in self._unlisted:
                self._unlisted = self._archive.ended_launches(self._job)
            key = self._unlisted.get((rank, attempt), key)
        places = {index: (rank, attempt, stream) for index, stream in enumerate(_STREAM_IDS)}
        offsets = {i: self._resume[place] for i, place in places.items() if place in self._resume}
        only = self._query.stream if self._query.HasField("stream") else None
        unwanted = {i for i, stream in enumerate(_STREAM_IDS) if only not in (None, stream)}
        if self._was_silent(key):
            unwanted = {*range(len(STREAMS))}
        self._cursors[rank] = _Cursor(key, launch, offsets, finished=unwanted)
        return self._cursors[rank]

    def _is_followed(self, cursor: _Cursor) -> bool:
        return bool(self._query.follow and cursor.launch and cursor.launch.live)

    def _may_have_more(self, cursor: _Cursor) -> bool:
        sizes = enumerate(self._collector.heard_sizes(cursor.key))
        return not self._is_followed(cursor) or any(cursor.offsets.get(i, 0) < n for i, n in sizes)

    async def _read(self, cursor: _Cursor) -> list[LogChunk]:
        chunks, followed = [], self._is_followed(cursor)
        for index in sorted({*range(len(STREAMS))} - cursor.finished):
            try:
                chunks += await self._read_stream(cursor, index, followed)
            except ProrataError as error:
                if not followed and not self._may_pass(cursor, error):
                    cursor.finished.add(index)
                    chunks += self._report_end_missing(cursor, index, error)
        return chunks

    async def _read_stream(self, cursor: _Cursor, index: int, followed: bool) -> list[LogChunk]:
        if index not in cursor.offsets and self._query.HasField("tail_bytes"):
            cursor.offsets[index] = max(0, await self._size(cursor, index) - self._query.tail_bytes)
        offset = cursor.offsets.setdefault(index, 0)
        if totals := self._archive.totals(cursor.key):
            cursor.stops[index] = totals.sizes[index]
        if index in cursor.stops and offset >= cursor.stops[index]:
            cursor.finished.add(index)
            cut_off = cursor.launch is not None and was_cut_off(cursor.launch)
            certain = totals.certain if totals else not cut_off
            return [] if certain else [_chunk(cursor, index, problem=_CUT_OFF)]
        part = await self._part(cursor, index, offset, followed)
        if not part.data:
            if index in cursor.stops and offset < cursor.stops[index]:
                raise Unavailable("the disk of its node was full")
            return []
        cursor.failing_since = None
        chunks = [_gap(cursor, index, part.skipped, _CUT)] if part.skipped else []
        cursor.offsets[index] += len(part.data)
        return [*chunks, _chunk(cursor, index, data=part.data)]

    async def _part(self, cursor: _Cursor, index: int, offset: int, followed: bool) -> Part:
        kept = await self._archive.read(cursor.key, STREAMS[index], offset, limits.FILE_READ_BYTES)
        if kept.data and not kept.skipped:
            return kept
        # What an agent has told of and does not have waits for room on its disk.
        heard_size = self._collector.heard_sizes(cursor.key)[index]
        try:
            fetched = await self._fetch(cursor, index, offset, None)
        except ProrataError:
            if kept.data:
                return kept
            raise
        if not followed:
            cursor.stops.setdefault(index, max(fetched.size, heard_size))
        return (
            kept if kept.data and (not fetched.data or kept.skipped < fetched.skipped) else fetched
        )

    async def _size(self, cursor: _Cursor, index: int) -> int:
        if totals := self._archive.totals(cursor.key):
            return totals.sizes[index]
        try:
            return (await self._fetch(cursor, index, 0, 0)).size
        except ProrataError:
            return self._archive.size(cursor.key, STREAMS[index])

    async def _fetch(self, cursor: _Cursor, index: int, offset: int, length: int | None) -> Part:
        if cursor.launch is None:
            raise NotFound("its attempt is too long ago")
        return await self._collector.fetch(cursor.launch, STREAMS[index], offset, length)

    def _may_pass(self, cursor: _Cursor, error: ProrataError) -> bool:
        """Whether to wait for an agent that is restarting, or for its disk to have room."""
        now = time.monotonic()
        cursor.failing_since = cursor.failing_since or now
        lost = cursor.launch is None or cursor.launch.state == "lost" or isinstance(error, NotFound)
        patient = self._query.follow and now - cursor.failing_since < LATE_OUTPUT_SECONDS
        return patient and not lost

    def _report_end_missing(
        self, cursor: _Cursor, index: int, error: ProrataError
    ) -> list[LogChunk]:
        launch, gone = cursor.launch, isinstance(error, NotFound)
        if index in cursor.stops:
            missing_bytes = cursor.stops[index] - cursor.offsets[index]
            return [_gap(cursor, index, missing_bytes, _EXPIRED if gone else str(error))]
        if launch and gone and never_ran(launch, list(cursor.offsets.values())):
            return []
        return [_chunk(cursor, index, problem=f"its end may be missing: {error}")]


_CUT = "only the start and the end of so much output are kept; see `logs` in prorata.yaml"
_CUT_OFF = "its end may be missing: it was lost with its supervisor or its node"
_EXPIRED = "they were let go for their age or to make room; see `logs` in prorata.yaml"


def _is_finished(cursor: _Cursor) -> bool:
    return len(cursor.finished) == len(STREAMS)


def _was_returned(cursor: _Cursor) -> bool:
    """Its attempt is then made again, under the same number."""
    return cursor.launch is not None and cursor.launch.state == "returned"


def _gap(cursor: _Cursor, index: int, skipped: int, cause: str) -> LogChunk:
    """Step over it. The note is data too, for a reader that looks at nothing else."""
    note = "\n" * bool(cursor.offsets[index]) + f"{cut_note(skipped)}\n"
    cursor.offsets[index] += skipped
    problem = f"{skipped:,} bytes of its {STREAMS[index]} are missing: {cause}"
    return _chunk(cursor, index, data=note.encode(), problem=problem)


def _chunk(cursor: _Cursor, index: int, data: bytes = b"", problem: str | None = None) -> LogChunk:
    return LogChunk(
        rank=cursor.key.rank,
        attempt=cursor.key.attempt,
        stream=_STREAM_IDS[index],
        data=data,
        end=cursor.offsets.get(index, 0),
        problem=problem,
    )
