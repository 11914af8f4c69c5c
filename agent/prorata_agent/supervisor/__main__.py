"""Started by `SupervisorLink`, in the work directory, with the socket that it is to listen on."""

import fcntl
import os
import resource
import socket
import sys
import zlib

from prorata_agent.supervisor.cgroups import Cgroups
from prorata_agent.supervisor.detaching import detach
from prorata_agent.supervisor.isolation import Isolation
from prorata_agent.supervisor.server import Server
from prorata_agent.supervisor.shepherd import adopt_orphans
from prorata_agent.supervisor.watching import Watching


def main(agent_id: str, listener_fd: str, mode: str, cgroup_parent: str) -> None:
    detach()
    listener = socket.socket(fileno=int(listener_fd))
    listener.set_inheritable(False)
    # The last supervisor may still be clearing up.
    fcntl.flock(os.open("supervisor.lock", os.O_CREAT | os.O_RDWR, 0o600), fcntl.LOCK_EX)
    adopt_orphans()
    # Each running task takes three descriptors.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    # A copied work directory has the same id, and must not sweep away the original's tasks.
    family = zlib.crc32(agent_id.encode() + os.getcwdb()) >> 3 | 1 << 29
    Server(listener, _choose_isolation(family, mode, cgroup_parent)).run()


def _choose_isolation(family: int, mode: str, cgroup_parent: str) -> Isolation:
    if mode == "auto":
        try:
            return Cgroups(family, cgroup_parent or None)
        except OSError as error:
            print(f"cannot use cgroups, so memory is watched instead: {error}", file=sys.stderr)
    return Watching(family)


if __name__ == "__main__":
    main(*sys.argv[1:])
