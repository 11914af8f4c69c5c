"""The few agents that show why a demand waits, so that an explanation need not visit them all."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from itertools import chain, islice, takewhile

from prorata_master.allocator.placement.placer import Placer
from prorata_master.allocator.state.amounts import Amounts, has_room
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.entities import Pool

# Beside those that have the most of a resource, this many agents show what the others lack.
_SAMPLE = 4
_ROSTERS_KEPT = 256


class _Roster:
    """The agents that a demand may use, whatever its shape. It holds for one layout."""

    def __init__(self, placer: Placer) -> None:
        self.allowed: dict[Pool, None] = {}
        self.excluded: dict[str, Pool] = {}  # This has one agent for each reason.
        self._largest: dict[str, list[Pool]] = {}
        for agent in placer.view.state.pools.agents():
            # Whether an agent is avoided depends on the shape and on the offers that are out.
            if (reason := placer.exclusion(agent)) in (None, "quarantined"):
                self.allowed[agent] = None
            elif reason:
                self.excluded.setdefault(reason, agent)

    def largest(self, name: str) -> list[Pool]:
        """The agents that it may use, those with the most of a resource first."""
        if name not in self._largest:
            self._largest[name] = sorted(self.allowed, key=lambda a: -a.total.quantities[name])
        return self._largest[name]

    def large_enough(self, shape: Amounts) -> Iterator[Pool]:
        fewest: Iterable[Pool] = self.allowed
        for name, amount in shape.items():
            largest = self.largest(name)
            if largest and largest[len(largest) // 2].total.quantities[name] < amount:
                fewest = takewhile(partial(_has, name, amount), largest)
        return (agent for agent in fewest if has_room(agent.total.quantities.milli, shape))


class Witnesses:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._rosters: dict[Hashable, _Roster] = {}
        self._layout = -1

    def of(self, placer: Placer) -> Iterator[Pool]:
        """Every agent on which the demand may fit, and then some on which it does not.

        For each resource, those include the agent that has the most of it.
        """
        pools, demand = self._state.pools, placer.group.demand
        roster, shape = self._roster(placer), pools.on_agents(placer.group.shape)
        holders = (pool for name in demand.volumes for pool in pools.with_volume.get(name, ()))
        if placer.empty:
            roomy: Iterable[Pool] = roster.large_enough(shape)
            tight = chain(
                *(roster.largest(name)[:1] for name in shape), islice(roster.allowed, _SAMPLE)
            )
        else:
            roomy = (agent for agent in pools.with_room(shape) if agent in roster.allowed)
            tight = chain(
                *(islice(self._most_free(name, roster, shape), 1) for name in shape),
                islice(roster.large_enough(shape), _SAMPLE),
            )
        seen: set[Pool] = set()
        # What is reserved is for some roles only, so the amounts of such agents say little.
        for agent in chain(
            holders, roomy, tight, pools.with_reservations, roster.excluded.values()
        ):
            if agent.is_agent and agent not in seen:
                seen.add(agent)
                yield agent

    def _roster(self, placer: Placer) -> _Roster:
        """The key has all that `Placer.exclusion` reads of a demand, but for what it avoids."""
        layout = self._state.pools.layout
        if layout != self._layout or len(self._rosters) > _ROSTERS_KEPT:
            self._layout, self._rosters = layout, {}
        demand, client = placer.group.demand, placer.view.client
        key = (
            demand.agent_id,
            demand.constraints,
            demand.same or demand.spread,
            placer.settled_value,
            client.constraints,
            client.subscription.takes_gpus,
            (demand.owner, client.framework_id) if self._state.pools.operators_only else None,
        )
        if key not in self._rosters:
            self._rosters[key] = _Roster(placer)
        return self._rosters[key]

    def _most_free(self, name: str, roster: _Roster, shape: Amounts) -> Iterator[Pool]:
        for vacancy in self._state.pools.index.by_amount(name):
            if has_room(vacancy.total, shape):
                yield from (agent for agent in vacancy.agents if agent in roster.allowed)


def _has(name: str, amount: int, agent: Pool) -> bool:
    return agent.total.quantities[name] >= amount
