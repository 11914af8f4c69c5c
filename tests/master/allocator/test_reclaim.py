"""Lending, and taking back what was lent."""

import pytest

from prorata_core.errors import Invalid
from prorata_core.resources import format_resources
from tests.master.allocator.cluster import Cluster, booking, q, quota, r, shown

GRACE = 30


def test_idle_headroom_is_lent_and_stays_headroom():
    cluster = Cluster("cpus:10;ports:[1-2]", roles={"b": quota("cpus:4")})
    cluster.join("a", takes_revocable=True)
    assert shown(cluster.allocate()) == [("a", "a0", "cpus:6;cpus{REV}:4;ports:[1-2]")]
    report = cluster.allocator.report()
    assert report.required_headroom == report.available_headroom == q("cpus:4")
    assert cluster.role("a").share == 1


def test_allowed_is_firm_if_possible_and_else_borrowed():
    cluster = Cluster("cpus:4", roles={"b": quota("cpus:1")})
    cluster.want("a", "cpus:1", 9, revocable="allowed")
    assert shown(cluster.allocate()) == [("a", "a0", "cpus:3"), ("a", "a0", "cpus{REV}:1")]


def test_extra_resources_go_first_and_are_never_headroom():
    cluster = Cluster("cpus:4;cpus{REV}:2")
    assert cluster.allocator.report().available_headroom == q("cpus:4")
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
    assert cluster.allocator.unmet_demand() == [(q("cpus:1"), 4)]


def preempted(cluster):
    return sorted(reclaim.grant.demand_id for reclaim in cluster.reclaims)


@pytest.mark.parametrize(
    ("tasks", "victims"),
    [
        pytest.param([("a", 2, 0), ("a", 1, 0), ("a", 1, 0)], ["d1", "d2"], id="two young"),
        pytest.param([("a", 1, 0), ("a", 1, 0), ("a", 2, 0)], ["d2"], id="one young"),
        pytest.param([("a", 2, 0), ("a", 8, 0)], ["d0"], id="small and old, not large and young"),
        pytest.param([("a", 2, 0), ("a", 2, 1)], ["d0"], id="a role's lowest priority"),
        pytest.param([("a", 2, 0), ("c", 2, 1000)], ["d1"], id="priority shields no role"),
    ],
)
def test_victims_are_those_that_lose_the_least_work(tasks, victims):
    cluster = Cluster(f"cpus:{sum(cpus for _, cpus, _ in tasks)}", roles={"b": quota("cpus:2")})
    for role, cpus, priority in tasks:
        cluster.borrow(role, f"cpus:{cpus}", priority=priority)
        cluster.now += 3600
    cluster.want("b", "cpus:2")
    cluster.run()
    assert preempted(cluster) == victims


@pytest.mark.parametrize(("shape", "agent"), [("cpus:4", "a0"), ("cpus:4;gpus:4", "a1")])
def test_a_claimant_strands_no_gpus_though_the_work_beside_them_is_younger(shape, agent):
    cluster = Cluster("cpus:4", "cpus:4;gpus:4", roles={"b": quota("cpus:4")})
    for each in ("a0", "a1"):
        cluster.borrow("a", "cpus:4", agent_id=each)
        cluster.now += 3600
    cluster.want("b", shape)
    cluster.run()
    assert [reclaim.grant.pool_id for reclaim in cluster.reclaims] == [agent]


@pytest.mark.parametrize("sizes", [(4, 5), (5, 4)])
def test_of_equal_victims_the_claimant_takes_the_one_that_leaves_the_smallest_hole(sizes):
    cluster = Cluster(*(f"cpus:{cpus}" for cpus in sizes), roles={"b": quota("cpus:3")})
    for each in ("a0", "a1"):
        cluster.want("a", "cpus:3", revocable="only", agent_id=each)
    cluster.run()
    cluster.want("b", "cpus:3")
    cluster.run()
    assert [reclaim.grant.pool_id for reclaim in cluster.reclaims] == [f"a{sizes.index(4)}"]


