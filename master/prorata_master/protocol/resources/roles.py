"""What operators set on roles. Every form of the call ends in one atomic change of the tree."""

from collections.abc import Collection, Iterable, Mapping

from prorata_core import limits
from prorata_core.access import Principal
from prorata_core.demands import check_duration, check_job_defaults, check_time_limits
from prorata_core.errors import Invalid
from prorata_core.records import Record
from prorata_core.resources import Quantities
from prorata_core.resources.messages import (
    amounts_from_wire,
    quantities_from_wire,
    quantities_to_wire,
    resources_from_wire,
)
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.master_pb2 import Call, Response, RoleConfig
from prorata_master.allocator.model import RolePolicy
from prorata_master.protocol.resources import absence, leads, offers
from prorata_master.protocol.state.checks import check_count, checked_role
from prorata_master.protocol.state.state import State

_WEIGHTS = (1e-6, 1e6)


def update(state: State, caller: Principal, call: Call.UpdateRoles) -> Response.UpdateRoles:
    if call.from_file:
        caller.check_operator("apply a settings file")
        changed = _apply_file(state, call.roles)
    else:
        resets = [RoleConfig(role=role) for role in call.reset]
        named = {config.role for config in call.roles}
        changed = _patch(state, caller, [*call.roles, *resets], named, set(call.reset))
    warnings = []
    if shortfall := state.allocator.report_on(()).shortfall:
        warnings.append(f"guarantees exceed what the cluster has now by {shortfall}")
    return Response.UpdateRoles(changed=changed, warnings=warnings)


def update_weights(state: State, caller: Principal, call: Call.UpdateWeights) -> None:
    _patch(
        state,
        caller,
        [RoleConfig(role=info.role, weight=info.weight) for info in call.weight_infos],
    )


def update_quota(state: State, caller: Principal, call: Call.UpdateQuota) -> None:
    def amounts(scalars: Mapping[str, pb.Value.Scalar]) -> pb.Quantities:
        return pb.Quantities(amounts={name: scalar.value for name, scalar in scalars.items()})

    _patch(
        state,
        caller,
        [
            RoleConfig(
                role=quota.role, guarantee=amounts(quota.guarantees), limit=amounts(quota.limits)
            )
            for quota in call.quota_configs
        ],
    )


def set_quota(state: State, caller: Principal, call: Call.SetQuota) -> None:
    amounts = quantities_to_wire(resources_from_wire(call.quota_request.guarantee).scalars)
    _patch(
        state, caller, [RoleConfig(role=call.quota_request.role, guarantee=amounts, limit=amounts)]
    )


def remove_quota(state: State, caller: Principal, call: Call.RemoveQuota) -> None:
    _patch(
        state,
        caller,
        [RoleConfig(role=call.role, guarantee=pb.Quantities(), limit=pb.Quantities())],
    )


def restore(state: State, records: Mapping[str, Record]) -> None:
    for role, record in records.items():
        if record["config"]:
            state.roles[role] = _read_stored(record["config"])
            state.allocator.name_role(role, True)
            absence.follow_quota(state, role)
        if record["from_file"]:
            state.roles_from_file[role] = _read_stored(record["from_file"])
    apply_policies(state, state.roles)


def config_of(state: State, role: str) -> RoleConfig:
    return state.roles.get(role) or _defaults_of(role)


def apply_policies(state: State, configs: Mapping[str, RoleConfig]) -> None:
    """Tell the allocator of these settings, with the weights that past use has left."""
    policies = {role: policy_of(config) for role, config in configs.items()}
    for role, config in configs.items():
        if config.usage_half_life_seconds and (past := state.past_use.get(role)):
            policies[role] = policy_of(config, past.factor)
    state.allocator.set_roles(policies)


def policy_of(config: RoleConfig, weight_factor: float = 1.0) -> RolePolicy:
    return RolePolicy(
        weight=max(config.weight * weight_factor, _WEIGHTS[0]),
        guarantee=quantities_from_wire(config.guarantee),
        limit=amounts_from_wire(config.limit.amounts),
        burst_revocable=_stated_burst(config),
        min_run_seconds=config.min_run_seconds or None,
    )


def _stated_burst(config: RoleConfig) -> bool | None:
    return config.burst_revocable if config.HasField("burst_revocable") else None


def _read_stored(encoded: bytes) -> RoleConfig:
    """Release 0.1.0, which had no `min_run_seconds`, stored a firm burst whether stated or not."""
    config = RoleConfig.FromString(encoded)
    if not config.HasField("min_run_seconds") and not config.burst_revocable:
        config.ClearField("burst_revocable")
    return _complete(config)


