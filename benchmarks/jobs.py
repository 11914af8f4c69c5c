"""How `status` and `jobs` answer while many jobs are queued, on a real cluster of one node."""

import argparse
import asyncio
import json
import statistics
import time
from collections.abc import Sequence

import psutil

from prorata_cluster.scratch import ScratchCluster
from prorata_sdk.jobs import JobClient

_SUBMITTERS = 50
_REPEATS = 5


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks jobs", description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    count = parser.parse_args(argv).jobs
    with ScratchCluster() as cluster:
        queue = psutil.Process(int((cluster.home.state / "jobs.lock").read_text()))
        figures: dict[str, object] = {"jobs": count, "empty": _command_seconds(cluster)}
        before = sum(queue.cpu_times()[:2])
        figures |= asyncio.run(_submit(cluster, count))
        cpu_seconds = sum(queue.cpu_times()[:2]) - before
        figures["queue_cpu_ms_per_submit"] = round(1000 * cpu_seconds / count, 2)
        figures["full"] = _command_seconds(cluster)
        figures["queue_memory_mib"] = queue.memory_info().rss >> 20
    print(json.dumps(figures, indent=2))


async def _submit(cluster: ScratchCluster, count: int) -> dict[str, object]:
    """In ten roles, four shapes and three priorities."""
    numbers = iter(range(count))

    async def submitter() -> None:
        for n in numbers:
            shape = {"mem": 128 * (1 + n % 4)}
            await client.submit(["sleep", "600"], shape, role=f"team-{n % 10}", priority=n % 3)

    async with JobClient(cluster.endpoint()) as client:
        started = time.perf_counter()
        submitting = asyncio.gather(*(submitter() for _ in range(_SUBMITTERS)))
        meanwhile = asyncio.create_task(asyncio.to_thread(_command_seconds, cluster, 1))
        await submitting
        seconds = time.perf_counter() - started
        pages = []
        during = await meanwhile
        for _ in range(_REPEATS):
            started = time.perf_counter()
            await client.list()
            pages.append(time.perf_counter() - started)
    return {
        "submits_per_second": round(count / seconds),
        "while_submitting": during,
        "page_of_100_ms": round(1000 * statistics.median(pages), 1),
    }


def _command_seconds(cluster: ScratchCluster, repeats: int = _REPEATS) -> dict[str, float]:
    """The median time of each command, the start of Python included."""
    medians = {}
    for command in ("status", "jobs", "jobs --json"):
        times = []
        for _ in range(repeats):
            started = time.perf_counter()
            cluster.prorata(*command.split()).check_returncode()
            times.append(time.perf_counter() - started)
        medians[command] = round(statistics.median(times), 2)
    return medians
