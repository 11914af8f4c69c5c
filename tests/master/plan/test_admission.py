from dataclasses import replace
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from prorata_core import limits
from prorata_core.errors import Conflict, Invalid, OverLimit
from prorata_master.plan.model import Caps, Recurrence, format_time
from tests.master.plan.plans import DAY, HOUR, ask, ledger_of, stage, waves


def book(registry, definition, owner="ads-team", now=0):
    booking = registry.create(definition, owner, now)
    registry.validate()
    return booking


def refusal(registry, definition, owner="ads-team", now=0):
    before = dict(registry.live)
    with pytest.raises(Conflict) as refused:
        registry.create(definition, owner, now)
    registry.validate()
    assert registry.live == before
    return str(refused.value)


def test_intervals_are_half_open():
    registry = ledger_of(10)
    book(registry, ask("first", stage(10, 30)))
    book(registry, ask("second", stage(10, 30), start=30))
    assert registry.plans["eng"].table.total.peak(0, 60)["cpus"] == 10_000


def test_a_shape_that_no_agent_holds_is_refused_though_the_pool_has_enough():
    why = refusal(ledger_of("gpus:4", "gpus:4"), ask("big", stage(1, 10, "gpus:8")))
    assert "no agent of the plan can hold one task of gpus:8 (the nearest has gpus:4)" in why
    assert "no start would fit" in why


def test_small_shapes_fill_one_agent_and_leave_the_other_whole():
    registry = ledger_of("gpus:4", "gpus:4")
    for i in range(4):
        book(registry, ask(f"small{i}", stage(1, 10, "gpus:1")))
    book(registry, ask("big", stage(1, 10, "gpus:4")))


def test_room_in_pieces_is_named_as_the_cause():
    registry = ledger_of(4, 4)
    book(registry, ask("both", stage(2, 10, "cpus:3")))
    why = refusal(registry, ask("pair", stage(1, 10, "cpus:2")))
    assert "cpus:2 that is free" in why
    assert "split over 2 agents" in why
    assert why.endswith(f"would fit is {format_time(10)}")


@pytest.mark.parametrize(
    ("placement", "expected"),
    [
        ("earliest", {(0, 20): 10, (20, 40): 2}),
        ("latest", {(20, 40): 2, (40, 60): 10}),
        ("spread", {(0, 20): 4, (20, 40): 4, (40, 60): 4}),
    ],
)
def test_placement_of_twelve_tasks_in_pairs(placement, expected):
    definition = ask("twelve", stage(12, 20, gang=2), deadline=60, placement=placement)
    assert waves(book(ledger_of(10), definition)) == expected


@pytest.mark.parametrize("placement", ["earliest", "latest", "spread"])
def test_every_placement_finds_the_only_hole(placement):
    registry = ledger_of(10)
    book(registry, ask("before", stage(10, 10)))
    book(registry, ask("after", stage(10, 30), start=30))
    gang = ask("gang", stage(10, 20, gang=10), deadline=60, placement=placement)
    assert waves(book(registry, gang)) == {(10, 30): 10}


@pytest.mark.parametrize(
    ("combination", "placement", "expected"),
    [
        ("all", "earliest", {(0, 10): 2, (20, 25): 8}),
        ("any", "earliest", {(0, 10): 2}),
        ("order", "earliest", {(0, 10): 2, (20, 25): 8}),
        ("order", "latest", {(45, 55): 2, (55, 60): 8}),
        (
            "order",
            "spread",
            {(20, 30): 1, (30, 40): 1, (40, 45): 2, (45, 50): 2, (50, 55): 2, (55, 60): 2},
        ),
        ("order_no_gap", "earliest", {(10, 20): 2, (20, 25): 8}),
    ],
)
def test_combinations_round_a_busy_start(combination, placement, expected):
    registry = ledger_of(10)
    book(registry, ask("busy", stage(8, 20)))
    second = stage(8, 5, gang=2 if placement == "spread" else 8)
    both = ask("x", stage(2, 10), second, deadline=60, combination=combination, placement=placement)
    assert waves(book(registry, both)) == expected


def test_any_falls_back_on_the_next_stage():
    choice = ask("x", stage(1, 10, "cpus:8"), stage(2, 10, "cpus:4"), combination="any")
    assert {slot.stage for slot in book(ledger_of(4, 4), choice).slots} == {1}


