"""Which offers may be used by several tasks in turn."""

from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.entities import Allocation
from prorata_master.allocator.state.gpu_slots import GPUS, is_fraction


def most_followers(state: ClusterState, offer: Allocation) -> int:
    """For each task that the offer has room for. Call it after the cycle that made the offer."""
    grant, client, pool = offer.grant, offer.client, offer.pool
    pending = client.backlog.by_id.get(grant.demand_id or "")
    if pending is None or pending.demand.retry or grant.bundle:
        return 0
    resources = grant.resources
    if not resources.is_plain or resources.scalars != resources.quantities:
        return 0
    if is_fraction(pending.group.shape.get(GPUS, 0)) or pool.bookings or pool.quarantine:
        return 0
    # What was fitted into a gap before another's start was fitted for the length of one task.
    asides = [*state.set_asides.on.get(pool, ())]
    for role in client.role.quota_ancestors:
        asides += state.set_asides.under.get(role, ())
    if any(aside.group is not pending.group for aside in asides):
        return 0
    # Only tasks that found no room elsewhere follow, and the last are shared among all slots.
    return pending.group.missing(pending) // (len(client.allocs) - 1 + grant.tasks)
