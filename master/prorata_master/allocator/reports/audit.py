"""Recomputes every derived total from the grants, the slow and obvious way."""

import math
from collections import Counter

from prorata_core.resources import Quantities, Resources
from prorata_core.roles import is_within
from prorata_master.allocator.state.amounts import Tally, add, charge_for
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.entities import Allocation, Client, Pool, Role
from prorata_master.allocator.state.fair_order import Share


def audit(state: ClusterState) -> None:
    assert not state.unsettled_cycles, "a cycle hit its cap of rounds"
    state.order.refresh()
    allocs = [*state.allocs.values()]
    for alloc in allocs:
        assert alloc.charge == charge_for(alloc.grant.resources), alloc.grant
        assert state.clients.find(alloc.grant.framework_id, alloc.grant.role) is alloc.client
    assert {e for e in allocs if e.charge.revocable} <= set(state.revocable) <= set(allocs)
    assert set(state.preempting) <= set(allocs)
    ends = {a: a.started + a.terms.duration for a in allocs if a.terms.duration}
    assert {alloc: end for end, alloc in state.timed_tasks} == ends
    _audit_pools(state, allocs)
    _audit_indexes(state)

    everything = Resources.sum(pool.total for pool in state.pools.by_id.values())
    totals = [pool.total for pool in state.pools.by_id.values()]
    assert state.order.total == Quantities.sum(total.scalars for total in totals).milli
    reserved = [total.where(lambda k: k.reservations and not k.revocable) for total in totals]
    reserved = [some for some in reserved if some]
    assert Quantities(state.tree.capacity) == Quantities(
        charge_for(everything.where(lambda kind: not kind.size)).firm
    ) + Quantities.sum(
        [some.scalars for some in reserved]
        + [Quantities(charge_for(t.where(lambda kind: kind.size)).firm) for t in totals]
    )
    _audit_role(state.tree.root, allocs, reserved)
    assert set(state.tree.under_guarantee) == {
        role for role in state.tree.by_name.values() if role.unmet
    }


def _audit_pools(state: ClusterState, allocs: list[Allocation]) -> None:
    pools = state.pools.by_id.values()
    assert {alloc for pool in pools for alloc in pool.allocs} == set(allocs)
    for pool in pools:
        free = pool.total
        for alloc in pool.allocs:
            free -= alloc.drawn
        assert pool.free == free, f"{pool.id}: {pool.free} is not {free}"
        assert not pool.slots_without(pool.allocs), f"{pool.id} shares GPUs that nobody holds"


def _audit_indexes(state: ClusterState) -> None:
    """The free index is read as it stands, since refreshing it could reorder equal agents."""
    index = state.pools.index
    for agent in state.pools.agents():
        if agent not in index.stale:
            vacancy = index.vacancy_of.get(agent)
            free = agent.free.quantities.milli if agent.active else {}
            assert (vacancy.free if vacancy else {}) == free, f"{agent.id} is indexed wrongly"
    kept = {(pool, aside) for aside in state.set_asides for pool in aside.pools}
    assert kept == {(pool, aside) for pool, some in state.set_asides.on.items() for aside in some}


def _audit_role(role: Role, allocs: list[Allocation], reserved: list[Resources]) -> Quantities:
    """`allocs` are those of the subtree. Returns its need."""
    reservations = Quantities.sum(
        some.where(lambda kind: is_within(kind.role or "", role.name)).scalars for some in reserved
    )
    consumed = reservations + Quantities.sum(Quantities(e.charge.firm) for e in allocs)
    assert role.sum_consumed() == consumed.milli, f"{role.name} consumes {consumed}"
    is_kept = role in role.quota_ancestors or (role.child_guarantees and not role.parent)
    assert role.consumed == (consumed.milli if is_kept else {})
    assert role.borrowed == Quantities.sum(Quantities(e.charge.revocable) for e in allocs).milli

    below: dict[Role, list[Allocation]] = {node: [] for node in (role, *role.children.values())}
    for alloc in allocs:
        path = alloc.client.role.path
        below[path[max(path.index(role) - 1, 0)]].append(alloc)
    children = role.children.values()
    need = Quantities.sum(_audit_role(child, below[child], reserved) for child in children)
    need |= Quantities(role.guarantee) - consumed
    assert role.need == need.milli, f"{role.name} needs {need}: {role.need}"
    assert (
        role.child_guarantees
        == Quantities.sum(Quantities(child.guarantee) for child in children).milli
    )

    if role.parent:
        _audit_share(role.share, [each for each in allocs if role in each.client.counts_in.path])
        _audit_share(role.own, [each for each in allocs if each.client.counts_in is role])
    for client in role.clients.values():
        _audit_client(client, [alloc for alloc in below[role] if alloc.client is client])
    return need


def _audit_client(client: Client, allocs: list[Allocation]) -> None:
    assert set(client.allocs) == set(allocs)
    _audit_share(client.share, allocs)
    assert client.counts_in.own in (client.branch, client.branch.parent)
    owned: dict[str, Tally] = {}
    placed: Counter[tuple[str, Pool]] = Counter()
    for alloc in allocs:
        if alloc.terms.owner and alloc.charge.exclusive:
            add(owned.setdefault(alloc.terms.owner, {}), alloc.charge.exclusive)
        if alloc.terms.job and alloc.pool.is_agent:
            placed[alloc.terms.job, alloc.pool] += alloc.grant.tasks if alloc.is_offer else 1
    assert owned == {name: owner.held for name, owner in client.owners.items() if owner.held}
    assert placed == {(job, a): n for job, some in client.jobs.items() for a, n in some.items()}
    offered: Counter[str | None] = Counter()
    for alloc in allocs:
        offered[alloc.grant.demand_id] += alloc.grant.tasks * alloc.covers_demand
    for demand_id, pending in client.backlog.by_id.items():
        left = max(pending.count - offered[demand_id], 0)
        assert pending.group.missing(pending) == left - left % pending.demand.gang


def _audit_share(share: Share[Client], allocs: list[Allocation]) -> None:
    volumes = {(alloc.pool, kind) for alloc in allocs for kind in alloc.charge.shared}
    held = Quantities.sum(
        [Quantities(alloc.charge.exclusive) for alloc in allocs]
        + [Quantities({kind.name: kind.size}) for _, kind in volumes]
    )
    assert share.allocated == held.milli, f"{share.allocated} is not {held}"
    assert share.entry in share.line
    assert share.ready == sorted(share.ready)
    for _, _, child in share.ready if share.rescales else ():
        least = -math.inf if child.discount else child.step / child.weight
        assert share.least_step <= least + 1e-12
