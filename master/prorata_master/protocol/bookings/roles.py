"""Where bookings meet the role tree: each plan's terms, and the roles that bookings occupy."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from prorata_core.errors import Conflict
from prorata_core.resources import Quantities
from prorata_core.resources.messages import quantities_from_wire
from prorata_core.roles import is_within, lineage, parent
from prorata_core.wire.master_pb2 import RoleConfig
from prorata_master.plan.model import Booking, Caps, Definition, PlanTerms
from prorata_master.plan.registry import BookingRegistry
from prorata_master.protocol.state.state import State


def terms_of(configs: Mapping[str, RoleConfig]) -> dict[str, PlanTerms]:
    """The terms of each bookable role. A role that states no guarantee has its children's."""
    if not any(config.bookable for config in configs.values()):
        return {}
    below: defaultdict[str, Quantities] = defaultdict(Quantities)
    terms = {}
    every_role = {ancestor for role in configs for ancestor in lineage(role)}
    for role in sorted(every_role, reverse=True):  # children before their parents
        config = configs.get(role, RoleConfig())
        stated = quantities_from_wire(config.guarantee)
        below[parent(role)] += stated | below[role]
        if config.bookable:
            caps = config.booking_caps
            limits = Caps(caps.at_once, caps.average, round(caps.window_seconds))
            terms[role] = PlanTerms(stated - below[role], limits)
    return dict(sorted(terms.items()))


def bookings_over(registry: BookingRegistry, role: str) -> Iterator[Booking]:
    """The bookings, finished or not, whose role is `role` or above it."""
    return filter(None, map(registry.of_task_role, lineage(role)))


def check_unbooked(registry: BookingRegistry, role: str, action: str) -> None:
    for booking in bookings_over(registry, role):
        if not booking.outcome:
            raise Conflict(
                f"{role} belongs to the booking {booking.name}, and cannot {action}; "
                "use another role, or cancel the booking"
            )


def check_terms(registry: BookingRegistry, terms: Mapping[str, PlanTerms]) -> None:
    """A plan may shrink under its bookings, but not cease to cover a resource that they use."""
    lost = {
        role: {
            name for name in plan.terms.target if role not in terms or not terms[role].target[name]
        }
        for role, plan in registry.plans.items()
    }
    for booking in registry.live.values() if any(lost.values()) else ():
        role = booking.definition.role
        if used := [
            n for stage in booking.definition.stages for n in stage.shape if n in lost[role]
        ]:
            raise Conflict(
                f"{role} would have no {used[0]} left to book, and the booking {booking.name} "
                "counts on it; cancel its bookings first"
            )


def check_vacant(state: State, definition: Definition, owner: str) -> None:
    """A new booking's role must not be one that is already in use."""
    role = definition.task_role
    if use := next(_uses_of(state, role, owner), None):
        raise Conflict(f"the booking would run in {role}, which {use}; choose another name")


def _uses_of(state: State, role: str, owner: str) -> Iterator[str]:
    if any(is_within(configured, role) for configured in state.roles):
        yield "is a role with settings of its own"
    for framework in state.frameworks.values():
        stranger = not framework.principal.may_touch(owner)
        if stranger and any(is_within(own, role) for own in framework.roles):
            yield f"a framework of {framework.principal.name} is subscribed to"
    for grant in state.allocator.grants(role):
        if grant not in state.offers and not any(kind.revocable for kind in grant.resources):
            yield "has tasks running"
    reservable = [pool.converted for pool in state.pools.values()]
    reservable += [agent.resources for agent in state.agents.values()]
    for resources in reservable:
        if any(is_within(r.role, role) for kind in resources for r in kind.reservations):
            yield "has resources reserved to it"
