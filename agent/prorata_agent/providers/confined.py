"""Making, linking and deleting below a root, without ever following a link out of it.

Tasks can write where these work, so each step is taken from an open directory, not from a path
that could be swapped between a check and its use. The root itself may be a link.
"""

import contextlib
import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from prorata_core.errors import Conflict, Invalid, quoted
from prorata_core.resources.identity import check_sandbox_path


def make_directory(root: Path, path: str) -> Path:
    with open_directory(root, _parts(path), create=True):
        return root / path


def make_link(root: Path, path: str, target: Path) -> None:
    *above, name = _parts(path)
    with open_directory(root, above, create=True) as parent:
        try:
            os.symlink(target, name, dir_fd=parent)
        except FileExistsError:
            if not _is_link(name, parent) or os.readlink(name, dir_fd=parent) != str(target):
                raise Conflict(
                    f"the sandbox already has {quoted(path)}; choose another path for the volume"
                ) from None


def delete_directory(root: Path, path: str) -> None:
    """With all that is in it. Links in it are removed, and what they lead to is left alone."""
    *above, name = _parts(path)
    with contextlib.ExitStack() as opened:
        try:
            parent = opened.enter_context(open_directory(root, above))
            _refuse_link(name, parent, root / path)
        except FileNotFoundError:
            root.stat()  # Data on a filesystem that has gone missing is not thereby deleted.
            return
        try:
            shutil.rmtree(name, dir_fd=parent)
        except PermissionError:
            _make_writable(name, parent)
            shutil.rmtree(name, dir_fd=parent)


@contextlib.contextmanager
def open_directory(root: Path, parts: Sequence[str], *, create: bool = False) -> Iterator[int]:
    descriptor = os.open(root, os.O_DIRECTORY)
    try:
        for depth, name in enumerate(parts, start=1):
            if create:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, dir_fd=descriptor)
            _refuse_link(name, descriptor, root.joinpath(*parts[:depth]))
            inner = os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=descriptor)
            os.close(descriptor)
            descriptor = inner
        yield descriptor
    finally:
        os.close(descriptor)


def _parts(path: str) -> tuple[str, ...]:
    return PurePosixPath(check_sandbox_path(path)).parts


def _is_link(name: str, parent: int) -> bool:
    return stat.S_ISLNK(os.lstat(name, dir_fd=parent).st_mode)


def _refuse_link(name: str, parent: int, shown: Path) -> None:
    if _is_link(name, parent):
        raise Invalid(f"{shown} is a symbolic link, which could lead anywhere; remove it")


def _make_writable(name: str, parent: int) -> None:
    """Package caches, for one, leave directories that not even their owner may change."""
    os.chmod(name, stat.S_IRWXU, dir_fd=parent)
    for _, directories, _, descriptor in os.fwalk(name, dir_fd=parent):
        for inner in directories:
            if not _is_link(inner, descriptor):
                os.chmod(inner, stat.S_IRWXU, dir_fd=descriptor)
