"""Processes that we started, known by more than a pid: pids are used again."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil

from prorata_core.disk import boot_id
from prorata_core.errors import Unavailable

_POLL_SECONDS = 0.02
_KILL_TIMEOUT_SECONDS = 30.0


@dataclass(frozen=True, slots=True)
class ProcessId:
    pid: int
    started: str
    """The boot and the tick at which it started. Setting the clock changes neither."""

    @staticmethod
    def of(pid: int) -> ProcessId:
        return ProcessId(pid, _started(pid))

    @property
    def alive(self) -> bool:
        return self.started != "" and _started(self.pid) == self.started

    def send(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            if self.alive:
                os.kill(self.pid, number)


def descendants(roots: Iterable[ProcessId]) -> set[ProcessId]:
    """The living processes below those of `roots` that are alive."""
    pids = set()
    for root in roots:
        with contextlib.suppress(psutil.NoSuchProcess):
            if root.alive:
                pids |= {child.pid for child in psutil.Process(root.pid).children(recursive=True)}
    return {process for process in map(ProcessId.of, pids) if process.alive}


def session_members(leader: ProcessId) -> set[ProcessId]:
    """The living processes of the session that `leader` began, which may itself have ended."""
    same_boot = leader.started.startswith(boot_id())
    # While a session has members, no new process is given its number.
    if not same_boot or _started(leader.pid) not in ("", leader.started):
        return set()
    pids = set()
    for pid in psutil.pids():
        with contextlib.suppress(ProcessLookupError):
            pids |= {pid} if os.getsid(pid) == leader.pid else set()
    return {process for process in map(ProcessId.of, pids) if process.alive}


def kill_trees(roots: Iterable[ProcessId]) -> None:
    """SIGKILL `roots` and all below them, and wait until they are gone.

    A root goes only when it has no descendants, so one that adopts orphans lets none escape.
    """
    roots = set(roots)
    deadline = time.monotonic() + _KILL_TIMEOUT_SECONDS
    while doomed := descendants(roots) or {root for root in roots if root.alive}:
        if time.monotonic() > deadline:
            pids = ", ".join(str(process.pid) for process in doomed)
            raise Unavailable(f"processes {pids} survive SIGKILL; check for a hung disk or mount")
        for process in doomed:
            process.send(signal.SIGKILL)
        time.sleep(_POLL_SECONDS)


def _started(pid: int) -> str:
    """The boot and the tick at which a process started, or "" if it has ended."""
    try:
        stat = Path(f"/proc/{pid}/stat").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return ""
    state, *rest = stat.rpartition(b")")[2].split()
    return "" if state in (b"Z", b"X") else f"{boot_id()}/{int(rest[18])}"
