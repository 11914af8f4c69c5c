"""Where unmet guarantees of CPUs are kept: on as few agents as will hold them.

Headroom keeps only a sum, which may be scattered in holes too small for any task. The agents
chosen here need not be free yet. As their tasks end, others' new tasks go to the holes instead.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from heapq import nlargest
from itertools import chain, islice
from weakref import WeakKeyDictionary

from prorata_core.resources import Quantities
from prorata_master.allocator.state.amounts import Tally, accelerator_in, add
from prorata_master.allocator.state.demand import DemandGroup
from prorata_master.allocator.state.entities import Pool, Role
from prorata_master.allocator.state.pools import Pools
from prorata_master.allocator.state.set_asides import SetAsides

# What this many pieces do not hold is kept only as a sum, which bounds the work on a large cluster.
_PIECES = 16
_SAMPLE = 16


class GuaranteedRoom:
    def __init__(self, pools: Pools, set_asides: SetAsides) -> None:
        self._pools = pools
        self._set_asides = set_asides
        self.on: dict[Pool, dict[Role, Quantities]] = {}
        # For each group that has asked since the room moved, whether it could ever run beside it.
        self.fits_beside: WeakKeyDictionary[DemandGroup, bool] = WeakKeyDictionary()
        self._layout = 0
        self._premises: object = None  # The agents were last chosen from these.

    def kept_from(self, role: Role, agent: Pool) -> dict[Role, Quantities]:
        """The pieces on an agent that `role` has no part in."""
        return {whose: kept for whose, kept in self.on[agent].items() if whose not in role.path}

    def arrange(self, roles: Iterable[Role], lent: Iterable[Pool]) -> None:
        """Choose the agents anew. The next round looks at whatever has been let go."""
        pools = self._pools
        largest = nlargest(_PIECES, filter(_lacks_only_cpus, roles), key=lambda r: r.unmet["cpus"])
        agents, held = self._candidates(lent) if largest else [], self._set_asides.on
        premises = (
            pools.layout,
            [(role, dict(role.unmet)) for role in largest],
            [(agent, agent.revision, agent in held) for agent in agents],
        )
        if premises == self._premises:
            return
        self._premises = premises
        on = _pieces(largest, [_Site(agent, agent in held) for agent in agents])
        if on == self.on and self._layout == pools.layout:
            return
        for agent, pieces in self.on.items():
            if on.get(agent) != pieces and agent.active:
                pools.mark_dirty(agent)
        # A group that could not run beside the room in its new place is no longer bound by it.
        for agent in on if any(self.fits_beside.values()) else ():
            pools.mark_dirty(agent)
        self.on, self._layout = on, pools.layout
        self.fits_beside.clear()

    def _candidates(self, lent: Iterable[Pool]) -> list[Pool]:
        """Those in use come first, so that the room does not move between equals."""
        pools = self._pools
        pools.index.refresh()
        sources = pools.index.with_most("cpus"), lent
        samples = (islice(filter(_is_open, some), _SAMPLE) for some in sources)
        return [*dict.fromkeys(chain(filter(_is_open, self.on), *samples))]


def _lacks_only_cpus(role: Role) -> bool:
    """CPUs that go with accelerators are kept beside those, by `Companions`."""
    return "cpus" in role.unmet and not accelerator_in(role.unmet)


def _is_open(pool: Pool) -> bool:
    restricted = pool.quarantine or pool.bookings or pool.operators_only
    return pool.is_agent and pool.active and not restricted


def _pieces(roles: Iterable[Role], sites: Collection[_Site]) -> dict[Pool, dict[Role, Quantities]]:
    on: dict[Pool, dict[Role, Quantities]] = {}
    count = 0
    for role in roles:
        if count == _PIECES:
            break
        left = role.unmet["cpus"]
        merits = {site: site.merit(role, left) for site in sites}
        while left and merits and count < _PIECES:
            site = max(merits, key=merits.__getitem__)
            if merits[site][0] > left:  # Less is wanted now than the best site has.
                merits = {each: each.merit(role, left) for each in merits}
                continue
            del merits[site]
            if piece := site.cut(role, left):
                on.setdefault(site.agent, {})[role] = piece
                left, count = left - piece["cpus"], count + 1
    return on


class _Site:
    """What one agent has left for pieces: in all, and now, counting what is lent as free."""

    def __init__(self, agent: Pool, is_held: bool) -> None:
        self.agent = agent
        self._is_held = is_held
        self._size: Tally = dict(agent.charge.firm)
        self._room: Tally = dict(agent.charge.firm)
        self._used: dict[Role, int] = {}
        for alloc in agent.allocs:
            add(self._room, alloc.charge.firm, -1)
            for role in alloc.client.role.quota_ancestors:
                self._used[role] = self._used.get(role, 0) + alloc.charge.firm.get("cpus", 0)

    def merit(self, role: Role, cpus: int) -> tuple[float, ...]:
        """The largest piece is best, and then the one nearest to being free.

        Then comes an agent that no hold is draining, then one with GPUs, which other CPU tasks
        should leave alone anyway, and last the smallest hole.
        """
        piece = self._piece(role, cpus)
        ready = min((self._room.get(name, 0) / piece[name] for name in piece), default=0)
        size, hole = piece.get("cpus", 0), self._room.get("cpus", 0)
        return size, min(ready, 1), not self._is_held, self.agent.has_gpus, -hole

    def cut(self, role: Role, cpus: int) -> Quantities:
        piece = self._piece(role, cpus)
        add(self._size, piece, -1)
        add(self._room, piece, -1)
        return Quantities(piece)

    def _piece(self, role: Role, cpus: int) -> Tally:
        """Up to so many CPUs, with their part of any memory that the guarantee names."""
        cpus = min(cpus, self._size.get("cpus", 0) - self._used.get(role, 0))
        if cpus <= 0:
            return {}
        mem = min(role.unmet.get("mem", 0) * cpus // role.unmet["cpus"], self._size.get("mem", 0))
        return {"cpus": cpus, "mem": mem} if mem else {"cpus": cpus}
