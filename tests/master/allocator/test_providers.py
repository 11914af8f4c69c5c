"""Local and external providers."""

from prorata_core.pieces import finish
from tests.master.allocator.cluster import Cluster, q, quota, r, shown


def with_seats(seats=2, **more):
    cluster = Cluster("cpus:2", "cpus:2", "cpus:2", **more)
    cluster.add_external("solver", f"seats@solver:{seats}", "a0", "a1", "a2")
    return cluster


def test_an_external_provider_is_counted_once_in_share_and_quota():
    cluster = with_seats(roles={"a": quota(limit="seats:1")})
    cluster.want("a", "cpus:1;seats:1", 6)
    cluster.run()
    assert finish(cluster.allocator.report()).total == q("cpus:6;seats:2")
    assert (cluster.holds("a", "seats"), cluster.role("a").share) == (1, 0.5)


def test_it_is_offered_with_no_cpu_to_those_who_opt_in_whatever_the_minimum():
    cluster = with_seats(min_allocatable=(q("cpus:1;mem:32"),))
    cluster.join("old")
    assert cluster.allocate() == []
    cluster.join("new", takes_external=True)
    assert shown(cluster.allocate()) == [("new", "provider:solver", "seats@solver:2")]


def test_it_is_offered_only_while_an_active_agent_reaches_it():
    cluster = Cluster("")
    cluster.add_external("solver", "seats@solver:2")
    cluster.join("a", takes_external=True)
    assert cluster.allocate() == []
    cluster.allocator.set_active("a0", False)
    cluster.allocator.set_reach("provider:solver", ["a0"])
    assert cluster.allocate() == []
    cluster.allocator.set_active("a0", True)
    assert len(cluster.allocate()) == 1


def test_a_local_provider_is_judged_by_its_own_smallest_unit_alone():
    cluster = Cluster("cpus:0.5;disk@ssd:5;fpga@card:1", min_allocatable=(q("cpus:1"),))
    cluster.allocator.set_smallest_unit("ssd", q("disk:10"))
    cluster.join("a")
    assert shown(cluster.allocate()) == [("a", "a0", "fpga@card:1")]
    cluster.allocator.set_smallest_unit("ssd", q("disk:5"))
    assert shown(cluster.allocate()) == [("a", "a0", "disk@ssd:5")]


def test_a_pair_comes_as_one_bundle_from_an_agent_that_reaches_the_provider():
    cluster = with_seats()
    cluster.allocator.set_reach("provider:solver", ["a2"])
    cluster.want("a", "cpus:1;seats:1", 6)
    cpus, seats = cluster.allocate()
    assert (cpus.pool_id, cpus.resources, seats.resources) == (
        "a2",
        r("cpus:2"),
        r("seats@solver:2"),
    )
    assert seats.paired_with is cpus
    assert cpus.bundle == seats.bundle != 0


def test_two_frameworks_never_hold_half_each():
    cluster = Cluster("cpus:1")
    cluster.add_external("solver", "seats@solver:1", "a0")
    for role in "ab":
        cluster.want(role, "cpus:1;seats:1", 3)
    ran = ""
    for _ in range(6):
        cluster.run()
        (task,) = cluster.tasks
        ran += task.role
        cluster.finish(task)
    assert ran == "ababab"


def test_a_seat_that_comes_free_finds_a_cpu_on_another_agent():
    cluster = with_seats(seats=1)
    for agent in ("a0", "a2"):
        cluster.want("a", "cpus:1;seats:1", agent_id=agent)
    cluster.run()
    cluster.finish(*cluster.tasks)
    cluster.run()
    assert [task.pool_id for task in cluster.tasks] == ["a2"]


def test_a_gang_does_not_count_the_same_seats_on_each_agent():
    cluster = with_seats()
    cluster.want("a", "cpus:2;seats:1", 3, gang=3)
    assert cluster.allocate() == []
    cluster.allocator.set_total("provider:solver", r("seats@solver:3"))
    assert len(cluster.allocate()) == 6


def test_single_seats_do_not_starve_a_task_that_needs_two():
    cluster = with_seats()
    cluster.want("small", "cpus:1;seats:1", 99)
    cluster.run()
    cluster.want("large", "cpus:1;seats:2")
    for task in cluster.of("small"):
        cluster.finish(task)
        cluster.run()
    assert cluster.holds("large", "seats") == 2


def test_an_external_volume_follows_its_demand_to_any_agent_that_reaches_it():
    cluster = Cluster("cpus:1", "cpus:1")
    cluster.add_external("nfs", "disk(a)[data]@nfs:10", "a1")
    cluster.want("a", "cpus:1", volumes=("data",))
    assert shown(cluster.allocate()) == [
        ("a", "a1", "cpus:1"),
        ("a", "provider:nfs", "disk(a)[data]@nfs:10"),
    ]
