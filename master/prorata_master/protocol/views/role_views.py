"""The role tree as operators read it, in our terms and in Mesos's."""

from collections.abc import Iterable

from prorata_core.access import Principal
from prorata_core.resources import Kind, Quantities, Resources
from prorata_core.resources.messages import quantities_to_wire, resources_to_wire
from prorata_core.roles import check_role, lineage
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire import quota_pb2
from prorata_core.wire.master_pb2 import Call, Response, RoleConfig
from prorata_master.allocator.model import Explanation, RolePolicy, RoleReport
from prorata_master.protocol.resources import roles
from prorata_master.protocol.state.state import State


def tree(state: State, principal: Principal) -> Response.GetRoleTree:
    report = state.allocator.report()
    granted = {
        role for each in state.accounts.values() if each.active for role in each.principal.roles
    }
    return Response.GetRoleTree(
        roles=[
            Response.GetRoleTree.Role(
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
            for entry in _worth_listing(state, report.roles)
        ],
        total=quantities_to_wire(report.total),
        required_headroom=quantities_to_wire(report.required_headroom),
        available_headroom=quantities_to_wire(report.available_headroom),
        shortfall=quantities_to_wire(report.shortfall),
        granted=sorted(filter(principal.may_use, granted)),
    )


def mesos_roles(state: State) -> Response.GetRoles:
    return Response.GetRoles(
        roles=[
            pb.Role(
                name=entry.role,
                weight=entry.policy.weight,
                frameworks=_ids(entry),
                resources=_as_resources(entry.allocated),
            )
            for entry in state.allocator.report().roles
        ]
    )


def weights(state: State) -> Response.GetWeights:
    stated = [config for _, config in sorted(state.roles.items()) if config.weight != 1]
    return Response.GetWeights(
        weight_infos=[pb.WeightInfo(role=c.role, weight=c.weight) for c in stated]
    )


def quota(state: State) -> Response.GetQuota:
    status = quota_pb2.QuotaStatus()
    for role, config in sorted(state.roles.items()):
        if config.guarantee.amounts or config.limit.amounts:
            status.configs.add(
                role=role, guarantees=_scalars(config.guarantee), limits=_scalars(config.limit)
            )
            status.infos.add(role=role, guarantee=_as_resources(roles.policy_of(config).guarantee))
    return Response.GetQuota(status=status)


def explain(state: State, principal: Principal, call: Call.Explain) -> Response.Explain:
    """Whoever may use a role may ask why work in it waits."""
    framework_id, role = call.framework_id.value or None, call.role or None
    if framework_id:
        state.framework(framework_id)
    if role:
        principal.check_role(check_role(role))
    found = state.allocator.explain(state.steady, framework_id=framework_id, role=role)
    return explanations(state, principal, found)


def explanations(
    state: State, principal: Principal, found: Iterable[Explanation]
) -> Response.Explain:
    view = Response.Explain()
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
    return view


def _worth_listing(state: State, reported: Iterable[RoleReport]) -> list[RoleReport]:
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
