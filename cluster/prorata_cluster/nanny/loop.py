"""The nanny's process. What it knows is in its directory, so that another can take its place."""

import contextlib
import fcntl
import hashlib
import math
import os
import signal
import subprocess
import time

from prorata_cluster.nanny.commands import STOP_SECONDS, Command, Nanny
from prorata_core import __version__
from prorata_core.disk import opened
from prorata_core.ray_glue.processes import ProcessId

IN_PLACE, AS_SERVICE = "--in-place", "--as-service"
"""The options with which one nanny turns into the next."""

_POLL_SECONDS = 0.25
_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 8.0
# A command that ends sooner than this is failing, and each pause is twice the last.
_SETTLED_SECONDS = 10.0
_LOG_BYTES = 8 << 20


def serve(nanny: Nanny, *, for_ever: bool = False) -> None:
    """Keep the nanny's commands running until it has none."""
    while True:
        with opened(nanny.lock_file, os.O_CREAT | os.O_RDWR) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            children = {name: _Child(nanny, name) for name in nanny.names(".process")}
            while _tend(nanny, children) or for_ever:
                time.sleep(_POLL_SECONDS)
                _give_way_to_successor(nanny, for_ever)
        # Whoever stored a command just now may have seen the lock still held.
        if not nanny.names():
            return


def _give_way_to_successor(nanny: Nanny, for_ever: bool) -> None:
    """Become the nanny of another version. The pid stays, so systemd sees no restart."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        successor = Command.from_json(nanny.successor_file.read_text())
        if successor.revision != __version__:
            nanny.successor_file.unlink()
            _say(f"going on as version {successor.revision}")
            argv = [*successor.argv, AS_SERVICE if for_ever else IN_PLACE]
            os.execve(argv[0], argv, successor.environment)


def _tend(nanny: Nanny, children: dict[str, "_Child"]) -> bool:
    """Returns whether any command is left."""
    for name in nanny.names():
        if name not in children:
            children[name] = _Child(nanny, name)
    for name, child in list(children.items()):
        try:
            if not child.tend(nanny.command(name), time.monotonic()):
                del children[name]
        except (OSError, ValueError, LookupError, TypeError) as error:
            child.complain(f"cannot run {name}: {error}")
    return bool(children)


class _Child:
    """The process of one command, which an earlier nanny may have started."""

    def __init__(self, nanny: Nanny, name: str) -> None:
        self._nanny, self._name = nanny, name
        self._process, self._digest = nanny.last_started(name)
        self._inherited = self._process.pid
        """It is a child with no handle, if an earlier version of this process started it."""
        self._handle: subprocess.Popen[bytes] | None = None
        self._needless_at = time.monotonic()
        """The last time at which what the command stands by for was alive."""
        self._started_at = self._start_at = -math.inf
        self._pause_seconds = _FIRST_PAUSE_SECONDS
        self._kill_at = math.inf
        self._complaint = ""

    def tend(self, command: Command | None, now: float) -> bool:
        """Start or stop the process, as `command` asks. Returns whether there is more to do."""
        if command and command.standby_for and command.standby_for.alive:
            self._needless_at = now
        if self._handle and (code := self._handle.poll()) is not None:
            _say(f"{self._name} ended with {code}")
            self._handle = None
        if self._process.alive:
            if command is None or _digest(command) != self._digest:
                self._stop(now)
            return True
        self._reap_inherited()
        if command is None:
            self._nanny.process_file(self._name).unlink(missing_ok=True)
            return self._handle is not None
        if now > max(self._start_at, self._needless_at + command.delay_seconds):
            self._start(command, now)
        return True

    def complain(self, text: str) -> None:
        if text != self._complaint:
            self._complaint = text
            _say(text)

    def _reap_inherited(self) -> None:
        if self._inherited:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self._inherited, os.WNOHANG)
            self._inherited = 0

    def _start(self, command: Command, now: float) -> None:
        failing = now - self._started_at < _SETTLED_SECONDS and _digest(command) == self._digest
        longer = min(2 * self._pause_seconds, _LONGEST_PAUSE_SECONDS)
        self._pause_seconds = longer if failing else _FIRST_PAUSE_SECONDS
        self._started_at, self._start_at, self._kill_at = now, now + self._pause_seconds, math.inf
        self._digest = _digest(command)
        with self._nanny.log_file(self._name).open("ab") as log:
            if log.tell() > _LOG_BYTES:
                log.truncate(0)
            self._handle = subprocess.Popen(
                command.argv,
                cwd=self._nanny.directory,
                env=command.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._process = process = ProcessId.of(self._handle.pid)
        _say(f"started {self._name} as process {process.pid}")
        record = f"{process.pid} {process.started} {self._digest}"
        self._nanny.process_file(self._name).write_text(record)

    def _stop(self, now: float) -> None:
        if self._kill_at == math.inf:
            self._kill_at = now + STOP_SECONDS
            self._process.send(signal.SIGTERM)
        elif now > self._kill_at:
            self._process.send(signal.SIGKILL)


def _digest(command: Command) -> str:
    return hashlib.sha256(command.to_json().encode()).hexdigest()


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # A full disk must not stop the nanny.
        os.write(2, f"{time.strftime('%F %T')} {text}\n".encode())
