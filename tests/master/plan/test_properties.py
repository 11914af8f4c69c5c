"""The plan against deliberately naive versions of itself, second by second."""

import re
from collections import Counter
from contextlib import suppress
from datetime import datetime
from itertools import combinations_with_replacement, pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from prorata_core.errors import Conflict, Invalid
from prorata_core.resources import Quantities
from prorata_master.plan.model import Caps, shortest_window
from prorata_master.plan.resource_profile import ResourceProfile
from tests.master.plan.plans import ask, ledger_of, shrink, stage

HORIZON = 12
quick = settings(derandomize=True, max_examples=150, deadline=None, database=None)
agents = st.lists(st.integers(1, 4), min_size=1, max_size=3)
spans = st.tuples(st.integers(0, HORIZON - 1), st.integers(1, 5), st.integers(1, 3))
placements = st.sampled_from(["earliest", "latest", "spread"])
combinations = st.sampled_from(["all", "any", "order", "order_no_gap"])


@st.composite
def stages(draw, gangs=(1, 3), gang=(1, 2)):
    size = draw(st.integers(*gang))
    shape = f"cpus:{draw(st.integers(1, 2))}"
    return stage(size * draw(st.integers(*gangs)), draw(st.integers(1, 3)), shape, size)


any_stages = st.lists(stages(), min_size=1, max_size=3)


@st.composite
def definitions(draw, parts=any_stages, combination=combinations, name="x"):
    chosen = draw(parts)
    how, start = draw(combination), draw(st.integers(0, 4))
    deadline = start + shortest_window(chosen, how) + draw(st.integers(0, 4))
    options = {
        "combination": how,
        "placement": draw(placements),
        "priority": draw(st.integers(0, 1)),
    }
    return ask(name, *chosen, start=start, deadline=deadline, **options)


def busy_registry(sizes, background, caps=None):
    registry = ledger_of(*sizes, caps=caps)
    for i, (start, duration, count) in enumerate(background):
        with suppress(Conflict):
            registry.create(ask(f"b{i}", stage(count, duration), start=start), "ads-team", 0)
    return registry


def free_by_second(registry):
    shares = registry.plans["eng"].shares
    free = Counter({(a, t): share["cpus"] for a, share in shares.items() for t in range(40)})
    for booking in registry.live.values():
        for slot in booking.slots:
            for t in range(slot.start, slot.end):
                free[slot.agent_id, t] -= slot.amount["cpus"]
    return free


def keeps_its_promise(definition, gangs):
    """`gangs` are (stage, start) pairs."""
    spans = [
        sorted((t, t + spec.duration_seconds) for i, t in gangs if i == index)
        for index, spec in enumerate(definition.stages)
    ]
    if not definition.is_ordered:
        return True
    in_order = all(a[-1][1] <= b[0][0] for a, b in pairwise(spans))
    seconds = {t for stage_spans in spans for span in stage_spans for t in range(*span)}
    gapless = len(seconds) == max(seconds) - min(seconds) + 1
    return in_order and (gapless or definition.combination == "order")


