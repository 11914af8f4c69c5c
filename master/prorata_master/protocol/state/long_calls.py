"""Calls whose work grows with the cluster. They are answered in pieces, between other events."""

from collections import OrderedDict, deque
from collections.abc import Hashable
from typing import NamedTuple

from prorata_core.pieces import Pace, Pieces, finish, take_turn
from prorata_master.protocol.state.events import Event

_LONGEST_LANE = 1_000


class CallFailed(Exception):
    """A bug in a later piece of a call. The bug is its cause."""

    def __init__(self, event: Event) -> None:
        self.event = event


class _Call(NamedTuple):
    number: int
    work: Pieces[None]


class LongCalls:
    """Lanes take turns, and the calls in one lane are answered in order."""

    def __init__(self) -> None:
        self._lanes: OrderedDict[Hashable, deque[_Call]] = OrderedDict()
        self._lane_of: dict[int, Hashable] = {}

    def __bool__(self) -> bool:
        return bool(self._lanes)

    def begin(self, lane: Hashable, number: int, work: Pieces[None]) -> None:
        """`number` is its request or its link. All calls with one number share a lane."""
        calls = self._lanes.setdefault(lane, deque())
        calls.append(_Call(number, work))
        self._lane_of[number] = lane
        if len(calls) > _LONGEST_LANE:  # A flood pays as it goes, and so meets the link's pacer.
            finish(calls[0].work)
            self._end_first(lane)

    def cancel(self, number: int) -> None:
        """Nobody waits for its answer any more."""
        if (lane := self._lane_of.pop(number, None)) is not None:
            self._lanes[lane] = deque(call for call in self._lanes[lane] if call.number != number)
            if not self._lanes[lane]:
                del self._lanes[lane]

    def work(self, pace: Pace) -> None:
        if self._lanes:
            take_turn(self._pieces(), pace)

    def _pieces(self) -> Pieces[None]:
        while self._lanes:
            lane, calls = next(iter(self._lanes.items()))
            self._lanes.move_to_end(lane)
            # `yield from` would close the call's work when this generator is dropped.
            for _ in calls[0].work:
                yield
            self._end_first(lane)
            yield

    def _end_first(self, lane: Hashable) -> None:
        calls = self._lanes[lane]
        number = calls.popleft().number
        if not calls or calls[0].number != number:
            del self._lane_of[number]
        if not calls:
            del self._lanes[lane]
