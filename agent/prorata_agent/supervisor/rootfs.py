"""Making an image the root of a confined task, with parts of the task's usual view inside it.

The task's view of the host is arranged first, and all that the image is given is taken from there,
by the task's own user. So it is given nothing that the task could not reach without it.
"""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from prorata_agent.supervisor import linux, mounts
from prorata_agent.supervisor.mounts import Step

LOWER, UPPER, WORK, MERGED = "image", "upper", "work", "merged"
"""The entries of a layer's directory. The first is a link to the unpacked image."""

OPTIONS = f"lowerdir={LOWER},upperdir={UPPER},workdir={WORK},userxattr"


def mount_overlay(layer: str) -> None:
    """The image stays as it is, and the task's changes go into `layer`."""
    linux.mount("", "/", linux.MS_REC | linux.MS_SLAVE)
    os.chdir(layer)  # The options have no way to quote a path.
    linux.mount("overlay", MERGED, linux.MS_NOSUID | linux.MS_NODEV, OPTIONS)
    os.chdir("/")


def switch_root(layer: str, steps: Sequence[Step], ids: Sequence[int]) -> None:
    """`steps` lead from paths in the present view to paths in the image, in their order."""
    with ExitStack() as opened:
        merged = opened.enter_context(mounts.opened_path(f"{layer}/{MERGED}"))
        mounts.arrange([Step("cover", layer)])
        trees = [_copy_source(step, ids, opened) for step in steps]
        os.fchdir(merged)
        linux.pivot_root()
        opened.callback(os.umask, os.umask(0o022))
        # Every mount point is made before any mount, so that none is made in a host's directory.
        paths = [_make_mount_point(s.path, tree) for s, tree in zip(steps, trees, strict=True)]
        for path, tree in zip(paths, trees, strict=True):
            with _naming(path), mounts.opened_path(path) as place:
                linux.attach_tree(tree, place)


def _copy_source(step: Step, ids: Sequence[int], opened: ExitStack) -> int:
    with ExitStack() as finding:
        with _naming(step.source), _acting_as(ids):
            source = finding.enter_context(mounts.opened_path(os.path.realpath(step.source)))
        tree = linux.copy_tree(source)
    opened.callback(os.close, tree)
    if step.kind == "read":
        linux.set_read_only(tree, recursive=True)
    return tree


def _make_mount_point(path: str, tree: int) -> str:
    """Returns where the image's own links lead."""
    real, is_directory = os.path.realpath(path), stat.S_ISDIR(os.fstat(tree).st_mode)
    os.close(mounts.mount_point(real, is_directory))
    return real


@contextmanager
def _acting_as(ids: Sequence[int]) -> Iterator[None]:
    if not ids:
        yield
        return
    user, group, *others = ids
    own_user, own_group = os.geteuid(), os.getegid()
    os.setgroups(others)
    os.setegid(group)
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(own_user)
        os.setegid(own_group)


@contextmanager
def _naming(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, f"the volume {path}") from None
