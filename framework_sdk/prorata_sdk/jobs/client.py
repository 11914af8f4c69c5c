"""Submitting and following jobs from Python."""

import asyncio
import math
import secrets
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Self, Unpack, cast

import grpc

from prorata_core import rpc
from prorata_core.errors import Invalid, quoted
from prorata_core.wire import jobs_pb2, jobs_pb2_grpc
from prorata_core.wire.jobs_pb2 import Job, JobID, LogChunk, Page
from prorata_sdk.demand import Shape
from prorata_sdk.jobs.options import JobOptions, JobRequest
from prorata_sdk.jobs.working_dir import pack
from prorata_sdk.transport import Client

_QUIET_OUTAGE_SECONDS = 5.0


class JobClient(Client):
    """A client of the job queue, for use in `async with`. A refusal is a `ProrataError`.

    Once `watch`, `wait` or a following `logs` has been answered, it reconnects for ever.
    """

    async def __aenter__(self) -> Self:
        self._channel = rpc.open_channel(self.endpoint)
        self._stub = cast("jobs_pb2_grpc.JobsAsyncStub", jobs_pb2_grpc.JobsStub(self._channel))
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._channel.close()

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

    async def get(self, job_id: str) -> Job:
        """The job, with its `launches`."""
        return await self._unary(self._stub.Get, _id(job_id))

    async def list(
        self,
        *,
        states: Iterable[jobs_pb2.State.ValueType] = (),
        role: str | None = None,
        owner: str | None = None,
        limit: int = 100,
        after: str | None = None,
    ) -> Page:
        """Up to 1,000 jobs, newest first. For the next page, pass this one's `next` as `after`."""
        if not f"{role}{owner}".isprintable():
            raise Invalid("the role or owner has a character that no name can; type it again")
        query = jobs_pb2.Query(states=states, role=role, owner=owner, limit=limit, after=after)
        return await self._unary(self._stub.List, query)

    async def kill(self, job_id: str) -> Job:
        """Returns once the order is stored. `wait` returns once it has been carried out."""
        return await self._unary(self._stub.Kill, _id(job_id))

    async def wait(self, job_id: str) -> Job:
        """Wait for the job to end, and return it."""
        async for job in self.watch(job_id):
            last = job
        return last

    async def watch(self, job_id: str) -> AsyncIterator[Job]:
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
