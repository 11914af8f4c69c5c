"""Launches that have ended: so that none runs again, and its sandbox is kept for a while."""

import hashlib
import re
from collections import deque
from typing import NamedTuple

from prorata_agent.core.effects import Effects, RemoveSandbox
from prorata_core.records import Record

KIND = "past"

# The master repeats a launch only until it hears of it, which is long before this many more end.
_REMEMBERED_LAUNCHES = 10_000
_UNSAFE = re.compile(r"[^A-Za-z0-9_]+")


class Subject(NamedTuple):
    """What a sandbox is asked for by."""

    framework_id: str
    id: str
    is_executor: bool = False


class _Past(NamedTuple):
    launch_id: str
    subject: Subject
    sandbox: str
    ended_at: float


def sandbox_name(subject_id: str, launch_id: str) -> str:
    """Recognisable to people, and one harmless path component whatever the ids hold."""
    readable = _UNSAFE.sub("-", subject_id[:48]).strip("-") or "task"
    return f"{readable}.{hashlib.blake2b(launch_id.encode(), digest_size=8).hexdigest()}"


class History:
    def __init__(self, keep_count: int, keep_seconds: float) -> None:
        self._keep_count = keep_count
        self._keep_seconds = keep_seconds
        self._ended: set[str] = set()
        # Both are oldest first, and a launch passes from the one to the other.
        self._kept: deque[_Past] = deque()
        self._collected: deque[str] = deque()
        self._latest: dict[Subject, tuple[str, str]] = {}

    def __contains__(self, launch_id: str) -> bool:
        return launch_id in self._ended

    def begin(self, launch_id: str, subject: Subject, sandbox: str) -> None:
        self._latest[subject] = launch_id, sandbox

    def end(
        self, launch_id: str, subject: Subject, sandbox: str, now: float, effects: Effects
    ) -> None:
        self._ended.add(launch_id)
        self._kept.append(_Past(launch_id, subject, sandbox, now))
        effects.writes[KIND, launch_id] = {"subject": list(subject), "sandbox": sandbox, "at": now}

    def restore(self, launch_id: str, record: Record) -> None:
        """Records must come in the order in which they were written."""
        subject = Subject(*record["subject"])
        self.begin(launch_id, subject, record["sandbox"])
        self._ended.add(launch_id)
        self._kept.append(_Past(launch_id, subject, record["sandbox"], record["at"]))

    def sandbox_of(self, subject: Subject) -> str | None:
        latest = self._latest.get(subject)
        return latest[1] if latest else None

    def subject_of(self, sandbox: str) -> Subject | None:
        return next((s for s, (_, name) in self._latest.items() if name == sandbox), None)

    def kept_sandboxes(self) -> set[str]:
        return {past.sandbox for past in self._kept}

    def next_collection(self) -> float | None:
        return self._kept[0].ended_at + self._keep_seconds if self._kept else None

    def collect(self, now: float, effects: Effects) -> None:
        kept = self._kept
        while kept and (
            len(kept) > self._keep_count or kept[0].ended_at + self._keep_seconds <= now
        ):
            launch_id, subject, sandbox, _ = kept.popleft()
            self._collected.append(launch_id)
            if self._latest.get(subject) == (launch_id, sandbox):
                del self._latest[subject]
            # A custom executor's task only borrows the sandbox, which is named after its owner.
            if sandbox == sandbox_name(subject.id, launch_id):
                effects.instructions.append(RemoveSandbox(sandbox))
        while self._collected and len(self._ended) > _REMEMBERED_LAUNCHES:
            launch_id = self._collected.popleft()
            self._ended.remove(launch_id)
            effects.writes[KIND, launch_id] = None
