"""The system calls for namespaces and mounts that Python 3.11 lacks. They need Linux 5.12."""

import ctypes
import os
import signal
import struct

CLONE_NEWNS = 0x0002_0000
CLONE_NEWIPC = 0x0800_0000
CLONE_NEWUSER = 0x1000_0000
CLONE_NEWPID = 0x2000_0000

MS_NOSUID, MS_NODEV, MS_NOEXEC = 2, 4, 8
MS_REC, MS_SLAVE = 1 << 14, 1 << 19

# These numbers are the same on every architecture that Ray runs on, but for keyctl's.
_OPEN_TREE, _MOVE_MOUNT, _CLONE3, _MOUNT_SETATTR = 428, 429, 435, 442
_KEYCTL = {"x86_64": 250, "aarch64": 219}.get(os.uname().machine)

_MNT_DETACH = 2
_AT_EMPTY_PATH, _AT_RECURSIVE = 0x1000, 0x8000
_OPEN_TREE_CLONE = 1
_MOVE_MOUNT_EMPTY_PATHS = 0x44
_MOUNT_ATTR_RDONLY = 1
_KEYCTL_JOIN_SESSION_KEYRING = 1
_PR_SET_NO_NEW_PRIVS = 38

# It keeps the interpreter's lock through each call, as `clone` must.
_libc = ctypes.PyDLL(None, use_errno=True)


def clone(namespaces: int) -> int:
    """As `os.fork`, for a process of one thread. The child is the first in new namespaces."""
    arguments = struct.pack("8Q", namespaces, 0, 0, 0, signal.SIGCHLD, 0, 0, 0)
    return _call("clone3", _libc.syscall, _CLONE3, arguments, len(arguments))


def unshare(namespaces: int) -> None:
    _call("unshare", _libc.unshare, namespaces)


def setns(namespace: int) -> None:
    _call("setns", _libc.setns, namespace, 0)


def mount(filesystem: str, path: str, flags: int, options: str = "") -> None:
    name = filesystem.encode()
    _call(f"mount {path}", _libc.mount, name, os.fsencode(path), name, flags, options.encode())


def pivot_root() -> None:
    """The working directory becomes the root, and the old root is let go of."""
    _call("pivot_root", _libc.pivot_root, b".", b".")
    _call("umount", _libc.umount2, b".", _MNT_DETACH)
    os.chdir("/")


def copy_tree(place: int) -> int:
    """A bind mount of what the descriptor names and all below it, not yet attached anywhere."""
    flags = _OPEN_TREE_CLONE | os.O_CLOEXEC | _AT_EMPTY_PATH | _AT_RECURSIVE
    return _call("open_tree", _libc.syscall, _OPEN_TREE, place, b"", flags)


def attach_tree(tree: int, place: int) -> None:
    _call("move_mount", _libc.syscall, _MOVE_MOUNT, tree, b"", place, b"", _MOVE_MOUNT_EMPTY_PATHS)


def set_read_only(tree: int, read_only: bool = True, *, recursive: bool = False) -> None:
    to_set, to_clear = (_MOUNT_ATTR_RDONLY, 0) if read_only else (0, _MOUNT_ATTR_RDONLY)
    change = struct.pack("4Q", to_set, to_clear, 0, 0)
    flags = _AT_EMPTY_PATH | _AT_RECURSIVE * recursive
    _call("mount_setattr", _libc.syscall, _MOUNT_SETATTR, tree, b"", flags, change, len(change))


def forbid_new_privileges() -> None:
    _call("prctl", _libc.prctl, _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)


def leave_session_keyring() -> None:
    """It fails only where keyrings are absent or forbidden, and then there is none to leave."""
    if _KEYCTL:
        _libc.syscall(_KEYCTL, _KEYCTL_JOIN_SESSION_KEYRING, None)


def _call(name: str, function: "ctypes._NamedFuncPointer", *arguments: int | bytes) -> int:
    result: int = function(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), name)
    return result
