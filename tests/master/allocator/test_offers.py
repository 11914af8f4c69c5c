"""Who is offered what, filters, and frameworks coming and going."""

import pytest

from prorata_core import limits
from prorata_core.pieces import finish
from prorata_master.allocator.model import Constraint, Subscription
from tests.master.allocator.cluster import Cluster, q, r, shown

HOUR = 3600


def test_idle_frameworks_that_decline_delay_a_busy_one_only_briefly():
    cluster = Cluster("cpus:8")
    cluster.want("big", "cpus:4")
    cluster.run()
    for number in range(10):
        cluster.join(f"idle{number}")
    cluster.want("big", "cpus:4")
    for _ in range(11):
        cluster.run()
        while cluster.offers:  # a decline is an event, and the master runs a cycle after each
            cluster.decline(cluster.offers[0], 5)
            cluster.run()
            cluster.now -= 1
    assert cluster.holds("big") == 8


def test_an_offer_that_expires_goes_to_someone_else_first():
    cluster = Cluster("cpus:4")
    cluster.want("b", "cpus:1")
    cluster.run()
    cluster.join("a")
    (offer,) = cluster.allocate()
    cluster.want("b", "cpus:3")
    cluster.drop(offer)
    cluster.allocator.pass_over(offer, cluster.now)
    assert shown(cluster.allocate()) == [("b", "a0", "cpus:3")]


def test_revive_clears_the_filters_of_its_roles_only():
    cluster = Cluster("cpus:4")
    cluster.allocator.set_framework("f", Subscription(frozenset("ab")))
    for _ in "ab":
        cluster.decline(*cluster.allocate(), HOUR)
    assert cluster.allocate() == []
    cluster.allocator.revive("f", ["a"])
    (offer,) = cluster.allocate()
    assert offer.role == "a"
    cluster.decline(offer, HOUR)
    assert cluster.allocate() == []


def test_what_an_accept_reserves_is_offered_despite_its_filter():
    cluster = Cluster("cpus:6")
    cluster.join("a")
    (offer,) = cluster.allocate()
    cluster.drop(offer)
    cluster.allocator.set_total("a0", r("cpus:4;cpus(a):2"))
    cluster.allocator.refuse(offer, r("cpus:4"), HOUR, cluster.now)
    (offer,) = cluster.allocate()
    assert r("cpus(a):2") <= offer.resources


def test_one_update_can_change_both_roles_and_suppression():
    cluster = Cluster("cpus:4")
    for role in "ab":
        cluster.allocator.set_framework("f", Subscription(frozenset(role), frozenset(role)))
        assert cluster.allocate() == []
    cluster.allocator.revive("f", ["b"])
    assert [offer.role for offer in cluster.allocate()] == ["b"]
    assert [role.role for role in finish(cluster.allocator.report()).roles] == ["b"]


def test_filters_and_their_timers_do_not_pile_up():
    cluster = Cluster("cpus:1", "cpus:1")
    allocator = cluster.allocator
    cluster.join("other")
    cluster.decline(cluster.allocate()[0], HOUR)  # its timer stays in front of the others
    cluster.join("a")
    for _ in range(10_000):
        (offer,) = allocator.allocate(0)
        allocator.release(offer)
        allocator.refuse(offer, offer.resources, 365 * 24 * HOUR, 0)
        allocator.revive("a", ["a"])
    assert len(allocator._state.filters) <= 3


def test_past_the_limit_a_filter_lasts_one_interval(monkeypatch):
    monkeypatch.setattr(limits, "FILTERS_PER_FRAMEWORK", 1)
    cluster = Cluster("cpus:1", "cpus:1")
    cluster.join("a")
    for offer in cluster.allocate():
        cluster.decline(offer, HOUR)
    assert cluster.allocator.next_wake() == 1
    cluster.run(2)
    assert shown(cluster.offers) == [("a", "a1", "cpus:1")]
    assert cluster.allocator.next_wake() == HOUR


@pytest.mark.parametrize("resources", ["gpus:2", "disk:100", "fpga:1"])
def test_by_default_any_resource_alone_is_offered(resources):
    cluster = Cluster(resources)
    cluster.join("a")
    assert shown(cluster.allocate()) == [("a", "a0", resources)]


