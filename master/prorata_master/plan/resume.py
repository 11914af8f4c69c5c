"""Placing an occurrence again, after an update or a loss, without undoing what it has done."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from prorata_core.pieces import Pieces
from prorata_master.plan.draft import Draft
from prorata_master.plan.model import Slot
from prorata_master.plan.placement import place
from prorata_master.plan.windows import Window


def retake(draft: Draft, slots: Sequence[Slot]) -> Pieces[bool]:
    """Draft the same tasks at the same times, on other agents where need be, or nothing."""
    mark = len(draft.slots)
    yield from draft.add(slot for slot in slots if slot.end <= draft.now)
    for (start, stage), agents in _waves(s for s in slots if s.end > draft.now).items():
        if (yield from draft.take(stage, start, agents.total(), agents)) < agents.total():
            yield from draft.undo_to(mark)
            return False
    return True


def resume(
    draft: Draft, window: Window, begun: Sequence[Slot], *, pinned: bool, join: bool = False
) -> Pieces[bool]:
    """Draft the slots that have begun, then the rest of the work from now on; or nothing.

    If `pinned`, running tasks must keep their agents. With `join`, as many more as fit end with
    them, and so get less than their duration.
    """
    mark = len(draft.slots)
    counts = _counts_still_open(draft, begun)
    for (start, stage), agents in _waves(begun).items():
        if not counts.get(stage):
            continue
        spec = draft.definition.stages[stage]
        end = start + spec.duration_seconds
        own = [slot for slot in begun if (slot.start, slot.stage) == (start, stage)]
        if min(end, own[0].end) <= draft.now:
            yield from draft.add(_as_finished(slot, draft) for slot in own)
            counts[stage] -= min(counts[stage], agents.total() - agents.total() % spec.gang)
            continue
        before, running = len(draft.slots), min(counts[stage], agents.total())
        if end <= window.end:
            most = counts[stage] if join else running
            counts[stage] -= yield from draft.take(stage, start, most, agents)
        stayed = agents & Counter({slot.agent_id: slot.tasks for slot in draft.slots[before:]})
        if pinned and stayed.total() < running - running % spec.gang:
            break
    else:
        if (yield from _place_rest(draft, window, +counts, draft.slots[mark:])):
            return True
    yield from draft.undo_to(mark)
    return False


def _counts_still_open(draft: Draft, begun: Sequence[Slot]) -> Counter[int]:
    """Tasks by stage, but for the stages that those which have begun rule out."""
    definition = draft.definition
    counts = Counter({index: stage.count for index, stage in enumerate(definition.stages)})
    reached = max((slot.stage for slot in begun if slot.stage in counts), default=None)
    if reached is not None and definition.combination == "any":
        return Counter({reached: counts[reached]})
    if reached is not None and definition.is_ordered:
        for stage in range(reached):
            done = sum(slot.tasks for slot in begun if slot.stage == stage)
            counts[stage] = min(counts[stage], done - done % definition.stages[stage].gang)
    return counts


def _place_rest(
    draft: Draft, window: Window, counts: Counter[int], kept: Sequence[Slot]
) -> Pieces[bool]:
    definition, start = draft.definition, max(window.start, draft.now)
    if not counts or not kept or not definition.is_ordered:
        return (yield from place(draft, counts, start, window.end, definition.placement))
    busy_until = max(start, *(slot.end for slot in kept))
    if min(counts) > max(slot.stage for slot in kept):
        start = busy_until
    if definition.combination == "order":
        return (yield from place(draft, counts, start, window.end, definition.placement))
    mark = len(draft.slots)
    placed = yield from place(draft, counts, start, window.end, "earliest")
    return placed and min(slot.start for slot in draft.slots[mark:]) <= busy_until


def _as_finished(slot: Slot, draft: Draft) -> Slot:
    return slot._replace(end=min(slot.end, draft.now), occurrence=draft.occurrence)


def _waves(slots: Iterable[Slot]) -> dict[tuple[int, int], Counter[str]]:
    """Tasks by agent, for each start and stage."""
    waves: defaultdict[tuple[int, int], Counter[str]] = defaultdict(Counter)
    for slot in sorted(slots):
        waves[slot.start, slot.stage][slot.agent_id] += slot.tasks
    return waves
