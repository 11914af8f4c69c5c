"""Offers that a change of quota or of resources has overtaken. The oldest are kept."""

from prorata_core.resources import Quantities, Resources
from prorata_master.allocator.model import Grant
from prorata_master.allocator.placement.quota import Quota, within
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.entities import Allocation, Pool


def over_quota(state: ClusterState) -> list[Grant]:
    """Uncharge every offer, and find those that the usual rule would not make again."""
    tree = state.tree
    offers = [alloc for alloc in state.allocs.values() if alloc.is_offer]
    for offer in offers:
        tree.charge(offer.client.role, offer.charge, -1)
    excess = []
    for offer in offers:
        if _is_allowed(state, offer):
            tree.charge(offer.client.role, offer.charge, 1)
        else:
            excess.append(offer)
    for offer in excess:
        tree.charge(offer.client.role, offer.charge, 1)
    return [offer.grant for offer in excess]


def overdrawn(pool: Pool) -> list[Grant]:
    left = pool.total - Resources.sum(alloc.drawn for alloc in pool.allocs if not alloc.is_offer)
    excess = []
    for offer in (alloc for alloc in pool.allocs if alloc.is_offer):
        if offer.drawn <= left and all(kind in pool.total for kind in offer.charge.shared):
            left -= offer.drawn
        else:
            excess.append(offer.grant)
    return excess


def _is_allowed(state: ClusterState, offer: Allocation) -> bool:
    quota = Quota(state.tree, offer.client.role)
    firm = offer.charge.firm
    counted = (Quantities(firm) + Quantities(offer.charge.revocable)).milli
    return within(firm, quota.allowance(firm, borrowing=False)) and within(
        counted, quota.allowance(counted, borrowing=True)
    )
