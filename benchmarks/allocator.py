"""The allocator alone: whole cycles against Mesos's, and the cost of one task as clusters grow.

Each run has a process of its own. Times are CPU time. The ratio to Mesos goes through a calibration
loop that was timed beside Mesos too, so it is an estimate.
"""

import argparse
import json
import multiprocessing
import random
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import median
from typing import Literal, NamedTuple, TypeVar

from benchmarks.report import Target, show_against
from prorata_core.resources import Quantities, parse_resources
from prorata_master.allocator.allocator import OFFERS_PER_STEP, Allocator
from prorata_master.allocator.model import Demand, Grant, Policy, RolePolicy, Subscription

Result = TypeVar("Result")

AGENT = "cpus:24;mem:4096;disk:4096;ports:[31000-32000]"
TASK = Quantities.parse("cpus:24;mem:4096;disk:4096")
POLICY = Policy(min_allocatable=(Quantities.parse("cpus:0.01"), Quantities.parse("mem:32")))
QUOTA = RolePolicy(
    guarantee=Quantities.parse("cpus:36;mem:6144;disk:6144"),
    limit=Quantities.parse("cpus:60;mem:10240;disk:10240").milli,
)


class Workload(NamedTuple):
    agents: int
    frameworks: int
    mesos_over_calibration: float | None
    """The median cycle of Mesos c1b42f79d over the calibration loop. W5 adds its declines."""
    role: Callable[[int], str] = "role{}".format
    quota: RolePolicy | None = None
    cycles: int = 1
    """With several, every offer of each is declined for an hour, and that is timed too."""
    declared_tasks: int = 0
    """How many each framework declares, each of an agent's size. With none it gets whole agents."""


WORKLOADS = {
    "W1": Workload(1_000, 200, 0.06),
    "W2": Workload(10_000, 1_000, 1.662),
    "W2d": Workload(10_000, 1_000, 1.662, declared_tasks=10),
    "W3": Workload(10_000, 1_000, 1.456, lambda i: f"org{i // 100}/team{i // 10 % 10}/job{i % 10}"),
    "W4": Workload(3_000, 1_000, 2.618, quota=QUOTA),
    "W5": Workload(1_000, 200, 1.084 + 0.876, cycles=20),
    "W6": Workload(50_000, 5_000, None),
    "W6b": Workload(50_000, 5_000, 4.348, lambda i: f"role{i % 50}"),
}


TARGETS: dict[str, dict[str, Target]] = {
    "W1": {"times_faster_than_mesos": Target("at least", 1)},
    "W2": {"times_faster_than_mesos": Target("at least", 10), "peak_mib": Target("at most", 300)},
    "W2d": {"times_as_long_as_w2": Target("at most", 3)},
    "W3": {"times_faster_than_mesos": Target("at least", 3)},
    "W4": {"times_faster_than_mesos": Target("at least", 3)},
    "W5": {"times_faster_than_mesos": Target("at least", 1)},
    "W6": {"peak_mib": Target("at most", 1024)},
    "W6b": {"times_faster_than_mesos": Target("at least", 1)},
}
MOST_GROWTH = 2
"""In the cost of one task, from 1,000 to 10,000 agents."""


def calibrate() -> float:
    started = time.process_time()
    s = 0
    for i in range(20_000_000):
        s += i & 7
    return time.process_time() - started


def build(workload: Workload) -> Allocator:
    allocator = Allocator(POLICY)
    roles = [workload.role(number) for number in range(workload.frameworks)]
    if workload.quota:
        allocator.set_roles(dict.fromkeys(roles, workload.quota))
    for number, role in enumerate(roles):
        allocator.set_framework(f"framework{number}", Subscription(frozenset([role])))
    for number in range(workload.agents):
        allocator.add_agent(f"agent{number}", parse_resources(AGENT), f"host{number}", {})
    for number, role in enumerate(roles if workload.declared_tasks else ()):
        allocator.declare(f"framework{number}", role, [Demand("d", TASK, workload.declared_tasks)])
    return allocator


def whole_cycle(allocator: Allocator) -> list[Grant]:
    """It is cut into steps as the master's is."""
    offers = allocator.allocate(0, everything=True, most=OFFERS_PER_STEP)
    while allocator.next_wake(offers_only=True) == 0:
        offers += allocator.allocate(0, most=OFFERS_PER_STEP)
    return offers


def run_cycles(name: str) -> dict[str, float]:
    workload = WORKLOADS[name]
    allocator = build(workload)
    calibration = calibrate()
    offers: list[Grant] = []
    started = time.process_time()
    for _ in range(workload.cycles):
        offers = whole_cycle(allocator)
        for offer in offers if workload.cycles > 1 else ():
            allocator.release(offer)
            allocator.refuse(offer, offer.resources, 3600, now=0)
    seconds = time.process_time() - started
    return {
        "cpu_seconds": seconds,
        "calibration_seconds": (calibration + calibrate()) / 2,
        "offers": len(offers),
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }


