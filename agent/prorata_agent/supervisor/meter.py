"""What a process tree uses, as /proc tells it. That is the same with cgroups and without.

The kernel adds the CPU time of every process that is waited for to its parent's, and so in the
end to the shepherd's, which tells it. Samples cover those that nobody waits for, such as Ray's.
"""

import time
from collections.abc import Iterable
from typing import NamedTuple

from prorata_agent.supervisor import procfs

# A young tree is sampled often, so that a short task has a peak too.
_SOONEST_SECONDS = 0.1
_LATEST_SECONDS = 1.0
_ROUND_SECONDS = 0.01
# However many trees there are, sampling takes no more than a twentieth of the time.
_REST_PER_SECOND_SAMPLED = 19


class Reading(NamedTuple):
    ended_at: float
    """On the monotonic clock."""
    run_seconds: float
    cpu_seconds: float
    peak_memory_bytes: int


class SoFar(NamedTuple):
    run_seconds: float
    cpu_seconds: float
    peak_memory_bytes: int


class Meter:
    def __init__(self, shepherd_pid: int) -> None:
        """Make it before the tree starts."""
        self._shepherd_pid = shepherd_pid
        self._started_at = time.monotonic()
        self.due_at = self._started_at + _SOONEST_SECONDS
        self._last_seen: dict[int, float] = {}
        self._sampled_seconds = 0.0
        self._peak_bytes = 0
        self.so_far: SoFar | None = None
        """As of the latest sample, so that asking for it costs nothing."""

    def sample(self) -> None:
        pids = procfs.descendants(self._shepherd_pid)[1:]
        counts = {pid: procfs.cpu_seconds(pid) for pid in pids}
        seen = {pid: own for pid, (own, _) in counts.items()}
        self._sampled_seconds += sum(max(s - self._last_seen.get(p, 0), 0) for p, s in seen.items())
        self._last_seen = seen
        # The cheap measure counts shared pages once per process, so it can only rule a peak out.
        if sum(map(procfs.resident_bytes, pids)) > self._peak_bytes:
            used_bytes = sum(sum(procfs.proportional_bytes(pid)) for pid in pids)
            self._peak_bytes = max(self._peak_bytes, used_bytes)
        now = time.monotonic()
        # Children that came and went between two samples are only in their parents' counts.
        cpu_seconds = max(self._sampled_seconds, sum(map(sum, counts.values())))
        self.so_far = SoFar(now - self._started_at, cpu_seconds, self._peak_bytes)
        self.due_at = now + min(
            max((now - self._started_at) / 4, _SOONEST_SECONDS), _LATEST_SECONDS
        )

    def read(self, waited_seconds: float, least_peak_bytes: int) -> Reading:
        """Call it once the tree has ended, with the CPU time that its shepherd has counted."""
        now = time.monotonic()
        cpu_seconds = max(waited_seconds, self._sampled_seconds)
        peak_bytes = max(self._peak_bytes, least_peak_bytes)
        return Reading(now, now - self._started_at, cpu_seconds, peak_bytes)


class Sampler:
    def __init__(self) -> None:
        self._rest_until = 0.0

    def sample(self, meters: Iterable[Meter]) -> None:
        """Those that are most overdue come first, and the rest wait for the next round."""
        if (began := time.monotonic()) < self._rest_until:
            return
        worked = time.process_time()
        for meter in sorted((m for m in meters if m.due_at <= began), key=lambda m: m.due_at):
            meter.sample()
            if time.monotonic() > began + _ROUND_SECONDS:
                break
        rest_seconds = _REST_PER_SECOND_SAMPLED * (time.process_time() - worked)
        self._rest_until = time.monotonic() + rest_seconds
