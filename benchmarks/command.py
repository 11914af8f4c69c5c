"""`prorata run -- true` from start to exit, beside a Python that only imports gRPC.

Both have their compiled modules at hand, as they do once pip has installed them.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.report import Target, show_against
from prorata_cluster.scratch import ScratchCluster

_TARGETS = {"run_over_import_grpc": Target("at most", 3)}
_PRORATA = str(Path(sys.executable).with_name("prorata"))
_COMMANDS = {
    "import_grpc": [sys.executable, "-c", "import grpc"],
    "run": [_PRORATA, "run", "--", "true"],
    "status": [_PRORATA, "status"],
    "jobs": [_PRORATA, "jobs"],
}


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks command", description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    rounds = parser.parse_args(argv).rounds
    with ScratchCluster() as cluster:
        environment = with_bytecode(cluster)
        # The commands take turns, so that a slow spell falls on all. The first round warms up.
        taken = [
            {name: timed(command, environment) for name, command in _COMMANDS.items()}
            for _ in range(1 + rounds)
        ][1:]
    figures = {}
    for name in _COMMANDS:
        figures[f"{name}_ms"] = 1e3 * statistics.median(each[name][0] for each in taken)
        figures[f"{name}_own_cpu_ms"] = 1e3 * statistics.median(each[name][1] for each in taken)
    figures["run_over_import_grpc"] = figures["run_ms"] / figures["import_grpc_ms"]
    show_against(_TARGETS, f"Medians of {rounds} rounds", figures)


def with_bytecode(cluster: ScratchCluster) -> dict[str, str]:
    """The cluster's environment, in which Python keeps the modules that it has compiled."""
    cache = str(cluster.directory / "bytecode")
    return cluster.environment | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}


def timed(command: Sequence[str], environment: Mapping[str, str]) -> tuple[float, float]:
    """The seconds that it took, and those of CPU."""
    started, spent = time.perf_counter(), _children_cpu_seconds()
    subprocess.run(command, env=environment, capture_output=True, check=True)
    return time.perf_counter() - started, _children_cpu_seconds() - spent


def _children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
