"""Where a local cluster keeps its state, logs, address and tokens."""

from __future__ import annotations

import os
from pathlib import Path

from prorata_core.disk import replacing


class Home:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.address_file = path / "address"
        """The master's gRPC address as `host:port`, while the cluster is up."""
        self.token_file = path / "token"
        self.ca_file = path / "ca.pem"
        """If it exists, clients use TLS and trust the certificates in it."""
        self.state = path / "state"
        self.reserve = path / "reserve"
        """Room on the disk that is kept for the next `up`."""
        self.logs = path / "logs"
        self.job_logs = path / "job-logs"
        """The copy of jobs' output that outlives their nodes."""
        self.ray_logs = self.logs / "ray"
        """The logs of an embedded Ray, in a directory for each node."""
        self.agents = path / "agents"
        """Each agent keeps its id, sandboxes and volumes below this, on its own machine."""
        self.nannies = path / "nanny"
        """A directory for each machine, with the commands that its nanny keeps running."""
        self.tokens = path / "tokens"
        """A file for each principal but the admin, under its name."""
        self.cluster_file = path / "cluster.json"
        """What `up` started, until `down`."""
        self.masters_file = path / "masters"
        """The hosts on which `up` has started masters, until `down`."""
        self.lock_file = path / "lock"
        """Held by whoever is starting or ending the cluster."""

    @staticmethod
    def find() -> Home:
        """`PRORATA_HOME`, or `~/.prorata`."""
        return Home(Path(os.environ.get("PRORATA_HOME") or "~/.prorata").expanduser().absolute())


def write_private(path: Path, text: str) -> None:
    """Replace `path` at one stroke with a file that only its owner can read."""
    with replacing(path) as file:
        file.write(text.encode())
