"""How much work one question or one step is, counted in agents tried and offers made."""

import random
from collections import Counter

import pytest

from prorata_core.pieces import finish
from prorata_master.allocator.model import Constraint, Demand, Subscription
from prorata_master.allocator.placement.placer import Placer
from prorata_master.allocator.preemption import reclaim
from prorata_master.allocator.reports.witnesses import Witnesses
from tests.master.allocator.cluster import Cluster, q, quota, r, shown


@pytest.fixture
def fits(monkeypatch):
    tried, fit = [], Placer.fit
    monkeypatch.setattr(Placer, "fit", lambda *call: tried.append(call[1]) or fit(*call))
    return tried


@pytest.mark.parametrize("duration", [None, 100])
def test_an_explanation_tries_no_more_agents_in_a_larger_cluster(fits, duration):
    def tried(agents):
        cluster = Cluster(*(f"cpus:5;mem:{1000 + n}" for n in range(agents)))
        cluster.want("busy", "cpus:4;mem:10", agents, duration=duration)
        cluster.run()
        for shape in ("cpus:2;mem:1", "cpus:9", "cpus:2;mem:2"):
            cluster.want("eng", shape, duration=duration)
        cluster.run()
        fits.clear()
        whys = finish(cluster.allocator.explain(cluster.now, role="eng"))
        assert [why.code for why in whys] == ["no_room", "never_fits", "no_room"]
        assert whys[0].expected_start == duration
        return len(fits)

    assert tried(200) == tried(20)


@pytest.mark.parametrize("seed", range(25))
def test_witnesses_give_the_same_code_as_a_look_at_every_agent(seed, monkeypatch):
    chance, cluster = random.Random(seed), Cluster()
    for number in range(30):
        size = f"cpus:{chance.randint(2, 8)};mem:{chance.randint(2, 8)}"
        cluster.add_agent(size + chance.choice(["", "", ";gpus:2"]), rack=f"r{number % 3}")
    for number in range(40):
        shape = f"cpus:{chance.randint(1, 9)};mem:{chance.randint(1, 9)}"
        rack = ((Constraint("rack", "equals", f"r{chance.randrange(4)}"),),)
        gang = chance.choice([1, 1, 3])
        more = {"constraints": chance.choice([(), rack]), "gang": gang}
        cluster.want(f"f{number % 3}", shape + chance.choice(["", ";gpus:1"]), 2 * gang, **more)
    cluster.run()
    for task in chance.sample(list(cluster.tasks), 3):
        cluster.finish(task)
    cluster.allocator.set_active(f"a{chance.randrange(30)}", False)

    few = finish(cluster.allocator.explain(cluster.now))
    monkeypatch.setattr(Witnesses, "of", lambda _, placer: placer.view.state.pools.agents())
    every = finish(cluster.allocator.explain(cluster.now))
    assert [why.code for why in few] == [why.code for why in every]


def test_the_largest_free_agent_is_named_exactly_among_many():
    cluster = Cluster(*["mem:1000"] * 50)
    for number in range(50):
        cluster.want("busy", f"mem:{700 + abs(number - 33)}", agent_id=f"a{number}")
    cluster.run()
    cluster.want("eng", "mem:500")
    assert cluster.why("eng")[1] == "the largest free agent has 300 of the 500 MiB of mem needed"
    cluster.allocator.record_task("busy", "busy", "a33", r("mem:100"), now=cluster.now)
    assert "has 299 of" in cluster.why("eng")[1]


def test_a_job_in_a_new_role_tries_no_agent_for_the_unrunnable_jobs_of_others(fits):
    allocator, roles = Cluster(*["cpus:8;gpus:1"] * 5).allocator, [f"t{n}" for n in range(30)]
    allocator.set_framework("queue", Subscription(frozenset(roles)))
    for role in roles:
        allocator.declare("queue", role, [Demand("d", q("cpus:9"), 1)])
    allocator.allocate(0)
    fits.clear()
    allocator.set_framework("queue", Subscription(frozenset([*roles, "new"])))
    assert len(allocator._clients.woken) == 1
    allocator.declare("queue", "new", [Demand("d", q("cpus:1"), 1)])
    assert (len(allocator.allocate(0)), len(fits)) == (1, 1)


@pytest.mark.parametrize("declares", ["all", "some", "none"])
@pytest.mark.parametrize("agents_first", [False, True])
def test_a_cycle_that_is_cut_into_steps_shares_the_cluster_as_a_whole_one_does(
    declares, agents_first
):
    def offers(most):
        roles = {"a": quota(weight=3), "b": quota("cpus:20"), "c": quota(limit="cpus:8")}
        cluster = Cluster(*["cpus:4"] * 24, roles=roles)
        if agents_first:
            cluster.allocate()
        for role in "abcd":
            if declares == "all" or (declares == "some" and role in "ab"):
                cluster.want(role, "cpus:4", 99)
            else:
                cluster.join(role)
        made = []
        while step := cluster.allocator.allocate(0, most=most):
            assert len(step) <= most
            cluster.allocator.validate()
            made += step
        assert not cluster.allocator.unsettled_cycles
        return Counter(name for name, _, _ in shown(made))

    assert offers(5) == offers(1) == offers(1_000)


def test_nothing_is_taken_back_while_what_is_free_is_still_being_handed_out():
    cluster = Cluster(*["cpus:1"] * 2, roles={"ml": quota("cpus:6")})
    cluster.borrow("eng", "cpus:1", 2)
    for _ in range(4):
        cluster.add_agent("cpus:1")
    cluster.want("ml", "cpus:1", 6)
    allocator, now = cluster.allocator, cluster.now
    assert (len(allocator.allocate(now, most=3)), allocator.reclaim(now)) == (3, [])
    assert (len(allocator.allocate(now, most=3)), len(allocator.reclaim(now))) == (1, 2)


def test_a_large_reclaim_goes_on_in_runs_that_are_due_at_once(monkeypatch):
    monkeypatch.setattr(reclaim, "_VICTIMS_PER_RUN", 4)
    cluster = Cluster(*["cpus:4"] * 5, roles={"ml": quota("cpus:7"), "ops": quota("cpus:3")})
    cluster.borrow("eng", "cpus:1", 20)
    cluster.want("ml", "cpus:1", 7)
    cluster.want("ops", "cpus:1", 3)
    allocator, runs = cluster.allocator, []
    for tick in range(3):
        allocator.allocate(now := cluster.now + tick / 1000)
        runs.append(allocator.reclaim(now))
        assert tick or allocator.next_wake() <= now
    assert max(map(len, runs)) < 8
    assert Counter(each.claimant for run in runs for each in run) == {"ml": 7, "ops": 3}
