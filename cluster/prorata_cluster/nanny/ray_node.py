"""The command that starts a machine's Ray node. The nanny runs it whenever the raylet is dead.

Its last step is to have itself stand by for the new raylet.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from prorata_cluster.nanny.commands import SERVICE, Command, Nanny, python_module
from prorata_cluster.nanny.dismissal import dismiss
from prorata_cluster.nanny.raylets import STARTED_BY, Raylet, living_raylets
from prorata_core.endpoint import join_address
from prorata_core.ray_glue import DOWN
from prorata_core.ray_glue.processes import ProcessId, session_members

RAYLET_PREFIX = "raylet-"
"""Begins the name of a command that was made from a raylet which somebody else started."""

# The options may hold a password, so they are not in this command's own command line.
_VARIABLE = "PRORATA_RAY_NODE"
# Whoever else looks after the raylet gets this long to start it first.
_DELAY_SECONDS = 2.0
_RETRY_SECONDS = 2.0
_UP_AGAIN_SECONDS = 10.0
_START_SECONDS = 300.0


@dataclass(frozen=True, slots=True)
class RayNode:
    options: Sequence[str]
    """Those of `ray start`."""
    head_address: str
    """Empty on the head itself."""
    directory: str
    up: Sequence[str] = ()
    """On the head, the `prorata up` to run once Ray has started, until it succeeds."""
    node_id: str = ""
    place: Sequence[str] = ()
    session: ProcessId | None = None
    """The last `ray start`, whose session holds the node's daemons."""
    helper: ProcessId | None = None
    """The last raylet's. If that was started by hand, its session is not ours to end."""

    def command(
        self, nanny: Nanny, name: str, environment: Mapping[str, str], raylet: Raylet | None = None
    ) -> Command:
        node = self
        if raylet:
            node = dataclasses.replace(
                self, node_id=raylet.flags["node_id"], place=raylet.place, helper=raylet.helper()
            )
        return Command(
            python_module("prorata_cluster.nanny.ray_node", nanny.directory, name),
            {**environment, STARTED_BY: name, _VARIABLE: json.dumps(dataclasses.asdict(node))},
            standby_for=raylet.process if raylet else None,
            delay_seconds=_DELAY_SECONDS if raylet else 0.0,
        )


def main(nanny: Nanny, name: str) -> None:
    fields = json.loads(os.environ.pop(_VARIABLE))
    for key in "session", "helper":
        fields[key] = fields[key] and ProcessId(**fields[key])
    node = RayNode(**fields)
    environment = dict(os.environ)
    if node.head_address:
        _await_head(node.head_address)
        if not _is_wanted(nanny, name, node):
            nanny.forget(name)
            return
    raylet = _successor(nanny, name, node)
    if raylet is None:
        node = dataclasses.replace(node, session=_start(node))
        raylet = _successor(nanny, name, node)
    if raylet is None:
        sys.exit("Ray started no raylet")
    up = [*node.up, "--ray-address", raylet.flags["gcs-address"]]
    while node.up and raylet.process.alive and subprocess.call(up, cwd=node.directory):
        time.sleep(_UP_AGAIN_SECONDS)
    if name in nanny.names():
        nanny.store(name, node.command(nanny, name, environment, raylet))


def _await_head(address: str) -> None:
    host, _, port = address.rpartition(":")
    while True:
        try:
            return socket.create_connection((host.strip("[]"), int(port)), _RETRY_SECONDS).close()
        except OSError:
            time.sleep(_RETRY_SECONDS)


def _is_wanted(nanny: Nanny, name: str, node: RayNode) -> bool:
    """Ask the head what happened while this machine was away."""
    from prorata_core.ray_glue.private_node import ask_head

    deployment, ended_on_purpose = ask_head(node.head_address, node.node_id)
    if deployment == DOWN:
        print("prorata was taken down meanwhile; ending the tasks here", flush=True)
        dismiss(nanny, spare=name)
    if ended_on_purpose:
        print("this node was stopped or drained, so it is not started again", flush=True)
    return not ended_on_purpose and (deployment != DOWN or name == SERVICE)


def _successor(nanny: Nanny, name: str, node: RayNode) -> Raylet | None:
    """A raylet that this command has started, or that somebody has started in its place."""
    others = (nanny.command(other) for other in nanny.names() if other != name)
    neighbours = {command.standby_for for command in others if command}
    for raylet in living_raylets():
        started_by = raylet.environment.get(STARTED_BY)
        unclaimed = not started_by and raylet.process not in neighbours
        if started_by == name or (unclaimed and _could_be(node, raylet)):
            return raylet
    return None


def _could_be(node: RayNode, raylet: Raylet) -> bool:
    if node.place or not node.head_address:
        return raylet.place == list(node.place)
    host, _, port = node.head_address.rpartition(":")
    hosts = {host, *(info[4][0] for info in socket.getaddrinfo(host.strip("[]"), port))}
    return raylet.flags["gcs-address"] in {join_address(str(each), int(port)) for each in hosts}


def _start(node: RayNode) -> ProcessId:
    _end_daemons(node.session)
    if node.helper:
        node.helper.send(signal.SIGKILL)
    start = subprocess.Popen(
        python_module("ray.scripts.scripts", "start", *node.options),
        cwd=node.directory if os.path.isdir(node.directory) else "/",
        start_new_session=True,
    )
    session = ProcessId.of(start.pid)
    with contextlib.suppress(subprocess.TimeoutExpired):
        start.wait(_START_SECONDS)
    if start.returncode != 0:
        _end_daemons(session)
        sys.exit("Ray did not start")
    return session


def _end_daemons(session: ProcessId | None) -> None:
    """What outlived the raylet, such as a head's GCS, would keep its ports from the next."""
    for process in session_members(session) if session else ():
        process.send(signal.SIGKILL)


if __name__ == "__main__":
    main(Nanny(Path(sys.argv[1])), sys.argv[2])
