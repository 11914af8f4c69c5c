"""Keeping room for a large task or a gang, so that a stream of small ones cannot starve it.

A hold is made only when a demand is about to be overtaken, and it has a price in idle resources.

- If time limits say when the room will be free, the hold is a reservation as in EASY backfill:
  whatever ends by then fills in, so it costs little and is always made.
- Otherwise it is made at once for a guarantee, for a task within its role's due, and against a
  lower priority. All other holds share a ration.
- A hold with no known start lapses if it makes no progress, since what it waits for may never end.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import chain, count, islice
from weakref import WeakKeyDictionary

from prorata_master.allocator.placement.availability import Availability
from prorata_master.allocator.placement.openings import Opening, openings_on, quota_free_at
from prorata_master.allocator.placement.placer import Placer
from prorata_master.allocator.placement.quota import most_ever
from prorata_master.allocator.placement.search import could_ever_fit
from prorata_master.allocator.state.amounts import add, dominant_share, set_member
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.demand import NOT_WAITING, DemandGroup, PendingDemand
from prorata_master.allocator.state.entities import Client, Pool, Role, modes
from prorata_master.allocator.state.set_asides import QuotaHold, Rank, SetAside

RATION = 0.05
"""The part of the cluster's time that rationed holds may leave idle."""

# A task is expected to end until it has run this many times as long as the longest recent one.
_EXPECTED_RUNS = 3
# A priority is the user's own word that the demand is worth waiting for.
_PATIENCE_OF_A_PRIORITY = 60
# Beyond those that a hold needs, this many agents are compared.
_AGENTS_COMPARED = 64
_AGENTS_COMPARED_WITHOUT_LIMITS = 4
# Without progress a hold may idle the whole cluster for this long, or for its ration of its wait.
_LEAST_WASTE_SECONDS = 900
_ROUNDING = 1e-9


@dataclass(slots=True)
class _History:
    """How the holds of one group have fared since it was last served."""

    lapses: int = 0
    rests_until: float = -math.inf
    longest_run_seconds: float = 0.0
    """No task had been seen to run longer than this at the last lapse."""
    tried: set[Pool] = field(default_factory=set)


@dataclass(eq=False, slots=True, kw_only=True)
class Hold(SetAside):
    """Room for one task or one gang."""

    group: DemandGroup
    borrowing: bool
    scarce: str
    """The resource that it waits for. A second hold for it on one agent would only idle more."""
    patience_seconds: float
    rationed: bool = False
    outranks: bool = False
    progressed: float = 0.0
    openings: dict[Pool, list[Opening]] = field(default_factory=dict)
    least_missing: float = math.inf
    idle_share: float = 0.0
    idle_since: float = 0.0
    wasted_seconds: float = 0.0
    """The time for which it has idled resources, as seconds of the whole cluster."""


