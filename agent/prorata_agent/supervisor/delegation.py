"""Making a delegated cgroup v2 group fit to hold tasks' groups.

The kernel enables controllers below a group only while the group has no process of its own. So
the processes of our service, Ray's among them, first move to a leaf, as systemd asks of a delegate.
"""

import os
from contextlib import suppress

LEAF = "prorata-daemons"

# Each round misses only what was forked during the round before.
_ROUNDS = 100


def vacate(own: str) -> str:
    """The group for tasks' groups, given the directory of this process's own.

    No process is moved out of a group that has not been delegated.
    """
    if os.path.basename(own) == LEAF:
        own = os.path.dirname(own)
    elif not is_delegated(own):
        return own
    os.makedirs(f"{own}/{LEAF}", exist_ok=True)
    for _ in range(_ROUNDS):
        with open(f"{own}/cgroup.procs") as members:
            pids = members.read().split()
        if not pids:
            break
        for pid in pids:
            with suppress(ProcessLookupError), open(f"{own}/{LEAF}/cgroup.procs", "w") as leaf:
                leaf.write(pid)
    return own


def is_delegated(directory: str) -> bool:
    """systemd marks such a group, and gives it to the unit's user but keeps the group above."""
    for attribute in ("user.delegate", "trusted.delegate"):
        with suppress(OSError):
            return os.getxattr(directory, attribute) == b"1"
    owner, owner_above = os.stat(directory).st_uid, os.stat(f"{directory}/..").st_uid
    return owner == os.geteuid() != owner_above
