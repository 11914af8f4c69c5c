"""The demands that one round passes over, and their chance to hold room before it is taken."""

from __future__ import annotations

from collections import Counter
from functools import cached_property
from heapq import nsmallest

from prorata_master.allocator.cycle.holds import Holds
from prorata_master.allocator.state.amounts import has_room
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.demand import OVERDUE_RUNS, DemandGroup, PendingDemand
from prorata_master.allocator.state.entities import Client, Pool
from prorata_master.allocator.state.set_asides import Rank

# A demand that finds no hold worth making this many times is not asked again in that round.
_CHANCES = 4
# This many of the oldest demands may reserve against one that is ahead in fair order.
_ELDERS = 4


class Overtaken:
    def __init__(self, state: ClusterState, holds: Holds) -> None:
        self._state = state
        self._holds = holds
        # The round could not serve these, and came to them in this order.
        self.demands: dict[DemandGroup, tuple[Client, PendingDemand, Rank]] = {}
        self._refusals: dict[DemandGroup, int] = {}
        self._reserved: Counter[DemandGroup] = Counter()  # Holds can displace one another.

    def add(self, client: Client, pending: PendingDemand, rank: Rank) -> None:
        if pending.group not in self._refusals:
            self._refusals[pending.group] = 0
            self.demands[pending.group] = client, pending, rank

    def hold_against(self, taker: Client, taken: PendingDemand | None, agent: Pool) -> bool:
        """Give each its chance to hold room before `agent` is used. Returns whether one did."""
        timed = taken and (taken.demand.duration or self._state.timed_tasks)
        if taken and timed and self._reserve_for_elder(taker, taken, agent):
            return True
        waiting = [*self.demands.values()]
        for group in self.demands:
            if group.passed_since is None:
                group.passed_since = self._state.now
        # A reservation is cheap, and goes by age. The ration is scarce, and goes in fair order.
        if self._state.timed_tasks:
            waiting.sort(key=lambda each: each[1].arrival)
        for client, pending, rank in waiting:
            group = pending.group
            if taken and taken.group is group:
                continue
            outranks = bool(
                taken and taker is client and taken.demand.priority < pending.demand.priority
            )
            if group.missing(pending) and self._holds.consider(
                client, pending, rank, agent, outranks
            ):
                return True
            self._refusals[group] += 1
            if self._refusals[group] == _CHANCES:
                del self.demands[group]
        return False

    def _reserve_for_elder(self, taker: Client, taken: PendingDemand, agent: Pool) -> bool:
        """Fair order alone would let every newcomer pass a job whose role has used much.

        So the oldest jobs may reserve against a new kind of job. One that is overdue may reserve
        against any job, and keep room that is free now, unless that job's role has gone short.
        """
        usage = self._state.usage
        gap = OVERDUE_RUNS * usage.longest_run_seconds
        for client, pending in () if usage.is_owed(taker) else self._elders:
            group, later = pending.group, taken.arrival - pending.arrival
            overdue = 0 < gap < later
            if client is taker or not group.missing(pending) or self._reserved[group] == _CHANCES:
                continue
            fits = group.demand.gang == 1 and has_room(agent.free.quantities.milli, group.shape)
            if overdue or (taken.group.is_new and later > 0 and not fits):
                rank = self.demands[group][2] if group in self.demands else Rank.HOLD
                if self._holds.reserve_against(client, pending, rank, agent, overdue):
                    self._reserved[group] += 1
                    return True
        return False

    @cached_property
    def _elders(self) -> list[tuple[Client, PendingDemand]]:
        layout = self._state.pools.layout
        heads = ((client, head) for client in self._state.clients.active for head in client.heads)
        hopeful = (each for each in heads if not each[1].group.is_hopeless(layout))
        return nsmallest(_ELDERS, hopeful, key=lambda each: each[1].arrival)
