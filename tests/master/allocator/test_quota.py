"""Guarantees, limits and headroom on a tree."""

import math

import pytest

from prorata_core import limits
from prorata_core.errors import Conflict, Invalid, OverLimit
from prorata_core.pieces import finish
from tests.master.allocator.cluster import Cluster, q, quota, r, shown


def test_nested_guarantees_are_counted_once():
    cluster = Cluster("cpus:10", roles={"eng": quota("cpus:6"), "eng/ml": quota("cpus:2")})
    cluster.want("ops", "cpus:1", 10)
    cluster.run()
    assert (finish(cluster.allocator.report()).required_headroom, cluster.holds("ops")) == (
        q("cpus:6"),
        4,
    )


def test_the_worked_example_of_the_docs():
    stated = {"eng": 90, "sales": 10, "eng/ads": 50, "eng/build": 10}
    cluster = Cluster("cpus:120", roles={role: quota(f"cpus:{n}") for role, n in stated.items()})
    assert finish(cluster.allocator.report()).required_headroom == q("cpus:100")
    cluster.want("eng/build", "cpus:1", 100)
    cluster.run()
    assert cluster.holds("eng/build") == 60
    report = finish(cluster.allocator.report())
    assert report.required_headroom == report.available_headroom == q("cpus:60")


def test_a_parents_limit_binds_its_children_together_offers_included():
    roles = {"eng": quota(limit="cpus:6")} | {f"eng/{c}": quota(limit="cpus:5") for c in "ab"}
    cluster = Cluster("cpus:10", roles=roles)
    cluster.join("eng/a")
    cluster.allocate()
    cluster.want("eng/b", "cpus:1", 5)
    cluster.allocate()
    assert shown(cluster.offers) == [("eng/a", "a0", "cpus:5"), ("eng/b", "a0", "cpus:1")]


def test_a_limit_keeps_room_for_the_guarantees_under_it():
    cluster = Cluster("cpus:10", roles={"eng": quota(limit="cpus:6"), "eng/b": quota("cpus:2")})
    cluster.want("eng/a", "cpus:1", 9)
    cluster.run()
    assert cluster.holds("eng/a") == 4


def test_a_task_that_would_pass_the_limit_neither_runs_nor_blocks_others():
    cluster = Cluster("cpus:8", "cpus:8", roles={"a": quota(limit="cpus:5")})
    cluster.want("a", "cpus:2", 9)
    cluster.run()
    cluster.want("b", "cpus:1", 20)
    cluster.run()
    assert (cluster.holds("a"), cluster.holds("b")) == (4, 12)


def test_an_offer_cut_to_a_limit_leaves_the_rest_of_the_agent_to_others():
    cluster = Cluster("cpus:8;mem:8GiB;ports:[1-9]", roles={"a": quota(limit="cpus:2")})
    cluster.want("a", "cpus:1;mem:1GiB", 9)
    cluster.allocate()
    cluster.want("b", "cpus:1;mem:1GiB;ports:1")
    assert shown(cluster.allocate()) == [("b", "a0", "cpus:1;mem:1024;ports:[1-1]")]


def test_room_under_a_limit_is_used_on_any_agent():
    cluster = Cluster("cpus:1", "cpus:1", roles={"a": quota(limit="cpus:1")})
    for agent in ("a0", "a1"):
        cluster.want("a", "cpus:1", agent_id=agent)
    cluster.run()
    cluster.finish(*cluster.of("a"))
    assert shown(cluster.allocate()) == [("a", "a1", "cpus:1")]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"eng/a": quota("cpus:5")}, Conflict, "5 cpus, above its guarantee of 4"),
        ({"eng/a/x": quota("cpus:3"), "eng/b": quota("cpus:2")}, Conflict, "under eng"),
        ({"eng/a": quota("gpus:2")}, Conflict, "2 gpus, above its limit of 1"),
        ({"ops": quota("cpus:2", "cpus:1")}, Invalid, "above its limit of 1"),
        ({"ops": quota(weight=0)}, Invalid, "weight of ops is 0"),
        ({"ops": quota(weight=math.nan)}, Invalid, "weight of ops is nan"),
        ({"ops": quota(weight=math.inf)}, Invalid, "weight of ops is inf"),
        ({"ops//x": quota(weight=2)}, Invalid, "empty part"),
        ({f"r{n}": quota(weight=2) for n in range(9)}, OverLimit, "too many roles"),
    ],
)
def test_a_refused_change_changes_nothing(change, error, message, monkeypatch):
    monkeypatch.setattr(limits, "ROLES", 8)
    cluster = Cluster("cpus:8", roles={"eng": quota("cpus:4", "gpus:1")})
    before = finish(cluster.allocator.report())
    with pytest.raises(error, match=message):
        cluster.allocator.set_roles({"fine": quota("cpus:1")} | change)
    assert finish(cluster.allocator.report()) == before
    cluster.allocator.validate()


