"""Reservations from time limits, the price of other holds, and expected starts."""

import math

import pytest

from prorata_core.pieces import finish
from tests.master.allocator.cluster import quota
from tests.master.allocator.timeline import HOUR, MINUTE, Timeline


def starts(cluster, role):
    return [why.expected_start for why in finish(cluster.allocator.explain(cluster.now, role=role))]


def test_a_long_job_may_use_what_a_reservation_does_not_need():
    cluster = Timeline("cpus:8")
    cluster.submit("a", "cpus:4", HOUR, limited=True)
    large = cluster.submit("a", "cpus:6", HOUR)
    long = cluster.submit("a", "cpus:1", 9 * HOUR, 4)
    assert len(long.starts) == 2
    cluster.advance(HOUR)
    assert large.wait == HOUR


def test_a_reservation_is_made_on_the_agent_that_is_free_first():
    cluster = Timeline("cpus:4", "cpus:4")
    cluster.submit("a", "cpus:1", 5 * HOUR, agent_id="a0", limited=True)
    cluster.submit("a", "cpus:3", HOUR, agent_id="a1", limited=True)
    large = cluster.submit("a", "cpus:4", HOUR)
    long = cluster.submit("a", "cpus:1", 9 * HOUR, 9)
    cluster.advance(HOUR)
    assert (large.wait, len(long.starts)) == (HOUR, 3)


def test_a_gang_is_reserved_across_agents():
    cluster = Timeline(*4 * ["cpus:1"])
    for hours in (1, 2, 3):
        cluster.submit("a", "cpus:1", hours * HOUR, limited=True)
    gang = cluster.submit("a", "cpus:1", HOUR, 3, gang=3)
    short = cluster.submit("a", "cpus:1", 50 * MINUTE, 9, limited=True)
    cluster.advance(2 * HOUR)
    assert (gang.wait, short.starts) == (2 * HOUR, [0, 50 * MINUTE, HOUR])


def test_a_task_that_overruns_its_limit_does_not_keep_a_reservation_for_ever():
    cluster = Timeline("cpus:4")
    cluster.submit("a", "cpus:1", HOUR, limited=True)
    cluster.ends = dict.fromkeys(cluster.ends, math.inf)
    cluster.submit("a", "cpus:4", HOUR)
    long = cluster.submit("a", "cpus:1", 9 * HOUR)
    cluster.advance(2 * HOUR)
    assert HOUR < long.wait < HOUR + 10 * MINUTE


def test_a_reservation_weeks_away_of_a_role_above_its_due_yields_to_another_role():
    cluster = Timeline("cpus:8")
    cluster.submit("a", "cpus:6", 500 * HOUR, limited=True)
    cluster.submit("a", "cpus:8", HOUR)
    own = cluster.submit("a", "cpus:1", 900 * HOUR, limited=True)
    other = cluster.submit("b", "cpus:1", 900 * HOUR, limited=True)
    cluster.advance(MINUTE)
    assert (own.starts, len(other.starts)) == ([], 1)


def test_a_role_of_whole_node_jobs_drains_as_many_nodes_at_once_as_it_is_due():
    cluster = Timeline(*8 * ["cpus:4"])
    for number in range(32):
        cluster.submit("small", "cpus:1", HOUR + 7 * number % 32 * MINUTE)
    cluster.submit("small", "cpus:1", HOUR, 999)
    large = cluster.submit("large", "cpus:4", 9 * HOUR, 8)
    cluster.advance(100 * MINUTE)
    assert len(large.starts) >= 4


def test_rationed_holds_idle_little_of_the_cluster():
    cluster = Timeline("cpus:8")
    cluster.submit("service", "cpus:1", math.inf)
    cluster.submit("large", "cpus:8", HOUR)
    cluster.submit("small", "cpus:1", 10 * MINUTE, 10_000)
    cluster.advance(48 * HOUR)
    assert cluster.used.total() > 0.9 * 8000 * 48 * HOUR


def test_expected_starts_count_the_jobs_ahead():
    cluster = Timeline("cpus:8")
    cluster.submit("a", "cpus:6", 2 * HOUR, limited=True)
    jobs = [cluster.submit("b", "cpus:8", HOUR, limited=True)]
    jobs += [cluster.submit("b", "cpus:4", 3 * HOUR, limited=True) for _ in range(3)]
    expected = starts(cluster, "b")
    assert expected == [2 * HOUR, 3 * HOUR, 3 * HOUR, 6 * HOUR]
    assert cluster.why("b")[1].endswith("; tasks of a, b must end first")
    cluster.advance(9 * HOUR)
    assert [job.starts[0] for job in jobs] == expected


def test_there_is_no_expected_start_behind_a_task_with_no_limit():
    cluster = Timeline("cpus:8")
    cluster.submit("a", "cpus:2", HOUR)
    cluster.submit("a", "cpus:6", HOUR, limited=True)
    cluster.submit("b", "cpus:8", HOUR)
    cluster.submit("b", "cpus:6", HOUR)
    assert starts(cluster, "b") == [None, HOUR]


