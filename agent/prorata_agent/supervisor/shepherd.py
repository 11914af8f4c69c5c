"""The parent of one task at a time, so that a task which signals its parent harms only itself.

A shepherd is a fork of the supervisor. It starts a command in its cell, adopts the orphans, and
says when they have ended. Forking costs more than spawning does, so it serves task after task.
If the supervisor dies, it kills its task, whose lease nobody would keep any more.
"""

import ctypes
import gc
import os
import resource
import select
import signal
import socket
import traceback
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple, NoReturn, TypeAlias

from prorata_agent.supervisor import attaching, confinement, procfs
from prorata_agent.supervisor.channel import receive, send
from prorata_agent.supervisor.isolation import Cell, send_signal
from prorata_core import oom

NAME = "shepherd"
"""As `ps` shows it. Its command line is the supervisor's."""

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl
# Python ignores some. Resetting all takes half the system calls that asking about each would.
_ALL_SIGNALS = tuple(map(int, signal.valid_signals()))
_TO_NOWHERE = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
_STOPPED_MILLISECONDS = 50
# The start of a command that ends within this time is told together with its end.
_BRIEF_SECONDS = 0.002
_ORPHANED = signal.SIGRTMAX - 1


Failure: TypeAlias = str | tuple[int | None, str | None, str | None]
"""The arguments of an `OSError` or, if the node is not to blame, a text."""


class Command(NamedTuple):
    program: str
    argv: list[str]
    environment: dict[str, str]
    directory: str
    confinement: Sequence[Any] | None = None
    """The fields of a `Confinement`."""
    window: Sequence[int] | None = None
    """Unless this is None, its one output is a connection to the agent; see `attaching`."""


class Status(NamedTuple):
    """What a shepherd says of its command."""

    pid: int = 0
    exit_code: int | None = None
    """Of the command's first process."""
    idle: bool = False
    """Whether all that the command started has ended."""
    cpu_seconds: float = 0.0
    """Of those that have ended."""
    failure: Failure = ""
    """Set if it could not be started."""


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


class Shepherd:
    """The supervisor's side of it."""

    def __init__(self, cell: Cell) -> None:
        self.cell = cell
        self.status = Status(idle=True)
        self.dead = False
        self.socket, theirs = socket.socketpair()
        with theirs:
            supervisor_pid, self.pid = os.getpid(), os.fork()
            if not self.pid:
                _live(theirs, supervisor_pid, cell)
        self._input = select.poll()
        self._input.register(self.socket, select.POLLIN)

    def start(self, command: Command, outputs: list[int]) -> None:
        """It does not wait, since mounts take long. `outputs` become stdout and stderr."""
        self.status = Status()
        send(self.socket, tuple(command), outputs)

    def listen(self) -> None:
        """Take in what it has said, without waiting for more."""
        while not self.dead and self._input.poll(0):
            if status := receive(self.socket)[0]:
                self.status = Status._make(status)
                if self.status.idle:
                    return
            else:
                self.dead = True

    def await_word(self) -> None:
        while not self._input.poll(_STOPPED_MILLISECONDS):
            os.kill(self.pid, signal.SIGCONT)  # Its task may have stopped it.

    def dismiss(self) -> None:
        if not self.dead:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        self.socket.close()
        self.cell.close()


def _live(supervisor: socket.socket, supervisor_pid: int, cell: Cell) -> NoReturn:
    try:
        signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())
        gc.disable()  # Collecting would copy every page that it shares with the supervisor.
        _close_all_but(supervisor.fileno())
        _prctl(_PR_SET_NAME, NAME.encode(), 0, 0, 0)
        os.setsid()  # conda-forge's Python cannot spawn a process into a session of its own.
        adopt_orphans()
        _end_with(supervisor_pid)
        oom.expose()
        while (order := receive(supervisor))[0]:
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


