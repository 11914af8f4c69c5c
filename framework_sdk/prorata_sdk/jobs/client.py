"""Submitting and following jobs from Python."""

import asyncio
import contextlib
import copy
import math
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, Unpack, cast

import grpc

from prorata_core import limits, rpc
from prorata_core.errors import Conflict, Invalid, OverLimit, ProrataError, quoted
from prorata_core.tunnel import running
from prorata_core.wire import jobs_pb2, jobs_pb2_grpc, master_pb2, master_pb2_grpc
from prorata_core.wire.jobs_pb2 import Change, Changed, Job, JobID, LogChunk, Page
from prorata_core.wire.replicas_pb2_grpc import ReplicasStub
from prorata_sdk.demand import Shape, several
from prorata_sdk.jobs import shell
from prorata_sdk.jobs.options import Dependencies, Filters, JobOptions, JobRequest, check_ranges
from prorata_sdk.jobs.process import Process
from prorata_sdk.jobs.replicas import ReplicaClient
from prorata_sdk.jobs.working_dir import pack
from prorata_sdk.transport import RETRY_SECONDS
from prorata_sdk.usage import UsageCalls

_QUIET_OUTAGE_SECONDS = 5.0
_WAITING_POLL_SECONDS = 0.5
_PARTING_SECONDS = 20.0
# The answer repeats the jobs, with more said of each.
_PIPELINE_BYTES = limits.MESSAGE_BYTES * 7 // 8


