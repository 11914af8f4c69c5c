"""Which agent a task goes to: scores, shared GPUs and labels."""

from collections import Counter

import pytest

from tests.master.allocator.cluster import Cluster, quota, r, shown
from tests.master.allocator.timeline import HOUR, Timeline


def agents(cluster, role):
    return Counter(task.pool_id for task in cluster.of(role))


def test_a_task_takes_the_smallest_hole_and_leaves_idle_agents_idle():
    cluster = Cluster("cpus:2", "cpus:16", "cpus:16")
    cluster.want("other", "cpus:4", agent_id="a1")
    cluster.want("other", "cpus:12", agent_id="a2")
    cluster.run()
    cluster.want("a", "cpus:2", 3)
    cluster.run()
    assert agents(cluster, "a") == {"a2": 2, "a1": 1}


def test_of_idle_agents_the_smallest_goes_first():
    cluster = Cluster("cpus:64", "cpus:8", "cpus:16")
    cluster.want("a", "cpus:4")
    assert shown(cluster.allocate()) == [("a", "a1", "cpus:4")]


@pytest.mark.parametrize("hungry", ["cpus:14;gpus:1", "cpus:1;mem:140;gpus:1"])
def test_a_hungry_gpu_task_goes_where_it_strands_no_gpu(hungry):
    cluster = Cluster("cpus:16;mem:160;gpus:4", "cpus:64;mem:640;gpus:4")
    cluster.want("usual", "cpus:2;mem:20;gpus:1")
    cluster.run()
    cluster.want("hungry", hungry)
    cluster.run()
    assert (agents(cluster, "usual"), agents(cluster, "hungry")) == ({"a0": 1}, {"a1": 1})


def test_cpu_tasks_that_must_use_gpu_nodes_leave_cpus_beside_every_gpu():
    cluster = Cluster(*2 * ["cpus:32;gpus:4"])
    cluster.want("ml", "cpus:4;gpus:1")
    cluster.run()
    cluster.want("etl", "cpus:4", 8)
    cluster.run()
    cluster.want("ml", "cpus:4;gpus:1", 7)
    cluster.run()
    assert cluster.holds("ml", "gpus") == 8


def test_each_fraction_lies_on_one_gpu():
    cluster = Cluster("gpus:2")
    cluster.want("a", "gpus:0.6", 3)
    cluster.run()
    assert [task.gpu_slot for task in cluster.tasks] == [0, 1]
    assert not cluster.allocator.gpus_fit("a0", 600)
    cluster.want("b", "gpus:0.4", 3)
    cluster.run(61)
    assert sorted(task.gpu_slot for task in cluster.of("b")) == [0, 1]


def test_fractions_share_a_gpu_before_they_open_another():
    cluster = Cluster("gpus:2", "gpus:2")
    for shape in ("gpus:0.5", "gpus:0.25", "gpus:0.25"):
        cluster.want("a", shape)
        cluster.run()
    assert {(task.pool_id, task.gpu_slot) for task in cluster.tasks} == {("a0", 0)}


def test_the_remainders_of_shared_gpus_do_not_add_up_to_a_whole_one():
    cluster = Cluster("cpus:1;gpus:3")
    cluster.want("a", "gpus:0.6", 2)
    cluster.run()
    cluster.want("b", "gpus:1", 2)
    cluster.run()
    assert (cluster.holds("b", "gpus"), cluster.allocator.free("a0")) == (1, r("cpus:1;gpus:0.8"))
    cluster.join("whole")
    assert shown(cluster.allocate()) == [("whole", "a0", "cpus:1")]


def racks(**sizes):
    cluster = Timeline()
    for rack, agent_count in sizes.items():
        for _ in range(agent_count):
            cluster.add_agent("cpus:2", rack=rack)
    cluster.add_agent("cpus:99")
    return cluster


def test_a_gang_stays_within_the_smallest_rack_that_holds_it():
    cluster = racks(large=3, tiny=1, small=2)
    cluster.submit("a", "cpus:1", HOUR, 4, gang=4, same="rack")
    assert agents(cluster, "a") == {"a4": 2, "a5": 2}


def test_a_gang_that_fits_no_rack_is_told_so():
    cluster = racks(one=2, two=2)
    cluster.submit("a", "cpus:1", HOUR, 5, gang=5, same="rack")
    assert cluster.why("a") == ("never_fits", "no one rack could hold the 5 tasks of its gang")


def test_a_gang_holds_room_in_one_rack():
    cluster = racks(one=2, two=2)
    for number in range(8):
        cluster.submit("small", "cpus:1", HOUR + number, spread="rack", limited=True)
    gang = cluster.submit("a", "cpus:1", HOUR, 4, gang=4, same="rack")
    cluster.submit("small", "cpus:1", HOUR, 99, spread="rack")
    cluster.advance(HOUR + 10)
    assert set(agents(cluster, "a")) in ({"a0", "a1"}, {"a2", "a3"})
    assert gang.wait < HOUR + 8


def test_later_tasks_of_a_job_join_its_rack():
    cluster = racks(one=1, two=2)
    cluster.submit("a", "cpus:1", HOUR, 3, gang=3, same="rack", job="j")
    cluster.submit("a", "cpus:1", HOUR, 3, same="rack", job="j")
    assert agents(cluster, "a") == {"a1": 2, "a2": 2}


@pytest.mark.parametrize("gang", [1, 5])
def test_replicas_spread_over_the_racks_as_far_as_there_is_room(gang):
    cluster = racks(one=1, two=1, three=1)
    cluster.submit("other", "cpus:1", HOUR, agent_id="a2")
    cluster.submit("a", "cpus:1", HOUR, 5, gang=gang, spread="rack", job="j")
    assert agents(cluster, "a") == {"a0": 2, "a1": 2, "a2": 1}


def test_a_replacement_goes_to_the_rack_that_lost_a_replica():
    cluster = racks(one=2, two=2, three=2)
    cluster.submit("a", "cpus:1", HOUR, 3, spread="rack", job="j")
    before = agents(cluster, "a")
    cluster.finish(cluster.of("a")[1])
    cluster.submit("a", "cpus:1", HOUR, spread="rack", job="j")
    assert (len(before), {int(a[1]) // 2 for a in agents(cluster, "a")}) == (3, {0, 1, 2})


@pytest.mark.parametrize("rule", ["same", "spread"])
def test_a_label_that_no_agent_has_is_named(rule):
    cluster = racks(one=1)
    cluster.submit("a", "cpus:1", HOUR, **{rule: "zone"})
    assert cluster.why("a") == ("constraints", "no agent has the label zone")


def test_fractions_leave_a_guarantee_its_whole_gpus():
    cluster = Timeline("gpus:4", roles={"ml": quota("gpus:2")})
    cluster.submit("other", "gpus:0.6", HOUR, 5)
    assert len(cluster.submit("ml", "gpus:1", HOUR, 2).starts) == 2
