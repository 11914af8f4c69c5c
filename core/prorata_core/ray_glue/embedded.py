"""A Ray cluster of our own: any number of nodes, all on this machine and on loopback."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from prorata_core.errors import Unavailable
from prorata_core.home import Home
from prorata_core.ray_glue import NODE_LABEL, loopback
from prorata_core.ray_glue.processes import ProcessId, kill_trees
from prorata_core.ray_glue.record import ClusterRecord, EmbeddedNode

_DIRECTORY_PREFIX = "prorata-"
# A Unix socket's path holds 107 bytes, and Ray and we add up to 60.
_LONGEST_TEMP_PATH = 40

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
    "RAY_enable_metrics_collection": "0",
}


def create(home: Home, record: ClusterRecord) -> None:
    """Make the cluster's temporary directory, which is not in the home because that may be long."""
    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    short = len(os.fsencode(parent)) <= _LONGEST_TEMP_PATH
    record.ray_directory = tempfile.mkdtemp(
        prefix=_DIRECTORY_PREFIX, dir=parent if short else "/tmp"
    )
    record.save(home)
    loopback.prepare(Path(record.ray_directory))
    _clear(home.ray_logs)
    home.ray_logs.mkdir(parents=True)


@contextlib.contextmanager
def starting_nodes(
    home: Home, record: ClusterRecord, nodes: Mapping[str, Mapping[str, Any]]
) -> Iterator[None]:
    """Start `nodes`, each with its `RayParams`; the first is the head if there is none yet.

    Their processes warm up while the block runs. When it is left, the nodes are in the cluster.
    """
    with contextlib.ExitStack() as pipes:
        # Each is on record before it is told to start anything.
        processes = {name: _spawn(home, record, name, pipes) for name in nodes}
        record.save(home)
        names = list(nodes)
        head, others = ([], names) if record.ray_address else (names[:1], names[1:])
        for name in head:
            _order(record, name, nodes[name], processes[name])
        yield
        for name in head:
            _await_start(home, record, name, processes[name])
        for name in others:
            _order(record, name, nodes[name], processes[name])
        for name in others:
            _await_start(home, record, name, processes[name])


def kill_node(node: EmbeddedNode) -> None:
    kill_trees([node.root] if node.root.alive else node.daemons)


def destroy(home: Home, record: ClusterRecord) -> None:
    """End every process, keep Ray's logs in the home, and remove its other files."""
    for node in reversed(record.nodes.values()):
        kill_node(node)
    for name in record.nodes:
        link = home.ray_logs / name
        if link.is_symlink():
            logs = link.readlink()
            link.unlink()
            with contextlib.suppress(OSError):
                shutil.move(logs, link)
    if Path(record.ray_directory).name.startswith(_DIRECTORY_PREFIX):
        _clear(Path(record.ray_directory))


def _spawn(
    home: Home, record: ClusterRecord, name: str, pipes: contextlib.ExitStack
) -> subprocess.Popen[str]:
    directory = Path(record.ray_directory)
    (home.ray_logs / name).unlink(missing_ok=True)
    (home.ray_logs / name).symlink_to(directory / name / "session" / "logs")
    with _output_file(home, name).open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "prorata_core.ray_glue.node_process"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            cwd=directory,
            env=_TUNING | loopback.daemon_environment(directory),
            start_new_session=True,
        )
    for pipe in filter(None, (process.stdin, process.stdout)):
        pipes.enter_context(pipe)
    record.nodes[name] = EmbeddedNode(ProcessId.of(process.pid))
    return process


def _order(
    record: ClusterRecord, name: str, parameters: Mapping[str, Any], process: subprocess.Popen[str]
) -> None:
    assert process.stdin
    labels = {**parameters.get("labels", {}), NODE_LABEL: name}
    order = {
        "directory": str(Path(record.ray_directory) / name),
        "head": record.ray_address or None,
        "ray": {**parameters, "labels": labels},
    }
    # If it has died already, the missing answer says so.
    with contextlib.suppress(BrokenPipeError), process.stdin:
        process.stdin.write(json.dumps(order) + "\n")


def _await_start(
    home: Home, record: ClusterRecord, name: str, process: subprocess.Popen[str]
) -> None:
    assert process.stdout
    if not (answer := process.stdout.read()):
        raise Unavailable(f"Ray did not start {name}; the cause is in {_output_file(home, name)}")
    node = record.nodes[name]
    record.ray_address, node.ray_id, pids = json.loads(answer)
    node.daemons = [ProcessId.of(pid) for pid in pids]
    record.save(home)


def _output_file(home: Home, name: str) -> Path:
    return home.ray_logs / f"{name}.log"


def _clear(directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)
