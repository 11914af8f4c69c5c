"""How much disk sandboxes take. It walks whole trees, so it belongs on a thread of its own."""

import os
import stat
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from prorata_agent.core.disk import DiskGrant
from prorata_agent.core.events import DiskUse, Remains
from prorata_agent.sandboxes.layout import FILES, PRIVATE, Sandboxes
from prorata_agent.supervisor import procfs

_BLOCK_BYTES = 512
# An empty file takes an inode, of which a disk can run out too.
_LEAST_FILE_BYTES = 4096


def measure_running(sandboxes: Sandboxes, grants: Mapping[str, DiskGrant]) -> dict[str, DiskUse]:
    device = os.stat(sandboxes.work_dir).st_dev
    unlinked = _unlinked_bytes(sandboxes, grants.values()) if grants else Counter()
    uses = {}
    for launch_id, grant in grants.items():
        files, private, output = sandboxes[grant.sandbox]
        volumes = {path: _bytes_if_written(f"{files}/{path}", device) for path in grant.volumes}
        sandbox_bytes = _total_bytes(_walk([files, private], device)) + unlinked[grant.sandbox]
        uses[launch_id] = DiskUse(sandbox_bytes, volumes, _total_bytes(_walk([output], device)))
    return uses


def measure_ended(sandboxes: Sandboxes, names: Iterable[str]) -> dict[str, Remains]:
    device = os.stat(sandboxes.work_dir).st_dev
    remains = {}
    for name in names:
        files, private, output = sandboxes[name]
        parts = _walk([files, private], device), _walk([output], device)
        remains[name] = Remains(*map(_total_bytes, parts))
    return remains


def _walk(directories: list[str], device: int) -> Iterator[os.stat_result]:
    """It follows no link, and enters no other file system."""
    while directories:
        with suppress(OSError), os.scandir(directories.pop()) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if (found := entry.stat(follow_symlinks=False)).st_dev == device:
                        if entry.is_dir(follow_symlinks=False):
                            directories.append(entry.path)
                        yield found


def _total_bytes(files: Iterable[os.stat_result]) -> int:
    """A file with several links counts for its part under each."""
    return sum(
        max(file.st_blocks * _BLOCK_BYTES, _LEAST_FILE_BYTES)
        // (1 if stat.S_ISDIR(file.st_mode) else file.st_nlink or 1)
        for file in files
    )


def _bytes_if_written(link: str, device: int) -> int:
    """Nothing unless a file has changed since the volume was linked, so that it can be cleared."""
    total_bytes, written = 0, False
    with suppress(OSError):
        linked_at = os.lstat(link).st_ctime_ns
        for file in _walk([link] if os.stat(link).st_dev == device else [], device):
            total_bytes += _total_bytes([file])
            written |= stat.S_ISREG(file.st_mode) and file.st_mtime_ns >= linked_at
    return total_bytes if written else 0


def _unlinked_bytes(sandboxes: Sandboxes, grants: Iterable[DiskGrant]) -> Counter[str]:
    """By sandbox, of the files that have been deleted from it and are still open."""
    roots = tuple(f"{sandboxes.work_dir}/{part}/" for part in (FILES, PRIVATE))
    found: dict[int, tuple[str, int]] = {}
    by_temporary = {_identity(sandboxes[each.sandbox].temporary): each.sandbox for each in grants}
    by_temporary.pop(None, None)
    for pid, target, link in _deleted_files():
        name = None
        if target.startswith(roots):
            name = os.path.relpath(target, sandboxes.work_dir).split("/")[1]
        elif by_temporary and target.startswith(("/tmp/", "/var/tmp/")):
            name = by_temporary.get(_identity(f"/proc/{pid}/root/tmp"))
        with suppress(OSError):
            if name and not (file := os.stat(link)).st_nlink:
                found[file.st_ino] = name, _total_bytes([file])
    totals: Counter[str] = Counter()
    for name, size_bytes in found.values():
        totals[name] += size_bytes
    return totals


def _deleted_files() -> Iterator[tuple[int, str, str]]:
    for pid in procfs.all_pids():
        for target, link in procfs.open_files(pid):
            if target.endswith(" (deleted)"):
                yield pid, target, link


def _identity(path: str) -> tuple[int, int] | None:
    with suppress(OSError):
        found = os.lstat(path)
        return found.st_dev, found.st_ino
    return None