def _close_all_but(*descriptors: int) -> None:
    """The three standard streams stay too."""
    kept = sorted(descriptors)
    for below, above in zip([2, *kept], [*kept, os.sysconf("SC_OPEN_MAX")], strict=True):
        os.closerange(below + 1, above)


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
    earlier_seconds = _cpu_seconds()
    try:
        first = _spawn(cell, command, outputs)
    except (OSError, ValueError) as error:
        _tell(supervisor, Status(idle=True, failure=_failure(error)))
        return
    finally:
        _close(outputs)
    signal.sigtimedwait([signal.SIGCHLD], _BRIEF_SECONDS)
    ended, wait_status = os.waitpid(first, os.WNOHANG)
    if not ended:
        _tell(supervisor, Status(first))
        while ended != first:
            ended, wait_status = os.wait()
    code = os.waitstatus_to_exitcode(wait_status)
    code = code if code >= 0 else 128 - code
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
        _tell(supervisor, Status(first, code, False, _cpu_seconds() - earlier_seconds))
        _await_all()
    _tell(supervisor, Status(first, code, True, _cpu_seconds() - earlier_seconds))
    signal.sigtimedwait([signal.SIGCHLD], 0)  # It must not cut the next command's moment short.


def _serve_confined(
    supervisor: socket.socket, cell: Cell, command: Command, outputs: list[int]
) -> None:
    """A fork of this process serves the command inside the namespaces, and this passes on its news.

    The fork's pid stands for the command's, which has a meaning only in there.
    """
    wanted = confinement.Confinement(*command.confinement or ())
    earlier_seconds = _cpu_seconds()
    link, theirs = socket.socketpair()
    with link:
        try:
            with theirs, cell.entered():
                if not (pid := confinement.fork(wanted)):
                    _live_confined(theirs, wanted, command, outputs)
            confinement.map_ids(wanted, pid)
            send(link, True)
        except OSError as error:
            _close(outputs)
            last = _refusal(error)
        else:
            _close(outputs)
            last = _pass_on(link, supervisor, pid)
    _await_all()
    _tell(supervisor, last._replace(cpu_seconds=_cpu_seconds() - earlier_seconds))


def _pass_on(link: socket.socket, supervisor: socket.socket, pid: int) -> Status:
    """Returns the last status, which is not true until the fork itself has ended."""
    status = Status()
    while told := receive(link)[0]:
        status = Status(pid, *told[1:])
        if status.idle:
            return status
        _tell(supervisor, status)
    return Status(pid, 128 + signal.SIGKILL if status.exit_code is None else status.exit_code, True)


def _live_confined(
    shepherd: socket.socket, wanted: confinement.Confinement, command: Command, outputs: list[int]
) -> NoReturn:
    try:
        _close_all_but(shepherd.fileno(), *outputs)
        if receive(shepherd)[0]:
            try:
                confinement.enter(wanted, outputs)
            except OSError as error:
                _tell(shepherd, _refusal(error))
            else:
                # An image may name a link in /proc, which would lead to what this process has open.
                inside = command._replace(directory=os.path.realpath(command.directory))
                _serve(shepherd, nullcontext(), inside, outputs)
    finally:
        os._exit(0)


def _tell(peer: socket.socket, status: Status) -> None:
    send(peer, tuple(status))


def _failure(error: OSError | ValueError) -> Failure:
    if isinstance(error, OSError):
        return error.errno, error.strerror, error.filename
    return str(error)


def _refusal(error: OSError) -> Status:
    return Status(idle=True, failure=f"cannot isolate it: {confinement.describe(error)}")


def _close(outputs: list[int]) -> None:
    for output in outputs:
        os.close(output)


def _cpu_seconds() -> float:
    """The kernel adds the time of each process that is waited for to its parent's."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _await_all() -> None:
    with suppress(ChildProcessError):
        while True:
            os.wait()


def _spawn(cell: AbstractContextManager[None], command: Command, outputs: list[int]) -> int:
    # posix_spawnp takes the directory and the search path from its caller.
    os.chdir(command.directory)
    os.putenv("PATH", command.environment.get("PATH", os.defpath))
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
            setsigdef=_ALL_SIGNALS,
        )
