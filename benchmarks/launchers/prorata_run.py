"""The whole command `prorata run --replicas`, which follows its job's output to the end."""

from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.command import with_bytecode
from benchmarks.launchers import PROGRAM, Run
from prorata_cluster.scratch import ScratchCluster
from prorata_core.limits import JOB_REPLICAS


def missing() -> str:
    return ""


def cluster_for(at_once: int) -> ScratchCluster:
    return ScratchCluster(resources=f"cpus:{at_once};mem:{at_once}GiB")


def run_on(cluster: ScratchCluster) -> Run:
    """The command has its modules compiled, as it does once pip has installed it."""
    environment = with_bytecode(cluster)
    cluster.prorata("run", "--help", **environment)

    def run(count: int) -> None:
        for done in range(0, count, JOB_REPLICAS):
            replicas = min(count - done, JOB_REPLICAS)
            result = cluster.prorata(
                "run", "--replicas", str(replicas), "--", PROGRAM, **environment
            )
            assert not result.returncode, result.stderr

    return run


@contextmanager
def started(at_once: int) -> Iterator[Run]:
    with cluster_for(at_once) as cluster:
        yield run_on(cluster)