@pytest.mark.parametrize(
    ("constraints", "agents"),
    [
        ([[Constraint("zone", "exists")]], ["a0", "a1"]),
        ([[Constraint("zone", "exists", negated=True)]], ["a2"]),
        ([[Constraint("zone", "equals", "east-1", negated=True)]], ["a1", "a2"]),
        ([[Constraint("zone", "matches", "east")]], []),
        ([[Constraint("zone", "matches", ".*st-1"), Constraint(None, "matches", "a1.*")]], ["a1"]),
        ([[Constraint("zone", "equals", "east-1")], [Constraint(None, "equals", "a2.example")]],
         ["a0", "a2"]),
    ],
)  # fmt: skip
@pytest.mark.parametrize("declares", [False, True])
def test_constraints_select_agents(constraints, agents, declares):
    constraints = tuple(map(tuple, constraints))
    cluster = Cluster()
    for attributes in ({"zone": "east-1"}, {"zone": "west-1"}, {}):
        cluster.add_agent("cpus:1", **attributes)
    if declares:
        cluster.want("a", "cpus:1", 3, constraints=constraints)
    else:
        cluster.join("a", constraints={"a": constraints})
    assert sorted(offer.pool_id for offer in cluster.allocate()) == agents


def test_a_refined_reservation_goes_only_below_its_role_and_to_those_who_understand_it():
    cluster = Cluster("cpus(eng,eng/ads):1")
    cluster.join("eng")
    cluster.join("eng/ads", "old", takes_refined=False)
    assert cluster.allocate() == []
    cluster.join("eng/ads/search")
    assert [offer.role for offer in cluster.allocate()] == ["eng/ads/search"]


def test_an_inactive_agent_counts_and_is_not_offered():
    cluster = Cluster("cpus:4")
    cluster.allocator.set_active("a0", False)
    cluster.join("a")
    assert (cluster.allocate(), finish(cluster.allocator.report()).total) == ([], q("cpus:4"))
    cluster.allocator.set_active("a0", True)
    assert len(cluster.allocate()) == 1


def test_a_shrunken_agent_loses_its_offers_and_never_offers_the_excess():
    cluster = Cluster("cpus:8")
    cluster.want("a", "cpus:3", 2)
    cluster.run()
    cluster.join("b")
    (offer,) = cluster.allocate()
    assert cluster.allocator.set_total("a0", r("cpus:4")) == [offer]
    cluster.drop(offer)
    cluster.finish(cluster.of("a")[0])
    assert shown(cluster.allocate()) == [("b", "a0", "cpus:1")]


def test_tasks_count_before_their_framework_is_back_and_after_it_has_gone():
    cluster = Cluster("cpus:4")
    task = cluster.allocator.record_task("f", "eng/ads", "a0", r("cpus:3"), now=0)
    cluster.join("eng/ads", "f")
    cluster.allocator.remove_framework("f")
    assert (cluster.allocate(), cluster.role("eng").share) == ([], 0.75)
    cluster.allocator.release(task)
    assert finish(cluster.allocator.report()).roles == ()


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (1, 2, 0)])
def test_a_shared_volume_is_charged_once_at_each_node(order):
    volume = "disk(db)[logs]<SHARED>:10GiB"
    cluster = Cluster(volume)
    roles = ["db/a", "db/a", "db/b"]
    tasks = [cluster.allocator.record_task("f", role, "a0", r(volume), now=0) for role in roles]
    for index in order:
        assert (
            cluster.role("db").allocated == cluster.role(roles[index]).allocated == q("disk:10GiB")
        )
        cluster.allocator.release(tasks[index])
        cluster.allocator.validate()
    assert (cluster.role("db").allocated, cluster.allocator.free("a0")) == (q(""), r(volume))


def test_a_shared_volume_alone_is_offered_again_only_when_the_interval_is_due():
    cluster = Cluster("cpus:1;disk(db)[logs]<SHARED>:10")
    cluster.join("db")
    (offer,) = cluster.allocate()
    cluster.launch(offer, "cpus:1")
    assert (cluster.allocator.allocate(0), cluster.allocator.next_wake()) == ([], 1)
    assert shown(cluster.allocate()) == [("db", "a0", "disk(db)[logs]<SHARED>:10")]


def test_the_same_events_give_the_same_offers():
    def offers():
        cluster = Cluster(*5 * ["cpus:4;ports:[1-9]"])
        for role in ("a", "b/x", "b/y"):
            cluster.want(role, "cpus:1;ports:1", 8, gang=2)
        return [repr(offer) for offer in cluster.allocate()]

    assert offers() == offers()