def test_a_refusal_says_what_is_short_and_when_and_what_would_fit():
    registry = ledger_of(10)
    book(registry, ask("first", stage(4, HOUR), start=HOUR))
    assert refusal(registry, ask("second", stage(8, 2 * HOUR))) == (
        "second does not fit the plan of eng: it needs cpus:8 at once, and is cpus:2 short from "
        "1970-01-01T01:00:00Z to 1970-01-01T02:00:00Z; "
        "the earliest start that would fit is 1970-01-01T02:00:00Z"
    )


def test_a_far_off_start_is_found_in_one_step():
    registry = ledger_of(8)
    book(registry, ask("year", stage(4, 365 * DAY)))
    assert refusal(registry, ask("x", stage(8, 60))).endswith(format_time(365 * DAY))


def test_create_is_idempotent_for_its_owner_only():
    registry, definition = ledger_of(10), ask("x", stage(8, 10))
    first = book(registry, definition)
    assert book(registry, definition, now=5) is first
    assert "a different booking" in refusal(registry, definition, owner="build-team")
    assert "a different booking" in refusal(registry, ask("x", stage(1, 10)))


def test_a_start_of_a_moment_ago_is_accepted_and_one_long_past_is_not():
    registry = ledger_of(10)
    assert waves(book(registry, ask("late", stage(1, HOUR)), now=3)) == {(0, HOUR): 1}
    assert waves(book(registry, ask("wide", stage(1, 60), deadline=DAY), now=3)) == {(3, 63): 1}
    with pytest.raises(Invalid, match="has passed"):
        registry.create(ask("gone", stage(1, HOUR)), "ads-team", 600)


def test_a_booking_of_countless_waves_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "SLOTS_PER_BOOKING", 100)
    registry = ledger_of(1)
    with pytest.raises(OverLimit, match="100 slots"):
        registry.create(ask("dust", stage(10**7, 1), deadline=10**8), "ads-team", 0)
    registry.validate()


class TestUpdate:
    @pytest.mark.parametrize("now", [0, 150])
    def test_the_old_amount_is_not_counted_too(self, now):
        registry = ledger_of(10)
        book(registry, ask("r", stage(8, 100), start=100))
        assert waves(registry.update(ask("r", stage(9, 100), start=100), now)) == {(100, 200): 9}
        registry.validate()

    def test_a_refused_one_changes_nothing(self):
        registry = ledger_of(10)
        before = book(registry, ask("r", stage(8, 100)))
        with pytest.raises(Conflict, match="cpus:1 short"):
            registry.update(ask("r", stage(11, 100)), 0)
        assert registry.get("r") is before
        registry.validate()

    def test_a_running_booking_is_extended_on_its_own_agent_or_not_at_all(self):
        registry = ledger_of(4, 4)
        (slot,) = book(registry, ask("r", stage(4, 100))).slots
        assert registry.update(ask("r", stage(4, 200)), 50).slots == (slot._replace(end=200),)
        (following,) = book(registry, ask("next", stage(4, 100), start=200)).slots
        assert following.agent_id == slot.agent_id
        with pytest.raises(Conflict, match="agents that it runs on have no room"):
            registry.update(ask("r", stage(4, 300)), 60)

    def test_finished_waves_count_towards_the_new_definition(self):
        registry = ledger_of(10)
        book(registry, ask("r", stage(12, 20), deadline=80))
        updated = registry.update(ask("r", stage(15, 20), deadline=80), 25)
        assert waves(updated) == {(0, 20): 10, (20, 40): 2, (25, 45): 3}

    def test_a_new_priority_moves_nothing(self):
        registry = ledger_of(10)
        book(registry, ask("first", stage(10, 20)))
        before = book(registry, ask("r", stage(10, 20), deadline=80))
        registry.cancel("first", 0)
        assert registry.update(replace(before.definition, priority=5), 0).slots == before.slots


