"""Where a local cluster keeps its state, logs, address and tokens."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path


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
    def logs(self) -> Path:
        return self.path / "logs"
