"""A client is parked, out of the fair order, while limits rule out every offer from every pool."""

from __future__ import annotations

from prorata_master.allocator.placement.quota import Quota
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.entities import Client, Role


def park_if_at_limit(state: ClusterState, client: Client) -> bool:
    """Returns whether the client is parked."""
    if not client.role.quota_ancestors:
        return False
    if not client.parked_at and (role := _limiting_role(state, client)):
        state.clients.park(client, role)
    return client.parked_at is not None


def unpark(state: ClusterState) -> None:
    """Wake the parked clients whose limits have room now.

    Mostly the task that an offer became has used up the quota that the offer gave back.
    """
    clients = state.clients
    for client in clients.loosened:
        if client.parked_at and _limiting_role(state, client) is client.parked_at:
            clients.wait_for_quota(client)
        else:
            clients.wake(client)
    clients.loosened.clear()
    clients.settle_changed()


def _limiting_role(state: ClusterState, client: Client) -> Role | None:
    """The lowest role whose limit, with those below it, rules out all that the client wants."""
    role = client.role
    if client.declares:
        needs = [pending.group.shape for pending in client.heads]
    elif client.minimums and not state.pools.with_providers:
        needs = [minimum.milli for minimum in client.minimums]
    else:
        return None
    quota, spent = Quota(state.tree, role), set()
    for node in role.quota_ancestors:
        for name in node.policy.limit:
            if quota.lendable(node, name) <= 0:
                spent.add(name)
        if spent and not any(map(spent.isdisjoint, needs)):
            has_reservations = state.pools.with_reservations and any(n.reserved for n in role.path)
            return None if has_reservations else node
    return None
