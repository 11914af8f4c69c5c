"""Copying output into the archive as agents tell of it. An absent agent delays only itself."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from prorata_core.errors import NotFound, ProrataError
from prorata_core.stream_log import STREAMS, Part
from prorata_jobs.core.model import EXIT_NOT_RUN, Job, Launch
from prorata_jobs.service.logs.archive import LaunchKey, LogArchive, Totals
from prorata_sdk import Operator

_log = logging.getLogger("prorata.jobs")

_READS_AT_ONCE = 8
_LONG_BACKLOG = 500
_FIRST_REST_SECONDS = 0.1
_LONGEST_REST_SECONDS = 10.0
_CATCH_UP_SECONDS = 10.0
_POLL_SECONDS = 0.005
LATE_OUTPUT_SECONDS = 30.0
"""For how long output is waited for that an agent has counted, and a full disk keeps it from."""


@dataclass(slots=True)
class _Copy:
    """How far one launch's output has been copied. Each list has an item for each stream."""

    launch: Launch
    offsets: list[int]
    sizes: list[int]
    """The streams' sizes, as the agent last reported them."""
    give_up_at: float | None = None


@dataclass(slots=True)
class _Backlog:
    """The launches on one agent that have output to be copied."""

    keys: dict[LaunchKey, None] = field(default_factory=dict)
    is_backing_off: bool = False


