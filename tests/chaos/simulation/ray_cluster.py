"""A make-believe Ray, on whose nodes the production controller starts and stops the agents."""

import asyncio
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from prorata_agent.core import AgentConfig, events
from prorata_cluster.controller import core
from prorata_cluster.controller.loop import Controller
from prorata_core.access import ADMIN
from prorata_core.resources import Quantities, parse_resources
from prorata_core.settings import Settings
from prorata_sim import Cluster, Faults
from prorata_sim.clients import SimulatedOperator
from prorata_sim.clock import VirtualClock
from prorata_sim.node import Node
from tests.chaos.simulation.checker import require

HEAD, WORKERS = "head", ("w1", "w2", "w3")
RESOURCES = parse_resources("cpus:2;mem:2048;ports:[100-103]")
IDLE_TIMEOUT_SECONDS = 4


async def until(condition: Callable[[], object], seconds: float, step_seconds: float = 1) -> None:
    """Gives up quietly. A check that follows says what is wrong."""
    for _ in range(round(seconds / step_seconds)):
        if condition():
            return
        await asyncio.sleep(step_seconds)


class Machine(Node):
    """Its agent is an actor, which exists only from `make_actor` until `remove_actor`."""

    has_actor = False
    stopped = False
    """The actor's agent has been stopped, though its process lives on."""
    process_id = 0
    empty_since = 0.0

    def boot(self) -> None:
        self.empty_since = self._loop.now
        super().boot()

    def die(self) -> None:
        self.has_actor = False
        super().die()

    def make_actor(self) -> None:
        if not self.has_actor:
            self.has_actor, self.stopped = True, False
            self._start_agent()

    async def stop_agent(self) -> None:
        """As `AgentService.stop` does."""
        running = [process for process in self._supervised.values() if process.running]
        require(not running, "no task's node is retired", running)
        process_id = self.process_id
        self._handle(events.StopRequested())
        await until(lambda: not (self.core and self.core.has_unacknowledged), 2, 0.1)
        if self.process_id == process_id:
            self.stopped = True
            self._end_agent()

    def remove_actor(self) -> None:
        self.has_actor, self.empty_since = False, self._loop.now
        self._end_agent()

    def _start_agent(self) -> None:
        if self.has_actor and not self.stopped and not self.core:
            self.process_id += 1
            super()._start_agent()

    def _config(self) -> AgentConfig:
        config = super()._config()
        config.info.process_id = self.process_id
        return config


class StrictController(Controller):
    """In production, a review that raises is logged and tried again."""

    async def _review(self) -> float:
        try:
            return await super()._review()
        except Exception as error:
            asyncio.get_running_loop().call_exception_handler({"exception": error})
            raise


class RayCluster(Cluster):
    def __init__(self, settings: Settings, faults: Faults, rng: random.Random, seen: Counter):
        super().__init__(settings, faults=faults)
        self.autoscaling = False
        self.living: dict[str, core.Node] = {}
        """By machine. Ray takes a while to notice a death."""
        self.deaths: dict[str, list[float]] = {name: [] for name in (HEAD, *WORKERS)}
        self.machines: dict[str, Machine] = self._nodes
        self._rng, self._seen = rng, seen
        self._dead: set[str] = set()
        self._floor = Quantities()
        self._controlling: asyncio.Task | None = None
        self._background: set[asyncio.Task] = set()
        self.spawn(self._manage_nodes())

    def spawn(self, work) -> asyncio.Task:
        """What it raises ends the simulation."""
        task = self._loop.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._on_done)
        return task

    # What befalls it

    def join(self, name: str) -> None:
        if name in self.living:
            return
        if name not in self.machines:
            parts = self._loop, self._faults, self._master, self.settings
            self.machines[name] = Machine(*parts, name, RESOURCES, {}, self._started)
        self.machines[name].boot()
        self.living[name] = core.Node(self.machines[name].node_id, head=name == HEAD)
        self._seen["join"] += 1

    def end(self, name: str, noticed_after_seconds: float = 0) -> None:
        if name in self.living and self.machines[name].alive:
            self.deaths[name].append(self.now)
            self.machines[name].die()
            self._loop.call_later(noticed_after_seconds, self._notice_death, name)

    def drain(self, name: str, seconds: float | None) -> None:
        if name in self.living and not self.living[name].draining:
            deadline = seconds and self.now + seconds
            self.living[name] = replace(self.living[name], draining=True, drain_deadline=deadline)
            self._seen["drain"] += 1

    def start_controller(self) -> None:
        operator = SimulatedOperator(self._master, ADMIN, patience_seconds=0)
        clock = VirtualClock(self._loop)
        controller = StrictController(self, operator, self.settings.autoscaler, clock)
        self._controlling = self.spawn(controller.run())

    def crash_controller(self, down_seconds: float) -> None:
        if self._controlling:
            self._controlling.cancel()
            self._controlling = None
            self._loop.call_later(down_seconds, self.start_controller)
            self._seen["controller restart"] += 1

    # What the controller asks

    def living_nodes(self) -> list[core.Node]:
        return list(self.living.values())

    def dead_nodes(self) -> dict[str, bool]:
        return dict.fromkeys(self._dead, True)

    def autoscaler_is_running(self) -> bool:
        return self.autoscaling

    def request_resources(self, bundles: Sequence[Quantities]) -> None:
        self._floor = Quantities.sum(bundles)

    async def start_agent(self, node_id: str) -> int:
        await self._lag()
        if machine := self._machine_of(node_id):
            machine.make_actor()
            return machine.process_id
        return await self._loop.create_future()  # Ray waits for the node.

    async def stop_agent(self, node_id: str) -> None:
        await self._lag()
        if (machine := self._machine_of(node_id)) and machine.has_actor:
            # The call goes on if its caller dies, and the kill that follows is then not made.
            await asyncio.wait([self.spawn(machine.stop_agent())])
            await self._lag()
            if machine is self._machine_of(node_id):
                machine.remove_actor()
                self._seen["retirement"] += 1

    async def _lag(self) -> None:
        if self._faults.crashes("controller", "in a call to Ray"):
            self.crash_controller(1)
        await asyncio.sleep(self._rng.uniform(0.01, 0.5))

    def _machine_of(self, node_id: str) -> Machine | None:
        return next((m for m in self.machines.values() if m.alive and m.node_id == node_id), None)

    # What Ray does by itself

    def _notice_death(self, name: str) -> None:
        self._dead.add(self.living.pop(name).id)

    async def _manage_nodes(self) -> None:
        while True:
            await asyncio.sleep(1)
            for name, node in list(self.living.items()):
                if self._is_done_with(node, self.machines[name]):
                    self.end(name)
            spare = [name for name in WORKERS if name not in self.living]
            if self.autoscaling and spare and self._is_short(len(self.living)):
                self.join(spare[0])
                self._seen["scale up"] += 1

    def _is_done_with(self, node: core.Node, machine: Machine) -> bool:
        if node.draining:
            return not machine.has_actor or self.now >= (node.drain_deadline or float("inf"))
        idle = not machine.has_actor and self.now >= machine.empty_since + IDLE_TIMEOUT_SECONDS
        surplus = not node.head and not self._is_short(len(self.living) - 1)
        return self.autoscaling and idle and surplus

    def _is_short(self, nodes: int) -> bool:
        return self._floor["cpus"] > nodes * RESOURCES.scalars["cpus"]
