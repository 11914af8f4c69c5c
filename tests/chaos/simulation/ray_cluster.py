"""A make-believe Ray, on whose nodes the production controller starts and stops the agents."""

import asyncio
import math
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from prorata_agent.core import AgentConfig, events
from prorata_cluster.controller import core
from prorata_cluster.controller.autoscaling import Bundle, NodeSize, total
from prorata_cluster.controller.loop import Controller
from prorata_core.access import ADMIN
from prorata_core.resources import Quantities, parse_resources
from prorata_core.settings import Settings
from prorata_sim import Cluster, Faults
from prorata_sim.clients import SimulatedOperator
from prorata_sim.clock import VirtualClock
from prorata_sim.network import Link
from prorata_sim.node import Node
from tests.chaos.simulation.checker import require

HEAD, WORKERS = "head", ("w1", "w2", "w3")
RESOURCES = parse_resources("cpus:2;mem:2048;ports:[100-103]")
IDLE_TIMEOUT_SECONDS = 4
KEEPALIVE_SECONDS = 8
HEALTH_CHECK_SECONDS = 6
LEASE_SECONDS = 10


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
    raylets = 0
    has_raylet = False
    outside_ray = False
    """Its raylet has died, and its agent goes on as a plain process."""
    heard_at = math.inf
    silence_ended_at = -math.inf
    """When it last heard from a master after as long as a lease without."""

    def __init__(self, *parts) -> None:
        self.arrivals: dict[str, float] = {}
        """When each launch reached it."""
        self.stalls: list[tuple[float, float]] = []
        """When a cut or a frozen leader held up its stream."""
        super().__init__(*parts)

    @property
    def node_id(self) -> str:
        return f"{self.agent_id}-raylet{self.raylets}"

    @property
    def is_cut_off(self) -> bool:
        return self._loop.now < self._cut_off_until

    def start_raylet(self) -> None:
        self.boot()
        self.raylets, self.has_raylet, self.empty_since = self.raylets + 1, True, self._loop.now

    def lose_raylet(self, agent_down_seconds: float) -> None:
        self.outside_ray |= self.has_actor and not self.stopped
        self.has_raylet = self.has_actor = False
        self.crash_agent(agent_down_seconds)

    def die(self) -> None:
        self.has_raylet = self.has_actor = self.outside_ray = False
        super().die()

    def partition(self, seconds: float, rng: random.Random) -> None:
        """One direction or both fall silent, and each end finds that out in its own time."""
        self._cut_off_until = max(self._cut_off_until, self._loop.now + seconds)
        self.stalls.append((self._loop.now, self._loop.now + seconds))
        if link := self._link:
            for pipe in rng.choice([[link.up], [link.down], [link.up, link.down]]):
                pipe.stall(seconds)
            # An agent that is frozen times nothing out, and reads its orders when it wakes.
            for pipe in rng.choice([[link.up], [link.up, link.down]]):
                if (patience := rng.uniform(1, KEEPALIVE_SECONDS)) < seconds:
                    self._loop.call_later(patience, pipe.time_out)

    def note_freeze(self, frozen: Sequence[Link], seconds: float) -> None:
        if self._link in frozen:
            self.stalls.append((self._loop.now, self._loop.now + seconds))

    def make_actor(self) -> None:
        if not self.has_actor:
            self._end_agent()
            self.has_actor, self.stopped, self.outside_ray = True, False, False
            self._start_agent()

    async def retire_agent(self) -> bool:
        """As the agent's actor does. A call to one that is restarting waits for it."""
        await until(lambda: self.core or self.stopped, 5, 0.1)
        if self.core and self.core.has_processes:
            return False
        running = [process for process in self._supervised.values() if process.running]
        require(not running, "no task's node is retired", running)
        process_id = self.process_id
        self._handle(events.StopRequested())
        await until(lambda: not (self.core and self.core.has_unacknowledged), 2, 0.1)
        if self.process_id == process_id:
            self.stopped = True
            self._end_agent()
        return True

    def remove_actor(self) -> None:
        self.has_actor, self.empty_since = False, self._loop.now
        self._end_agent()

    def _start_agent(self) -> None:
        if (self.outside_ray or (self.has_actor and not self.stopped)) and not self.core:
            self.process_id += 1
            super()._start_agent()

    def _config(self) -> AgentConfig:
        config = super()._config()
        config.info.process_id = self.process_id
        if self.has_actor:
            self._actors_node_id = self.node_id
        config.info.node_id = self._actors_node_id
        return config

    def _on_orders(self, orders) -> None:
        if self._loop.now > self.heard_at + LEASE_SECONDS:
            self.silence_ended_at = self._loop.now
        self.heard_at = self._loop.now
        for item in (item for order in orders for item in order.launch.items):
            self.arrivals.setdefault(item.task.launch_id, self._loop.now)
        super()._on_orders(orders)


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
        self._dead: dict[str, bool] = {}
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
        if name in self.living or (name in self.machines and self.machines[name].is_cut_off):
            return
        if name not in self.machines:
            parts = self._loop, self._faults, self._master, self.settings
            self.machines[name] = Machine(*parts, name, RESOURCES, {}, self._started)
        self.machines[name].start_raylet()
        self.living[name] = core.Node(self.machines[name].node_id, head=name == HEAD)
        self._seen["join"] += 1

    def end(self, name: str, noticed_after_seconds: float = 0, *, by_ray: bool = False) -> None:
        """The machine loses power. Only if Ray ended it does Ray know that it is not running."""
        if (machine := self.machines.get(name)) and machine.alive:
            self.deaths[name].append(self.now)
            machine.die()
            self._loop.call_later(
                noticed_after_seconds, self._notice_death, name, machine.node_id, by_ray
            )

    def kill_raylet(self, name: str) -> None:
        """Its tasks run on, and Ray is started there again before long."""
        if (machine := self.machines[name]).has_raylet:
            machine.lose_raylet(self._rng.choice([0.5, 3, 20]))
            self._loop.call_later(
                self._rng.uniform(0, 4), self._notice_death, name, machine.node_id
            )
            self._seen["raylet death"] += 1

    def partition(self, name: str, seconds: float) -> None:
        self.machines[name].partition(seconds, self._rng)
        if seconds > HEALTH_CHECK_SECONDS:
            self._loop.call_later(HEALTH_CHECK_SECONDS, self.kill_raylet, name)
        self._seen["long cut" if seconds > LEASE_SECONDS else "short cut"] += 1

    def reboot_head(self, down_seconds: float) -> None:
        """The new Ray knows nothing of the old one's nodes."""
        self.crash_master(down_seconds)
        self.crash_controller(down_seconds)
        self.end(HEAD)
        for machine in self.machines.values():
            machine.lose_raylet(1)
        self.living, self._dead, self._floor = {}, {}, Quantities()
        self._loop.call_later(down_seconds, self.join, HEAD)
        self._seen["head reboot"] += 1

    def fail_over(self, frozen_seconds: float) -> None:
        """Some clients find the new leader, and the others stay with the old one."""
        links = self._master.fail_over(self._rng.uniform(0.5, 3), frozen_seconds)
        for machine in self.machines.values():
            machine.note_freeze(links, frozen_seconds)
        for link in links:
            if self._rng.random() < 0.6:
                link.up.stall(self._rng.choice([0, 30]))
                self._loop.call_later(self._rng.uniform(0.5, 4), link.down.time_out)
            else:  # A leader that has lost its lock stops in the end, even if it writes nothing.
                self._loop.call_later(frozen_seconds + 25, link.cut)
        self._seen["failover"] += 1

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
        return self._dead

    def autoscaler_is_running(self) -> bool:
        return self.autoscaling

    def autoscaler_is_v2(self) -> bool:
        return True

    def node_sizes(self) -> dict[str, NodeSize]:
        size = NodeSize("worker", RESOURCES.scalars, RESOURCES.scalars)
        return {node.id: size for node in self.living.values()}

    def request_resources(self, bundles: Sequence[Bundle]) -> None:
        self._floor = total(bundles)

    def request_was_granted(self) -> bool:
        return not self._is_short(1 + len(WORKERS))

    async def start_agent(self, node_id: str) -> int | None:
        await self._lag()
        if machine := self._machine_of(node_id):
            machine.make_actor()
            return None if machine.stopped else machine.process_id
        return await self._loop.create_future()  # Ray waits for the node.

    async def retire_agent(self, node_id: str) -> bool:
        await self._lag()
        if (machine := self._machine_of(node_id)) and machine.has_actor:
            # The call goes on if its caller dies, and the kill that follows is then not made.
            await asyncio.wait([call := self.spawn(machine.retire_agent())])
            if not call.result():
                return False
            await self._lag()
            if machine is self._machine_of(node_id):
                machine.remove_actor()
                self._seen["retirement"] += 1
        return True

    async def _lag(self) -> None:
        if self._faults.crashes("controller", "in a call to Ray"):
            self.crash_controller(1)
        await asyncio.sleep(self._rng.uniform(0.01, 0.5))

    def _machine_of(self, node_id: str) -> Machine | None:
        return next(
            (m for m in self.machines.values() if m.has_raylet and m.node_id == node_id), None
        )

    # What Ray does by itself

    def _notice_death(self, name: str, node_id: str, ended: bool = False) -> None:
        if name in self.living and self.living[name].id == node_id:
            self._dead[self.living.pop(name).id] = ended

    async def _manage_nodes(self) -> None:
        while True:
            await asyncio.sleep(1)
            for name, node in list(self.living.items()):
                if self._is_done_with(node, self.machines[name]):
                    self.end(name, by_ray=True)
            for name, machine in self.machines.items():
                if machine.alive and HEAD in {name, *self.living} and self._rng.random() < 0.3:
                    self.join(name)
            spare = [name for name in WORKERS if name not in self.living]
            if (
                self.autoscaling
                and spare
                and self.request_was_granted()
                and self._is_short(len(self.living))
            ):
                self.join(spare[0])
                self._seen["scale up"] += 1

    def _is_done_with(self, node: core.Node, machine: Machine) -> bool:
        if not machine.has_raylet:
            return False
        if node.draining:
            return not machine.has_actor or self.now >= (node.drain_deadline or float("inf"))
        idle = not machine.has_actor and self.now >= machine.empty_since + IDLE_TIMEOUT_SECONDS
        surplus = not node.head and not self._is_short(len(self.living) - 1)
        return self.autoscaling and idle and surplus

    def _is_short(self, nodes: int) -> bool:
        return self._floor["cpus"] > nodes * RESOURCES.scalars["cpus"]
