"""The queue as a framework: events go to the core, and its orders to the driver."""

import asyncio
import logging
from collections.abc import Sequence

from prorata_core import limits
from prorata_core.errors import StorageError
from prorata_core.logs import log_lines
from prorata_core.queue_link import ADDRESS_LABEL, FRAMEWORK_KEY, PROBLEM_LABEL, Unsaved
from prorata_core.wire.bookings_pb2 import Booking
from prorata_jobs.core.dispatch import Dispatcher
from prorata_jobs.core.model import Launch
from prorata_jobs.service.logs.archive import LaunchKey
from prorata_jobs.service.logs.collector import LogCollector
from prorata_jobs.service.storage import Storage
from prorata_sdk import Framework, Offer, TaskState, Update

_log = logging.getLogger("prorata.jobs")


class JobScheduler(Framework):
    def __init__(self, storage: Storage, logs: LogCollector, address: str) -> None:
        """The master relays users' calls to `address`."""
        super().__init__(
            "jobs",
            roles=(),
            key=FRAMEWORK_KEY,
            failover_seconds=limits.DURATION_SECONDS,
            labels={ADDRESS_LABEL: address},
        )
        self.subscribed = asyncio.Event()
        self.booking_news = asyncio.Event()
        self._address = address
        self._problem = ""
        self._unlogged: list[str] = []
        self._storage = storage
        self._logs = logs
        self._queue = storage.queue
        self._dispatcher = Dispatcher(storage.queue, storage.archives.read)

    def pass_on_orders(self) -> None:
        """The driver sends them after the next `checkpoint`."""
        self._dispatcher.pass_on_orders(self.driver)

    def report_problem(self, problem: str) -> None:
        """Tell the master, which answers for the cluster's health, what is wrong with the store."""
        if problem != self._problem:
            self._problem = problem
            labels = {ADDRESS_LABEL: self._address, PROBLEM_LABEL: problem}
            self.driver.update(labels={key: value for key, value in labels.items() if value})

    async def on_start(self) -> None:
        self._problem = ""  # A new driver has only the first labels.
        for launch in self._queue.live_launches():
            self.driver.adopt(launch.task_id, launch.agent_id)
        self._queue.restate()
        self._storage.on_timer = self.pass_on_orders
        self._storage.step_soon()  # It sets the alarm for the schedules that were stored.
        self.pass_on_orders()

    async def on_connected(self) -> None:
        _log.info("subscribed as %s", self.driver.id)
        self._logs.resume(self._queue.jobs.values())
        self.subscribed.set()
        self.booking_news.set()

    async def on_offers(self, offers: Sequence[Offer]) -> None:
        for offer in offers:
            self._fill([offer])
        self.pass_on_orders()

    async def on_gang(self, offers: Sequence[Offer]) -> None:
        self._fill(offers)
        self.pass_on_orders()

    async def on_update(self, update: Update) -> None:
        found = None
        if update.ended:
            task_id = update.task_id
            self._unlogged.append(f"task {task_id} is {update.state.name} {update.message!r}")
            found = self._find(task_id)
        self._queue.updated(update, self._storage.now())
        if found and not update.returned:
            output, never_began = update.status.output, update.state is TaskState.DROPPED
            counted = never_began or update.status.HasField("output")
            sizes = (output.stdout, output.stderr) if counted else None
            self._logs.ended(*found, sizes, update.status.data)
        self.pass_on_orders()

    async def on_output(self, task_id: str, stdout_bytes: int, stderr_bytes: int) -> None:
        if found := self._find(task_id):
            self._logs.wrote(*found, (stdout_bytes, stderr_bytes))

    async def on_booking(self, booking: Booking) -> None:
        self.booking_news.set()

    async def checkpoint(self) -> None:
        log_lines(_log, self._unlogged)
        self._unlogged = []
        try:
            await self._storage.save()
        except StorageError as error:
            raise Unsaved(str(error)) from None

    def _find(self, task_id: str) -> tuple[LaunchKey, Launch] | None:
        if (live := self._queue.live_launch(task_id)) is None:
            return None
        group, launch = live
        return LaunchKey(group.job, launch.rank, group.attempt_count, task_id), launch

    def _fill(self, offers: Sequence[Offer]) -> None:
        if self._storage.failure:
            return  # A launch that is not stored could be made twice.
        # An agent keeps only so many tasks' output, so launches must not outrun its copying.
        prefetch = not self._logs.is_behind(offers[0].agent_id)
        try:
            for launch in self._dispatcher.fill(offers, self._storage.now(), prefetch=prefetch):
                self._unlogged.append(f"task {launch.task_id} is launched on {launch.agent_id}")
        except StorageError as error:
            _log.warning("a job waits for its working directory: %s", error)
