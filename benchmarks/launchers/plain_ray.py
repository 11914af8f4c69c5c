"""Plain Ray with its default settings. Each of its tasks runs the program."""

import logging
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.launchers import PROGRAM, Run
from prorata_core.ray_glue import loopback


def missing() -> str:
    return ""


@contextmanager
def started(at_once: int) -> Iterator[Run]:
    """It replaces this process's environment, which Ray reads as it is imported."""
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as directory:
        loopback.prepare(Path(directory))
        environment = loopback.daemon_environment(Path(directory)) | {"RAY_TMPDIR": directory}
        os.environ.clear()
        os.environ.update(environment)
        import ray

        @ray.remote
        def task() -> None:
            subprocess.run([PROGRAM], check=True)

        def run(count: int) -> None:
            ray.get([task.remote() for _ in range(count)])

        ray.init("local", num_cpus=at_once, include_dashboard=False, logging_level=logging.ERROR)
        try:
            yield run
        finally:
            ray.shutdown()
