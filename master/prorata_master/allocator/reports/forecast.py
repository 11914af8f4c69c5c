"""When waiting demands will start, if every task runs to its time limit and nothing else arrives.

Demands are planned one after another, reservations first and then in fair order, each into the
first gap that the earlier ones have left. It is an estimate, and no cycle reads it.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from prorata_master.allocator.cycle.holds import Holds
from prorata_master.allocator.placement.availability import Availability
from prorata_master.allocator.placement.placer import Placement, Placer
from prorata_master.allocator.state.amounts import Amounts, Tally, add
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.demand import DemandGroup, PendingDemand
from prorata_master.allocator.state.entities import Client, Pool, Role, modes

_EFFORT = 20_000
"""A forecast looks at an agent this many times. Demands that it has not reached get no estimate."""


class Estimate(NamedTuple):
    start: float
    behind: tuple[str, ...]
    """These roles have tasks that must end first."""


class _Profile:
    """What is free of an agent, or under a limit, from each of some times until the next."""

    def __init__(self, now: float, free: Amounts) -> None:
        self.times = [now]
        self.free: list[Tally] = [dict(free)]
        self.users: list[tuple[float, str]] = []

    def change(self, start: float, end: float, amounts: Amounts, times: int) -> None:
        for free in self.free[self._split(start) : self._split(end)]:
            add(free, amounts, times)

    def capacity(self, start: float, seconds: float, shape: Amounts) -> int:
        first = bisect_right(self.times, start) - 1
        steps = [self.free[first]]
        steps += (
            f for t, f in zip(self.times, self.free, strict=True) if start < t < start + seconds
        )
        return max(min(free.get(name, 0) // n for free in steps for name, n in shape.items()), 0)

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
        self, state: ClusterState, holds: Holds, now: float, *, always: bool = False
    ) -> None:
        """Unless `always`, it plans nothing when no task has a time limit."""
        self._state = state
        self._now = now
        self._effort = 0
        self._profiles: dict[Pool | Role, _Profile] = {}
        self._suitable: dict[DemandGroup, list[Pool]] = {}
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
        clients |= {client: None for client in self._state.clients if client.parked}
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
        agents = self._agents_for(client, pending.group)
        self._effort += len(agents) + 1
        for start, tasks in self._openings(agents, limits, pending, not_before):
            if all(p.capacity(start, seconds, some) >= demand.gang for p, some in limits.items()):
                used = {self._profile(agent): (shape, count) for agent, count in tasks.items()}
                used |= {profile: (some, demand.gang) for profile, some in limits.items()}
                behind = {role for p in used for end, role in p.users if end <= start}
                if pending in self.estimates:
                    self.later_starts.setdefault(pending, []).append(start)
                else:
                    self.estimates[pending] = Estimate(start, tuple(sorted(behind)))
                for profile, (amounts, count) in used.items():
                    profile.change(start, start + seconds, amounts, -count)
                    profile.users.append((start + seconds, client.role.name))
                return start + seconds
        return math.inf

    def _openings(
        self,
        agents: list[Pool],
        limits: Iterable[_Profile],
        pending: PendingDemand,
        not_before: float,
    ) -> Iterator[tuple[float, dict[Pool, int]]]:
        """The times at which the agents have room for one gang, and its tasks on each."""
        demand, shape = pending.demand, pending.group.shape
        changing: dict[float, list[Pool]] = {
            max(time, not_before): [] for limit in limits for time in limit.times
        }
        for agent in agents:
            for time in self._profile(agent).times:
                changing.setdefault(max(time, not_before), []).append(agent)
        roomy: dict[Pool, None] = {}
        for start in sorted(changing):
            by_value: dict[str | None, dict[Pool, int]] = {}
            for agent in [*(roomy | dict.fromkeys(changing[start]))]:
                self._effort += 1
                tasks = by_value.setdefault(agent.label(demand.same), {})
                room = self._profile(agent).capacity(start, demand.duration or math.inf, shape)
                if not room:
                    roomy.pop(agent, None)
                    continue
                roomy[agent] = None
                if left := demand.gang - sum(tasks.values()):
                    tasks[agent] = min(room, left)
            yield from ((start, t) for t in by_value.values() if sum(t.values()) == demand.gang)
            if self._effort > _EFFORT:
                return

    def _agents_for(self, client: Client, group: DemandGroup) -> list[Pool]:
        if group not in self._suitable:
            self._suitable[group] = []
            for borrowing in modes(client, group)[-1:]:
                placer = Placer(Availability(self._state, client), group, borrowing, empty=True)
                agents = placer.candidates(1) if len(self._state.pools.by_id) < _EFFORT / 4 else ()
                self._suitable[group] = [
                    a for a in agents if isinstance(placer.fit(a, 1), Placement)
                ]
                self._effort += 4 * placer.agents_tried
        return self._suitable[group]

    def _profile(self, of: Pool | Role) -> _Profile:
        if of not in self._profiles:
            if isinstance(of, Pool):
                free, allocs = dict(of.free.quantities.milli), [*of.allocs]
            else:
                allocs = [
                    a for role in of.subtree() for c in role.clients.values() for a in c.allocs
                ]
                free = dict(of.policy.limit)
                add(free, of.consumed, -1)
                add(free, of.borrowed, -1)
            profile = self._profiles[of] = _Profile(self._now, free)
            for alloc in allocs:
                if (end := max(self._state.end_of(alloc), self._now)) < math.inf:
                    profile.change(end, math.inf, alloc.drawn.quantities.milli, 1)
                    profile.users.append((end, alloc.grant.role))
        return self._profiles[of]