class JobClient(UsageCalls, ReplicaClient):
    """A client of the job queue, for use in `async with`. A refusal is a `ProrataError`.

    Once `watch`, `wait` or a following `logs` has been answered, it reconnects for ever.
    """

    async def __aenter__(self) -> Self:
        self._channel = rpc.open_channel(self.endpoint)
        self._stub = cast("jobs_pb2_grpc.JobsAsyncStub", jobs_pb2_grpc.JobsStub(self._channel))
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._channel.close()

    async def _ask_master(self, call: master_pb2.Call) -> master_pb2.Response:
        stub = cast(
            "master_pb2_grpc.OperatorAsyncStub", master_pb2_grpc.OperatorStub(self._channel)
        )
        return await self._unary(stub.Execute, call)

    async def submit(
        self,
        command: Sequence[str],
        resources: Shape | None = None,
        *,
        key: str | None = None,
        **options: Unpack[JobOptions],
    ) -> Job:
        """Queue a program and its arguments, and return once the job is stored.

        `resources` are each replica's. Submitting again with the same `key` returns the first
        job, for as long as that is in the history.
        """
        job = JobRequest(command, resources, **options)
        return await self.submit_request(job, key=key)

    async def submit_request(self, job: JobRequest, *, key: str | None = None) -> Job:
        submission = jobs_pb2.Submission(spec=job.spec, key=key or secrets.token_hex(16))
        if job.working_dir:
            submission.working_dir = await asyncio.to_thread(pack, job.working_dir, job.exclude)
        return await self._unary(self._stub.Submit, submission)

    async def submit_all(
        self,
        jobs: Sequence[JobRequest],
        *,
        schedule: str | None = None,
        time_zone: str | None = None,
        name: str | None = None,
        dry_run: bool = False,
        key: str | None = None,
    ) -> Sequence[Job]:
        """Queue all of the jobs or none. Each may name others of them in its `after`.

        With a cron line as `schedule`, the one job that is returned is a schedule called `name`,
        which submits them whenever that is due in `time_zone`, by default UTC. A `dry_run` changes
        nothing, and returns jobs that have a `reason` and an `expected_start`, but no `id`.
        """
        _check_printable(" ".join((schedule or "").split()), time_zone, name)
        pipeline = jobs_pb2.Pipeline(
            schedule=schedule, time_zone=time_zone, name=name, key=key or secrets.token_hex(16)
        )
        await asyncio.to_thread(_add_steps, pipeline, jobs)
        if dry_run:
            pipeline.ClearField("working_dirs")
        call = self._stub.DryRun if dry_run else self._stub.SubmitAll
        return list((await self._unary(call, pipeline)).jobs)

    async def rerun(
        self,
        job_id: str,
        *,
        failed: bool = False,
        key: str | None = None,
        **dependencies: Unpack[Dependencies],
    ) -> Job:
        """Submit a job that has ended again: with `failed`, the replicas that did not succeed.

        The new job waits for `dependencies`, and not for what the old one did.
        """
        repetition = jobs_pb2.Repetition(
            job_id=_id(job_id).value, failed=failed, key=key or secrets.token_hex(16)
        )
        for condition, ids in cast("Mapping[str, Sequence[str]]", dependencies).items():
            getattr(repetition, condition).extend(_id(each).value for each in several(ids))
        return await self._unary(self._stub.Rerun, repetition)

    async def get(self, job_id: str, *, measure: bool = False) -> Job:
        """The job, with its `launches`.

        With `measure`, up to 64 of those that run have what they have used so far.
        """
        which = _id(job_id)
        which.measure = measure
        return await self._unary(self._stub.Get, which)

    async def list(
        self,
        *,
        states: Iterable[jobs_pb2.State.ValueType] = (),
        role: str | None = None,
        owner: str | None = None,
        name: str | None = None,
        limit: int = 100,
        after: str | None = None,
    ) -> Page:
        """Up to 1,000 jobs, newest first. For the next page, pass this one's `next` as `after`."""
        _check_printable(role, owner, name)
        query = jobs_pb2.Query(
            states=states, role=role, owner=owner, name=name, limit=limit, after=after
        )
        return await self._unary(self._stub.List, query)

    async def kill(self, job_id: str) -> Job:
        """Returns once the order is stored. `wait` returns once it has been carried out."""
        return await self._unary(self._stub.Kill, _id(job_id))

    async def kill_all(self, *job_ids: str, **filters: Unpack[Filters]) -> Changed:
        """Kill the jobs that have these ids, or meet these filters."""
        return await self._control(Change(action=Change.KILL), job_ids, filters)

    async def hold(self, *job_ids: str, **filters: Unpack[Filters]) -> Changed:
        """Start no more of them until they are released. What runs goes on."""
        return await self._control(Change(action=Change.HOLD), job_ids, filters)

    async def release(self, *job_ids: str, **filters: Unpack[Filters]) -> Changed:
        return await self._control(Change(action=Change.RELEASE), job_ids, filters)

    async def requeue(self, *job_ids: str, **filters: Unpack[Filters]) -> Changed:
        """Stop what runs of them, and queue that again. It uses no retry."""
        change = Change(action=Change.REQUEUE, key=secrets.token_hex(16))
        return await self._control(change, job_ids, filters)

    async def update(
        self,
        *job_ids: str,
        priority: int | None = None,
        time_limit_seconds: float | None = None,
        **filters: Unpack[Filters],
    ) -> Changed:
        """A new time limit also holds for running replicas, and counts from their start."""
        check_ranges({"priority": priority})
        change = Change(
            action=Change.UPDATE, priority=priority, time_limit_seconds=time_limit_seconds
        )
        return await self._control(change, job_ids, filters)

    async def schedules(self) -> Sequence[Job]:
        """Those that have not been killed, newest first."""
        pages = [await self.list(states=[jobs_pb2.SCHEDULED], limit=1_000)]
        while after := pages[-1].next:
            pages.append(await self.list(states=[jobs_pb2.SCHEDULED], limit=1_000, after=after))
        return [job for page in pages for job in page.jobs]

    async def wait(self, job_id: str) -> Job:
        """Wait for the job to end, and return it."""
        async for job in self.watch(job_id):
            last = job
        return last

    async def watch(self, job_id: str) -> AsyncGenerator[Job]:
        """The job now, and after each change until it has ended.

        During a long outage it is repeated, with the `reason_code` "disconnected".
        """
        last, give_up_at = Job(), time.monotonic() + self._patience_seconds
        lost_at: float | None = None
        while True:
            call = self._stub.Watch(_id(job_id), metadata=self.endpoint.metadata)
            try:
                async for last in call:
                    give_up_at, lost_at = math.inf, None
                    yield last
                return
            except grpc.aio.AioRpcError as failure:
                await self._wait_or_raise(failure, give_up_at)
            finally:
                call.cancel()
            lost_at = lost_at or time.monotonic()
            long_enough = time.monotonic() - lost_at > _QUIET_OUTAGE_SECONDS
            if long_enough and last.id and last.reason_code != "disconnected":
                yield (last := _disconnected(last))

    async def logs(
        self,
        job_id: str,
        *,
        follow: bool = False,
        rank: int | None = None,
        tail_bytes: int | None = None,
    ) -> AsyncIterator[LogChunk]:
        """Each byte of the job's output once, whatever is restarted meanwhile."""
        places: dict[tuple[int, int, int], LogChunk] = {}
        patience_seconds = self._patience_seconds
        if follow:
            await self.get(job_id)
            patience_seconds = math.inf
        give_up_at = time.monotonic() + patience_seconds
        while True:
            query = jobs_pb2.LogQuery(
                job_id=_id(job_id).value, rank=rank, follow=follow, tail_bytes=tail_bytes
            )
            query.resume.extend(places.values())
            call = self._stub.Logs(query, metadata=self.endpoint.metadata)
            try:
                async for chunk in call:
                    if chunk.data:
                        places[chunk.rank, chunk.attempt, chunk.stream] = _place_after(chunk)
                    yield chunk
                    give_up_at = time.monotonic() + patience_seconds
                return
            except grpc.aio.AioRpcError as failure:
                await self._wait_or_raise(failure, give_up_at)
            finally:
                call.cancel()

    async def wait_until_running(self, job_id: str, rank: int = 0) -> None:
        """Wait until that replica can be reached. If the job ends first, that is a `Conflict`."""
        while not (job := await self.get(job_id)).HasField("ended_at"):
            if any(x.rank == rank and x.state == "running" for x in job.launches):
                return
            await asyncio.sleep(RETRY_SECONDS if job.running else _WAITING_POLL_SECONDS)
        raise Conflict(f"job {job.id} has ended: {job.reason or f'exit code {job.exit_code}'}")

    @contextlib.asynccontextmanager
    async def interactive(self, request: JobRequest) -> AsyncIterator[Job]:
        """Submit a job for `shell_in`, whatever the request's command.

        It ends when the block is left, or soon after this program has vanished.
        """
        request = copy.deepcopy(request)
        request.spec.command[:], request.spec.interactive = shell.HOLDER, True
        request.spec.name = request.spec.name or "shell"
        # Shielded, so that a job which Ctrl-C catches on its way is known, and killed too.
        submitting = asyncio.ensure_future(self.submit_request(request))
        try:
            job = await asyncio.shield(submitting)
            async with running(self._attend(job.id)):
                yield job
        finally:
            with contextlib.suppress(ProrataError, TimeoutError):
                async with asyncio.timeout(_PARTING_SECONDS):
                    await self.kill((await submitting).id)

    @contextlib.asynccontextmanager
    async def shell_in(
        self,
        job: Job,
        command: Sequence[str] = (),
        *,
        env: Mapping[str, str] | None = None,
        terminal: tuple[int, int] | None = None,
    ) -> AsyncIterator[Process]:
        """Run a shell, or `command`, in an `interactive` job. Its exit code becomes the job's."""
        await self.wait_until_running(job.id)
        restarts = (await self.get(job.id)).restarts
        line = shell.once_ready(command)
        async with self.exec(job.id, line, env=env, terminal=terminal) as process:
            yield process
        if process.exit_code is None:
            return
        for rank in reversed(range(1 if job.spec.ray else job.spec.replicas)):
            with contextlib.suppress(ProrataError):  # It may end before it can answer.
                ending = shell.once_ready(shell.ending_with(0 if rank else process.exit_code))
                async with self.exec(job.id, ending, rank=rank) as last:
                    await last.communicate()
        with contextlib.suppress(TimeoutError):  # Its outputs are kept even if it is killed.
            async with (
                asyncio.timeout(_PARTING_SECONDS),
                contextlib.aclosing(self.watch(job.id)) as changes,
            ):
                async for seen in changes:
                    if seen.waiting or seen.restarts > restarts:
                        break

    async def _attend(self, job_id: str) -> None:
        stub: Any = ReplicasStub(self._channel)
        while True:
            call = stub.Attend(_id(job_id), metadata=self.endpoint.metadata)
            try:
                async for _ in call:
                    pass
            except grpc.aio.AioRpcError as failure:
                await self._wait_or_raise(failure, math.inf)
            finally:
                call.cancel()

    async def _control(self, change: Change, job_ids: Sequence[str], filters: Filters) -> Changed:
        _check_printable(filters.get("role"), filters.get("owner"), filters.get("name"))
        ids = [_id(each).value for each in job_ids]
        change.selector.CopyFrom(jobs_pb2.Selector(job_ids=ids, **filters))
        return await self._unary(self._stub.Control, change)


