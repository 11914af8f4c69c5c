"""What one client can see of a pool: all that is free, less what is not for it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from prorata_core.resources import Amount, Kind, Quantities, Resources
from prorata_master.allocator.model import can_be_lent
from prorata_master.allocator.placement.avoidance import is_on_offer
from prorata_master.allocator.placement.constraints import satisfies
from prorata_master.allocator.placement.quota import Quota, QuotaHold
from prorata_master.allocator.state import booked
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.demand import DemandGroup
from prorata_master.allocator.state.entities import Client, Pool
from prorata_master.allocator.state.gpu_slots import GPUS, Slots, is_fraction, usable_gpus

Exclusion = Literal["inactive", "needs_gpu_capability", "constraints", "quarantined"]


@dataclass(eq=False, slots=True)
class SetAside:
    """Room and quota that are kept for a client's group, or for a client that declares nothing."""

    client: Client
    group: DemandGroup | None
    until: float
    pools: dict[Pool, Quantities] = field(default_factory=dict)
    quota_hold: QuotaHold | None = None


class Availability:
    """The cluster with some room kept for others."""

    __slots__ = ("client", "heeds_bookings", "set_asides", "state")

    def __init__(
        self,
        state: ClusterState,
        client: Client,
        set_asides: Iterable[SetAside] = (),
        group: DemandGroup | None = None,
    ) -> None:
        self.state = state
        self.client = client
        self.heeds_bookings = True
        self.set_asides = (
            [k for k in set_asides if k.client is not client or k.group is not group]
            if set_asides
            else []
        )

    def quota(self, after_reclaim: bool = False) -> Quota:
        quota_holds = (
            [aside.quota_hold for aside in self.set_asides if aside.quota_hold]
            if self.set_asides
            else ()
        )
        return Quota(self.state.tree, self.client.role, quota_holds, after_reclaim)

    def available(
        self, pool: Pool, free: Resources, borrowing: bool, empty: bool = False
    ) -> Resources:
        """What the client could be offered out of `free` if there were no quota."""
        if self.set_asides:
            free = without_set_asides(free, pool, self.set_asides)
        client = self.client
        if self.state.booked_by_role and self.heeds_bookings and pool.is_agent:
            free -= booked.withheld(self.state, pool, client.role, free, borrowing, empty)
        if not free.is_plain:
            free = free.where(lambda kind: _can_take(client, kind, borrowing))
        return Resources.of(_as_loan(free)) if borrowing else free


def exclusion(client: Client, agent: Pool) -> Exclusion | None:
    if not agent.active:
        return "inactive"
    if agent.has_gpus and not client.subscription.takes_gpus:
        return "needs_gpu_capability"
    if client.constraints and not satisfies(agent, client.constraints):
        return "constraints"
    launches = agent.quarantine and agent.quarantine.launches
    if launches and (not launches.on_trial or is_on_offer(agent)):
        return "quarantined"
    return None


def without_set_asides(free: Resources, pool: Pool, set_asides: Iterable[SetAside]) -> Resources:
    for aside in set_asides:
        if pool in aside.pools:
            free -= _open_to(aside, free).take_up_to(aside.pools[pool])
    return free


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
    borrows = aside.group is not None and aside.group.demand.revocable != "never"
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
