"""The parent of one task at a time, so that a task which signals its parent harms only itself.

A shepherd is a fork of the supervisor. It starts a command in its cell, adopts the orphans, and
says when they have ended. Forking costs more than spawning does, so it serves task after task.
If the supervisor dies, it kills its task, whose lease nobody would keep any more.
"""

import ctypes
import gc
import marshal
import os
import select
import signal
import socket
import struct
import traceback
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple, NoReturn

from prorata_agent.supervisor import attaching, confinement, procfs
from prorata_agent.supervisor.isolation import Cell, send_signal
from prorata_core import oom

NAME = "shepherd"
"""As `ps` shows it. Its command line is the supervisor's."""

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl
_LENGTH = struct.Struct("I")
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_TO_NOWHERE = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
_STOPPED_MILLISECONDS = 50
_ORPHANED = signal.SIGRTMAX - 1


class Command(NamedTuple):
    program: str
    argv: list[str]
    environment: dict[str, str]
    directory: str
    confinement: Sequence[Any] | None = None
    """The fields of a `Confinement`."""
    window: Sequence[int] | None = None
    """Unless this is None, its one output is a connection to the agent; see `attaching`."""


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


class Shepherd:
    """The supervisor's side of it."""

    def __init__(self, cell: Cell) -> None:
        self.cell = cell
        self.exit_code: int | None = None
        """Of the command's first process."""
        self.idle = True
        """Whether all that the command started has ended."""
        self.dead = False
        self.socket, theirs = socket.socketpair()
        with theirs:
            supervisor_pid, self.pid = os.getpid(), os.fork()
            if not self.pid:
                _live(theirs, supervisor_pid, cell)
        self._input = select.poll()
        self._input.register(self.socket, select.POLLIN)

    def start(self, command: Command, outputs: list[int]) -> int:
        """Returns the pid, or raises what spawning raised. `outputs` become stdout and stderr."""
        self.exit_code, self.idle = None, False
        _send(self.socket, tuple(command), outputs)
        while not self._input.poll(_STOPPED_MILLISECONDS):
            os.kill(self.pid, signal.SIGCONT)  # Its task may have stopped it.
        match self._receive():
            case int(pid):
                return pid
            case None:  # The command was quick to kill it.
                return self.pid
            case failure:
                self.idle = True
                raise ValueError(failure) if isinstance(failure, str) else OSError(*failure)

    def listen(self) -> None:
        """Take in what it has said, without waiting for more."""
        while not self.dead and self._input.poll(0):
            if news := self._receive():
                self.exit_code, self.idle = news

    def dismiss(self) -> None:
        if not self.dead:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        self.socket.close()
        self.cell.close()

    def _receive(self) -> Any:
        message, _ = _receive(self.socket)
        self.dead = message is None
        return message


def _live(supervisor: socket.socket, supervisor_pid: int, cell: Cell) -> NoReturn:
    try:
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())
        gc.disable()  # Collecting would copy every page that it shares with the supervisor.
        os.closerange(3, supervisor.fileno())
        os.closerange(supervisor.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
        _prctl(_PR_SET_NAME, NAME.encode(), 0, 0, 0)
        os.setsid()  # conda-forge's Python cannot spawn a process into a session of its own.
        adopt_orphans()
        _end_with(supervisor_pid)
        oom.expose()
        while (order := _receive(supervisor))[0]:
            command, outputs = Command(*order[0]), order[1]
            if command.confinement:
                _serve_confined(supervisor, cell, command, outputs)
            else:
                _serve(supervisor, cell.entered(), command, outputs)
    except ConnectionError:
        _kill_descendants()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _end_with(supervisor_pid: int) -> None:
    own_pid = os.getpid()

    def check(*_: object) -> None:
        # A task can send this signal too, and a fork inherits this handler.
        if os.getpid() == own_pid and os.getppid() != supervisor_pid:
            _kill_descendants()
            os._exit(0)

    signal.set_wakeup_fd(-1)
    signal.signal(_ORPHANED, check)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [_ORPHANED])
    _prctl(_PR_SET_PDEATHSIG, _ORPHANED, 0, 0, 0)
    check()


def _kill_descendants() -> None:
    with suppress(ChildProcessError):
        while True:
            send_signal(procfs.descendants(os.getpid())[1:], signal.SIGKILL)
            os.wait()


