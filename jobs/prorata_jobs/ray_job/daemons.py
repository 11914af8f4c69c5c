"""Starting the daemons of one node of a job's Ray, with patience and more than once."""

import contextlib
import json
import socket
import subprocess
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prorata_core import ray_glue
from prorata_core.errors import Unavailable
from prorata_core.ray_glue.processes import ProcessId, kill_trees

POLL_SECONDS = 0.1

_TRIES = 3
_TRY_SECONDS = 180.0
# The user's Python need not have prorata. It is given this one package, and none of its neighbours.
_NODE_PROCESS = """
import sys; sys.path[:] = filter(None, sys.path)
import types; core = sys.modules["prorata_core"] = types.ModuleType("prorata_core")
core.__path__ = [sys.argv[1]]
from prorata_core.ray_glue import node_process; node_process.main()
"""


class NodeFault(Unavailable):
    """Ray did not come up here, so the command was never run."""


class Stopped(Exception):
    """The task was told to stop while it waited."""


class Daemons:
    def __init__(
        self, python: str, environment: Mapping[str, str], told_to_stop: threading.Event
    ) -> None:
        self._python = python
        self._environment = environment
        self._told_to_stop = told_to_stop
        self._vital: list[ProcessId] = []
        self._all: list[ProcessId] = []

    @property
    def alive(self) -> bool:
        return all(daemon.alive for daemon in self._vital)

    def start(self, order: Mapping[str, Any]) -> None:
        """`order` is for `node_process`. What each failed try logged is kept."""
        directory = Path(order["directory"])
        for number in range(1, _TRIES + 1):
            try:
                self._try(order, directory / "start.log")
            except (OSError, ValueError) as error:
                problem = str(error)
            else:
                return
            self.kill()
            with contextlib.suppress(OSError):
                (directory / "session").rename(directory / f"failed-start-{number}")
        with contextlib.suppress(OSError, IndexError):
            logged = (directory / "start.log").read_text(errors="replace")
            problem += f"; it last logged: {logged.strip().splitlines()[-1]}"
        raise NodeFault(f"the job's Ray did not start in {_TRIES} tries: {problem}")

    def await_gang(self, seconds: float) -> None:
        """Wait until the nodes that the order named have joined."""
        try:
            self._next_answer(seconds)
        except (OSError, ValueError):
            raise NodeFault("not every replica joined the job's Ray") from None

    def kill(self) -> None:
        kill_trees(self._all)

    def _try(self, order: Mapping[str, Any], log_file: Path) -> None:
        self._link, theirs = socket.socketpair()
        self._link.settimeout(POLL_SECONDS)
        self._unread = b""
        command = [self._python, "-c", _NODE_PROCESS, str(Path(ray_glue.__file__).parents[1])]
        # The task's output is the script's alone.
        with theirs, log_file.open("ab") as log:
            self._root = subprocess.Popen(
                command, stdin=theirs.fileno(), stdout=log, stderr=log, env=self._environment
            )
        self._all = [ProcessId.of(self._root.pid)]
        self._link.sendall(json.dumps(order).encode() + b"\n")
        _, _, vital_pids, helper_pids = self._next_answer(_TRY_SECONDS)
        self._vital = [ProcessId.of(pid) for pid in vital_pids]
        # The agent's SIGTERM ends their parent first.
        self._all += [*self._vital, *map(ProcessId.of, helper_pids)]

    def _next_answer(self, seconds: float) -> Any:
        give_up_at = time.monotonic() + seconds
        while b"\n" not in self._unread:
            data = None
            with contextlib.suppress(TimeoutError):
                data = self._link.recv(4096)
            if self._told_to_stop.is_set():
                raise Stopped
            if data == b"":
                raise ConnectionError("the process that starts it ended")
            if time.monotonic() > give_up_at:
                raise TimeoutError(f"it took more than {seconds:g} s")
            self._unread += data or b""
        line, _, self._unread = self._unread.partition(b"\n")
        answer = json.loads(line)
        if isinstance(answer, str):
            raise ValueError(answer)
        return answer
