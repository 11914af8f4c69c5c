"""How much of a cluster's GPUs gets allocated: the experiment of Weng et al. (ATC 2023).

The pods of Alibaba's GPU trace arrive in a random order, and then random copies of them, until 130%
of the GPUs have been asked for. None ends, and one that finds no room is dropped. A fraction of a
GPU must fit one device.
"""

import argparse
import json
import random
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

from benchmarks import references
from benchmarks.report import Target, show_against
from prorata_core.errors import ProrataError
from prorata_core.garbage import collect_seldom
from prorata_core.resources import Quantities
from prorata_core.roles import DEFAULT_ROLE
from prorata_core.settings import Settings
from prorata_sim.trace.csv_jobs import read_csv
from prorata_sim.trace.nodes import read_nodes
from prorata_sim.trace.run import Replay
from prorata_sim.trace.workload import Job

NODES, PODS = "openb_node_list_all_node.csv", "openb_pod_list_default.csv"
LOAD = 1.3
TARGETS = {"prorata": {"percent_of_gpus_allocated": Target("at least", 95)}}

Packer = Callable[[Sequence[Quantities], Sequence[Quantities], int], list[bool]]


def through_prorata(
    nodes: Sequence[Quantities], pods: Sequence[Quantities], seed: int
) -> list[bool]:
    """A job arrives each second, and lasts until after the last has."""
    jobs = [Job(second, len(pods), DEFAULT_ROLE, pod) for second, pod in enumerate(pods)]
    history = Replay(jobs, nodes, Settings(), seed, drop_waiting=True).run()
    return [index in history.wait_of for index in range(len(jobs))]


PACKERS: dict[str, Packer] = {
    "random": partial(references.pack, references.at_random),
    "first fit": partial(references.pack, references.first_fit),
    "best fit": partial(references.pack, references.best_fit),
    "prorata": through_prorata,
}


def arrivals(pods: Sequence[Quantities], gpus: float, dice: random.Random) -> list[Quantities]:
    """They stop short of the first pod that would take the total past `gpus`."""
    unused, drawn = dice.sample(pods, len(pods)), []
    while (pod := unused.pop() if unused else dice.choice(pods))["gpus"] <= gpus:
        drawn.append(pod)
        gpus -= pod["gpus"]
    return drawn


def measure(
    packer: Packer, nodes: Sequence[Quantities], pods: Sequence[Quantities], seeds: Sequence[int]
) -> dict[str, float]:
    gpus, percents = Quantities.sum(nodes)["gpus"], []
    for seed in seeds:
        dice = random.Random(seed)
        asked = arrivals(pods, LOAD * gpus, dice)
        placed = packer(dice.sample(nodes, len(nodes)), asked, seed)
        allocated = sum(pod["gpus"] for pod, found in zip(asked, placed, strict=True) if found)
        percents.append(100 * allocated / gpus)
    return {
        "percent_of_gpus_allocated": fmean(percents),
        "on_the_worst_seed": min(percents),
        "on_the_best_seed": max(percents),
    }


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks packing", description=__doc__)
    parser.add_argument("traces", type=Path, metavar="TRACE_DIR", help=f"has {NODES} and {PODS}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], metavar="N")
    parser.add_argument("--only", nargs="+", choices=PACKERS, default=PACKERS)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(argv)
    try:
        nodes = [node for node in read_nodes(options.traces / NODES, "utf-8", []) if node["gpus"]]
        pods = [job.shape for job in read_csv(options.traces / PODS, "utf-8", None, []).jobs]
    except ProrataError as error:
        parser.error(str(error))
    if not nodes or not any(pod["gpus"] for pod in pods):
        parser.error("the trace needs both nodes and pods with GPUs")
    collect_seldom()
    results = {}
    for name in options.only:
        results[name] = measure(PACKERS[name], nodes, pods, options.seeds)
        if not options.json:
            show_against(TARGETS.get(name, {}), name, results[name])
    if options.json:
        print(json.dumps(results, indent=2))
