"""Agents and external providers: what each has, what is free, and where to look for room."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain

from prorata_core.resources import Quantities, Resources
from prorata_master.allocator.state.amounts import (
    NOTHING,
    Amounts,
    Tally,
    add,
    charge_for,
    set_member,
)
from prorata_master.allocator.state.entities import EMPTY, Pool


class Pools:
    """Pools are indexed by the magnitude of each free resource, so a search skips full ones."""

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
        self.unindexed: dict[Pool, None] = {}  # These may be in the wrong buckets.
        self.quarantined: dict[Pool, None] = {}
        self.avoided: dict[Pool, None] = {}  # These were passed over in the present layout.
        self.layout = 0  # This counts changes in what could ever fit where.
        self._with_free: dict[Pool, None] = {}
        self._free_index: dict[str, dict[int, dict[Pool, None]]] = {}
        self._free: Tally = {}

    def mark_dirty(self, pool: Pool) -> None:
        self.dirty[pool] = self.unindexed[pool] = None

    def set_total(self, pool: Pool, total: Resources) -> None:
        for volume_id in _volume_ids(pool.total):
            del self.with_volume[volume_id][pool]
            if not self.with_volume[volume_id]:
                del self.with_volume[volume_id]
        for volume_id in _volume_ids(total):
            self.with_volume.setdefault(volume_id, {})[pool] = None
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

    def with_free(self) -> list[Pool]:
        """The active pools that have anything free."""
        self.reindex()
        return [*self._with_free, *self.externals]

    def with_room(self, shape: Amounts, tasks: int = 1) -> Iterable[Pool]:
        """Agents that may have room for `shape`, fullest first, unless `tasks` cannot all fit.

        Nothing may be granted while this is iterated.
        """
        self.reindex()
        best: list[dict[Pool, None]] | None = None
        fewest = 0
        own = [(name, amount) for name, amount in shape.items() if name not in self.external_names]
        for name, amount in own:
            if self._free.get(name, 0) < amount * tasks:
                return ()
            least = amount.bit_length()
            buckets = [
                bucket for size, bucket in sorted(self._free_index[name].items()) if size >= least
            ]
            pools = sum(map(len, buckets))
            if best is None or pools < fewest:
                best, fewest = buckets, pools
        return self.agents() if best is None else _having(chain.from_iterable(best), own)

    def reindex(self) -> None:
        for pool in self.unindexed:
            with_free = pool.active and pool.is_agent and pool.free is not EMPTY
            free = pool.free.quantities.milli if with_free else NOTHING
            if free != pool.indexed:
                self._index(pool, free)
        self.unindexed.clear()

    def _index(self, pool: Pool, free: Amounts) -> None:
        for name, amount in pool.indexed.items():
            if amount.bit_length() != free.get(name, 0).bit_length():
                del self._free_index[name][amount.bit_length()][pool]
        for name, amount in free.items():
            self._free_index.setdefault(name, {}).setdefault(amount.bit_length(), {})[pool] = None
        add(self._free, pool.indexed, -1)
        add(self._free, free)
        pool.indexed = free
        set_member(self._with_free, pool, bool(free))


def cuttable(resources: Resources) -> Amounts:
    """The quantities that `Resources.take` can cut a shape from."""
    if not resources.is_plain:
        resources = resources.where(lambda kind: kind.volume is None and kind.source is None)
    return resources.quantities.milli


def _having(pools: Iterable[Pool], amounts: list[tuple[str, int]]) -> Iterator[Pool]:
    """Most agents of a fragmented cluster lack one thing or another. A placer costs far more."""
    for pool in pools:
        free = pool.indexed
        for name, amount in amounts:
            if free.get(name, 0) < amount:
                break
        else:
            yield pool


def _volume_ids(resources: Resources) -> dict[str, None]:
    return {kind.volume.id: None for kind in resources if kind.volume}
