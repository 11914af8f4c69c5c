"""What /proc says of processes. One that has ended has nothing."""

import os
import resource
from collections.abc import Iterator
from contextlib import suppress

_PAGE_BYTES = resource.getpagesize()
_TICKS = os.sysconf("SC_CLK_TCK")


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def descendants(pid: int) -> list[int]:
    """The process itself is the first."""
    found = [pid]
    for parent in found:
        with suppress(OSError):
            for thread in os.listdir(f"/proc/{parent}/task"):
                with suppress(OSError), open(f"/proc/{parent}/task/{thread}/children") as file:
                    found += map(int, file.read().split())
    return found


def pid_namespace(pid: int) -> str:
    with suppress(OSError):
        return os.readlink(f"/proc/{pid}/ns/pid")
    return ""


def own_shared_memory_bytes(pid: int) -> int:
    """What is in the /dev/shm that it sees, unless that is the host's."""
    with suppress(OSError):
        if not os.path.samefile(path := f"/proc/{pid}/root/dev/shm", "/dev/shm"):
            space = os.statvfs(path)
            return (space.f_blocks - space.f_bfree) * space.f_frsize
    return 0


def resident_bytes(pid: int) -> int:
    fields = _read(f"/proc/{pid}/statm").split()
    return int(fields[1]) * _PAGE_BYTES if fields else 0


def unshared_bytes(pid: int) -> int:
    """Resident, less files and shared memory."""
    fields = _read(f"/proc/{pid}/statm").split()
    return (int(fields[1]) - int(fields[2])) * _PAGE_BYTES if fields else 0


def cpu_seconds(pid: int) -> tuple[float, float]:
    """Its own, and that of the children that it has waited for."""
    fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    user, system, childrens_user, childrens_system = map(int, fields[11:15] or (0, 0, 0, 0))
    return (user + system) / _TICKS, (childrens_user + childrens_system) / _TICKS


def title(pid: int) -> bytes:
    return _read(f"/proc/{pid}/cmdline")


def proportional_bytes(pid: int) -> tuple[int, int]:
    """Its share of the pages that the kernel could not simply drop: anonymous, and shared."""
    text = _read(f"/proc/{pid}/smaps_rollup")
    return _number(text, b"Pss_Anon:") << 10, _number(text, b"Pss_Shmem:") << 10


def written_bytes(pid: int) -> int:
    """To anything, by it and by the children that it has waited for."""
    return _number(_read(f"/proc/{pid}/io"), b"wchar:")


def shared_memory_bytes() -> int:
    """Of the whole machine."""
    return _number(_read("/proc/meminfo"), b"\nShmem:") << 10


def open_files(pid: int) -> Iterator[tuple[str, str]]:
    """Each one's name, and the link that leads to it even once it is deleted."""
    with suppress(OSError):
        for number in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                yield os.readlink(link := f"/proc/{pid}/fd/{number}"), link


def _number(text: bytes, label: bytes) -> int:
    words = text.partition(label)[2].split(maxsplit=1)
    return int(words[0]) if words else 0


def _read(path: str) -> bytes:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 4096)
        finally:
            os.close(descriptor)
    except OSError:
        return b""
