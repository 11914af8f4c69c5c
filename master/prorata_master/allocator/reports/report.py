"""What the allocator tells others: the role tree, and the demand that more agents would meet."""

from collections.abc import Iterator

from prorata_core.resources import Quantities
from prorata_master.allocator.model import RoleReport, TreeReport
from prorata_master.allocator.placement.placement import ways
from prorata_master.allocator.placement.quota import Promise, Quota
from prorata_master.allocator.state.amounts import Tally, add, dominant_share
from prorata_master.allocator.state.clients import UNSUBSCRIBED, Client
from prorata_master.allocator.state.demand import Queue
from prorata_master.allocator.state.fair_order import Share
from prorata_master.allocator.state.ledger import Ledger
from prorata_master.allocator.state.role_tree import Role


def tree_report(ledger: Ledger) -> TreeReport:
    ledger.clients.settle_changed()
    ledger.order.refresh()
    tree = ledger.tree
    return TreeReport(
        roles=tuple(_reports_below(ledger, tree.root, due=1.0)),
        total=Quantities(ledger.order.total),
        required_headroom=Quantities(tree.root.need),
        available_headroom=Quantities(tree.capacity) - Quantities(tree.root.sum_consumed()),
        shortfall=Quantities(tree.root.pledged) - Quantities(tree.capacity),
    )


def unmet_demand(ledger: Ledger) -> list[tuple[Quantities, int]]:
    """Limits are spent in fair order, so that siblings do not each ask for all of a parent's."""
    ledger.clients.settle_changed()
    ledger.order.refresh()
    asked: dict[Role, Tally] = {}
    counts: dict[Quantities, int] = {}
    for client in ledger.order.walk(lambda client: client.declares):
        for want in client.heads:
            if tasks := _allowed_tasks(ledger, client, want.queue, asked):
                shape = _from_agents(ledger, want.queue)
                counts[shape] = counts.get(shape, 0) + tasks
    return [(shape, count) for shape, count in counts.items() if shape]


def _allowed_tasks(ledger: Ledger, client: Client, queue: Queue, asked: dict[Role, Tally]) -> int:
    demand = queue.demand
    if demand.agent_id is not None or not (possible := ways(client, queue)):
        return 0
    for volume_id in demand.volumes:  # a new agent can reach only an external one
        if all(pool.reach is None for pool in ledger.pools.with_volume.get(volume_id, ())):
            return 0
    tasks = sum(map(queue.missing, queue.wants.values()))
    promises = [Promise((role,), asked[role]) for role in client.role.ruled if role in asked]
    quota = Quota(ledger.tree, client.role, promises)
    ceilings = [*quota.ceilings(queue.shape, borrowing=True)]
    if True not in possible:
        ceilings += [c for c in quota.ceilings(queue.shape, borrowing=False) if c.rule == "burst"]
    for ceiling in ceilings:
        tasks = min(tasks, ceiling.amount // queue.shape[ceiling.name])
    remote = queue.demand.shape - _from_agents(ledger, queue)
    if remote:  # more agents bring no more seats
        free = Quantities.sum(pool.free.quantities for pool in ledger.pools.externals)
        tasks = min(tasks, (free - Quantities(asked.get(ledger.tree.root))) // remote)
    tasks -= tasks % demand.gang
    for role in client.role.path:
        add(asked.setdefault(role, {}), queue.shape, tasks)
    return tasks


def _from_agents(ledger: Ledger, queue: Queue) -> Quantities:
    external = ledger.pools.external_names
    return Quantities({name: n for name, n in queue.shape.items() if name not in external})


def _reports_below(ledger: Ledger, parent: Role, due: float) -> Iterator[RoleReport]:
    rivals = [role.share for role in parent.children.values()]
    if parent.parent:
        rivals.append(parent.own)
    weights = sum(share.weight for share in rivals if _competes(share))
    for name, role in sorted(parent.children.items()):
        part = due * role.share.weight / weights if _competes(role.share) else 0.0
        yield RoleReport(
            role=name,
            policy=role.policy,
            guarantee=Quantities(role.guarantee),
            allocated=Quantities(role.share.allocated),
            consumed=Quantities(role.sum_consumed()),
            need=Quantities(role.need),
            share=dominant_share(role.share.allocated, ledger.order.total),
            due=part,
            framework_ids=tuple(
                framework_id
                for framework_id, client in sorted(role.clients.items())
                if client.subscription is not UNSUBSCRIBED
            ),
        )
        yield from _reports_below(ledger, role, part)


def _competes(share: Share[Client]) -> bool:
    return bool(share.allocated or share.ready)
