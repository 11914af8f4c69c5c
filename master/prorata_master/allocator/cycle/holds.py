"""Keeping room for a large task or a gang, so that a stream of small ones cannot starve it.

A hold is made only when a demand is about to be overtaken, and it has a price in idle resources.

- If time limits say when the room will be free, the hold is a reservation as in EASY backfill:
  whatever ends by then fills in, so it costs little and is always made.
- Otherwise it is made at once for a guarantee, for a task within its role's due, for a role that
  has gone short over time, and against a lower priority. All other holds share a ration.
- A hold with no known start lapses if it makes no progress, since what it waits for may never end.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import count

from prorata_master.allocator.cycle.hold import Hold
from prorata_master.allocator.cycle.patience import lapse_of
from prorata_master.allocator.cycle.ration import Ration
from prorata_master.allocator.cycle.survey import choose, look_at, scarcest, start_of, survey
from prorata_master.allocator.placement.availability import Availability
from prorata_master.allocator.placement.openings import Opening
from prorata_master.allocator.placement.placer import Placer
from prorata_master.allocator.placement.search import could_ever_start, place
from prorata_master.allocator.state.amounts import dominant_share, set_member
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.demand import NOT_WAITING, DemandGroup, PendingDemand
from prorata_master.allocator.state.entities import Client, Pool, modes
from prorata_master.allocator.state.set_asides import QuotaHold, Rank

_ROUNDING = 1e-9


class Holds:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self.by_group: dict[DemandGroup, dict[Hold, None]] = {}
        self._group_of: dict[Client, DemandGroup] = {}  # A client holds for one group at a time.
        self._roaming: dict[Hold, None] = {}  # Any task's end can bring these nearer.
        self._ration = Ration(state)
        self._timers: list[tuple[float, int, Hold]] = []
        self._serials = count()

    def __iter__(self) -> Iterator[Hold]:
        return (hold for holds in self.by_group.values() for hold in holds)

    def consider(
        self, client: Client, pending: PendingDemand, rank: Rank, agent: Pool, outranks: bool
    ) -> bool:
        """Make a hold for a demand that is about to be overtaken on `agent`, if it is worth one.

        It `outranks` a demand of its own client that has a lower priority.
        """
        state, group, ration = self._state, pending.group, self._ration
        if group.is_hopeless(state.pools.layout) or not self._may_hold(client, pending, agent):
            return False
        history = ration.history_of(group)
        if state.now < history.rests_until and not state.timed_tasks:
            return False
        outranks = outranks and not history.lapses and not ration.has_spent_priority(client)
        entitled = outranks or rank is Rank.GUARANTEE or ration.is_entitled(client, group)
        rationed = bool(history.lapses) or not entitled
        affordable = state.now >= history.rests_until and (
            not rationed or ration.has_room_for(group)
        )
        if not affordable and not state.timed_tasks:
            return False
        if not (drafted := self._draft(client, pending, rank)):
            return False
        hold, placer = drafted
        hold.rationed, hold.outranks = rationed, outranks
        return self._make(hold, placer, agent, only_timed=not affordable)

    def reserve_against(
        self, client: Client, pending: PendingDemand, rank: Rank, agent: Pool, overdue: bool
    ) -> bool:
        """Make a hold only if its start is known. If the demand is `overdue` that may be now."""
        if not self._may_hold(client, pending, agent):
            return False
        if not (drafted := self._draft(client, pending, rank)):
            return False
        hold, placer = drafted
        hold.rationed = not self._ration.is_entitled(client, pending.group) or overdue
        hold.is_overdue = overdue
        at_once = overdue and bool(
            place(placer.restarted(), placer.candidates(hold.group.demand.gang))
        )
        return self._make(hold, placer, agent, only_timed=True, at_once=at_once)

    def reserve(self, client: Client, pending: PendingDemand) -> None:
        """Reserve for a demand while nobody else waits, so that it is not passed by newcomers."""
        view = Availability(self._state, client, pending.group, Rank.HOLD)
        if placer := _best_mode(view, pending.group):
            scarce = scarcest(placer)
            if agent := next(self._state.pools.index.with_most(scarce), None):
                self.reserve_against(client, pending, Rank.HOLD, agent, overdue=False)

    def served(self, group: DemandGroup, agent: Pool) -> None:
        """End the hold that a placement has used or, failing that, the group's newest."""
        self._ration.served(group)
        group.passed_since = None
        # A reservation for growth outlasts the tasks that take the place of the role's own.
        holds = [h for h in self.by_group.get(group, ()) if not h.grows or h.start is None]
        if holds:
            self._end(next((hold for hold in holds if agent in hold.pools), holds[-1]))

    def review(self) -> None:
        """End the holds whose demand has gone, and those that have lapsed."""
        self._ration.forget_dues()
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
        """End holds that can no longer succeed, and revisit the room of those that may yield."""
        state = self._state
        state.order.refresh()
        self._end_unwanted()
        self._ration.forget_dues()
        for hold in [hold for hold in self if not could_ever_start(self._placer_of(hold))]:
            self._end(hold)
        outranked = state.tree.has_waiting_guarantee()
        for hold in self:
            hold.yields = self._ration.yields(hold)
            if outranked or hold.may_yield(state.usage):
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

    def _may_hold(self, client: Client, pending: PendingDemand, agent: Pool) -> bool:
        """A client holds for one group. Single tasks hold an agent each, up to their role's due."""
        group, held = pending.group, self._group_of.get(client)
        if held is None:
            return True
        if held is not group:
            return pending.demand.priority > next(iter(self.by_group[held])).priority
        if group.demand.gang > 1 or agent in self._state.set_asides.on:
            return False
        tasks = len(self.by_group[group]) + 1
        if self._ration.history_of(group).lapses:
            return False
        # A role that has gone short rounds its due up to a whole task.
        counted = tasks - self._state.usage.is_owed(client)
        return self._ration.is_within_due(client, group, counted) and group.backlog(tasks) == tasks

    def _draft(
        self, client: Client, pending: PendingDemand, rank: Rank
    ) -> tuple[Hold, Placer] | None:
        """A hold that has no room yet, unless the demand could never start or could start now."""
        state, group, priority = self._state, pending.group, pending.demand.priority
        placer = _best_mode(self._view(client, group, rank, priority), group)
        if placer is None or placer.room_forgone(group.demand.gang):
            return None
        hold = Hold(
            client=client,
            group=group,
            until=state.now,
            rank=rank,
            priority=priority,
            borrowing=placer.borrowing,
            scarce=scarcest(placer),
            patience_seconds=state.policy.hold_seconds * 2 ** self._ration.history_of(group).lapses,
        )
        return hold, placer

    def _make(
        self, hold: Hold, placer: Placer, agent: Pool, only_timed: bool, at_once: bool = False
    ) -> bool:
        group = hold.group
        chosen = self._room_to_grow(hold, placer, agent) or self._room(hold, placer, agent)
        if chosen is None:
            return False
        has_room = bool(chosen) and not any(each.missing for each in chosen)
        # If the room is there, the demand waits for a volume or the like.
        if (
            (only_timed or has_room)
            and not (at_once and has_room)
            and start_of(placer, chosen) is None
        ):
            return False
        self._displace(placer.view, hold, chosen)
        self._group_of[hold.client] = group
        self.by_group.setdefault(group, {})[hold] = None
        set_member(self._roaming, hold, group.demand.gang > 1 or not chosen)
        self._arrange(hold, placer, chosen)
        return True

    def _room(self, hold: Hold, placer: Placer, agent: Pool) -> list[Opening] | None:
        """The openings to keep, which are none if it waits for quota. None rules the hold out."""
        hold.openings = {}
        if not survey(hold, placer, agent, self._roaming, alone=hold.group in self.by_group):
            return None
        chosen = choose(hold, self._ration.history_of(hold.group).tried)
        return None if hold.openings and not chosen else chosen

    def _room_to_grow(self, hold: Hold, placer: Placer, agent: Pool) -> list[Opening] | None:
        """A short role's own tasks may end first, but reserving their room gains it nothing."""
        if self._state.timed_tasks and self._state.usage.is_short(hold.client):
            hold.grows = True
            if (chosen := self._room(hold, placer, agent)) and math.isfinite(chosen[-1].at):
                return chosen
            hold.grows = False
        return None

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

    def _view(self, client: Client, group: DemandGroup, rank: Rank, priority: int) -> Availability:
        """A hold fills nothing in, and one for tasks with a limit heeds distant reservations."""
        duration = math.inf if group.shortest < math.inf else None
        return Availability(self._state, client, group, rank, priority, duration)

    def _placer_of(self, hold: Hold) -> Placer:
        view = self._view(hold.client, hold.group, hold.rank, hold.priority)
        return Placer(view, hold.group, hold.borrowing)

    def _update(self, hold: Hold, pools: list[Pool]) -> None:
        placer = self._placer_of(hold)
        if not hold.openings:
            self._arrange(hold, placer, [])
            return
        for pool in pools:
            look_at(hold, placer, pool)
        # A reservation that has lost its start must be paid for like any other hold.
        chosen = choose(hold, self._ration.history_of(hold.group).tried)
        if chosen and (hold.start is None or chosen[-1].at < math.inf):
            self._arrange(hold, placer, chosen)
        else:
            self._end(hold)

    def _arrange(self, hold: Hold, placer: Placer, chosen: list[Opening]) -> None:
        """Keep the `chosen` room, or with none only quota, and set the hold's end."""
        state, group, role = self._state, hold.group, hold.client.role
        amounts = (group.demand.shape * group.demand.gang).milli
        before, is_new = (hold.start, hold.yields), not hold.pools
        hold.tasks = dict(Counter(opening.agent for opening in chosen))
        end = start_of(placer, chosen)
        hold.start = None if end is None else max(end, state.now)
        hold.is_deferrable |= end is not None and not hold.is_overdue
        hold.yields = self._ration.yields(hold)
        hold.openings = {agent: hold.openings[agent] for agent in hold.tasks}
        hold.is_open_ended = bool(chosen) and chosen[-1].at == math.inf
        roles = role.quota_ancestors
        needs_quota = not chosen or (hold.start is not None and state.tree.root.need)
        ceilings = placer.view.quota().ceilings(amounts, hold.borrowing) if needs_quota else ()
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
        self._extend(hold, placer, chosen, end)

    def _extend(self, hold: Hold, placer: Placer, chosen: list[Opening], end: float | None) -> None:
        """Note how much is idle, and put off the hold's lapse if it has come nearer."""
        state, shape, gang = self._state, hold.group.shape, hold.group.demand.gang
        if chosen:
            missing = sum(min(opening.missing, 1) for opening in chosen)
        else:
            allowed = (most / shape[name] for name, most in placer.allowance.items())
            missing = gang - min(allowed, default=gang)
        hold.count_waste(state.now)
        size = dominant_share(shape, state.order.total)
        hold.idle_share = 0 if hold.start is not None else (gang - missing) * size
        self._ration.arranged(hold)
        if end is not None:
            until, hold.least_missing = end + state.policy.hold_seconds, math.inf
        else:
            if missing < hold.least_missing - _ROUNDING:
                hold.least_missing, hold.progressed = missing, state.now
            until = lapse_of(state, hold, chosen)
        if until != hold.until:
            hold.until = until
            heappush(self._timers, (until, next(self._serials), hold))

    def _lapse(self, hold: Hold) -> None:
        hold.rationed = True
        self._end(hold)
        self._ration.lapsed(hold)

    def _end(self, hold: Hold) -> None:
        self._ration.ended(hold)
        holds = self.by_group[hold.group]
        del holds[hold]
        if not holds:
            del self.by_group[hold.group], self._group_of[hold.client]
        self._roaming.pop(hold, None)
        self._state.set_asides.remove(hold)

    def _is_live(self, hold: Hold) -> bool:
        return hold in self.by_group.get(hold.group, ())


def _best_mode(view: Availability, group: DemandGroup) -> Placer | None:
    """Of the modes in which it could ever start, one that quota allows now, or else the first."""
    every = (Placer(view, group, borrowing) for borrowing in modes(view.client, group))
    placers = [*filter(could_ever_start, every)]
    allowed = (p for p in placers if p.quota_allows(group.demand.gang) or p.has_reservations())
    return next(allowed, placers[0] if placers else None)
