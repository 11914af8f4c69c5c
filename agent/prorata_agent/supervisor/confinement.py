"""Putting a task in namespaces of its own, and a second process in those of a running task.

The first process in the namespaces is a fork of the shepherd. As their init it takes no signal
from the task, and it keeps the capabilities that the task loses, so the task cannot read it.
When it ends, the kernel ends everything else there.
"""

import os
import resource
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from typing import NamedTuple

from prorata_agent.supervisor import linux, mounts, rootfs
from prorata_agent.supervisor.mounts import Step


class Confinement(NamedTuple):
    steps: Sequence[Sequence[str]]
    """Each is a `mounts.Step`."""
    user_namespace: bool
    ids: Sequence[int] = ()
    """The user to become, its group and its other groups."""
    max_processes: int = 0
    trusted: bool = False
    """Whether it keeps the agent's privileges."""
    init_pid: int = 0
    """Set if the namespaces are there already. `steps` then add to their mounts."""
    layer: str = ""
    """Set if its root is an image: the directory that leads to that, and takes the changes."""
    image_steps: Sequence[Sequence[str]] = ()
    """What the image is given of the view that `steps` arrange."""

    @property
    def namespaces(self) -> int:
        always = linux.CLONE_NEWNS | linux.CLONE_NEWPID | linux.CLONE_NEWIPC
        return always | linux.CLONE_NEWUSER * self.user_namespace


def fork(confinement: Confinement) -> int:
    """The parent then calls `map_ids`, and after that the child calls `enter`."""
    return os.fork() if confinement.init_pid else linux.clone(confinement.namespaces)


def map_ids(confinement: Confinement, pid: int) -> None:
    """Each id stands for itself. Only root may map more than its own."""
    if confinement.init_pid or not confinement.user_namespace:
        return
    if os.geteuid():
        _write(f"/proc/{pid}/setgroups", "deny")
    for name, own in ("uid_map", os.geteuid()), ("gid_map", os.getegid()):
        _write(f"/proc/{pid}/{name}", f"{own} {own} 1\n" if os.geteuid() else _all_ids(name))


@cache
def _all_ids(map_name: str) -> str:
    with open(f"/proc/self/{map_name}") as file:
        return "".join(f"{first} {first} {count}\n" for first, _, count in map(str.split, file))


def enter(confinement: Confinement, outputs: Sequence[int]) -> None:
    """What this process spawns from now on is confined."""
    steps = [Step._make(step) for step in confinement.steps]  # They travel as plain lists.
    sys.meta_path.clear()  # From here on, a module's path could lead into an image.
    if confinement.init_pid:
        _join(confinement, steps)
    else:
        if confinement.user_namespace:
            # In a cgroup namespace a task could mount its own group, and lift its limits.
            _write("/proc/sys/user/max_cgroup_namespaces", "0")
        _arrange(confinement, steps)
    if not confinement.trusted:
        _give_up_privileges(confinement, outputs)


def _arrange(confinement: Confinement, steps: Sequence[Step]) -> None:
    if confinement.layer:
        rootfs.mount_overlay(confinement.layer)
    mounts.arrange(steps)
    if confinement.layer:
        given = [Step._make(step) for step in confinement.image_steps]
        rootfs.switch_root(confinement.layer, given, confinement.ids)


def _join(confinement: Confinement, steps: Sequence[Step]) -> None:
    with ExitStack() as opened:
        user, *others = (
            opened.enter_context(open(f"/proc/{confinement.init_pid}/ns/{name}", "rb"))
            for name in ("user", "pid", "ipc", "mnt")
        )
        if confinement.user_namespace:
            linux.setns(user.fileno())
        trees = {}
        if steps:
            linux.unshare(linux.CLONE_NEWNS)  # Only mounts of a namespace of ours can be copied.
            trees = mounts.copy_sources(steps)
        for namespace in others:
            linux.setns(namespace.fileno())
        mounts.place_all(steps, trees)


def _give_up_privileges(confinement: Confinement, outputs: Sequence[int]) -> None:
    """Capabilities go when a user who is not root starts a program."""
    linux.forbid_new_privileges()
    if confinement.user_namespace and confinement.max_processes:
        # The kernel counts a user's processes in each user namespace apart.
        allowed = resource.getrlimit(resource.RLIMIT_NPROC)[1]
        most = min(confinement.max_processes, sys.maxsize if allowed < 0 else allowed)
        resource.setrlimit(resource.RLIMIT_NPROC, (most, most))
    linux.leave_session_keyring()
    if confinement.ids:
        user, group, *others = confinement.ids
        for output in outputs:
            os.fchown(output, user, group)  # Otherwise it could not open /dev/stderr.
        os.setgroups(others)
        os.setresgid(group, group, group)
        os.setresuid(user, user, 0)  # A program that it starts does not get the saved id.


def _write(path: str, text: str) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, text.encode())
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(descriptor)


def describe(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror)


def _try_out(user_namespace: bool) -> int:
    """Confine a process that does nothing, and print what stands in the way."""
    steps = [Step("read", "/"), Step("proc", "/proc"), Step("cover", "/tmp")]
    nobody = () if os.geteuid() else (65_534, 65_534)
    trial = Confinement(steps, user_namespace, nobody)
    mapped, tell_mapped = os.pipe()
    try:
        if pid := fork(trial):
            map_ids(trial, pid)
            os.write(tell_mapped, b".")
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        os.close(tell_mapped)
        if os.read(mapped, 1):
            enter(trial, ())
    except OSError as error:
        print(describe(error))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_try_out(user_namespace=sys.argv[1] == "user"))
