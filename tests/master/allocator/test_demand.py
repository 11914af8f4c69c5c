"""Offers cut to declared demand, gangs, and holds against starvation."""

import pytest

from prorata_core.pieces import finish
from prorata_master.allocator.cycle.cycle import Pass
from tests.master.allocator.cluster import Cluster, q, quota, shown


def test_offers_are_cut_to_the_demand_and_made_once():
    cluster = Cluster("cpus:8;mem:800;ports:[10-19];zones:{x,y,z}")
    cluster.want("a", "cpus:1.5;ports:2;zones:1", 2)
    (offer,) = cluster.allocate()
    assert shown([offer]) == [("a", "a0", "cpus:3;ports:[10-13];zones:{x,y}")]
    cluster.allocator.declare("a", "a", cluster.allocator.demands("a", "a"))
    assert (offer.tasks, cluster.allocate()) == (2, [])
    cluster.accept(offer)
    assert (cluster.allocator.demands("a", "a"), cluster.allocate()) == ([], [])


def test_a_declined_demand_is_offered_elsewhere():
    cluster = Cluster("cpus:1", "cpus:1")
    cluster.want("a", "cpus:1")
    cluster.decline(*cluster.allocate())
    assert shown(cluster.allocate()) == [("a", "a1", "cpus:1")]


def test_suppression_beats_demand_and_no_declaration_means_whole_agents():
    cluster = Cluster("cpus:4")
    cluster.want("a", "cpus:1")
    cluster.allocator.suppress("a", ["a"])
    assert cluster.allocate() == []
    cluster.allocator.revive("a", ["a"])
    cluster.allocator.declare("a", "a", None)
    assert shown(cluster.allocate()) == [("a", "a0", "cpus:4")]


def test_priority_and_then_the_declared_order_decide_within_a_framework():
    cluster = Cluster("cpus:1;mem:9")
    asked = [("cpus:1", 0), ("cpus:1;mem:1", 0), ("cpus:1", 0), ("cpus:1;mem:2", 5)]
    for shape, priority in asked:
        cluster.want("a", shape, priority=priority)
    served = []
    for _ in asked:
        cluster.run()
        (task,) = cluster.tasks
        served.append(task.demand_id)
        cluster.finish(task)
    assert served == ["d3", "d0", "d1", "d2"]


def test_reservations_are_used_first_and_beyond_the_limit():
    cluster = Cluster("cpus:4;cpus(a):3", roles={"a": quota(limit="cpus:2")})
    cluster.want("a", "cpus:1", 9)
    assert shown(cluster.allocate()) == [("a", "a0", "cpus(a):3")]


def test_a_million_tiny_tasks_are_shared_out_in_bulk():
    cluster = Cluster("cpus:1000", roles={"a": quota(weight=3)})
    for role in "ab":
        cluster.want(role, "cpus:0.001", 1_000_000)
    assert [offer.tasks for offer in cluster.allocate()] == pytest.approx([750e3, 250e3], abs=1000)


def test_a_gang_is_offered_whole_across_agents_or_not_at_all():
    cluster = Cluster("cpus:2", "cpus:1")
    cluster.want("a", "cpus:1", 8, gang=4)
    assert cluster.allocate() == []
    cluster.add_agent("cpus:4")
    offers = cluster.allocate()
    assert sum(offer.tasks for offer in offers) == 4
    assert len({offer.bundle for offer in offers} - {0}) == 1


def test_a_gang_must_fit_its_limit_whole():
    cluster = Cluster("cpus:2", "cpus:2", roles={"a": quota(limit="cpus:3")})
    cluster.want("a", "cpus:1", 4, gang=4)
    assert cluster.allocate() == []


def test_volumes_pin_a_demand_and_a_shared_one_serves_many_tasks():
    cluster = Cluster("cpus:9;disk:50", "cpus:4;disk(a)[own]:10;disk(a)[all]<SHARED>:20")
    cluster.want("a", "cpus:1", 2, volumes=("own",))
    cluster.want("a", "cpus:1", 9, volumes=("all",))
    cluster.want("a", "disk:10", agent_id="a1")
    assert shown(cluster.allocate()) == [
        ("a", "a1", "cpus:1;disk(a)[own]:10"),
        ("a", "a1", "cpus:3;disk(a)[all]<SHARED>:20"),
    ]