def test_a_parent_and_its_child_change_together():
    cluster = Cluster(roles={"eng": quota("cpus:4"), "eng/a": quota("cpus:4")})
    cluster.allocator.set_roles({"eng": quota("cpus:1"), "eng/a": quota("cpus:1;gpus:2")})
    assert cluster.role("eng").guarantee == q("cpus:1;gpus:2")


def test_guarantees_above_the_cluster_are_shared_and_reported():
    cluster = Cluster("cpus:8", roles={"eng": quota("cpus:4"), "ops": quota("cpus:4")})
    cluster.allocator.set_total("a0", r("cpus:4"))
    for role in ("eng", "ops"):
        cluster.want(role, "cpus:1", 4)
    cluster.run()
    assert (cluster.holds("eng"), cluster.holds("ops")) == (2, 2)
    assert finish(cluster.allocator.report()).shortfall == q("cpus:4")


def test_a_limit_set_before_any_agent_holds():
    cluster = Cluster(roles={"a": quota(limit="cpus:2")})
    cluster.want("a", "cpus:1", 8)
    cluster.run()
    cluster.add_agent("cpus:8")
    cluster.run()
    assert cluster.holds("a") == 2


def test_ten_tenths_are_exactly_one():
    cluster = Cluster("cpus:1")
    cluster.want("a", "cpus:0.1", 10)
    cluster.run()
    assert (len(cluster.tasks), cluster.allocator.free("a0")) == (10, r(""))
    for task in cluster.of("a"):
        cluster.finish(task)
    assert cluster.allocator.free("a0") == r("cpus:1")


def test_an_inner_role_keeps_its_share_when_its_child_goes():
    cluster = Cluster()
    for role in ("a", "a/b", "c"):
        cluster.want(role, "cpus:1", 9)
    cluster.run()
    cluster.allocator.remove_framework("a/b")
    cluster.add_agent("cpus:4")
    cluster.run()
    assert (cluster.holds("a"), cluster.holds("c")) == (2, 2)


@pytest.mark.parametrize(
    ("change", "excess"),
    [
        ({"eng": quota(limit="cpus:5")}, ["a2"]),
        ({"ops": quota("cpus:3")}, ["a1", "a2"]),
        ({"eng": quota("cpus:6")}, []),
    ],
)
def test_a_change_of_quota_rescinds_only_the_offers_that_break_it(change, excess):
    cluster = Cluster("cpus:2", "cpus:2", "cpus:2")
    cluster.join("eng/ads")
    cluster.allocate()
    cluster.allocator.set_roles(change)
    assert [offer.pool_id for offer in cluster.allocator.excess_offers()] == excess
    cluster.allocator.validate()


def test_due_is_by_weight_among_roles_that_hold_or_want_something():
    cluster = Cluster(
        roles={"eng": quota(weight=3), "eng/ads": quota(weight=2), "idle": quota(weight=9)}
    )
    for role in ("eng/ads", "eng/build", "sales"):
        cluster.want(role, "cpus:1")
    dues = {role.role: role.due for role in finish(cluster.allocator.report()).roles}
    assert dues == {"eng": 0.75, "eng/ads": 0.5, "eng/build": 0.25, "idle": 0, "sales": 0.25}
