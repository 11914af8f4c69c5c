"""What operators set on roles. Every form of the call ends in one atomic change of the tree."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from prorata_core import limits
from prorata_core.access import Principal
from prorata_core.demands import check_duration, check_job_defaults, check_time_limits
from prorata_core.errors import Invalid
from prorata_core.pieces import Pieces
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


class Checked(NamedTuple):
    """A role's complete settings, with all that can be worked out from them alone."""

    config: RoleConfig
    policy: RolePolicy
    quota_names: set[str]
    is_default: bool


def update(state: State, caller: Principal, call: Call.UpdateRoles) -> Response.UpdateRoles:
    resets = [RoleConfig(role=role) for role in call.reset]
    named = {config.role for config in call.roles}
    changed = _patch(state, caller, [*call.roles, *resets], named, set(call.reset))
    return Response.UpdateRoles(changed=changed, warnings=warnings(state))


def warnings(state: State) -> list[str]:
    shortfall = state.allocator.report_on(()).shortfall
    return [f"guarantees exceed what the cluster has now by {shortfall}"] if shortfall else []


def read_file(caller: Principal, call: Call.UpdateRoles) -> Pieces[dict[str, Checked]]:
    """The part of applying a settings file that does not depend on the master's state."""
    caller.check_operator("apply a settings file")
    entries = {}
    for role, config in _each_role(call.roles):
        entries[role] = _checked(_complete(config))
        yield
    return entries


def apply_file(state: State, entries: Mapping[str, Checked]) -> list[RoleConfig]:
    """Only what has changed in the file since the last time applies."""
    old, new = state.roles_from_file, {role: entry.config for role, entry in entries.items()}
    differing = {
        role: entries.get(role) or Checked(_defaults_of(role), _DEFAULT_POLICY, set(), True)
        for role in sorted(old.keys() | new.keys())
        if role not in old or role not in new or old[role] != new[role]
    }
    changed = _set(state, differing)
    state.roles_from_file = new
    for role in differing:
        _save(state, role)
    return changed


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
            absence.follow_quota(state, role, _quota_names(state.roles[role]))
        if record["from_file"]:
            state.roles_from_file[role] = _read_stored(record["from_file"])
    apply_policies(state, state.roles)


def config_of(state: State, role: str) -> RoleConfig:
    return state.roles.get(role) or _defaults_of(role)


def apply_policies(state: State, configs: Mapping[str, RoleConfig]) -> None:
    """Tell the allocator of these settings, with the weights that past use has left."""
    state.allocator.set_roles({r: _faded(state, r, c) or policy_of(c) for r, c in configs.items()})


def policy_of(config: RoleConfig, weight_factor: float = 1.0) -> RolePolicy:
    return RolePolicy(
        weight=max(config.weight * weight_factor, _WEIGHTS[0]),
        guarantee=quantities_from_wire(config.guarantee),
        limit=amounts_from_wire(config.limit.amounts),
        burst_revocable=_stated_burst(config),
        min_run_seconds=config.min_run_seconds or None,
    )


def _faded(state: State, role: str, config: RoleConfig) -> RolePolicy | None:
    past = state.past_use.get(role)
    return policy_of(config, past.factor) if past and config.usage_half_life_seconds else None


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
    for role, patch in _each_role(patches):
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
    checked = {role: _checked(config) for role, config in configs.items()}
    changed = {config.role: config for config in _set(state, checked)}
    for role, config in configs.items():
        if role in named and role not in state.roles:
            state.roles[role] = changed[role] = config
        elif role in reset and role in state.roles:
            changed[role] = state.roles.pop(role)
    for role in changed:
        _save(state, role)
    return list(changed.values())


def _each_role(configs: Iterable[RoleConfig]) -> Iterator[tuple[str, RoleConfig]]:
    seen = set()
    for config in configs:
        if (role := checked_role(config.role)) in seen:
            raise Invalid(f"the role {role} is given twice; keep one")
        seen.add(role)
        check_count(len(seen), limits.ROLES, "roles")
        yield role, config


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


def _checked(config: RoleConfig) -> Checked:
    is_default = config == _defaults_of(config.role)
    return Checked(config, policy_of(config), _quota_names(config), is_default)


def _quota_names(config: RoleConfig) -> set[str]:
    return {*config.guarantee.amounts, *config.limit.amounts}


_DEFAULTS = _complete(RoleConfig())
_DEFAULT_POLICY = policy_of(_DEFAULTS)


def _defaults_of(role: str) -> RoleConfig:
    config = RoleConfig()
    config.CopyFrom(_DEFAULTS)
    config.role = role
    return config


def _set(state: State, wanted: Mapping[str, Checked]) -> list[RoleConfig]:
    """Returns those that have changed. The caller saves them."""
    changed = {
        role: new
        for role, new in wanted.items()
        if (new.config != state.roles[role] if role in state.roles else not new.is_default)
    }
    if not changed:
        return []
    check_count(len(state.roles.keys() | changed.keys()), limits.ROLES, "roles")
    configs = {role: new.config for role, new in changed.items()}
    with state.bookings.changing_roles(configs):
        state.allocator.set_roles(
            {role: _faded(state, role, new.config) or new.policy for role, new in changed.items()}
        )
        for role, new in changed.items():
            state.roles.pop(role, None)
            if not new.is_default:
                state.roles[role] = new.config
            absence.follow_quota(state, role, new.quota_names)
            state.log(f"role {role} was changed")
    offers.rescind_grants(state, state.allocator.excess_offers())
    return list(configs.values())


def _save(state: State, role: str) -> None:
    config, from_file = state.roles.get(role), state.roles_from_file.get(role)
    encoded = config and config.SerializeToString()
    filed = encoded if from_file is config else from_file and from_file.SerializeToString()
    record = {"config": encoded, "from_file": filed}
    state.store("role", role, record if config or from_file else None)
    state.allocator.name_role(role, config is not None)
    if role in state.past_use or (config and config.usage_half_life_seconds):
        state.half_lives_changed = True
