"""The four records that refer to one another: roles, clients, pools and allocations."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from prorata_core.access import OPERATORS_ONLY_LABEL
from prorata_core.resources import Amount, Kind, Quantities, Resources
from prorata_master.allocator.model import (
    BookedCapacity,
    Constraints,
    Grant,
    Quarantine,
    RolePolicy,
    Subscription,
    TaskTerms,
)
from prorata_master.allocator.state.amounts import Amounts, Charge, Tally, add, charge_for
from prorata_master.allocator.state.demand import Backlog, DemandGroup, PendingDemand
from prorata_master.allocator.state.fair_order import FairOrder, Share
from prorata_master.allocator.state.gpu_slots import choose_slot

DEFAULT_POLICY = RolePolicy()
UNSUBSCRIBED = Subscription(frozenset())
EMPTY = Resources()
NO_TERMS = TaskTerms()


class Role:
    """Every tally but `consumed_here` covers the subtree.

    need = max(guarantee - consumed, the children's need, 0), which is kept as the children's need
    plus `unmet`: the part of this role's guarantee that is open to anyone below it.
    """

    __slots__ = (
        "borrowed", "burst_ancestors", "child_guarantees", "children", "clients", "consumed",
        "consumed_here", "name", "need", "own", "parent", "path", "policy", "quota_ancestors",
        "reserved", "share", "unmet",
    )  # fmt: skip

    def __init__(
        self, name: str, parent: Role | None, share: Share[Client], own: Share[Client]
    ) -> None:
        self.name = name
        self.parent = parent
        self.children: dict[str, Role] = {}
        self.clients: dict[str, Client] = {}
        self.share = share
        self.own = own
        self.policy = DEFAULT_POLICY
        # `path` runs from this role to the root. Quota ancestors have a quota or burst revocably.
        self.path: tuple[Role, ...] = (self, *parent.path) if parent else (self,)
        self.quota_ancestors: tuple[Role, ...] = ()
        self.burst_ancestors: tuple[Role, ...] = ()  # Their guarantees bound its firm work.
        self.consumed_here: Tally = {}
        self.consumed: Tally = {}  # This is kept only where quota reads it.
        self.borrowed: Tally = {}
        self.need: Tally = {}
        self.unmet: Tally = {}
        self.child_guarantees: Tally = {}
        self.reserved = 0  # This counts the kinds that pools reserve to this very role.

    @property
    def guarantee(self) -> Amounts:
        """The stated guarantee, and for other resources the sum of the children's."""
        return {**self.child_guarantees, **self.policy.guarantee.milli}

    @property
    def bursts(self) -> bool:
        """Whether the role only borrows above its guarantee."""
        return bool(self.burst_ancestors)

    @property
    def min_run_seconds(self) -> float:
        stated = (role.policy.min_run_seconds for role in self.path)
        return next((seconds for seconds in stated if seconds is not None), 0.0)

    def sum_consumed(self) -> Tally:
        total: Tally = {}
        roles = [self]
        for role in roles:
            if role.consumed_here:
                add(total, role.consumed_here)
            if role.children:
                roles += role.children.values()
        return total

    def subtree(self) -> Iterator[Role]:
        """The role and its descendants, parents first and siblings by name."""
        yield self
        for name in sorted(self.children):
            yield from self.children[name].subtree()


class Need(NamedTuple):
    """What a quick test has to know of a waiting group."""

    shape: Quantities
    borrows: bool
    timed: bool


@dataclass(slots=True)
class Owner:
    """What one owner's tasks hold within a client, and when it was last made an offer."""

    held: Tally = field(default_factory=dict)
    served: int = 0


class Client:
    __slots__ = (
        "active", "allocs", "backlog", "constraints", "counts_in", "declares", "framework_id",
        "heads", "jobs", "longest_run_seconds", "minimums", "needs", "owners", "owners_nodes",
        "parked_at", "reclaims", "role", "searched", "share", "subscription", "suppressed",
    )  # fmt: skip

    def __init__(
        self, framework_id: str, role: Role, order: FairOrder[Client], backlog: Backlog
    ) -> None:
        self.framework_id = framework_id
        self.role = role
        self.share = order.add(role.own, self)
        self.counts_in = role  # Its share lies under this role's `own`. See `principals.py`.
        # If it works for several principals, these nodes have what each holds beside it.
        self.owners_nodes: Mapping[str, Share[Client]] = {}
        self.subscription = UNSUBSCRIBED
        self.constraints: Constraints = ()
        self.minimums: tuple[Quantities, ...] = ()
        self.suppressed = True
        self.declares = False
        self.backlog = backlog
        self.heads: Sequence[PendingDemand] = []
        self.searched: set[DemandGroup] = set()  # These groups fit nothing that is free.
        self.allocs: dict[Allocation, None] = {}
        self.needs: dict[DemandGroup, Need] = {}
        self.owners: dict[str, Owner] = {}
        self.jobs: dict[str, dict[Pool, int]] = {}  # Each job has this many tasks on each agent.
        self.longest_run_seconds = 0.0
        self.parked_at: Role | None = None  # This role's limit rules out every offer.
        self.active = False  # An active client is in the fair order.
        self.reclaims = True  # It stops when the client declines what was reclaimed for it.

    @property
    def branch(self) -> Share[Client]:
        """The node of its principal, or else that of its role's own frameworks."""
        assert self.share.parent
        return self.share.parent

    def subscribe(self, subscription: Subscription, minimums: tuple[Quantities, ...]) -> bool:
        """Returns whether anything has changed for this role."""
        role, before = self.role.name, self._terms()
        self.subscription = subscription
        self.suppressed = role in subscription.suppressed
        self.constraints = subscription.constraints.get(role, ())
        self.minimums = subscription.min_allocatable.get(role, minimums)
        return self._terms() != before

    def _terms(self) -> tuple[object, ...]:
        takes = self.subscription
        return (
            takes is UNSUBSCRIBED, self.suppressed, self.constraints, self.minimums,
            takes.takes_gpus, takes.takes_revocable, takes.takes_shared, takes.takes_refined,
            takes.takes_external,
        )  # fmt: skip


class Pool:
    __slots__ = (
        "_undo", "active", "allocs", "attributes", "bookings", "charge", "free", "gpu_slots",
        "has_gpus", "hostname", "id", "is_agent", "known_bookable", "operators_only", "overdrawn",
        "quarantine", "reach", "revision", "total",
    )  # fmt: skip

    def __init__(
        self, pool_id: str, hostname: str, attributes: Mapping[str, str], external: bool = False
    ) -> None:
        self.id = pool_id
        self.hostname = hostname
        self.attributes = attributes
        self.is_agent = not external
        self.operators_only = OPERATORS_ONLY_LABEL in attributes
        self.reach: dict[str, None] = {}  # These agents, by id, reach an external provider.
        self.active = True
        self.revision = 0  # The cluster had it when its total, grants or bookings last changed.
        self.quarantine: Quarantine | None = None
        self.total = self.free = EMPTY
        self.charge = charge_for(EMPTY)  # This is the charge for all of `total`.
        self.has_gpus = False
        self.gpu_slots: dict[int, int] = {}
        self.overdrawn = False  # An overdrawn pool has less than is held.
        self.allocs: dict[Allocation, None] = {}
        self.bookings: Sequence[BookedCapacity] = ()
        self.known_bookable: tuple[int, Quantities] | None = None  # See `booked.bookable`.
        # What was released last is mostly drawn again, so this keeps it and `free` before it.
        self._undo: tuple[Resources, Resources] | None = None

    def label(self, name: str) -> str | None:
        """An attribute. Every agent has `hostname`."""
        return self.attributes.get(name, self.hostname if name == "hostname" else None)

    def source_of(self, resources: Resources) -> Resources:
        """What holding `resources` takes out of `free`.

        Revocable resources come from the extra ones first, and then are ordinary ones, lent.
        """
        if resources.is_plain:
            return resources
        drawn: list[tuple[Kind, Amount]] = []
        for kind, amount in resources.items():
            if kind.revocable:
                asked = Resources({kind: amount})
                lent = asked - self.free
                drawn += (asked - lent).items()
                drawn += lent.relabel(lambda kind: kind._replace(revocable=False)).items()
            elif not kind.shared:
                drawn.append((kind, amount))
        return Resources.of(drawn)

    def draw(self, drawn: Resources, left: Resources | None = None) -> None:
        """The caller may know what will be `left`."""
        if drawn is self.free:
            self.free = EMPTY
        elif left is not None:
            self.free = left
        elif (undo := self._undo) and undo[0] == drawn:
            self.free = undo[1]
        else:
            self.overdrawn = self.overdrawn or not drawn <= self.free
            self.free -= drawn
        self._undo = None

    def restore(self, drawn: Resources) -> None:
        """Give back what an allocation drew, once it has been removed."""
        if self.overdrawn:
            self.recount()
        else:
            self._undo = (drawn, self.free)
            self.free = self.free + drawn if self.allocs else self.total

    def share_gpu(self, alloc: Allocation, amount: int, slot: int | None = None) -> int:
        """Put one of an allocation's tasks on a shared GPU, and return its slot."""
        slot = choose_slot(self.gpu_slots, amount) if slot is None else slot
        self.gpu_slots[slot] = self.gpu_slots.get(slot, 0) + amount
        alloc.gpu_shares += ((slot, amount),)
        return slot

    def slots_without(self, leaving: Iterable[Allocation]) -> dict[int, int]:
        slots = dict(self.gpu_slots)
        for alloc in leaving:
            for slot, amount in alloc.gpu_shares:
                if left := slots.pop(slot) - amount:
                    slots[slot] = left
        return slots

    def recount(self) -> None:
        self.free, self.overdrawn, self._undo = self.total, False, None
        for alloc in self.allocs:
            self.draw(alloc.drawn)


@dataclass(eq=False, slots=True)
class Allocation:
    grant: Grant
    client: Client
    pool: Pool
    drawn: Resources
    """The allocation takes this out of the pool's free resources."""
    charge: Charge
    is_offer: bool
    started: float = 0.0
    terms: TaskTerms = NO_TERMS
    gpu_shares: tuple[tuple[int, int], ...] = ()
    """Each task that has a fraction of a GPU has a slot and an amount here."""

    @property
    def covers_demand(self) -> bool:
        return self.is_offer and bool(self.grant.tasks) and self.grant.paired_with is None


def modes(client: Client, group: DemandGroup) -> tuple[bool, ...]:
    """The modes in which the group may be placed, best first. True is borrowed."""
    revocable = group.demand.revocable
    if revocable == "by_role" and not client.role.bursts:
        return (False,)
    firm = () if revocable == "only" else (False,)
    return (*firm, True) if revocable != "never" and client.subscription.takes_revocable else firm
