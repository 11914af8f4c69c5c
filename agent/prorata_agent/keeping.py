"""Handing a job's outputs and checkpoint to the queue, and fetching the checkpoint back."""

import asyncio
import logging
import math
import os
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import grpc
import msgpack

from prorata_agent.core.events import ProcessEnded
from prorata_agent.core.runs import Task
from prorata_agent.sandboxes import packing
from prorata_agent.sandboxes.layout import Sandbox, Sandboxes
from prorata_core import rpc, tar_files
from prorata_core.disk import is_empty_directory
from prorata_core.endpoint import Endpoint
from prorata_core.errors import (
    Conflict,
    Denied,
    Invalid,
    NotFound,
    OverLimit,
    ProrataError,
    StorageError,
    Unavailable,
    about,
    quoted,
)
from prorata_core.tar_files import CHECKPOINT
from prorata_core.wire.jobs_pb2 import Job
from prorata_core.wire.replicas_pb2 import KeptQuery, Piece
from prorata_core.wire.replicas_pb2_grpc import ReplicasStub

log = logging.getLogger("prorata.agent")

QUIET_SECONDS = 10.0
"""A running task's checkpoint is best copied once it has been left alone for this long."""
PATIENCE_SECONDS = 60.0
"""One that never is, as when a log is written beside it, is copied after this wait."""

_PIECE_BYTES = 2 << 20
_PIECE_SECONDS = 300.0
_RETRY_SECONDS = 0.5
_STORE_OUTAGE_SECONDS = 300.0
_IN_QUEUE = "checkpoint-kept"
_END_FILE = "end"


@dataclass(slots=True)
class _Turn:
    """When a running task's checkpoint is next to be copied, and the stamp of the last copy."""

    due_at: float
    stamp: int = 0


