"""The queue as a framework: events go to the core, and its orders to the driver."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Sequence

from prorata_core import limits
from prorata_core.endpoint import join_address
from prorata_core.errors import ProrataError
from prorata_core.queue_link import ADDRESS_LABEL, FRAMEWORK_KEY, PROBLEM_LABEL
from prorata_core.resources import Ranges, Resources
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.bookings_pb2 import Booking
from prorata_jobs.core.model import Launch, Placement, ReplicaGroup
from prorata_jobs.core.tasks import task_for
from prorata_jobs.service.logs.archive import LaunchKey
from prorata_jobs.service.logs.collector import LogCollector
from prorata_jobs.service.storage import Storage
from prorata_sdk import Demand, Framework, Offer, Update

_log = logging.getLogger("prorata.jobs")

# Each task carries a copy of the working directory, and an agent's tasks go in one message.
_GANG_BYTES_PER_AGENT = limits.MESSAGE_BYTES * 3 // 4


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
        self._storage = storage
        self._logs = logs
        self._queue = storage.queue
        self._declared: dict[str, list[str]] = {}
        self._alarm: tuple[float, asyncio.TimerHandle] | None = None

    def pass_on_orders(self) -> None:
        """The driver sends them after the next `checkpoint`."""
        self._set_alarm(self._queue.next_wake())
        orders = self._queue.take_orders()
        if orders.demands and set(self.driver.roles) != self._queue.role_queues.keys():
            self.driver.update(roles=list(self._queue.role_queues))
        for role, demands in orders.demands.items():
            if role in self._queue.role_queues:
                self._declare(role, demands)
            else:
                self._declared.pop(role, None)
        for task_id in orders.kills:
            self.driver.kill(task_id)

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
        self.pass_on_orders()

    async def on_stop(self) -> None:
        self._set_alarm(None)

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
        if update.ended:
            _log.info("task %s is %s %r", update.task_id, update.state.name, update.message)
        found = self._find(update.task_id)
        self._queue.updated(update, time.time())
        if found and update.ended:
            output, counted = update.status.output, update.status.HasField("output")
            self._logs.ended(*found, (output.stdout, output.stderr) if counted else None)
        self.pass_on_orders()

    async def on_output(self, task_id: str, stdout_bytes: int, stderr_bytes: int) -> None:
        if found := self._find(task_id):
            self._logs.wrote(*found, (stdout_bytes, stderr_bytes))

    async def on_booking(self, booking: Booking) -> None:
        self.booking_news.set()

    async def checkpoint(self) -> None:
        await self._storage.save()

    def _find(self, task_id: str) -> tuple[LaunchKey, Launch] | None:
        if (live := self._queue.live_launch(task_id)) is None:
            return None
        group, launch = live
        return LaunchKey(group.job, launch.rank, group.attempt_count, task_id), launch

    def _set_alarm(self, at: float | None) -> None:
        if self._alarm and self._alarm[0] != at:
            self._alarm[1].cancel()
            self._alarm = None
        if at is not None and self._alarm is None:
            loop = asyncio.get_running_loop()
            self._alarm = at, loop.call_later(at - time.time(), self._wake, at)

    def _wake(self, at: float) -> None:
        self._alarm = None
        self._queue.advance(max(at, time.time()))  # The clock may have been set back since.
        self.pass_on_orders()

    def _declare(self, role: str, demands: list[Demand]) -> None:
        ids = [demand.id for demand in demands]
        for old in self._declared.get(role, ()):
            # A demand that is replaced keeps its place, so several are declared afresh.
            if ids != [old]:
                self.driver.withdraw(old, role)
        for demand in demands:
            self.driver.declare(demand)
        self._declared[role] = ids

    def _fill(self, offers: Sequence[Offer]) -> None:
        """Launch on offers that were cut to one demand, a whole replica group at a time."""
        role, demand = offers[0].role, offers[0].demand
        assert demand
        if self._storage.failure:
            return  # A launch that is not stored could be made twice.
        while group := self._queue.next_for(role, demand.id):
            size = len(group.ranks)
            places = [offer for offer in offers for _ in range(min(offer.room, size))][:size]
            if len(places) < size:
                return
            self._launch(group, places)

    def _launch(self, group: ReplicaGroup, places: list[Offer]) -> None:
        job, now = group.job, time.time()
        try:
            archive = self._storage.archives.read(job.working_dir) if job.working_dir else None
        except OSError as error:
            self._queue.give_up(group, f"its working directory cannot be read: {error}", now)
            return
        together = max(Counter(places).values())
        if together * (len(archive or b"") + job.spec.ByteSize()) > _GANG_BYTES_PER_AGENT:
            problem = (
                f"{together} replicas on one agent need more than {_GANG_BYTES_PER_AGENT >> 20} "
                "MiB of working directory between them; use --exclude, or a shared volume"
            )
            self._queue.give_up(group, problem, now)
            return
        parts = [offer.take() for offer in places]
        launches = self._queue.begin_attempt(group, list(map(_placement, places, parts)), now)
        for offer, part, launch in zip(places, parts, launches, strict=True):
            _log.info("task %s takes offer %s on %s", launch.task_id, offer.id, offer.agent_id)
            try:
                offer.launch(task_for(group, launch, part, archive))
            except ProrataError as error:
                # The driver never knew of it, so no update would ever end it.
                status = pb.TaskStatus(state=pb.TASK_ERROR, message=str(error))
                status.task_id.value = launch.task_id
                self._queue.updated(Update(status), now)


def _placement(offer: Offer, part: Resources) -> Placement:
    ranges = [r for kind, r in part.items() if kind.name == "ports" and isinstance(r, Ranges)]
    port = min((r.spans[0][0] for r in ranges), default=0)
    address = join_address(offer.ip or offer.hostname, port) if port else ""
    return Placement(offer.agent_id, offer.hostname, address)
