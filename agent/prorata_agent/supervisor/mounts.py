"""Arranging the files that a confined task sees, from inside its new mount namespace."""

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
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
    with ExitStack() as opened:
        trees = copy_sources(steps, opened)
        place_all(steps, trees, opened)


def copy_sources(steps: Sequence[Step], opened: ExitStack) -> dict[Step, int]:
    """All are taken before any is covered. One that is gone, or out of reach, is left out."""
    linux.mount("", "/", linux.MS_REC | linux.MS_SLAVE)  # What follows must not reach the host.
    trees = {}
    for step in steps:
        if step.kind in ("read", "write") and step.path != "/":
            with suppress(FileNotFoundError, PermissionError), opened_path(step.source) as source:
                tree = trees[step] = linux.copy_tree(source)
                opened.callback(os.close, tree)
            if step.kind == "read" and step in trees:
                linux.set_read_only(tree, recursive=True)
    return trees


def place_all(steps: Sequence[Step], trees: dict[Step, int], opened: ExitStack) -> None:
    opened.callback(os.umask, os.umask(0o022))
    covers = []
    for step in steps:
        if step.path == "/":
            with opened_path("/") as root:
                linux.set_read_only(root, recursive=True)
        elif step.kind == "link":
            _link(step)
        elif step in trees:
            is_directory = stat.S_ISDIR(os.fstat(trees[step]).st_mode)
            with mount_point(step.path, is_directory) as place:
                linux.attach_tree(trees[step], place)
        elif step.kind in _FILESYSTEMS:
            filesystem, flags, options = _FILESYSTEMS[step.kind]
            with mount_point(step.path, is_directory=True):
                linux.mount(filesystem, step.path, flags, options)
            if step.kind == "cover":
                covers.append(opened.enter_context(opened_path(step.path)))
    for cover in covers:
        linux.set_read_only(cover)


def _link(step: Step) -> None:
    above, name = os.path.split(step.path)
    if not os.path.lexists(step.path):
        with mount_point(above, is_directory=True) as parent, _writable(parent) as writable:
            os.symlink(step.source, name, dir_fd=writable)


@contextmanager
def mount_point(path: str, is_directory: bool) -> Iterator[int]:
    """Makes what is missing. It follows no link, which a running task might have put there."""
    place = os.open("/", os.O_PATH)
    try:
        names = path.split("/")[1:]
        for depth, name in enumerate(names, start=1):
            wants_directory = is_directory or depth < len(names)
            flags = os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY * wants_directory
            try:
                inner = os.open(name, flags, dir_fd=place)
            except FileNotFoundError:
                with _writable(place) as parent:
                    if wants_directory:
                        os.mkdir(name, dir_fd=parent)
                    else:
                        os.mknod(name, dir_fd=parent)
                inner = os.open(name, flags, dir_fd=place)
            os.close(place)
            place = inner
        yield place
    except OSError as error:
        raise OSError(error.errno or errno.EIO, error.strerror, path) from None
    finally:
        os.close(place)


@contextmanager
def _writable(directory: int) -> Iterator[int]:
    """A cover that is already read-only is written through a copy that no task can reach."""
    if not os.fstatvfs(directory).f_flag & os.ST_RDONLY:
        yield directory
        return
    copy = linux.copy_tree(directory)
    try:
        linux.set_read_only(copy, False)
        yield copy
    finally:
        os.close(copy)


@contextmanager
def opened_path(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_PATH)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
