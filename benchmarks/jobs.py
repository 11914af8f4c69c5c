"""How the queue answers while it holds many waiting jobs, on a real cluster of one node.

There is a run for each size: one principal, who is no operator, submits so many jobs of so many
replicas. They are in ten roles, four shapes and three priorities. Last, the queue is killed.
"""

import argparse
import asyncio
import os
import signal
import statistics
import time
from collections.abc import Awaitable, Sequence
from typing import Any

from benchmarks.command import timed, with_bytecode
from benchmarks.processes import cpu_seconds, resident_mib
from benchmarks.report import report
from prorata_cluster.scratch import ScratchCluster
from prorata_core import limits
from prorata_sdk.jobs import JobClient, JobRequest, State

_SINGLY = 1_000
_SUBMITTERS = 50
_REPEATS = 5
_PROBE_SECONDS = 0.02
_COMMANDS = ("status", "jobs", "jobs --state running", "why 1")


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks jobs", description=__doc__)
    parser.add_argument(
        "--sizes", nargs="+", metavar="JOBSxREPLICAS", default=["100x10000", "100000x10"]
    )
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(argv)
    runs = []
    for size in options.sizes:
        jobs, replicas = map(int, size.split("x"))
        settings = {"principals": {"ann": {"roles": ["teams"]}}}
        with ScratchCluster(settings) as cluster:
            runs.append(asyncio.run(_measure(cluster, jobs, replicas)))
    report({name: [run[name] for run in runs] for name in runs[0]}, as_json=options.json)


async def _measure(cluster: ScratchCluster, jobs: int, replicas: int) -> dict[str, Any]:
    queue = _queue_pid(cluster)
    figures: dict[str, Any] = {"jobs": jobs, "replicas": jobs * replicas}
    async with JobClient(cluster.endpoint("ann"), patience_seconds=600) as client:
        singly, spent = min(jobs, _SINGLY), cpu_seconds(queue)
        seconds = await _seconds(_submit_singly(client, singly, replicas))
        figures["single_submits_per_second"] = singly / seconds
        submitting = asyncio.create_task(_submit_pipelines(client, range(singly, jobs), replicas))
        probes = [await _seconds(client.schedules())]
        while not submitting.done():
            await asyncio.sleep(_PROBE_SECONDS)
            probes.append(await _seconds(client.schedules()))
        figures["seconds_to_submit"] = seconds + await submitting
        figures["longest_answer_during_pipelines_seconds"] = max(probes)
        figures["queue_cpu_ms_per_job"] = 1e3 * (cpu_seconds(queue) - spent) / jobs
        figures |= await asyncio.to_thread(_command_seconds, cluster)
        figures["queue_mib"] = resident_mib(queue)

        os.kill(queue, signal.SIGKILL)
        figures["seconds_to_restart"] = await _seconds(client.schedules())
        figures["restart_cpu_seconds"] = cpu_seconds(_queue_pid(cluster))
        counts = (await client.list(owner="ann", limit=1)).counts
        figures["unfinished_jobs_afterwards"] = sum(
            counts[State.Name(state)] for state in (State.WAITING, State.RUNNING)
        )
    return figures


def _request(number: int, replicas: int) -> JobRequest:
    shape = {"mem": 128 * (1 + number % 4)}
    role, priority = f"teams/{number % 10}", number % 3
    return JobRequest(["sleep", "3600"], shape, role=role, priority=priority, replicas=replicas)


async def _submit_singly(client: JobClient, count: int, replicas: int) -> None:
    numbers = iter(range(count))

    async def submitter() -> None:
        for number in numbers:
            await client.submit_request(_request(number, replicas))

    await asyncio.gather(*(submitter() for _ in range(_SUBMITTERS)))


async def _submit_pipelines(client: JobClient, numbers: range, replicas: int) -> float:
    """Each is as long as one can be. Returns the seconds that the calls took."""
    seconds = 0.0
    for start in range(0, len(numbers), limits.PIPELINE_JOBS):
        some = numbers[start : start + limits.PIPELINE_JOBS]
        requests = await asyncio.to_thread(list, (_request(n, replicas) for n in some))
        seconds += await _seconds(client.submit_all(requests))
    return seconds


async def _seconds(work: Awaitable[object]) -> float:
    started = time.perf_counter()
    await work
    return time.perf_counter() - started


def _command_seconds(cluster: ScratchCluster) -> dict[str, float]:
    """The median time of each command, the start of Python included."""
    environment = with_bytecode(cluster)
    return {
        f"{command}, seconds": statistics.median(
            timed(cluster.command(*command.split()), environment)[0] for _ in range(_REPEATS)
        )
        for command in _COMMANDS
    }


def _queue_pid(cluster: ScratchCluster) -> int:
    return int((cluster.home.state / "jobs.lock").read_text())
