"""The gRPC service `prorata.v1.ray_jobs.RayJobs`, to which the master relays Ray's Jobs API.

A submission id is its job's key, so each principal has ids of its own, and they are stored.
"""

import asyncio
import contextlib
import functools
import json
from collections.abc import AsyncIterator, Callable, Sequence

from prorata_core.access import Principal
from prorata_core.errors import Conflict, Invalid, NotFound, quoted
from prorata_core.queue_link import RAY_CONFIG_VARIABLE
from prorata_core.wire import jobs_pb2, ray_jobs_pb2_grpc
from prorata_core.wire.jobs_pb2 import Change, LogQuery, Selector
from prorata_core.wire.ray_jobs_pb2 import Piece, Request
from prorata_jobs.core import views
from prorata_jobs.core.model import Job
from prorata_jobs.http import answers, submitting
from prorata_jobs.http.models import RuntimeEnv, parse_submission
from prorata_jobs.service import controls
from prorata_jobs.service.calls import Context, relayed
from prorata_jobs.service.cluster_facts import ClusterFacts
from prorata_jobs.service.intake import Intake
from prorata_jobs.service.logs.collector import LogCollector
from prorata_jobs.service.logs.reader import LogReader
from prorata_jobs.service.packages import Packages
from prorata_jobs.service.scheduler import JobScheduler
from prorata_jobs.service.storage import Storage

_KEY_PREFIX = "ray-job/"
_JOBS_AT_A_TIME = 100
_REASON_SECONDS = 2.0

_Handler = Callable[["RayJobsService", Request, Principal], AsyncIterator[str]]
_Method = Callable[["RayJobsService", Request, Context], AsyncIterator[Piece]]


def _route(handler: _Handler) -> _Method:
    """The handler is told who is calling, and yields the text of its answer."""

    @functools.wraps(handler)
    async def method(
        service: "RayJobsService", request: Request, context: Context
    ) -> AsyncIterator[Piece]:
        async with relayed(context, service.relay_key) as caller:
            async for text in handler(service, request, caller):
                yield Piece(text=text)

    return method


