"""The whole job queue in one event loop, with no Ray."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Coroutine
from functools import partial
from pathlib import Path

from prorata_core import rpc
from prorata_core.access import relay_key
from prorata_core.endpoint import Endpoint
from prorata_core.errors import ProrataError, StorageError, Unavailable
from prorata_core.runtime.audit_log import EXPIRY_INTERVAL_SECONDS
from prorata_core.settings.logs import LogSettings
from prorata_core.store import Superseded
from prorata_core.store_url import StoreUrl
from prorata_core.wire import browse_pb2_grpc, jobs_pb2_grpc, ray_jobs_pb2_grpc, replicas_pb2_grpc
from prorata_jobs.service import keeping, leavers
from prorata_jobs.service.browse_service import BrowseService
from prorata_jobs.service.cluster_facts import ClusterFacts
from prorata_jobs.service.grpc_service import JobsService
from prorata_jobs.service.kept_files import KeptFiles
from prorata_jobs.service.logs.archive import LogArchive
from prorata_jobs.service.logs.collector import LogCollector
from prorata_jobs.service.ray_jobs_service import RayJobsService
from prorata_jobs.service.replicas_service import ReplicasService
from prorata_jobs.service.scheduler import JobScheduler
from prorata_jobs.service.storage import Storage
from prorata_sdk import Driver, Operator

_log = logging.getLogger("prorata.jobs")

_LOOPBACK = "127.0.0.1"
_RESUBSCRIBE_SECONDS = 1.0
_BOOKING_POLL_SECONDS = 2.0
_TEND_SECONDS = 0.5
_EXPIRY_SECONDS = 60.0
_SWEEP_SECONDS = 2.0


class QueueServer:
    """It must run on the master's machine, with the admin's token."""

    def __init__(
        self,
        endpoint: Endpoint,
        state_dir: Path,
        archive_dir: Path,
        settings: LogSettings,
        store: StoreUrl | None = None,
        term: int | None = None,
    ) -> None:
        """With a `store`, the directories are not used. `term` is its master's, if elected."""
        self._endpoint = endpoint
        self._open_kept = (
            partial(keeping.in_postgres, store, term)
            if store
            else partial(keeping.in_files, state_dir, archive_dir)
        )
        self._settings = settings
        self._stack = contextlib.AsyncExitStack()

    async def start(self) -> None:
        """Returns once the master, however long that takes, relays users' calls to it."""
        try:
            await self._start()
        except BaseException:
            await self.stop()
            raise

    async def stop(self) -> None:
        """Stop serving. The jobs go on, for the next start to take over."""
        await self._stack.aclose()

    @property
    def is_superseded(self) -> bool:
        """Whether its store is no longer as it left it, so that only a new start can go on."""
        return isinstance(self._storage.failure, Superseded)

    async def _start(self) -> None:
        kept = await self._stack.enter_async_context(self._open_kept())
        self._storage = Storage(kept.store, kept.working_dirs)
        self._stack.push_async_callback(self._storage.close)
        # Users come through the master, so when it is away they are retrying already.
        operator = await self._stack.enter_async_context(
            Operator(self._endpoint, patience_seconds=0)
        )
        server = rpc.new_server()
        address = f"{_LOOPBACK}:{rpc.listen(server, _LOOPBACK, 0)}"
        jobs = self._storage.queue.jobs
        archive = await asyncio.to_thread(LogArchive, kept.logs, self._settings, jobs)
        logs = LogCollector(archive, operator, lambda: self._scheduler.driver.id)
        self._stack.push_async_callback(logs.stop)
        self._scheduler: JobScheduler = JobScheduler(self._storage, logs, address)
        scheduler = self._scheduler
        self._facts = ClusterFacts(operator, lambda: scheduler.driver.id)
        files = KeptFiles(self._storage, kept.files, self._settings)
        await files.load()
        key = relay_key(self._endpoint.token)
        service = JobsService(self._storage, scheduler, logs, self._facts, files, key)
        replicas = ReplicasService(self._storage, scheduler, files, key)
        ray_jobs = RayJobsService(self._storage, scheduler, logs, self._facts, key)
        ray_jobs_pb2_grpc.add_RayJobsServicer_to_server(ray_jobs, server)
        replicas_pb2_grpc.add_ReplicasServicer_to_server(replicas, server)
        jobs_pb2_grpc.add_JobsServicer_to_server(service, server)
        browse = BrowseService(self._storage.queue, self._facts, key)
        browse_pb2_grpc.add_BrowseServicer_to_server(browse, server)
        driving = self._spawn(self._drive())
        await server.start()
        self._stack.push_async_callback(server.stop, None)
        subscribing = self._spawn(scheduler.subscribed.wait())
        await asyncio.wait([driving, subscribing], return_when=asyncio.FIRST_COMPLETED)
        if driving.done():
            driving.result()
        self._spawn(self._follow_bookings())
        self._spawn(leavers.hold_their_jobs(operator, self._storage, scheduler.pass_on_orders))
        self._spawn(self._tend_store(files))
        self._spawn(_tend_replicas(files, replicas))
        self._spawn(self._expire_audit_log())
        self._spawn(_expire_logs(archive))

    def _spawn(self, work: Coroutine[None, None, object]) -> asyncio.Task[object]:
        task = asyncio.create_task(work)
        self._stack.push_async_callback(asyncio.wait, [task])
        self._stack.callback(task.cancel)
        return task

    async def _drive(self) -> None:
        while True:
            try:
                await Driver(self._scheduler, self._endpoint, patience_seconds=math.inf).run()
            except ProrataError as error:
                if not self._scheduler.subscribed.is_set():
                    raise
                # As when an operator tears the framework down: that ends tasks, and not jobs.
                _log.error("the subscription has ended, and will be made again: %s", error)
            await asyncio.sleep(_RESUBSCRIBE_SECONDS)

    async def _tend_store(self, files: KeptFiles) -> None:
        while True:
            files.store_problem = await self._storage.tend()
            self._scheduler.report_problem(files.store_problem)
            await asyncio.sleep(_TEND_SECONDS)

    async def _expire_audit_log(self) -> None:
        while True:
            with contextlib.suppress(StorageError):
                await self._storage.expire_audit_log()
            await asyncio.sleep(EXPIRY_INTERVAL_SECONDS)

    async def _follow_bookings(self) -> None:
        """News can be lost with a connection, so it only hastens the next look."""
        news = self._scheduler.booking_news
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_BOOKING_POLL_SECONDS):
                    await news.wait()
            news.clear()
            with contextlib.suppress(Unavailable, StorageError):
                await self._look_at_bookings()

    async def _look_at_bookings(self) -> None:
        queue, seen = self._storage.queue, self._facts.awaited_bookings
        awaited = queue.awaited_bookings()
        for role in seen.keys() - awaited.keys():
            del seen[role]
        for role, name in awaited.items():
            waiting = list(queue.role_queues.get(role, ()))
            if booking := await self._facts.booking(name):
                seen[role] = booking
            queue.booking_seen(waiting, booking, self._storage.now())
            self._scheduler.pass_on_orders()
            await self._storage.save()


async def _tend_replicas(files: KeptFiles, replicas: ReplicasService) -> None:
    while True:
        for chore in files.tend, replicas.kill_abandoned:
            with contextlib.suppress(Unavailable, StorageError):
                await chore()
        await asyncio.sleep(_SWEEP_SECONDS)


async def _expire_logs(archive: LogArchive) -> None:
    while True:
        archive.expire(time.time())
        await asyncio.sleep(_EXPIRY_SECONDS)