@pytest.mark.parametrize(("gang", "victims"), [(2, ["a1", "a2"]), (1, ["a2", "a3"]), (3, [])])
def test_room_for_a_gang_that_keeps_to_a_rack_is_taken_in_the_cheapest_rack(gang, victims):
    cluster = Cluster(roles={"b": quota("gpus:3")})
    for number, rack in enumerate("xyyx"):
        cluster.add_agent("gpus:1", rack=rack)
        cluster.borrow("a", "gpus:1", agent_id=f"a{number}")
        cluster.now += 100 if number else 1000
    labels = {"same": "rack", "job": "j"} if gang > 1 else {}
    cluster.want("b", "gpus:1", max(gang, 2), gang=gang, **labels)
    cluster.run(GRACE + 1)
    assert sorted(task.pool_id for task in cluster.killed) == victims
    assert sorted(task.pool_id for task in cluster.of("b")) == victims


def test_replicas_that_keep_to_a_rack_preempt_in_no_other():
    cluster = Cluster(roles={"b": quota("gpus:2")})
    for rack in "xy":
        cluster.add_agent("gpus:1", rack=rack)
    cluster.borrow("a", "gpus:1", 2)
    cluster.want("b", "gpus:1", 2, same="rack", job="j")
    cluster.run(2 * GRACE)
    assert (len(cluster.killed), cluster.holds("b", "gpus")) == (1, 1)


def test_a_gang_counts_whole():
    cluster = Cluster(*4 * ["gpus:1"], roles={"b": quota("gpus:1")})
    cluster.borrow("a", "gpus:1")
    cluster.now += 100
    cluster.borrow("a", "gpus:1", 3, gang=3)
    cluster.now += 100
    cluster.want("b", "gpus:1")
    cluster.run()
    assert preempted(cluster) == ["d0"]


def test_a_gang_goes_whole_and_all_that_it_frees_is_used_before_more_dies():
    cluster = Cluster(*5 * ["gpus:1"], roles={"b": quota("gpus:3")})
    cluster.borrow("a", "gpus:1", 2)
    cluster.now += 1000
    cluster.borrow("a", "gpus:1", 3, gang=3)
    cluster.now += 400
    cluster.want("b", "gpus:1", 2)
    cluster.run(GRACE + 1)
    assert (preempted(cluster), cluster.holds("b", "gpus")) == (3 * ["d1"], 2)


def test_a_gang_is_not_broken_for_a_fair_share_that_it_would_fall_below():
    cluster = Cluster(*4 * ["gpus:1"])
    cluster.borrow("a", "gpus:1", 4, gang=4)
    cluster.borrow("b", "gpus:1")
    assert cluster.reclaims == []


def test_a_booking_takes_a_whole_gang_whatever_its_minimum_run_time():
    cluster = Cluster("gpus:1", "gpus:1", roles={"a": quota("gpus:2", min_run_seconds=600)})
    cluster.borrow("a", "gpus:1", 2, gang=2)
    cluster.allocator.set_booked_capacity("a0", [booking("ml/x", "gpus:1")])
    cluster.run()
    assert sorted(reclaim.grant.pool_id for reclaim in cluster.reclaims) == ["a0", "a1"]


def test_a_pair_that_greed_would_miss_beats_three():
    cluster = Cluster("cpus:11;gpus:11", roles={"b": quota("cpus:6;gpus:6")})
    for shape in ("cpus:6", "gpus:6", "cpus:4;gpus:4", "cpus:1;gpus:1"):
        cluster.borrow("a", shape)
    cluster.want("b", "cpus:6;gpus:6")
    cluster.run()
    assert sorted(reclaim.grant.demand_id for reclaim in cluster.reclaims) == ["d0", "d1"]


def test_victims_are_on_one_agent_and_firm_work_is_never_one():
    cluster = Cluster("cpus:2", "cpus:2", "cpus:2")
    cluster.want("c", "cpus:1", agent_id="a2")
    cluster.borrow("a", "cpus:1", 2, agent_id="a0")
    cluster.borrow("a", "cpus:1", 3)
    cluster.allocator.set_roles({"b": quota("cpus:6")})
    cluster.want("b", "cpus:2", 3)
    cluster.run(GRACE + 5)
    assert sorted(task.pool_id for task in cluster.killed) == ["a0", "a0", "a1", "a1"]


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