@pytest.mark.parametrize("gang", [1, 2])
def test_an_expected_start_heeds_a_roles_limit(gang):
    cluster = Timeline("cpus:8", roles={"a": quota(limit="cpus:2")})
    cluster.submit("a", "cpus:2", HOUR, limited=True)
    cluster.submit("a", "cpus:1", HOUR, gang, gang=gang)
    assert (cluster.why("a")[0], starts(cluster, "a")) == ("limit", [HOUR])


@pytest.mark.parametrize("how", ["withdrawn", "removed"])
def test_a_hold_goes_with_its_demand_whatever_is_asked_before_the_next_cycle(how):
    cluster = Timeline("cpus:8")
    cluster.submit("a", "cpus:6", HOUR, limited=True)
    cluster.submit("b", "cpus:8", HOUR)
    long = cluster.submit("a", "cpus:2", 9 * HOUR)
    assert not long.starts
    if how == "removed":
        cluster.allocator.remove_framework("b")
    else:
        cluster.allocator.declare("b", "b", [])
    finish(cluster.allocator.report())
    cluster.allocator.set_roles({"c": quota(weight=2)})
    cluster.advance(1)
    assert long.wait <= 1


def test_room_under_a_limit_is_reserved_and_backfilled_too():
    cluster = Timeline("cpus:16", roles={"a": quota(limit="cpus:8")})
    cluster.submit("a", "cpus:4", 2 * HOUR, limited=True)
    large = cluster.submit("a", "cpus:8", HOUR, limited=True)
    long = cluster.submit("a", "cpus:2", 20 * HOUR, limited=True)
    short = cluster.submit("a", "cpus:2", 5 * MINUTE, limited=True)
    cluster.advance(4 * HOUR)
    assert (short.wait, large.wait, long.wait) == (0, 2 * HOUR, 3 * HOUR)


@pytest.mark.parametrize("hours", [2, 26, 100])
def test_another_roles_long_job_does_not_pass_a_reservation_behind_the_roles_own_job(hours):
    cluster = Timeline("cpus:8")
    cluster.submit("a", "cpus:6", hours * HOUR, limited=True)
    large = cluster.submit("a", "cpus:8", HOUR, limited=True)
    cluster.submit("b", "cpus:2", (hours + 28) * HOUR, limited=True)
    short = cluster.submit("b", "cpus:2", 5 * MINUTE, limited=True)
    cluster.advance(hours * HOUR)
    assert (short.wait, large.wait) == (0, hours * HOUR)


@pytest.mark.parametrize("others", ["cpus:9", "cpus:8"])
def test_a_newcomer_does_not_pass_the_oldest_job_though_others_wait_too(others):
    cluster = Timeline("cpus:8")
    for role in "ac":
        cluster.submit(role, "cpus:3", 2 * HOUR, limited=True)
    cluster.submit("z", "cpus:9", HOUR)
    large = cluster.submit("a", "cpus:8", HOUR, limited=True)
    cluster.submit("c", others, HOUR, limited=True)
    cluster.submit("b", "cpus:2", 30 * HOUR, limited=True)
    cluster.advance(2 * HOUR)
    assert large.wait == 2 * HOUR


def test_reservations_go_by_the_age_of_a_job_and_not_of_its_roles_last_start():
    cluster = Timeline("cpus:8")
    cluster.submit("x", "cpus:8", HOUR, limited=True)
    cluster.submit("x", "cpus:1", 2 * HOUR, 999, limited=True)
    first, second = (cluster.submit("a", "cpus:5", n * MINUTE, limited=True) for n in (1, 2))
    cluster.advance(HOUR)
    later = cluster.submit("b", "cpus:8", HOUR, limited=True)
    cluster.advance(9 * HOUR)
    assert first.starts < second.starts < later.starts


def test_a_distant_reservation_stays_with_the_oldest_job():
    cluster = Timeline("cpus:8")
    cluster.submit("x", "cpus:6", 50 * HOUR, limited=True)
    jobs = [cluster.submit(role, "cpus:8", HOUR, limited=True) for role in "abc"]
    cluster.submit("d", "cpus:2", 90 * HOUR, limited=True)
    cluster.advance(50 * HOUR)
    assert jobs[0].wait == 50 * HOUR


@pytest.mark.parametrize("cpus", [5, 8])
def test_a_role_far_above_its_share_is_not_passed_by_newcomers_for_ever(cpus):
    cluster = Timeline("cpus:8", roles={"heavy": quota(weight=0.01)})
    heavy = cluster.submit("heavy", f"cpus:{cpus}", HOUR, 2, limited=True)
    cluster.submit("busy", "cpus:8", HOUR, 99, limited=True)
    cluster.advance(16 * HOUR)
    assert len(heavy.starts) == 2


def test_a_tiny_job_does_not_send_those_like_it_to_the_back_of_the_line():
    cluster = Timeline("cpus:8")
    cluster.submit("small", "cpus:1", HOUR, limited=True)
    tiny = cluster.submit("a", "cpus:8", 1, 3, limited=True)
    cluster.advance(MINUTE)
    cluster.submit("b", "cpus:8", HOUR, limited=True)
    [waiting] = cluster.allocator._clients.find("a", "a").heads
    cluster.advance(HOUR - MINUTE)
    assert len(tiny.starts) == 1
    assert waiting.arrival == pytest.approx(10)
