"""What one client can see of a pool: all that is free, less what is not for it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from prorata_core.resources import Amount, Kind, Quantities, Resources
from prorata_master.allocator.placement.avoidance import is_on_offer
from prorata_master.allocator.placement.constraints import satisfies
from prorata_master.allocator.placement.quota import Promise, Quota
from prorata_master.allocator.state import earmarks
from prorata_master.allocator.state.clients import Client
from prorata_master.allocator.state.demand import Queue
from prorata_master.allocator.state.ledger import Ledger
from prorata_master.allocator.state.pools import Pool

Bar = Literal["inactive", "needs_gpu_capability", "constraints", "quarantined"]


@dataclass(eq=False, slots=True)
class Keep:
    """Room and quota that are kept for a client's queue, or for a client that declares nothing."""

    client: Client
    queue: Queue | None
    until: float
    pools: dict[Pool, Quantities] = field(default_factory=dict)
    promise: Promise | None = None


class View:
    """The cluster with some room kept for others."""

    __slots__ = ("client", "heeds_earmarks", "keeps", "ledger")

    def __init__(
        self, ledger: Ledger, client: Client, keeps: Iterable[Keep] = (), queue: Queue | None = None
    ) -> None:
        self.ledger = ledger
        self.client = client
        self.heeds_earmarks = True
        self.keeps = (
            [k for k in keeps if k.client is not client or k.queue is not queue] if keeps else []
        )

    def quota(self, after_reclaim: bool = False) -> Quota:
        promises = [keep.promise for keep in self.keeps if keep.promise] if self.keeps else ()
        return Quota(self.ledger.tree, self.client.role, promises, after_reclaim)

    def room(self, pool: Pool, free: Resources, borrowing: bool, empty: bool = False) -> Resources:
        """What it could be offered out of `free` if there were no quota."""
        if self.keeps:
            free = without_kept(free, pool, self.keeps)
        client = self.client
        if self.ledger.earmarked and self.heeds_earmarks and pool.reach is None:
            free -= earmarks.withheld(self.ledger, pool, client.role, free, borrowing, empty)
        if not free.is_plain:
            free = free.where(lambda kind: _can_take(client, kind, borrowing))
        return Resources.of(_as_loan(free)) if borrowing else free


def barred(client: Client, agent: Pool) -> Bar | None:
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


def without_kept(free: Resources, pool: Pool, keeps: Iterable[Keep]) -> Resources:
    for keep in keeps:
        if pool in keep.pools:
            free -= _open_to(keep, free).take_up_to(keep.pools[pool])
    return free


def as_revocable(resources: Resources) -> Resources:
    return Resources.of(
        (kind._replace(revocable=True) if _can_be_lent(kind, amount) else kind, amount)
        for kind, amount in resources.items()
    )


def _can_be_lent(kind: Kind, amount: Amount) -> bool:
    return isinstance(amount, int) and not (kind.reservations or kind.volume or kind.source)


def _open_to(keep: Keep, free: Resources) -> Resources:
    if free.is_plain:
        return free
    borrows = keep.queue is not None and keep.queue.demand.revocable != "never"
    return free.where(lambda kind: _can_take(keep.client, kind, borrows))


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
        if _can_be_lent(kind, amount):
            yield kind._replace(revocable=True), amount
        elif kind.revocable or kind.volume or not isinstance(amount, int):
            yield kind, amount
