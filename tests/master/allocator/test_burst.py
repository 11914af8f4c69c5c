"""Roles whose ordinary work is firm within the guarantee, borrows above it, and is promoted."""

import pytest

from prorata_core.pieces import finish
from tests.master.allocator.cluster import Cluster, booking, quota

GRACE = 30
FIRM, BORROWED = False, True


def bursting(guarantee="", limit=""):
    return quota(guarantee, limit, burst_revocable=True)


def submit(cluster, name, shape, count=1, **more):
    demand_id = cluster.want(name, shape, count, revocable="by_role", **more)
    cluster.run()
    return demand_id


def test_ordinary_replicas_borrow_above_the_guarantee():
    cluster = Cluster("cpus:8;gpus:4", roles={"a": bursting("gpus:1")})
    submit(cluster, "a", "cpus:1;gpus:1", 4)
    assert cluster.borrows("a") == [FIRM, BORROWED, BORROWED, BORROWED]


@pytest.mark.parametrize(
    ("default", "roles", "borrows"),
    [
        (False, {}, [FIRM, FIRM]),
        (True, {}, [BORROWED, BORROWED]),
        (True, {"a": quota("cpus:1")}, [FIRM, BORROWED]),
        (True, {"a/x": quota("cpus:1")}, [FIRM, BORROWED]),
        (True, {"a/y": quota("cpus:1")}, [BORROWED, BORROWED]),
        (True, {"a": quota(burst_revocable=False)}, [FIRM, FIRM]),
        (True, {"a/x": quota(burst_revocable=False)}, [FIRM, FIRM]),
        (True, {"a/y": quota(burst_revocable=False)}, [BORROWED, BORROWED]),
        (True, {"a": quota(burst_revocable=False), "a/x": bursting()}, [BORROWED, BORROWED]),
        (False, {"a": bursting(), "a/x": quota(burst_revocable=False)}, [BORROWED, BORROWED]),
    ],
)
def test_which_roles_burst(default, roles, borrows):
    cluster = Cluster("cpus:4", roles=roles, burst_revocable=default)
    submit(cluster, "a/x", "cpus:1", 2)
    assert cluster.borrows("a/x") == borrows
    assert cluster.role("a/x").bursts == any(borrows)


def test_one_setting_lends_and_takes_back_to_the_fair_share():
    cluster = Cluster("gpus:4", "gpus:4", roles={"b": quota(weight=3)}, burst_revocable=True)
    cluster.relaunching = {"a", "b"}
    submit(cluster, "a", "gpus:1", 20)
    assert cluster.holds("a", "gpus") == 8
    submit(cluster, "b", "gpus:1", 20)
    cluster.run(4 * GRACE)
    assert (cluster.holds("b", "gpus"), len(cluster.killed)) == (6, 6)


@pytest.mark.parametrize("gang", [1, 7])
@pytest.mark.parametrize(
    ("weight", "cpus", "taken"), [(1, 3, True), (1, 4, True), (1, 5, False), (3, 6, True)]
)
def test_one_large_job_goes_for_a_role_that_stays_within_its_due(weight, cpus, taken, gang):
    cluster = Cluster("cpus:8", roles={"b": quota(weight=weight)}, burst_revocable=True)
    cluster.relaunching = {"a", "b"}
    submit(cluster, "a", f"cpus:{7 // gang}", gang, gang=gang)
    submit(cluster, "b", f"cpus:{cpus}")
    cluster.run(3 * GRACE)
    assert (cluster.holds("a"), cluster.holds("b")) == ((0, cpus) if taken else (7, 0))
    assert len(cluster.killed) == gang * taken


def test_a_job_within_its_roles_due_does_not_go_for_a_poorer_role():
    cluster = Cluster("cpus:9", roles={"firm": quota(burst_revocable=False)}, burst_revocable=True)
    submit(cluster, "firm", "cpus:6")
    submit(cluster, "a", "cpus:3")
    submit(cluster, "b", "cpus:1")
    assert cluster.reclaims == []


def test_a_large_job_that_won_its_turn_while_another_role_waited_keeps_it():
    cluster = Cluster("cpus:8", burst_revocable=True)
    submit(cluster, "b", "cpus:3", 99)
    submit(cluster, "a", "cpus:7")
    cluster.now += 1000
    for task in cluster.of("b"):
        cluster.finish(task)
    cluster.run(3)
    assert (cluster.holds("a"), cluster.reclaims) == (7, [])


def test_without_the_setting_nothing_dies_and_why_names_it():
    cluster = Cluster("gpus:4")
    submit(cluster, "a", "gpus:1", 5)
    submit(cluster, "b", "gpus:1")
    of_a, of_b = finish(cluster.allocator.explain(cluster.now))
    assert cluster.reclaims == []
    assert "burst" not in of_a.remedy
    assert of_b.remedy.endswith(
        "a keeps what it has above its guarantee, which `burst: revocable` would make it borrow"
    )


def test_a_waiting_job_borrows_as_soon_as_its_role_bursts():
    cluster = Cluster("cpus:1", roles={"b": quota("cpus:1")})
    submit(cluster, "a", "cpus:1")
    assert "`burst: revocable`" in finish(cluster.allocator.explain(cluster.now))[0].remedy
    cluster.allocator.set_roles({"a": bursting()})
    cluster.run()
    assert cluster.borrows("a") == [BORROWED]


def test_a_job_that_declines_to_borrow_waits_and_why_names_the_setting():
    cluster = Cluster("cpus:1", burst_revocable=True)
    cluster.want("a", "cpus:1", revocable="never")
    cluster.run()
    (why,) = finish(cluster.allocator.explain(cluster.now))
    assert (cluster.tasks, why.code) == ({}, "burst")
    assert "`burst: firm`" in why.remedy


