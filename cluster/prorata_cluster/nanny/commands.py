"""Telling a nanny what to run. Each command is a file in its directory, so it outlasts a boot."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from prorata_core import __version__
from prorata_core.disk import is_locked
from prorata_core.errors import Unavailable
from prorata_core.home import Home, write_private
from prorata_core.ray_glue.processes import ProcessId

SERVICE = "ray"
"""The name of the command that `prorata nanny` gives. It outlasts `prorata down`."""

STOP_SECONDS = 20.0
"""A command has this long between SIGTERM and SIGKILL."""

_POLL_SECONDS = 0.05
_FOR_PYTHON = ("LD_LIBRARY_PATH", "PYTHONHOME")


@dataclass(frozen=True, slots=True)
class Command:
    """When any field changes, the running process is stopped and another is started."""

    argv: Sequence[str]
    environment: Mapping[str, str]
    revision: str = ""
    """Stands for what the command reads as it starts, such as a digest of its settings."""
    standby_for: ProcessId | None = None
    """The command runs only once this process has been dead for `delay_seconds`."""
    delay_seconds: float = 0.0

    def to_json(self) -> str:
        return json.dumps(asdict(self), sort_keys=True)

    @staticmethod
    def from_json(text: str) -> Command:
        fields = json.loads(text)
        process = fields.pop("standby_for")
        return Command(**fields, standby_for=process and ProcessId(**process))


def python_module(name: str, *arguments: object) -> list[str]:
    """The `argv` that runs a module, which no file in the current directory can shadow."""
    return [sys.executable, "-P", "-m", name, *map(str, arguments)]


class Nanny:
    """A handle on a nanny, which need not be running."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.lock_file = directory / "lock"
        """The nanny holds this for as long as it runs."""
        self.successor_file = directory / "successor"
        """How to start a nanny of the version that last stored a command."""

    @staticmethod
    def of(home: Home, embedded_node: str = "") -> Nanny:
        """This machine's, even in a home that machines share. Each embedded node has its own."""
        return Nanny(home.nannies / (embedded_node or socket.gethostname()))

    def keep(self, name: str, command: Command) -> None:
        """Have `command` kept running, in place of any other of that name."""
        self.store(name, command)
        self.ensure_running()

    def store(self, name: str, command: Command) -> None:
        for directory in (self.directory.parent, self.directory):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_private(self.directory / f"{name}.command", command.to_json())
        write_private(self.successor_file, self._own_command().to_json())

    def release(self, name: str) -> None:
        """Forget a command, and wait until it has stopped. A nanny with none left exits."""
        self.forget(name)
        self.await_stop(name)

    def forget(self, name: str) -> None:
        (self.directory / f"{name}.command").unlink(missing_ok=True)

    def await_stop(self, name: str) -> None:
        if process := self.process(name):
            self.ensure_running()
            deadline = time.monotonic() + 2 * STOP_SECONDS
            while process.alive:
                if time.monotonic() > deadline:
                    raise Unavailable(f"process {process.pid} does not stop; check for a hung disk")
                time.sleep(_POLL_SECONDS)

    def names(self, suffix: str = ".command") -> list[str]:
        return sorted(file.stem for file in self.directory.glob(f"*{suffix}"))

    def command(self, name: str) -> Command | None:
        try:
            return Command.from_json((self.directory / f"{name}.command").read_text())
        except FileNotFoundError:
            return None

    def process(self, name: str) -> ProcessId | None:
        """The living process of a command."""
        process, _ = self.last_started(name)
        return process if process.alive else None

    def last_started(self, name: str) -> tuple[ProcessId, str]:
        """The latest process of a command, and the digest of what the command was then."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            pid, started, digest = self.process_file(name).read_text().split()
            return ProcessId(int(pid), started), digest
        return ProcessId(0, ""), ""

    def process_file(self, name: str) -> Path:
        return self.directory / f"{name}.process"

    def log_file(self, name: str) -> Path:
        return self.directory / f"{name}.log"

    @property
    def is_running(self) -> bool:
        return is_locked(self.lock_file)

    def ensure_running(self) -> None:
        if self.is_running:
            return
        command = self._own_command()
        with self.log_file("nanny").open("a") as log:
            subprocess.run(
                command.argv,
                cwd=self.directory,
                env=command.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                check=False,
            )

    def _own_command(self) -> Command:
        needed = {name: os.environ[name] for name in _FOR_PYTHON if name in os.environ}
        return Command(
            python_module("prorata_cluster.nanny", self.directory),
            needed | {"PYTHONPATH": os.pathsep.join(sys.path)},
            revision=__version__,
        )
