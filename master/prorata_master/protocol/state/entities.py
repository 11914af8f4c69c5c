"""The things that the master keeps track of. What each of them holds is the allocator's `Grant`."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial
from typing import NamedTuple

from prorata_core.access import Principal
from prorata_core.resources import Resources
from prorata_core.states import TERMINAL_TASK_STATES
from prorata_core.wire import agent_link_pb2, principals_pb2, scheduler_pb2
from prorata_core.wire import common_pb2 as pb
from prorata_master.allocator.model import Demand, Grant

Capability = pb.FrameworkInfo.Capability
Marks = dict[str, dict[str, int]]
"""Thousandths, by role and resource."""

_COMPLETED_KEPT = 128


@dataclass(frozen=True, slots=True)
class Account:
    """A principal that an operator has added. It is kept after its removal, to guard its name."""

    principal: Principal
    digests: tuple[str, ...]
    """The digests of the tokens that work."""
    token_issued_at: float
    generation: int = 0
    """How many have had the name before."""
    file_entry: principals_pb2.Entry | None = None
    """What the settings file said of it when that was last applied."""
    removed_at: float | None = None

    @property
    def active(self) -> bool:
        return self.removed_at is None


@dataclass(frozen=True, slots=True)
class SignIn:
    """A sign-in to the dashboard, or a link that can be traded for one."""

    name: str
    seal: str
    """It ties the sign-in to the token that the principal had then."""
    expires_at: float
    is_link: bool
    stored: bool = True


@dataclass(eq=False, slots=True)
class Framework:
    id: str
    info: pb.FrameworkInfo
    principal: Principal
    key: str
    registered_at: float
    reregistered_at: float | None = None
    removed_at: float | None = None
    link: int | None = None
    recovered: bool = False
    """Whether it is known from the store, and has not yet subscribed again."""
    roles: frozenset[str] = frozenset()
    capabilities: frozenset[int] = frozenset()
    constraints: scheduler_pb2.OfferConstraints | None = None
    requested_roles: set[str] = field(default_factory=set)
    """The roles whose demand came as plain Mesos requests, and so ends when those are met."""
    offers: dict[str, Offer] = field(default_factory=dict)
    tasks: dict[str, Task] = field(default_factory=dict)
    executors: dict[tuple[str, str], Executor] = field(default_factory=dict)
    """The framework's executors, by agent id and executor id."""
    operations: dict[str, Operation] = field(default_factory=dict)

    def can(self, capability: int) -> bool:
        return capability in self.capabilities


@dataclass(eq=False, slots=True)
class EndedTask:
    record: pb.Task
    seen_by: str
    """The principal of its framework."""


class Provider(NamedTuple):
    """A provider as one agent reports it."""

    info: pb.ResourceProviderInfo
    resources: Resources
    version: bytes


@dataclass(eq=False, slots=True)
class Pool:
    """What is offered as one: an agent with its local providers, or an external provider.

    Its total is what is reported, less `consumed`, plus `converted`. These two are the net effect
    of every operation so far, which is all that has to be stored.
    """

    id: str
    external: pb.ResourceProviderInfo | None = None
    reporters: dict[str, Provider] = field(default_factory=dict)
    """Each agent's report of an external provider. The last to have changed is believed."""
    consumed: Resources = field(default_factory=Resources)
    converted: Resources = field(default_factory=Resources)
    offers: dict[str, Offer] = field(default_factory=dict)
    holders: dict[Grant, Task | Executor | Operation] = field(default_factory=dict)
    units_held: dict[tuple[str, str], set[int]] = field(default_factory=dict)
    """The numbers that tasks hold, by provider and resource."""
    idle_since: float = 0.0


class Presence(StrEnum):
    RECOVERING = "recovering"
    CONNECTED = "connected"
    DISCONNECTED = "disconnected"
    UNREACHABLE = "unreachable"
    GONE = "gone"


class GoneReason(StrEnum):
    """Why an agent is gone."""

    NODE_DIED = "node died"
    REMOVED = "removed"
    DECLARED = "declared"
    """An operator has vouched for the end of its tasks. It may rejoin."""
    RETIRED = "retired"


class Pace(NamedTuple):
    """How many tasks may follow each of a workload's, and until when on the steady clock."""

    followers: int
    until: float


class Chain(NamedTuple):
    """Tasks that run in turn in the same resources, as far as one of them."""

    workload: Hashable
    began_at: float
    length: int


