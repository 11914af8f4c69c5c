"""Parts of agents that are kept for bookings.

Booked capacity is an amount and not a place. It is used by whatever its role's subtree holds firmly
on that agent, and the rest of it is withheld from others.
"""

from collections.abc import Container, Iterable, Sequence

from prorata_core.resources import Kind, Quantities, Resources
from prorata_core.roles import is_within
from prorata_master.allocator.model import BookedCapacity, own_scalars
from prorata_master.allocator.state.amounts import add
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.entities import Allocation, Pool, Role


def set_booked_capacity(
    state: ClusterState, agent: Pool, bookings: Sequence[BookedCapacity]
) -> None:
    affected = {booking.role: None for booking in (*agent.bookings, *bookings)}
    named = {role: set(state.booked_by_role.get(role, ())) for role in affected}
    for some, sign in ((bookings, 1), (agent.bookings, -1)):
        for booking in some:
            add(state.booked_by_role.setdefault(booking.role, {}), booking.quantities.milli, sign)
    for name in affected:
        if named[name] - state.booked_by_role[name].keys() and name in state.tree.by_name:
            for role in state.tree.by_name[name].subtree():
                for client in role.clients.values():
                    state.clients.wake(client)  # it is no longer confined to its booked capacity
        if not state.booked_by_role[name]:
            del state.booked_by_role[name]
    agent.bookings = tuple(bookings)
    state.pools.rearranged(agent)
    state.revision = agent.revision = state.revision + 1


def held_firmly(allocs: Iterable[Allocation]) -> Quantities:
    return Quantities.sum(own_scalars(alloc.grant.resources) for alloc in allocs)


def unused(agent: Pool, allocs: Iterable[Allocation]) -> list[BookedCapacity]:
    """The agent's bookings, each less what `allocs` use of it."""
    used: dict[str, Quantities] = {}
    for alloc in allocs:
        for role in alloc.client.role.path:
            if any(booking.role == role.name for booking in agent.bookings):
                used[role.name] = used.get(role.name, Quantities()) + held_firmly([alloc])
                break
    left = []
    for booking in agent.bookings:
        spent = used.get(booking.role, Quantities())
        left.append(BookedCapacity(booking.role, booking.quantities - spent, booking.lendable))
        used[booking.role] = spent - booking.quantities
    return left


def bookable(agent: Pool) -> Quantities:
    """It is worked out once for each revision of the agent."""
    if agent.known_bookable is None or agent.known_bookable[0] != agent.revision:
        tasks = [alloc for alloc in agent.allocs if not alloc.is_offer]
        inside = total_of(agent.bookings) - total_of(unused(agent, tasks))
        outside = held_firmly(tasks) - inside
        agent.known_bookable = agent.revision, own_scalars(agent.total) - outside
    return agent.known_bookable[1]


def intruding_offers(agent: Pool, going: Container[Allocation]) -> list[Allocation]:
    """The firm offers, newest first, that were made before a booking and would run inside it."""
    staying = [alloc for alloc in agent.allocs if alloc not in going]

    def excess() -> Quantities:
        return held_firmly(staying) + total_of(unused(agent, staying)) - own_scalars(agent.total)

    intruding = []
    for offer in [alloc for alloc in reversed(staying) if alloc.is_offer]:
        if not (before := excess()):
            break
        staying.remove(offer)
        if excess() == before:
            staying.append(offer)
        else:
            intruding.append(offer)
    return intruding


def total_of(bookings: Iterable[BookedCapacity]) -> Quantities:
    return Quantities.sum(booking.quantities for booking in bookings)


def withheld_from_all(state: ClusterState, agent: Pool, free: Resources) -> Resources:
    """The part of `free` that bookings keep from the firm work of everyone who wants something."""
    owners = (state.tree.by_name.get(booking.role) for booking in agent.bookings)
    if any(owner and owner.share.ready for owner in owners):
        return Resources()
    return withheld(state, agent, state.tree.root, free, borrowing=False)


def withheld(
    state: ClusterState,
    agent: Pool,
    role: Role,
    free: Resources,
    borrowing: bool,
    empty: bool = False,
) -> Resources:
    """The part of `free` that bookings keep from `role`. `empty` supposes that no task runs."""
    confined = {name for node in role.path for name in state.booked_by_role.get(node.name, ())}
    if not agent.bookings and (borrowing or not confined):
        return Resources()
    allocs = () if empty else agent.allocs
    left = unused(agent, allocs)
    have = own_scalars(free)
    allowed = have - total_of(booking for booking in left if not booking.lendable)
    if not borrowing:
        outside = allowed & (own_scalars(agent.total) - held_firmly(allocs) - total_of(left))
        inside = have & total_of(e for e in left if is_within(role.name, e.role))
        allowed = Quantities({n: (inside if n in confined else outside)[n] for n in have})
    return Resources({Kind(name): amount for name, amount in (have - allowed).items()})
