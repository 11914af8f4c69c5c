"""What the pages show of jobs. The queue is asked in the viewer's name."""

import shlex
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc
from aiohttp import web

from prorata_core import rpc
from prorata_core.errors import Invalid
from prorata_core.presenters import Json
from prorata_core.presenters.jobs import job_json, launch_json
from prorata_core.wire import jobs_pb2, jobs_pb2_grpc
from prorata_master.server.http.site import Site

_TAIL_BYTES = 32 << 10
_TIMEOUT_SECONDS = 10.0
_LAUNCHES = 50
_STATES = {
    "": [],
    "waiting": [jobs_pb2.WAITING],
    "running": [jobs_pb2.RUNNING, jobs_pb2.STOPPING],
    "succeeded": [jobs_pb2.SUCCEEDED],
    "failed": [jobs_pb2.FAILED, jobs_pb2.KILLED],
}


class JobData:
    def __init__(self, site: Site) -> None:
        self._site = site

    async def page(self, request: web.Request) -> Json:
        state = request.query.get("state", "")
        if state not in _STATES:
            raise Invalid(f"state must be one of {', '.join(filter(None, _STATES))}")
        query = jobs_pb2.Query(states=_STATES[state], after=request.query.get("after"), limit=50)
        async with self._queue(request) as (queue, options):
            page = await queue.List(query, **options)
        counts = {name.lower(): count for name, count in page.counts.items()}
        jobs = [_summary(job) for job in page.jobs]
        return {"now": time.time(), "jobs": jobs, "next": page.next, "counts": counts}

    async def one(self, request: web.Request) -> Json:
        job_id, rank = request.query.get("id", ""), request.query.get("rank", "0")
        async with self._queue(request) as (queue, options):
            job = await queue.Get(jobs_pb2.JobID(value=job_id), **options)
            launches = [each for each in job.launches if str(each.rank) == rank]
            logs: dict[str, bytes] = {"stdout": b"", "stderr": b""}
            problem = ""
            if not self._site.principal(request).may_touch(job.owner):
                problem = f"only {job.owner} and operators may read this job's output"
            elif launches:
                latest = max(launches, key=lambda launch: launch.attempt)
                query = jobs_pb2.LogQuery(job_id=job.id, rank=latest.rank, tail_bytes=_TAIL_BYTES)
                async for chunk in queue.Logs(query, **options):
                    if chunk.attempt == latest.attempt:
                        stream = chunk.Stream.Name(chunk.stream).lower()
                        logs[stream] = (logs[stream] + chunk.data)[-_TAIL_BYTES:]
                        problem = chunk.problem or problem
        return _summary(job) | {
            "now": time.time(),
            "launches": [launch_json(launch) for launch in job.launches[:_LAUNCHES]],
            "logs": {stream: data.decode(errors="replace") for stream, data in logs.items()},
            "log_problem": problem,
        }

    @asynccontextmanager
    async def _queue(self, request: web.Request) -> AsyncIterator[tuple[Any, Json]]:
        stub = jobs_pb2_grpc.JobsStub(await self._site.jobs.channel())
        metadata = self._site.jobs.metadata(self._site.principal(request))
        try:
            yield stub, {"metadata": metadata, "timeout": _TIMEOUT_SECONDS}
        except grpc.aio.AioRpcError as failure:
            raise rpc.error_from(failure) from None


def _summary(job: jobs_pb2.Job) -> Json:
    spec = job.spec
    traits = [trait for trait in ("gang", "preemptible", "ray") if getattr(spec, trait)]
    traits += [f"{rule} {label}" for rule in ("same", "spread") if (label := getattr(spec, rule))]
    return job_json(job) | {
        "command": shlex.join(spec.command)[:2000],
        "traits": traits,
    }
