"""Agents and external providers: what each has, what is free, and where to look for room."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from prorata_core.resources import Quantities, Resources
from prorata_master.allocator.state.amounts import (
    Amounts,
    Tally,
    charge_for,
    has_room,
    set_member,
)
from prorata_master.allocator.state.entities import Pool
from prorata_master.allocator.state.free_index import TIERS, FreeIndex

_TOTALS_SHARED = 256


class Pools:
    def __init__(self) -> None:
        self.by_id: dict[str, Pool] = {}
        self.externals: dict[Pool, None] = {}
        self.external_names: frozenset[str] = frozenset()
        self.smallest_units: dict[str, Quantities] = {}
        self.with_shared: dict[Pool, None] = {}
        self.with_providers: dict[Pool, None] = {}
        self.with_reservations: dict[Pool, None] = {}
        self.with_volume: dict[str, dict[Pool, None]] = {}
        self.dirty: dict[Pool, None] = {}  # The next cycle must visit these.
        self.quarantined: dict[Pool, None] = {}
        self.operators_only: dict[Pool, None] = {}
        self.avoided: dict[Pool, None] = {}  # These were passed over in the present layout.
        self.layout = 0  # This counts changes in what could ever fit where.
        self.index = FreeIndex()
        self._largest: Tally = {}  # No pool has ever had more of a resource.
        self._totals: dict[Resources, Resources] = {}

    def mark_dirty(self, pool: Pool) -> None:
        self.dirty[pool] = self.index.stale[pool] = None

    def set_total(self, pool: Pool, total: Resources) -> None:
        for volume_id in _volume_ids(pool.total):
            del self.with_volume[volume_id][pool]
            if not self.with_volume[volume_id]:
                del self.with_volume[volume_id]
        for volume_id in _volume_ids(total):
            self.with_volume.setdefault(volume_id, {})[pool] = None
        # Agents that are alike share one total, and so all that is worked out from it.
        if len(self._totals) > _TOTALS_SHARED:
            self._totals.clear()
        if (known := self._totals.get(total)) is None:
            known = self._totals[total] = total
            for name, amount in total.quantities.items():
                self._largest[name] = max(amount, self._largest.get(name, 0))
        total = known
        special = () if total.is_plain else total
        set_member(self.with_shared, pool, any(kind.shared for kind in special))
        set_member(self.with_providers, pool, any(kind.provider for kind in special))
        set_member(self.with_reservations, pool, any(kind.reservations for kind in special))
        pool.total, pool.charge = total, charge_for(total)
        pool.has_gpus = pool.is_agent and "gpus" in total.scalars
        pool.recount()
        if not pool.is_agent:
            self.external_names = frozenset(
                name for external in self.externals for name in cuttable(external.total)
            )
            self.index.best_for.clear()
        self.rearranged(pool)

    def rearranged(self, pool: Pool) -> None:
        """Something other than a grant has changed what the pool can offer."""
        self.layout += 1
        self.mark_dirty(pool)
        for external in self.reached_by(pool):
            self.mark_dirty(external)
        while self.avoided:  # What they were passed over for may be gone.
            self.mark_dirty(self.avoided.popitem()[0])

    def reached_by(self, agent: Pool) -> list[Pool]:
        return [pool for pool in self.externals if agent.id in pool.reach]

    def reaching(self, external: Pool) -> Iterator[Pool]:
        agents = (self.by_id.get(agent_id) for agent_id in external.reach)
        return (agent for agent in agents if agent and agent.active)

    def agents(self) -> Iterator[Pool]:
        return (pool for pool in self.by_id.values() if pool.is_agent)

    def large_enough(self, shape: Amounts) -> Iterator[Pool]:
        """The agents that could hold `shape` if they were empty, going by amounts alone."""
        own = self.on_agents(shape)
        agents = self.agents() if has_room(self._largest, own) else ()
        return (agent for agent in agents if has_room(agent.total.quantities.milli, own))

    def with_free(self) -> list[Pool]:
        """The active pools that have anything free."""
        self.index.refresh()
        return [*self.index.vacancy_of, *self.externals]

    def on_agents(self, shape: Amounts) -> Amounts:
        """The part of a shape that no external provider could supply."""
        if not self.external_names:
            return shape
        return {name: amount for name, amount in shape.items() if name not in self.external_names}

    def have_in_all(self, shape: Amounts, tasks: int) -> bool:
        """Whether the agents together have enough free. It makes the index ready for a search."""
        free = self.index.free()
        return all(free.get(name, 0) >= amount * tasks for name, amount in shape.items())

    def with_room(self, shape: Amounts, tasks: int = 1) -> Iterable[Pool]:
        """Agents that have `shape` free, in no order, unless `tasks` cannot all fit.

        Nothing may be granted while this is iterated.
        """
        if not (own := self.on_agents(shape)):
            return self.agents()
        tiers = TIERS if self.have_in_all(own, tasks) else ()
        return (a for tier in tiers for v in self.index.with_room(own, tier) for a in v.agents)


def cuttable(resources: Resources) -> Amounts:
    """The quantities that `Resources.take` can cut a shape from."""
    if not resources.is_plain:
        resources = resources.where(lambda kind: kind.volume is None and kind.source is None)
    return resources.quantities.milli


def _volume_ids(resources: Resources) -> dict[str, None]:
    return {} if resources.is_plain else {kind.volume.id: None for kind in resources if kind.volume}
