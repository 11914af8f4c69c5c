"""Reading what a framework asks for into the allocator's terms. Nothing here changes state."""

from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from typing import Literal

from prorata_core import limits
from prorata_core.demands import check_duration, check_gpus, check_topology
from prorata_core.errors import Invalid, quoted
from prorata_core.patterns import checked_regex
from prorata_core.resources import Quantities
from prorata_core.resources.identity import check_volume_id
from prorata_core.resources.messages import (
    amounts_from_wire,
    quantities_from_wire,
    resources_from_wire,
)
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire import scheduler_pb2
from prorata_core.wire.scheduler_pb2 import AttributeConstraint, OfferConstraints
from prorata_master.allocator.model import Constraint, Constraints, Demand, Subscription
from prorata_master.protocol.state.checks import check_count, checked_role
from prorata_master.protocol.state.entities import Capability

Declarations = dict[str, list[Demand] | None]
"""Demands by role. None withdraws a role's declaration."""

_PSEUDO_ATTRIBUTES = {
    AttributeConstraint.Selector.HOSTNAME: None,
    AttributeConstraint.Selector.REGION: "ray.io/availability-region",
    AttributeConstraint.Selector.ZONE: "ray.io/availability-zone",
}
_REVOCABLE: dict[int, Literal["never", "by_role", "allowed", "only"]] = {
    scheduler_pb2.Demand.NEVER: "never",
    scheduler_pb2.Demand.BY_ROLE: "by_role",
    scheduler_pb2.Demand.ALLOWED: "allowed",
    scheduler_pb2.Demand.ONLY: "only",
}


def capabilities_of(info: pb.FrameworkInfo) -> frozenset[int]:
    return frozenset(capability.type for capability in info.capabilities)


def roles_of(info: pb.FrameworkInfo) -> frozenset[str]:
    if Capability.MULTI_ROLE not in capabilities_of(info):
        if info.roles:
            raise Invalid("`roles` needs the MULTI_ROLE capability; add it, or use `role`")
        return frozenset({checked_role(info.role)})
    check_count(len(info.roles), limits.ROLES_PER_FRAMEWORK, "roles for one framework")
    if not info.roles and info.HasField("role"):
        raise Invalid("a MULTI_ROLE framework names its roles in `roles`, not in `role`")
    return frozenset(map(checked_role, info.roles))


def read_subscription(
    info: pb.FrameworkInfo, suppressed: Iterable[str], constraints: OfferConstraints
) -> Subscription:
    check_count(info.ByteSize(), limits.FRAMEWORK_INFO_BYTES, "bytes of framework information")
    if not info.failover_timeout >= 0:
        raise Invalid(f"failover_timeout is {info.failover_timeout}; use 0 or more seconds")
    roles, capabilities = roles_of(info), capabilities_of(info)
    return Subscription(
        roles=roles,
        suppressed=own_roles(roles, suppressed),
        takes_gpus=Capability.GPU_RESOURCES in capabilities,
        takes_shared=Capability.SHARED_RESOURCES in capabilities,
        takes_refined=Capability.RESERVATION_REFINEMENT in capabilities,
        takes_revocable=Capability.REVOCABLE_RESOURCES in capabilities,
        takes_external=Capability.EXTERNAL_RESOURCES in capabilities,
        min_allocatable=_read_minimums(roles, info.offer_filters),
        constraints={
            role: _read_constraints(constraints.role_constraints[role])
            for role in sorted(own_roles(roles, constraints.role_constraints))
        },
    )


def own_roles(roles: frozenset[str], named: Iterable[str]) -> frozenset[str]:
    chosen = frozenset(named)
    if strangers := chosen - roles:
        raise Invalid(f"the framework is not in the role {quoted(min(strangers))}; subscribe to it")
    return chosen


def read_declarations(
    roles: frozenset[str],
    capabilities: Collection[int],
    messages: Collection[scheduler_pb2.RoleDemand],
) -> Declarations:
    own_roles(roles, (message.role for message in messages))
    count = sum(len(message.demands) for message in messages)
    check_count(count, limits.DEMANDS_PER_FRAMEWORK, "demands")
    declarations: Declarations = {}
    for message in messages:
        demands = [read_demand(demand.SerializeToString()) for demand in message.demands]
        if message.role in declarations or len({d.id for d in demands}) < len(demands):
            raise Invalid(f"demand in {message.role} repeats the role or an id; give each once")
        if Capability.REVOCABLE_RESOURCES not in capabilities and any(
            demand.revocable != "never" for demand in demands
        ):
            raise Invalid("revocable demand needs the REVOCABLE_RESOURCES capability")
        if message.whole_agents and demands:
            raise Invalid(f"{message.role} has both demands and whole_agents; choose one")
        declarations[message.role] = None if message.whole_agents else demands
    return declarations


