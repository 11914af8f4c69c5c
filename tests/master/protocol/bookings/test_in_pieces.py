"""A change of bookings takes many turns, and all of it takes effect in the last."""

import pytest

from prorata_core import limits
from prorata_core.errors import Conflict, NotFound, OverLimit, StorageError
from prorata_core.pieces import unhurried
from prorata_master.protocol.state.events import StoreChanged
from tests.master.protocol.bookings.test_bookings import RIVAL, SALES, Cluster
from tests.master.protocol.world import Watcher

DAY = 86_400


def begin_series(cluster, name="daily", count=6, call="CREATE", times=4):
    series = {"recurrence": {"period": "DAILY", "times": times}, "placement": "SPREAD"}
    definition = cluster.definition(name, count, 100, deadline=cluster.origin + 400, **series)
    return cluster.begin("bookings", SALES, type=call, definition=definition)


def stored(cluster):
    return {key: body for key, body in cluster.records.items() if key[0] == "booking"}


def slots_by_name(cluster):
    cluster.pace = unhurried
    cluster.advance(0.001)
    listed = cluster.ask("bookings", type="LIST").bookings
    return {each.definition.name: list(each.slots) for each in listed}


def test_the_plan_does_not_depend_on_where_the_turns_end():
    def outcome(pieces):
        cluster = Cluster(2, 2, 2)
        cluster.slow_down(pieces)
        requests = [begin_series(cluster, name, count) for name, count in [("a", 9), ("b", 7)]]
        requests += begin_series(cluster, "c", 7), begin_series(cluster, "a", 8, "UPDATE")
        answers = [str(cluster.outcome(request)) for request in requests]
        cluster.begin("mark_agent_gone", agent_id={"value": "a0"})
        cluster.advance(0.01)
        return answers, stored(cluster)

    answers, records = outcome(10**6)
    assert "does not fit" in answers[2]
    assert outcome(7) == outcome(50) == (answers, records)


def test_nothing_of_a_booking_is_seen_or_stored_before_the_step_that_answers():
    cluster = Cluster(4)
    cluster.slow_down(5)
    request, steps = begin_series(cluster), 0
    while request not in cluster.replies:
        assert not stored(cluster)
        assert not cluster.master.diary(SALES).bookings
        cluster.step()
        steps += 1
    assert steps > 10
    assert len(stored(cluster)) == 1


def test_a_booking_starts_on_time_while_another_is_being_planned():
    cluster = Cluster(4)
    cluster.book("soon", 1, start=10)
    user = cluster.user("soon", 1)
    cluster.at(9)
    cluster.slow_down()
    request = begin_series(cluster)
    cluster.now += 1
    cluster.step()
    assert user.offers
    assert request not in cluster.replies


def test_a_booking_that_ends_while_another_is_being_planned_is_never_said_to_be_pending():
    cluster = Cluster(4)
    cluster.book("short", 1, duration=10)
    watcher = Watcher(cluster)
    cluster.slow_down()
    request = begin_series(cluster)
    cluster.now += 10
    cluster.outcome(request)
    cluster.advance(0.01)
    told = [e.booking_updated for e in watcher.events if e.booking_updated.task_role]
    assert [b.State.Name(b.state) for b in told if b.definition.name == "short"] == ["ENDED"]


@pytest.mark.parametrize(
    ("meanwhile", "refusal"),
    [
        (lambda c: c.set_roles({"sales": c.sales | {"bookable": False}}), Conflict),
        (lambda c: c.set_roles({"sales": c.sales | {"guarantee": {"cpus": 1}}}), Conflict),
        (lambda c: c.set_roles({"sales/daily": {"weight": 2}}), Conflict),
        (lambda c: c.handle(StoreChanged("the disk is full")), StorageError),
    ],
    ids=["no longer bookable", "a smaller plan", "its role is taken", "the store fails"],
)
def test_what_changes_during_the_planning_can_still_refuse_a_booking(meanwhile, refusal):
    cluster = Cluster(4)
    cluster.slow_down(3)
    request = begin_series(cluster)
    meanwhile(cluster)
    assert isinstance(cluster.outcome(request), refusal)
    assert not stored(cluster)
    with pytest.raises(NotFound):
        cluster.booking("daily")