def _serve(
    supervisor: socket.socket,
    cell: AbstractContextManager[None],
    command: Command,
    outputs: list[int],
) -> None:
    try:
        first = _spawn(cell, command, outputs)
    except OSError as error:
        _send(supervisor, (error.errno, error.strerror, error.filename))
        return
    except ValueError as error:
        _send(supervisor, str(error))
        return
    finally:
        for output in outputs:
            os.close(output)
    _send(supervisor, first)
    while (ended := os.wait())[0] != first:
        pass
    code = os.waitstatus_to_exitcode(ended[1])
    code = code if code >= 0 else 128 - code
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
        _send(supervisor, (code, False))
        _await_all()
    _send(supervisor, (code, True))


def _serve_confined(
    supervisor: socket.socket, cell: Cell, command: Command, outputs: list[int]
) -> None:
    """A fork of this process serves the command inside the namespaces, and this passes on its news.

    The fork's pid stands for the command's, which has a meaning only in there.
    """
    wanted = confinement.Confinement(*command.confinement or ())
    link, theirs = socket.socketpair()
    with link:
        try:
            with theirs, cell.entered():
                if not (pid := confinement.fork(wanted)):
                    supervisor.close()
                    link.close()
                    _live_confined(theirs, wanted, command, outputs)
            confinement.map_ids(wanted, pid)
            _send(link, True)
            started = _receive(link)[0]
        except OSError as error:
            started = _refusal(error)
        finally:
            for output in outputs:
                os.close(output)
        if has_failed := isinstance(started, str | tuple):
            link.close()
        else:
            _send(supervisor, pid)
            code, idle = _receive(link)[0] or (128 + signal.SIGKILL, True)
            if not idle:
                _send(supervisor, (code, False))
        _await_all()
    _send(supervisor, started if has_failed else (code, True))


def _live_confined(
    shepherd: socket.socket, wanted: confinement.Confinement, command: Command, outputs: list[int]
) -> NoReturn:
    try:
        if _receive(shepherd)[0]:
            try:
                confinement.enter(wanted, outputs)
            except OSError as error:
                _send(shepherd, _refusal(error))
            else:
                # An image may name a link in /proc, which would lead to what this process has open.
                inside = command._replace(directory=os.path.realpath(command.directory))
                _serve(shepherd, nullcontext(), inside, outputs)
    finally:
        os._exit(0)


def _refusal(error: OSError) -> str:
    return f"cannot isolate it: {confinement.describe(error)}"


def _await_all() -> None:
    with suppress(ChildProcessError):
        while True:
            os.wait()


def _spawn(cell: AbstractContextManager[None], command: Command, outputs: list[int]) -> int:
    # posix_spawnp takes the directory and the search path from its caller.
    os.chdir(command.directory)
    os.putenv("PATH", command.environment.get("PATH", os.defpath))
    for output in outputs:
        os.set_inheritable(output, False)
    if command.window is not None:
        return attaching.spawn(cell, command.argv, command.environment, command.window, *outputs)
    redirections = [(os.POSIX_SPAWN_DUP2, fd, n) for n, fd in enumerate(outputs, start=1)]
    with cell:
        return os.posix_spawnp(
            command.program,
            command.argv,
            command.environment,
            file_actions=redirections or _TO_NOWHERE,
            setpgroup=0,
            setsigmask=(),
            setsigdef=_IGNORED_BY_PYTHON,
        )


def _send(peer: socket.socket, message: Any, descriptors: list[int] | None = None) -> None:
    body = marshal.dumps(message)
    frame = _LENGTH.pack(len(body)) + body
    sent = socket.send_fds(peer, [frame], descriptors) if descriptors else 0
    if sent < len(frame):
        peer.sendall(frame[sent:])


def _receive(peer: socket.socket) -> tuple[Any, list[int]]:
    """The next message, which is None if the peer has gone, and the descriptors sent with it."""
    try:
        header, descriptors, _, _ = socket.recv_fds(peer, _LENGTH.size, 2)
    except ConnectionError:
        return None, []
    if not header:
        return None, []
    [length] = _LENGTH.unpack(header)
    return marshal.loads(peer.recv(length, socket.MSG_WAITALL)), descriptors
