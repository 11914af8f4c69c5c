"""What the pages show of the plans. The browser says where its days begin, so no zone is known."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import partial
from itertools import pairwise
from operator import attrgetter

from aiohttp import web

from prorata_core.access import Principal
from prorata_core.errors import Invalid, NotFound
from prorata_core.listing import Facet, Listing
from prorata_core.pieces import Pieces
from prorata_core.presenters import Json
from prorata_core.roles import is_within, lineage
from prorata_core.units import MILLI
from prorata_master.plan.model import Booking, Notice
from prorata_master.protocol.bookings.listing import Diary
from prorata_master.server.http.dashboard.lists import page_of, whole_number
from prorata_master.server.http.dashboard.spans import Entry, Span, between, entry_of, load
from prorata_master.server.http.site import Site

_MOST_DAYS = 42
_LONGEST_SECONDS = (_MOST_DAYS + 1) * 86_400
_PER_DAY = 3
_LOADS = 6
_LOAD_STEPS = 700


class BookingData:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._in_turns = site.engine.in_turns
        self._entries: dict[int, Entry] = {}
        """By sequence number. Each is made again only when its booking has changed."""

    async def page(self, request: web.Request) -> Json:
        """All bookings or, with `edges`, those between two times, each with its spans there."""
        viewer, diary, entries = await self._read(request)
        describe = partial(_booking, viewer, diary.now)
        if "edges" not in request.query:
            page = await page_of(request, _listing(diary.now, diary.now), entries, describe)
            return page | _plans(diary)
        start, *_, end = _edges(request)
        entries = await self._in_turns(_present(entries, start, end))

        def with_spans(entry: Entry) -> Json:
            return describe(entry) | _spans(entry.booking, between(entry.shown, start, end))

        page = await page_of(request, _listing(diary.now, start), entries, with_spans)
        subtree = request.query.get("role", "")
        loads = await self._in_turns(_loads(diary, entries, subtree, start, end))
        return page | _plans(diary) | loads

    async def days(self, request: web.Request) -> Json:
        viewer, diary, entries = await self._read(request)
        edges, subtree = _edges(request), request.query.get("role", "")
        entries = await self._in_turns(_present(entries, edges[0], edges[-1]))
        entries = [each for each in entries if is_within(each.booking.definition.role, subtree)]
        days = [await self._in_turns(_day(viewer, diary.now, entries, *d)) for d in pairwise(edges)]
        return {"days": days} | _plans(diary)

    async def one(self, request: web.Request) -> Json:
        viewer, diary, entries = await self._read(request)
        sequence = whole_number(request, "id", 0)
        entry = next((each for each in entries if each.booking.sequence == sequence), None)
        if entry is None:
            raise NotFound(f"there is no booking {sequence} that {viewer.name} may see")
        definition = entry.booking.definition
        return {
            **_booking(viewer, diary.now, entry),
            **_spans(entry.booking, entry.shown),
            "now": diary.now,
            "priority": definition.priority,
            "combination": definition.combination,
            "stages": [
                {"shape": s.shape.to_floats(), "count": s.count, "seconds": s.duration_seconds}
                for s in definition.stages
            ],
            "warnings": entry.booking.warnings,
        }

    async def _read(self, request: web.Request) -> tuple[Principal, Diary, list[Entry]]:
        viewer = self._site.principal(request)
        diary = self._site.engine.core.diary(viewer)
        return viewer, diary, await self._in_turns(self._entries_of(diary))

    def _entries_of(self, diary: Diary) -> Pieces[list[Entry]]:
        known, entries = self._entries, {}
        for booking in diary.bookings:
            entry = known.get(booking.sequence)
            if entry is None or entry.booking is not booking:
                entry = known[booking.sequence] = yield from entry_of(booking)
            entries[booking.sequence] = entry
            yield
        unseen = set(diary.other_roles)
        for sequence in known.keys() - entries.keys():
            if known[sequence].booking.definition.role not in unseen:
                del known[sequence]
        return [*entries.values()]


def _edges(request: web.Request) -> list[int]:
    texts = request.query.get("edges", "").split(",")
    edges = [int(text) for text in texts if text.isascii() and text.isdigit() and len(text) < 12]
    if not 2 <= len(edges) == len(texts) <= _MOST_DAYS + 1 or edges != sorted(edges):
        raise Invalid(f"edges must be 2 to {_MOST_DAYS + 1} times in order, in seconds since 1970")
    if edges[-1] - edges[0] > _LONGEST_SECONDS:
        raise Invalid(f"ask for at most {_MOST_DAYS} days at a time")
    return edges


def _present(entries: Sequence[Entry], start: int, end: int) -> Pieces[list[Entry]]:
    present = []
    for entry in entries:
        if between(entry.shown, start, end):
            present.append(entry)
        yield
    return present


def _listing(now: int, start: int) -> Listing[Entry]:
    def soonest(entry: Entry) -> tuple[bool, int]:
        span = entry.next_span(start)
        return (False, span.start) if span else (True, -entry.booking.sequence)

    def states(entry: Entry) -> str:
        """A series that has lost some of its occurrences is also found among the dropped."""
        return _state(entry, now) + " dropped" * entry.has_lost

    name, owner, role = (attrgetter(f"booking.{x}") for x in ("name", "owner", "definition.role"))
    return Listing(
        text=lambda entry: f"{name(entry)} {owner(entry)} {role(entry)}",
        sorts={"when": soonest, "name": name, "owner": owner, "role": role},
        default_sort="when",
        facets={
            "state": Facet(states, str.split),
            "role": Facet(role, lineage),
            "owner": Facet(owner),
            "ahead": Facet(lambda entry: "yes" if entry.next_span(now) else ""),
        },
    )


def _state(entry: Entry, now: int) -> str:
    return entry.booking.outcome or ("active" if between(entry.held, now, now + 1) else "pending")


def _plans(diary: Diary) -> Json:
    plans = [{"role": r, "capacity": c.to_floats()} for r, c in sorted(diary.capacities.items())]
    return {"now": diary.now, "plans": plans, "other_roles": diary.other_roles}


def _booking(viewer: Principal, now: int, entry: Entry) -> Json:
    booking, shown = entry.booking, entry.shown
    definition, last_drop = booking.definition, booking.drops[-1].notice if booking.drops else None
    series, span = definition.recurrence, entry.next_span(now) or (shown[-1] if shown else None)
    return {
        "id": booking.sequence,
        "name": booking.name,
        "role": definition.role,
        "owner": booking.owner,
        "state": _state(entry, now),
        "has_lost": entry.has_lost,
        "notices": _notices(booking, [span and span.dropped, last_drop]),
        "series": series
        and {"period": series.period, "times": series.times, "zone": series.time_zone},
        "span": span and _span(span),
        "last_end": shown[-1].end if shown else None,
        "may_cancel": not booking.outcome and viewer.may_touch(booking.owner),
    }


def _spans(booking: Booking, spans: Sequence[Span]) -> Json:
    notices = _notices(booking, (span.dropped for span in spans))
    return {"spans": [*map(_span, spans)], "notices": notices}


def _span(span: Span) -> Json:
    dropped = span.dropped and asdict(span.dropped)
    return span._asdict() | {"amounts": span.amounts.to_floats(), "dropped": dropped}


def _notices(booking: Booking, drops: Iterable[Notice | None]) -> list[Json]:
    """Those that explain what is shown, and the latest, in order and each once."""
    notices = dict.fromkeys(filter(None, (*drops, booking.notice)))
    return [*map(asdict, sorted(notices, key=lambda n: (n.time, n == booking.notice)))]


def _day(
    viewer: Principal, now: int, entries: Sequence[Entry], start: int, end: int
) -> Pieces[Json]:
    """What is unusual comes first, or a few series would be all that any day showed."""
    found = []
    for entry in entries:
        if spans := between(entry.shown, start, end):
            found.append((entry, next((span for span in spans if span.start >= start), spans[0])))
        yield

    def rank(pair: tuple[Entry, Span]) -> tuple[bool, bool, int]:
        entry, span = pair
        return not span.dropped, bool(entry.booking.definition.recurrence), span.start

    first = sorted(heapq.nsmallest(_PER_DAY, found, key=rank), key=lambda pair: pair[1].start)
    bookings = [_booking(viewer, now, entry) | {"span": _span(span)} for entry, span in first]
    return {"count": len(found), "bookings": bookings}


def _loads(
    diary: Diary, entries: Sequence[Entry], subtree: str, start: int, end: int
) -> Pieces[Json]:
    """How full the plans are that have the most bookings, each in its scarcest resource."""
    by_role = defaultdict(list)
    for entry in entries:
        if is_within(role := entry.booking.definition.role, subtree):
            by_role[role].append(entry)
    loads = []
    for role in sorted(heapq.nlargest(_LOADS, by_role, key=lambda role: len(by_role[role]))):
        capacity, every = diary.capacities[role], {}
        for resource in sorted(capacity):
            every[resource] = yield from load(by_role[role], resource, start, end)
        peaks = {name: max(level for _, level in steps) for name, steps in every.items()}
        if name := max(peaks, key=lambda n: (peaks[n] / capacity[n], n == "gpus"), default=None):
            amounts = {"capacity": capacity[name] / MILLI, "peak": peaks[name] / MILLI}
            loads.append({"role": role, "resource": name, "steps": _coarse(every[name])} | amounts)
    return {"loads": loads, "more_loads": max(0, len(by_role) - _LOADS)}


def _coarse(steps: list[tuple[int, int]]) -> list[tuple[int, float]]:
    """More steps than can be drawn are taken a few at a time, at their highest."""
    size = -(-len(steps) // _LOAD_STEPS)
    runs = (steps[index : index + size] for index in range(0, len(steps), size))
    return [(run[0][0], max(level for _, level in run) / MILLI) for run in runs]
