"""Lending, and taking back what was lent."""

import pytest

from prorata_core.pieces import finish
from prorata_core.resources import format_resources
from tests.master.allocator.cluster import GRACE, Cluster, q, quota, r, shown


def test_idle_headroom_is_lent_and_stays_headroom():
    cluster = Cluster("cpus:10;ports:[1-2]", roles={"b": quota("cpus:4")})
    cluster.join("a", takes_revocable=True)
    assert shown(cluster.allocate()) == [("a", "a0", "cpus:6;cpus{REV}:4;ports:[1-2]")]
    report = finish(cluster.allocator.report())
    assert report.required_headroom == report.available_headroom == q("cpus:4")
    assert cluster.role("a").share == 1


def test_allowed_is_firm_if_possible_and_else_borrowed():
    cluster = Cluster("cpus:4", roles={"b": quota("cpus:1")})
    cluster.want("a", "cpus:1", 9, revocable="allowed")
    assert shown(cluster.allocate()) == [("a", "a0", "cpus:3"), ("a", "a0", "cpus{REV}:1")]


def test_extra_resources_go_first_and_are_never_headroom():
    cluster = Cluster("cpus:4;cpus{REV}:2")
    assert finish(cluster.allocator.report()).available_headroom == q("cpus:4")
    cluster.borrow("a", "cpus:3")
    assert cluster.allocator.free("a0") == r("cpus:3")
    cluster.finish(*cluster.of("a"))
    assert cluster.allocator.free("a0") == r("cpus:4;cpus{REV}:2")


def test_ending_a_task_on_extra_resources_helps_no_guarantee():
    cluster = Cluster("cpus:1;cpus{REV}:1")
    cluster.want("c", "cpus:1")
    cluster.borrow("a", "cpus:1")
    cluster.allocator.set_roles({"b": quota("cpus:1")})
    cluster.want("b", "cpus:1")
    cluster.run(3)
    assert (cluster.holds("a"), cluster.reclaims) == (1, [])


def test_a_bursting_role_is_firm_only_within_its_guarantee():
    cluster = Cluster("cpus:4;mem:400", roles={"a": quota("cpus:2", burst_revocable=True)})
    cluster.want("a", "cpus:1;mem:10", 3, revocable="allowed")
    cluster.want("a", "mem:10")
    assert shown(cluster.allocate()) == [
        ("a", "a0", "cpus:2;mem:20"),
        ("a", "a0", "cpus{REV}:1;mem{REV}:10"),
    ]


def test_limits_count_what_is_borrowed():
    cluster = Cluster("cpus:8", roles={"a": quota(limit="cpus:3"), "b": quota("cpus:6")})
    cluster.join("a", takes_revocable=True)
    assert shown(cluster.allocate()) == [("a", "a0", "cpus:2;cpus{REV}:1")]


def test_exactly_what_is_wanted_comes_back_within_the_grace():
    cluster = Cluster("gpus:8", roles={"a": quota("gpus:4"), "b": quota("gpus:4")})
    cluster.want("a", "gpus:1", 8, revocable="allowed")
    cluster.run()
    cluster.want("b", "gpus:1", 2)
    cluster.run(GRACE + 1)
    assert (cluster.holds("a", "gpus"), cluster.holds("b", "gpus")) == (6, 2)


def test_what_is_freed_first_is_held_against_a_borrower_that_relaunches():
    cluster = Cluster("gpus:6", roles={"b": quota("gpus:4")})
    cluster.borrow("a", "gpus:2", 3)
    cluster.relaunching.add("a")
    cluster.want("b", "gpus:4")
    cluster.run()
    first, _ = cluster.deadlines
    cluster.deadlines[first] = cluster.now
    cluster.run(2)
    assert cluster.allocator.free("a0") == r("gpus:2")
    cluster.run(100)
    assert (len(cluster.killed), cluster.holds("b", "gpus")) == (2, 4)