class Holds:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self.by_group: dict[DemandGroup, dict[Hold, None]] = {}
        self._group_of: dict[Client, DemandGroup] = {}  # A client holds for one group at a time.
        self._roaming: dict[Hold, None] = {}  # Any task's end can bring these nearer.
        self._rationed: dict[Hold, None] = {}
        self._ration_at = -math.inf
        self._lapsed_priority: tuple[Client, _History] | None = None
        self._histories: WeakKeyDictionary[DemandGroup, _History] = WeakKeyDictionary()
        self._timers: list[tuple[float, int, Hold]] = []
        self._serials = count()
        self._dues: dict[Role, float] = {}

    def __iter__(self) -> Iterator[Hold]:
        return (hold for holds in self.by_group.values() for hold in holds)

    def consider(
        self,
        client: Client,
        pending: PendingDemand,
        rank: Rank,
        agent: Pool,
        outranks: bool,
        only_timed: bool = False,
    ) -> bool:
        """Make a hold for a demand that is about to be overtaken on `agent`, if it is worth one.

        It `outranks` a demand of its own client that has a lower priority.
        """
        state, group = self._state, pending.group
        if group.feasible and all(
            f == (state.pools.layout, False) for f in group.feasible.values()
        ):
            return False
        held = self._group_of.get(client)
        if held is not None and held is not group:
            if pending.demand.priority <= next(iter(self.by_group[held])).priority:
                return False
        elif held and not self._may_add(client, pending, agent):
            return False
        history = self._history_of(group)
        if state.now < history.rests_until and not state.timed_tasks:
            return False
        outranks = outranks and not history.lapses and not self._has_spent_priority(client)
        entitled = outranks or rank is Rank.GUARANTEE or self._is_within_due(client, group)
        rationed = bool(history.lapses) or not entitled
        affordable = state.now >= history.rests_until and (not rationed or self._has_ration(group))
        if not affordable and not state.timed_tasks:
            return False

        view = Availability(state, client, group, rank, priority=pending.demand.priority)
        placer = _best_mode(view, group)
        if placer is None or not could_ever_fit(placer) or placer.room_forgone(group.demand.gang):
            return False
        patience = state.policy.hold_seconds * 2**history.lapses
        hold = Hold(
            client=client,
            group=group,
            until=state.now,
            rank=rank,
            priority=pending.demand.priority,
            borrowing=placer.borrowing,
            scarce=self._scarcest(placer),
            patience_seconds=patience * (_PATIENCE_OF_A_PRIORITY if outranks else 1),
            rationed=rationed,
            outranks=outranks,
        )
        if not self._survey(hold, placer, agent, alone=held is group):
            return False
        chosen = self._choose(hold)
        if hold.openings and not chosen:
            return False
        if (only_timed or not affordable) and self._start_of(hold, placer, chosen) is None:
            return False
        if chosen and not _is_timed(chosen) and not any(each.missing for each in chosen):
            return False  # The room is there, so it waits for a volume or the like.
        self._displace(view, hold, chosen)
        self._group_of[client] = group
        self.by_group.setdefault(group, {})[hold] = None
        set_member(self._roaming, hold, group.demand.gang > 1 or not chosen)
        self._arrange(hold, placer, chosen)
        return True

    def reserve(self, client: Client, pending: PendingDemand) -> None:
        """Reserve for a demand while nobody else waits, so that it is not passed by newcomers."""
        view = Availability(self._state, client, pending.group, Rank.HOLD)
        if placer := _best_mode(view, pending.group):
            scarce = self._scarcest(placer)
            if agent := next(self._state.pools.index.with_most(scarce), None):
                self.consider(client, pending, Rank.HOLD, agent, outranks=False, only_timed=True)

    def served(self, group: DemandGroup, agent: Pool) -> None:
        """End the hold that a placement has used or, failing that, the group's newest."""
        self._histories.pop(group, None)
        group.passed_since = None
        if holds := self.by_group.get(group):
            here = (aside for aside in self._state.set_asides.on.get(agent, ()) if aside in holds)
            hold = next(here, None) or next(reversed(holds))
            assert isinstance(hold, Hold)
            self._end(hold)

    def review(self) -> None:
        """End the holds whose demand has gone, and those that have lapsed."""
        self._dues.clear()
        self._end_unwanted()
        while (until := self.next_lapse()) is not None and until <= self._state.now:
            hold = heappop(self._timers)[2]
            self._update(hold, [*hold.openings])
            if self._is_live(hold) and hold.until <= self._state.now:
                self._lapse(hold)

    def update(self, dirty: list[Pool]) -> None:
        """Bring holds up to date with the pools that have changed."""
        affected = dict.fromkeys(self._roaming, dirty)
        for pool in dirty if self._state.set_asides.on else ():
            for aside in self._state.set_asides.on.get(pool, ()):
                if isinstance(aside, Hold):
                    stale = [*aside.openings] if aside not in self._roaming else dirty
                    affected[aside] = stale if pool.is_agent else [*aside.openings, *stale]
        for hold, pools in affected.items():
            self._update(hold, pools)

    def reconsider(self) -> None:
        """Revisit held room, since the clients that a hold turned away may now outrank it."""
        state = self._state
        state.order.refresh()
        self._end_unwanted()
        self._dues.clear()
        outranked = state.tree.has_waiting_guarantee()
        for hold in self:
            hold.yields = self._yields(hold)
            if hold.yields or outranked:
                for pool in hold.pools:
                    state.pools.mark_dirty(pool)
                if hold.quota_hold:
                    state.clients.quota_loosened(hold.quota_hold.roles)

    def forget(self, pool: Pool) -> None:
        for hold in [hold for hold in self if pool in hold.pools or pool in hold.openings]:
            self._end(hold)

    def next_lapse(self) -> float | None:
        while self._timers:
            until, _, hold = self._timers[0]
            if until == hold.until and self._is_live(hold):
                return until
            heappop(self._timers)
        return None

    def _end_unwanted(self) -> None:
        settled = self._state.clients.settled
        for client in settled if self._group_of else ():
            if group := self._group_of.get(client):
                holds, gang = self.by_group[group], group.demand.gang
                gone = group.place == NOT_WAITING or client.suppressed
                wanted = 0 if gone else group.backlog(len(holds) * gang) // gang
                for _ in range(len(holds) - wanted):
                    self._end(next(reversed(holds)))
        settled.clear()

    # The price

    def _history_of(self, group: DemandGroup) -> _History:
        if group in self._histories and self._is_outdated(self._histories[group]):
            del self._histories[group]
        return self._histories.get(group) or _History()

    def _is_outdated(self, history: _History) -> bool:
        """A hold lapsed too soon if tasks have since been seen to end after far longer runs."""
        expected = max(history.longest_run_seconds, _LEAST_WASTE_SECONDS)
        return self._state.usage.longest_run_seconds > _EXPECTED_RUNS * expected

    def _has_spent_priority(self, client: Client) -> bool:
        """When one demand's hold lapses, its client's others of high priority rest with it."""
        if self._lapsed_priority is None or self._lapsed_priority[0] is not client:
            return False
        history = self._lapsed_priority[1]
        return self._state.now < history.rests_until and not self._is_outdated(history)

    def _may_add(self, client: Client, pending: PendingDemand, agent: Pool) -> bool:
        """Single tasks may hold an agent each, as far as their role's due goes."""
        group = pending.group
        tasks = len(self.by_group[group]) + 1
        if group.demand.gang > 1 or agent in self._state.set_asides.on or group in self._histories:
            return False
        return self._is_within_due(client, group, tasks) and group.backlog(tasks) == tasks

    def _is_within_due(self, client: Client, group: DemandGroup, gangs: int = 1) -> bool:
        role = client.role
        if role not in self._dues:
            self._dues[role] = self._state.order.due(role.own)
        add(held := dict(role.own.allocated), group.shape, gangs * group.demand.gang)
        return dominant_share(held, self._state.order.total) <= self._dues[role] + _ROUNDING

    def _yields(self, hold: Hold) -> bool:
        """A role above its due binds those ahead of it only on its ration, or if it starts soon."""
        is_earned = hold.rationed if hold.start is None else hold.start <= self._state.horizon
        if hold.rank is not Rank.HOLD or is_earned:
            return False
        return not self._is_within_due(hold.client, hold.group, 0)

    def _has_ration(self, group: DemandGroup) -> bool:
        """Holds may be rationed side by side only while together they are within the ration."""
        # The ration may be overdrawn by one shortest hold of the whole cluster.
        if self._state.now + self._state.policy.hold_seconds / RATION < self._ration_at:
            return False
        groups = (group, *(hold.group for hold in self._rationed))
        total = self._state.order.total
        size = sum(dominant_share(each.shape, total) * each.demand.gang for each in groups)
        return not self._rationed or size <= RATION

    def _count_waste(self, hold: Hold) -> None:
        hold.wasted_seconds += hold.idle_share * (self._state.now - hold.idle_since)
        hold.idle_since = self._state.now

    # The room

    def _scarcest(self, placer: Placer) -> str:
        state, shape = self._state, placer.group.shape
        free = dict(state.pools.index.free())
        for external in state.pools.externals:
            add(free, external.free.quantities.milli)
        free |= {name: min(most, free.get(name, 0)) for name, most in placer.allowance.items()}
        return min(shape, key=lambda name: free.get(name, 0) / shape[name])

    def _survey(self, hold: Hold, placer: Placer, agent: Pool, alone: bool) -> bool:
        """Find openings for a new hold, unless quota is what it waits for or a rival has them."""
        state, view, gang = self._state, placer.view, hold.group.demand.gang
        if not (placer.quota_allows(gang) or placer.has_reservations()):
            return not alone and not self._has_rival(view, hold, view.on_quota())
        if gang > 1 and self._has_rival(view, hold, (h for h in self._roaming if h.pools)):
            return False
        if not self._look_at(hold, placer, agent) or alone:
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
                found += self._look_at(hold, placer, other)
        return True

    def _look_at(self, hold: Hold, placer: Placer, agent: Pool) -> int:
        """Note an agent's openings, and return how many it has."""
        view, asides = placer.view, self._state.set_asides.on.get(agent, ())
        openings = []
        is_open = agent.is_agent and view.client not in self._state.filters.on.get(agent, ())
        if is_open and (hold in asides or not self._has_rival(view, hold, asides)):
            openings = openings_on(placer, agent)
        if openings:
            hold.openings[agent] = openings
        else:
            hold.openings.pop(agent, None)
        return len(openings)

    def _has_rival(self, view: Availability, hold: Hold, asides: Iterable[SetAside]) -> bool:
        return any(
            isinstance(other, Hold) and other.scarce == hold.scarce and view.is_bound_by(other)
            for other in asides
        )

    def _choose(self, hold: Hold) -> list[Opening]:
        """One gang's worth of openings, in the order in which they come, or none."""
        demand, history = hold.group.demand, self._histories.get(hold.group) or _History()

        def lateness(opening: Opening) -> tuple[float, bool, float]:
            at = opening.at
            return at, at == math.inf and opening.agent in history.tried, opening.missing

        by_value: dict[str | None, list[Opening]] = {}
        for agent, openings in hold.openings.items():
            by_value.setdefault(agent.label(demand.same), []).extend(openings)
        enough = [sorted(some, key=lateness) for some in by_value.values()]
        enough = [some for some in enough if len(some) >= demand.gang]
        if not enough:
            return []
        best = min(enough, key=lambda some: lateness(some[demand.gang - 1]))
        start = best[demand.gang - 1].at
        if not math.isfinite(start):
            return best[: demand.gang]
        # A reservation takes what comes free just in time, and leaves what is free now to others.
        return [opening for opening in best if opening.at <= start][-demand.gang :]

    def _displace(self, view: Availability, hold: Hold, chosen: list[Opening]) -> None:
        """End the holds that a new one outranks on its agents, and those of its client."""
        on = self._state.set_asides.on
        held = self._group_of.get(hold.client, hold.group)
        others = [*(self.by_group[held] if held is not hold.group else ())]
        for other in (aside for opening in chosen for aside in on.get(opening.agent, ())):
            if isinstance(other, Hold) and not view.is_bound_by(other):
                others.append(other)
        for other in dict.fromkeys(others):
            if other.group is not hold.group:
                self._end(other)

    def _update(self, hold: Hold, pools: list[Pool]) -> None:
        client, group = hold.client, hold.group
        view = Availability(self._state, client, group, hold.rank, priority=hold.priority)
        placer = Placer(view, group, hold.borrowing)
        if not hold.openings:
            self._arrange(hold, placer, [])
            return
        for pool in pools:
            self._look_at(hold, placer, pool)
        # A reservation that has lost its start must be paid for like any other hold.
        chosen = self._choose(hold)
        if chosen and (hold.start is None or chosen[-1].at < math.inf):
            self._arrange(hold, placer, chosen)
        else:
            self._end(hold)

    def _start_of(self, hold: Hold, placer: Placer, chosen: list[Opening]) -> float | None:
        """When time limits free the `chosen` room or, with none, the quota."""
        at = chosen[-1].at if chosen else quota_free_at(placer)
        return at if math.isfinite(at) else None

    def _arrange(self, hold: Hold, placer: Placer, chosen: list[Opening]) -> None:
        """Keep the `chosen` room, or with none only quota, and set the hold's end."""
        state, group, role = self._state, hold.group, hold.client.role
        amounts = (group.demand.shape * group.demand.gang).milli
        before, is_new = (hold.start, hold.yields), not hold.pools
        hold.tasks = dict(Counter(opening.agent for opening in chosen))
        end = self._start_of(hold, placer, chosen)
        hold.start = None if end is None else max(end, state.now)
        hold.yields = self._yields(hold)
        hold.openings = {agent: hold.openings[agent] for agent in hold.tasks}
        hold.is_open_ended = bool(chosen) and chosen[-1].at == math.inf
        roles = role.quota_ancestors
        ceilings = () if chosen else placer.view.quota().ceilings(amounts, hold.borrowing)
        if any(
            each.role is state.tree.root and each.amount < amounts[each.name] for each in ceilings
        ):
            roles = (*roles, state.tree.root)
        if roles and hold is next(iter(self.by_group[group])):
            hold.quota_hold = QuotaHold(roles, amounts)
        state.set_asides.put(hold)
        if not is_new and (hold.start, hold.yields) != before:
            for pool in hold.pools:
                state.pools.mark_dirty(pool)

        self._count_waste(hold)
        if chosen:
            missing = sum(min(opening.missing, 1) for opening in chosen)
        else:
            allowed = (most / amounts[name] for name, most in placer.allowance.items())
            missing = (1 - min(allowed, default=1)) * group.demand.gang
        size = dominant_share(group.shape, state.order.total)
        hold.idle_share = 0 if hold.start is not None else (group.demand.gang - missing) * size
        set_member(self._rationed, hold, hold.rationed and hold.start is None)
        self._extend(hold, missing, chosen, end)

    def _extend(self, hold: Hold, missing: float, chosen: list[Opening], end: float | None) -> None:
        state, until = self._state, hold.until
        if end is not None:
            until, hold.least_missing = end + state.policy.hold_seconds, math.inf
        elif missing < hold.least_missing - _ROUNDING:
            hold.least_missing, hold.progressed = missing, state.now
            until = state.now + hold.patience_seconds
        if hold.is_open_ended:
            until = max(hold.progressed + hold.patience_seconds, self._expected_until(hold, chosen))
        if until != hold.until:
            hold.until = until
            heappush(self._timers, (until, next(self._serials), hold))

    def _expected_until(self, hold: Hold, chosen: list[Opening]) -> float:
        """For how long the tasks with no limit that a hold waits for can be expected to end."""
        usage, passed_since = self._state.usage, hold.group.passed_since
        blockers = [each.blocker for each in chosen if each.blocker and each.at == math.inf]
        oldest = min(task.started for task in blockers)
        like_any = oldest + _EXPECTED_RUNS * usage.longest_run_seconds
        if hold.outranks or not hold.idle_share:
            return like_any
        # Another role's long task is weak evidence, and worth only so much idling.
        waited = 0 if passed_since is None else hold.progressed - passed_since
        waste = max(_LEAST_WASTE_SECONDS, RATION * waited)
        like_own = min(
            t.started + _EXPECTED_RUNS * usage.longest_run_of(t.client) for t in blockers
        )
        return max(like_own, min(like_any, hold.progressed + waste / hold.idle_share))

    def _lapse(self, hold: Hold) -> None:
        """The group rests for long enough that another can have the next ration."""
        now = self._state.now
        hold.rationed = True
        self._end(hold)
        history = self._histories.setdefault(hold.group, _History())
        history.tried = set(hold.tasks)
        history.longest_run_seconds = self._state.usage.longest_run_seconds
        if hold.outranks:
            self._lapsed_priority = hold.client, history
        if now >= history.rests_until:
            history.lapses += 1
        rest = 2 * max(self._ration_at - now, 0) + self._state.policy.hold_seconds
        history.rests_until = now + rest

    def _end(self, hold: Hold) -> None:
        self._count_waste(hold)
        if hold.rationed:
            self._ration_at = max(self._ration_at, self._state.now)
            self._ration_at += hold.wasted_seconds / RATION
        holds = self.by_group[hold.group]
        del holds[hold]
        if not holds:
            del self.by_group[hold.group], self._group_of[hold.client]
        self._roaming.pop(hold, None)
        self._rationed.pop(hold, None)
        self._state.set_asides.remove(hold)

    def _is_live(self, hold: Hold) -> bool:
        return hold in self.by_group.get(hold.group, ())


def _is_timed(chosen: list[Opening]) -> bool:
    return bool(chosen) and math.isfinite(chosen[-1].at)


def _best_mode(view: Availability, group: DemandGroup) -> Placer | None:
    """The mode that quota allows now or, failing that, once tasks have ended."""
    gang, role = group.demand.gang, view.client.role
    placers = [Placer(view, group, borrowing) for borrowing in modes(view.client, group)]
    for placer in placers:
        if placer.quota_allows(gang) or placer.has_reservations():
            return placer
    for placer in placers:
        bounds = (
            (most_ever(view.state.tree, role, name, placer.borrowing), amount)
            for name, amount in group.shape.items()
        )
        if all(most is None or amount * gang <= most for most, amount in bounds):
            return placer
    return None
