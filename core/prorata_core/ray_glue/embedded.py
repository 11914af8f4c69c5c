"""A Ray cluster of our own: any number of nodes, all on this machine and on loopback."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prorata_core.disk import DiskSpace
from prorata_core.errors import Unavailable
from prorata_core.home import Home
from prorata_core.ray_glue import NODE_LABEL, loopback
from prorata_core.ray_glue.processes import ProcessId, descendants, kill_trees, session_members
from prorata_core.ray_glue.record import ClusterRecord, EmbeddedNode

_DIRECTORY_PREFIX = "prorata-"
# A Unix socket's path holds 107 bytes, and Ray and we add up to 60.
_LONGEST_TEMP_PATH = 40
_POLL_SECONDS = 0.02

# Defaults, so that the user's own RAY_ variables win.
_TUNING = {
    # A killed node refuses the checks at once, and is declared dead in 2 s. A slow one has to
    # miss every check for 20 s, which load alone does not cause.
    "RAY_health_check_initial_delay_ms": "1000",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_timeout_ms": "5000",
    "RAY_health_check_failure_threshold": "4",
    # The workers are the master and the agents: they must not yield to tasks, or die before them.
    "RAY_worker_niceness": "0",
    "RAY_worker_oom_score_adjustment": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    # Otherwise a worker starts for every CPU, and none is ever used.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # A raylet's first try at its own object store is too early, and it would then sleep for 1 s.
    "RAY_raylet_client_connect_timeout_milliseconds": "20",
    "RAY_raylet_client_num_connect_attempts": "1500",
    "RAY_enable_metrics_collection": "0",
    # Ray would let each of its logs grow to 3 GiB.
    "RAY_ROTATION_MAX_BYTES": str(32 << 20),
    "RAY_ROTATION_BACKUP_COUNT": "1",
}


def create(home: Home, record: ClusterRecord) -> None:
    """Make the cluster's temporary directory, which is not in the home because that may be long."""
    parent = os.path.abspath(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir())
    if len(os.fsencode(parent)) > _LONGEST_TEMP_PATH:
        parent = "/tmp"
    record.ray_directory = tempfile.mkdtemp(prefix=_DIRECTORY_PREFIX, dir=parent)
    record.save(home)
    loopback.prepare(Path(record.ray_directory))
    shutil.rmtree(home.ray_logs, ignore_errors=True)
    home.ray_logs.mkdir(parents=True)


class StartingNode:
    """A node that starts in three steps, so that several can take them side by side."""

    def __init__(self, home: Home, record: ClusterRecord, name: str) -> None:
        """Make its first process, which is on record before it is told to start any other."""
        self._home, self._record, self._name = home, record, name
        self._output_file = home.ray_logs / f"{name}.log"
        directory = Path(record.ray_directory)
        (home.ray_logs / name).unlink(missing_ok=True)
        (home.ray_logs / name).symlink_to(directory / name / "session" / "logs")
        self._link, theirs = socket.socketpair()
        with theirs, self._output_file.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "prorata_core.ray_glue.node_process"],
                stdin=theirs.fileno(),
                stdout=output,
                stderr=output,
                cwd=directory,
                env=_TUNING | loopback.daemon_environment(directory),
                start_new_session=True,
            )
        record.nodes[name] = EmbeddedNode(ProcessId.of(process.pid))
        record.save(home)

    def begin(self, parameters: Mapping[str, Any]) -> None:
        """Start it with these `RayParams`. It is the head if the cluster has none yet."""
        labels = {**parameters.get("labels", {}), NODE_LABEL: self._name}
        order = {
            "directory": str(Path(self._record.ray_directory) / self._name),
            "head": self._record.ray_address or None,
            "ray": {**parameters, "labels": labels},
        }
        # If it has died already, `wait` says so.
        with contextlib.suppress(ConnectionError):
            self._link.sendall(json.dumps(order).encode() + b"\n")

    def wait(self) -> None:
        """Wait until the node is in the cluster."""
        answer = b""
        with self._link, self._link.makefile("rb") as link, contextlib.suppress(ConnectionError):
            answer = link.read()
        started = json.loads(answer or b"null")
        if not isinstance(started, list):
            raise Unavailable(f"Ray did not start {self._name}; see {self._output_file}")
        node = self._record.nodes[self._name]
        self._record.ray_address, node.ray_id, daemon_pids, helper_pids = started
        node.daemons = [ProcessId.of(pid) for pid in daemon_pids]
        node.helpers = [ProcessId.of(pid) for pid in helper_pids]
        self._record.save(self._home)


def kill_node(record: ClusterRecord, name: str) -> None:
    """End every process on a node, its tasks included."""
    kill_trees(record.adopted.pop(name, ()))
    if node := record.nodes.get(name):
        kill_trees([node.root] if node.root.alive else [*node.daemons, *node.helpers])


def abandon_node(record: ClusterRecord, name: str) -> None:
    """End Ray's processes on a node. Its supervisor and its nanny have sessions of their own."""
    node = record.nodes[name]
    while rays := session_members(node.root) - {node.root}:
        for process in rays:
            process.send(signal.SIGKILL)
        time.sleep(_POLL_SECONDS)
    roots = {*record.adopted.pop(name, ()), node.root}
    if inhabited := [root for root in roots if descendants([root])]:
        record.adopted[name] = inhabited
    kill_trees(roots - set(inhabited))


def abandon(home: Home, record: ClusterRecord) -> None:
    """End this Ray, and no task."""
    for name in reversed(record.nodes):
        abandon_node(record, name)
    _remove_files(home, record)


def destroy(home: Home, record: ClusterRecord) -> None:
    for name in [*reversed(record.nodes), *record.adopted]:
        kill_node(record, name)
    _remove_files(home, record)


def _remove_files(home: Home, record: ClusterRecord) -> None:
    """Keep Ray's logs if the home has ample room, and remove the rest."""
    for name in record.nodes:
        link = home.ray_logs / name
        if link.is_symlink():
            logs = link.readlink()
            link.unlink()
            with contextlib.suppress(OSError):
                size = sum(path.lstat().st_size for path in logs.rglob("*"))
                if 4 * size < DiskSpace.of(home.path).free:
                    shutil.move(logs, link)
    if Path(record.ray_directory).name.startswith(_DIRECTORY_PREFIX):
        shutil.rmtree(record.ray_directory, ignore_errors=True)