@pytest.mark.parametrize("burst", [False, True])
@pytest.mark.parametrize(
    ("agent", "policy"),
    [("cpus:4", quota()), ("cpus:4", quota("cpus:4")), ("cpus:8", quota(limit="cpus:4"))],
)
def test_a_teams_ordinary_job_displaces_its_preemptible_ones(agent, policy, burst):
    cluster = Cluster(agent, roles={"a": policy}, burst_revocable=burst)
    cluster.relaunching.add("a")
    cluster.borrow("a", "cpus:1", 9)
    ordinary = cluster.want("a", "cpus:2", revocable="by_role")
    cluster.run(GRACE + 1)
    assert ordinary in [task.demand_id for task in cluster.tasks]
    cluster.run(3 * GRACE)
    assert [reclaim.reason for reclaim in cluster.reclaims] == 2 * [
        "a needs what it borrowed, for work that comes first"
    ]


def test_a_hold_for_a_borrower_that_waits_does_not_hide_what_was_reclaimed():
    cluster = Cluster("cpus:2;mem:9")
    cluster.borrow("a", "cpus:1;mem:1", 4)
    cluster.want("a", "cpus:1;mem:1", revocable="by_role")
    cluster.run(GRACE + 1)
    assert cluster.borrows("a") == [True, False]


def test_a_second_job_is_kept_what_the_first_ones_victim_leaves():
    cluster = Cluster("cpus:2")
    cluster.borrow("a", "cpus:2")
    cluster.want("a", "cpus:1", 9, revocable="only", priority=1)
    for _ in range(2):
        cluster.want("a", "cpus:1", revocable="by_role")
        cluster.run(2)
    cluster.run(3 * GRACE)
    assert (preempted(cluster), cluster.borrows("a")) == (["d0"], [False, False])


def test_a_role_takes_its_fair_share_before_its_own_work():
    cluster = Cluster("cpus:8")
    cluster.borrow("b", "cpus:1", 6)
    cluster.borrow("a", "cpus:1", 2)
    cluster.want("a", "cpus:1", 3)
    cluster.run(3 * GRACE)
    assert sorted(task.role for task in cluster.killed) == ["a", "b", "b"]


@pytest.mark.parametrize(
    ("running", "waiting"),
    [
        ({"revocable": "only"}, {"revocable": "only", "priority": 9}),
        ({"revocable": "by_role"}, {"revocable": "by_role", "priority": 9}),
        ({"revocable": "only", "priority": 9}, {"revocable": "by_role"}),
        ({"revocable": "only"}, {"revocable": "never"}),
    ],
)
def test_a_roles_work_does_not_die_for_its_like_nor_for_what_could_not_start(running, waiting):
    cluster = Cluster("cpus:1", burst_revocable=True)
    for terms in (running, waiting):
        cluster.want("a", "cpus:1", **terms)
        cluster.run(2)
    assert (len(cluster.tasks), cluster.reclaims) == (1, [])


def test_a_roles_work_does_not_die_for_a_retrys_preference():
    cluster = Cluster("cpus:1", "cpus:1")
    cluster.borrow("a", "cpus:1", agent_id="a1")
    cluster.want("a", "cpus:1", revocable="by_role", avoid=frozenset(["a0"]), retry=True)
    cluster.run(3)
    assert (cluster.reclaims, cluster.why("a")[0]) == ([], "avoiding")


@pytest.mark.parametrize("declares", [True, False])
@pytest.mark.parametrize("borrower", ["v", "v/x"])
def test_a_guarantee_is_taken_from_those_above_their_own(borrower, declares):
    cluster = Cluster("gpus:8", roles={"v": quota("gpus:2"), "b": quota("gpus:2")})
    cluster.borrow("a", "gpus:1", 5)
    cluster.now += 1000
    cluster.borrow(borrower, "gpus:1", 3)
    cluster.want("b", "gpus:1", 2) if declares else cluster.join("b")
    cluster.run()
    assert sorted(reclaim.grant.role for reclaim in cluster.reclaims) == ["a", borrower]


@pytest.mark.parametrize("shape", ["cpus:1;gpus:1", "cpus:1"])
def test_a_fair_share_stops_at_the_victims_guarantee(shape):
    cluster = Cluster("cpus:8;gpus:8", roles={"v": quota("gpus:6")})
    cluster.borrow("v/x", "cpus:1;gpus:1", 8)
    cluster.borrow("b", shape, 8)
    cluster.run(2 * GRACE)
    assert (cluster.holds("v/x"), cluster.holds("b")) == (6, 2)


