"""A job has replica groups, a group has attempts, and an attempt has a launch for each replica.

A group is the replicas that start, stop and are retried together: a whole gang, or one replica.
An elastic Ray job is one gang, and a spare group for each worker that it can do without.

Replicas that have never started are alike, so one group stands for a whole run of them, and each is
split off when its turn comes. A waiting job costs the same however many replicas it has.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import OrderedDict
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal, NamedTuple

from prorata_core.wire import jobs_pb2
from prorata_jobs.core.services import SERVICE
from prorata_jobs.core.spec import Requirements, dependencies_of

EXIT_TIMED_OUT = 124
EXIT_NOT_RUN = 125
EXIT_KILLED = 143

FINAL_STATES = frozenset({jobs_pb2.SUCCEEDED, jobs_pb2.FAILED, jobs_pb2.KILLED})

LaunchState = Literal[
    "starting",
    "running",
    "unreachable",
    "succeeded",
    "failed",
    "node_failed",
    "lost",
    "stopped",
    "returned",
]
"""Lost is through no fault of the job's: preempted, or its agent gone. Stopped is by the queue.

Node failed is not the job's fault either: its agent could not start it. A returned launch was
prefetched and never started, and its job keeps no record of it.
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
    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None
    over_limit: bool = False
    """A launch that passed its own limit of memory, disk or time would on any node."""
    ports: dict[str, int] = field(default_factory=dict)
    """Those that `services.port_names` names."""
    healthy: bool | None = None
    """What its latest health check found. It is not stored."""
    gone_at: float | None = None
    """While it is unreachable: when its lease has surely run out. It is not stored."""
    began_firm: bool = False
    """If it is not known to have, only the master can say whether it borrows. It is not stored."""
    leader: Launch | None = field(default=None, repr=False, compare=False)
    """If it was prefetched, the launch whose resources it is to take over. It is not stored."""

    @property
    def live(self) -> bool:
        return self.ended_at is None

    @property
    def waits(self) -> bool:
        return self.live and self.leader is not None and self.leader.live

    @property
    def service_address(self) -> str:
        port = self.ports.get(SERVICE)
        return f"{self.address.rpartition(':')[0]}:{port}" if port else ""


@dataclass(slots=True)
class Attempt:
    number: int
    launches: list[Launch]
    stopping: bool = False
    requeued_by: str = ""
    """Who had it stopped, so that it would run again."""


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
    admitted_at: float = 0.0
    """When it was last let out of its job's `withheld`, if ever. It is not stored."""

    @property
    def count(self) -> int:
        """How many groups it stands for. This is 1 unless it is a run of unstarted replicas."""
        return len(self.ranks) // self.needs.gang

    def split(self, count: int) -> ReplicaGroup:
        """Make a group of the first `count` of a run. This one keeps the rest."""
        assert 0 < count < self.count
        first = ReplicaGroup(self.job, self.ranks[:count], self.needs, self.spare)
        first.admitted_at = self.admitted_at
        groups = self.job.groups
        groups.insert(self.job.index_of(self.ranks.start), first)
        self.ranks = self.ranks[count:]
        return first

    @property
    def live_launches(self) -> list[Launch]:
        return [x for x in self.attempts[-1].launches if x.live] if self.attempts else []

    @property
    def attempt_count(self) -> int:
        return self.attempts[-1].number if self.attempts else 0

    @property
    def wants_to_run(self) -> bool:
        job = self.job
        if self.result or job.result or job.killed_by or job.unmet_dependency or self.running:
            return False
        return not self.spare or job.head_is_up


def _first_rank(group: ReplicaGroup) -> int:
    return group.ranks.start


@dataclass(slots=True)
class Step:
    """A job of a pipeline that has been admitted, and has no number yet."""

    spec: jobs_pb2.Spec
    working_dir: str = ""
    booked_by: str = ""


