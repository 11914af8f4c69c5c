"""What a lead may set on roles: how its subtree divides what it has, and never how much that is."""

from collections import Counter
from collections.abc import Collection, Mapping

from prorata_core import limits
from prorata_core.access import Principal
from prorata_core.errors import Denied
from prorata_core.parts import Parts
from prorata_core.resources.messages import amounts_from_wire
from prorata_core.roles import is_within, lineage, parent
from prorata_core.units import format_amount
from prorata_core.wire.master_pb2 import RoleConfig

# The other settings bear on what other subtrees can take back, or on what is promised in time.
_LEADS_SETTINGS = {
    "weight",
    "guarantee",
    "limit",
    "default_time_limit_seconds",
    "max_time_limit_seconds",
    "job_defaults",
}


def check_change(lead: Principal, old: RoleConfig, new: RoleConfig) -> None:
    if not lead.may_use(parent(new.role)):
        lead.check_operator(f"change {new.role}, which is not below a role that it leads")
    before, after = dict(old.ListFields()), dict(new.ListFields())
    for field in before.keys() | after.keys():
        if field.name not in _LEADS_SETTINGS and before.get(field) != after.get(field):
            lead.check_operator(f"change the {field.name} of {new.role}")


def check_guarantees(
    lead: Principal, old: Mapping[str, RoleConfig], new: Mapping[str, RoleConfig]
) -> None:
    """A role that states no guarantee has the sum of its children's, which must not grow."""
    for subtree in lead.roles:
        if not lead.may_use(parent(subtree)):
            had = _guarantee(subtree, old)
            for name in _guarantee(subtree, new) - had:
                raise Denied(
                    f"{subtree} is guaranteed {format_amount(had[name])} {name}, and its lead "
                    "can only divide that; ask an operator for more"
                )


def check_room(lead: Principal, old: Collection[str], changed: Collection[str]) -> None:
    """The roles that are set in a lead's subtrees count as its own, whoever set them."""
    parts = Parts("roles with settings", "reset some")
    for role in old:
        parts.add(lead.name if lead.may_use(role) else "", 1)
    parts.check(lead.name, sum(role not in old for role in changed), limits.ROLES)


def _guarantee(subtree: str, configs: Mapping[str, RoleConfig]) -> Counter[str]:
    """For each resource, the sum over the highest roles that state an amount."""
    stated = {
        role: amounts_from_wire(config.guarantee.amounts)
        for role, config in configs.items()
        if is_within(role, subtree)
    }
    total: Counter[str] = Counter()
    for role, amounts in stated.items():
        for name, amount in amounts.items():
            if not any(name in stated.get(above, ()) for above in lineage(parent(role))):
                total[name] += amount
    return total
