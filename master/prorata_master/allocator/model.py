"""The values that cross the allocator's boundary."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, NamedTuple

from prorata_core import accelerators
from prorata_core.resources import Amount, Kind, Quantities, Resources

UNBOOKED = ".unbooked"
"""The child of a bookable role that stands for the capacity that no booking is using."""


@dataclass(frozen=True, slots=True)
class Policy:
    fairness: Literal["hdrf", "mesos"] = "hdrf"
    min_allocatable: tuple[Quantities, ...] = ()
    """An offer of an agent's own resources must contain one of these, if there are any."""
    interval_seconds: float = 1.0
    reclaim_grace_seconds: float = 30.0
    hold_seconds: float = 60.0
    """How long room is first kept for a large demand while no more of it comes free."""
    burst_revocable: bool = False
    """The default for roles that say nothing, and none of whose ancestors do."""


@dataclass(frozen=True, slots=True)
class RolePolicy:
    weight: float = 1.0
    guarantee: Quantities = field(default_factory=Quantities)
    limit: Mapping[str, int] = field(default_factory=dict)
    """Limits are thousandths by name. A missing name has no limit."""
    burst_revocable: bool | None = None
    """Whether the subtree only borrows above its guarantee. `None` leaves it to the default."""
    min_run_seconds: float | None = None
    """Borrowed tasks run this long before they can be preempted. `None` is the parent's."""


class Constraint(NamedTuple):
    """A test of one agent attribute. The attribute `None` is the host name."""

    attribute: str | None
    test: Literal["exists", "equals", "matches"]
    value: str = ""
    negated: bool = False


Constraints = tuple[tuple[Constraint, ...], ...]
"""Alternatives: an agent passes if it meets every constraint of one, or if there are none."""


class UnmetDemand(NamedTuple):
    """Tasks that more agents could run."""

    shape: Quantities
    tasks: int
    constraints: Constraints = ()
    gang: int = 1


@dataclass(frozen=True, slots=True)
class Subscription:
    """What a framework can use, and in which roles."""

    roles: frozenset[str]
    suppressed: frozenset[str] = frozenset()
    takes_gpus: bool = True
    takes_shared: bool = True
    takes_refined: bool = True
    takes_revocable: bool = False
    takes_external: bool = False
    min_allocatable: Mapping[str, tuple[Quantities, ...]] = field(default_factory=dict)
    constraints: Mapping[str, Constraints] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Demand:
    """Tasks of one shape that a framework is waiting to launch."""

    id: str
    shape: Quantities
    count: int
    """The count includes tasks that outstanding offers cover. Each launch takes one off."""
    gang: int = 1
    """Offers come for this many tasks at once, on any agents, or not at all."""
    priority: int = 0
    """A framework's demands in a role go by highest priority, and then as declared."""
    revocable: Literal["never", "by_role", "allowed", "only"] = "never"
    """`by_role` is `allowed` in a role that bursts revocably, and `never` in any other."""
    constraints: Constraints = ()
    agent_id: str | None = None
    volumes: tuple[str, ...] = ()
    """Each task needs the persistent volumes with these ids, beside its shape."""
    owner: str = ""
    """Among demands of one priority, owners take turns."""
    avoid: frozenset[str] = frozenset()
    """The agents with these ids are offered only if no others could hold the demand."""
    retry: bool = False
    """Tasks that have failed before are not used to try a quarantined agent."""
    duration: float | None = None
    """Each task ends within this many seconds of its start, so it can be backfilled."""
    same: str = ""
    """A gang stays within one value of this agent attribute, and so do all tasks of `job`."""
    spread: str = ""
    """Tasks go, of the values of this attribute that have room, to the one with fewest of `job`."""
    job: str = ""
    """The framework's name for the tasks that `same` and `spread` count together."""
    prefetch: bool = False
    """Its tasks may be sent to an agent ahead of time."""


@dataclass(frozen=True, slots=True)
class TaskTerms:
    """What the allocator knows of a running task, beside its resources."""

    priority: int = 0
    owner: str = ""
    duration: float | None = None
    job: str = ""
    gang_id: str = ""
    """A framework's tasks with one id, if it is not empty, are preempted or promoted together."""
    promotable: bool = False
    """A borrowed task that is promotable becomes firm when quota has room for it."""


class Scope(NamedTuple):
    """The commands of an owner, or with none everyone's. A broken GPU fails only some."""

    owner: str = ""
    accelerated: bool = False


