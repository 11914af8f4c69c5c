"""One seed: the queue's jobs on the controller's nodes, under random faults, then the checks."""

import asyncio
import contextlib
import random
from collections import Counter

from prorata_core.errors import StorageError, Unavailable
from prorata_core.settings import parse_settings
from prorata_core.wire.jobs_pb2 import Spec, State
from prorata_jobs.core.spec import checked_spec
from prorata_sim import Process
from prorata_sim.network import FaultyStore
from tests.chaos.simulation.checker import require
from tests.chaos.simulation.faults import SeededFaults
from tests.chaos.simulation.job_checker import JobChecker
from tests.chaos.simulation.ledger_checker import check_ledger
from tests.chaos.simulation.mortal_queue import MortalQueue
from tests.chaos.simulation.pipeline_users import PipelineUsers
from tests.chaos.simulation.ray_cluster import HEAD, LEASE_SECONDS, WORKERS, RayCluster, until

STORM_SECONDS = 40
LONGEST_OUTAGE_SECONDS = 45
RECOVERY_SECONDS = 900
NODE_SECONDS = 60
SETTINGS = parse_settings(
    {
        "agent_timeout": 2.5,
        "offer_timeout": 5,
        "reclaim_grace": 2,
        "heartbeat_interval": 10,
        "agent": {"kill_grace": 1},
        "autoscaler": {"retire_after": 2, "return_after": 15},
        "roles": {
            "ads": {"guarantee": {"cpus": 1}, "burst": "revocable"},
            "build": {"burst": "revocable"},
        },
    }
)
RATES = {
    "master": 0.006,
    "agent": 0.015,
    "queue": 0.05,
    "controller": 0.2,
    "blow": 0.5,
    "node event": 0.4,
    "outage": 0.25,
}


