"""A booking's slots as spans of time, whatever agents they are on."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import chain, pairwise
from operator import attrgetter, or_
from typing import NamedTuple

from prorata_core.pieces import Pieces
from prorata_core.resources import Quantities
from prorata_master.plan.model import Booking, Notice, Slot
from prorata_master.plan.windows import window_of

_SPANS_PER_OCCURRENCE = 8
_START, _END = attrgetter("start"), attrgetter("end")


class Span(NamedTuple):
    start: int
    end: int
    amounts: Quantities
    varies: bool = False
    """It stands for many waves, and `amounts` is the most of any."""
    dropped: Notice | None = None
    """If it is a window that the booking has lost, why. `amounts` is then all that was asked."""


class Entry(NamedTuple):
    """A booking with its spans. Those of each list are in order, and none of them overlap."""

    booking: Booking
    held: list[Span]
    """Just what is held at each moment."""
    shown: list[Span]
    has_lost: bool

    def next_span(self, now: int) -> Span | None:
        """The one that is under way, or else the next."""
        index = bisect_right(self.shown, now, key=_END)
        return self.shown[index] if index < len(self.shown) else None


def entry_of(booking: Booking) -> Pieces[Entry]:
    by_occurrence = defaultdict(list)
    for slot in booking.slots:
        by_occurrence[slot.occurrence].append(slot)
    occurrences = []
    for slots in by_occurrence.values():
        occurrences.append((yield from _levels(slots)))
    lost = [*_lost(booking)]
    held = sorted(chain(*occurrences), key=_START)
    shown = sorted(chain(*map(_few, occurrences), lost), key=_START)
    return Entry(booking, held, shown, bool(lost) or booking.outcome == "dropped")


def between(spans: Sequence[Span], start: int, end: int) -> Sequence[Span]:
    return spans[bisect_right(spans, start, key=_END) : bisect_left(spans, end, key=_START)]


def load(
    entries: Iterable[Entry], resource: str, start: int, end: int
) -> Pieces[list[tuple[int, int]]]:
    """Each time at which the sum of what is booked changes, and the thousandths from then on."""
    changes = defaultdict(int, {start: 0, end: 0})
    for entry in entries:
        for span in between(entry.held, start, end):
            changes[max(span.start, start)] += span.amounts[resource]
            changes[min(span.end, end)] -= span.amounts[resource]
        yield
    level = 0
    return [(time, level := level + change) for time, change in sorted(changes.items())]


def _levels(slots: Sequence[Slot]) -> Pieces[list[Span]]:
    begun, ended = (
        defaultdict[int, Quantities](Quantities),
        defaultdict[int, Quantities](Quantities),
    )
    for slot in slots:
        begun[slot.start] += slot.amount
        ended[slot.end] += slot.amount
        yield
    level, spans = Quantities(), []
    for start, end in pairwise(t for t in sorted({*begun, *ended}) if begun[t] != ended[t]):
        if level := level + begun[start] - ended[start]:
            spans.append(Span(start, end, level))
        yield
    return spans


def _few(spans: list[Span]) -> list[Span]:
    if len(spans) <= _SPANS_PER_OCCURRENCE:
        return spans
    most = reduce(or_, (span.amounts for span in spans))
    return [Span(spans[0].start, spans[-1].end, most, varies=True)]


def _lost(booking: Booking) -> Iterator[Span]:
    """What was still to come of each window that has been dropped."""
    if booking.outcome == "cancelled":
        return
    definition = booking.definition
    stages = [stage.shape * stage.count for stage in definition.stages]
    asked = Quantities.sum(stages) if definition.combination == "all" else reduce(or_, stages)
    for drop in booking.drops:
        for number in drop.occurrences:
            _, opens, end = window_of(definition, number)
            if (start := max(opens, drop.notice.time)) < end:
                yield Span(start, end, asked, dropped=drop.notice)