def _patch(
    state: State,
    caller: Principal,
    patches: Iterable[RoleConfig],
    named: Collection[str] = (),
    reset: Collection[str] = (),
) -> list[RoleConfig]:
    """Roles that are `named` count as set even with the defaults, until they are `reset`."""
    if not caller.lead:
        caller.check_operator("change roles")
    configs = {}
    for role, patch in _by_role(patches).items():
        merged = RoleConfig()
        if role not in reset:
            merged.CopyFrom(config_of(state, role))
        for field in ("guarantee", "limit", "job_defaults"):  # merging would add to them
            if patch.HasField(field):
                merged.ClearField(field)
        merged.MergeFrom(patch)
        configs[role] = _complete(merged)
    if not caller.operator:
        for role, config in configs.items():
            leads.check_change(caller, config_of(state, role), config)
        leads.check_guarantees(caller, state.roles, state.roles | configs)
        leads.check_room(caller, state.roles, configs.keys() - set(reset))
    check_count(len(state.roles.keys() | named), limits.ROLES, "roles")
    changed = {config.role: config for config in _set(state, configs)}
    for role, config in configs.items():
        if role in named and role not in state.roles:
            state.roles[role] = changed[role] = config
            _save(state, role)
        elif role in reset and role in state.roles:
            changed[role] = state.roles.pop(role)
            _save(state, role)
    return list(changed.values())


def _apply_file(state: State, entries: Iterable[RoleConfig]) -> list[RoleConfig]:
    new = {role: _complete(entry) for role, entry in _by_role(entries).items()}
    old = state.roles_from_file
    differing = [role for role in sorted(old.keys() | new.keys()) if old.get(role) != new.get(role)]
    changed = _set(state, {r: new.get(r) or _defaults_of(r) for r in differing})
    state.roles_from_file = new
    for role in differing:
        _save(state, role)
    return changed


def _by_role(configs: Iterable[RoleConfig]) -> dict[str, RoleConfig]:
    by_role = {}
    for config in configs:
        if checked_role(config.role) in by_role:
            raise Invalid(f"the role {config.role} is given twice; keep one")
        by_role[config.role] = config
        check_count(len(by_role), limits.ROLES, "roles")
    return by_role


def _complete(config: RoleConfig) -> RoleConfig:
    """Check a role's settings and set every default, so that equal ones are equal messages."""
    role, caps = config.role, config.booking_caps
    if not _WEIGHTS[0] <= config.weight <= _WEIGHTS[1]:
        raise Invalid(f"the weight of {role} is {config.weight:g}; use a number from 1e-6 to 1e6")
    in_range = 0 < caps.at_once <= 1 and 0 < caps.average <= 1
    if not in_range or not 1 <= caps.window_seconds <= limits.DURATION_SECONDS:
        raise Invalid(f"the booking caps of {role} must be above 0 and at most 1, over 1 s or more")
    for what, seconds in (
        ("minimum run time", config.min_run_seconds),
        ("default time limit", config.default_time_limit_seconds),
        ("usage half-life", config.usage_half_life_seconds),
        ("maximum time limit", config.max_time_limit_seconds),
    ):
        if seconds:
            check_duration(seconds, f"the {what} of {role}")
    check_time_limits(config.default_time_limit_seconds, config.max_time_limit_seconds)
    check_job_defaults(job_defaults := amounts_from_wire(config.job_defaults.amounts))
    return RoleConfig(
        role=role,
        weight=config.weight,
        guarantee=quantities_to_wire(Quantities(amounts_from_wire(config.guarantee.amounts))),
        limit=quantities_to_wire(amounts_from_wire(config.limit.amounts)),
        burst_revocable=_stated_burst(config),
        min_run_seconds=config.min_run_seconds,
        default_time_limit_seconds=config.default_time_limit_seconds,
        max_time_limit_seconds=config.max_time_limit_seconds,
        job_defaults=quantities_to_wire(job_defaults),
        usage_half_life_seconds=config.usage_half_life_seconds or None,
        bookable=config.bookable,
        on_expiry=config.on_expiry,
        booking_caps=RoleConfig.BookingCaps(
            at_once=caps.at_once, average=caps.average, window_seconds=caps.window_seconds
        ),
    )


_DEFAULTS = _complete(RoleConfig())


def _defaults_of(role: str) -> RoleConfig:
    config = RoleConfig()
    config.CopyFrom(_DEFAULTS)
    config.role = role
    return config


def _set(state: State, configs: Mapping[str, RoleConfig]) -> list[RoleConfig]:
    changed = {role: config for role, config in configs.items() if config != config_of(state, role)}
    if not changed:
        return []
    check_count(len(state.roles.keys() | changed.keys()), limits.ROLES, "roles")
    with state.bookings.changing_roles(changed):
        apply_policies(state, changed)
        for role, config in changed.items():
            state.roles.pop(role, None)
            if config != _defaults_of(role):
                state.roles[role] = config
    for role in changed:
        _save(state, role)
        state.log(f"role {role} was changed")
    offers.rescind_grants(state, state.allocator.excess_offers())
    return list(changed.values())


def _save(state: State, role: str) -> None:
    config, from_file = state.roles.get(role), state.roles_from_file.get(role)
    record = {
        "config": config and config.SerializeToString(),
        "from_file": from_file and from_file.SerializeToString(),
    }
    state.store("role", role, record if config or from_file else None)
    state.allocator.name_role(role, config is not None)
    if role in state.past_use or (config and config.usage_half_life_seconds):
        state.half_lives_changed = True
    absence.follow_quota(state, role)
