"""Where a hold goes: on the agents whose room comes free first."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from itertools import chain, islice

from prorata_master.allocator.cycle.hold import Hold
from prorata_master.allocator.placement.availability import Availability
from prorata_master.allocator.placement.openings import Opening, openings_on, quota_free_at
from prorata_master.allocator.placement.placer import Placer
from prorata_master.allocator.state.amounts import add
from prorata_master.allocator.state.entities import Pool
from prorata_master.allocator.state.set_asides import SetAside

# Beyond those that a hold needs, this many agents are compared.
_AGENTS_COMPARED = 64
_AGENTS_COMPARED_WITHOUT_LIMITS = 4


def scarcest(placer: Placer) -> str:
    state, shape = placer.view.state, placer.group.shape
    free = dict(state.pools.index.free())
    for external in state.pools.externals:
        add(free, external.free.quantities.milli)
    free |= {name: min(most, free.get(name, 0)) for name, most in placer.allowance.items()}
    return min(shape, key=lambda name: free.get(name, 0) / shape[name])


def survey(hold: Hold, placer: Placer, agent: Pool, roaming: Iterable[Hold], alone: bool) -> bool:
    """Find openings for a new hold, unless quota is what it waits for or a rival has them.

    It starts at `agent`, and goes no further if it is to be there `alone`. A gang's rivals are
    the `roaming` holds, wherever they are.
    """
    view, gang = placer.view, hold.group.demand.gang
    state = view.state
    if not (placer.quota_allows(gang) or placer.has_reservations()):
        return not alone and not _has_rival(view, hold, view.on_quota())
    if gang > 1 and _has_rival(view, hold, (other for other in roaming if other.pools)):
        return False
    if not look_at(hold, placer, agent) or alone:
        return bool(hold.openings)
    spare = _AGENTS_COMPARED if state.timed_tasks else _AGENTS_COMPARED_WITHOUT_LIMITS
    roomy = state.pools.index.with_most(hold.scarce)
    everywhere = state.timed_tasks or gang > 1
    others = chain(roomy, state.pools.agents()) if everywhere else islice(roomy, spare)
    seen, found = {agent}, len(hold.openings[agent])
    for other in others:
        if other not in seen:
            seen.add(other)
            if found >= gang and not hold.group.demand.same and (spare := spare - 1) < 0:
                break
            found += look_at(hold, placer, other)
    return True


def look_at(hold: Hold, placer: Placer, agent: Pool) -> int:
    """Note an agent's openings, and return how many it has."""
    view = placer.view
    asides, openings = view.state.set_asides.on.get(agent, ()), []
    is_open = agent.is_agent and view.client not in view.state.filters.on.get(agent, ())
    if is_open and (hold in asides or not _has_rival(view, hold, asides)):
        openings = openings_on(placer, agent, hold.grows)
    if openings:
        hold.openings[agent] = openings
    else:
        hold.openings.pop(agent, None)
    return len(openings)


def choose(hold: Hold, tried: Collection[Pool]) -> list[Opening]:
    """One gang's worth of openings, in the order in which they come, or none.

    Agents that an earlier hold `tried` in vain come last.
    """
    demand = hold.group.demand

    def lateness(opening: Opening) -> tuple[float, bool, float]:
        return opening.at, opening.at == math.inf and opening.agent in tried, opening.missing

    by_value: dict[str | None, list[Opening]] = {}
    for agent, openings in hold.openings.items():
        by_value.setdefault(agent.label(demand.same), []).extend(openings)
    enough = [sorted(some, key=lateness) for some in by_value.values() if len(some) >= demand.gang]
    if not enough:
        return []
    best = min(enough, key=lambda some: lateness(some[demand.gang - 1]))
    start = best[demand.gang - 1].at
    if not math.isfinite(start):
        return best[: demand.gang]
    # A reservation takes what comes free just in time, and leaves what is free now to others.
    return [opening for opening in best if opening.at <= start][-demand.gang :]


def start_of(placer: Placer, chosen: list[Opening]) -> float | None:
    """When time limits free the `chosen` room or, with none, the quota."""
    at = chosen[-1].at if chosen else quota_free_at(placer)
    return at if math.isfinite(at) else None


def _has_rival(view: Availability, hold: Hold, asides: Iterable[SetAside]) -> bool:
    return any(
        isinstance(other, Hold) and other.scarce == hold.scarce and view.is_bound_by(other)
        for other in asides
    )
