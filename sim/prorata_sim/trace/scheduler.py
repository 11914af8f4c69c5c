"""The production queue as a framework in a replay, where it has no store, logs or network."""

from collections.abc import Sequence

from prorata_core.access import ADMIN
from prorata_core.errors import OverLimit, ProrataError
from prorata_core.resources.messages import quantities_to_wire
from prorata_core.roles import lineage
from prorata_core.settings import Settings
from prorata_core.wire.jobs_pb2 import Spec
from prorata_core.wire.scheduler_pb2 import Call, Event
from prorata_jobs.core import model
from prorata_jobs.core.dispatch import Dispatcher
from prorata_jobs.core.queue import JobQueue
from prorata_sdk import Driver, Framework, Offer, Update
from prorata_sim.clients import NOWHERE
from prorata_sim.trace.history import History
from prorata_sim.trace.workload import Job


def spec_for(job: Job, settings: Settings) -> Spec:
    """What its user would submit. In a role that borrows above its guarantee, jobs agree to it."""
    own_and_above = filter(None, map(settings.roles.get, lineage(job.role)))
    return Spec(
        command=["sleep", f"{job.duration_seconds:f}"],
        role=job.role,
        resources=quantities_to_wire(job.shape),
        replicas=job.tasks,
        gang=job.tasks > 1,
        preemptible=any(role.burst == "revocable" for role in own_and_above),
    )


class LockstepDriver(Driver):
    """The SDK's driver with no stream: its caller carries the calls and events."""

    def subscription(self) -> Call:
        return self._declarations.subscribe_call()

    async def exchange(self, events: Sequence[Event]) -> list[Call]:
        for event in events:
            await self._handle(event)
        return self._take_calls()


class ReplayScheduler(Framework):
    """It submits `history.jobs` as they arrive, and tells `history` what becomes of them."""

    driver: LockstepDriver

    def __init__(self, history: History, settings: Settings) -> None:
        super().__init__("jobs", roles=())
        LockstepDriver(self, NOWHERE)
        self.queue = JobQueue("sim", {})
        self.now = 0.0
        self.submitted = 0
        self._history = history
        self._settings = settings
        self._dispatcher = Dispatcher(self.queue, read_archive=lambda digest: b"")

    def advance(self, now: float) -> None:
        """A job that finds the queue full is submitted as soon as there is room."""
        self.now, jobs = now, self._history.jobs
        self.queue.advance(now)
        while self.submitted < len(jobs) and jobs[self.submitted].submitted_at <= now:
            spec = spec_for(jobs[self.submitted], self._settings)
            try:
                number = self.queue.number_for(spec)
            except OverLimit:
                break
            self.queue.add(model.Job(number, ADMIN.name, spec, now))
            self.submitted += 1
        self._dispatcher.pass_on_orders(self.driver)

    def duration_of(self, task_id: str) -> float:
        live = self.queue.live_launch(task_id)
        assert live
        return self._history.jobs[_index(live[0].job)].duration_seconds

    async def on_offers(self, offers: Sequence[Offer]) -> None:
        for offer in offers:
            self._fill([offer])
        self._dispatcher.pass_on_orders(self.driver)

    async def on_gang(self, offers: Sequence[Offer]) -> None:
        self._fill(offers)
        self._dispatcher.pass_on_orders(self.driver)

    async def on_update(self, update: Update) -> None:
        live = self.queue.live_launch(update.task_id)
        self.queue.updated(update, self.now)
        if live and not (job := live[0].job).running:
            assert not live[0].failures, f"a launch was refused: {update.message}"
            self._history.ended(_index(job), self.now, completed=job.result is not None)
        self.advance(self.now)

    async def on_refused(self, error: ProrataError) -> None:
        raise error

    async def on_error(self, error: Exception) -> None:
        raise error

    def _fill(self, offers: Sequence[Offer]) -> None:
        for launch in self._dispatcher.fill(offers, self.now):
            if not launch.rank and (live := self.queue.live_launch(launch.task_id)):
                self._history.started(_index(live[0].job), self.now)


def _index(job: model.Job) -> int:
    """The queue numbers jobs from 1, in the order of the history's."""
    return job.number - 1
