"""One role's waiting crews: highest priority first, and then first come, first served.

Crews with equal needs share a lane, and the master is told of lanes, not of jobs. So what a
declaration costs depends on how many kinds of job wait, and not on how many jobs.
"""

import hashlib
import heapq
from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field

from prorata_sdk.demand import Demand
from prorata_sdk.jobs.core.model import Crew
from prorata_sdk.jobs.core.spec import Needs

# For this many changes of lane the master is told the exact order. Each launch moves it on.
_EXACT_TURNS = 16

Ticket = tuple[int, int, int]
"""Minus the priority, the job's number and the first rank. The lowest goes first."""


def _ticket(crew: Crew) -> Ticket:
    return -crew.job.spec.priority, crew.job.number, crew.ranks.start


@dataclass(eq=False, slots=True)
class Lane:
    id: str
    needs: Needs
    tickets: list[Ticket] = field(default_factory=list)

    def demand_id(self, turn: int = 0) -> str:
        return f"{self.id}.{turn}"


class Line:
    def __init__(self, role: str) -> None:
        self._role = role
        self._crews: dict[Ticket, Crew] = {}
        self._lanes: dict[Needs, Lane] = {}
        self._lanes_by_id: dict[str, Lane] = {}

    def __contains__(self, crew: Crew) -> bool:
        return _ticket(crew) in self._crews

    def __iter__(self) -> Iterator[Crew]:
        return iter(self._crews.values())

    def add(self, crew: Crew) -> None:
        lane = self._lanes.get(crew.needs)
        if lane is None:
            lane = Lane(_lane_id(crew.needs), crew.needs)
            self._lanes[crew.needs] = self._lanes_by_id[lane.id] = lane
        ticket = _ticket(crew)
        self._crews[ticket] = crew
        insort(lane.tickets, ticket)
        crew.job.waiting += len(crew.ranks)

    def remove(self, crew: Crew) -> None:
        lane, ticket = self._lanes[crew.needs], _ticket(crew)
        del self._crews[ticket], lane.tickets[bisect_left(lane.tickets, ticket)]
        crew.job.waiting -= len(crew.ranks)
        if not lane.tickets:
            del self._lanes[crew.needs], self._lanes_by_id[lane.id]

    def first_for(self, demand_id: str) -> Crew | None:
        """Whose turn it is to take an offer that was cut to this demand."""
        lane = self._lanes_by_id.get(demand_id.partition(".")[0])
        return self._crews[lane.tickets[0]] if lane else None

    def place_of(self, crew: Crew) -> tuple[str, int]:
        """The first demand of its lane, and how many replicas are ahead of it there."""
        lane = self._lanes[crew.needs]
        return lane.demand_id(), bisect_left(lane.tickets, _ticket(crew)) * crew.needs.gang

    def demands(self, most: int) -> list[Demand]:
        """At most `most`, in the order in which they should be served."""
        # Of each lane: its first ticket not yet declared, that ticket's index, its turns so far.
        heads = [(lane.tickets[0], 0, 0, lane) for lane in self._lanes.values()]
        heapq.heapify(heads)
        exact_turns = min(_EXACT_TURNS, most - len(heads))
        demands: list[Demand] = []
        while heads and len(demands) < most:
            ticket, start, turn, lane = heapq.heappop(heads)
            end = len(lane.tickets)
            if heads and len(demands) < exact_turns:
                end = bisect_left(lane.tickets, heads[0][0], start)
            demand_id, priority = lane.demand_id(turn), -ticket[0]
            demands.append(lane.needs.demand(self._role, demand_id, end - start, priority))
            if end < len(lane.tickets):
                heapq.heappush(heads, (lane.tickets[end], end, turn + 1, lane))
        return demands


def _lane_id(needs: Needs) -> str:
    """From the needs alone, so that an offer which outlives its lane still means the same."""
    return hashlib.sha256(repr(needs).encode()).hexdigest()[:12]