@dataclass(eq=False, slots=True)
class Agent:
    id: str
    info: pb.AgentInfo
    pool: Pool
    presence: Presence
    registered_at: float
    reregistered_at: float | None = None
    lost_at: float | None = None
    """When this master last found it unreachable or gone."""
    version: str = ""
    url: pb.URL = field(default_factory=pb.URL)
    link: int | None = None
    tasks_known: bool = False
    """Whether the agent has told this master what it runs."""
    deactivated: bool = False
    drain: pb.DrainConfig | None = None
    drained_for_node: bool = False
    """Whether it is out of service only because Ray is draining its node."""
    gone_reason: GoneReason | None = None
    orphaned: frozenset[str] = frozenset()
    """The launches that have been reported as gone, and that the agent may still know of."""
    clock_ahead: float | None = None
    """The least by which the clock of its leases is ahead of the master's steady one."""
    renew_at: float = math.inf
    """When its leases are next renewed, on the steady clock."""
    usage_marks: Marks = field(default_factory=dict)
    """The most that each role with quota may be holding on it, as stored."""
    demoted: dict[str, str] = field(default_factory=dict)
    """The role in which each demoted launch now borrows, by launch id."""
    promoted: set[str] = field(default_factory=set)
    """The launches that began as borrowers, and are now firm."""
    resources: Resources = field(default_factory=Resources)
    providers: dict[str, Provider] = field(default_factory=dict)
    tasks: dict[str, Task] = field(default_factory=dict)
    """The agent's tasks by launch id. So are its `executors` kept."""
    executors: dict[str, Executor] = field(default_factory=dict)
    completed_launches: deque[str] = field(default_factory=partial(deque, maxlen=_COMPLETED_KEPT))
    """The launches that ended last, in case the agent has missed their acknowledgements."""
    prefetches: bool = False
    paces: dict[Hashable, Pace] = field(default_factory=dict)
    """Those of the workloads that have just been brief on it, oldest first."""
    listed: tuple[object, bytes] = None, b""
    """What its entry in the list of agents was last made from, and that entry, encoded."""

    @property
    def counted(self) -> bool:
        """Whether it is in the allocator, and so in the cluster's totals."""
        return self.presence in (Presence.CONNECTED, Presence.DISCONNECTED)

    @property
    def active(self) -> bool:
        return self.link is not None and not self.deactivated


@dataclass(eq=False, slots=True)
class Offer:
    id: str
    grant: Grant
    framework: Framework
    pool: Pool
    demand: Demand | None
    """What it was cut to. Its terms bind the offer's tasks, whatever is declared later."""
    prefetch: int = 0
    """How many tasks it takes beyond those that it has room for."""

    @property
    def workload(self) -> Hashable:
        """Like tasks have the same, whatever their demands are called."""
        assert self.demand
        return self.framework.id, self.grant.role, self.demand.owner, self.demand.shape


@dataclass(slots=True)
class PendingUpdate:
    sequence: int
    """The agent's number for it, or 0 if the master made it."""
    status: pb.TaskStatus
    sent: bool = False


@dataclass(eq=False, slots=True)
class Task:
    """A task is kept from its launch until its last update is acknowledged."""

    record: pb.Task
    resources: Resources
    agent: Agent
    framework: Framework | None
    """This is None once the task is an orphan, of which nobody is to hear again."""
    grants: dict[str, Grant] = field(default_factory=dict)
    """What the task holds in each pool, by the pool's id."""
    sequence: int = 0
    """The number of the latest update that came from the agent."""
    updates: list[PendingUpdate] = field(default_factory=list)
    retry_seconds: float = 0.0
    kill: agent_link_pb2.Order.Kill | None = None
    stored: bool = False
    gone_at: float | None = None
    """While its agent is away: when its lease has surely run out, on the steady clock."""
    chain: Chain | None = None
    follower: Task | None = None
    reconciled_on: int | None = None
    """The link on which its framework was last answered about it."""

    @property
    def id(self) -> str:
        return self.record.task_id.value

    @property
    def role(self) -> str:
        return self.record.role

    @property
    def ended(self) -> bool:
        return self.record.state in TERMINAL_TASK_STATES


@dataclass(eq=False, slots=True)
class Executor:
    record: agent_link_pb2.Executor
    agent: Agent
    framework: Framework | None
    grant: Grant

    @property
    def id(self) -> str:
        return self.record.info.executor_id.value


@dataclass(eq=False, slots=True)
class Operation:
    """Kept while an agent has to carry it out, and until its outcome is acknowledged."""

    record: pb.Operation
    pool: Pool | None
    framework: Framework | None
    role: str = ""
    order: agent_link_pb2.Order.Apply | None = None
    """The order that an agent has yet to carry out."""
    agent_in_charge: Agent | None = None
    grant: Grant | None = None
    retry_seconds: float = 0.0

    @property
    def uuid(self) -> bytes:
        return self.record.uuid.value


@dataclass(slots=True)
class Measurement:
    """A MEASURE_TASKS call that waits for agents."""

    request: int
    awaited: dict[tuple[str, str], str] = field(default_factory=dict)
    """The id of each task that has no answer yet, by the ids of its agent and its launch."""
    used: dict[str, pb.TaskStatus.Used] = field(default_factory=dict)
