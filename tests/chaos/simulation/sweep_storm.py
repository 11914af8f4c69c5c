"""The jobs' storm with sweeps of brief replicas, which their agents are sent ahead of time."""

import asyncio
from collections import Counter
from itertools import accumulate

from google.protobuf.message import Message

from prorata_core.limits import PREFETCH_SECONDS
from prorata_core.wire.agent_link_pb2 import Order, Report
from prorata_core.wire.jobs_pb2 import Spec
from prorata_jobs.core.spec import checked_spec
from prorata_sdk import Update
from prorata_sim import Process
from tests.chaos.simulation.checker import require
from tests.chaos.simulation.job_storm import JobStorm
from tests.chaos.simulation.ray_cluster import LEASE_SECONDS


class SweepStorm(JobStorm):
    name = "sweeps"
    jobs = 5

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.rates["drop"] /= 10  # There are so many more messages.
        self.rates["agent"] /= 4
        self.leaders: dict[str, str] = {}
        """The launch that each prefetched one follows."""
        self.returned: set[str] = set()
        self.by_launch: dict[str, Process] = {}

    def new_spec(self) -> Spec:
        rng = self.rng
        return checked_spec(
            Spec(
                name="sweep",
                command=["sweep"],
                role=rng.choice(["ads", "sales", "sales"]),
                resources={"amounts": {"cpus": rng.choice([0.5, 0.5, 1])}},
                replicas=rng.choice([20, 50]),
                priority=rng.choice([0, 0, 1]),
                retries=rng.choice([0, 2]),
                time_limit_seconds=3 if rng.random() < 0.2 else None,
                rerun_after_seconds=LEASE_SECONDS if rng.random() < 0.5 else None,
            )
        )

    def drops(self, message: Message) -> bool:
        """Every message passes here, so this is where they are overheard."""
        if isinstance(message, Order):
            for task in (item.task for item in message.launch.items if item.task.follows):
                self.leaders[task.launch_id] = task.follows
                self.strike_a_chain()
        elif isinstance(message, Report) and Update(message.update.status).returned:
            self.returned.add(message.update.launch_id)
        return super().drops(message)

    def strike_a_chain(self) -> None:
        """A chain is over so soon that few faults would meet one by chance."""
        if self.raging and self.rng.random() < 0.04:
            fault = self.rng.choice([self.blow, self.blow, self.outage, self.change_nodes])
            self.later(self.rng.uniform(0, 0.2), fault)

    def started(self, process: Process) -> None:
        self.by_launch[process.launch_id] = process
        self.check_start(process)
        if "sweep" not in process.command:
            super().started(process)
            return
        self.checker.started(process)
        seconds = self.rng.choices([0.02, 1, 8], [60, 2, 1])[0] * self.rng.random()
        process.exit(3 if self.rng.random() < 0.03 else 0, after_seconds=seconds)

    def check_start(self, process: Process) -> None:
        if process.launch_id in self.leaders:
            leader = self.by_launch.get(self.leaders[process.launch_id])
            in_turn = leader and leader.exit_code == 0 and leader.resources == process.resources
            require(in_turn, "a follower starts only as its leader succeeds", (leader, process))
            arrived_at = self.cluster.machines[process.agent_id].arrivals[process.launch_id]
            late_at = arrived_at + PREFETCH_SECONDS + 1e-3
            require(process.started_at <= late_at, "a follower starts soon or never", process)
            self.seen["follower"] += 1

    def run(self) -> Counter[str]:
        seen = super().run()
        ran = self.returned & self.by_launch.keys()
        require(not ran, "what is returned has not run", ran)
        self.check_room()
        return seen + Counter(returned=len(self.returned))

    async def check_nodes(self) -> None:
        await super().check_nodes()
        await asyncio.sleep(1)
        listing = await self.cluster.operator.agents()
        held = [agent.allocated_resources for agent in listing.agents]
        require(not any(held), "at the end all resources are free", held)

    def check_room(self) -> None:
        for name in self.cluster.machines:
            own = [process for process in self.by_launch.values() if process.agent_id == name]
            steps = [(p.started_at, p.resources.scalars["cpus"]) for p in own]
            steps += [(p.ended_at, -p.resources.scalars["cpus"]) for p in own]
            most = max(accumulate(cpus for _, cpus in sorted(steps)), default=0)
            total = self.cluster._nodes[name].resources.scalars["cpus"]
            require(most <= total, "no agent is overcommitted", (name, most))