def test_guaranteed_cpus_that_a_role_never_used_do_not_shield_its_gpus():
    cluster = Cluster("cpus:64;gpus:8", roles={"v": quota("cpus:32;gpus:2")})
    cluster.borrow("v", "cpus:1;gpus:1", 8)
    cluster.borrow("b", "cpus:1;gpus:1", 8)
    cluster.run(2 * GRACE)
    assert cluster.holds("b", "gpus") == 4


def test_siblings_share_what_they_borrow_inside_their_parents_guarantee():
    cluster = Cluster("cpus:4", roles={"v": quota("cpus:4")})
    cluster.borrow("v/x", "cpus:1", 4)
    cluster.borrow("v/y", "cpus:1", 4)
    cluster.run(2 * GRACE)
    assert cluster.holds("v/y") == 2


@pytest.mark.parametrize(("others", "victims"), [(0, 3 * ["v"]), (1, ["a"])])
def test_a_gang_that_straddles_its_guarantee_is_a_guarantees_last_resort(others, victims):
    roles = {"v": quota("gpus:2"), "b": quota("gpus:1")}
    cluster = Cluster(*(3 + others) * ["gpus:1"], roles=roles)
    cluster.borrow("a", "gpus:1", others)
    cluster.now += 1000
    cluster.borrow("v", "gpus:1", 3, gang=3)
    cluster.want("b", "gpus:1")
    cluster.run()
    assert [reclaim.grant.role for reclaim in cluster.reclaims] == victims


@pytest.mark.parametrize("shape", ["gpus:2", "cpus:2;gpus:2", "cpus:2;gpus:1"])
def test_not_even_a_last_resort_takes_from_a_role_that_is_within_its_guarantee(shape):
    roles = {"v": quota("gpus:2"), "b": quota("gpus:2")}
    cluster = Cluster("cpus:2;gpus:2", "cpus:2;gpus:2", roles=roles)
    for agent in ("a0", "a1"):
        cluster.borrow("v", "cpus:1;gpus:1", agent_id=agent)
    cluster.want("b", shape)
    cluster.run(3)
    assert cluster.reclaims == []


def test_cpus_that_ride_along_with_guaranteed_gpus_go_back_to_a_guarantee_of_cpus():
    cluster = Cluster("cpus:4;gpus:1", roles={"v": quota("gpus:1"), "b": quota("cpus:2")})
    cluster.borrow("v", "cpus:4;gpus:1")
    cluster.want("b", "cpus:2")
    cluster.run(GRACE + 1)
    assert cluster.holds("b") == 2


@pytest.mark.parametrize("claimant", ["guarantee", "undeclared", "fair share", "own role"])
def test_a_minimum_run_time_is_inherited_and_the_allocator_wakes_when_it_ends(claimant):
    guarantee = "cpus:1" if claimant in ("guarantee", "undeclared") else ""
    roles = {"a": quota(min_run_seconds=600), "b": quota(guarantee)}
    cluster = Cluster("cpus:2", roles=roles)
    cluster.borrow("a/x", "cpus:1", 2)
    name = "a/x" if claimant == "own role" else "b"
    cluster.join(name) if claimant == "undeclared" else cluster.want(name, "cpus:1")
    cluster.run()
    assert "`min_run_time`" in cluster.allocator.explain(2, framework_id=name)[0].remedy
    while not cluster.reclaims:
        cluster.now = max(cluster.allocator.next_wake(), cluster.now)
        cluster.run()
    assert [reclaim.deadline for reclaim in cluster.reclaims] == [600 + GRACE]


def test_a_child_can_waive_the_minimum_run_time():
    roles = {"a": quota(min_run_seconds=600), "a/x": quota(min_run_seconds=0)}
    cluster = Cluster("cpus:2", roles=roles)
    cluster.borrow("a/x", "cpus:1", 2)
    cluster.borrow("b", "cpus:1")
    assert len(cluster.reclaims) == 1


@pytest.mark.parametrize("seconds", [-1, float("inf"), float("nan")])
def test_a_minimum_run_time_is_a_duration(seconds):
    with pytest.raises(Invalid, match="the min_run_time of a is"):
        Cluster(roles={"a": quota(min_run_seconds=seconds)})
