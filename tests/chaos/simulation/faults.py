"""What all storms share: faults that a seed decides, and how to run one."""

import asyncio
import random
from collections import Counter
from collections.abc import Mapping

from google.protobuf.message import Message

from prorata_core.wire.agent_link_pb2 import Report
from prorata_core.wire.scheduler_pb2 import Call
from prorata_sim import Cluster, Faults
from tests.chaos.simulation.checker import Violation

FULL_DISK_SECONDS = 3
COMMON_RATES = {"drop": 0.04, "repeat": 0.1, "delay": 0.2, "slow disk": 0.5, "full disk": 0.03}


class SeededFaults(Faults):
    name: str
    """As `--storm` takes it."""
    cluster: Cluster

    def __init__(self, seed: int, rates: Mapping[str, float]) -> None:
        self.rng = random.Random(seed)
        self.seen: Counter[str] = Counter()
        """What has happened, to show that the seeds reach what they are meant to."""
        self.raging = False
        self.full_until: dict[str, float] = {}
        # Each seed has its own mix: faults that are always on hide the bugs of the others.
        self.rates = {
            fault: self.rng.choice([0, rate / 4, rate])
            for fault, rate in {**COMMON_RATES, **rates}.items()
        }

    @classmethod
    def simulate(cls, seed: int) -> Counter[str]:
        try:
            return cls(seed).run()
        except Exception as error:
            command = f"python -m tests.chaos.simulation --storm {cls.name} --log {seed}"
            error.add_note(f"seed {seed}; see its log: {command}")
            raise

    @classmethod
    def verdict(cls, seed: int) -> str:
        """The promise that was broken, if one was."""
        try:
            cls.simulate(seed)
        except Violation as violation:
            return f"{violation} {violation.__notes__}"
        return ""

    def strikes(self, fault: str) -> bool:
        struck = self.raging and self.rng.random() < self.rates[fault]
        self.seen[fault] += struck
        return struck

    def later(self, seconds: float, action, *arguments) -> None:
        asyncio.get_running_loop().call_later(seconds, action, *arguments)

    def delay_seconds(self) -> float:
        return self.rng.uniform(0.01, 1.5) if self.strikes("delay") else 0.001

    def drops(self, message: Message) -> bool:
        return self.strikes("drop")

    def repeats(self, message: Message) -> bool:
        # What opens a stream comes once, and a stream's end stands for a second teardown.
        if isinstance(message, Call) and message.type in (Call.SUBSCRIBE, Call.TEARDOWN):
            return False
        if isinstance(message, Report) and message.HasField("register"):
            return False
        return self.strikes("repeat")

    def commit_seconds(self) -> float:
        return self.rng.uniform(0.001, 0.3) if self.strikes("slow disk") else 0

    def fails_write(self, process: str) -> bool:
        if self.strikes("full disk"):
            self.full_until[process] = self.cluster.now + self.rng.choice(
                [0.001, 0.5, FULL_DISK_SECONDS]
            )
        return process in self.full_until and self.cluster.now < self.full_until[process]
