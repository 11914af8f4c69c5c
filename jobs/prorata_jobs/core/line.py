"""One role's waiting crews: highest priority first, and then first come, first served.

Crews with equal needs share a lane, and the master is told of lanes, not of jobs. So what a
declaration costs depends on how many kinds of job wait, and not on how many jobs.
"""

import hashlib
import heapq
from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice, zip_longest
from typing import NamedTuple

from prorata_jobs.core.model import Crew
from prorata_jobs.core.spec import Needs
from prorata_sdk.demand import Demand

# For this many changes of lane the master is told the exact order. Each launch moves it on.
_EXACT_TURNS = 16
# Retries avoid different agents, and so have many lanes. Of each kind, only the first are declared.
_LANES_PER_KIND = 4

Ticket = tuple[int, int, int]
"""Minus the priority, the job's number and the first rank. The lowest goes first."""


def _ticket(crew: Crew) -> Ticket:
    return -crew.job.spec.priority, crew.job.number, crew.ranks.start


class Kind(NamedTuple):
    """An agent can be quarantined for one owner, so owners do not take each other's offers."""

    needs: Needs
    owner: str


class Ask(NamedTuple):
    kind: Kind
    avoid: tuple[str, ...]
    retry: bool


@dataclass(eq=False, slots=True)
class Lane:
    id: str
    ask: Ask
    tickets: list[Ticket] = field(default_factory=list)

    def demand_id(self, turn: int = 0) -> str:
        return f"{self.id}.{turn}"

    def demand(self, role: str, turn: int, crews: int, priority: int) -> Demand:
        (needs, owner), avoid, retry = self.ask
        plain = needs.demand(role, self.demand_id(turn), crews, priority)
        return replace(plain, owner=owner, avoid=avoid, retry=retry)


class Line:
    def __init__(self, role: str) -> None:
        self._role = role
        self._crews: dict[Ticket, Crew] = {}
        self._lane_of: dict[Ticket, Lane] = {}
        self._lanes: dict[Ask, Lane] = {}
        self._lanes_by_id: dict[str, Lane] = {}
        self._retry_lanes: dict[Kind, list[tuple[Ticket, Lane]]] = {}
        """Of each kind that has a lane of any sort, in the order of their first tickets."""

    def __contains__(self, crew: Crew) -> bool:
        return _ticket(crew) in self._crews

    def __iter__(self) -> Iterator[Crew]:
        return iter(self._crews.values())

    def add_resting(self, crew: Crew) -> None:
        """It counts as waiting, but nothing is asked for it."""
        self._crews[_ticket(crew)] = crew
        crew.job.waiting += len(crew.ranks)

    def add(self, crew: Crew, avoid: tuple[str, ...] = (), *, retry: bool = False) -> None:
        self.add_resting(crew)
        ask, ticket = Ask(Kind(crew.needs, crew.job.owner), avoid, retry), _ticket(crew)
        if lane := self._lanes.get(ask):
            self._unfile(lane)
        else:
            lane = Lane(_lane_id(ask), ask)
            self._lanes[ask] = self._lanes_by_id[lane.id] = lane
        self._lane_of[ticket] = lane
        insort(lane.tickets, ticket)
        self._file(lane)

    def remove(self, crew: Crew) -> None:
        ticket = _ticket(crew)
        del self._crews[ticket]
        crew.job.waiting -= len(crew.ranks)
        if lane := self._lane_of.pop(ticket, None):
            self._unfile(lane)
            del lane.tickets[bisect_left(lane.tickets, ticket)]
            if lane.tickets:
                self._file(lane)
                return
            del self._lanes[lane.ask], self._lanes_by_id[lane.id]
            if not self._foremost(lane.ask.kind):
                del self._retry_lanes[lane.ask.kind]

    def is_resting(self, crew: Crew) -> bool:
        return _ticket(crew) not in self._lane_of

    def first_for(self, demand_id: str) -> Crew | None:
        """Whose turn it is to take an offer that was cut to this demand."""
        lane = self._lanes_by_id.get(demand_id.partition(".")[0])
        return self._crews[lane.tickets[0]] if lane else None

    def place_of(self, crew: Crew) -> tuple[str, int]:
        """The first demand of its lane, and how many replicas are ahead of it there."""
        lane = self._lane_of[ticket := _ticket(crew)]
        return lane.demand_id(), bisect_left(lane.tickets, ticket) * crew.needs.gang

    def demands(self, most: int) -> list[Demand]:
        """At most `most`, in the order in which they should be served."""
        # Every kind has one lane declared before any has two.
        kinds = heapq.nsmallest(most, map(self._foremost, self._retry_lanes), key=_first_ticket)
        lanes = islice(filter(None, chain.from_iterable(zip_longest(*kinds))), most)
        # Of each lane: its first ticket not yet declared, that ticket's index, its turns so far.
        heads = [(lane.tickets[0], 0, 0, lane) for lane in lanes]
        heapq.heapify(heads)
        exact_turns = min(_EXACT_TURNS, most - len(heads))
        demands: list[Demand] = []
        while heads:
            ticket, start, turn, lane = heapq.heappop(heads)
            end = len(lane.tickets)
            if heads and len(demands) < exact_turns:
                end = bisect_left(lane.tickets, heads[0][0], start)
            demands.append(lane.demand(self._role, turn, end - start, priority=-ticket[0]))
            if end < len(lane.tickets):
                heapq.heappush(heads, (lane.tickets[end], end, turn + 1, lane))
        return demands

    def _foremost(self, kind: Kind) -> list[Lane]:
        """Its first attempts are always among them: they can use what the retries avoid."""
        lanes = [lane for _, lane in self._retry_lanes[kind][: _LANES_PER_KIND - 1]]
        if fresh := self._lanes.get(Ask(kind, (), retry=False)):
            insort(lanes, fresh, key=lambda lane: lane.tickets[0])
        return lanes

    def _file(self, lane: Lane) -> None:
        order = self._retry_lanes.setdefault(lane.ask.kind, [])
        if lane.ask.retry:
            insort(order, (lane.tickets[0], lane))

    def _unfile(self, lane: Lane) -> None:
        if lane.ask.retry:
            order = self._retry_lanes[lane.ask.kind]
            del order[bisect_left(order, lane.tickets[0], key=lambda entry: entry[0])]


def _first_ticket(lanes: list[Lane]) -> Ticket:
    return lanes[0].tickets[0]


def _lane_id(ask: Ask) -> str:
    """From what it asks alone, so that an offer which outlives its lane still means the same."""
    return hashlib.sha256(repr(ask).encode()).hexdigest()[:12]
