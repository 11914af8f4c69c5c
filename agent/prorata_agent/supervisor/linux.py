"""The system calls for namespaces and mounts that Python 3.11 lacks. They need Linux 5.12."""

import ctypes
import os
import signal
import struct
from collections.abc import Callable

CLONE_NEWNS = 0x0002_0000
CLONE_NEWIPC = 0x0800_0000
CLONE_NEWUSER = 0x1000_0000
CLONE_NEWPID = 0x2000_0000

MS_NOSUID, MS_NODEV, MS_NOEXEC = 2, 4, 8
MS_REC, MS_SLAVE = 1 << 14, 1 << 19

# These numbers are the same on every architecture that Ray runs on, but for keyctl's.
_OPEN_TREE, _MOVE_MOUNT, _CLONE3, _OPENAT2, _MOUNT_SETATTR = 428, 429, 435, 437, 442
_KEYCTL = {"x86_64": 250, "aarch64": 219}.get(os.uname().machine)

_MNT_DETACH = 2
_AT_FDCWD = -100
_AT_NO_AUTOMOUNT, _AT_EMPTY_PATH, _AT_RECURSIVE = 0x800, 0x1000, 0x8000
_RESOLVE_NO_SYMLINKS = 4
_OPEN_TREE_CLONE = 1
_MOVE_MOUNT_EMPTY_PATHS = 0x44
_MOUNT_ATTR_RDONLY = 1
_KEYCTL_JOIN_SESSION_KEYRING = 1
_PR_SET_NO_NEW_PRIVS = 38

# It keeps the interpreter's lock through each call, as `clone` must.
_libc = ctypes.PyDLL(None, use_errno=True)


def _bind(name: str, signature: str) -> Callable[..., int]:
    """Each letter is an argument: `n` a number, and `b` bytes.

    It is done here, once, since a fork pays for each page of the interpreter that it touches.
    """
    function = _libc[name]
    function.argtypes = [ctypes.c_long if kind == "n" else ctypes.c_char_p for kind in signature]
    return function


_clone3, _keyctl = _bind("syscall", "nbn"), _bind("syscall", "nnn")
_openat2, _open_tree = _bind("syscall", "nnbbn"), _bind("syscall", "nnbn")
_move_mount = _mount_setattr = _bind("syscall", "nnbnbn")
_mount, _prctl = _bind("mount", "bbbnb"), _bind("prctl", "nnnnn")


def clone(namespaces: int) -> int:
    """As `os.fork`, for a process of one thread. The child is the first in new namespaces."""
    arguments = struct.pack("8Q", namespaces, 0, 0, 0, signal.SIGCHLD, 0, 0, 0)
    return _checked("clone3", _clone3(_CLONE3, arguments, len(arguments)))


def unshare(namespaces: int) -> None:
    _checked("unshare", _libc.unshare(namespaces))


def setns(namespace: int) -> None:
    _checked("setns", _libc.setns(namespace, 0))


def mount(filesystem: str, path: str, flags: int, options: str = "") -> None:
    name = filesystem.encode()
    _checked(f"mount {path}", _mount(name, os.fsencode(path), name, flags, options.encode()))


def pivot_root() -> None:
    """The working directory becomes the root, and the old root is let go of."""
    _checked("pivot_root", _libc.pivot_root(b".", b"."))
    _checked("umount", _libc.umount2(b".", _MNT_DETACH))
    os.chdir("/")


def open_through_no_link(path: str, flags: int) -> int:
    how = struct.pack("3Q", flags | os.O_CLOEXEC, 0, _RESOLVE_NO_SYMLINKS)
    return _checked(path, _openat2(_OPENAT2, _AT_FDCWD, os.fsencode(path), how, len(how)))


def copy_tree(place: int | str) -> int:
    """A bind mount of what the descriptor or path names and all below it, not yet attached."""
    flags = _OPEN_TREE_CLONE | os.O_CLOEXEC | _AT_EMPTY_PATH | _AT_RECURSIVE | _AT_NO_AUTOMOUNT
    start, path = (place, b"") if isinstance(place, int) else (_AT_FDCWD, os.fsencode(place))
    return _checked("open_tree", _open_tree(_OPEN_TREE, start, path, flags))


def attach_tree(tree: int, place: int) -> None:
    _checked("move_mount", _move_mount(_MOVE_MOUNT, tree, b"", place, b"", _MOVE_MOUNT_EMPTY_PATHS))


def set_read_only(tree: int, read_only: bool = True, *, recursive: bool = False) -> None:
    to_set, to_clear = (_MOUNT_ATTR_RDONLY, 0) if read_only else (0, _MOUNT_ATTR_RDONLY)
    change = struct.pack("4Q", to_set, to_clear, 0, 0)
    flags = _AT_EMPTY_PATH | _AT_RECURSIVE * recursive
    _checked("mount_setattr", _mount_setattr(_MOUNT_SETATTR, tree, b"", flags, change, len(change)))


def forbid_new_privileges() -> None:
    _checked("prctl", _prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))


def leave_session_keyring() -> None:
    """It fails only where keyrings are absent or forbidden, and then there is none to leave."""
    if _KEYCTL:
        _keyctl(_KEYCTL, _KEYCTL_JOIN_SESSION_KEYRING, 0)


def _checked(name: str, result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), name)
    return result
