"""Frameworks that keep a journal as a careful real one would, and can die at any checkpoint."""

import asyncio
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from prorata_sdk import Demand, Framework, Offer, OperationUpdate, Task, Update, WholeAgents


@dataclass
class Journal:
    """What a framework has on its disk. It outlives each run."""

    launched: dict[str, str] = field(default_factory=dict)
    """Agent ids by task id."""
    ends: dict[str, list[tuple[float, Update]]] = field(default_factory=dict)
    """Each terminal update that was handled, and when."""
    kills: list[str] = field(default_factory=list)
    applied: dict[str, tuple[str, str, str]] = field(default_factory=dict)
    """By operation id: the agent or provider, the verb, and the volume that it is about."""
    outcomes: dict[str, list[OperationUpdate]] = field(default_factory=dict)

    def copy(self) -> "Journal":
        return Journal(*(table.copy() for table in vars(self).values()))

    @property
    def open_tasks(self) -> list[str]:
        return [task_id for task_id in self.launched if task_id not in self.ends]

    @property
    def open_operations(self) -> list[str]:
        return [name for name in self.applied if name not in self.outcomes]


@dataclass
class Team:
    name: str
    demand: Demand
    rng: random.Random
    clock: Callable[[], float]
    may_die: Callable[["Worker"], bool]
    abandons: bool = False
    """It is never restarted, so the master has to end what it leaves."""
    journal: Journal = field(default_factory=Journal)
    worker: "Worker | None" = None
    finishing: bool = False


class Worker(Framework):
    """Launches the team's demand once over, and kills the tasks that would never end."""

    def __init__(self, team: Team, whole_agents: WholeAgents | None = None) -> None:
        super().__init__(
            team.name,
            roles=team.demand.role,
            key=team.name,
            failover_seconds=4 if team.abandons else 3600,
            whole_agents=whole_agents,
        )
        self.team = team
        self.notes = team.journal.copy()

    @property
    def tasks_left(self) -> int:
        left = self.team.demand.count - len(self.notes.launched)
        return left - left % self.team.demand.gang

    @property
    def done(self) -> bool:
        journal = self.team.journal
        return not (self.tasks_left or self.notes.open_tasks or journal.open_tasks)

    async def on_start(self) -> None:
        for task_id in self.notes.open_tasks:
            self.driver.adopt(task_id, self.notes.launched[task_id])
            if task_id in self.notes.kills:
                self.driver.kill(task_id)
        self.declare()

    def declare(self) -> None:
        self.driver.declare(replace(self.team.demand, count=self.tasks_left))

    async def on_offers(self, offers: Sequence[Offer]) -> None:
        for offer in offers:
            while offer.room:
                self.launch(offer)

    def launch(self, offer: Offer, **options) -> None:
        rng, task_id = self.team.rng, f"{self.team.name}-{len(self.notes.launched)}"
        endless = self.team.abandons or rng.random() < 0.2
        command = (
            "serve"
            if endless
            else f"sleep {rng.choice([1, 4, 15]) * rng.random():.2f}; exit {rng.choice('0003')}"
        )
        if rng.random() < 0.3:
            command = f"trap '' TERM; {command}"
        offer.launch(Task(command, id=task_id, grace_seconds=1, **options))
        self.notes.launched[task_id] = offer.agent_id
        if not self.team.abandons and (endless or rng.random() < 0.1):
            self.notes.kills.append(task_id)
            delay = rng.choice([0, rng.uniform(0, 8)])
            asyncio.get_running_loop().call_later(delay, self.driver.kill, task_id)

    async def on_update(self, update: Update) -> None:
        if update.ended:
            earlier = self.notes.ends.get(update.task_id, [])
            self.notes.ends[update.task_id] = [*earlier, (self.team.clock(), update)]

    async def on_refused(self, error: Exception) -> None:
        raise error

    async def checkpoint(self) -> None:
        await self.maybe_die()
        self.team.journal = self.notes.copy()
        await self.maybe_die()

    async def maybe_die(self) -> None:
        if self.team.may_die(self):
            await asyncio.sleep(0)  # the cancellation lands here


class Keeper(Worker):
    """Reserves, makes volumes and disks, and runs tasks on them. Then it takes all down again.

    It acts on what each offer shows, so it needs no memory of what has worked.
    """

    def __init__(self, team: Team) -> None:
        super().__init__(team, WholeAgents(constraints=["lasting"], external=True))

    @property
    def done(self) -> bool:
        journal = self.team.journal
        return not (journal.open_tasks or journal.open_operations or self.notes.open_operations)

    async def on_start(self) -> None:
        await super().on_start()
        for operation_id in self.notes.open_operations:
            self.driver.adopt_operation(operation_id, self.notes.applied[operation_id][0])

    def declare(self) -> None:
        pass

    async def on_offers(self, offers: Sequence[Offer]) -> None:
        for offer in offers:
            if self.team.finishing:
                self.take_down(offer)
            elif offer.reachable_from:
                self.make_disk(offer)
            else:
                self.build(offer)
            offer.decline(3)
        if not (self.team.finishing or self.tasks_left) and self.count("shrink"):
            self.driver.suppress()  # offers of whole agents are most of a seed's cost

    async def on_operation(self, update: OperationUpdate) -> None:
        if update.ended:
            earlier = self.notes.outcomes.get(update.operation_id, [])
            self.notes.outcomes[update.operation_id] = [*earlier, update]

    def note(self, offer: Offer, operation_id: str, verb: str, volume_id: str = "") -> None:
        self.notes.applied[operation_id] = (offer.agent_id, verb, volume_id)

    def count(self, verb: str) -> int:
        return sum(applied[1] == verb for applied in self.notes.applied.values())

    def make_disk(self, offer: Offer) -> None:
        has_pool = any(kind.source and kind.source.type == "RAW" for kind in offer.resources)
        if has_pool and self.count("disk") < 2:
            self.note(offer, offer.create_disk(64), "disk")

    def build(self, offer: Offer) -> None:
        volume_id = next((kind.volume.id for kind in offer.resources if kind.volume), None)
        if volume_id and not self.count("shrink"):
            self.note(offer, offer.shrink_volume(volume_id, 8), "shrink", volume_id)
            return
        if not self.tasks_left or not offer.fits("cpus:0.5;disk:128"):
            return
        if volume_id is None:
            volume_id = f"data-{len(self.notes.applied)}"
            self.note(offer, offer.reserve("disk:96"), "reserve")
            self.note(offer, offer.create_volume(volume_id, 64), "create", volume_id)
        self.launch(offer, resources="cpus:0.5", volumes={volume_id: "data"})

    def take_down(self, offer: Offer) -> None:
        """One step for each offer, so that faults can fall between the steps."""
        for kind in offer.resources:
            if kind.volume and kind.role == offer.role:
                self.note(offer, offer.destroy_volume(kind.volume.id), "destroy", kind.volume.id)
                return
            if kind.source and kind.source.id and not kind.volume:
                self.note(offer, offer.destroy_disk(kind.source.id), "destroy disk")
                return
        if any(kind.role == offer.role for kind in offer.resources):
            self.note(offer, offer.unreserve(), "unreserve")
