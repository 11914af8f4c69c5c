"""The production queue as a framework in a replay, where it has no store, logs or network."""

from collections.abc import Sequence

from prorata_core.access import ADMIN
from prorata_core.errors import Conflict, OverLimit, ProrataError
from prorata_core.resources.messages import quantities_to_wire
from prorata_core.wire.jobs_pb2 import Spec
from prorata_core.wire.scheduler_pb2 import Call, Event
from prorata_jobs.core import model
from prorata_jobs.core.admission import RoleConfigs, apply_time_limits
from prorata_jobs.core.dispatch import Dispatcher
from prorata_jobs.core.queue import JobQueue
from prorata_sdk import Driver, Framework, Offer, Update
from prorata_sim.clients import NOWHERE
from prorata_sim.trace.history import History, Outcome
from prorata_sim.trace.workload import Job

_REFUSED = "its time limit is over its role's max_time_limit"


def spec_for(job: Job) -> Spec:
    """What its user would submit."""
    return Spec(
        command=["sleep", f"{job.duration_seconds:f}"],
        role=job.role,
        resources=quantities_to_wire(job.shape),
        replicas=job.tasks,
        gang=job.tasks > 1,
        priority=job.priority,
        time_limit_seconds=job.time_limit_seconds,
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

    def __init__(self, history: History, configs: RoleConfigs) -> None:
        super().__init__("jobs", roles=())
        LockstepDriver(self, NOWHERE)
        self.queue = JobQueue("sim", {})
        self.now = 0.0
        self.submitted = 0
        self._history = history
        self._configs = configs
        self._index_of: dict[int, int] = {}
        """Each job's place in the history, by its number in the queue."""
        self._dispatcher = Dispatcher(self.queue, read_archive=lambda digest: b"")

    def advance(self, now: float) -> None:
        """A job that finds the queue full is submitted as soon as there is room."""
        self.now, jobs = now, self._history.jobs
        self.queue.advance(now)
        while self.submitted < len(jobs) and jobs[self.submitted].submitted_at <= now:
            try:
                self._submit(self.submitted)
            except OverLimit:
                break
            except Conflict:
                self._history.never_started[_REFUSED] += 1
            self.submitted += 1
        self._dispatcher.pass_on_orders(self.driver)

    def withdraw_waiting(self) -> None:
        for group in [group for queue in self.queue.role_queues.values() for group in queue]:
            self.queue.kill(group.job, ADMIN.name, self.now)
        self._dispatcher.pass_on_orders(self.driver)

    def duration_of(self, task_id: str) -> float:
        live = self.queue.live_launch(task_id)
        assert live
        return self._history.jobs[self._index_of[live[0].job.number]].duration_seconds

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
            self._history.ended(self._index_of[job.number], self.now, _outcome(job))
        self.advance(self.now)

    async def on_refused(self, error: ProrataError) -> None:
        raise error

    async def on_error(self, error: Exception) -> None:
        raise error

    def _submit(self, index: int) -> None:
        job = self._history.jobs[index]
        spec = spec_for(job)
        apply_time_limits(spec, self._configs)
        owner = job.owner or ADMIN.name
        number = self.queue.number_for(spec, owner=owner)
        self._index_of[number] = index
        self.queue.add(model.Job(number, owner, spec, self.now))

    def _fill(self, offers: Sequence[Offer]) -> None:
        for launch in self._dispatcher.fill(offers, self.now):
            if not launch.rank and (live := self.queue.live_launch(launch.task_id)):
                self._history.started(self._index_of[live[0].job.number], self.now)


def _outcome(job: model.Job) -> Outcome:
    if job.result is None:
        return "reclaimed"
    if job.result.exit_code == model.EXIT_TIMED_OUT:
        return "timed_out"
    assert not job.result.exit_code, f"a launch was refused: {job.result.message}"
    return "completed"
