"""The baseline of `launch`: a Ray with its default settings, in a process of its own."""

import json
import logging
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from prorata_core.ray_glue import loopback

PAUSE_SECONDS = 0.02
"""Before each round trip, so that it finds the cluster idle."""


def measure(concurrency: int, tasks: int, rounds: int, trips: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as directory:
        loopback.prepare(Path(directory))
        environment = loopback.daemon_environment(Path(directory)) | {"RAY_TMPDIR": directory}
        command = [sys.executable, "-m", __name__, *map(str, (concurrency, tasks, rounds, trips))]
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    return dict(json.loads(done.stdout.splitlines()[-1]))


def _measure_here(concurrency: int, tasks: int, rounds: int, trips: int) -> dict[str, Any]:
    import ray

    @ray.remote
    def true() -> None:
        subprocess.run(["/bin/true"], check=True)

    @ray.remote
    def nothing() -> None:
        pass

    def tasks_per_second() -> float:
        began = time.perf_counter()
        ray.get([true.remote() for _ in range(tasks)])
        return tasks / (time.perf_counter() - began)

    def round_trip_ms(function: Any) -> float:
        time.sleep(PAUSE_SECONDS)
        began = time.perf_counter()
        ray.get(function.remote())
        return 1e3 * (time.perf_counter() - began)

    ray.init("local", num_cpus=concurrency, include_dashboard=False, logging_level=logging.ERROR)
    try:
        tasks_per_second()  # starts the workers
        return {
            "rates": [tasks_per_second() for _ in range(rounds)],
            "true_ms": statistics.median(round_trip_ms(true) for _ in range(trips)),
            "nothing_ms": statistics.median(round_trip_ms(nothing) for _ in range(trips)),
        }
    finally:
        ray.shutdown()


if __name__ == "__main__":
    print(json.dumps(_measure_here(*map(int, sys.argv[1:]))))