def test_a_booking_is_moved_off_an_agent_that_was_lost_while_it_was_being_planned():
    cluster = Cluster(4, 4)
    cluster.slow_down(3)
    request = begin_series(cluster)
    cluster.ask("mark_agent_gone", agent_id={"value": "a0"})
    assert {slot.agent_id for slot in cluster.outcome(request).bookings.booking.slots} == {"a0"}
    assert {slot.agent_id for slot in slots_by_name(cluster)["daily"]} == {"a1"}


def test_a_master_that_dies_while_it_replans_is_followed_by_one_that_finishes():
    cluster = Cluster(4, 4)
    cluster.outcome(begin_series(cluster))
    before = stored(cluster)
    cluster.slow_down()
    cluster.ask("mark_agent_gone", agent_id={"value": "a0"})
    assert stored(cluster) == before
    cluster.restart()
    cluster.agents["a1"].register()
    slots = slots_by_name(cluster)["daily"]
    assert ({slot.agent_id for slot in slots}, sum(slot.count for slot in slots)) == ({"a1"}, 24)


def test_a_plan_that_shrinks_ends_no_task_until_it_is_known_who_stays():
    cluster = Cluster(4)
    cluster.book("low", 2)
    cluster.book("top", 2, priority=1)
    cluster.fill(cluster.user("low", 2))
    cluster.fill(cluster.user("top", 2))

    def roles():
        return sorted(task.role for task in cluster.master.state.agents["a0"].tasks.values())

    cluster.slow_down()
    cluster.set_roles({"sales": cluster.sales | {"guarantee": {"cpus": 2}}})
    assert roles() == ["sales/low"] * 2 + ["sales/top"] * 2
    cluster.advance(0.01)
    assert roles() == ["sales"] * 2 + ["sales/top"] * 2


def test_the_owner_hears_of_every_dropped_booking_though_the_history_keeps_few(monkeypatch):
    monkeypatch.setattr("prorata_core.limits.FINISHED_BOOKINGS", 1)
    cluster = Cluster(4)
    for name in "abc":
        cluster.book(name, 1, start=DAY)
    watcher = Watcher(cluster)
    cluster.ask("mark_agent_gone", agent_id={"value": "a0"})
    told = [e.booking_updated for e in watcher.events if e.booking_updated.notice.message]
    assert sorted(booking.definition.name for booking in told) == ["a", "b", "c"]
    assert len(stored(cluster)) == 1


def begin_booking(cluster, name, principal):
    return cluster.begin(
        "bookings", principal, type="CREATE", definition=cluster.definition(name, 1)
    )


def test_a_principal_with_many_changes_waiting_holds_up_another_for_only_one():
    cluster = Cluster(8)
    cluster.slow_down()
    many = [begin_booking(cluster, f"b{number}", SALES) for number in range(4)]
    other = begin_booking(cluster, "other", RIVAL)
    assert not set(many) & set(cluster.replies)
    order = [many[0], other, *many[1:]]
    for place, request in enumerate(order):
        assert cluster.outcome(request).bookings.booking.slots
        assert not set(order[place:]) & set(cluster.replies)


def test_a_principal_may_have_only_its_part_of_the_changes_that_wait(monkeypatch):
    monkeypatch.setattr(limits, "WAITING_BOOKING_CHANGES", 4)
    cluster = Cluster(8)
    cluster.slow_down()
    *taken, refused = [begin_booking(cluster, f"b{number}", SALES) for number in range(3)]
    assert isinstance(cluster.replies.pop(refused), OverLimit)
    for request in (begin_booking(cluster, "other", RIVAL), *taken):
        assert cluster.outcome(request).bookings.booking.slots
    assert cluster.outcome(begin_booking(cluster, "b2", SALES)).bookings.booking.slots
