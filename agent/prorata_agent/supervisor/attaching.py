"""Starting a command with pipes or a terminal, whose other ends go to the agent.

It happens inside the task's namespaces and as its user, so that the terminal is the task's own.
"""

import errno
import os
import signal
import socket
import termios
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NoReturn

from prorata_core.disk import opened

_NOT_FOUND, _CANNOT_RUN = 127, 126


def call_agent(path: str) -> int:
    """A connection to the socket at `path`, however long that is."""
    directory, name = os.path.split(path)
    with opened(directory, os.O_PATH) as handle, socket.socket(socket.AF_UNIX) as agent:
        agent.connect(f"/proc/self/fd/{handle}/{name}")
        return agent.detach()


def spawn(
    cell: AbstractContextManager[None],
    argv: list[str],
    environment: Mapping[str, str],
    window: Sequence[int],
    agent: int,
) -> int:
    """With the rows and columns of a `window` it has a terminal. Returns its pid."""
    if window:
        master, terminal = os.openpty()
        termios.tcsetwinsize(master, (window[0], window[1]))
        ours, its = [master], [terminal]
    else:
        stdin, stdout, stderr = os.pipe(), os.pipe(), os.pipe()
        ours, its = [stdin[1], stdout[0], stderr[0]], [stdin[0], stdout[1], stderr[1]]
    try:
        with socket.socket(fileno=os.dup(agent)) as link:
            socket.send_fds(link, [b"."], ours)
        with cell:
            return os.fork() or _become(argv, environment, its)
    finally:
        for descriptor in *ours, *its:
            os.close(descriptor)


def _become(argv: list[str], environment: Mapping[str, str], streams: list[int]) -> NoReturn:
    code = _CANNOT_RUN
    try:
        if len(streams) == 1:
            os.login_tty(streams[0])
        else:
            os.setsid()
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
        for each in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(each, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        os.execvpe(argv[0], argv, environment)
    except OSError as error:
        code = _NOT_FOUND if error.errno == errno.ENOENT else _CANNOT_RUN
        os.write(2, f"cannot run {argv[0]!r}: {error.strerror}\n".encode(errors="replace"))
    finally:
        os._exit(code)
