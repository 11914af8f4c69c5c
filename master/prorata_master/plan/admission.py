"""Fitting a whole booking into a plan: every occurrence, within the owner's caps."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from prorata_core.pieces import Pieces
from prorata_master.plan.caps import CapViolation
from prorata_master.plan.draft import Draft
from prorata_master.plan.model import Booking, Definition, Slot, shortest_window
from prorata_master.plan.placement import place
from prorata_master.plan.resume import resume
from prorata_master.plan.windows import Window, windows_of

# "Start now" is read from the client's clock, and takes a while to arrive.
_LATENESS_SECONDS = 60
_TRIES_AGAINST_AVERAGE_CAP = 32


class Rejection(NamedTuple):
    """The first window that a booking does not fit."""

    window: Window
    violation: CapViolation | None = None
    """This is set if there was room, but the owner's average cap forbade it."""
    begun: bool = False
    """Whether part of it is running, and so cannot move."""


def admit(draft: Draft, old: Booking | None = None) -> Pieces[Rejection | None]:
    """Draft every occurrence that is not yet past.

    An update leaves alone the occurrences of `old` that it does not change. In the others,
    what has begun counts towards the new definition and stays on its agents.
    """
    windows = windows_of(draft.definition)
    unchanged = _unchanged(old, draft.definition) if old else {}
    for window in windows:
        kept = unchanged.get((window.start, window.end), [])
        yield from draft.add(slot._replace(occurrence=window.occurrence) for slot in kept)
    for window in windows:
        yield
        if window.start == window.end:
            continue
        draft.select_occurrence(window.occurrence)
        span = window.start, window.end
        if span not in unchanged:
            if rejection := (yield from _redo(draft, window, old.slots if old else ())):
                return rejection
        elif not unchanged[span]:
            # It was dropped, and is no reason to refuse the update.
            yield from _begin(draft, window)
    return None


def fit(draft: Draft, window: Window) -> Pieces[Rejection | None]:
    """Draft one occurrence afresh, no earlier than its window opens."""
    definition = draft.definition
    counts = {index: stage.count for index, stage in enumerate(definition.stages)}
    mark, start, placement, violation = len(draft.slots), window.start, definition.placement, None
    for _ in range(_TRIES_AGAINST_AVERAGE_CAP):
        if not (yield from place(draft, counts, start, window.end, placement)):
            break
        slots = draft.slots[mark:]
        worst = draft.violation(slots)
        if not worst:
            return None
        violation = violation or worst
        yield from draft.undo_to(mark)
        if placement == "earliest":
            start = min(slot.start for slot in slots) + worst.delay_seconds
        placement = "earliest"
    return Rejection(window, violation)


def _redo(draft: Draft, window: Window, old: Sequence[Slot]) -> Pieces[Rejection | None]:
    begun = [s for s in old if window.start <= s.start < window.end and s.start <= draft.now]
    if not begun:
        return (yield from _begin(draft, window))
    over = all(s.end <= draft.now for s in old if s.occurrence == begun[-1].occurrence)
    if over and draft.definition.recurrence:
        return None
    return (yield from _continue_begun(draft, window, begun))


def _begin(draft: Draft, window: Window) -> Pieces[Rejection | None]:
    stages = draft.definition.stages
    last_start = window.end - shortest_window(stages, draft.definition.combination)
    tolerance = min(_LATENESS_SECONDS, *(stage.duration_seconds - 1 for stage in stages))
    if draft.now - last_start > tolerance:
        return None
    start = max(window.start, min(draft.now, last_start))
    return (yield from fit(draft, window._replace(start=start)))


def _continue_begun(
    draft: Draft, window: Window, begun: Sequence[Slot]
) -> Pieces[Rejection | None]:
    """Added tasks get their whole duration if they can, and otherwise join those that run."""
    mark, violation = len(draft.slots), None
    for join in (False, True):
        if (yield from resume(draft, window, begun, pinned=True, join=join)):
            violation = draft.violation(draft.slots[mark:])
            if not violation:
                return None
            yield from draft.undo_to(mark)
    return Rejection(window._replace(start=draft.now), violation, begun=True)


def _unchanged(old: Booking, new: Definition) -> dict[tuple[int, int], list[Slot]]:
    """The old slots by their window, if the new definition asks for the same within a window."""
    was = old.definition
    if (was.stages, was.combination, was.placement) != (new.stages, new.combination, new.placement):
        return {}
    slots = defaultdict(list)
    for slot in old.slots:
        slots[slot.occurrence].append(slot)
    return {(window.start, window.end): slots[window.occurrence] for window in windows_of(was)}