def test_an_odd_split_between_equals_never_flips():
    cluster = Cluster("gpus:3")
    cluster.relaunching = {"a", "b"}
    cluster.borrow("a", "gpus:1", 9)
    cluster.borrow("b", "gpus:1", 9)
    cluster.run(100)
    assert (cluster.holds("a", "gpus"), cluster.holds("b", "gpus")) == (2, 1)
    assert [reclaim.reason for reclaim in cluster.reclaims] == [
        "b needs what a borrowed, for its fair share"
    ]


def test_victims_in_their_grace_are_counted_as_coming_back():
    cluster = Cluster("cpus:8", roles={"b": quota("cpus:2")})
    cluster.borrow("a", "cpus:1", 8)
    cluster.want("b", "cpus:1", 2)
    for _ in range(GRACE + 5):
        cluster.allocator.revive("b", ["b"])
        cluster.run()
    assert (len(cluster.reclaims), cluster.holds("b")) == (2, 2)


def test_only_a_task_that_has_what_is_short_dies():
    cluster = Cluster("cpus:10;gpus:2", roles={"b": quota("gpus:1")})
    cluster.borrow("a", "gpus:1", 2)
    cluster.borrow("a", "cpus:1", 10)
    cluster.want("b", "gpus:1")
    cluster.run(GRACE + 5)
    assert [task.resources for task in cluster.killed] == [r("gpus{REV}:1")]


@pytest.mark.parametrize(("borrower", "owner"), [("org/team/x", "y"), ("y", "org/team/x")])
def test_reclaim_crosses_levels_and_names_both_roles(borrower, owner):
    cluster = Cluster("gpus:4", roles={owner: quota("gpus:2")})
    cluster.borrow(borrower, "gpus:1", 4)
    cluster.want(owner, "gpus:1", 2)
    cluster.run(GRACE + 1)
    assert cluster.holds(owner, "gpus") == 2
    assert [reclaim.reason for reclaim in cluster.reclaims] == 2 * [
        f"{owner} needs what {borrower} borrowed, for its guarantee"
    ]


def test_a_hold_for_a_large_task_yields_to_a_guarantee_at_once():
    cluster = Cluster("cpus:4", "cpus:4")
    for agent in ("a0", "a1"):
        cluster.want("endless", "cpus:1", agent_id=agent)
    cluster.run()
    cluster.want("large", "cpus:4", 2)
    cluster.want("endless", "cpus:1", 9)
    cluster.run()
    cluster.allocator.set_roles({"b": quota("cpus:2")})
    cluster.want("b", "cpus:1", 2)
    cluster.run()
    assert cluster.holds("b") == 2


def test_the_autoscaler_is_asked_only_for_what_limits_allow():
    cluster = Cluster(roles={"eng": quota(limit="cpus:4")})
    cluster.want("eng/a", "cpus:1", 4)
    cluster.want("eng/b", "cpus:1", 4)
    cluster.run()
    assert finish(cluster.allocator.unmet_demand()) == [(q("cpus:1"), 4, (), 1)]


def test_nobody_dies_for_a_gang_that_would_still_not_fit():
    cluster = Cluster("cpus:2", "cpus:2", roles={"b": quota("cpus:6")})
    cluster.borrow("a", "cpus:1", 4)
    cluster.want("b", "cpus:2", 3, gang=3)
    cluster.run(3)
    assert cluster.reclaims == []
    cluster.add_agent("cpus:2")
    cluster.run(GRACE + 2)
    assert (len(cluster.killed), cluster.holds("b")) == (4, 6)


def test_an_offer_is_rescinded_before_a_task_is_killed():
    cluster = Cluster("cpus:2", roles={"b": quota("cpus:2")})
    cluster.borrow("a", "cpus:1")
    cluster.join("c", takes_revocable=True)
    (offer,) = cluster.allocate()
    cluster.want("b", "cpus:1")
    cluster.run()
    assert [reclaim.grant for reclaim in cluster.reclaims] == [offer]
    assert cluster.holds("b") == 1


