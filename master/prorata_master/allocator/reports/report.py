"""What the allocator tells others: the role tree, and the demand that more agents would meet."""

from collections.abc import Container, Iterator

from prorata_core.pieces import Pieces
from prorata_core.resources import Quantities
from prorata_master.allocator.model import RoleReport, TreeReport, UnmetDemand
from prorata_master.allocator.placement.quota import Quota
from prorata_master.allocator.state.amounts import Tally, add, dominant_share
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.demand import DemandGroup
from prorata_master.allocator.state.entities import UNSUBSCRIBED, Client, Role, modes
from prorata_master.allocator.state.fair_order import Share
from prorata_master.allocator.state.set_asides import QuotaHold

_MadeUp = dict[Role, tuple[Tally, float]]
"""What each role holds and is due through clients that count in a role above it."""


def tree_report(state: ClusterState, only: Container[str] | None = None) -> Pieces[TreeReport]:
    """`only` names the roles to report on, with all their ancestors."""
    state.clients.settle_changed()
    state.order.refresh()
    tree, roles = state.tree, []
    for report in _reports_below(state, tree.root, only, due=1.0, made_up={}):
        roles.append(report)
        yield
        state.order.refresh()
    return TreeReport(
        roles=tuple(roles),
        total=Quantities(state.order.total),
        required_headroom=Quantities(tree.root.need),
        available_headroom=Quantities(tree.capacity) - Quantities(tree.root.sum_consumed()),
        shortfall=Quantities(tree.root.child_guarantees) - Quantities(tree.capacity),
    )


def unmet_demand(state: ClusterState) -> Pieces[list[UnmetDemand]]:
    """Limits are spent in fair order, so that siblings do not each ask for all of a parent's."""
    state.clients.settle_changed()
    state.order.refresh()
    asked: dict[Role, Tally] = {}
    counts: dict[UnmetDemand, int] = {}
    for client in [*state.order.walk(lambda client: client.declares)]:
        for pending in client.heads:
            if tasks := _allowed_tasks(state, client, pending.group, asked):
                shape, demand = _from_agents(state, pending.group), pending.group.demand
                kind = UnmetDemand(shape, 0, demand.constraints, demand.gang)
                counts[kind] = counts.get(kind, 0) + tasks
            yield
    return [kind._replace(tasks=tasks) for kind, tasks in counts.items() if kind.shape]


def _allowed_tasks(
    state: ClusterState, client: Client, group: DemandGroup, asked: dict[Role, Tally]
) -> int:
    demand = group.demand
    if demand.agent_id is not None or not (possible := modes(client, group)):
        return 0
    for volume_id in demand.volumes:  # a new agent can reach only an external one
        if all(pool.is_agent for pool in state.pools.with_volume.get(volume_id, ())):
            return 0
    tasks = sum(map(group.missing, group.by_id.values()))
    quota_holds = [
        QuotaHold((role,), asked[role]) for role in client.role.quota_ancestors if role in asked
    ]
    quota = Quota(state.tree, client.role, quota_holds)
    ceilings = [*quota.ceilings(group.shape, borrowing=True)]
    if True not in possible:
        ceilings += [c for c in quota.ceilings(group.shape, borrowing=False) if c.rule == "burst"]
    for ceiling in ceilings:
        tasks = min(tasks, ceiling.amount // group.shape[ceiling.name])
    remote = group.demand.shape - _from_agents(state, group)
    if remote:  # more agents bring no more seats
        free = Quantities.sum(pool.free.quantities for pool in state.pools.externals)
        tasks = min(tasks, (free - Quantities(asked.get(state.tree.root))) // remote)
    tasks -= tasks % demand.gang
    for role in client.role.path:
        add(asked.setdefault(role, {}), group.shape, tasks)
    return tasks


def _from_agents(state: ClusterState, group: DemandGroup) -> Quantities:
    external = state.pools.external_names
    return Quantities({name: n for name, n in group.shape.items() if name not in external})


def _reports_below(
    state: ClusterState, parent: Role, only: Container[str] | None, due: float, made_up: _MadeUp
) -> Iterator[RoleReport]:
    rivals = [role.share for role in parent.children.values()]
    if parent.parent:
        rivals.append(parent.own)
    weights = sum(share.weight for share in rivals if _competes(share))
    if parent in state.clients.principals.nodes and _competes(parent.own):
        _note_made_up(parent.own, due / weights, made_up)
    children = [role for name, role in parent.children.items() if only is None or name in only]
    parts = {role: due * role.share.weight / weights for role in children if _competes(role.share)}
    for role in sorted(children, key=lambda role: role.name):
        part = parts.get(role, 0.0)
        allocated, more_due = made_up.get(role, ({}, 0.0))
        add(allocated, role.share.allocated)
        yield RoleReport(
            role=role.name,
            policy=role.policy,
            guarantee=Quantities(role.guarantee),
            allocated=Quantities(allocated),
            consumed=Quantities(role.sum_consumed()),
            need=Quantities(role.need),
            share=dominant_share(allocated, state.order.total),
            due=part + more_due,
            framework_ids=tuple(
                framework_id
                for framework_id, client in sorted(role.clients.items())
                if client.subscription is not UNSUBSCRIBED
            ),
            bursts=role.bursts,
        )
        yield from _reports_below(state, role, only, part, made_up)


def _note_made_up(node: Share[Client], due: float, made_up: _MadeUp) -> None:
    if client := node.owner:
        path = client.role.path
        for role in path[: path.index(client.counts_in)]:
            allocated, so_far = made_up.get(role, ({}, 0.0))
            add(allocated, node.allocated)
            made_up[role] = allocated, so_far + due
        return
    rivals = [child for _, _, child in (*node.ready, *node.resting) if _competes(child)]
    weights = sum(child.weight for child in rivals)
    for child in rivals:
        _note_made_up(child, due * child.weight / weights, made_up)


def _competes(share: Share[Client]) -> bool:
    return bool(share.allocated or share.ready or share.next_task is not None)
