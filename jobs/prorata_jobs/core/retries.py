"""When and where a group that has failed is run again. It all follows from the stored attempts."""

from typing import NamedTuple

from prorata_jobs.core.model import Attempt, Launch, ReplicaGroup

FREE_ATTEMPTS = 7
"""Of the attempts that are kept, this many may meet a node's fault before that uses a retry."""
PATIENCE_SECONDS = 600.0
"""How long a retry waits for another node while the one on which it failed has room."""

_FIRST_DELAY_SECONDS = 0.25
_LONGEST_DELAY_SECONDS = 60.0
_NODES_AVOIDED = 8
_STABLE_SECONDS = 600.0


class Retry(NamedTuple):
    due: float
    avoid: tuple[str, ...]
    """These agents may be to blame for its failures."""


def retry_of(group: ReplicaGroup, now: float) -> Retry | None:
    """None if it has not failed, however often it was interrupted."""
    culprits = list(filter(None, map(culprit_of, _attempts_that_count(group))))
    if not culprits:
        return None
    delay = min(_FIRST_DELAY_SECONDS * 2 ** (len(culprits) - 1), _LONGEST_DELAY_SECONDS)
    suspects = [launch for launch in culprits[-_NODES_AVOIDED:] if not launch.over_limit]
    ran_on = [launch.agent_id for launch in suspects if launch.state == "failed"]
    if group.job.spec.restart or len(set(ran_on)) < len(ran_on):
        # A service must be back soon. Any other job has waited for another node in vain once.
        suspects = [launch for launch in suspects if launch.state == "node_failed"]
    avoid = {launch.agent_id for launch in suspects}
    failed_at = min(culprits[-1].ended_at or 0, now)  # The clock may have been set back since.
    return Retry(failed_at + delay, tuple(sorted(avoid)))


def _attempts_that_count(group: ReplicaGroup) -> list[Attempt]:
    """As in Kubernetes, a service that has run for a while starts its back-off afresh."""
    if not group.job.spec.restart:
        return group.attempts
    firsts = enumerate(attempt.launches[0] for attempt in group.attempts)
    stable = [index for index, x in firsts if (x.ended_at or 0) - x.started_at >= _STABLE_SECONDS]
    return group.attempts[max(stable, default=0) :]


def culprit_of(attempt: Attempt) -> Launch | None:
    """The launch that made it fail. When one of a gang falls, its peers may well crash too."""
    if attempt.requeued_by:
        return None
    first = min(attempt.launches, key=blame)
    return first if first.state in ("node_failed", "failed") else None


def blame(launch: Launch) -> tuple[bool, bool, bool, float]:
    """Orders the launches of an attempt by how well each explains its end, the best first."""
    state = launch.state
    return state != "node_failed", state != "lost", state != "failed", launch.ended_at or 0


def has_free_attempts(group: ReplicaGroup) -> bool:
    culprits = filter(None, map(culprit_of, group.attempts))
    return sum(launch.state == "node_failed" for launch in culprits) <= FREE_ATTEMPTS