class RayJobsService(ray_jobs_pb2_grpc.RayJobsServicer):
    def __init__(
        self,
        storage: Storage,
        scheduler: JobScheduler,
        logs: LogCollector,
        facts: ClusterFacts,
        relay_key: str,
    ) -> None:
        self.relay_key = relay_key
        self._storage = storage
        self._queue = storage.queue
        self._scheduler = scheduler
        self._logs = logs
        self._facts = facts
        self._intake = Intake(storage, scheduler, facts)
        self._packages = Packages(storage)

    @_route
    async def Version(self, request: Request, caller: Principal) -> AsyncIterator[str]:
        yield json.dumps(answers.versions())

    @_route
    async def FindPackage(self, request: Request, caller: Principal) -> AsyncIterator[str]:
        # Other packages are named for their content. A wheel that was rebuilt keeps its name.
        if request.name.endswith(".whl"):
            raise NotFound("a wheel is uploaded with each submission")
        self._packages.find(caller.name, request.name)
        yield "{}"

    @_route
    async def PutPackage(self, request: Request, caller: Principal) -> AsyncIterator[str]:
        await self._packages.put(caller.name, request.name, request.body)
        yield "{}"

    @_route
    async def Submit(self, request: Request, caller: Principal) -> AsyncIterator[str]:
        given = parse_submission(request.body)
        name = submitting.id_for(given)
        spec = submitting.spec_for(given, name, functools.partial(self._job_id, caller))
        archive = await self._archive(given.runtime_env or RuntimeEnv(), caller)
        if self._intake.knows(caller, key := _KEY_PREFIX + name):
            raise Invalid(f"submission {quoted(name)} already exists; delete it, or use another id")
        await self._intake.submit(
            jobs_pb2.Submission(spec=spec, working_dir=archive, key=key), caller
        )
        yield json.dumps({"job_id": name, "submission_id": name})

    @_route
    async def List(self, request: Request, caller: Principal) -> AsyncIterator[str]:
        jobs = [job for job in self._queue.jobs.values() if _is_submission_of(caller, job)]
        yield "["
        for start in range(0, len(jobs), _JOBS_AT_A_TIME):
            some = jobs[start : start + _JOBS_AT_A_TIME]
            yield "," * bool(start) + ",".join(await self._details(some, _REASON_SECONDS / 4))
        yield "]"

    @_route
    async def Get(self, request: Request, caller: Principal) -> AsyncIterator[str]:
        job = self._find(caller, request.name)
        if job.result:
            await self._logs.catch_up(job)  # Whoever waits for a job may give up its nodes next.
        yield (await self._details([job], age_seconds=0))[0]

    @_route
    async def Stop(self, request: Request, caller: Principal) -> AsyncIterator[str]:
        job = self._find(caller, request.name)
        if unfinished := job.result is None:
            kill = Change(action=Change.KILL, selector=Selector(job_ids=[job.id]))
            pass_on = self._scheduler.pass_on_orders
            await controls.carry_out(kill, caller, {}, self._storage, pass_on)
        yield json.dumps({"stopped": unfinished})

    @_route
    async def Delete(self, request: Request, caller: Principal) -> AsyncIterator[str]:
        job = self._find(caller, request.name)
        if job.result is None:
            raise Conflict(f"submission {quoted(request.name)} has not ended; stop it first")
        self._storage.audit(caller, "delete submission", job)
        self._queue.release_key(job)
        await self._storage.save_change("deletion")
        yield json.dumps({"deleted": True})

    @_route
    async def Logs(self, request: Request, caller: Principal) -> AsyncIterator[str]:
        job = self._find(caller, request.name)
        yield '{"logs": "'
        async for text in self._output(job, follow=False):
            yield json.dumps(text)[1:-1]
        yield '"}'

    @_route
    async def Tail(self, request: Request, caller: Principal) -> AsyncIterator[str]:
        job = self._find(caller, request.name)
        yield ""
        async for reason in self._reasons_to_wait(job):
            yield f"prorata: job {job.id} is waiting: {reason}\n"
        async for text in self._output(job, follow=True):
            yield text

    def _submission(self, caller: Principal, name: str) -> Job | None:
        """As in Ray, the name is a submission id or else a job's id."""
        keyed = self._queue.catalog.submitted(caller.name, _KEY_PREFIX + name)
        job = keyed[0] if keyed else self._queue.jobs.get(name)
        return job if job and _is_submission_of(caller, job) else None

    def _find(self, caller: Principal, name: str) -> Job:
        if job := self._submission(caller, name):
            return job
        raise NotFound(f"{caller.name} has no submission {quoted(name)}; see `ray job list`")

    def _job_id(self, caller: Principal, name: str) -> str:
        return job.id if (job := self._submission(caller, name)) else name

    async def _archive(self, runtime_env: RuntimeEnv, caller: Principal) -> bytes:
        directory, modules = runtime_env.package_names()
        names = [directory, *modules] if directory else modules
        submitting.check_size(sum(self._packages.find(caller.name, name) for name in names))
        data = {name: self._packages.read(caller.name, name) for name in names}
        return await asyncio.to_thread(
            submitting.archive_of,
            data[directory] if directory else b"",
            {name: data[name] for name in modules},
        )

    async def _details(self, jobs: Sequence[Job], age_seconds: float) -> list[str]:
        names = [job.key.removeprefix(_KEY_PREFIX) for job in jobs]
        view = await self._facts.master_view(jobs, age_seconds)
        summaries = (views.summary(self._queue, job, view) for job in jobs)
        return [json.dumps(each) for each in map(answers.details, summaries, names)]

    async def _reasons_to_wait(self, job: Job) -> AsyncIterator[str]:
        """Until it first starts. Ray's client would otherwise show nothing, perhaps for hours."""
        told = ""
        with self._storage.watching(job) as changed:
            while job.started_at is None and job.result is None:
                changed.clear()
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), _REASON_SECONDS)
                view = await self._facts.master_view([job], _REASON_SECONDS / 2)
                summary = views.summary(self._queue, job, view)
                if summary.state == jobs_pb2.WAITING and summary.reason_code != told:
                    told = summary.reason_code
                    yield answers.message_of(summary)

    async def _output(self, job: Job, *, follow: bool) -> AsyncIterator[str]:
        await self._scheduler.subscribed.wait()
        reader = LogReader(self._logs, job, LogQuery(job_id=job.id, follow=follow))
        with self._storage.watching(job) as changed:
            async for text in answers.text_of(reader.chunks(changed)):
                yield text


def _is_submission_of(caller: Principal, job: Job) -> bool:
    is_ours = job.owner == caller.name and job.key.startswith(_KEY_PREFIX)
    return is_ours and RAY_CONFIG_VARIABLE in job.spec.environment