def _add_steps(pipeline: jobs_pb2.Pipeline, jobs: Sequence[JobRequest]) -> None:
    """A working directory that several jobs have is sent once."""
    places: dict[tuple[Path, tuple[str, ...]], int] = {}
    total_bytes = 0
    for job in jobs:
        step = pipeline.steps.add(spec=job.spec)
        total_bytes += step.ByteSize()
        if job.working_dir:
            if (which := (job.working_dir.resolve(), job.exclude)) not in places:
                places[which] = len(places)
                pipeline.working_dirs.append(data := pack(job.working_dir, job.exclude))
                total_bytes += len(data)
            step.working_dir = places[which]
        if total_bytes > _PIPELINE_BYTES:
            raise OverLimit(
                f"the jobs and their working directories pass {_PIPELINE_BYTES >> 20} MiB "
                "together; let them share a directory, or leave files out with `exclude`"
            )


def _check_printable(*texts: str | None) -> None:
    if unprintable := next((text for text in texts if text and not text.isprintable()), None):
        raise Invalid(f"{quoted(unprintable)} has a character that no name can; type it again")


def _id(job_id: str) -> JobID:
    if not (job_id.isascii() and job_id.isdecimal()):
        raise Invalid(f"{quoted(job_id)} is not a job's id, which is a number; see `prorata jobs`")
    return JobID(value=job_id)


def _place_after(chunk: LogChunk) -> LogChunk:
    return LogChunk(rank=chunk.rank, attempt=chunk.attempt, stream=chunk.stream, end=chunk.end)


def _disconnected(last: Job) -> Job:
    job = Job()
    job.CopyFrom(last)
    job.reason_code, job.reason = "disconnected", "the job queue cannot be reached; still trying"
    job.remedy = "see `prorata status`"
    return job
