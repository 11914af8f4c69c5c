"""Launches that have ended: so that none runs again, and its sandbox is kept for a while."""

import hashlib
import re
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from prorata_agent.core.effects import Effects, RemoveSandbox
from prorata_agent.core.events import Remains
from prorata_core.disk import DiskSpace
from prorata_core.records import Record
from prorata_core.retention import Retention

KIND = "past"

# The master repeats a launch only until it hears of it, which is long before this many more end.
_REMEMBERED_LAUNCHES = 10_000
# Output stays at least this long, for its framework to fetch.
_OUTPUT_GRACE_SECONDS = 60.0
_CRITICAL_GRACE_SECONDS = 2.0
_TRIFLING_BYTES = 64 << 10
# Among launches that ended within this time, only size counts.
_RECENT_SECONDS = 3_600.0
_UNSAFE = re.compile(r"[^A-Za-z0-9_]+")


class Subject(NamedTuple):
    """What a sandbox is asked for by."""

    framework_id: str
    id: str
    is_executor: bool = False


class EndedLaunch(NamedTuple):
    launch_id: str
    subject: Subject
    sandbox: str
    ended_at: float
    wrote_output: bool = False
    overran_disk: bool = False
    owner: str = ""

    @property
    def owns_sandbox(self) -> bool:
        """A custom executor's task only borrows the sandbox, which is named after its owner."""
        return self.sandbox == sandbox_name(self.subject.id, self.launch_id)

    @property
    def kept_until(self) -> float:
        return self.ended_at + self.wrote_output * _OUTPUT_GRACE_SECONDS


def sandbox_name(subject_id: str, launch_id: str) -> str:
    """Recognisable to people, and one harmless path component whatever the ids hold."""
    readable = _UNSAFE.sub("-", subject_id[:48]).strip("-") or "task"
    return f"{readable}.{hashlib.blake2b(launch_id.encode(), digest_size=8).hexdigest()}"


class History:
    def __init__(self, keep_count: int, keep_seconds: float) -> None:
        self.wall_clock_ahead = 0.0
        """Records have times on the wall clock, since the monotonic one ends with the boot."""
        self._keep_count = keep_count
        self._keep_seconds = keep_seconds
        self._ended: set[str] = set()
        # Both are oldest first, and a launch passes from the one to the other.
        self._kept = Retention[EndedLaunch]()
        self._collected: deque[str] = deque()
        self._latest: dict[Subject, tuple[str, str]] = {}

    def __contains__(self, launch_id: str) -> bool:
        return launch_id in self._ended

    def begin(self, launch_id: str, subject: Subject, sandbox: str) -> None:
        self._latest[subject] = launch_id, sandbox

    def end(self, past: EndedLaunch, effects: Effects) -> None:
        self._ended.add(past.launch_id)
        self._kept.put(past, 1, past.owner)
        at = past.ended_at + self.wall_clock_ahead
        record = {"subject": list(past.subject), "sandbox": past.sandbox, "at": at}
        effects.writes[KIND, past.launch_id] = record | {"owner": past.owner}

    def restore(self, launch_id: str, record: Record) -> None:
        """Records must come in the order in which they were written."""
        subject = Subject(*record["subject"])
        self.begin(launch_id, subject, record["sandbox"])
        self._ended.add(launch_id)
        ended_at = record["at"] - self.wall_clock_ahead
        owner = record.get("owner", "")  # Release 0.1.0 stored none.
        past = EndedLaunch(launch_id, subject, record["sandbox"], ended_at, owner=owner)
        self._kept.put(past, 1, owner)

    def sandbox_of(self, subject: Subject) -> str | None:
        latest = self._latest.get(subject)
        return latest[1] if latest else None

    def subject_of(self, sandbox: str) -> Subject | None:
        return next((s for s, (_, name) in self._latest.items() if name == sandbox), None)

    def kept_sandboxes(self) -> set[str]:
        return {past.sandbox for past in self._kept}

    def next_collection(self) -> float | None:
        return self._next_to_go()[0] if self._kept.total else None

    def free(
        self, space: DiskSpace, remains: Mapping[str, Remains], now: float, effects: Effects
    ) -> int:
        """Remove files and then output, until the disk is not low. Returns how much that frees.

        The files of a launch that took too much go first, and then the large and the old.
        """
        owners = [past for past in self._kept if past.sandbox in remains and past.owns_sandbox]
        ages = {past: max(now - past.ended_at, _RECENT_SECONDS) for past in owners}
        owners.sort(key=lambda past: (past.overran_disk, sum(remains[past.sandbox]) * ages[past]))
        wanted_bytes, freed_bytes = space.low_mark - space.free, 0
        grace_seconds = _CRITICAL_GRACE_SECONDS if space.is_critical else _OUTPUT_GRACE_SECONDS
        for past in reversed(owners):
            if freed_bytes < wanted_bytes and remains[past.sandbox].files_bytes > _TRIFLING_BYTES:
                freed_bytes += remains[past.sandbox].files_bytes
                effects.instructions.append(RemoveSandbox(past.sandbox, keep_output=True))
        for past in reversed(owners):
            output_bytes = remains[past.sandbox].output_bytes
            fetched = now >= past.ended_at + grace_seconds
            if freed_bytes < wanted_bytes and output_bytes > _TRIFLING_BYTES and fetched:
                freed_bytes += output_bytes
                self._remove(past, effects)
        return freed_bytes

    def collect(self, now: float, effects: Effects) -> None:
        while self._kept.total:
            due_at, past = self._next_to_go()
            if due_at > now:
                break
            self._remove(past, effects)
        while self._collected and len(self._ended) > _REMEMBERED_LAUNCHES:
            launch_id = self._collected.popleft()
            self._ended.remove(launch_id)
            effects.writes[KIND, launch_id] = None

    def _next_to_go(self) -> tuple[float, EndedLaunch]:
        """While there are too many, it is one of the owner who has the most."""
        if self._kept.total > self._keep_count:
            past = self._kept.victim()
            return past.kept_until, past
        past = next(iter(self._kept))
        return max(past.kept_until, past.ended_at + self._keep_seconds), past

    def _remove(self, past: EndedLaunch, effects: Effects) -> None:
        self._kept.discard(past)
        self._collected.append(past.launch_id)
        if self._latest.get(past.subject) == (past.launch_id, past.sandbox):
            del self._latest[past.subject]
        if past.owns_sandbox:
            effects.instructions.append(RemoveSandbox(past.sandbox))
