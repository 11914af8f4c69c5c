"""Recomputes every derived total from the grants, the slow and obvious way."""

import math
from collections import Counter

from prorata_core.resources import Quantities, Resources
from prorata_core.roles import is_within
from prorata_master.allocator.state.amounts import charge_for
from prorata_master.allocator.state.clients import Client
from prorata_master.allocator.state.fair_order import Share
from prorata_master.allocator.state.ledger import Entry, Ledger
from prorata_master.allocator.state.role_tree import Role


def audit(ledger: Ledger) -> None:
    ledger.order.refresh()
    entries = [*ledger.entries.values()]
    for entry in entries:
        assert entry.charge == charge_for(entry.grant.resources), entry.grant
        assert ledger.clients.find(entry.grant.framework_id, entry.grant.role) is entry.client
    assert {e for e in entries if e.charge.revocable} <= set(ledger.loans) <= set(entries)
    assert set(ledger.noticed) <= set(entries)
    _audit_pools(ledger, entries)

    everything = Resources.sum(pool.total for pool in ledger.pools.by_id.values())
    totals = [pool.total for pool in ledger.pools.by_id.values()]
    assert ledger.order.total == Quantities.sum(total.scalars for total in totals).milli
    reserved = [total.where(lambda k: k.reservations and not k.revocable) for total in totals]
    reserved = [some for some in reserved if some]
    assert Quantities(ledger.tree.capacity) == Quantities(
        charge_for(everything.where(lambda kind: not kind.size)).firm
    ) + Quantities.sum(
        [some.scalars for some in reserved]
        + [Quantities(charge_for(t.where(lambda kind: kind.size)).firm) for t in totals]
    )
    _audit_role(ledger.tree.root, entries, reserved)
    assert set(ledger.tree.owed) == {role for role in ledger.tree.by_name.values() if role.unmet}


def _audit_pools(ledger: Ledger, entries: list[Entry]) -> None:
    pools = ledger.pools.by_id.values()
    assert {entry for pool in pools for entry in pool.entries} == set(entries)
    for pool in pools:
        free = pool.total
        for entry in pool.entries:
            free -= entry.drawn
        assert pool.free == free, f"{pool.id}: {pool.free} is not {free}"


def _audit_role(role: Role, entries: list[Entry], reserved: list[Resources]) -> Quantities:
    """`entries` are those of the subtree. Returns its need."""
    reservations = Quantities.sum(
        some.where(lambda kind: is_within(kind.role or "", role.name)).scalars for some in reserved
    )
    consumed = reservations + Quantities.sum(Quantities(e.charge.firm) for e in entries)
    assert role.sum_consumed() == consumed.milli, f"{role.name} consumes {consumed}"
    is_kept = role in role.ruled or (role.pledged and not role.parent)
    assert role.consumed == (consumed.milli if is_kept else {})
    assert role.borrowed == Quantities.sum(Quantities(e.charge.revocable) for e in entries).milli

    below: dict[Role, list[Entry]] = {node: [] for node in (role, *role.children.values())}
    for entry in entries:
        path = entry.client.role.path
        below[path[max(path.index(role) - 1, 0)]].append(entry)
    children = role.children.values()
    need = Quantities.sum(_audit_role(child, below[child], reserved) for child in children)
    need |= Quantities(role.guarantee) - consumed
    assert role.need == need.milli, f"{role.name} needs {need}: {role.need}"
    assert role.pledged == Quantities.sum(Quantities(child.guarantee) for child in children).milli

    if role.parent:
        _audit_share(role.share, entries)
        _audit_share(role.own, below[role])
    for client in role.clients.values():
        _audit_client(client, [entry for entry in below[role] if entry.client is client])
    return need


def _audit_client(client: Client, entries: list[Entry]) -> None:
    assert set(client.entries) == set(entries)
    _audit_share(client.share, entries)
    offered: Counter[str | None] = Counter()
    for entry in entries:
        offered[entry.grant.demand_id] += entry.grant.tasks * entry.covers_demand
    for demand_id, want in client.backlog.wants.items():
        left = max(want.count - offered[demand_id], 0)
        assert want.queue.missing(want) == left - left % want.demand.gang


def _audit_share(share: Share[Client], entries: list[Entry]) -> None:
    volumes = {(entry.pool, kind) for entry in entries for kind in entry.charge.shared}
    held = Quantities.sum(
        [Quantities(entry.charge.exclusive) for entry in entries]
        + [Quantities({kind.name: kind.size}) for _, kind in volumes]
    )
    assert share.allocated == held.milli, f"{share.allocated} is not {held}"
    assert share.entry in share.line
    assert share.ready == sorted(share.ready)
    for _, _, child in share.ready if share.rescales else ():
        least = -math.inf if child.discount else child.step / child.weight
        assert share.least_step <= least + 1e-12
