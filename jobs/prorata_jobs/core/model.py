"""A job has replica groups, a group has attempts, and an attempt has a launch for each replica.

A group is the replicas that start, stop and are retried together: a whole gang, or one replica.
An elastic Ray job is one gang, and a spare group for each worker that it can do without.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from prorata_core.wire import jobs_pb2
from prorata_jobs.core.spec import Requirements, gang_size

EXIT_TIMED_OUT = 124
EXIT_NOT_RUN = 125
EXIT_KILLED = 143

FINAL_STATES = frozenset({jobs_pb2.SUCCEEDED, jobs_pb2.FAILED, jobs_pb2.KILLED})

LaunchState = Literal[
    "starting", "running", "unreachable", "succeeded", "failed", "node_failed", "lost", "stopped"
]
"""Lost is through no fault of the job's: preempted, or its agent gone. Stopped is by the queue.

Node failed is not the job's fault either: its agent could not start it.
"""


class Result(NamedTuple):
    exit_code: int
    message: str = ""


class Placement(NamedTuple):
    """Where one replica is to run."""

    agent_id: str
    hostname: str
    address: str = ""
    """Where its peers reach it, as `host:port`, if it is in a gang."""


@dataclass(slots=True)
class Launch:
    rank: int
    task_id: str
    agent_id: str
    hostname: str
    address: str
    started_at: float
    state: LaunchState = "starting"
    exit_code: int | None = None
    message: str = ""
    ended_at: float | None = None
    over_limit: bool = False
    """A launch that passed its own limit of memory, disk or time would on any node."""
    began_firm: bool = False
    """If it is not known to have, only the master can say whether it borrows. It is not stored."""

    @property
    def live(self) -> bool:
        return self.ended_at is None


@dataclass(slots=True)
class Attempt:
    number: int
    launches: list[Launch]
    stopping: bool = False


@dataclass(eq=False, slots=True)
class ReplicaGroup:
    job: Job = field(repr=False)
    ranks: range
    needs: Requirements
    spare: bool = False
    attempts: list[Attempt] = field(default_factory=list)
    """The group's latest attempts. Earlier ones are dropped."""
    failures: int = 0
    result: Result | None = None
    """The result is set once the group will not be run again."""
    running: int = 0
    """How many `live_launches` there are. A large gang cannot count them at each end."""
    retry_at: float = 0.0
    """When its latest back-off ends. It moves with each step of the clock, and is not stored."""

    @property
    def live_launches(self) -> list[Launch]:
        return [x for attempt in self.attempts[-1:] for x in attempt.launches if x.live]

    @property
    def attempt_count(self) -> int:
        return self.attempts[-1].number if self.attempts else 0


@dataclass(eq=False, slots=True)
class Job:
    number: int
    owner: str
    spec: jobs_pb2.Spec
    submitted_at: float
    key: str = ""
    working_dir: str = ""
    """The digest of its archive, if it has one."""
    booked_by: str = ""
    """The owner of its booking: a name that is booked again may be someone else's."""
    ray_token: str = field(default="", repr=False)
    killed_by: str = ""
    started_at: float | None = None
    ended_at: float | None = None
    result: Result | None = None
    restarts: int = 0
    restart_reason: str = ""

    # What follows is derived, and kept for speed.
    groups: list[ReplicaGroup] = field(init=False)
    waiting: int = field(init=False, default=0)
    """How many replicas are queued."""
    running: int = field(init=False, default=0)
    """How many launches have not ended."""

    def __post_init__(self) -> None:
        size, needs = gang_size(self.spec), Requirements.of(self.spec, self.id)
        self.groups = [ReplicaGroup(self, range(size), needs)]
        spare = self.spec.ray
        needs = Requirements.of(self.spec, self.id, spare=True) if spare else needs
        for rank in range(size, self.spec.replicas):
            self.groups.append(ReplicaGroup(self, range(rank, rank + 1), needs, spare))

    @property
    def id(self) -> str:
        return str(self.number)

    @property
    def state(self) -> jobs_pb2.State.ValueType:
        if self.result is None:
            if self.killed_by or (self.spec.gang and self.running and not self.head_is_up):
                return jobs_pb2.STOPPING
            return jobs_pb2.RUNNING if self.running else jobs_pb2.WAITING
        if self.result.exit_code == 0:
            return jobs_pb2.SUCCEEDED
        return jobs_pb2.KILLED if self.killed_by else jobs_pb2.FAILED

    @property
    def head_is_up(self) -> bool:
        """Whether the first replica group is launched, and nothing has told it to stop."""
        return bool(self.groups[0].running) and not self.groups[0].attempts[-1].stopping
