"""One seed: a mixed workload under random faults, then calm, then the checks."""

import asyncio
import contextlib
from collections import Counter

from google.protobuf.message import Message

from prorata_core.errors import Conflict, StorageError
from prorata_core.provider_link import STORAGE_POOL
from prorata_core.resources import Kind, Resources, parse_resources
from prorata_core.settings import parse_settings
from prorata_core.wire.scheduler_pb2 import Event
from prorata_sdk import Demand, Framework, Offer, Update, WholeAgents
from prorata_sim import Cluster
from tests.chaos.simulation.checker import SEATS, Checker, require
from tests.chaos.simulation.faults import FULL_DISK_SECONDS, SeededFaults
from tests.chaos.simulation.ledger_checker import check_ledger
from tests.chaos.simulation.workers import Keeper, Team, Worker

STORM_SECONDS = 25
RECOVERY_SECONDS = 300
SCRATCH_MIB = 1024
SETTINGS = parse_settings(
    {
        "agent_timeout": 2.5,
        "offer_timeout": 5,
        "reclaim_grace": 2,
        "heartbeat_interval": 10,
        "roles": {
            "eng": {"weight": 2, "guarantee": {"cpus": 3}, "limit": {"cpus": 7}},
            "eng/ads": {"guarantee": {"cpus": 2}},
            "eng/build": {"burst": "revocable"},
            "sales": {"guarantee": {"cpus": 2}},
        },
        "providers": [
            {"name": "solver", "type": "pool", "scope": "external", "resources": {"seats": SEATS}},
            {
                "name": "scratch",
                "type": "directory",
                "scope": "external",
                "path": "/scratch",
                "capacity": SCRATCH_MIB,
            },
        ],
    }
)
AGENTS = {
    "a": "cpus:3;mem:1024;disk:1024;gpus:2;ports:[100-102]",
    "b": "cpus:3;mem:1024;disk:1024;ports:[100-101]",
    "c": "cpus:2;mem:512;disk:1024;gpus:1;ports:[100-101]",
}
MORTAL_AGENT = "c"
"""The one that may stay dead."""
RATES = {
    "master": 0.006,
    "agent": 0.015,
    "node": 0.003,
    "framework": 0.02,
    "blow": 0.4,
    "operator": 0.15,
}
DEMANDS = {
    "ads": Demand("cpus:1;mem:128;ports:1", 4, role="eng/ads"),
    "train": Demand("cpus:1;gpus:1", 4, role="eng/ads", gang=2),
    "build": Demand("cpus:1;mem:64", 7, role="eng/build", revocable=True),
    "solve": Demand("cpus:0.5;seats:1", 5, role="sales"),
    "report": Demand("cpus:0.5", 2, role="sales", volumes=["shared"]),
    "db": Demand("cpus:0.5", 3, role="db"),
    "quitter": Demand("cpus:0.5;mem:32", 2, role="misc"),
}


