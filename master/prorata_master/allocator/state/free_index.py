"""Where there is room. Agents with the same resources free are one entry, however many they are."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain

from prorata_core.resources import Quantities, Resources
from prorata_master.allocator.state.amounts import Amounts, Tally, accelerator_in, add, has_room
from prorata_master.allocator.state.entities import EMPTY, Pool
from prorata_master.allocator.state.ranking import Ranking

Tier = tuple[bool, bool]
"""Whether an agent has an accelerator free, and whether it is idle. Low tiers fill first."""

TIERS: tuple[Tier, ...] = ((False, False), (False, True), (True, False), (True, True))


class Vacancy:
    """What some agents each have free, out of the same total."""

    __slots__ = ("accelerator", "agents", "counted", "free", "key", "size", "tier", "total")

    def __init__(self, free: Quantities, total: Quantities) -> None:
        self.key = free, total
        self.free, self.total = free.milli, total.milli
        self.accelerator = accelerator_in(self.free)
        self.tier: Tier = bool(self.accelerator), self.free == self.total
        self.size = free[self.accelerator], free["cpus"], free["mem"]
        self.counted = 0  # The total of what is free includes this many of its agents.
        # Agents mostly leave from the front, after which a plain dict is slow to iterate.
        self.agents: OrderedDict[Pool, None] = OrderedDict()


class FreeIndex:
    """Vacancies are kept by the magnitude of each free resource, so a search skips small ones."""

    def __init__(self) -> None:
        self.stale: dict[Pool, None] = {}  # These may have changed since they were indexed.
        self.vacancy_of: dict[Pool, Vacancy] = {}
        self.best_for: dict[Quantities, Vacancy] = {}  # By shape, until the vacancies change.
        self._free: Tally = {}
        self._uncounted: dict[Vacancy, None] = {}
        self._last_found: tuple[Resources, Resources, Vacancy | None] = EMPTY, EMPTY, None
        self._vacancies: dict[tuple[Quantities, Quantities], Vacancy] = {}
        self._buckets: dict[tuple[Tier, str], dict[int, dict[Vacancy, None]]] = {}
        self._by_amount: dict[str, Ranking[Vacancy]] = {}  # It has only names that were asked for.

    def refresh(self) -> None:
        for pool in self.stale:
            old, new = self.vacancy_of.get(pool), None
            if pool.active and pool.is_agent and pool.free is not EMPTY:
                free, total, new = self._last_found
                if pool.free is not free or pool.total is not total or not (new and new.agents):
                    new = self._find(pool)
            if new is old:
                continue
            if new:
                new.agents[pool] = None
                self.vacancy_of[pool] = new
                self._uncounted[new] = None
            else:
                del self.vacancy_of[pool]
            if old:
                del old.agents[pool]
                self._uncounted[old] = None
                if not old.agents:
                    self._close(old)
        self.stale.clear()

    def free(self) -> Amounts:
        """What the active agents have free in all."""
        self.refresh()
        for vacancy in self._uncounted:
            self._count(vacancy)
        self._uncounted.clear()
        return self._free

    def with_room(self, shape: Amounts, tier: Tier) -> Iterator[Vacancy]:
        """The vacancies of a tier that hold `shape`, roughly the smallest first."""
        best: list[dict[Vacancy, None]] = []
        fewest = None
        accelerator = accelerator_in(shape)
        for name in (accelerator,) if accelerator else shape:
            by_size, least = self._buckets.get((tier, name)), shape[name].bit_length()
            buckets = (
                [by_size[size] for size in sorted(by_size) if size >= least] if by_size else []
            )
            count = sum(map(len, buckets))
            if fewest is None or count < fewest:
                best, fewest = buckets, count
            if count <= 1:
                break
        for vacancy in chain.from_iterable(best):
            if has_room(vacancy.free, shape):
                yield vacancy

    def with_most(self, name: str) -> Iterator[Pool]:
        """The agents that have any of a resource free, roughly those with the most first."""
        buckets = [item for tier in TIERS for item in self._buckets.get((tier, name), {}).items()]
        for _, bucket in sorted(buckets, key=lambda item: -item[0]):
            for vacancy in bucket:
                yield from vacancy.agents

    def by_amount(self, name: str) -> Iterator[Vacancy]:
        """The vacancies that have any of a resource, exactly those with the most first."""
        if name in self.free() and name not in self._by_amount:
            ranking = self._by_amount[name] = Ranking()
            having = (vacancy for vacancy in self._vacancies.values() if name in vacancy.free)
            for vacancy in sorted(having, key=lambda vacancy: -vacancy.free[name]):
                ranking.put(vacancy, -vacancy.free[name])
        return (vacancy for _, vacancy in self._by_amount.get(name, ()))

    def _find(self, agent: Pool) -> Vacancy | None:
        key = agent.free.quantities, agent.total.quantities
        vacancy = self._vacancies.get(key) or (self._open(Vacancy(*key)) if agent.free else None)
        self._last_found = agent.free, agent.total, vacancy
        return vacancy

    def _count(self, vacancy: Vacancy) -> None:
        add(self._free, vacancy.free, len(vacancy.agents) - vacancy.counted)
        vacancy.counted = len(vacancy.agents)

    def _open(self, vacancy: Vacancy) -> Vacancy:
        self._vacancies[vacancy.key] = vacancy
        self.best_for.clear()
        for name, amount in vacancy.free.items():
            by_size = self._buckets.setdefault((vacancy.tier, name), {})
            by_size.setdefault(amount.bit_length(), {})[vacancy] = None
            if name in self._by_amount:
                self._by_amount[name].put(vacancy, -amount)
        return vacancy

    def _close(self, vacancy: Vacancy) -> None:
        del self._vacancies[vacancy.key], self._uncounted[vacancy]
        self._count(vacancy)
        self.best_for.clear()
        for name, amount in vacancy.free.items():
            by_size, size = self._buckets[vacancy.tier, name], amount.bit_length()
            del by_size[size][vacancy]
            if not by_size[size]:
                del by_size[size]
            if name in self._by_amount:
                self._by_amount[name].discard(vacancy)
