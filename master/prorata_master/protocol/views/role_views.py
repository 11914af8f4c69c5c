"""The role tree as operators read it, in our terms and in Mesos's."""

from collections.abc import Iterable

from prorata_core.access import Principal
from prorata_core.pieces import Pieces
from prorata_core.resources import Kind, Quantities, Resources
from prorata_core.resources.messages import quantities_to_wire, resources_to_wire
from prorata_core.roles import check_role, lineage
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.master_pb2 import Call, Response, RoleConfig
from prorata_master.allocator.model import Explanation, RolePolicy, RoleReport
from prorata_master.protocol.resources import roles
from prorata_master.protocol.state.state import State


def tree(
    state: State, principal: Principal, call: Call.GetRoleTree, view: Response.GetRoleTree
) -> Pieces[None]:
    view.settings_version = f"{state.info.id}-{state.allocator.settings_revision}"
    if call.known_settings_version == view.settings_version:
        view.total.CopyFrom(quantities_to_wire(state.allocator.cluster_total()))
        return
    report = yield from state.allocator.report()
    for entry in (yield from _worth_listing(state, report.roles)):
        view.roles.add(
            config=_config(state, entry),
            guarantee=quantities_to_wire(entry.guarantee),
            allocated=quantities_to_wire(entry.allocated),
            consumed=quantities_to_wire(entry.consumed),
            need=quantities_to_wire(entry.need),
            share=entry.share,
            due=entry.due,
            bursts=entry.bursts,
            is_set=entry.role in state.roles or entry.role in state.roles_from_file,
            frameworks=_ids(entry),
        )
        yield
    for name in ("total", "required_headroom", "available_headroom", "shortfall"):
        getattr(view, name).CopyFrom(quantities_to_wire(getattr(report, name)))
    granted = {
        role for each in state.accounts.values() if each.active for role in each.principal.roles
    }
    view.granted.extend(sorted(filter(principal.may_use, granted)))


def mesos_roles(state: State, view: Response.GetRoles) -> Pieces[None]:
    for entry in (yield from state.allocator.report()).roles:
        view.roles.add(
            name=entry.role,
            weight=entry.policy.weight,
            frameworks=_ids(entry),
            resources=_as_resources(entry.allocated),
        )
        yield


def weights(state: State, view: Response.GetWeights) -> Pieces[None]:
    for role, config in sorted(state.roles.items()):
        if config.weight != 1:
            view.weight_infos.add(role=role, weight=config.weight)
        yield


def quota(state: State, view: Response.GetQuota) -> Pieces[None]:
    status = view.status
    status.SetInParent()
    for role, config in sorted(state.roles.items()):
        if config.guarantee.amounts or config.limit.amounts:
            status.configs.add(
                role=role, guarantees=_scalars(config.guarantee), limits=_scalars(config.limit)
            )
            status.infos.add(role=role, guarantee=_as_resources(roles.policy_of(config).guarantee))
        yield


def explain(
    state: State, principal: Principal, call: Call.Explain, view: Response.Explain
) -> Pieces[None]:
    """Whoever may use a role may ask why work in it waits."""
    framework_id, role = call.framework_id.value or None, call.role or None
    if framework_id:
        state.framework(framework_id)
    if role:
        principal.check_role(check_role(role))
    found = yield from state.allocator.explain(state.steady, framework_id=framework_id, role=role)
    yield from explanations(state, principal, found, view)


def explanations(
    state: State, principal: Principal, found: Iterable[Explanation], view: Response.Explain
) -> Pieces[None]:
    for explanation in found:
        if principal.may_use(explanation.role):
            entry = view.explanations.add(
                framework_id=pb.FrameworkID(value=explanation.framework_id),
                role=explanation.role,
                demand_id=explanation.demand_id,
                code=explanation.code,
                reason=explanation.reason,
                remedy=explanation.remedy,
            )
            if explanation.expected_start is not None and not state.usage_unknown:
                entry.expected_start = state.to_wall_clock(explanation.expected_start)
                entry.later_starts.extend(map(state.to_wall_clock, explanation.later_starts))
            if state.usage_unknown:
                entry.code, entry.remedy = "recovering", "wait for them, or for agent_timeout"
                entry.reason = (
                    f"the master has restarted, and awaits {len(state.recovering_agents)} agents"
                )
        yield


def _worth_listing(state: State, reported: Iterable[RoleReport]) -> Pieces[list[RoleReport]]:
    """Every role that is in use or that an operator has named, and no booking before its time."""
    entries = {
        entry.role: entry
        for entry in reported
        if entry.role in state.roles
        or not entry.policy.burst_revocable
        or any((entry.guarantee, entry.allocated, entry.framework_ids))
    }
    nothing = Quantities()
    for named in (*state.roles, *state.roles_from_file):
        bursts = state.settings.burst == "revocable"
        for role in reversed([*lineage(named)]):
            if role not in entries:
                entries[role] = RoleReport(
                    role, RolePolicy(), nothing, nothing, nothing, nothing, 0.0, 0.0, (), bursts
                )
            bursts = entries[role].bursts
        yield
    return [entries[role] for role in sorted(entries, key=lambda role: role.split("/"))]


def _config(state: State, entry: RoleReport) -> RoleConfig:
    """Bookings' roles have a policy that no operator has set."""
    if entry.role in state.roles:
        return state.roles[entry.role]
    return RoleConfig(
        role=entry.role,
        weight=entry.policy.weight,
        guarantee=quantities_to_wire(entry.policy.guarantee),
        limit=quantities_to_wire(entry.policy.limit),
        burst_revocable=entry.policy.burst_revocable,
    )


def _ids(entry: RoleReport) -> list[pb.FrameworkID]:
    return [pb.FrameworkID(value=framework_id) for framework_id in entry.framework_ids]


def _scalars(quantities: pb.Quantities) -> dict[str, pb.Value.Scalar]:
    return {name: pb.Value.Scalar(value=amount) for name, amount in quantities.amounts.items()}


def _as_resources(quantities: Quantities) -> list[pb.Resource]:
    return resources_to_wire(Resources({Kind(name): n for name, n in sorted(quantities.items())}))