def seconds_until_served(cluster, large, small, small_seconds, patience=10_000):
    """Small tasks end one after another, and there are always more of them waiting."""
    started = {}
    begin = cluster.now
    while cluster.now < begin + patience:
        for number, task in enumerate(t for t in cluster.of(small) if t.demand_id == "d0"):
            started.setdefault(
                task, cluster.now - (cluster.now == begin) * number * small_seconds / 9
            )
            if cluster.now >= started[task] + small_seconds:
                cluster.finish(task)
        cluster.run()
        if any(task.demand_id == large for task in cluster.tasks):
            return cluster.now - begin
        cluster.now += small_seconds / 20
    return None


@pytest.mark.parametrize("owner", ["large", "small"])
@pytest.mark.parametrize("ask", [{"shape": "cpus:4"}, {"shape": "cpus:1", "count": 7, "gang": 7}])
@pytest.mark.parametrize("small_seconds", [20, 900])
def test_a_stream_of_small_tasks_does_not_starve_a_large_one(owner, ask, small_seconds):
    cluster = Cluster("cpus:4", "cpus:4")
    cluster.want("small", "cpus:1", 10_000)
    cluster.run()
    large = cluster.want(owner, **ask, priority=1)
    assert seconds_until_served(cluster, large, "small", small_seconds) <= 5 * small_seconds


@pytest.mark.parametrize(
    "roles",
    [
        {"a": quota(limit="cpus:4")},
        {"idle": quota("cpus:12")},
        {"a": quota("cpus:4"), "idle": quota("cpus:12")},
    ],
)
def test_nor_does_it_starve_one_of_quota(roles):
    cluster = Cluster("cpus:8", "cpus:8", roles=roles)
    cluster.want("a", "cpus:1", 10_000)
    cluster.run()
    large = cluster.want("a", "cpus:4", priority=1)
    assert seconds_until_served(cluster, large, "a", 20) <= 40


@pytest.mark.parametrize(
    "ask",
    [
        {"shape": "cpus:5"},
        {"shape": "cpus:1;gpus:1"},
        {"shape": "cpus:3", "count": 3, "gang": 3},
        {"shape": "cpus:4", "volumes": ("missing",)},
        {"shape": "cpus:4;mem:2"},
    ],
)
def test_nothing_idles_for_a_demand_that_can_never_fit(ask):
    cluster = Cluster("cpus:4;mem:9", "cpus:4;mem:9", roles={"large": quota(limit="mem:1")})
    cluster.want("small", "cpus:1", 2, agent_id="a0")
    cluster.want("small", "cpus:1", 2, agent_id="a1")
    cluster.run()
    cluster.want("large", **ask)
    cluster.want("small", "cpus:1", 9)
    cluster.run()
    assert cluster.holds("small") == 8


def test_a_hold_keeps_one_agent_and_lapses_behind_a_task_that_never_ends():
    cluster = Cluster("cpus:4", "cpus:4")
    for agent in ("a0", "a1"):
        cluster.want("small", "cpus:1", agent_id=agent)
    cluster.run()
    cluster.want("large", "cpus:4")
    cluster.want("small", "cpus:1", 9)
    cluster.run()
    assert (cluster.holds("small"), cluster.allocator.next_wake()) == (5, 61)
    cluster.run(60)
    assert cluster.holds("small") == 8


def test_two_gangs_do_not_deadlock_on_half_of_the_cluster_each():
    cluster = Cluster(*4 * ["cpus:1"])
    cluster.want("small", "cpus:1", 99)
    cluster.run()
    for role in "ab":
        cluster.want(role, "cpus:1", 4, gang=4)
    ran = []
    for _ in range(3):
        ran.append({task.framework_id for task in cluster.tasks})
        for task in list(cluster.tasks):
            cluster.finish(task)
            cluster.run()
    assert ran == [{"small"}, {"a"}, {"b"}]


