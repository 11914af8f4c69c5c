"""prorata, plain Ray, HyperQueue, Slurm and xargs, one after another, each running /bin/true.

Each is tried with several numbers of tasks at once. A time runs from asking for the tasks to
hearing that the last has succeeded. A peer that is not installed is skipped.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from types import ModuleType
from typing import NamedTuple

from benchmarks.launchers import Run
from benchmarks.report import Target

LAUNCHERS = ("prorata_run", "prorata_framework", "plain_ray", "hyperqueue", "slurm", "xargs")
CORES = len(os.sched_getaffinity(0))
BUSY = 32

_OVER_HYPERQUEUE = {CORES: Target("at least", 1.2), BUSY: Target("at least", 2)}
_TRIPS = 21
_TRIPS_SECONDS = 1.5
_PAUSE_SECONDS = 0.02  # A round trip is to find its system idle.
_WARM_UP_TASKS = 1_100


class Work(NamedTuple):
    tasks: int
    rounds: int
    seconds: float
    """A system that would take longer over a round is given fewer tasks."""


class Figures(NamedTuple):
    tasks: int
    rates: list[float]
    round_trip_ms: float

    @property
    def rate(self) -> float:
        return median(self.rates)


Results = Mapping[str, Mapping[int, Figures]]
"""By launcher, and by the number of tasks at once."""


def measure(name: str, at_once: int, work: Work) -> Figures:
    with _launcher(name).started(at_once) as run:
        tasks = min(work.tasks, max(at_once, int(_warm_up(run, at_once, work) * work.seconds)))
        rates = [tasks / _seconds(run, tasks) for _ in range(work.rounds)]
        return Figures(tasks, rates, 1e3 * median(_round_trips(run)))


def ratios(results: Results) -> Iterator[tuple[str, float, Target | None]]:
    """Those for which both sides were measured. A peer counts at its best."""
    best = {name: max(each.rate for each in rows.values()) for name, rows in results.items()}
    for at_once, figures in results.get("prorata_run", {}).items() if "hyperqueue" in best else ():
        what = f"prorata run, {at_once} at once, over hyperqueue at its best"
        yield what, figures.rate / best["hyperqueue"], _OVER_HYPERQUEUE.get(at_once)
    for name, peer, target in (
        ("prorata_framework", "plain_ray", Target("at least", 1.2)),
        ("prorata_framework", "xargs", None),
        ("prorata_run", "xargs", None),
        ("prorata_run", "slurm", None),
    ):
        if name in best and peer in best:
            yield (
                f"{_title(name)} over {_title(peer)}, each at its best",
                best[name] / best[peer],
                target,
            )


def _launcher(name: str) -> ModuleType:
    return importlib.import_module(f"benchmarks.launchers.{name}")


def _title(name: str) -> str:
    return name.replace("_", " ")


def _seconds(run: Run, tasks: int) -> float:
    began = time.perf_counter()
    run(tasks)
    return time.perf_counter() - began


def _warm_up(run: Run, at_once: int, work: Work) -> float:
    """Give it more and more, until that shows about how many tasks it runs in a second."""
    tasks, most = min(2 * at_once, work.tasks), min(_WARM_UP_TASKS, work.tasks)
    run(tasks)  # This one waits for workers to start.
    while (seconds := _seconds(run, tasks)) < work.seconds / 8 and 4 * tasks < most:
        tasks *= 4
    return tasks / seconds


def _round_trips(run: Run) -> Iterator[float]:
    give_up_at = time.monotonic() + _TRIPS_SECONDS
    for _ in range(_TRIPS):
        time.sleep(_PAUSE_SECONDS)
        yield _seconds(run, 1)
        if time.monotonic() > give_up_at:
            return


def _measure_apart(name: str, at_once: int, work: Work) -> Figures:
    """HyperQueue forks its tasks from the process that it is in, so that must hold nothing else."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, name, at_once, work).result()


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks peers", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=LAUNCHERS, default=LAUNCHERS)
    add("--at-once", nargs="+", type=int, metavar="N", help="by default one to a core, 8 and 32")
    add("--tasks", type=int, default=4_000, help="in each round")
    add("--rounds", type=int, default=1)
    add(
        "--seconds", type=float, default=15, help="a system gets fewer tasks to end a round in this"
    )
    add("--short", action="store_true", help="one round of 500 tasks, one to a core")
    add("--json", type=argparse.FileType("w"), metavar="FILE", help="write all figures here too")
    options = parser.parse_args(argv)
    if options.short:
        options.tasks, options.rounds, options.seconds = 500, 1, 8
    options.at_once = options.at_once or ([CORES] if options.short else sorted({CORES, 8, BUSY}))
    return options


def main(argv: Sequence[str]) -> None:
    options = _parse(argv)
    work = Work(options.tasks, options.rounds, options.seconds)
    results: dict[str, dict[int, Figures]] = {}
    print(f"{'':<18}{'at once':>8}{'tasks':>8}{'a second':>10}{'one task, ms':>14}   rounds")
    for name in options.only:
        if absent := _launcher(name).missing():
            print(f"{_title(name):<18}skipped; it needs {absent}")
            continue
        for at_once in options.at_once:
            found = results.setdefault(name, {})[at_once] = _measure_apart(name, at_once, work)
            row = f"{at_once:>8}{found.tasks:>8}{found.rate:>10.1f}{found.round_trip_ms:>14.1f}"
            print(f"{_title(name):<18}{row}   {[round(rate) for rate in found.rates]}", flush=True)
    for what, ratio, target in ratios(results):
        print(f"{what:<56}{ratio:>7.2f}   {target.verdict(ratio) if target else ''}".rstrip())
    if options.json:
        plain = {k: {n: f._asdict() for n, f in rows.items()} for k, rows in results.items()}
        json.dump(plain, options.json, indent=2)
