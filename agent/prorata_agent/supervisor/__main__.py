"""Started by `SupervisorLink`, in the work directory, with the socket that it is to listen on."""

import fcntl
import os
import resource
import socket
import sys
import zlib
from contextlib import suppress
from pathlib import Path

from prorata_agent.supervisor.cgroups import Cgroups
from prorata_agent.supervisor.detaching import detach
from prorata_agent.supervisor.generations import Generation
from prorata_agent.supervisor.isolation import Isolation
from prorata_agent.supervisor.journal import Journal
from prorata_agent.supervisor.server import Server
from prorata_agent.supervisor.shepherd import adopt_orphans
from prorata_agent.supervisor.watching import Watching


def main(agent_id: str, listener_fd: str, generation: Generation) -> None:
    detach()
    listener = socket.socket(fileno=int(listener_fd))
    listener.set_inheritable(False)
    # The last supervisor may still be clearing up.
    lock = os.open(generation.lock_name, os.O_CREAT | os.O_RDWR, 0o600)
    fcntl.flock(lock, fcntl.LOCK_EX)
    with suppress(OSError):  # A full disk must not stop it.
        os.write(lock, generation.note)
    adopt_orphans()
    # Each running task takes five descriptors.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    # A copied work directory has the same id, and must not sweep away the original's tasks.
    # Nor must one generation sweep away another's.
    family = zlib.crc32(agent_id.encode() + os.getcwdb() + generation.suffix.encode())
    isolation = _choose_isolation(family >> 3 | 1 << 29, generation)
    Server(listener, isolation, Journal(Path(generation.journal_name))).run()


def _choose_isolation(family: int, generation: Generation) -> Isolation:
    if generation.isolation == "auto":
        try:
            return Cgroups(family, generation.cgroup_parent or None)
        except OSError as error:
            print(f"cannot use cgroups, so memory is watched instead: {error}", file=sys.stderr)
    return Watching(family)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Generation(*sys.argv[3:]))
