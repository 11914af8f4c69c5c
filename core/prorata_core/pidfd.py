"""A descriptor that becomes readable when a process ends."""

import ctypes
import os

# The number is the same on every architecture that Ray runs on.
_SYS_PIDFD_OPEN = 434


def pidfd_open(pid: int) -> int:
    """As `os.pidfd_open`, which conda-forge's Python is built without."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).syscall(_SYS_PIDFD_OPEN, pid, 0)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
