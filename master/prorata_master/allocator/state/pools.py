"""Agents and external providers: what each has, what is free, and where to look for room."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING

from prorata_core.resources import Amount, Kind, Quantities, Resources
from prorata_master.allocator.model import Earmark, Quarantine
from prorata_master.allocator.state.amounts import (
    NOTHING,
    Amounts,
    Tally,
    add,
    charge_for,
    file_under,
)

if TYPE_CHECKING:
    from prorata_master.allocator.state.ledger import Entry

EMPTY = Resources()


class Pool:
    __slots__ = (
        "_undo", "active", "attributes", "charge", "earmarks", "entries", "free", "has_gpus",
        "hostname", "id", "overdrawn", "quarantine", "reach", "shelves", "total",
    )  # fmt: skip

    def __init__(
        self, pool_id: str, hostname: str, attributes: Mapping[str, str], external: bool = False
    ) -> None:
        self.id = pool_id
        self.hostname = hostname
        self.attributes = attributes
        self.reach: dict[str, None] | None = {} if external else None
        self.active = True
        self.quarantine: Quarantine | None = None
        self.total = self.free = EMPTY
        self.charge = charge_for(EMPTY)  # for all of `total`
        self.has_gpus = False
        self.overdrawn = False  # whether more is held than there is
        self.entries: dict[Entry, None] = {}
        self.earmarks: Sequence[Earmark] = ()
        self.shelves: Amounts = NOTHING
        # What came back last, and `free` before it did. Mostly the same goes out again.
        self._undo: tuple[Resources, Resources] | None = None

    def source_of(self, resources: Resources) -> Resources:
        """What holding `resources` takes out of `free`.

        Revocable resources come from the extra ones first, and then are ordinary ones, lent.
        """
        if resources.is_plain:
            return resources
        drawn: list[tuple[Kind, Amount]] = []
        for kind, amount in resources.items():
            if kind.revocable:
                asked = Resources({kind: amount})
                lent = asked - self.free
                drawn += (asked - lent).items()
                drawn += lent.relabel(lambda kind: kind._replace(revocable=False)).items()
            elif not kind.shared:
                drawn.append((kind, amount))
        return Resources.of(drawn)

    def draw(self, drawn: Resources) -> None:
        if drawn is self.free:
            self.free = EMPTY
        elif (undo := self._undo) and undo[0] == drawn:
            self.free = undo[1]
        else:
            self.overdrawn = self.overdrawn or not drawn <= self.free
            self.free -= drawn
        self._undo = None

    def restore(self, drawn: Resources) -> None:
        """Its entry has been removed."""
        if self.overdrawn:
            self.recount()
        else:
            self._undo = (drawn, self.free)
            self.free = self.free + drawn if self.entries else self.total

    def recount(self) -> None:
        self.free, self.overdrawn, self._undo = self.total, False, None
        for entry in self.entries:
            self.draw(entry.drawn)


class Pools:
    """Pools are shelved by the magnitude of each free resource, so a search skips full ones."""

    def __init__(self) -> None:
        self.by_id: dict[str, Pool] = {}
        self.externals: dict[Pool, None] = {}
        self.external_names: frozenset[str] = frozenset()
        self.smallest_units: dict[str, Quantities] = {}
        self.with_shared: dict[Pool, None] = {}
        self.with_providers: dict[Pool, None] = {}
        self.with_reservations: dict[Pool, None] = {}
        self.with_volume: dict[str, dict[Pool, None]] = {}
        self.fresh: dict[Pool, None] = {}  # those that the next cycle must visit
        self.moved: dict[Pool, None] = {}  # those that may be on the wrong shelves
        self.quarantined: dict[Pool, None] = {}
        self.shunned: dict[Pool, None] = {}  # passed over for others, in the present layout
        self.layout = 0  # counts changes in what could ever fit where
        self._stocked: dict[Pool, None] = {}
        self._shelves: dict[str, dict[int, dict[Pool, None]]] = {}
        self._free: Tally = {}

    def touch(self, pool: Pool) -> None:
        self.fresh[pool] = self.moved[pool] = None

    def set_total(self, pool: Pool, total: Resources) -> None:
        for volume_id in _volume_ids(pool.total):
            del self.with_volume[volume_id][pool]
            if not self.with_volume[volume_id]:
                del self.with_volume[volume_id]
        for volume_id in _volume_ids(total):
            self.with_volume.setdefault(volume_id, {})[pool] = None
        special = () if total.is_plain else total
        file_under(self.with_shared, pool, any(kind.shared for kind in special))
        file_under(self.with_providers, pool, any(kind.provider for kind in special))
        file_under(self.with_reservations, pool, any(kind.reservations for kind in special))
        pool.total, pool.charge = total, charge_for(total)
        pool.has_gpus = pool.reach is None and "gpus" in total.scalars
        pool.recount()
        if pool.reach is not None:
            self.external_names = frozenset(
                name for external in self.externals for name in takeable(external.total)
            )
        self.rearranged(pool)

    def rearranged(self, pool: Pool) -> None:
        """Something other than a grant has changed what the pool can offer."""
        self.layout += 1
        self.touch(pool)
        for external in self.reached_by(pool):
            self.touch(external)
        while self.shunned:  # What they were passed over for may be gone.
            self.touch(self.shunned.popitem()[0])

    def reached_by(self, agent: Pool) -> list[Pool]:
        return [pool for pool in self.externals if agent.id in (pool.reach or ())]

    def reaching(self, external: Pool) -> Iterator[Pool]:
        agents = (self.by_id.get(agent_id) for agent_id in external.reach or ())
        return (agent for agent in agents if agent and agent.active)

    def agents(self) -> Iterator[Pool]:
        return (pool for pool in self.by_id.values() if pool.reach is None)

    def stocked(self) -> list[Pool]:
        """The active pools that have anything free."""
        self.reshelve()
        return [*self._stocked, *self.externals]

    def with_room(self, shape: Amounts, tasks: int = 1) -> Iterable[Pool]:
        """Agents that may have room for `shape`, fullest first, unless `tasks` cannot all fit.

        Nothing may be granted while this is iterated.
        """
        self.reshelve()
        best: list[dict[Pool, None]] | None = None
        fewest = 0
        own = [(name, amount) for name, amount in shape.items() if name not in self.external_names]
        for name, amount in own:
            if self._free.get(name, 0) < amount * tasks:
                return ()
            least = amount.bit_length()
            shelves = [
                shelf for size, shelf in sorted(self._shelves[name].items()) if size >= least
            ]
            pools = sum(map(len, shelves))
            if best is None or pools < fewest:
                best, fewest = shelves, pools
        return self.agents() if best is None else _stocking(chain.from_iterable(best), own)

    def reshelve(self) -> None:
        for pool in self.moved:
            stocked = pool.active and pool.reach is None and pool.free is not EMPTY
            free = pool.free.quantities.milli if stocked else NOTHING
            if free != pool.shelves:
                self._shelve(pool, free)
        self.moved.clear()

    def _shelve(self, pool: Pool, free: Amounts) -> None:
        for name, amount in pool.shelves.items():
            if amount.bit_length() != free.get(name, 0).bit_length():
                del self._shelves[name][amount.bit_length()][pool]
        for name, amount in free.items():
            self._shelves.setdefault(name, {}).setdefault(amount.bit_length(), {})[pool] = None
        add(self._free, pool.shelves, -1)
        add(self._free, free)
        pool.shelves = free
        file_under(self._stocked, pool, bool(free))


def takeable(resources: Resources) -> Amounts:
    """The quantities that `Resources.take` can cut a shape from."""
    if not resources.is_plain:
        resources = resources.where(lambda kind: kind.volume is None and kind.source is None)
    return resources.quantities.milli


def _stocking(pools: Iterable[Pool], amounts: list[tuple[str, int]]) -> Iterator[Pool]:
    """Most agents of a fragmented cluster lack one thing or another. A trial costs far more."""
    for pool in pools:
        free = pool.shelves
        for name, amount in amounts:
            if free.get(name, 0) < amount:
                break
        else:
            yield pool


def _volume_ids(resources: Resources) -> dict[str, None]:
    return {kind.volume.id: None for kind in resources if kind.volume}