class Workload(NamedTuple):
    """Tasks that are taken to be alike, in judging an agent on which some have failed."""

    owner: str
    shape: Quantities

    @staticmethod
    @lru_cache(maxsize=1024)
    def of(owner: str, amounts: Quantities) -> Workload:
        names = ("cpus", "mem", *accelerators.NAMES)
        return Workload(owner, Quantities({name: amounts[name] for name in names}))

    @property
    def scopes(self) -> tuple[Scope, ...]:
        everyone = Scope("", any(self.shape[name] for name in accelerators.NAMES))
        return (everyone, everyone._replace(owner=self.owner)) if self.owner else (everyone,)


class Restriction(NamedTuple):
    on_trial: bool
    """An agent on trial may be given one task, or one gang."""
    reason: str
    proven: bool = True
    passed_over: frozenset[Workload] = frozenset()
    """These may not be the trial yet, since other work would say more."""


@dataclass(frozen=True, slots=True)
class Quarantine:
    """What keeps work off an agent."""

    launches: Restriction | None = None
    commands: Mapping[Scope, Restriction] = field(default_factory=dict)
    """These do not stop a demand that fits no other agent."""


@dataclass(eq=False, slots=True)
class Grant:
    """Resources of one pool that a framework holds in a role: an offer, or a task's share.

    A pool is an agent, or an external provider under the id `provider:<name>`.
    """

    framework_id: str
    role: str
    pool_id: str
    resources: Resources
    demand_id: str | None = None
    tasks: int = 0
    """On an offer cut to a demand, how many of its tasks fit."""
    bundle: int = 0
    """Offers with the same number, if not 0, stand or fall together: a gang, or a pair."""
    paired_with: Grant | None = None
    """On an external provider's grant, the agent's grant that it goes with."""
    reclaimed: bool = False
    """Whether it is an offer of what was taken back for this framework."""
    gpu_slot: int | None = None
    """An agent's tasks that have the same slot share one GPU. Only a fraction of one has a slot."""


@dataclass(frozen=True, slots=True)
class BookedCapacity:
    """Part of one agent that is kept for a role's subtree. Others can at most borrow it."""

    role: str
    quantities: Quantities
    lendable: bool
    """Capacity that is not lendable is lent no more, and what is out is reclaimed at once."""


@dataclass(frozen=True, slots=True)
class Reclaim:
    """An offer to rescind now, or a revocable task to give notice."""

    grant: Grant
    claimant: str
    reason: str
    deadline: float


@dataclass(frozen=True, slots=True)
class RoleReport:
    role: str
    policy: RolePolicy
    guarantee: Quantities
    """The guarantee is as stated, or else the sum of the children's."""
    allocated: Quantities
    """The subtree's offers and tasks, revocable ones included."""
    consumed: Quantities
    need: Quantities
    share: float
    """The dominant share of the cluster that the subtree holds, before weights."""
    due: float
    """The share that weights alone give it among the roles that hold or want something."""
    framework_ids: tuple[str, ...]
    bursts: bool = False
    """Whether it only borrows above its guarantee: by its policy, an ancestor's or the default."""


@dataclass(frozen=True, slots=True)
class TreeReport:
    roles: tuple[RoleReport, ...]
    """Parents before their children, siblings by name."""
    total: Quantities
    required_headroom: Quantities
    available_headroom: Quantities
    shortfall: Quantities
    """By how much the guarantees exceed the cluster."""


@dataclass(frozen=True, slots=True)
class WhatIf:
    """Work that has not been declared."""

    role: str
    demand: Demand
    after: tuple[str, ...] = ()
    """The ids of earlier such demands, whose tasks must end first."""
    not_before: float = 0.0


@dataclass(frozen=True, slots=True)
class Explanation:
    """Why one demand, or a framework that declares none, is not being offered more."""

    framework_id: str
    role: str
    demand_id: str | None
    code: str
    reason: str
    remedy: str
    expected_start: float | None = None
    """When time limits say that there will be room for it, on the clock of `now`."""
    later_starts: tuple[float, ...] = ()
    """The same for its next tasks or gangs, as far as they are known."""


def own_scalars(resources: Resources) -> Quantities:
    """What can be booked: an agent's own firm, unreserved scalars."""
    if not resources.is_plain:
        resources = resources.where(lambda kind: kind == Kind(kind.name))
    return resources.scalars


def as_revocable(resources: Resources) -> Resources:
    return Resources.of(
        (kind._replace(revocable=True) if can_be_lent(kind, amount) else kind, amount)
        for kind, amount in resources.items()
    )


def can_be_lent(kind: Kind, amount: Amount) -> bool:
    return isinstance(amount, int) and not (kind.reservations or kind.volume or kind.source)