class JobStorm(SeededFaults):
    name = "jobs"
    jobs = 10

    def __init__(self, seed: int) -> None:
        super().__init__(seed, RATES)
        self.cluster = RayCluster(SETTINGS, self, self.rng, self.seen)
        self.cluster.autoscaling = self.rng.random() < 0.6
        self.cluster.on_process = self.started
        store = FaultyStore(self, "queue", self.queue_dies)
        store.blocks = self.rng.random() < 0.5
        self.service = MortalQueue(self.cluster, store)
        self.checker = JobChecker(self.cluster.deaths, self.cluster.machines)
        self.pipelines = PipelineUsers(self, random.Random(seed))

    def crashes(self, process: str, point: str) -> bool:
        return self.strikes(process if process in RATES else "agent")

    def queue_dies(self, point: str) -> bool:
        if self.crashes("queue", point):
            self.crash_queue()
        return not self.service.up

    def run(self) -> Counter[str]:
        with self.cluster as cluster:
            users = cluster.wait(self.rage())
            cluster.wait(self.check_jobs(users), 3 * RECOVERY_SECONDS)
            cluster.wait(self.check_nodes())
            stalls = {name: each.stalls for name, each in cluster.machines.items()}
            self.seen += check_ledger(cluster, self.checker.node_deaths, stalls)
        return self.seen

    # Users and their jobs

    async def use(self, key: str) -> None:
        """Like the client, it asks again with the same key until it has an answer."""
        rng, service = self.rng, self.service
        spec = self.new_spec()
        await asyncio.sleep(rng.choice([0, rng.uniform(0, STORM_SECONDS)]))
        job = await self.insist(lambda: service.submit_once(spec, key))
        self.checker.accepted[key] = job.id
        if spec.name == "endless" or rng.random() < 0.1:
            await asyncio.sleep(rng.choice([0, rng.uniform(0, 10)]))
            self.checker.kills_asked.add(job.id)
            await self.insist(lambda: service.kill(job.id))

    async def insist(self, call):
        while True:
            with contextlib.suppress(StorageError, Unavailable):
                return await self.service.ask(call)
            await asyncio.sleep(1)

    def new_spec(self) -> Spec:
        rng = self.rng
        role, replicas = rng.choice(["ads", "build", "sales"]), rng.choice([1, 2, 2])
        name = "endless" if rng.random() < 0.2 else "finite"
        script = f"trap '' TERM; {name}" if rng.random() < 0.3 else name
        spec = Spec(
            name=name,
            command=["sh", "-c", script],
            role=role,
            resources={"amounts": {"cpus": 0.5 if role == "sales" or replicas > 1 else 1}},
            replicas=replicas,
            gang=replicas > 1 and rng.random() < 0.6,
            retries=rng.choice([0, 0, 2]),
            preemptible=role == "build" or None,
            time_limit_seconds=3 if rng.random() < 0.15 else None,
            rerun_after_seconds=LEASE_SECONDS if rng.random() < 0.5 else None,
        )
        return checked_spec(spec)

    def started(self, process: Process) -> None:
        self.checker.started(process)
        self.pipelines.started(process)
        if "endless" not in process.command:
            code = self.rng.choice([0, 0, 0, 0, 0, 3, 4])
            process.exit(code, after_seconds=self.rng.choice([1, 4, 15, 90]) * self.rng.random())

    # Faults

    async def rage(self) -> list[asyncio.Task]:
        cluster = self.cluster
        for name in HEAD, *WORKERS[: self.rng.randrange(3)]:
            cluster.join(name)
        cluster.start_controller()
        await self.start_queue()
        self.raging = True
        users = [cluster.spawn(self.use(f"key-{number}")) for number in range(self.jobs)]
        users += map(cluster.spawn, self.pipelines.work())
        for _ in range(STORM_SECONDS):
            await asyncio.sleep(self.rng.uniform(0, 2))
            if self.strikes("blow"):
                self.blow()
            if self.strikes("node event"):
                self.change_nodes()
            if self.strikes("outage"):
                self.outage()
            self.validate()
        self.raging = False
        await asyncio.sleep(LONGEST_OUTAGE_SECONDS)
        cluster.spawn(self.look_after_dead_machines())
        return users

    def blow(self) -> None:
        """A fault that falls between steps."""
        rng, cluster = self.rng, self.cluster
        name, seconds = rng.choice([*cluster.machines]), rng.choice([0.5, 3, 10])
        match rng.randrange(6):
            case 0:
                cluster.crash_master(seconds)
            case 1:
                cluster.crash_agent(name, seconds)
            case 2:
                cluster.cut_off(name, seconds)
            case 3:
                cluster.crash_controller(seconds)
            case 4:
                self.crash_queue()
            case 5 if self.service.up:
                cluster.cut_off(self.service.scheduler, seconds)

    def outage(self) -> None:
        """A fault of the network, of Ray or of the store, which tasks outlive."""
        rng, cluster = self.rng, self.cluster
        busy = [process.agent_id for process in cluster.running]
        name, seconds = rng.choice(busy or [*cluster.machines]), rng.choice([1, 5, 20, 40, 40])
        match rng.randrange(7):
            case 0 | 1:
                cluster.partition(name, seconds)
            case 2:
                cluster.kill_raylet(name)
            case 3:
                cluster.reboot_head(min(seconds, 20))
                self.crash_queue()
            case 4 | 5:
                cluster.fail_over(rng.choice([0.1, 5, 20]))
            case 6:
                self.full_until |= dict.fromkeys(("master", "queue"), cluster.now + seconds)
                self.seen["store away"] += 1

    async def look_after_dead_machines(self) -> None:
        """As an operator would, who boots an unreachable machine or vouches that it is off."""
        cluster = self.cluster
        while True:
            if not cluster.machines[HEAD].alive:
                cluster.join(HEAD)
            for agent in (await cluster.operator.agents()).lost_agents:
                name = agent.agent_info.id.value
                if agent.state != "unreachable" or cluster.machines[name].alive:
                    continue
                if self.seen["declared gone"] and self.rng.random() < 0.5:
                    cluster.join(name)
                else:
                    await cluster.operator.mark_gone(name)
                    self.seen["declared gone"] += 1
            await asyncio.sleep(20)

    def change_nodes(self) -> None:
        rng, cluster, name = self.rng, self.cluster, self.rng.choice(WORKERS)
        if name not in cluster.living:
            cluster.join(name)
        elif rng.random() < 0.5:
            cluster.end(name, noticed_after_seconds=rng.uniform(0, 8))
        else:
            cluster.drain(name, rng.choice([None, 2, 10]))

    def crash_queue(self) -> None:
        if self.service.up:
            self.service.crash()
            self.later(self.rng.uniform(0.5, 5), lambda: self.cluster.spawn(self.start_queue()))

    async def start_queue(self) -> None:
        await self.service.start()
        self.pipelines.check_kept(self.service.queue.jobs)
        self.checker.check_kept(self.service.queue.jobs)

    def validate(self) -> None:
        self.cluster.validate()
        if self.service.up:
            self.service.queue.validate()

    # Calm

    async def check_jobs(self, users: list[asyncio.Task]) -> None:
        await until(lambda: all(user.done() for user in users), RECOVERY_SECONDS)
        require(
            len(self.checker.accepted) == len(users), "every job is accepted", self.checker.accepted
        )
        await until(lambda: not self.service.queue.role_queues, RECOVERY_SECONDS)
        await asyncio.sleep(1)
        self.validate()
        # What is checked is what the store holds.
        self.service.crash()
        await self.start_queue()
        jobs = self.service.queue.jobs
        self.checker.check_ends(jobs)
        self.pipelines.check_ends(jobs)
        self.seen.update(State.Name(job.state) for job in jobs.values())
        self.seen["lease expired"] += sum("lease" in job.restart_reason for job in jobs.values())
        self.seen["restarted job"] += sum(bool(job.restarts) for job in jobs.values())

    async def check_nodes(self) -> None:
        cluster = self.cluster

        def unwanted() -> list[str]:
            nodes = cluster.living_nodes()
            return [n.id for n in nodes if n.draining or (cluster.autoscaling and not n.head)]

        await until(lambda: not unwanted(), NODE_SECONDS)
        require(not unwanted(), "idle and draining nodes are given back", unwanted())
        cluster.autoscaling = False
        for name in WORKERS:
            cluster.join(name)
        for _ in range(NODE_SECONDS):
            states = await self.agent_states()
            # A raylet that died in the storm may only now be coming back.
            if states == {node.id: "serving" for node in cluster.living_nodes()}:
                return
            await asyncio.sleep(1)
        require(False, "every live node ends up with an agent, and no other", states)

    async def agent_states(self) -> dict[str, str]:
        """Of each agent that is not gone, by its node's id."""
        listing = await self.cluster.operator.agents()
        return {
            agent.agent_info.node_id: "serving" if agent.active else agent.state
            for agent in (*listing.agents, *listing.lost_agents)
            if agent.state != "gone"
        }