class Storm(SeededFaults):
    name = "tasks"

    def __init__(self, seed: int) -> None:
        super().__init__(seed, RATES)
        rng = self.rng
        self.checker = Checker({name: parse_resources(text) for name, text in AGENTS.items()})
        self.cluster = Cluster(SETTINGS, faults=self)
        self.cluster.on_process = self.checker.started
        self.dead_nodes: set[str] = set()
        self.drained: list[str] = []
        self.teams = {
            name: Team(name, demand, rng, lambda: self.cluster.now, self.may_die, name == "quitter")
            for name, demand in DEMANDS.items()
        }

    # What the simulator asks

    def drops(self, message: Message) -> bool:
        if isinstance(message, Event) and message.type == Event.UPDATE:
            update = Update(message.update.status)
            if team := self.teams.get(update.task_id.partition("-")[0]):
                self.checker.sent(update, team.journal)
        elif isinstance(message, Event) and message.type == Event.PREEMPTION:
            self.seen["preemption"] += 1
        return super().drops(message)

    def crashes(self, process: str, point: str) -> bool:
        if process != "master" and self.strikes("node"):
            self.kill_node(process)
        return self.strikes("master" if process == "master" else "agent")

    def fails_write(self, process: str) -> bool:
        if full := super().fails_write(process):
            self.checker.unstored_since.setdefault(process, self.cluster.now)
        else:
            self.checker.unstored_since.pop(process, None)
        return full

    def may_die(self, worker: Worker) -> bool:
        if struck := self.strikes("framework"):
            self.crash_framework(worker.team)
        return struck

    # The run

    def run(self) -> Counter[str]:
        with self.cluster as cluster:
            for agent_id, resources in AGENTS.items():
                labels = {} if agent_id == MORTAL_AGENT else {"lasting": "yes"}
                cluster.add_agent(resources, id=agent_id, labels=labels)
            make = cluster.operator.create_volume(
                "shared", "sales", 64, shared=True, provider="scratch"
            )
            cluster.wait(make)
            cluster.wait(self.rage())
            self.recover()
            self.check()
        for team in self.teams.values():
            self.seen.update(ends[0][1].state.name for ends in team.journal.ends.values())
            self.seen.update(
                team.journal.applied[name][1]
                for name, o in team.journal.outcomes.items()
                if o[0].succeeded
            )
        return self.seen

    async def rage(self) -> None:
        self.raging = True
        for team in self.teams.values():
            # The borrower is first, so that there is something to take back.
            self.later(0 if team.name == "build" else self.rng.uniform(0, 10), self.start, team)
        for _ in range(STORM_SECONDS):
            await asyncio.sleep(self.rng.uniform(0, 2))
            if self.strikes("blow"):
                self.blow()
            if self.strikes("operator"):
                with contextlib.suppress(StorageError):
                    await self.interfere()
            self.cluster.validate()
        self.raging = False
        await asyncio.sleep(FULL_DISK_SECONDS + 1.5)  # and until the master has tried it again
        for agent_id in self.drained:
            await self.cluster.operator.resume(agent_id)
        await self.cluster.operator.set_role("sales", guarantee={"cpus": 2})

    def blow(self) -> None:
        """A fault that falls between steps."""
        rng, cluster = self.rng, self.cluster
        agent_id, team = rng.choice([*AGENTS]), rng.choice([*self.teams.values()])
        seconds = rng.choice([0.5, 3, 10])
        match rng.randrange(7):
            case 0:
                cluster.crash_master(seconds)
            case 1:
                cluster.crash_agent(agent_id, seconds)
            case 2:
                self.kill_node(agent_id)
            case 3 | 4:
                cluster.cut_off(agent_id, seconds)
            case 5 if team.worker:
                self.crash_framework(team)
            case 6 if team.worker:
                cluster.cut_off(team.worker, seconds)

    async def interfere(self) -> None:
        rng, operator = self.rng, self.cluster.operator
        if rng.random() < 0.5:
            await operator.set_role("sales", guarantee={"cpus": rng.randrange(1, 5)})
        elif (agent_id := rng.choice([*AGENTS])) in self.drained:
            await operator.resume(agent_id)
            self.drained.remove(agent_id)
        else:
            self.drained.append(agent_id)
            await operator.drain(agent_id, max_grace_seconds=0.5)

    def start(self, team: Team) -> None:
        team.worker = self.cluster.start(Keeper(team) if team.name == "db" else Worker(team))
        if team.abandons:
            self.later(self.rng.uniform(0, 10), self.crash_framework, team)

    def crash_framework(self, team: Team) -> None:
        if team.worker:
            self.cluster.crash_framework(team.worker)
            team.worker = None
            if not team.abandons:
                self.later(self.rng.uniform(0, 5), self.start, team)

    def kill_node(self, agent_id: str) -> None:
        if agent_id not in self.dead_nodes:
            self.dead_nodes.add(agent_id)
            self.checker.node_died(agent_id, self.cluster.now)
            self.cluster.kill_node(agent_id, confirm_seconds=self.rng.uniform(0, 8))
            if agent_id != MORTAL_AGENT or self.rng.random() < 0.5:
                self.later(self.rng.uniform(0.5, 12), self.restore_node, agent_id)

    def restore_node(self, agent_id: str) -> None:
        self.dead_nodes.remove(agent_id)
        self.cluster.restore_node(agent_id)

    def recover(self) -> None:
        """Within a bounded time of the last fault, all work is done and all volumes are gone."""
        cluster, keeper = self.cluster, self.teams["db"]
        staying = [team for team in self.teams.values() if not team.abandons]
        cluster.advance(12)  # the longest that anything stays down
        self.checker.check_volumes(keeper.journal, self.volume_ids())
        cluster.wait(self.until(lambda: all(team.worker.done for team in staying)))
        for agent in cluster.wait(cluster.operator.agents()).agents:
            if agent.state == "quarantined":  # Launches failed while its disk was full.
                cluster.wait(cluster.operator.resume(agent.agent_info.id.value))
        keeper.finishing = True
        for team in staying:
            self.checker.check_journal(team.journal)
            require(team.worker.done, "all demand is met", team.name)
        with contextlib.suppress(Conflict):  # still in use: the last check will say so
            cluster.wait(cluster.operator.destroy_volume("shared"))
        keeper.worker.driver.revive()
        applied = -1
        while applied != len(keeper.journal.applied) and applied < 100:
            applied = len(keeper.journal.applied)
            cluster.advance(7)
        self.checker.check_journal(keeper.journal)

    async def until(self, condition) -> None:
        for _ in range(RECOVERY_SECONDS):
            if condition():
                return
            await asyncio.sleep(1)

    def volume_ids(self) -> set[str]:
        volumes = self.cluster.wait(self.cluster.operator.volumes())
        return {volume.resource.disk.persistence.id for volume in volumes}

    def check(self) -> None:
        cluster = self.cluster
        self.checker.check_no_orphans()
        self.teams["db"].worker.driver.suppress()
        for role in "eng/ads", "eng", "sales":
            cluster.wait(cluster.operator.set_role(role, guarantee={}))
        cluster.advance()
        expected = {a: r for a, r in self.checker.agents.items() if a not in self.dead_nodes}
        expected["provider:solver"] = parse_resources(f"seats@solver:{SEATS}")
        pool = Kind("disk", provider="scratch", source=STORAGE_POOL)
        expected["provider:scratch"] = Resources({pool: SCRATCH_MIB * 1000})
        self.checker.check_all_free(cluster.start(Surveyor()).offers, expected)
        self.seen += check_ledger(cluster, self.checker.node_deaths)


class Surveyor(Framework):
    def __init__(self) -> None:
        super().__init__(roles="survey", whole_agents=WholeAgents(external=True))
        self.offers: list[Offer] = []

    async def on_offers(self, offers) -> None:
        for offer in offers:
            offer.hold()
        self.offers += offers
