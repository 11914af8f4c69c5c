"""What one client can see of a pool: all that is free, less what is not for it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

from prorata_core.resources import Amount, Kind, Quantities, Resources
from prorata_master.allocator.model import can_be_lent
from prorata_master.allocator.placement.avoidance import is_on_offer
from prorata_master.allocator.placement.constraints import satisfies
from prorata_master.allocator.placement.quota import Quota
from prorata_master.allocator.state import booked
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.demand import DemandGroup
from prorata_master.allocator.state.entities import Client, Pool, Role, modes
from prorata_master.allocator.state.gpu_slots import GPUS, Slots, is_fraction, usable_gpus
from prorata_master.allocator.state.set_asides import Rank, SetAside

Exclusion = Literal[
    "inactive", "needs_gpu_capability", "constraints", "no_isolation", "quarantined"
]


class Availability:
    """The cluster as one demand sees it: with some room and quota set aside for others."""

    __slots__ = (
        "client", "duration", "group", "heeds_bookings", "kept_for", "priority", "rank", "state",
        "turned_away",
    )  # fmt: skip

    def __init__(
        self,
        state: ClusterState,
        client: Client,
        group: DemandGroup | None = None,
        rank: Rank = Rank.UNBOUND,
        priority: int = 0,
        duration: float | None = None,
    ) -> None:
        self.state = state
        self.client = client
        self.group = group
        self.rank = rank
        self.priority = priority
        self.duration = duration
        self.heeds_bookings = True
        self.turned_away: dict[SetAside, None] = {}  # These have kept something from the demand.
        self.kept_for: tuple[Role, ...] = ()  # So have the guarantees of these.

    def is_bound_by(self, aside: SetAside) -> bool:
        if aside.rank < self.rank or (aside.client is self.client and aside.group is self.group):
            return False
        if aside.rank is Rank.CLAIM:
            return True
        if self.duration and self.duration <= self._window(aside):
            return False
        if not self.duration and aside.start is not None and aside.start > self.state.horizon:
            return False
        if aside.client is self.client:
            return self.priority <= aside.priority
        yields = aside.yields_to(self.client, self.duration, self.state.usage)
        return not (yields and self.state.order.precedes(self.client.share, aside.client.share))

    def backfill_seconds(self) -> float:
        """The longest duration that would have passed any set-aside that turned the demand away."""
        return max(map(self._window, self.turned_away), default=0.0)

    def on_quota(self) -> list[SetAside]:
        """The set-asides that bind the demand's quota."""
        under, role = self.state.set_asides.under, self.client.role
        roles = (*role.quota_ancestors, self.state.tree.root)
        asides = dict.fromkeys(aside for role in roles for aside in under.get(role, ()))
        return [*filter(self.is_bound_by, asides)]

    def quota(self, after_reclaim: bool = False) -> Quota:
        holds = []
        for aside in self.on_quota() if self.state.set_asides.under else ():
            assert aside.quota_hold is not None
            holds.append(aside.quota_hold)
            self.turned_away[aside] = None
        return Quota(self.state.tree, self.client.role, holds, after_reclaim)

    def available(
        self, pool: Pool, free: Resources, borrowing: bool, empty: bool = False
    ) -> Resources:
        """What the client could be offered out of `free` if there were no quota."""
        if pool in self.state.set_asides.on and not empty:
            free = self._without_set_asides(pool, free)
        client = self.client
        if self.state.booked_by_role and self.heeds_bookings and pool.is_agent:
            free -= booked.withheld(self.state, pool, client.role, free, borrowing, empty)
        if not free.is_plain:
            free = free.where(lambda kind: _can_take(client, kind, borrowing))
        return Resources.of(_as_loan(free)) if borrowing else free

    def heeds_guaranteed_room(self) -> bool:
        """It binds no task that a guarantee covers, and none that would leave a GPU idle."""
        group = self.group
        if group is None or self.rank > Rank.GUARANTEE or group.accelerator or group.demand.same:
            return False
        owed = Quota(self.state.tree, self.client.role).unmet_guarantee("cpus")
        return not 0 < group.shape.get("cpus", 0) * group.demand.gang <= owed

    def without_guaranteed_room(self, agent: Pool, free: Resources, empty: bool) -> Resources:
        """What is lent on the agent counts toward the room, since a guarantee takes it back."""
        pieces = self.state.guaranteed_room.kept_from(self.client.role, agent)
        self.kept_for += tuple(role for role in pieces if role not in self.kept_for)
        loans = (a.charge.revocable for a in agent.allocs if a.charge.revocable and not empty)
        kept = Quantities.sum(pieces.values()) - Quantities.sum(map(Quantities, loans))
        unreserved = free if free.is_plain else free.where(lambda kind: not kind.reservations)
        return free - unreserved.take_up_to(kept)

    def _without_set_asides(self, pool: Pool, free: Resources) -> Resources:
        own_rank = 0
        for aside in self.state.set_asides.on[pool]:
            if aside.client is self.client and aside.group is self.group:
                own_rank = max(own_rank, aside.rank)
            # A hold is not bound by younger ones on its agent, so holds cannot deadlock.
            elif (aside.rank > own_rank or aside.rank is Rank.CLAIM) and self.is_bound_by(aside):
                free -= _open_to(aside, free).take_up_to(self._needed_now(aside, pool))
                self.turned_away[aside] = None
        return free

    def _needed_now(self, aside: SetAside, pool: Pool) -> Quantities:
        """A reservation keeps only what the tasks that end before its start will not free."""
        if aside.start is None:
            return aside.pools[pool]
        ending = (alloc for alloc in pool.allocs if self.state.end_of(alloc) <= aside.start)
        if aside.grows:
            ending = (alloc for alloc in ending if not self.state.usage.is_short(alloc.client))
        return aside.pools[pool] - Quantities.sum(alloc.drawn.quantities for alloc in ending)

    def _window(self, aside: SetAside) -> float:
        """How long a task may run inside a set-aside. An unknown start is not imminent."""
        if aside.start is not None:
            return aside.start - self.state.now
        return self.state.policy.hold_seconds if aside.is_open_ended else 0.0


