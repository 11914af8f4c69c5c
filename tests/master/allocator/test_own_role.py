"""Borrowed work that makes way for its own role."""

import pytest

from tests.master.allocator.cluster import GRACE, Cluster, preempted, quota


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


@pytest.mark.parametrize("borrower", ["a", "a/x", "b", "c"])
def test_a_small_job_within_its_guarantee_takes_back_a_borrowed_whole_node(borrower):
    roles = {"a": quota("gpus:2"), "b": quota("gpus:4")}
    cluster = Cluster("cpus:8;gpus:8", roles=roles, burst_revocable=True)
    cluster.relaunching.add(borrower)
    cluster.want(borrower, "cpus:8;gpus:8", revocable="by_role")
    cluster.run()
    small = cluster.want("a", "cpus:1;gpus:1", revocable="by_role")
    cluster.run(3 * GRACE)
    assert ([task.demand_id for task in cluster.tasks], len(cluster.killed)) == ([small], 1)
    assert cluster.borrows("a") == [False]
