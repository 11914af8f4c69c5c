"""Started by `SupervisorLink`, in the work directory, with the socket that it is to listen on."""

import fcntl
import os
import resource
import signal
import socket
import sys
import zlib
from contextlib import suppress

from prorata_agent.supervisor.cgroups import Cgroups
from prorata_agent.supervisor.isolation import Isolation
from prorata_agent.supervisor.server import Server
from prorata_agent.supervisor.shepherd import adopt_orphans
from prorata_agent.supervisor.watching import Watching


def main(agent_id: str, listener_fd: str, node_pid: str, mode: str, cgroup_parent: str) -> None:
    # Ray kills a worker's children and its process group, but not a grandchild in its own session.
    if os.fork():
        os._exit(0)
    os.setsid()
    listener = socket.socket(fileno=int(listener_fd))
    listener.set_inheritable(False)
    # The last supervisor may still be clearing up.
    fcntl.flock(os.open("supervisor.lock", os.O_CREAT | os.O_RDWR, 0o600), fcntl.LOCK_EX)
    _shed_what_ray_imposed()
    adopt_orphans()
    # Each running task takes three descriptors.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    # A copied work directory has the same id, and must not sweep away the original's tasks.
    family = zlib.crc32(agent_id.encode() + os.getcwdb()) >> 3 | 1 << 29
    Server(listener, _choose_isolation(family, mode, cgroup_parent), int(node_pid)).run()


def _shed_what_ray_imposed() -> None:
    """Tasks inherit all of these."""
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, 0)
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("0")


def _choose_isolation(family: int, mode: str, cgroup_parent: str) -> Isolation:
    if mode == "auto":
        try:
            return Cgroups(family, cgroup_parent or None)
        except OSError as error:
            print(f"cannot use cgroups, so memory is watched instead: {error}", file=sys.stderr)
    return Watching(family)


if __name__ == "__main__":
    main(*sys.argv[1:])