def fits_by_brute_force(registry, definition):
    free, agent_ids = free_by_second(registry), list(registry.plans["eng"].shares)

    def search(todo, placed):
        if not todo:
            return keeps_its_promise(definition, placed)
        spec = definition.stages[todo[0]]
        first = placed[-1][1] if placed and placed[-1][0] == todo[0] else definition.start
        for start in range(first, definition.deadline - spec.duration_seconds + 1):
            for chosen in combinations_with_replacement(agent_ids, spec.gang):
                seconds = range(start, start + spec.duration_seconds)
                cells = [(agent_id, t) for agent_id in chosen for t in seconds]
                for cell in cells:
                    free[cell] -= spec.shape["cpus"]
                found = all(free[cell] >= 0 for cell in cells) and search(
                    todo[1:], [*placed, (todo[0], start)]
                )
                for cell in cells:
                    free[cell] += spec.shape["cpus"]
                if found:
                    return True
        return False

    gangs = [[i] * (spec.count // spec.gang) for i, spec in enumerate(definition.stages)]
    if definition.combination == "any":
        return any(search(todo, []) for todo in gangs)
    return search([i for todo in gangs for i in todo], [])


def assert_sound(registry, booking, now=0):
    definition = booking.definition
    assert all(left >= 0 for (_, t), left in free_by_second(registry).items() if t >= now)
    together, totals = Counter(), Counter()
    for slot in booking.slots:
        assert definition.start <= slot.start < slot.end <= definition.deadline
        assert slot.end - slot.start == definition.stages[slot.stage].duration_seconds
        together[slot.stage, slot.start] += slot.tasks
        totals[slot.stage] += slot.tasks
    assert all(n % definition.stages[i].gang == 0 for (i, _), n in together.items())
    assert all(n == definition.stages[i].count for i, n in totals.items())
    assert len(totals) == (1 if definition.combination == "any" else len(definition.stages))
    assert keeps_its_promise(definition, list(together))


def admitted(registry, definition):
    try:
        assert_sound(registry, registry.create(definition, "ads-team", 0))
    except Conflict:
        return False
    finally:
        registry.validate()
    return True


@quick
@given(st.lists(spans, max_size=12), st.data())
def test_a_skyline_agrees_with_a_list_of_seconds(additions, data):
    profile, naive = ResourceProfile(), [0] * (HORIZON + 5)
    removals = additions[: data.draw(st.integers(0, len(additions)))]
    for change, sign, items in [(profile.add, 1, additions), (profile.subtract, -1, removals)]:
        for start, length, height in items:
            change(start, start + length, Quantities({"cpus": height}))
            naive[start : start + length] = [n + sign * height for n in naive[start:][:length]]
    runs = list(profile.segments(0, len(naive)))
    assert [run.level["cpus"] for run in runs for _ in range(run.start, run.end)] == naive
    assert all(a.level != b.level for a, b in pairwise(runs))
    start, length, _ = data.draw(spans)
    assert profile.peak(start, start + length)["cpus"] == max(naive[start : start + length])


single_gangs = st.lists(stages(gangs=(1, 1), gang=(1, 3)), min_size=1, max_size=3)
loose_tasks = st.lists(stages(gang=(1, 1)), min_size=1, max_size=2)
# Packing is NP-hard in general. These are the kinds of booking for which admission is exact.
exact_cases = st.one_of(
    st.tuples(agents, definitions(loose_tasks, st.sampled_from(["any", "order"]))),
    st.tuples(agents, definitions(single_gangs, st.sampled_from(["any", "order", "order_no_gap"]))),
    st.tuples(st.tuples(st.integers(2, 6)), definitions(combination=st.sampled_from(["any"]))),
)


@settings(quick, max_examples=400)
@given(exact_cases, st.lists(spans, max_size=6))
def test_admission_agrees_with_brute_force(case, background):
    sizes, definition = case
    registry = busy_registry(sizes, background)
    assert fits_by_brute_force(registry, definition) == admitted(registry, definition)


@quick
@given(agents, st.lists(spans, max_size=6), definitions())
def test_whatever_is_admitted_keeps_every_rule(sizes, background, definition):
    registry = busy_registry(sizes, background)
    before = dict(registry.live)
    assert admitted(registry, definition) or registry.live == before


@quick
@given(exact_cases, st.lists(spans, min_size=3, max_size=8))
def test_the_start_that_a_refusal_names_is_the_earliest(case, background):
    sizes, definition = case
    registry = busy_registry(sizes, background)
    try:
        registry.create(definition, "ads-team", 0)
    except Conflict as refusal:
        named = re.search(r"would fit is (\S+)$", str(refusal))
        later = (definition.starting_at(t) for t in range(definition.start, HORIZON + 6))
        expected = next((d.start for d in later if admitted(registry, d)), None)
        assert (named and datetime.fromisoformat(named[1]).timestamp()) == expected


@quick
@given(st.lists(spans, max_size=10), st.integers(2, 8))
def test_caps_agree_with_a_sum_over_every_window(requests, window):
    registry = ledger_of(8, caps=Caps(at_once=0.5, average=0.25, window_seconds=window))
    held = [0] * (HORIZON + 5)
    for i, (start, length, count) in enumerate(requests):
        then = [n + count * (start <= t < start + length) for t, n in enumerate(held)]
        allowed = max(then) <= 4 and all(sum(then[t:][:window]) <= 2 * window for t in range(17))
        assert admitted(registry, ask(f"b{i}", stage(count, length), start=start)) == allowed
        held = then if allowed else held


@quick
@given(agents, st.data())
def test_a_loss_leaves_whole_bookings_that_fit_and_drops_none_that_could_stay(sizes, data):
    registry = ledger_of(*sizes)
    for i in range(5):
        with suppress(Conflict, Invalid):
            registry.create(data.draw(definitions(name=f"b{i}")), "ads-team", 0)
    before, now = dict(registry.live), data.draw(st.integers(-1, 5))
    registry.end_due(now)
    shrink(registry, *(data.draw(st.integers(0, size)) for size in sizes), now=now)
    free = free_by_second(registry)
    for name, old in before.items():
        new = registry.get(name)
        if not new.outcome:
            assert_sound(registry, new, now)
            assert bool(new.notice) == (new.slots != old.slots)
        elif new.outcome == "dropped":
            wanted = Counter()
            for slot in old.slots:
                for t in range(max(now, slot.start), slot.end):
                    wanted[slot.agent_id, t] += slot.amount["cpus"]
            assert any(amount > free[cell] for cell, amount in wanted.items())
