"""What reclaim leaves alone: guarantees, and tasks within their minimum run time."""

import pytest

from prorata_core.errors import Invalid
from prorata_core.pieces import finish
from tests.master.allocator.cluster import GRACE, Cluster, quota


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


@pytest.mark.parametrize("declares", [True, False])
def test_a_guarantee_waits_out_a_minimum_run_time_rather_than_break_another(declares):
    roles = {"v": quota("gpus:2"), "b": quota("gpus:1"), "a": quota(min_run_seconds=10)}
    cluster = Cluster("gpus:4", roles=roles)
    cluster.borrow("v", "gpus:3")
    cluster.borrow("a", "gpus:1")
    cluster.want("b", "gpus:1") if declares else cluster.join("b")
    cluster.run(12)
    assert [reclaim.grant.role for reclaim in cluster.reclaims] == ["a"]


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
    assert "`min_run_time`" in finish(cluster.allocator.explain(2, framework_id=name))[0].remedy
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