class TestCaps:
    """A plan of 100; an owner may hold 50% at once, and 10% on average over a day."""

    @pytest.fixture
    def registry(self):
        registry = ledger_of(100, caps=Caps(at_once=0.5, average=0.1, window_seconds=DAY))
        book(registry, ask("first", stage(50, 4 * HOUR)))
        return registry

    def test_the_average_counts_to_the_last_unit(self, registry):
        why = refusal(registry, ask("more", stage(50, HOUR), start=5 * HOUR))
        assert "would hold cpus:10.417 on average over the 1d" in why
        book(registry, ask("more", stage(40, HOUR), start=5 * HOUR))

    def test_the_start_that_a_refusal_names_is_the_first_that_the_average_allows(self, registry):
        start = DAY - 48 * 60
        assert refusal(registry, ask("x", stage(50, HOUR), start=5 * HOUR)).endswith(
            format_time(start)
        )
        refusal(registry, ask("x", stage(50, HOUR), start=start - 1))
        wide = ask("x", stage(50, HOUR, gang=50), start=5 * HOUR, deadline=2 * DAY)
        assert book(registry, wide).slots[0].start == start

    def test_too_much_at_once_never_fits(self, registry):
        why = refusal(registry, ask("more", stage(60, HOUR), start=9 * DAY))
        assert "one owner may hold cpus:50 at once (50% of the plan)" in why
        assert "no start would fit" in why

    def test_a_wide_window_is_filled_in_waves_under_the_cap(self, registry):
        wide = ask("x", stage(60, HOUR), start=9 * DAY, deadline=10 * DAY)
        assert list(waves(book(registry, wide)).values()) == [50, 10]

    def test_other_owners_are_not_affected(self, registry):
        book(registry, ask("other", stage(50, 4 * HOUR)), owner="build-team")

    def test_cancelling_returns_only_what_was_not_yet_held(self, registry):
        registry.cancel("first", 3 * HOUR)
        refusal(registry, ask("first", stage(50, 2 * HOUR), start=5 * HOUR), now=3 * HOUR)
        book(registry, ask("first", stage(45, 2 * HOUR), start=5 * HOUR), now=3 * HOUR)

    def test_moving_a_booking_on_does_not_wipe_out_what_it_held(self, registry):
        with pytest.raises(Conflict, match="on average"):
            registry.update(ask("first", stage(50, 4 * HOUR), start=4 * HOUR), 3 * HOUR)
        registry.update(ask("first", stage(50, HOUR), start=4 * HOUR), 3 * HOUR)
        refusal(registry, ask("more", stage(50, HOUR), start=6 * HOUR), now=3 * HOUR)


class TestRecurrence:
    BERLIN = ZoneInfo("Europe/Berlin")

    def local_starts(self, first, period):
        start = int(datetime.fromisoformat(first).replace(tzinfo=self.BERLIN).timestamp())
        every = Recurrence(period, 3, "Europe/Berlin")
        slots = book(ledger_of(1), ask("x", stage(1, HOUR), start=start, recurrence=every)).slots
        return [f"{datetime.fromtimestamp(s.start, self.BERLIN):%d %H:%M%z}" for s in slots]

    def test_the_time_of_day_holds_when_the_clocks_change(self):
        expected = ["22 09:00+0100", "29 09:00+0200", "05 09:00+0200"]
        assert self.local_starts("2027-03-22T09:00", "weekly") == expected

    def test_a_skipped_time_comes_with_the_change_and_a_repeated_one_comes_once(self):
        spring = ["27 02:30+0100", "28 03:00+0200", "29 02:30+0200"]
        autumn = ["30 02:30+0200", "31 02:30+0200", "01 02:30+0100"]
        assert self.local_starts("2027-03-27T02:30", "daily") == spring
        assert self.local_starts("2027-10-30T02:30", "daily") == autumn

    def test_one_occurrence_that_does_not_fit_refuses_the_series(self):
        registry = ledger_of(1)
        book(registry, ask("once", stage(1, 600), start=3 * DAY))
        why = refusal(registry, ask("nightly", stage(1, HOUR), recurrence=Recurrence("daily", 5)))
        assert f"short from {format_time(3 * DAY)}" in why
        assert why.endswith(format_time(600))

    def test_an_update_in_mid_series_changes_what_is_still_to_come(self):
        registry = ledger_of(4)
        book(registry, ask("x", stage(1, HOUR), recurrence=Recurrence("daily", 3)))
        more = ask("x", stage(2, HOUR), recurrence=Recurrence("daily", 4))
        future = {
            k: n for k, n in waves(registry.update(more, DAY + 2 * HOUR)).items() if k[0] > DAY
        }
        assert future == {(2 * DAY, 2 * DAY + HOUR): 2, (3 * DAY, 3 * DAY + HOUR): 2}
        registry.validate()


def test_history_is_bounded(monkeypatch):
    monkeypatch.setattr(limits, "FINISHED_BOOKINGS", 3)
    registry = ledger_of(1)
    for i in range(5):
        book(registry, ask(f"b{i}", stage(1, 10), start=10 * i))
    registry.end_due(50)
    registry.validate()
    assert [booking.name for booking in registry.finished.values()] == ["b2", "b3", "b4"]
    assert [booking.name for booking in registry.take_changes()[1]] == ["b0", "b1"]
