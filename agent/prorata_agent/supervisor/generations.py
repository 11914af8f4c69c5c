"""A supervisor cannot hand its children on, so one of another version or settings runs beside it.

Each such generation has a socket, a lock and a journal of its own in the work directory.
"""

from __future__ import annotations

import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from prorata_agent.supervisor import messages
from prorata_core import __version__

_STEM = "supervisor"


@dataclass(frozen=True, slots=True)
class Generation:
    suffix: str
    """It is empty for the supervisor of release 0.1.0."""
    isolation: str
    cgroup_parent: str

    @staticmethod
    def current(isolation: str, cgroup_parent: str) -> Generation:
        fixed = f"{__version__} {messages.VERSION} {isolation} {cgroup_parent}"
        return Generation(f"-{zlib.crc32(fixed.encode()):08x}", isolation, cgroup_parent)

    @property
    def socket_name(self) -> str:
        return f"{_STEM}{self.suffix}.sock"

    @property
    def lock_name(self) -> str:
        """The supervisor holds this file while it runs, and writes `note` in it."""
        return f"{_STEM}{self.suffix}.lock"

    @property
    def journal_name(self) -> str:
        return f"{_STEM}{self.suffix}.journal"

    @property
    def note(self) -> bytes:
        """With this, a successor finds the processes that it has left if it dies."""
        return f"{self.isolation}:{self.cgroup_parent}".encode()

    def others_in(self, work_dir: Path) -> list[Generation]:
        """Those that have not been cleared away, living or dead."""
        found = []
        for lock in lock_files(work_dir):
            isolation, _, parent = (lock.read_bytes() or self.note).decode().partition(":")
            found.append(Generation(lock.stem.removeprefix(_STEM), isolation, parent))
        return [other for other in found if other.suffix != self.suffix]

    def clear_away(self, work_dir: Path) -> None:
        for name in (self.socket_name, self.journal_name, self.lock_name):
            with suppress(OSError):
                (work_dir / name).unlink()


def lock_files(work_dir: Path) -> list[Path]:
    return sorted(work_dir.glob(f"{_STEM}*.lock"))
