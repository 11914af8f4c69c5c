"""Answering a query of the ledger, a page at a time, so that no answer takes long or holds much."""

import heapq
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from prorata_core.access import Principal
from prorata_core.errors import Invalid, OverLimit
from prorata_core.roles import check_role, is_within
from prorata_core.wire.accounting_pb2 import Attempt, Page, Query, Total
from prorata_master.protocol.accounting import rows

PAGE_ATTEMPTS = 2_000
MOST_STEPS = 1_000
_HOUR_SECONDS = 3_600


def begin(query: Query, now: float, ahead_seconds: float) -> Page:
    """Check a query, and fix the end of its window. The engine fills in the rest."""
    latest = now if query.step_seconds else now + ahead_seconds
    until = min(query.until, latest) if query.HasField("until") else latest
    numbers = query.since, query.until, query.step_seconds, query.cursor
    if not all(number >= 0 for number in numbers) or math.inf in (query.since, query.step_seconds):
        raise Invalid("a time or a step is negative or not a number; use seconds since 1970")
    if query.HasField("until") and query.until < query.since:
        raise Invalid("the window ends before it begins; swap since and until")
    if query.step_seconds and query.by not in (Query.ROLE, Query.OWNER):
        raise Invalid("use over time is by role or by owner; leave out the step")
    if query.step_seconds and until - query.since > MOST_STEPS * query.step_seconds:
        raise OverLimit(f"too many steps; the limit is {MOST_STEPS:,}, so use longer ones")
    if query.role:
        check_role(query.role)
    return Page(until=until)


@dataclass(frozen=True, slots=True)
class Reader:
    """It touches nothing of the master's, and so can run on another thread."""

    caller: Principal
    query: Query
    until: float
    unstored: Sequence[Attempt]
    last_heard: Mapping[str, float]
    now: float
    """Like `last_heard`, it is by a clock that was never set."""

    def page(self, read: rows.ReadRows) -> Page:
        page, totals = Page(until=self.until), dict[tuple[str, float], Total]()
        work = 0
        for position, attempts in groupby(self._attempts(read), lambda a: _order(a)[0]):
            if work >= PAGE_ATTEMPTS:
                page.cursor = position
                break
            for attempt in attempts:
                work += 1
                if self.query.by != Query.ATTEMPT:
                    work += self._add(attempt, totals) // 10
                elif any(self._parts(attempt)):
                    page.attempts.append(attempt)
        page.totals.extend(totals.values())
        return page

    def _attempts(self, read: rows.ReadRows) -> Iterator[Attempt]:
        query, end = self.query, rows.position(self.until)
        stored = rows.scan(read, query.since, self.until, query.cursor)
        later = (a for a in self.unstored if a.launched_at > query.cursor - 1)
        unstored = [a for a in later if query.cursor <= _order(a)[0] < end]
        both = heapq.merge(stored, map(self._so_far, sorted(unstored, key=_order)), key=_order)
        for _, reports in groupby(both, lambda attempt: attempt.launch_id):
            yield rows.merged(list(reports))

    def _so_far(self, attempt: Attempt) -> Attempt:
        if attempt.outcome != "running":
            return attempt
        heard_at = self.last_heard.get(attempt.agent_id, self.now) + attempt.clock_set_seconds
        copy = Attempt(ended_at=max(min(heard_at, self.until), attempt.launched_at))
        copy.MergeFrom(attempt)
        return copy

    def _parts(self, attempt: Attempt) -> Iterator[tuple[Attempt.Phase, float, float]]:
        """The phases that were asked for and may be seen, with their times inside the window."""
        query = self.query
        if query.owner not in ("", attempt.owner) or query.job not in ("", attempt.job):
            return
        for index, (phase, start, end) in enumerate(phases_in(attempt, query.since, self.until)):
            is_instant = query.since <= attempt.launched_at == attempt.ended_at and not index
            if (
                (start < end or is_instant)
                and (not query.role or is_within(phase.role, query.role))
                and self.caller.may_manage(attempt.owner, phase.role)
            ):
                yield phase, start, end

    def _add(self, attempt: Attempt, totals: dict[tuple[str, float], Total]) -> int:
        """Returns the number of totals that the attempt counts in."""
        by, counted = self.query.by, set()
        for phase, start, end in self._parts(attempt):
            name = (
                phase.role
                if by == Query.ROLE
                else attempt.job
                if by == Query.JOB
                else attempt.owner
            )
            for period, seconds in self._periods(start, end):
                if (key := (name, period)) not in totals:
                    totals[key] = Total(name=name, start=period or None)
                _charge(totals[key], attempt, phase.borrowed, seconds)
                counted.add(key)
        for key in counted:
            totals[key].attempts += 1
        return len(counted)

    def _periods(self, start: float, end: float) -> Iterator[tuple[float, float]]:
        """The start of each period that a span touches, and how many of its seconds lie there."""
        since, step = self.query.since, self.query.step_seconds
        if not step:
            yield 0.0, end - start
            return
        for index in range(int((start - since) // step), math.ceil((end - since) / step)):
            opens = since + index * step
            yield opens, min(end, opens + step) - max(start, opens)


def phases_in(
    attempt: Attempt, since: float, until: float
) -> Iterator[tuple[Attempt.Phase, float, float]]:
    """Each phase, with its times cut to a window. One that lies outside ends before it starts."""
    phases, start = attempt.phases, attempt.launched_at
    for index, phase in enumerate(phases, start=1):
        # A later master, whose clock is behind, may date a phase before the one it follows.
        next_at = max(start, phases[index].since) if index < len(phases) else math.inf
        yield phase, max(start, since), min(next_at, attempt.ended_at, until)
        start = next_at


def _order(attempt: Attempt) -> tuple[float, str]:
    """The order of the store's rows."""
    return rows.position(rows.sent_at(attempt)), attempt.launch_id + "/"


def _charge(total: Total, attempt: Attempt, borrowed: bool, seconds: float) -> None:
    hours = seconds / _HOUR_SECONDS
    for name, amount in attempt.resources.items():
        total.hours[name] += amount * hours
        if borrowed:
            total.borrowed_hours[name] += amount * hours
    if seconds:
        lasted = attempt.ended_at - attempt.launched_at
        total.cpu_hours_used += attempt.cpu_seconds * hours / lasted
    total.peak_memory_bytes = max(total.peak_memory_bytes, attempt.peak_memory_bytes)
