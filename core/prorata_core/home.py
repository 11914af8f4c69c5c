"""Where a local cluster keeps its state, logs, address and tokens."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from prorata_core.disk import replacing


@dataclass(frozen=True, slots=True)
class Home:
    path: Path

    @staticmethod
    def find() -> Home:
        """`PRORATA_HOME`, or `~/.prorata`."""
        return Home(Path(os.environ.get("PRORATA_HOME") or "~/.prorata").expanduser().absolute())

    @property
    def address_file(self) -> Path:
        """The master's gRPC address as `host:port`, while the cluster is up."""
        return self.path / "address"

    @property
    def token_file(self) -> Path:
        return self.path / "token"

    @property
    def ca_file(self) -> Path:
        """If it exists, clients use TLS and trust the certificates in it."""
        return self.path / "ca.pem"

    @property
    def state(self) -> Path:
        return self.path / "state"

    @property
    def reserve(self) -> Path:
        """Room on the disk that is kept for the next `up`."""
        return self.path / "reserve"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def job_logs(self) -> Path:
        """The copy of jobs' output that outlives their nodes."""
        return self.path / "job-logs"

    @property
    def ray_logs(self) -> Path:
        """The logs of an embedded Ray, in a directory for each node."""
        return self.logs / "ray"

    @property
    def agents(self) -> Path:
        """Each agent keeps its id, sandboxes and volumes below this, on its own machine."""
        return self.path / "agents"

    @property
    def tokens(self) -> Path:
        """A file for each principal but the admin, under its name."""
        return self.path / "tokens"

    @property
    def cluster_file(self) -> Path:
        """What `up` started, until `down`."""
        return self.path / "cluster.json"

    @property
    def lock_file(self) -> Path:
        """Held by whoever is starting or ending the cluster."""
        return self.path / "lock"


def write_private(path: Path, text: str) -> None:
    """Replace `path` at one stroke with a file that only its owner can read."""
    with replacing(path) as file:
        file.write(text.encode())