@pytest.fixture
def passes(monkeypatch):
    """Those that cycles make. It fails where they would go on for ever."""
    made, run = [], Pass.run

    def counted(each):
        made.append(each)
        assert len(made) < 1000
        run(each)

    monkeypatch.setattr(Pass, "run", counted)
    return made


def test_the_holds_of_two_guarantees_do_not_push_each_other_about(passes):
    roles = {"gang": quota("mem:4"), "single": quota("mem:2")}
    cluster = Cluster("cpus:2;mem:8", "cpus:2;mem:8", roles=roles)
    cluster.want("gang", "mem:1")
    cluster.want("bystander", "mem:1", agent_id="a1")
    cluster.want("picky", "mem:1", agent_id="elsewhere")  # so that the second pass has work
    cluster.want("small", "cpus:1", 99)
    cluster.run()
    cluster.want("gang", "cpus:2;mem:1", 2, gang=2)
    for agent in ("a0", "a1"):
        cluster.finish(next(task for task in cluster.of("small") if task.pool_id == agent))
    cluster.run()
    cluster.want("single", "cpus:2;mem:1")
    cluster.run(2)
    passes.clear()
    cluster.finish(*cluster.of("bystander"))
    cluster.run()
    assert len(passes) == 2
    # The gang's hold came first, so even an agent that is all free is kept for it.
    for expected in ((0, 0, 1), (4, 0, 0)):
        cluster.finish(cluster.of("small")[0])
        cluster.run()
        assert tuple(map(cluster.holds, ("gang", "single", "small"))) == expected
    for task in cluster.of("gang")[1:]:
        cluster.finish(task)
    cluster.run()
    assert (cluster.holds("single"), cluster.holds("small")) == (2, 2)


def test_a_cycle_that_never_settles_ends_all_the_same_and_soon_goes_on(passes, monkeypatch):
    cluster = Cluster("cpus:2")
    cluster.want("a", "cpus:1", 3)
    run = Pass.run

    def restless(each):
        run(each)
        each._state.pools.mark_dirty(each._state.pools.by_id["a0"])

    monkeypatch.setattr(Pass, "run", restless)
    assert shown(cluster.allocator.allocate(0)) == [("a", "a0", "cpus:2")]
    assert cluster.allocator.next_wake() < 1
    assert cluster.allocator.unsettled_cycles == 1
    with pytest.raises(AssertionError, match="cap of rounds"):
        cluster.allocator.validate()


def test_unmet_demand_leaves_out_what_is_offered_and_what_no_new_agent_could_meet():
    cluster = Cluster("cpus:2")
    cluster.add_external("solver", "seats@solver:2", "a0")
    cluster.want("a", "cpus:1", 5)
    cluster.allocate()
    cluster.want("a", "cpus:2", agent_id="a0")
    cluster.want("a", "cpus:3;seats:1", 9)
    assert finish(cluster.allocator.unmet_demand()) == [
        (q("cpus:1"), 3, (), 1),
        (q("cpus:3"), 2, (), 1),
    ]


def test_new_work_does_not_wait_behind_a_decline():
    cluster = Cluster("cpus:2")
    cluster.want("a", "cpus:1")
    cluster.decline(*cluster.allocate(), 3600)
    cluster.allocator.declare("a", "a", cluster.allocator.demands("a", "a"))
    assert cluster.allocate() == []
    cluster.want("a", "cpus:1")
    assert len(cluster.allocate()) == 2


def test_a_flood_of_gangs_is_dealt_over_several_cycles_and_delays_nobody():
    cluster = Cluster("cpus:4")
    cluster.want("flood", "cpus:0.001", 3000, gang=2)
    cluster.want("b", "cpus:1")
    first = cluster.allocate()
    assert len(first) < 1100
    assert "b" in {offer.role for offer in first}
    cluster.now = cluster.allocator.next_wake()
    assert cluster.now < 1
    assert len(first + cluster.allocate()) == 1501