class LogCollector:
    def __init__(
        self, archive: LogArchive, operator: Operator, framework_id: Callable[[], str | None]
    ) -> None:
        self.archive = archive
        self._operator = operator
        self._framework_id = framework_id
        self._copies: dict[LaunchKey, _Copy] = {}
        self._backlogs: dict[str, _Backlog] = {}
        self._in_hand: dict[str, dict[str, bytes]] = {}
        """The whole of each stream, by the id of a task that has ended and is yet to be copied."""
        self._workers: set[asyncio.Task[None]] = set()
        self._reads = asyncio.Semaphore(_READS_AT_ONCE)

    def wrote(self, key: LaunchKey, launch: Launch, sizes: Sequence[int]) -> None:
        self._enqueue(key, launch).sizes = list(sizes)

    def ended(
        self, key: LaunchKey, launch: Launch, sizes: Sequence[int] | None, output: bytes = b""
    ) -> None:
        """Note that a launch has ended. If `sizes` is None, its agent is asked for them.

        `output` is both streams in turn, if they have come with the news.
        """
        if sizes is not None:
            if output and len(output) == sum(sizes):
                streams = output[: sizes[0]], output[sizes[0] :]
                self._in_hand[key.task_id] = dict(zip(STREAMS, streams, strict=True))
            self.archive.record(key, Totals(tuple(sizes), copied=not any(sizes)))
        if sizes is None or any(sizes):
            self._enqueue(key, launch)

    def resume(self, jobs: Iterable[Job]) -> None:
        """Look at all that is not known to be copied, since news is lost with a connection."""
        for job in jobs:
            for group in job.groups:
                for attempt in group.attempts:
                    for launch in attempt.launches:
                        key = LaunchKey(job, launch.rank, attempt.number, launch.task_id)
                        if not ((totals := self.archive.totals(key)) and totals.copied):
                            self._enqueue(key, launch)

    def is_behind(self, agent_id: str) -> bool:
        return agent_id in self._backlogs and len(self._backlogs[agent_id].keys) > _LONG_BACKLOG

    def heard_sizes(self, key: LaunchKey) -> Sequence[int]:
        """What a running launch is known to have written."""
        return self._copies[key].sizes if key in self._copies else (0,) * len(STREAMS)

    async def fetch(self, launch: Launch, stream: str, offset: int, length: int | None) -> Part:
        """From its agent. `NotFound` means that the agent is there, and has no such launch."""
        if streams := self._in_hand.get(launch.task_id):
            return Part(0, streams[stream][offset:][:length], len(streams[stream]))
        file = await self._operator.read_file(
            self._framework_id() or "",
            launch.task_id,
            stream,
            offset=offset,
            length=length,
            agent_id=launch.agent_id,
            as_written=True,
        )
        return Part(file.skipped, file.data, file.size)

    async def catch_up(self, job: Job) -> None:
        """Return when the job's output is safe from the loss of its nodes, if that can be soon."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CATCH_UP_SECONDS):
                for key, copy in [each for each in self._copies.items() if each[0].job is job]:
                    backlog = self._backlogs.get(copy.launch.agent_id)
                    while backlog and key in self._copies and not backlog.is_backing_off:
                        await asyncio.sleep(_POLL_SECONDS)

    async def stop(self) -> None:
        for worker in self._workers:
            worker.cancel()
        await asyncio.gather(*self._workers, return_exceptions=True)

    def _enqueue(self, key: LaunchKey, launch: Launch) -> _Copy:
        if key not in self._copies:
            offsets = [self.archive.size(key, stream) for stream in STREAMS]
            self._copies[key] = _Copy(launch, offsets, list(offsets))
        if launch.agent_id not in self._backlogs:
            self._backlogs[launch.agent_id] = _Backlog()
            worker = asyncio.create_task(self._work(launch.agent_id))
            self._workers.add(worker)
            worker.add_done_callback(self._workers.discard)
        self._backlogs[launch.agent_id].keys[key] = None
        return self._copies[key]

    async def _work(self, agent_id: str) -> None:
        backlog, rest_seconds = self._backlogs[agent_id], _FIRST_REST_SECONDS
        while backlog.keys:
            keys = list(backlog.keys)[:_READS_AT_ONCE]
            if any(await asyncio.gather(*(self._take_turn(backlog, key) for key in keys))):
                rest_seconds = _FIRST_REST_SECONDS
            else:
                backlog.is_backing_off = True
                await asyncio.sleep(rest_seconds)
                backlog.is_backing_off = False
                rest_seconds = min(2 * rest_seconds, _LONGEST_REST_SECONDS)
        del self._backlogs[agent_id]

    async def _take_turn(self, backlog: _Backlog, key: LaunchKey) -> bool:
        """Copy a piece of each stream, and say whether that got anywhere."""
        del backlog.keys[key]  # News that comes meanwhile puts it back.
        copy = self._copies.get(key)
        if copy is None or not self.archive.knows(key.job):
            self._forget(key)
            return True
        before, was_live = list(copy.offsets), copy.launch.live
        try:
            async with self._reads:
                await self._copy(key, copy)
            done = self._is_level(key, copy, was_live)
        except NotFound:
            done = True
            if not was_live:
                self._write_off(key, copy)
        except ProrataError as error:
            _log.debug("cannot copy the output of %s yet: %s", copy.launch.task_id, error)
            done = False
        if not done:
            backlog.keys[key] = None
        return done or copy.offsets != before

    async def _copy(self, key: LaunchKey, copy: _Copy) -> None:
        totals = self.archive.totals(key)
        # With nothing new heard of, it is here because news may have been lost.
        in_doubt = not totals and (not copy.launch.live or copy.sizes == copy.offsets)
        for index, stream in enumerate(STREAMS):
            if in_doubt or copy.offsets[index] < (totals or copy).sizes[index]:
                part = await self.fetch(copy.launch, stream, copy.offsets[index], None)
                copy.sizes[index] = max(copy.sizes[index], part.size)
                if part.data:
                    offset = copy.offsets[index] + part.skipped
                    await self.archive.append(key, stream, offset, part.data)
                    copy.offsets[index] = offset + len(part.data)
                    copy.give_up_at = None

    def _is_level(self, key: LaunchKey, copy: _Copy, was_live: bool) -> bool:
        totals = self.archive.totals(key)
        sizes = tuple((totals or copy).sizes)
        level = all(offset >= size for offset, size in zip(copy.offsets, sizes, strict=True))
        if was_live:
            return level
        copy.give_up_at = copy.give_up_at or time.monotonic() + LATE_OUTPUT_SECONDS
        if level or time.monotonic() > copy.give_up_at:
            certain = totals.certain if totals else not was_cut_off(copy.launch)
            self.archive.record(key, Totals(sizes, copied=True, certain=certain))
            self._forget(key)
        return key not in self._copies

    def _forget(self, key: LaunchKey) -> None:
        self._copies.pop(key, None)
        self._in_hand.pop(key.task_id, None)

    def _write_off(self, key: LaunchKey, copy: _Copy) -> None:
        """Give up on output that the agent lacks: it has expired, or the launch never ran."""
        self._forget(key)
        if totals := self.archive.totals(key):
            self.archive.record(key, totals._replace(copied=True))
        elif never_ran(copy.launch, copy.sizes):
            self.archive.record(key, Totals(tuple(copy.sizes), copied=True))


def was_cut_off(launch: Launch) -> bool:
    """Whether it was lost with its supervisor or its node, and its last words perhaps too."""
    return launch.state == "lost" and launch.exit_code is None


def never_ran(launch: Launch, sizes: Sequence[int]) -> bool:
    """Whether an ended launch, unknown to its agent and heard to write `sizes`, never ran."""
    return launch.exit_code in (None, EXIT_NOT_RUN) and not any(sizes)
