"""Parts of agents that are kept for bookings.

An earmark is an amount and not a place: it is used by whatever its role's subtree holds firmly on
that agent, and the rest of it is withheld from others.
"""

from collections.abc import Container, Iterable, Sequence

from prorata_core.resources import Kind, Quantities, Resources
from prorata_core.roles import is_within
from prorata_master.allocator.model import Earmark
from prorata_master.allocator.state.amounts import add
from prorata_master.allocator.state.ledger import Entry, Ledger
from prorata_master.allocator.state.pools import Pool
from prorata_master.allocator.state.role_tree import Role


def set_earmarks(ledger: Ledger, agent: Pool, earmarks: Sequence[Earmark]) -> None:
    affected = {earmark.role: None for earmark in (*agent.earmarks, *earmarks)}
    named = {role: set(ledger.earmarked.get(role, ())) for role in affected}
    for some, sign in ((earmarks, 1), (agent.earmarks, -1)):
        for earmark in some:
            add(ledger.earmarked.setdefault(earmark.role, {}), earmark.quantities.milli, sign)
    for name in affected:
        if named[name] - ledger.earmarked[name].keys() and name in ledger.tree.by_name:
            for role in ledger.tree.by_name[name].subtree():
                for client in role.clients.values():
                    ledger.clients.wake(client)  # it is no longer confined to its earmarks
        if not ledger.earmarked[name]:
            del ledger.earmarked[name]
    agent.earmarks = tuple(earmarks)
    ledger.pools.rearranged(agent)
    ledger.revision += 1


def own_scalars(resources: Resources) -> Quantities:
    """What can be earmarked: an agent's own firm, unreserved scalars."""
    if not resources.is_plain:
        resources = resources.where(lambda kind: kind == Kind(kind.name))
    return resources.scalars


def held_firmly(entries: Iterable[Entry]) -> Quantities:
    return Quantities.sum(own_scalars(entry.grant.resources) for entry in entries)


def unused(agent: Pool, entries: Iterable[Entry]) -> list[Earmark]:
    """The agent's earmarks, each less what `entries` use of it."""
    used: dict[str, Quantities] = {}
    for entry in entries:
        for role in entry.client.role.path:
            if any(earmark.role == role.name for earmark in agent.earmarks):
                used[role.name] = used.get(role.name, Quantities()) + held_firmly([entry])
                break
    left = []
    for earmark in agent.earmarks:
        spent = used.get(earmark.role, Quantities())
        left.append(Earmark(earmark.role, earmark.quantities - spent, earmark.lendable))
        used[earmark.role] = spent - earmark.quantities
    return left


def earmarkable(agent: Pool) -> Quantities:
    tasks = [entry for entry in agent.entries if not entry.is_offer]
    inside = total_of(agent.earmarks) - total_of(unused(agent, tasks))
    return own_scalars(agent.total) - (held_firmly(tasks) - inside)


def intruding_offers(agent: Pool, going: Container[Entry]) -> list[Entry]:
    """The firm offers, newest first, that were made before an earmark and would run inside it."""
    staying = [entry for entry in agent.entries if entry not in going]

    def excess() -> Quantities:
        return held_firmly(staying) + total_of(unused(agent, staying)) - own_scalars(agent.total)

    intruding = []
    for offer in [entry for entry in reversed(staying) if entry.is_offer]:
        if not (before := excess()):
            break
        staying.remove(offer)
        if excess() == before:
            staying.append(offer)
        else:
            intruding.append(offer)
    return intruding


def total_of(earmarks: Iterable[Earmark]) -> Quantities:
    return Quantities.sum(earmark.quantities for earmark in earmarks)


def withheld_from_all(ledger: Ledger, agent: Pool, free: Resources) -> Resources:
    """The part of `free` that earmarks keep from the firm work of everyone who wants something."""
    owners = (ledger.tree.by_name.get(earmark.role) for earmark in agent.earmarks)
    if any(owner and owner.share.ready for owner in owners):
        return Resources()
    return withheld(ledger, agent, ledger.tree.root, free, borrowing=False)


def withheld(
    ledger: Ledger, agent: Pool, role: Role, free: Resources, borrowing: bool, empty: bool = False
) -> Resources:
    """The part of `free` that earmarks keep from `role`. `empty` supposes that no task runs."""
    confined = {name for node in role.path for name in ledger.earmarked.get(node.name, ())}
    if not agent.earmarks and (borrowing or not confined):
        return Resources()
    entries = () if empty else agent.entries
    left = unused(agent, entries)
    have = own_scalars(free)
    allowed = have - total_of(earmark for earmark in left if not earmark.lendable)
    if not borrowing:
        outside = allowed & (own_scalars(agent.total) - held_firmly(entries) - total_of(left))
        inside = have & total_of(e for e in left if is_within(role.name, e.role))
        allowed = Quantities({n: (inside if n in confined else outside)[n] for n in have})
    return Resources({Kind(name): amount for name, amount in (have - allowed).items()})
