"""HyperQueue's `LocalCluster`, with its default settings, which save each task's output."""

import importlib.util
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from benchmarks.launchers import PROGRAM, Run

# HyperQueue's own wait looks only once a second, which would count against it.
_LEAST_POLL_SECONDS = 0.001
_POLL_PART = 0.01
# It forks each task from a process that holds the whole job, so a large job slows it down.
_JOB_TASKS = 2_000


class _Unfinished(Exception):
    pass


def missing() -> str:
    return "" if importlib.util.find_spec("hyperqueue") else "HyperQueue (pip install hyperqueue)"


@contextmanager
def started(at_once: int) -> Iterator[Run]:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Its server prints a table as it starts.
    hq, local = importlib.import_module("hyperqueue"), importlib.import_module("hyperqueue.cluster")

    with (
        tempfile.TemporaryDirectory(prefix="hyperqueue-") as directory,
        local.LocalCluster(directory, local.WorkerConfig(cores=at_once)) as cluster,
    ):
        client = cluster.client()

        def run(count: int) -> None:
            for done in range(0, count, _JOB_TASKS):
                run_job(min(count - done, _JOB_TASKS))

        def run_job(count: int) -> None:
            job = hq.Job(default_workdir=directory)
            for _ in range(count):
                job.program([PROGRAM])
            began, job_id = time.monotonic(), client.submit(job).id
            while True:
                with suppress(_Unfinished):
                    assert not client.connection.wait_for_jobs([job_id], _leave_if_unfinished)
                    return
                time.sleep(max(_LEAST_POLL_SECONDS, _POLL_PART * (time.monotonic() - began)))

        yield run


def _leave_if_unfinished(jobs: Mapping[int, Mapping[str, int]]) -> None:
    if not all(job["completed"] for job in jobs.values()):
        raise _Unfinished