def read_requests(roles: frozenset[str], requests: Collection[pb.Request]) -> Declarations:
    """Mesos's form of demand, in which each request is one task."""
    check_count(len(requests), limits.DEMANDS_PER_FRAMEWORK, "requests")
    by_role: dict[str, list[Demand]] = {}
    for index, request in enumerate(requests):
        named = own_roles(roles, filter(None, (r.allocation_info.role for r in request.resources)))
        if len(named or roles) != 1:
            raise Invalid("a request must name one of the framework's roles in allocation_info")
        if shape := resources_from_wire(request.resources).quantities:
            demand = Demand(f"request-{index}", shape, 1, agent_id=request.agent_id.value or None)
            by_role.setdefault(min(named or roles), []).append(demand)
    return dict(by_role)


@lru_cache(maxsize=2 * limits.DEMANDS_PER_FRAMEWORK)
def read_demand(encoded: bytes) -> Demand:
    """Reading is cached, because each REQUEST repeats every demand that has not changed."""
    check_count(len(encoded), limits.DEMAND_BYTES, "bytes in one demand")
    message = scheduler_pb2.Demand.FromString(encoded)
    shape = quantities_from_wire(message.shape)
    if not shape:
        raise Invalid(f"demand {quoted(message.id)} has no shape; ask for some resource")
    check_count(message.count, limits.TASKS_PER_DEMAND, "tasks in one demand")
    check_count(message.gang, limits.GANG_SIZE, "tasks in a gang")
    if not message.gang or message.count % message.gang:
        raise Invalid(
            f"demand {quoted(message.id)} has {message.count} tasks in gangs of {message.gang}; "
            "make the count a multiple of the gang"
        )
    if message.HasField("duration_seconds"):
        check_duration(message.duration_seconds, f"the duration of demand {quoted(message.id)}")
    check_gpus(shape["gpus"])
    check_topology(message.same, message.spread)
    check_count(max(len(message.owner), len(message.job)), limits.NAME_LENGTH, "letters in a name")
    return Demand(
        id=message.id,
        shape=shape,
        count=message.count,
        gang=message.gang,
        priority=message.priority,
        revocable=_REVOCABLE[message.revocable],
        constraints=_read_constraints(message.constraints),
        agent_id=message.agent_id.value or None,
        volumes=tuple(dict.fromkeys(map(check_volume_id, message.volumes))),
        owner=message.owner,
        avoid=frozenset(agent_id.value for agent_id in message.avoid),
        retry=message.retry,
        prefetch=message.prefetch,
        duration=message.duration_seconds or None,
        same=message.same,
        spread=message.spread,
        job=(message.job or message.id) if message.same or message.spread else "",
    )


def _read_minimums(
    roles: frozenset[str], filters: Mapping[str, pb.OfferFilters]
) -> dict[str, tuple[Quantities, ...]]:
    minimums = {}
    for role in sorted(own_roles(roles, filters)):
        if filters[role].HasField("min_allocatable_resources"):
            alternatives = filters[role].min_allocatable_resources.quantities
            check_count(len(alternatives), limits.CONSTRAINTS, "minimum offers")
            minimums[role] = tuple(
                Quantities(amounts_from_wire({n: v.value for n, v in each.quantities.items()}))
                for each in alternatives
            )
    return minimums


def _read_constraints(message: OfferConstraints.RoleConstraints) -> Constraints:
    groups = [group.attribute_constraints for group in message.groups]
    check_count(sum(map(len, groups)), limits.CONSTRAINTS, "constraints")
    if not all(groups):
        raise Invalid("a group of constraints is empty; fill it or leave it out")
    return tuple(tuple(map(_read_constraint, group)) for group in groups)


def _read_constraint(message: AttributeConstraint) -> Constraint:
    selector, predicate = message.selector, message.predicate
    attribute: str | None = selector.attribute_name
    if not attribute:
        if selector.pseudoattribute_type not in _PSEUDO_ATTRIBUTES:
            raise Invalid("a constraint selects nothing; name an attribute")
        attribute = _PSEUDO_ATTRIBUTES[selector.pseudoattribute_type]
    test = predicate.WhichOneof("predicate")
    if test is None:
        raise Invalid("a constraint has no predicate; set one")
    negated = "not_" in test
    if test.endswith("exists"):
        return Constraint(attribute, "exists", negated=negated)
    if test.endswith("equals"):
        return Constraint(attribute, "equals", getattr(predicate, test).value, negated)
    return Constraint(attribute, "matches", checked_regex(getattr(predicate, test).regex), negated)