def test_borrowers_under_the_same_limit_make_way_for_a_guarantee():
    roles = {"eng": quota(limit="cpus:4"), "eng/b": quota("cpus:2")}
    cluster = Cluster("cpus:4", "cpus:4", roles=roles)
    cluster.relaunching.add("eng/a")
    cluster.borrow("eng/a", "cpus:1", 9)
    cluster.want("eng/b", "cpus:2")
    cluster.run(3 * GRACE)
    assert (len(cluster.killed), cluster.holds("eng/a"), cluster.holds("eng/b")) == (2, 2, 2)


def test_what_is_borrowed_of_an_idle_guarantee_under_a_limit_stops_no_firm_work():
    roles = {"eng": quota(limit="cpus:4"), "eng/idle": quota("cpus:2")}
    cluster = Cluster("cpus:8", roles=roles)
    cluster.borrow("eng/a", "cpus:2")
    cluster.borrow("sales", "cpus:1", 6)
    cluster.want("eng/b", "cpus:1")
    cluster.run(GRACE + 1)
    assert ([task.role for task in cluster.killed], cluster.holds("eng/b")) == (["sales"], 1)


def test_several_claimants_end_at_their_weights_with_no_kill_to_spare():
    cluster = Cluster("cpus:12", roles={"c": quota(weight=2)})
    cluster.relaunching = {"a", "b", "c"}
    cluster.borrow("a", "cpus:1", 20)
    cluster.want("b", "cpus:1", 20, revocable="only")
    cluster.want("c", "cpus:1", 20, revocable="only")
    cluster.run(4 * GRACE)
    assert [cluster.holds(role) for role in "abc"] == [3, 3, 6]
    assert len(cluster.killed) == 9


def test_a_siblings_cpus_do_not_cost_a_role_its_borrowed_gpus():
    cluster = Cluster("cpus:4;gpus:4")
    cluster.borrow("b/cpu", "cpus:1", 4)
    cluster.borrow("b/gpu", "gpus:1", 4)
    cluster.borrow("a", "gpus:1", 4)
    cluster.run(3 * GRACE)
    assert (cluster.holds("a", "gpus"), cluster.holds("b/gpu", "gpus")) == (2, 2)


def test_a_borrowed_seat_is_reclaimed_through_its_task():
    cluster = Cluster("cpus:1", "cpus:1", roles={"b": quota("seats:1")})
    cluster.add_external("solver", "seats@solver:1", "a0", "a1")
    cluster.borrow("a", "cpus:1;seats:1")
    cluster.want("b", "cpus:1;seats:1", agent_id="a1")
    cluster.run(GRACE + 1)
    assert [task.pool_id for task in cluster.killed] == ["a0"]
    assert cluster.holds("b", "seats") == 1


def test_a_withdrawn_demand_lets_go_of_what_was_freed():
    cluster = Cluster("cpus:2", roles={"b": quota("cpus:2")})
    cluster.borrow("a", "cpus:1", 4)
    cluster.want("b", "cpus:2")
    cluster.run()
    cluster.allocator.declare("b", "b", [])
    cluster.run(GRACE + 1)
    assert (len(cluster.killed), cluster.holds("a")) == (2, 2)


def test_a_framework_with_no_demand_wants_its_guarantee_until_it_declines():
    cluster = Cluster("cpus:8;mem:80", roles={"b": quota("cpus:2")})
    cluster.relaunching.add("a")
    cluster.borrow("a", "cpus:1;mem:10", 8)
    cluster.join("b")
    cluster.run(GRACE + 1)
    (offer,) = cluster.offers
    assert format_resources(offer.resources) == "cpus:2;mem:20"
    cluster.decline(offer)
    cluster.run(4 * GRACE)
    assert (len(cluster.killed), cluster.holds("a")) == (2, 8)
    cluster.allocator.revive("b", ["b"])
    cluster.run()
    assert len(cluster.reclaims) == 4
