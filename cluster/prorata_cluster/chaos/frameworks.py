"""The load's framework actors, which must leave a Ray that is about to die and join the next."""

import contextlib
from collections.abc import Iterable
from pathlib import Path

from prorata_cluster.chaos import load
from prorata_cluster.scratch import ScratchCluster
from prorata_sdk import FrameworkActor, run_as_actor


class Frameworks(dict[str, FrameworkActor]):
    """By role. This process is a driver of the cluster's Ray between `join` and `leave`."""

    def __init__(self, cluster: ScratchCluster, roles: Iterable[str], log: Path, seed: int) -> None:
        self._cluster = cluster
        self._workers = {role: load.Worker(role, log, seed) for role in roles}
        self._connection = contextlib.ExitStack()

    def join(self) -> None:
        """Each actor takes over the tasks of the last one of its name."""
        self._connection.enter_context(self._cluster.ray())
        for role, worker in self._workers.items():
            self[role] = run_as_actor(worker, self._cluster.endpoint(), name=role, restartable=True)

    def leave(self) -> None:
        """The actors die with their driver, and their tasks run on."""
        self._connection.close()
