"""Ready-made frameworks: neighbours to try a scheduler against, and load for a cluster."""

from collections import Counter
from collections.abc import Callable, Sequence

from prorata_core.roles import DEFAULT_ROLE
from prorata_sdk.demand import Demand, Shape, WholeAgents
from prorata_sdk.framework import Framework
from prorata_sdk.offer import Offer
from prorata_sdk.task import Command, Task
from prorata_sdk.updates import TaskState, Update

__all__ = ["Batch", "Hoarder", "Picky", "Service"]

_SHAPE = "cpus:1;mem:32"
_ENDLESS_BACKLOG = 10_000


class _Launcher(Framework):
    """Declares as many tasks as `wanted` says, and launches on all that it is offered."""

    def __init__(
        self,
        command: Command,
        shape: Shape,
        role: str,
        revocable: bool,
        name: str | None,
        key: str | None,
    ) -> None:
        super().__init__(name, roles=role, key=key)
        self.ended: Counter[TaskState] = Counter()
        """How this run's tasks have ended."""
        self._task = Task(command)
        self._shape = shape
        self._revocable = revocable
        self._reconciled = False

    def running(self) -> int:
        return sum(state is TaskState.RUNNING for state in self.driver.tasks.values())

    async def on_reconciled(self) -> None:
        # Not before: it may have taken over tasks that it does not yet know of.
        self._reconciled = True
        self._adjust()

    async def on_offers(self, offers: Sequence[Offer]) -> None:
        for offer in offers:
            while offer.room:
                offer.launch(self._task)

    async def on_update(self, update: Update) -> None:
        if update.ended:
            self._count(update)
            self._adjust()

    def _count(self, update: Update) -> None:
        if not update.returned:
            self.ended[update.state] += 1

    def _wanted(self) -> int:
        raise NotImplementedError

    def _adjust(self) -> None:
        if self._reconciled:
            count = max(0, self._wanted())
            self.driver.declare(
                Demand(self._shape, count, revocable=self._revocable, prefetch=True)
            )


class Batch(_Launcher):
    """Runs a command `count` times and tears down, or without a count, keeps a backlog for ever.

    A task that the cluster interrupts is run again.
    """

    def __init__(
        self,
        command: Command,
        count: int | None = None,
        *,
        shape: Shape = _SHAPE,
        role: str = DEFAULT_ROLE,
        revocable: bool = False,
        name: str | None = None,
        key: str | None = None,
    ) -> None:
        super().__init__(command, shape, role, revocable, name, key)
        self._left = count
        self._quiet = False

    def pause(self) -> None:
        """Want nothing more, and let what is running finish."""
        self._quiet = True
        self._adjust()

    def resume(self) -> None:
        self._quiet = False
        self._adjust()

    def _count(self, update: Update) -> None:
        super()._count(update)
        if self._left is not None and not update.interrupted:
            self._left -= 1

    def _wanted(self) -> int:
        if self._quiet:
            return 0
        return _ENDLESS_BACKLOG if self._left is None else self._left - len(self.driver.tasks)

    def _adjust(self) -> None:
        super()._adjust()
        if self._left is not None and self._left <= 0:
            self.driver.teardown()


class Service(_Launcher):
    """Keeps `replicas` copies of a command running, and replaces each that ends."""

    def __init__(
        self,
        command: Command,
        replicas: int = 1,
        *,
        shape: Shape = _SHAPE,
        role: str = DEFAULT_ROLE,
        revocable: bool = False,
        name: str | None = None,
        key: str | None = None,
    ) -> None:
        super().__init__(command, shape, role, revocable, name, key)
        self._replicas = replicas

    def scale(self, replicas: int) -> None:
        self._replicas = replicas
        self._adjust()

    def _wanted(self) -> int:
        return self._replicas - len(self.driver.tasks)

    def _adjust(self) -> None:
        super()._adjust()
        for task_id in list(self.driver.tasks)[self._replicas :]:
            self.driver.kill(task_id)


class Picky(Framework):
    """Is offered whole agents, and declines for `refuse_seconds` each that `likes` does not.

    On one that it likes it launches a `task`. By default it likes none.
    """

    def __init__(
        self,
        likes: Callable[[Offer], bool] = lambda offer: False,
        task: Task = Task("true", _SHAPE),  # noqa: B008 (it is frozen)
        *,
        refuse_seconds: float = 5,
        role: str = DEFAULT_ROLE,
        name: str | None = None,
    ) -> None:
        super().__init__(name, roles=role, whole_agents=WholeAgents())
        self.declined = 0
        self.launched = 0
        self._likes = likes
        self._task = task
        self._refuse_seconds = refuse_seconds

    async def on_offers(self, offers: Sequence[Offer]) -> None:
        for offer in offers:
            if self._likes(offer):
                offer.launch(self._task)
                self.launched += 1
            else:
                offer.decline(self._refuse_seconds)
                self.declined += 1


class Hoarder(Framework):
    """Is offered whole agents, and sits on them until the master takes them back."""

    def __init__(self, *, role: str = DEFAULT_ROLE, name: str | None = None) -> None:
        super().__init__(name, roles=role, whole_agents=WholeAgents())
        self.held: list[Offer] = []
        self.rescinded = 0

    async def on_offers(self, offers: Sequence[Offer]) -> None:
        for offer in offers:
            offer.hold()
        self.held += offers

    async def on_rescinded(self, offer: Offer) -> None:
        self.held.remove(offer)
        self.rescinded += 1