def exclusion(
    state: ClusterState, client: Client, agent: Pool, owner: str = ""
) -> Exclusion | None:
    """`owner` is the principal for whom the client launches, if not its own."""
    if not agent.active:
        return "inactive"
    if agent.has_gpus and not client.subscription.takes_gpus:
        return "needs_gpu_capability"
    if client.constraints and not satisfies(agent, client.constraints):
        return "constraints"
    if agent.operators_only:
        principals = state.clients.principals
        if not principals.names.isdisjoint(
            (owner, principals.of_framework.get(client.framework_id))
        ):
            return "no_isolation"
    launches = agent.quarantine and agent.quarantine.launches
    if launches and (not launches.on_trial or is_on_offer(agent)):
        return "quarantined"
    return None


def on_devices(available: Resources, slots: Slots, each: int) -> Resources:
    """Leave out the parts of GPUs that are of no use to tasks that need `each` thousandths."""
    if not slots and not is_fraction(each):
        return available
    free = available.scalars[GPUS]
    return available - available.take_up_to(
        Quantities({GPUS: free - usable_gpus(slots, free, each)})
    )


def _open_to(aside: SetAside, free: Resources) -> Resources:
    if free.is_plain:
        return free
    borrows = aside.group is not None and True in modes(aside.client, aside.group)
    return free.where(lambda kind: _can_take(aside.client, kind, borrows))


def _can_take(client: Client, kind: Kind, borrowing: bool) -> bool:
    takes = client.subscription
    return (
        kind.is_open_to(client.role.name)
        and (borrowing or not kind.revocable)
        and (takes.takes_shared or not kind.shared)
        and (takes.takes_refined or len(kind.reservations) < 2)
    )


def _as_loan(free: Resources) -> Iterable[tuple[Kind, Amount]]:
    """Scalars are lent. Ports and volumes go with a borrowed task as they are."""
    for kind, amount in free.items():
        if can_be_lent(kind, amount):
            yield kind._replace(revocable=True), amount
        elif kind.revocable or kind.volume or not isinstance(amount, int):
            yield kind, amount