@pytest.mark.parametrize("second", ["a/x", "a/y"])
def test_the_oldest_borrower_is_promoted_ahead_of_new_work(second):
    cluster = Cluster("cpus:3", roles={"a": bursting("cpus:1")})
    for name in ("a/x", second, "a/x", "a/x"):
        submit(cluster, name, "cpus:1")
    first, oldest, _ = cluster.tasks
    cluster.finish(first)
    cluster.run()
    assert (cluster.promoted, len(cluster.tasks), cluster.reclaims) == ([oldest], 3, [])


def test_a_promoted_task_is_never_taken_back():
    cluster = Cluster("cpus:4", burst_revocable=True)
    submit(cluster, "a", "cpus:1", 4)
    cluster.allocator.set_roles({"a": quota(burst_revocable=False)})
    cluster.run()
    submit(cluster, "b", "cpus:1", 4)
    assert (cluster.borrows("a"), cluster.reclaims) == (4 * [FIRM], [])


@pytest.mark.parametrize("revocable", ["by_role", "only"])
def test_a_gang_that_is_larger_than_the_guarantee_borrows_at_once(revocable):
    cluster = Cluster("cpus:1", "cpus:1", roles={"a": bursting("cpus:1")})
    cluster.want("a", "cpus:1", 2, gang=2, revocable=revocable)
    assert len(cluster.allocate()) == 2


def test_a_gang_is_promoted_whole_or_not_at_all():
    cluster = Cluster("cpus:2", "cpus:2", roles={"a": bursting("cpus:2")})
    submit(cluster, "a", "cpus:1", 3, gang=3)
    cluster.run(2)
    assert cluster.borrows("a") == 3 * [BORROWED]
    cluster.allocator.set_roles({"a": bursting("cpus:3")})
    cluster.run()
    assert cluster.borrows("a") == 3 * [FIRM]


def test_a_gang_is_not_promoted_while_part_of_it_is_on_offer():
    cluster = Cluster("cpus:1", "cpus:1", roles={"a": bursting("cpus:1")})
    cluster.want("a", "cpus:1", 2, gang=2, revocable="by_role")
    cluster.accept(cluster.allocate()[0])
    assert cluster.allocator.promote(cluster.now) == []


def test_a_seat_is_promoted_with_its_task():
    cluster = Cluster("cpus:1", roles={"a": bursting()})
    cluster.add_external("solver", "seats@solver:1", "a0")
    submit(cluster, "a", "cpus:1;seats:1")
    cluster.allocator.set_roles({"a": bursting("seats:1")})
    cluster.run()
    assert [grant.pool_id for grant in cluster.promoted] == ["a0", "provider:solver"]


@pytest.mark.parametrize("why", ["preemptible", "notice", "extra", "booked", "demoted"])
def test_what_is_never_promoted(why):
    cluster = Cluster("cpus{REV}:2" if why == "extra" else "cpus:2", roles={"a": bursting()})
    if why == "booked":
        cluster.allocator.set_booked_capacity("a0", [booking("ml/x", "cpus:2", lendable=True)])
    cluster.want("a", "cpus:2", revocable="only" if why == "preemptible" else "by_role")
    cluster.run()
    if why == "notice":
        cluster.allocator.set_roles({"b": quota("cpus:2")})
        submit(cluster, "b", "cpus:2")
    if why == "demoted":
        cluster.allocator.make_revocable(*cluster.of("a"), "a")
    cluster.add_agent("cpus:8")
    cluster.allocator.set_roles({"a": bursting("cpus:2")})
    cluster.run(3)
    assert cluster.borrows("a") == [BORROWED]


def test_promotion_leaves_headroom_and_a_lowered_limit_alone():
    cluster = Cluster("cpus:4", roles={"a": bursting(), "b": quota("cpus:1")})
    submit(cluster, "a", "cpus:1", 4)
    for limit, firm in (("cpus:2", 2), ("", 3)):
        cluster.allocator.set_roles({"a": quota(limit=limit)})
        cluster.run(2)
        assert cluster.borrows("a").count(FIRM) == firm


@pytest.mark.parametrize("declares", [True, False])
def test_promotions_do_not_starve_work_that_cannot_borrow(declares):
    cluster = Cluster("cpus:4", roles={"a": bursting("cpus:1")})
    submit(cluster, "a", "cpus:1", 4)
    cluster.join("a", "service")
    if declares:
        cluster.want("service", "cpus:1")
    cluster.run()
    cluster.finish(cluster.of("a")[0])
    cluster.run()
    assert cluster.promoted == []
    assert [g.framework_id for g in (*cluster.tasks, *cluster.offers)].count("service") == 1


def test_a_job_that_its_guarantee_could_never_cover_delays_no_promotion():
    cluster = Cluster("cpus:4", roles={"a": bursting("cpus:1")})
    submit(cluster, "a", "cpus:1", 2)
    cluster.want("a", "cpus:2")
    cluster.finish(cluster.of("a")[0])
    cluster.run()
    assert cluster.borrows("a") == [FIRM]


def test_the_allocator_wakes_for_a_promotion_and_then_rests():
    cluster = Cluster("cpus:1", roles={"b": quota("cpus:1")})
    cluster.want("a", "cpus:1", revocable="allowed")
    cluster.run()
    cluster.add_agent("cpus:1")
    assert cluster.allocator.next_wake() <= cluster.now
    cluster.run(3)
    assert (cluster.borrows("a"), cluster.allocator.next_wake()) == ([FIRM], None)
