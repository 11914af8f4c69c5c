"""Arranging the files that a confined task sees, from inside its new mount namespace."""

import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Literal, NamedTuple

from prorata_agent.supervisor import linux

Kind = Literal["read", "write", "link", "cover", "memory", "proc", "devpts", "mqueue"]

_INERT = linux.MS_NOSUID | linux.MS_NODEV
_FILESYSTEMS = {
    "cover": ("tmpfs", _INERT, "mode=755"),
    "memory": ("tmpfs", _INERT, "mode=1777"),
    "proc": ("proc", _INERT | linux.MS_NOEXEC, ""),
    "devpts": ("devpts", linux.MS_NOSUID | linux.MS_NOEXEC, "mode=600,ptmxmode=666"),
    "mqueue": ("mqueue", _INERT, ""),
}


class Step(NamedTuple):
    """What is to be at `path`, in which no part is a symbolic link.

    `read` and `write` show the host's `source` there, and `link` leads to `source`. `cover` is an
    empty directory, which takes no writes. The rest are new file systems.
    """

    kind: Kind
    path: str
    source: str = ""


def arrange(steps: Sequence[Step]) -> None:
    """A step comes after those for the directories above it."""
    place_all(steps, copy_sources(steps))


def copy_sources(steps: Sequence[Step]) -> dict[Step, int]:
    """All are taken before any is covered. One that is gone, or out of reach, is left out."""
    linux.mount("", "/", linux.MS_REC | linux.MS_SLAVE)  # What follows must not reach the host.
    trees = {}
    for step in steps:
        if step.kind in ("read", "write") and step.path != "/":
            try:
                trees[step] = linux.copy_tree(step.source)
            except (FileNotFoundError, PermissionError):
                continue
            if step.kind == "read":
                linux.set_read_only(trees[step], recursive=True)
    return trees


def place_all(steps: Sequence[Step], trees: dict[Step, int]) -> None:
    """It closes `trees`. If it fails, the process is good for nothing more."""
    umask, covers = os.umask(0o022), []
    for step in steps:
        if step.path == "/":
            with opened_path("/") as root:
                linux.set_read_only(root, recursive=True)
        elif step.kind == "link":
            _link(step)
        elif step in trees:
            _attach(trees[step], step.path)
        elif step.kind in _FILESYSTEMS:
            filesystem, flags, options = _FILESYSTEMS[step.kind]
            os.close(mount_point(step.path, is_directory=True))
            linux.mount(filesystem, step.path, flags, options)
            if step.kind == "cover":
                covers.append(os.open(step.path, os.O_PATH))
    for cover in covers:
        linux.set_read_only(cover)
    for descriptor in *covers, *trees.values():
        os.close(descriptor)
    os.umask(umask)


def _attach(tree: int, path: str) -> None:
    place = mount_point(path, stat.S_ISDIR(os.fstat(tree).st_mode))
    try:
        linux.attach_tree(tree, place)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    os.close(place)


def _link(step: Step) -> None:
    if not os.path.lexists(step.path):
        _make(step.path, partial(os.symlink, step.source))


def mount_point(path: str, is_directory: bool) -> int:
    """Opens it, and makes what is missing. It follows no link, which a task may have put there."""
    flags = os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY * is_directory
    try:
        return linux.open_through_no_link(path, flags)
    except FileNotFoundError:
        _make(path, os.mkdir if is_directory else os.mknod)
    return linux.open_through_no_link(path, flags)


def _make(path: str, make: Callable[..., None]) -> None:
    above, _, name = path.rpartition("/")
    parent = mount_point(above or "/", is_directory=True)
    try:
        if os.fstatvfs(parent).f_flag & os.ST_RDONLY:
            # A cover that is already read-only is written through a copy that no task can reach.
            original, parent = parent, linux.copy_tree(parent)
            os.close(original)
            linux.set_read_only(parent, False)
        make(name, dir_fd=parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(parent)


@contextmanager
def opened_path(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_PATH)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
