"""How an agent's actor puts its machine in the nanny's care."""

import signal
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from prorata_agent.node import Node
from prorata_cluster.nanny import agents
from prorata_cluster.nanny.commands import SERVICE, Nanny
from prorata_cluster.nanny.ray_node import RAYLET_PREFIX, RayNode
from prorata_cluster.nanny.raylets import STARTED_BY, Raylet, living_raylets
from prorata_core.endpoint import is_loopback
from prorata_core.home import Home

_STOP_SECONDS = 60.0


@dataclass(frozen=True, slots=True)
class NannyGuardian:
    """The `Guardian` of `prorata_agent.actor`. Its methods run in the actor, on its machine."""

    home: Home
    embedded_node: str = ""

    @property
    def _nanny(self) -> Nanny:
        return Nanny.of(self.home, self.embedded_node)

    def make_way(self, node: Node) -> None:
        """Stop a raylet that the nanny started, if somebody has now started another by hand.

        With both, the machine would have two agents, and be offered twice.
        """
        if self.embedded_node or STARTED_BY in (own := Raylet.of(node.pid)).environment:
            return
        deadline = time.monotonic() + _STOP_SECONDS
        for other in living_raylets():
            if STARTED_BY in other.environment and other.place == own.place:
                other.process.send(signal.SIGTERM)
                while other.process.alive and time.monotonic() < deadline:
                    time.sleep(0.1)

    def watch(self, node: Node, work_dir: Path) -> None:
        # Nodes on loopback share their head's machine, and `ray start` cannot join them to it.
        if not is_loopback(node.ip):
            self._watch_raylet(node, _raylet_name(work_dir))
        agents.stand_by(self._nanny, work_dir)

    def check(self) -> None:
        self._nanny.ensure_running()

    def release(self, work_dir: Path) -> None:
        self._nanny.forget(_raylet_name(work_dir))
        self._nanny.release(agents.name_for(work_dir))

    def _watch_raylet(self, node: Node, name: str) -> None:
        nanny, raylet = self._nanny, Raylet.of(node.pid)
        if raylet.is_head or SERVICE in nanny.names():
            nanny.forget(name)
            return
        if raylet.environment.get(STARTED_BY) == name and name in nanny.names():
            return
        again = RayNode(
            raylet.start_options(node.labels),
            raylet.flags["gcs-address"],
            psutil.Process(node.pid).cwd(),
        )
        nanny.store(name, again.command(nanny, name, raylet.start_environment(), raylet))


def _raylet_name(work_dir: Path) -> str:
    return RAYLET_PREFIX + work_dir.name