def one_task_ends(agents: int, tasks: int = 2_000) -> float:
    """Microseconds for the cycle after a task ends in a full cluster, with no declared demand."""
    allocator = build(Workload(agents, agents // 10, None))
    running = allocator.allocate(0)
    chance = random.Random(0)
    seconds = 0.0
    for _ in range(tasks):
        index = chance.randrange(len(running))
        allocator.release(running[index])
        started = time.process_time()
        (running[index],) = allocator.allocate(0)
        seconds += time.process_time() - started
    return seconds / tasks * 1e6


def task_turnover(
    agents: int,
    cpus: tuple[int, ...] = (1,),
    quota: Literal["guarantee", "limits"] | None = None,
    tasks: int = 4_000,
) -> float:
    """Microseconds for all that one task costs in a full cluster of 100 declaring frameworks.

    With several sizes of task, the large ones hold room, and each event is weighed against those
    holds. There is at most one for each framework, however many agents there are.
    Either `quota` keeps a quarter of the CPUs idle, so that quota and not room stops everyone.
    """
    allocator = Allocator(Policy())
    if quota == "guarantee":
        allocator.set_roles({"idle": RolePolicy(guarantee=Quantities.parse(f"cpus:{2 * agents}"))})
    elif quota == "limits":
        limited = RolePolicy(limit=Quantities.parse(f"cpus:{0.6 * agents}").milli)
        allocator.set_roles({f"team{number}": limited for number in range(10)})
    for number in range(agents):
        allocator.add_agent(f"agent{number}", parse_resources("cpus:8;mem:32768"), "host", {})
    shapes = {}
    for number in range(100):
        name, role = f"framework{number}", f"team{number // 10}/job{number % 10}"
        shapes[name] = parse_resources(f"cpus:{cpus[number % len(cpus)]};mem:1024")
        allocator.set_framework(name, Subscription(frozenset([role])))
        allocator.declare(name, role, [Demand("d", shapes[name].scalars, 1_000_000)])
    running: list[Grant] = []

    def launch(now: float) -> None:
        for offer in allocator.allocate(now):
            allocator.release(offer)
            who, where, shape = offer.framework_id, offer.pool_id, shapes[offer.framework_id]
            for _ in range(offer.tasks):
                running.append(
                    allocator.record_task(who, offer.role, where, shape, now=now, demand_id="d")
                )
        allocator.reclaim(now)

    launch(0)
    chance = random.Random(0)
    started = time.process_time()
    for finished in range(tasks):
        index = chance.randrange(len(running))
        running[index], running[-1] = running[-1], running[index]
        allocator.release(running.pop())
        launch(finished / 500)
    return (time.process_time() - started) / tasks * 1e6


def in_fresh_processes(runs: int, measure: Callable[..., Result], argument: object) -> list[Result]:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as processes:
        return list(processes.map(measure, [argument] * runs))


def measure_workload(name: str, runs: int) -> dict[str, float]:
    results = in_fresh_processes(runs, run_cycles, name)
    figures = {key: median(result[key] for result in results) for key in results[0]}
    figures["over_calibration"] = figures["cpu_seconds"] / figures["calibration_seconds"]
    if mesos := WORKLOADS[name].mesos_over_calibration:
        figures["times_faster_than_mesos"] = mesos / figures["over_calibration"]
    if name == "W2d":
        whole_agents = measure_workload("W2", runs)["over_calibration"]
        figures["times_as_long_as_w2"] = figures["over_calibration"] / whole_agents
    return figures


def measure_growth(measure: Callable[[int], float], runs: int) -> dict[str, float]:
    costs = {n: median(in_fresh_processes(runs, measure, n)) for n in (200, 1_000, 10_000)}
    figures = {f"microseconds_at_{agents}_agents": cost for agents, cost in costs.items()}
    return figures | {"growth": costs[10_000] / costs[1_000]}


GROWTH: dict[str, Callable[[int], float]] = {
    "one_task_ends": one_task_ends,
    "task_turnover": task_turnover,
    "mixed_turnover": partial(task_turnover, cpus=(1, 1, 2, 4)),
    "turnover_beside_a_guarantee": partial(task_turnover, quota="guarantee"),
    "turnover_at_limits": partial(task_turnover, quota="limits"),
}
TARGETS |= {name: {"growth": Target("at most", MOST_GROWTH)} for name in GROWTH}


def main(argv: list[str]) -> None:
    names = [*WORKLOADS, *GROWTH]
    parser = argparse.ArgumentParser("python -m benchmarks allocator", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--runs", type=int, default=3, help="how many to take the median of")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(argv)
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    results = {}
    for name in options.only:
        if name in WORKLOADS:
            results[name] = measure_workload(name, options.runs)
        else:
            results[name] = measure_growth(GROWTH[name], options.runs)
        if not options.json:
            show_against(TARGETS[name], name, results[name])
    if options.json:
        print(json.dumps(results, indent=2))
