"""How admission and the follower scale with the number of bookings, at one density."""

import argparse
import json
import random
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from prorata_core.errors import Conflict
from prorata_core.pieces import finish
from prorata_core.resources import Quantities, parse_resources
from prorata_master.allocator.allocator import Allocator
from prorata_master.allocator.model import Policy, RolePolicy
from prorata_master.plan.follower import PlanFollower
from prorata_master.plan.model import Caps, Definition, PlanTerms, Stage
from prorata_master.plan.registry import BookingRegistry

AGENTS = 8
AGENT = "cpus:32;gpus:8"
SHAPES = [Quantities.parse(text) for text in ("cpus:4;gpus:1", "cpus:8;gpus:2", "cpus:16;gpus:4")]
OWNERS = 20
HOUR = 3600
SECONDS_PER_BOOKING = 900
SAMPLES = 300
# The most that each may grow for ten times the bookings. An idle step gets an allowance for noise.
TARGET_RATIOS = {"admission_us": 3.0, "idle_step_us": 1.5}


class Cluster:
    """A plan that holds `size` bookings, and whose length in time is in proportion."""

    def __init__(self, size: int) -> None:
        self.random = random.Random(size)
        self.horizon = size * SECONDS_PER_BOOKING
        self.allocator, self.registry = Allocator(Policy()), BookingRegistry()
        self.follower = PlanFollower(self.registry, self.allocator, 30, lambda *_: None)
        self.follower.read_clock(0)
        target = Quantities.parse(AGENT) * AGENTS
        self.allocator.set_roles({"eng": RolePolicy(guarantee=target)})
        self.follower.set_terms({"eng": PlanTerms(target, Caps(at_once=0.75, average=0.25))})
        for agent_id in map(str, range(AGENTS)):
            self.allocator.add_agent(agent_id, parse_resources(AGENT), agent_id, {})
            self.follower.set_agent(agent_id, Quantities.parse(AGENT))
        self.follower.step(0)
        while len(self.registry.live) < size:
            with suppress(Conflict):
                self.book(self.request(f"b{len(self.registry.live)}"))
        self.follower.step(0)

    def request(self, name: str) -> Definition:
        draw = self.random
        duration, gang = draw.randint(HOUR // 2, 3 * HOUR), draw.choice([1, 2])
        stage = Stage(draw.choice(SHAPES), gang * draw.randint(1, 2), duration, gang)
        start = draw.randrange(self.horizon)
        return Definition(
            name, "eng", (stage,), start, start + duration + draw.randint(0, 6 * HOUR)
        )

    def book(self, definition: Definition) -> None:
        finish(self.registry.create(definition, f"team-{self.random.randrange(OWNERS)}", 0))

    def accept_and_follow(self, definition: Definition) -> None:
        self.book(definition)
        self.follower.step(0)

    def utilisation(self) -> float:
        plan = self.registry.plans["eng"]
        runs = plan.table.total.segments(0, self.horizon)
        booked = sum(run.level["gpus"] * (run.end - run.start) for run in runs)
        return booked / (plan.capacity["gpus"] * self.horizon)


def cpu_microseconds(action: Callable[[], object], repeats: int = 1) -> float:
    began = time.process_time()
    for _ in range(repeats):
        action()
    return (time.process_time() - began) / repeats * 1e6


def time_admission(cluster: Cluster) -> float:
    """Each booking is cancelled again, so that the density stays as it is."""
    samples: list[float] = []
    while len(samples) < SAMPLES:
        with suppress(Conflict):
            request = cluster.request("probe")
            samples.append(cpu_microseconds(partial(cluster.accept_and_follow, request)))
            cluster.registry.forget(finish(cluster.registry.cancel("probe", 0)))
            cluster.follower.step(0)
    return statistics.median(samples)


def time_refusal(cluster: Cluster) -> float:
    """Three quarters of the plan for two hours, with the search for a start that would fit."""
    samples: list[float] = []
    for _ in range(SAMPLES):
        start = cluster.random.randrange(cluster.horizon)
        stages = (Stage(SHAPES[-1], 12, 2 * HOUR),)
        began = time.process_time()
        try:
            cluster.book(Definition("probe", "eng", stages, start, start + 2 * HOUR))
            cluster.registry.forget(finish(cluster.registry.cancel("probe", 0)))
        except Conflict:
            samples.append((time.process_time() - began) * 1e6)
    cluster.follower.step(0)
    return statistics.median(samples)


def measure(size: int) -> dict[str, float]:
    cluster = Cluster(size)
    figures = {
        "bookings": size,
        "utilisation": cluster.utilisation(),
        "admission_us": time_admission(cluster),
        "refusal_us": time_refusal(cluster),
    }
    follower, middle = cluster.follower, cluster.horizon // 10
    follower.step(middle)
    figures["idle_step_us"] = cpu_microseconds(partial(follower.step, middle), 20_000)
    due = (partial(follower.step, follower.next_wake() or 0) for _ in range(SAMPLES))
    figures["busy_step_us"] = statistics.median(map(cpu_microseconds, due))
    cluster.follower.remove_agent("0")
    figures["agent_loss_ms"] = cpu_microseconds(partial(follower.step, follower.now)) / 1000
    return figures


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks plan", description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1_000, 10_000], metavar="N")
    parser.add_argument("--json", action="store_true", help="print JSON")
    options = parser.parse_args(argv)
    results = [measure(size) for size in options.sizes]
    if options.json:
        print(json.dumps(results, indent=2))
        return
    print(f"{'CPU time':<16}" + "".join(f"{size:>12,}" for size in options.sizes) + "       ratio")
    for name in list(results[0])[1:]:
        values = [result[name] for result in results]
        cells = "".join(f"{value:>12,.2f}" for value in [*values, values[-1] / values[0]])
        verdict = ""
        if most := TARGET_RATIOS.get(name):
            met = values[-1] / values[0] <= most
            verdict = f"   target at most {most:g}: {'met' if met else 'MISSED'}"
        print(f"{name:<16}{cells}{verdict}")
