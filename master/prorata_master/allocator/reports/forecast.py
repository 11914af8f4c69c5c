"""When waiting demands will start, if every task runs to its time limit and nothing else arrives.

Demands are planned one after another, reservations first and then in fair order, each into the
first gap that the earlier ones have left. It is an estimate, and no cycle reads it.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache, partial
from heapq import heappop, heappush, nsmallest
from itertools import chain, count, groupby
from operator import itemgetter
from typing import NamedTuple

from prorata_master.allocator.cycle.holds import Holds
from prorata_master.allocator.placement.availability import Availability
from prorata_master.allocator.placement.placer import Placement, Placer
from prorata_master.allocator.reports.witnesses import Witnesses
from prorata_master.allocator.state.amounts import Amounts, Tally, add
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.demand import DemandGroup, PendingDemand
from prorata_master.allocator.state.entities import Allocation, Client, Pool, Role, modes

_EFFORT = 20_000
"""A forecast looks at an agent this many times. Demands that it has not reached get no estimate."""
_EFFORT_PER_FIT = 4
_STEPS_PER_EFFORT = 8
_ENDS_UNDER_A_LIMIT = 5_000
"""Of the tasks under one limit, all but this many that end first are taken to run for ever."""


class Estimate(NamedTuple):
    start: float
    behind: tuple[str, ...]
    """These roles have tasks that must end first."""


class _Profile:
    """What is free of an agent, or under a limit, from each of some times until the next."""

    def __init__(self, now: float, free: Amounts, ends: Iterable[tuple[float, Allocation]]) -> None:
        """What is `free` now grows at each of the `ends`, none of which is before now."""
        self.times = [now]
        self.free: list[Tally] = [dict(free)]
        self.first_ends: dict[str, float] = {}  # By role, when the first of its tasks here ends.
        for end, alloc in sorted(ends, key=itemgetter(0)):
            if end > self.times[-1]:
                self.times.append(end)
                self.free.append(dict(self.free[-1]))
            add(self.free[-1], alloc.drawn.quantities.milli)
            self.first_ends.setdefault(alloc.grant.role, end)

    def change(self, start: float, end: float, amounts: Amounts, times: int) -> None:
        for free in self.free[self._split(start) : self._split(end)]:
            add(free, amounts, times)

    def capacity(self, start: float, seconds: float, shape: Amounts) -> int:
        first = bisect_right(self.times, start) - 1
        room = min(self.free[first].get(name, 0) // n for name, n in shape.items())
        later = self.free[first + 1 : bisect_left(self.times, start + seconds)] if room > 0 else ()
        for name, n in shape.items() if later else ():
            room = min(room, min(free.get(name, 0) for free in later) // n)
        return max(room, 0)

    def _split(self, time: float) -> int:
        if time == math.inf:
            return len(self.times)
        index = bisect_right(self.times, time)
        if self.times[index - 1] == time:
            return index - 1
        self.times.insert(index, time)
        self.free.insert(index, dict(self.free[index - 1]))
        return index


class Forecast:
    def __init__(
        self,
        state: ClusterState,
        holds: Holds,
        witnesses: Witnesses,
        now: float,
        *,
        always: bool = False,
    ) -> None:
        """Unless `always`, it plans nothing when no task has a time limit."""
        self._state = state
        self._witnesses = witnesses
        self._now = now
        self._effort = 0
        self._profiles: dict[Pool | Role, _Profile] = {}
        self._suitable: dict[DemandGroup, Callable[[Pool], bool] | None] = {}
        self.estimates: dict[PendingDemand, Estimate] = {}
        self.later_starts: dict[PendingDemand, list[float]] = {}  # Of its gangs after the first.
        for client, pending in self._in_order(holds) if state.timed_tasks or always else ():
            if self._effort > _EFFORT:
                break
            self._plan(client, pending)
        for hold in holds:
            if hold.start is not None and (head := hold.group.head()):
                self.estimates.setdefault(head, Estimate(hold.start, ()))
        self.is_whole = self._effort <= _EFFORT
        """Whether it has reached every demand that waits."""
        self._effort = 0

    def plan_last(self, client: Client, pending: PendingDemand, not_before: float) -> float:
        """Plan one more demand behind all the others. Returns when its last task would end."""
        end = not_before
        for _ in range(pending.demand.count // pending.demand.gang):
            if self._effort > _EFFORT or not_before == math.inf:
                return math.inf
            end = max(end, self._plan(client, pending, not_before))
        return end

    def _in_order(self, holds: Holds) -> Iterator[tuple[Client, PendingDemand]]:
        """One gang at a time, with the clients taking turns."""
        reserved: Counter[PendingDemand] = Counter()
        for hold in holds:
            if hold.start is not None and (head := hold.group.head()):
                reserved[head] += 1
                yield hold.client, head

        def gangs(client: Client) -> Iterator[PendingDemand]:
            for pending in sorted(client.backlog.by_id.values()):
                waiting = pending.group.missing(pending) // pending.demand.gang
                for _ in range(waiting - reserved[pending]):
                    yield pending
                    if pending not in self.estimates:
                        break

        clients = dict.fromkeys(self._state.order.walk(lambda client: client.declares))
        clients |= {client: None for client in self._state.clients if client.parked_at}
        turns = {client: gangs(client) for client in clients}
        while turns:
            for client in [*turns]:
                if pending := next(turns[client], None):
                    yield client, pending
                else:
                    del turns[client]

    def _plan(self, client: Client, pending: PendingDemand, not_before: float = -math.inf) -> float:
        """Plan one gang, and return when it would end."""
        demand, shape = pending.demand, pending.group.shape
        seconds = demand.duration or math.inf
        limits = {
            self._profile(role): limited
            for role in client.role.quota_ancestors
            if (limited := {name: n for name, n in shape.items() if name in role.policy.limit})
        }
        self._effort += 1
        if not (opening := self._first_opening(client, pending, limits, not_before)):
            return math.inf
        start, tasks = opening
        used = {self._profile(agent): (shape, number) for agent, number in tasks.items()}
        used |= {profile: (some, demand.gang) for profile, some in limits.items()}
        behind = {role for p in used for role, end in p.first_ends.items() if end <= start}
        if pending in self.estimates:
            self.later_starts.setdefault(pending, []).append(start)
        else:
            self.estimates[pending] = Estimate(start, tuple(sorted(behind)))
        for profile, (amounts, number) in used.items():
            profile.change(start, start + seconds, amounts, -number)
            self._effort += len(profile.times) // _STEPS_PER_EFFORT
            known = profile.first_ends.get(client.role.name, math.inf)
            profile.first_ends[client.role.name] = min(known, start + seconds)
        return start + seconds

    def _first_opening(
        self,
        client: Client,
        pending: PendingDemand,
        limits: Mapping[_Profile, Amounts],
        not_before: float,
    ) -> tuple[float, dict[Pool, int]] | None:
        """When limits and the agents first have room for one gang, and its tasks on each."""
        demand, shape = pending.demand, pending.group.shape
        seconds, suits = demand.duration or math.inf, self._suitability(client, pending.group)
        if suits is None:
            return None
        roomy: dict[Pool, None] = {}
        changes = self._changes(shape, limits, max(not_before, self._now))
        for start, group in groupby(changes, itemgetter(0)):
            changed = (agent for _, agent in group if agent)
            if any(p.capacity(start, seconds, some) < demand.gang for p, some in limits.items()):
                roomy |= dict.fromkeys(changed)
                continue
            by_value: dict[str | None, dict[Pool, int]] = {}
            missing: dict[str | None, int] = {}
            earlier, roomy = roomy, {}
            for agent in chain(earlier, changed):
                self._effort += 1
                room = self._profile(agent).capacity(start, seconds, shape)
                if room and agent not in roomy and suits(agent):
                    roomy[agent], value = None, agent.label(demand.same)
                    wanted = missing.get(value, demand.gang)
                    by_value.setdefault(value, {})[agent] = min(room, wanted)
                    if room >= wanted:
                        return start, by_value[value]
                    missing[value] = wanted - room
        return None

    def _changes(
        self, shape: Amounts, limits: Iterable[_Profile], earliest: float
    ) -> Iterator[tuple[float, Pool | None]]:
        """In order, the times at which an agent may gain room, or with None a limit.

        An agent that has none now is not looked at until the first of its tasks ends.
        """
        serials, seen = count(), set[Pool]()
        limit_times = sorted({max(time, earliest) for limit in limits for time in limit.times})
        later: list[tuple[float, int, Pool | None]] = [
            (t, next(serials), None) for t in limit_times
        ]
        free_now = ((earliest, agent) for agent in self._state.pools.with_room(shape))
        freed = ((max(end, earliest), alloc.pool) for end, alloc in self._state.timed_tasks)
        for time, agent in chain(free_now, freed, [(math.inf, None)]):
            while later and later[0][0] < time and self._effort <= _EFFORT:
                self._effort += 1
                yield itemgetter(0, 2)(heappop(later))
            self._effort += 1
            if agent is None or self._effort > _EFFORT:
                return
            if agent.is_agent and agent not in seen:
                seen.add(agent)
                yield time, agent
                for then in self._profile(agent).times:
                    if then > time:
                        heappush(later, (then, next(serials), agent))

    def _suitability(self, client: Client, group: DemandGroup) -> Callable[[Pool], bool] | None:
        """A test of whether an agent could hold a task if it were empty, unless none could."""
        if group not in self._suitable:
            self._suitable[group] = None
            for borrowing in modes(client, group)[-1:]:
                ideal = Placer(Availability(self._state, client), group, borrowing, empty=True)
                suits = cache(partial(self._fits, ideal))
                if any(map(suits, self._witnesses.of(ideal))):
                    self._suitable[group] = suits
        return self._suitable[group]

    def _fits(self, ideal: Placer, agent: Pool) -> bool:
        self._effort += _EFFORT_PER_FIT
        return isinstance(ideal.fit(agent, 1), Placement)

    def _profile(self, of: Pool | Role) -> _Profile:
        if of not in self._profiles:
            ending: Iterable[Allocation]
            if isinstance(of, Pool):
                free, ending = dict(of.free.quantities.milli), of.allocs
                self._effort += len(of.allocs)
            else:
                clients = (client for role in of.subtree() for client in role.clients.values())
                timed = (a for client in clients for a in client.allocs if a.terms.duration)
                free = dict(of.policy.limit)
                ending = nsmallest(_ENDS_UNDER_A_LIMIT, timed, key=self._state.end_of)
                add(free, of.consumed, -1)
                add(free, of.borrowed, -1)
            ends = ((max(self._state.end_of(alloc), self._now), alloc) for alloc in ending)
            self._profiles[of] = _Profile(self._now, free, (e for e in ends if e[0] < math.inf))
        return self._profiles[of]
