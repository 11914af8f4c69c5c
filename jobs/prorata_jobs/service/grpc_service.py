"""The gRPC service `prorata.v1.jobs.Jobs`."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Sequence

from prorata_core import audit
from prorata_core.access import Principal
from prorata_core.wire import jobs_pb2, jobs_pb2_grpc
from prorata_core.wire.principals_pb2 import AuditLog, AuditQuery
from prorata_jobs.core import admission, rights, views
from prorata_jobs.core.model import FINAL_STATES, Job
from prorata_jobs.core.rights import Right
from prorata_jobs.service import controls
from prorata_jobs.service.calls import Context, relayed
from prorata_jobs.service.cluster_facts import ClusterFacts
from prorata_jobs.service.intake import Intake
from prorata_jobs.service.kept_files import KeptFiles
from prorata_jobs.service.logs.collector import LogCollector
from prorata_jobs.service.logs.reader import LogReader
from prorata_jobs.service.scheduler import JobScheduler
from prorata_jobs.service.slices import made_in_slices
from prorata_jobs.service.storage import Storage
from prorata_jobs.service.watching import let_changes_gather

# Reasons change without any news of the job, so a watcher's is looked up this often.
_REASON_SECONDS = 1.0


class JobsService(jobs_pb2_grpc.JobsServicer):
    def __init__(
        self,
        storage: Storage,
        scheduler: JobScheduler,
        logs: LogCollector,
        facts: ClusterFacts,
        kept: KeptFiles,
        relay_key: str,
    ) -> None:
        self._storage = storage
        self._queue = storage.queue
        self._scheduler = scheduler
        self._logs = logs
        self._facts = facts
        self._kept = kept
        self._relay_key = relay_key
        self._intake = Intake(storage, scheduler, facts)

    async def Submit(self, request: jobs_pb2.Submission, context: Context) -> jobs_pb2.Job:
        async with relayed(context, self._relay_key) as caller:
            job = await self._intake.submit(request, caller)
            return views.summary(self._queue, job, views.MasterView(time.time()))

    async def SubmitAll(self, request: jobs_pb2.Pipeline, context: Context) -> jobs_pb2.Page:
        async with relayed(context, self._relay_key) as caller:
            jobs = await self._intake.submit_all(request, caller)
            view = views.MasterView(time.time())
            summaries = (views.summary(self._queue, job, view) for job in jobs)
            return jobs_pb2.Page(jobs=await made_in_slices(summaries))

    async def DryRun(self, request: jobs_pb2.Pipeline, context: Context) -> jobs_pb2.Page:
        async with relayed(context, self._relay_key) as caller:
            return jobs_pb2.Page(jobs=await self._intake.dry_run(request, caller))

    async def Rerun(self, request: jobs_pb2.Repetition, context: Context) -> jobs_pb2.Job:
        async with relayed(context, self._relay_key) as caller:
            job = await self._intake.rerun(request, caller)
            return views.summary(self._queue, job, views.MasterView(time.time()))

    async def Control(self, request: jobs_pb2.Change, context: Context) -> jobs_pb2.Changed:
        async with relayed(context, self._relay_key) as caller:
            limited = request.HasField("time_limit_seconds")
            roles = admission.configs_in(await self._facts.role_tree.get()) if limited else {}
            pass_on = self._scheduler.pass_on_orders
            return await controls.carry_out(request, caller, roles, self._storage, pass_on)

    async def Get(self, request: jobs_pb2.JobID, context: Context) -> jobs_pb2.Job:
        async with relayed(context, self._relay_key) as caller:
            job = views.find(self._queue, request.value, caller, Right.SEE)
            so_far = await self._facts.used_so_far(job) if request.measure else {}
            [message] = await self._summaries([job], caller, age_seconds=0)
            message.launches.extend(views.launches(job, so_far))
            if rights.allows(caller, job, Right.OWN):
                message.kept.extend(self._kept.of(job))
            return message

    async def List(self, request: jobs_pb2.Query, context: Context) -> jobs_pb2.Page:
        async with relayed(context, self._relay_key) as caller:
            jobs, more, counts = views.select(self._queue, request, caller)
            summaries = await self._summaries(jobs, caller, age_seconds=_REASON_SECONDS / 4)
            return jobs_pb2.Page(jobs=summaries, next=jobs[-1].id if more else None, counts=counts)

    async def Kill(self, request: jobs_pb2.JobID, context: Context) -> jobs_pb2.Job:
        async with relayed(context, self._relay_key) as caller:
            job = views.find(self._queue, request.value, caller, Right.MANAGE)
            if not (job.result or job.killed_by):
                self._storage.audit(caller, "kill job", job)
            self._queue.kill(job, caller.name, self._storage.now())
            self._scheduler.pass_on_orders()
            await self._storage.save_change("kill")
            message = views.summary(self._queue, job, views.MasterView(time.time()))
            return rights.shown_to(caller, message)

    async def Watch(self, request: jobs_pb2.JobID, context: Context) -> AsyncIterator[jobs_pb2.Job]:
        async with relayed(context, self._relay_key) as caller:
            job = views.find(self._queue, request.value, caller, Right.SEE)
            told = jobs_pb2.Job()
            with self._storage.watching(job) as changed:
                while told.state not in FINAL_STATES:
                    changed.clear()
                    [message] = await self._summaries(
                        [job], caller, age_seconds=_REASON_SECONDS / 2
                    )
                    if message.state in FINAL_STATES:
                        # Whoever waits for a job may give up its nodes next.
                        await self._logs.catch_up(job)
                    if message != told:
                        yield (told := message)
                        await let_changes_gather(job, changed)
                        continue
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_REASON_SECONDS):
                            await changed.wait()

    async def Logs(
        self, request: jobs_pb2.LogQuery, context: Context
    ) -> AsyncIterator[jobs_pb2.LogChunk]:
        async with relayed(context, self._relay_key) as caller:
            job = views.find(self._queue, request.job_id, caller, Right.OWN)
            await self._scheduler.subscribed.wait()
            reader = LogReader(self._logs, job, request)
            with self._storage.watching(job) as changed:
                async for chunk in reader.chunks(changed):
                    yield chunk

    async def Audit(self, request: AuditQuery, context: Context) -> AuditLog:
        async with relayed(context, self._relay_key) as caller:
            audit.check_query(caller, request)
            return await self._storage.audit_log(request)

    async def _summaries(
        self, jobs: Sequence[Job], caller: Principal, age_seconds: float
    ) -> list[jobs_pb2.Job]:
        master_view = await self._facts.master_view(jobs, age_seconds)
        return [
            rights.shown_to(caller, views.summary(self._queue, job, master_view)) for job in jobs
        ]
