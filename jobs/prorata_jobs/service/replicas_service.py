"""The gRPC service `prorata.v1.replicas.Replicas`."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator

from prorata_core.access import AGENT, Principal
from prorata_core.endpoint import is_loopback, split_address
from prorata_core.errors import Conflict, Denied, Invalid
from prorata_core.ray_glue import loopback
from prorata_core.wire import jobs_pb2, replicas_pb2_grpc
from prorata_core.wire.replicas_pb2 import Addresses, KeptQuery, Location, Piece
from prorata_core.wire.tunnels_pb2 import Target
from prorata_jobs.core import locating, views
from prorata_jobs.core.model import Job
from prorata_jobs.core.rights import Right
from prorata_jobs.service.calls import Context, relayed
from prorata_jobs.service.kept_files import Kept, KeptFiles, Slot
from prorata_jobs.service.scheduler import JobScheduler
from prorata_jobs.service.storage import Storage

ABANDONED_SECONDS = 30.0
"""An interactive job is killed once it has had no client for this long."""


class ReplicasService(replicas_pb2_grpc.ReplicasServicer):
    def __init__(
        self, storage: Storage, scheduler: JobScheduler, kept: KeptFiles, relay_key: str
    ) -> None:
        self._storage = storage
        self._queue = storage.queue
        self._scheduler = scheduler
        self._kept = kept
        self._relay_key = relay_key
        self._clients = Counter[Job]()
        self._alone_since: dict[Job, float] = {}

    async def Locate(self, request: Target, context: Context) -> Location:
        async with relayed(context, self._relay_key) as caller:
            await self._scheduler.subscribed.wait()
            job, launch, attempt = locating.locate(self._queue, request, caller)
            if request.port:
                _check_unfinished(job)
            return Location(
                job_id=job.id,
                framework_id=self._scheduler.driver.id,
                launch=views.launch_message(launch, attempt),
                port=locating.port_of(job, launch, request.port) if request.port else None,
                environment=_ray_variables(job) if job.spec.ray and launch.live else None,
                outputs=job.spec.outputs,
                kept=self._kept.of(job, launch.rank),
            )

    async def FindService(self, request: Target, context: Context) -> Addresses:
        async with relayed(context, self._relay_key) as caller:
            jobs = locating.jobs_called(self._queue, request.job, caller, Right.SEE)
            if not any(job.spec.service for job in jobs):
                raise Invalid(f"job {jobs[0].id} is not a service; submit it with --service")
            _check_unfinished(jobs[0])
            ready = [x for job in jobs for x in locating.ready_launches(job)]
            return Addresses(addresses=[x.service_address for x in ready if x.service_address])

    async def Attend(
        self, request: jobs_pb2.JobID, context: Context
    ) -> AsyncIterator[jobs_pb2.JobID]:
        async with relayed(context, self._relay_key) as caller:
            job = views.find(self._queue, request.value, caller, Right.OWN)
            self._clients[job] += 1
            try:
                yield request
                await asyncio.Future()
            finally:
                self._clients -= Counter([job])
                if job.spec.interactive:
                    self._alone_since[job] = time.monotonic()

    async def Keep(self, request: Piece, context: Context) -> Piece:
        """An answer with `last` says that the queue has no use for the rest."""
        async with relayed(context, self._relay_key) as caller:
            _check_agent(caller)
            # An attempt that has been written off must not replace what its successor has left.
            if (live := self._queue.live_launch(request.task_id)) is None:
                return Piece(last=True)
            group, launch = live
            may_run_again = group.job.spec.gang or group.job.spec.restart or not request.succeeded
            if request.kind == Kept.CHECKPOINT and not (may_run_again or group.job.spec.outputs):
                return Piece(last=True)
            slot = Slot(launch.rank, request.kind)
            await self._kept.take(group.job, slot, group.attempt_count, request)
            return Piece()

    async def ReadKept(self, request: KeptQuery, context: Context) -> AsyncIterator[Piece]:
        async with relayed(context, self._relay_key) as caller:
            if request.task_id:
                _check_agent(caller)
                if (live := self._queue.live_launch(request.task_id)) is None:
                    raise Conflict("the queue no longer counts on this task")
                job, rank = live[0].job, live[1].rank
            else:
                job, rank = views.find(self._queue, request.job_id, caller, Right.OWN), request.rank
            async for data in self._kept.read(job, Slot(rank, request.kind)):
                yield Piece(data=data)

    async def kill_abandoned(self) -> None:
        """Call it now and then. A job that never had a client is noticed once it runs."""
        now = time.monotonic()
        for job in self._queue.running_jobs:
            if job.spec.interactive:
                self._alone_since.setdefault(job, now)
        for job, since in list(self._alone_since.items()):
            if job.result or job.killed_by or job in self._clients:
                del self._alone_since[job]
            elif now - since >= ABANDONED_SECONDS:
                self._queue.kill(job, "the queue, since its terminal had gone", self._storage.now())
                self._scheduler.pass_on_orders()
                await self._storage.save()


def _check_unfinished(job: Job) -> None:
    if job.result:
        raise Conflict(f"job {job.id} has ended; see `prorata jobs {job.id}`")


def _check_agent(caller: Principal) -> None:
    """Under `auth: none` the agents are the admin, as everyone is."""
    if caller.name != AGENT.name and not caller.operator:
        raise Denied(f"{caller.name} is not an agent")


def _ray_variables(job: Job) -> dict[str, str]:
    """With these, `ray.init()` and `ray status` find the job's Ray."""
    head = job.groups[0].attempts[-1].launches[0].address
    variables = {"RAY_ADDRESS": head, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": job.ray_token}
    variables |= loopback.VARIABLES
    if not is_loopback(split_address(head)[0]):
        del variables[loopback.LOOPBACK_ONLY]
    return variables
