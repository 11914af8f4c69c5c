from prorata_master.plan.model import Recurrence, format_time
from tests.master.plan.plans import DAY, ask, ledger_of, shrink, stage, waves


def booked(registry, *definitions):
    for definition in definitions:
        registry.create(definition, "ads-team", 0)
    return registry


def test_a_future_shortfall_is_told_at_once():
    registry = booked(ledger_of(10), ask("later", stage(10, 60), start=600))
    shrink(registry, 6)
    booking = registry.get("later")
    assert (booking.outcome, booking.notice.kind, booking.notice.time) == ("dropped", "dropped", 0)
    assert format_time(600) in booking.notice.message


def test_all_that_still_fit_are_kept():
    registry = booked(ledger_of(10), *(ask(f"n{n}", stage(n, 60)) for n in (6, 3, 1)))
    shrink(registry, 7, now=10)
    assert sorted(registry.live) == ["n1", "n6"]
    assert not any(booking.notice for booking in registry.live.values())


def test_priority_comes_before_age():
    registry = booked(ledger_of(10), ask("old", stage(5, 60)), ask("new", stage(5, 60), priority=1))
    shrink(registry, 5)
    assert list(registry.live) == ["new"]


def test_a_booking_moves_within_its_window():
    registry = booked(ledger_of(10), ask("wide", stage(10, 20), start=100, deadline=200))
    shrink(registry, 6)
    assert waves(registry.get("wide")) == {(100, 120): 6, (120, 140): 4}
    assert registry.get("wide").notice.message.endswith(f"starts at {format_time(120)}")


def test_an_older_booking_that_can_wait_makes_way_for_one_that_cannot():
    wide, tight = (
        ask("wide", stage(5, 20), start=10, deadline=90),
        ask("tight", stage(5, 20), start=10),
    )
    registry = booked(ledger_of(10), wide, tight)
    shrink(registry, 5)
    assert (waves(registry.get("tight")), waves(registry.get("wide"))) == (
        {(10, 30): 5},
        {(30, 50): 5},
    )


def test_a_booking_that_loses_its_agent_displaces_only_the_lowest():
    registry = booked(
        ledger_of(4, 4, 4), *(ask(f"p{p}", stage(4, 60), priority=p) for p in (2, 1, 0))
    )
    middle = registry.get("p1")
    shrink(registry, 0, 4, 4, now=10)
    assert registry.get("p1") is middle
    assert [slot.agent_id for slot in registry.get("p2").slots] == ["a2"]
    assert registry.get("p0").outcome == "dropped"


def test_running_tasks_keep_their_place_and_the_lost_ones_start_again():
    registry = booked(ledger_of(4, 4), ask("wide", stage(8, 20), deadline=100))
    shrink(registry, 4, now=10)
    assert waves(registry.get("wide")) == {(0, 20): 4, (20, 40): 4}


def test_a_series_loses_only_the_occurrences_that_no_longer_fit():
    once = ask("once", stage(5, 60), start=DAY)
    registry = booked(
        ledger_of(10), once, ask("daily", stage(5, 60), recurrence=Recurrence("daily", 3))
    )
    shrink(registry, 5)
    daily = registry.get("daily")
    assert [slot.start for slot in daily.slots] == [0, 2 * DAY]
    assert (daily.outcome, daily.notice.kind) == (None, "dropped")
    assert "one occurrence" in daily.notice.message