@dataclass(slots=True)
class Schedule:
    cron: str
    time_zone: str
    steps: list[Step]
    due_at: float = 0.0
    last_job_ids: list[str] = field(default_factory=list)
    runs: int = 0
    skipped: int = 0
    skip_reason: str = ""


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
    held_by: str = ""
    awaited: dict[str, str] = field(init=False)
    """The condition on each job that has yet to end before this one starts, by its id."""
    unmet_dependency: str = ""
    """Why it will never start."""
    schedule: Schedule | None = None
    """With this it never runs itself, and `spec` only describes it."""
    scheduled_by: str = ""
    rerun_of: str = ""
    requeue_key: str = ""
    time_limit_changed: bool = False
    """Whether a task of it may have been launched with another time limit than it now has."""

    # What follows is derived, and kept for speed.
    id: str = field(init=False)
    groups: list[ReplicaGroup] = field(init=False)
    """These are in the order of their ranks."""
    waiting: int = field(init=False, default=0)
    """How many replicas are queued."""
    queued: dict[ReplicaGroup, None] = field(init=False, default_factory=dict)
    """The groups of those replicas."""
    withheld: OrderedDict[ReplicaGroup, None] = field(init=False, default_factory=OrderedDict)
    """The groups that want to run, and may not be queued yet."""
    running: int = field(init=False, default=0)
    """How many launches have not ended."""
    running_groups: dict[ReplicaGroup, None] = field(init=False, default_factory=dict)
    """The groups that have any of those, in the order of their starts."""

    def __post_init__(self) -> None:
        self.id = str(self.number)
        spec, needs = self.spec, Requirements.of(self.spec, self.id)
        size = needs.gang if spec.gang else spec.replicas
        self.groups = [ReplicaGroup(self, range(size), needs)]
        if size < spec.replicas:
            needs = Requirements.of(spec, self.id, spare=True)
            self.groups.append(ReplicaGroup(self, range(size, spec.replicas), needs, spare=True))
        if chosen := set(spec.ranks):
            self.groups = []
            for is_chosen, run in groupby(range(size), chosen.__contains__):
                ranks, result = list(run), None if is_chosen else Result(0)
                self.groups.append(
                    ReplicaGroup(self, range(ranks[0], ranks[-1] + 1), needs, result=result)
                )
        self.awaited = dependencies_of(self.spec)

    def group_of(self, rank: int) -> ReplicaGroup:
        return self.groups[self.index_of(rank)]

    def index_of(self, rank: int) -> int:
        """Where its group is in `groups`. A sweep's next replica is in the last."""
        if rank in self.groups[-1].ranks:
            return len(self.groups) - 1
        return bisect_right(self.groups, rank, key=_first_rank) - 1

    @property
    def state(self) -> jobs_pb2.State.ValueType:
        if self.result is None:
            if self.schedule:
                return jobs_pb2.SCHEDULED
            if self.killed_by or (self.spec.gang and self.running and not self.head_is_up):
                return jobs_pb2.STOPPING
            return jobs_pb2.RUNNING if self.running else jobs_pb2.WAITING
        if self.result.exit_code == 0:
            return jobs_pb2.SUCCEEDED
        return jobs_pb2.KILLED if self.killed_by else jobs_pb2.FAILED

    @property
    def live_launches(self) -> list[Launch]:
        return [launch for group in self.running_groups for launch in group.live_launches]

    @property
    def is_blocked(self) -> bool:
        return bool(self.held_by or self.awaited or self.schedule)

    @property
    def room(self) -> int:
        """How many more of its replicas may be queued."""
        if self.is_blocked:
            return 0
        most = self.spec.max_parallel
        return max(0, most - self.waiting - self.running) if most else self.spec.replicas

    @property
    def specs(self) -> list[jobs_pb2.Spec]:
        """Its own, and those of the jobs that it submits."""
        return [self.spec, *(step.spec for step in (self.schedule.steps if self.schedule else ()))]

    @property
    def working_dirs(self) -> list[str]:
        """The digest of each archive that it needs."""
        holders: list[Step] | list[Job] = self.schedule.steps if self.schedule else [self]
        return [each.working_dir for each in holders if each.working_dir]

    @property
    def head_is_up(self) -> bool:
        """Whether the first replica group is launched, and nothing has told it to stop."""
        return bool(self.groups[0].running) and not self.groups[0].attempts[-1].stopping
