"""Faults that a seed decides."""

import asyncio
import random
from collections import Counter
from collections.abc import Mapping

from google.protobuf.message import Message

from prorata_core.wire.agent_link_pb2 import Report
from prorata_core.wire.scheduler_pb2 import Call
from prorata_sim import Faults

NETWORK_RATES = {"drop": 0.04, "repeat": 0.1, "delay": 0.2}


class SeededFaults(Faults):
    def __init__(self, seed: int, rates: Mapping[str, float]) -> None:
        self.rng = random.Random(seed)
        self.seen: Counter[str] = Counter()
        """What has happened, to show that the seeds reach what they are meant to."""
        self.raging = False
        # Each seed has its own mix: faults that are always on hide the bugs of the others.
        self.rates = {
            fault: self.rng.choice([0, rate / 4, rate])
            for fault, rate in {**NETWORK_RATES, **rates}.items()
        }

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
