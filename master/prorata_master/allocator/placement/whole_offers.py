"""Offers for a framework that declares no demand: all of a pool that it may have."""

from collections.abc import Collection
from typing import Literal

from prorata_core.resources import Amount, Kind, Quantities, Resources
from prorata_core.units import MILLI
from prorata_master.allocator.placement.availability import (
    Availability,
    Exclusion,
    exclusion,
    on_devices,
)
from prorata_master.allocator.state.amounts import Amounts, add, charge_for
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.entities import Client, Pool

Refusal = (
    Exclusion
    | Literal["needs_external_capability", "no_room", "too_small", "filtered", "guarantee_met"]
)


def whole_offer(
    view: Availability, pool: Pool, guarantees_only: bool = False, spent: Collection[Kind] = ()
) -> Resources | Refusal:
    """`spent` are shared volumes that have been offered already in this cycle."""
    state, client = view.state, view.client
    if excluded := exclusion(state, client, pool) if pool.is_agent else _out_of_reach(view, pool):
        return excluded
    free = pool.free.where(lambda kind: kind not in spent) if spent else pool.free
    if pool.gpu_slots:
        free = on_devices(free, pool.gpu_slots, MILLI)
    offer = view.available(pool, free, borrowing=False)
    if client.role.quota_ancestors or state.tree.root.need:
        offer = _within_quota(view, offer)
        if guarantees_only and not any(map(view.quota().unmet_guarantee, charge_for(offer).firm)):
            return "guarantee_met"
    if client.subscription.takes_revocable:
        offer += _loan(view, pool, free, offer, extra_only=guarantees_only)
    if not offer:
        return "no_room"
    if client.minimums or not offer.is_plain:
        offer = _worth_sending(view, offer)
        if not offer:
            return "too_small"
    return "filtered" if state.filters.blocking(client, pool, offer) else offer


def is_offered_as_it_is(state: ClusterState, client: Client, pool: Pool) -> bool:
    """A quick test that `whole_offer` would cut nothing from what is free, as is most often so."""
    return (
        not (client.role.quota_ancestors or state.tree.root.need or state.booked_by_role)
        and pool.is_agent
        and pool.free.is_plain
        and not (pool.gpu_slots or pool in state.set_asides.on or exclusion(state, client, pool))
        and is_large_enough(pool.free, client.minimums)
    )


def _out_of_reach(view: Availability, external: Pool) -> Refusal | None:
    if not view.client.subscription.takes_external:
        return "needs_external_capability"
    agents = view.state.pools.reaching(external)
    if not external.active or all(exclusion(view.state, view.client, agent) for agent in agents):
        return "inactive"
    return None


def _within_quota(view: Availability, available: Resources) -> Resources:
    firm = charge_for(available).firm
    allowance = view.quota().allowance(firm, borrowing=False)
    if all(firm[name] <= most for name, most in allowance.items()):
        return available
    view.state.clients.wait_for_quota(view.client)
    return _chop(available, allowance)


def _loan(
    view: Availability, pool: Pool, free: Resources, firm: Resources, extra_only: bool
) -> Resources:
    """What the client may borrow beside `firm`."""
    rest = free.where(lambda kind: kind.revocable) if extra_only else free - firm
    loan = view.available(pool, rest, borrowing=True).where(lambda kind: kind.revocable)
    allowance = view.quota().allowance(loan.scalars.milli, borrowing=True)
    if not allowance:
        return loan
    add(taken := dict(allowance), charge_for(firm).firm, -1)
    chopped = _chop(loan, {name: max(taken.get(name, 0), 0) for name in allowance})
    if chopped != loan:
        view.state.clients.wait_for_quota(view.client)
    return chopped


def _chop(resources: Resources, allowance: Amounts) -> Resources:
    """Cut down the scalars that quota counts. What cannot be split goes whole or not at all."""
    left = dict(allowance)
    kept: dict[Kind, Amount] = {}
    for kind, amount in resources.items():
        counted = kind.name in left and (kind.revocable or not (kind.reservations or kind.shared))
        if counted and isinstance(amount, int):
            if amount > left[kind.name]:
                amount = 0 if kind.size else left[kind.name]
            left[kind.name] -= amount
        kept[kind] = amount
    return Resources(kept)


def _worth_sending(view: Availability, offer: Resources) -> Resources:
    """The agent's own resources and those of each provider are each judged by their own minimum."""
    if offer.is_plain:
        return offer if is_large_enough(offer, view.client.minimums) else Resources()
    for provider in {kind.provider for kind in offer}:
        part = Resources({k: amount for k, amount in offer.items() if k.provider == provider})
        if provider:
            unit = view.state.pools.smallest_units.get(provider, Quantities())
            offer -= Resources(
                {
                    k: a
                    for k, a in part.items()
                    if part.quantities[k.name] < unit[k.name] and not k.size
                }
            )
        elif not is_large_enough(part, view.client.minimums):
            offer -= part
    return offer


def is_large_enough(offer: Resources, minimums: tuple[Quantities, ...]) -> bool:
    for minimum in minimums:
        if minimum <= offer.scalars or minimum <= offer.quantities:
            return True
    return bool(offer) and not minimums
