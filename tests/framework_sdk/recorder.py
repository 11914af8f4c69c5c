"""A framework that launches what a test gives it, and writes down all that it is told."""

from collections.abc import Sequence

from prorata_sdk import Demand, Framework, Offer, Task, TaskState
from prorata_sim import Faults


class Recorder(Framework):
    def __init__(self, *tasks: Task, demand: Demand | None = None, **options) -> None:
        super().__init__(**options)
        self.waiting = list(tasks)
        self.first_demand = demand or (Demand("cpus:1", len(tasks)) if tasks else None)
        self.offers, self.updates, self.operations = [], [], []
        self.rescinded, self.refusals, self.preemptions, self.bookings = [], [], [], []
        self.events: list[str] = []

    def states(self, task_id: str) -> list[TaskState]:
        return [update.state for update in self.updates if update.task_id == task_id]

    def submit(self, *tasks: Task) -> None:
        self.waiting += tasks
        self.driver.declare(Demand("cpus:1", len(self.waiting)))

    async def on_start(self) -> None:
        if self.first_demand:
            self.driver.declare(self.first_demand)

    async def on_offers(self, offers: Sequence[Offer]) -> None:
        """With no task to launch on it, an offer is held for the test to use."""
        self.offers += offers
        for offer in offers:
            offer.hold()
            while offer.room and self.waiting:
                offer.launch(self.waiting.pop(0))

    async def on_update(self, update) -> None:
        self.updates.append(update)

    async def on_operation(self, update) -> None:
        self.operations.append(update)

    async def on_rescinded(self, offer) -> None:
        self.rescinded.append(offer)

    async def on_refused(self, error) -> None:
        self.refusals.append(error)

    async def on_preemption(self, notice) -> None:
        self.preemptions.append(notice)

    async def on_booking(self, booking) -> None:
        self.bookings.append(booking)

    async def on_connected(self) -> None:
        self.events.append("connected")

    async def on_reconciled(self) -> None:
        self.events.append(f"reconciled {sorted(self.driver.tasks)}")

    async def on_disconnected(self) -> None:
        self.events.append("disconnected")

    async def on_stop(self) -> None:
        self.events.append("stopped")


class Tap(Faults):
    """Sees every message, and loses the next of one type if it is asked to."""

    def __init__(self) -> None:
        self.messages = []
        self.delay = 0.001
        self._doomed = None

    def lose_next(self, message_class: type, message_type: int) -> None:
        self._doomed = message_class, message_type

    def of_type(self, message_class: type, message_type: int) -> list:
        return [m for m in self.messages if type(m) is message_class and m.type == message_type]

    def delay_seconds(self) -> float:
        return self.delay

    def drops(self, message) -> bool:
        if self._doomed == (type(message), getattr(message, "type", None)):
            self._doomed = None
            return True
        self.messages.append(message)
        return False
