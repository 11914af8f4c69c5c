"""An agent's directory on its node, which one agent holds at a time and which gives it its id."""

import asyncio
import fcntl
import os
import re
import uuid
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import msgpack

from prorata_agent import checkpoint
from prorata_agent.node import Node
from prorata_agent.sandboxes.layout import FILES
from prorata_agent.supervisor.generations import lock_files
from prorata_core.disk import is_locked, replacing
from prorata_core.errors import Conflict, StorageError, storage_errors
from prorata_core.ray_glue import NODE_LABEL
from prorata_core.ray_glue.processes import ProcessId

_IDENTITY_VERSION = 2
_NAMESAKES = 1_000
# An agent that was just killed may take a moment to let go.
_LOCK_ATTEMPTS = 40
_LOCK_RETRY_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class Identity:
    agent_id: str
    http_port: int = 0
    """Executors that outlive the agent look for it there."""

    @property
    def checksum(self) -> int:
        return zlib.crc32(f"{self.agent_id} {self.http_port}".encode())


def directory_for(node: Node, work_root: Path) -> Path:
    """Named after the node, so that one which comes back finds its id and its volumes.

    Nodes of one name on one machine take `name`, `name.2` and so on, each the first whose last
    node is dead.
    """
    name = node.labels.get(NODE_LABEL) or f"{node.hostname}-{node.ip}"
    name = re.sub(r"[^A-Za-z0-9_.-]", "-", name)
    candidates = [work_root / name, *(work_root / f"{name}.{n}" for n in range(2, _NAMESAKES))]
    own = ProcessId.of(node.pid)
    with storage_errors("work in", work_root):
        work_root.mkdir(parents=True, exist_ok=True, mode=0o700)
        with (work_root / f".{name}.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            holders = {candidate: _holder(candidate) for candidate in candidates}
            chosen = min(candidates, key=lambda c: (holders[c] != own, holders[c].alive))
            chosen.mkdir(exist_ok=True, mode=0o700)
            (chosen / "node").write_text(f"{own.pid} {own.started}")
    return chosen


def _holder(directory: Path) -> ProcessId:
    """The last node to have it, or a process that never was."""
    file = directory / "node"
    pid, _, started = file.read_text().partition(" ") if file.exists() else ("", "", "")
    return ProcessId(int(pid or 0), started)


class WorkDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.sandboxes = self.path / FILES
        self.checkpoint = self.path / "checkpoint"
        self._identity = self.path / "identity"
        self._lock: int | None = None

    async def acquire(self) -> None:
        with storage_errors("work in", self.path):
            self.path.mkdir(parents=True, exist_ok=True, mode=0o700)
            self.sandboxes.mkdir(exist_ok=True)
            self._lock = os.open(self.path / "agent.lock", os.O_CREAT | os.O_RDWR, 0o600)
        for _ in range(_LOCK_ATTEMPTS):
            try:
                return fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                await asyncio.sleep(_LOCK_RETRY_SECONDS)
        self.release()
        raise Conflict(f"another agent is using {self.path}; give each node a name of its own")

    @property
    def is_supervised(self) -> bool:
        """Whether a supervisor runs here. Without one, no task does."""
        return any(map(is_locked, lock_files(self.path)))

    def release(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def read_identity(self) -> Identity:
        """A new directory has a new one, which lasts once it is written.

        A directory that has lost its checkpoint is refused, or its sandboxes would be swept away.
        """
        used = any(self.sandboxes.iterdir())
        if self._identity.exists():
            identity = self._stored_identity()
        elif used:
            raise self._lost_identity("is missing")
        else:
            name = re.sub(r"[^A-Za-z0-9_-]+", "-", self.path.name)[:40].strip("-") or "agent"
            identity = Identity(f"{name}-{uuid.uuid4().hex[:8]}")
        if used and not self.checkpoint.exists():
            raise checkpoint.unusable(self.checkpoint, "is missing")
        return identity

    def write_identity(self, identity: Identity) -> None:
        stored = {"version": _IDENTITY_VERSION, **asdict(identity), "checksum": identity.checksum}
        with storage_errors("write", self._identity), replacing(self._identity) as file:
            file.write(msgpack.packb(stored))

    def _stored_identity(self) -> Identity:
        try:
            stored = msgpack.unpackb(self._identity.read_bytes())
            if stored["version"] > _IDENTITY_VERSION:
                raise StorageError(
                    f"{self._identity} was written by a newer prorata; upgrade prorata"
                )
            identity = Identity(str(stored["agent_id"]), int(stored["http_port"]))
        except (OSError, ValueError, LookupError, TypeError):
            raise self._lost_identity("is damaged") from None
        if stored["version"] == 1 and "checksum" not in stored:
            with suppress(StorageError):  # A full disk can wait for the next start.
                self.write_identity(identity)
        elif stored.get("checksum") != identity.checksum:
            raise self._lost_identity("is damaged")
        return identity

    def _lost_identity(self, state: str) -> StorageError:
        return StorageError(
            f"{self._identity} {state}; put back a copy, or move {self.path} away to join as a "
            "new agent"
        )
