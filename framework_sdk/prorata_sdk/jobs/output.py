"""A job's output, read from its sandboxes through the master."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from prorata_core.errors import Invalid, NotFound, ProrataError
from prorata_core.wire.jobs_pb2 import LogChunk, LogQuery
from prorata_sdk import Operator
from prorata_sdk.jobs.core.model import EXIT_NOT_RUN, Job, Launch

_FILES = {LogChunk.STDOUT: "stdout", LogChunk.STDERR: "stderr"}
_LAUNCHES_AT_ONCE = 8
_FIRST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 0.25
_ABSENT_AGENT_SECONDS = 30.0


@dataclass(slots=True)
class _Progress:
    """Through the output of one launch."""

    launch: Launch
    attempt: int
    offsets: dict[LogChunk.Stream.ValueType, int]
    stops: dict[LogChunk.Stream.ValueType, int] = field(default_factory=dict)
    """Each file's size, once no more of it is wanted."""
    failing_since: float | None = None
    done: bool = False


class OutputReader:
    def __init__(self, operator: Operator, framework_id: str, job: Job, query: LogQuery) -> None:
        if query.rank >= job.spec.replicas:
            raise Invalid(f"job {job.id} has no replica {query.rank}; they count from 0")
        self._operator = operator
        self._framework_id = framework_id
        self._job = job
        self._query = query
        one = query.HasField("rank") or job.spec.ray
        self._ranks = range(query.rank, query.rank + 1) if one else range(job.spec.replicas)
        self._resume = {(c.rank, c.attempt, c.stream): c.end for c in query.resume}
        self._progress: dict[str, _Progress] = {}

    async def chunks(self, changed: asyncio.Event) -> AsyncIterator[LogChunk]:
        pause_seconds = _FIRST_PAUSE_SECONDS
        while True:
            changed.clear()
            unread = self._unread()
            if not unread and (self._job.result or not self._query.follow):
                return
            idle = True
            for start in range(0, len(unread), _LAUNCHES_AT_ONCE):
                some = unread[start : start + _LAUNCHES_AT_ONCE]
                for chunks in await asyncio.gather(*map(self._read, some)):
                    for chunk in chunks:
                        idle = False
                        yield chunk
            if not idle or any(progress.done for progress in unread):
                pause_seconds = _FIRST_PAUSE_SECONDS
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause_seconds if unread else None):
                    await changed.wait()
            pause_seconds = min(1.5 * pause_seconds, _LONGEST_PAUSE_SECONDS)

    def _unread(self) -> list[_Progress]:
        """Of each replica, the earliest launch that has more to give."""
        earliest: dict[int, _Progress] = {}
        for crew in self._job.crews:
            for attempt in crew.attempts:
                for launch in attempt.launches:
                    if launch.rank in self._ranks and launch.rank not in earliest:
                        progress = self._progress_of(launch, attempt.number)
                        if not progress.done:
                            earliest[launch.rank] = progress
        return list(earliest.values())

    def _progress_of(self, launch: Launch, attempt: int) -> _Progress:
        if launch.task_id not in self._progress:
            keys = [(launch.rank, attempt, stream) for stream in _FILES]
            offsets = {key[2]: self._resume[key] for key in keys if key in self._resume}
            self._progress[launch.task_id] = _Progress(launch, attempt, offsets)
        return self._progress[launch.task_id]

    async def _read(self, progress: _Progress) -> list[LogChunk]:
        last = not (progress.launch.live and self._query.follow)
        chunks = []
        try:
            for stream in _FILES:
                chunks.append(await self._read_file(progress, stream, last))
        except ProrataError as error:
            if last:
                chunks += self._give_up_or_not(progress, error)
        else:
            progress.failing_since = None
            progress.done = last and all(progress.offsets[s] >= progress.stops[s] for s in _FILES)
        return [chunk for chunk in chunks if chunk.data or chunk.problem]

    async def _read_file(
        self, progress: _Progress, stream: LogChunk.Stream.ValueType, last: bool
    ) -> LogChunk:
        if stream not in progress.offsets and self._query.HasField("tail_bytes"):
            size, _ = await self._fetch(progress.launch, stream, 0, length=0)
            progress.offsets[stream] = max(0, size - self._query.tail_bytes)
        offset = progress.offsets.setdefault(stream, 0)
        size, data = await self._fetch(progress.launch, stream, offset)
        progress.offsets[stream] = offset + len(data)
        if last:
            progress.stops[stream] = min(size, progress.stops.get(stream, size))
        rank, end = progress.launch.rank, progress.offsets[stream]
        return LogChunk(rank=rank, attempt=progress.attempt, stream=stream, data=data, end=end)

    async def _fetch(
        self,
        launch: Launch,
        stream: LogChunk.Stream.ValueType,
        offset: int,
        length: int | None = None,
    ) -> tuple[int, bytes]:
        file = await self._operator.read_file(
            self._framework_id,
            launch.task_id,
            _FILES[stream],
            offset=offset,
            length=length,
            agent_id=launch.agent_id,
        )
        return file.size, file.data

    def _give_up_or_not(self, progress: _Progress, error: ProrataError) -> list[LogChunk]:
        launch, now = progress.launch, time.monotonic()
        progress.failing_since = progress.failing_since or now
        missing = isinstance(error, NotFound)
        may_return = self._query.follow and not missing and launch.state != "lost"
        if may_return and now - progress.failing_since < _ABSENT_AGENT_SECONDS:
            return []
        progress.done = True
        if missing and launch.exit_code in (None, EXIT_NOT_RUN):
            return []  # It never ran.
        return [LogChunk(rank=launch.rank, attempt=progress.attempt, problem=str(error))]
