"""Which borrowed work goes, and where."""

import pytest

from tests.master.allocator.cluster import GRACE, Cluster, booking, preempted, quota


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


@pytest.mark.parametrize(("singles", "victims"), [(0, ["d1", "d1"]), (1, ["d0"])])
def test_a_gang_that_straddles_its_due_is_a_fair_shares_last_resort(singles, victims):
    cluster = Cluster(*(2 + singles) * ["gpus:2"])
    cluster.borrow("a", "gpus:1", singles)
    cluster.now += 1000
    cluster.borrow("a", "gpus:2", 2, gang=2)
    cluster.borrow("b", "gpus:2")
    assert preempted(cluster) == victims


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