class Keeper:
    def __init__(self, channel: grpc.aio.Channel, endpoint: Endpoint, sandboxes: Sandboxes) -> None:
        """`channel` is not the agent's link, which thus never waits behind a copy."""
        self._stub: Any = ReplicasStub(channel)
        self._metadata = endpoint.metadata
        self._sandboxes = sandboxes
        self._ending: set[str] = set()
        """The launches that have ended, and whose files are being sent."""
        self._is_queue_away = False
        self._copying: dict[str, asyncio.Task[None]] = {}

    @property
    def held_up(self) -> set[str]:
        """The launches that have ended, and only wait for the queue to be back."""
        return set(self._ending) if self._is_queue_away else set()

    async def restore(self, task_id: str, sandbox: Sandbox) -> None:
        """The task must not start with less than was kept, so a failure here fails it."""
        with about("cannot restore its checkpoint"), suppress(NotFound):
            await _insist(partial(self._download, task_id, sandbox))

    def has_files(self, task: Task) -> bool:
        """For a task that has ended. Most have none, and their ends are reported at once."""
        if task.kept_outputs is None:
            return False
        return bool(task.kept_outputs) or self._has_checkpoint(task)

    async def keep(self, task: Task, ended: ProcessEnded) -> ProcessEnded | None:
        """Returns the task's end, as a failure if it has succeeded and its outputs are not kept.

        The supervisor may repeat an end while this is under way, and that returns None.
        """
        if task.launch_id in self._ending:
            return None
        self._ending.add(task.launch_id)
        self._note_end(task, ended)
        try:
            if copying := self._copying.get(task.launch_id):
                copying.cancel()
                await asyncio.wait([copying])
            succeeded = ended.exit_code == 0 and not (ended.signalled or ended.error)
            problem = await self._keep(task, succeeded)
        finally:
            self._ending.discard(task.launch_id)
        if problem and succeeded:
            return replace(ended, error=f"its outputs were not kept: {problem}")
        return ended

    def noted_end(self, task: Task) -> ProcessEnded | None:
        """How a task ended whose files an earlier agent did not live to hand over."""
        try:
            noted = Path(self._sandboxes[task.sandbox].output, _END_FILE).read_bytes()
            fields, clock_ahead = msgpack.unpackb(noted)
        except (OSError, ValueError):
            return None
        ended = ProcessEnded(*fields)
        # The steady clock begins anew at each boot.
        ended_at = [at + clock_ahead - _wall_clock_ahead() for at in ended.used[:1]]
        return replace(ended, used=[*ended_at, *ended.used[1:]])

    async def copy_checkpoints(self, running: Callable[[], list[Task]], seconds: float) -> None:
        """Now and then, so that a node which dies takes only the latest progress with it."""
        turns: dict[str, _Turn] = {}
        while True:
            await asyncio.sleep(min(seconds, QUIET_SECONDS / 2))
            tasks = {task.launch_id: task for task in running() if task.kept_outputs is not None}
            turns = {id: turns.get(id) or _Turn(time.monotonic() + seconds) for id in tasks}
            for launch_id, turn in turns.items():
                task = tasks[launch_id]
                if time.monotonic() < turn.due_at or task.ended or launch_id in self._ending:
                    continue
                self._copying[launch_id] = asyncio.create_task(self._copy(task, turn, seconds))
                try:
                    await asyncio.wait([self._copying[launch_id]])
                finally:
                    self._copying.pop(launch_id).cancel()

    def _note_end(self, task: Task, ended: ProcessEnded) -> None:
        """The supervisor, which alone knows of it so far, does not outlast `prorata down`."""
        directory = Path(self._sandboxes[task.sandbox].output)
        with suppress(OSError):
            directory.mkdir(exist_ok=True)
            (directory / _END_FILE).write_bytes(
                msgpack.packb([astuple(ended), _wall_clock_ahead()])
            )

    def _has_checkpoint(self, task: Task) -> bool:
        """One that the task has emptied counts, if the queue has an earlier one to forget."""
        private = self._sandboxes[task.sandbox].private
        return _holds_checkpoint(private) or os.path.lexists(f"{private}/{_IN_QUEUE}")

    async def _keep(self, task: Task, succeeded: bool) -> str:
        """Returns what is wrong with its outputs."""
        sandbox, outputs = self._sandboxes[task.sandbox], task.kept_outputs or ()
        about_it = partial(Piece, task_id=task.message.task_id.value, succeeded=succeeded)
        if self._has_checkpoint(task):
            paths = [CHECKPOINT] * _holds_checkpoint(sandbox.private)
            await self._send(about_it(kind=Job.Kept.CHECKPOINT), sandbox.private, paths)
        if not outputs:
            return ""
        found = await asyncio.to_thread(
            lambda: [path for path in outputs if os.path.lexists(f"{sandbox.files}/{path}")]
        )
        problem = await self._send(about_it(kind=Job.Kept.OUTPUTS), sandbox.files, found)
        missing = (f"there is no {quoted(p)} in the sandbox" for p in outputs if p not in found)
        return problem or next(missing, "")

    async def _copy(self, task: Task, turn: _Turn, seconds: float) -> None:
        """What fails is tried again at the next turn, and at the task's end."""
        root = self._sandboxes[task.sandbox].private
        about_it = Piece(task_id=task.message.task_id.value, kind=Job.Kept.CHECKPOINT)
        due_at, turn.due_at = turn.due_at, time.monotonic() + seconds
        with suppress(Unavailable, NotFound, OSError):
            if not await asyncio.to_thread(os.listdir, f"{root}/{CHECKPOINT}"):
                return
            try:
                found = await asyncio.to_thread(packing.survey, root, [CHECKPOINT])
                if found.stamp == turn.stamp:
                    return
                is_busy = abs(time.time() - found.changed_at) < QUIET_SECONDS
                if is_busy and time.monotonic() < due_at + PATIENCE_SECONDS:
                    turn.due_at = due_at
                    return
                _mark_as_in_queue(root)
                await self._upload(about_it, root, [CHECKPOINT], may_grow=is_busy)
                turn.stamp = found.stamp
            except (Conflict, Denied, Invalid, OverLimit, StorageError) as error:
                await self._tell_problem(about_it, error)

    async def _tell_problem(self, about_it: Piece, error: Exception) -> None:
        log.warning("files of task %s are not kept: %s", about_it.task_id, error)
        with suppress(ProrataError):
            await _insist(partial(self._put, about_it, problem=str(error)))

    async def _send(self, about_it: Piece, root: str, paths: Sequence[str]) -> str:
        """Returns why they were not kept, which the queue is told too."""
        try:
            await _insist(partial(self._upload, about_it, root, paths))
        except (ProrataError, OSError) as error:
            await self._tell_problem(about_it, error)
            return str(error)
        return ""

    async def _upload(
        self, about_it: Piece, root: str, paths: Sequence[str], *, may_grow: bool = False
    ) -> None:
        before, offset = await asyncio.to_thread(packing.survey, root, paths), 0
        if not await self._put(about_it, expected_bytes=before.size_bytes):
            return
        if paths:
            async with aclosing(packing.pieces(root, paths, _PIECE_BYTES)) as pieces:
                async for data in pieces:
                    if not await self._put(about_it, offset=offset, data=data):
                        return
                    offset += len(data)
        after = await asyncio.to_thread(packing.survey, root, paths)
        if not (after.has_only_grown(before) if may_grow else after == before):
            raise Conflict("the files changed while they were copied")
        await self._put(about_it, offset=offset, last=True)

    async def _put(self, about_it: Piece, **fields: Any) -> bool:
        """Returns whether the queue wants more."""
        piece = Piece(**fields)
        piece.MergeFrom(about_it)
        try:
            answer = await self._stub.Keep(piece, metadata=self._metadata, timeout=_PIECE_SECONDS)
        except grpc.aio.AioRpcError as failure:
            self._is_queue_away = isinstance(
                error := rpc.error_from(failure), Unavailable | StorageError
            )
            raise error from None
        self._is_queue_away = False
        return not answer.last

    async def _download(self, task_id: str, sandbox: Sandbox) -> None:
        query = KeptQuery(kind=Job.Kept.CHECKPOINT, task_id=task_id)
        call = self._stub.ReadKept(query, metadata=self._metadata)
        directory = Path(sandbox.private, CHECKPOINT)
        try:
            with tempfile.TemporaryFile(dir=sandbox.private) as file:
                async for piece in call:
                    await asyncio.to_thread(file.write, piece.data)
                directory.rmdir()
                await asyncio.to_thread(
                    tar_files.unpack, file, PurePosixPath(CHECKPOINT), directory
                )
        except grpc.aio.AioRpcError as failure:
            raise rpc.error_from(failure) from None
        finally:
            call.cancel()
        _mark_as_in_queue(sandbox.private)


def _holds_checkpoint(private: str) -> bool:
    path = f"{private}/{CHECKPOINT}"
    return not is_empty_directory(path) and os.path.lexists(path)


def _wall_clock_ahead() -> float:
    return time.time() - time.monotonic()


def _mark_as_in_queue(private: str) -> None:
    """The task may have put a link there, which making a directory does not follow."""
    with suppress(FileExistsError):
        os.mkdir(f"{private}/{_IN_QUEUE}")


async def _insist(work: Callable[[], Awaitable[object]]) -> None:
    """While the master or the queue is away, nothing else of the job could go on either.

    A store that cannot be written may be full for good, and is waited for only a while.
    """
    failing_since = math.inf
    while True:
        try:
            await work()
            return
        except Unavailable:
            pass
        except StorageError:
            failing_since = min(failing_since, time.monotonic())
            if time.monotonic() > failing_since + _STORE_OUTAGE_SECONDS:
                raise
        await asyncio.sleep(_RETRY_SECONDS)
