"""Series across a change of the clocks."""

from dataclasses import replace
from datetime import datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prorata_core.errors import Conflict
from prorata_master.plan.model import Caps, Recurrence
from tests.master.plan.plans import DAY, HOUR, ask, ledger_of, shrink, stage, waves

SPRING, AUTUMN = ("Europe/Berlin", "2027-03-26"), ("Europe/Berlin", "2027-10-29")
CHANGES = [
    SPRING,
    AUTUMN,
    ("America/Santiago", "2027-09-03"),  # at midnight
    ("America/Santiago", "2027-04-02"),
    ("Australia/Lord_Howe", "2027-10-01"),  # by half an hour
    ("Antarctica/Troll", "2027-03-26"),  # by two hours
]
"""Each is a zone, and a day that is two before its clocks change."""


def series(name, change, hour, *stages, window=None, period="daily", **options):
    zone, day = change
    first = datetime.fromisoformat(day).replace(tzinfo=ZoneInfo(zone)) + timedelta(hours=hour)
    start = int(first.timestamp())
    deadline = window and start + window
    every = Recurrence(period, 3, zone)
    return ask(name, *stages, start=start, deadline=deadline, recurrence=every, **options)


def hours(booking):
    return [(end - start) / HOUR for start, end in waves(booking)]


def assert_tiled(registry):
    registry.validate()
    spans = sorted(span for booking in registry.live.values() for span in waves(booking))
    assert all(end == start for (_, end), (start, _) in pairwise(spans))


@pytest.mark.parametrize(("change", "odd"), [(SPRING, 11), (AUTUMN, 13)])
def test_day_and_night_meet_exactly(change, odd):
    registry = ledger_of(4)
    day = registry.create(series("day", change, 8, stage(4, 12 * HOUR)), "a", 0)
    night = registry.create(series("night", change, 20, stage(4, 12 * HOUR)), "b", 0)
    assert (hours(day), hours(night)) == ([12, 12, 12], [12, odd, 12])
    assert ["lasts only 11h" in warning for warning in night.warnings] == [True] * (odd < 12)
    assert_tiled(registry)


@given(st.sampled_from(CHANGES), st.sets(st.integers(0, 95), min_size=1, max_size=8))
def test_any_shifts_that_fill_the_day_meet_exactly(change, quarters):
    registry, edges = ledger_of(1), sorted(quarters)
    for opens, closes in pairwise([*edges, edges[0] + 96]):
        work = stage(1, (closes - opens) * 900)
        registry.create(series(f"shift{opens}", change, opens / 4, work), "a", 0)
    assert_tiled(registry)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("period", "length"), [("daily", DAY), ("weekly", 7 * DAY)])
def test_a_series_without_a_break_is_within_its_owners_caps(change, period, length):
    registry = ledger_of(4, caps=Caps(at_once=0.5, average=0.5))
    always = registry.create(series("always", change, 9, stage(2, length), period=period), "a", 0)
    assert len(hours(always)) == 3
    assert_tiled(registry)


@pytest.mark.parametrize("change", [SPRING, AUTUMN])
@pytest.mark.parametrize("hour", [8, 20])
def test_the_average_cap_forgives_the_change_and_no_more(change, hour):
    registry = ledger_of(4, caps=Caps(average=0.5))
    with pytest.raises(Conflict, match="on average"):
        registry.create(series("more", change, hour, stage(4, 12 * HOUR + 60)), "a", 0)
    assert (
        len(hours(registry.create(series("half", change, hour, stage(4, 12 * HOUR)), "a", 0))) == 3
    )


@pytest.mark.parametrize(
    ("change", "duration", "expected"),
    [(SPRING, 2, [2, 2, 2]), (SPRING, 11.5, [11.5, 11, 11.5]), (AUTUMN, 11.5, [11.5] * 3)],
)
def test_tasks_with_slack_keep_their_duration_while_it_fits(change, duration, expected):
    night = series("night", change, 20, stage(1, int(duration * HOUR)), window=12 * HOUR)
    assert hours(ledger_of(1).create(night, "a", 0)) == expected


def test_stages_in_order_share_the_change():
    stages = stage(1, 3 * HOUR), stage(1, 9 * HOUR)
    night = series("night", SPRING, 20, *stages, combination="order_no_gap")
    assert hours(ledger_of(1).create(night, "a", 0)) == [3, 9, 2.75, 8.25, 3, 9]


def test_waves_that_need_the_missing_hour_are_refused_for_that():
    night = series("night", SPRING, 20, stage(2, 6 * HOUR), window=12 * HOUR)
    with pytest.raises(Conflict, match="the clocks change then, so that window lasts 11h"):
        ledger_of(1).create(night, "a", 0)


def test_an_occurrence_that_the_clocks_skip_is_left_out_with_a_warning():
    nightly = ledger_of(1).create(series("nightly", SPRING, 2, stage(1, HOUR)), "a", 0)
    assert hours(nightly) == [1, 1]
    assert nightly.warnings == ("the clocks skip the whole occurrence at 2027-03-28T01:00:00Z",)


@pytest.mark.parametrize(("change", "odd"), [(SPRING, 11), (AUTUMN, 13)])
def test_the_odd_night_keeps_its_length_when_it_is_updated_or_moved(change, odd):
    registry, night = ledger_of(2, 0), series("night", change, 20, stage(1, 12 * HOUR))
    registry.create(night, "a", 0)
    during = night.start + DAY + HOUR
    registry.update(replace(night, stages=(stage(2, 12 * HOUR),)), during)
    shrink(registry, 0, 2, now=during)
    assert hours(registry.get("night")) == [odd, 12]
    assert list(waves(registry.get("night")).values()) == [2, 2]


def test_a_stored_series_whose_slots_ignore_the_change_keeps_them():
    night = series("night", SPRING, 20, stage(1, 12 * HOUR))
    booked = ledger_of(1).create(night, "a", 0)
    slots = tuple(slot._replace(end=slot.start + 12 * HOUR) for slot in booked.slots)
    registry = ledger_of(1)
    registry.restore([replace(booked, slots=slots)])
    shrink(registry, 1)
    assert registry.update(replace(night, priority=1), 0).slots == slots
    shrink(registry, 0, 1)
    assert hours(registry.get("night")) == [12, 11, 12]
