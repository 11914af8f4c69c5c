"""Scheduling faults of kinds that other schedulers have shipped. Lending's are in test_burst.py."""

import pytest

from tests.master.allocator.cluster import quota
from tests.master.allocator.timeline import HOUR, MINUTE, Timeline

CPU_NODE, GPU_NODE = "cpus:64", "cpus:32;gpus:4"


@pytest.mark.parametrize("replicas", [1, 16])
def test_cpu_jobs_leave_gpu_nodes_to_gpu_jobs(replicas):
    cluster = Timeline(GPU_NODE, GPU_NODE, CPU_NODE, CPU_NODE)
    jobs = [cluster.submit("a", "cpus:4", 10 * HOUR, replicas) for _ in range(16 // replicas)]
    jobs += [cluster.submit("b", "cpus:4;gpus:1", HOUR) for _ in range(8)]
    assert {job.wait for job in jobs} == {0}


@pytest.mark.parametrize(
    ("nodes", "guarantee", "shape", "count"),
    [
        ((GPU_NODE, CPU_NODE), "cpus:16;gpus:4", "cpus:4;gpus:1", 4),
        ((GPU_NODE, GPU_NODE, CPU_NODE), "cpus:32;gpus:8", "cpus:4;gpus:1", 8),
        ((GPU_NODE, GPU_NODE), "cpus:24;gpus:8", "cpus:3;gpus:1", 8),
    ],
)
@pytest.mark.parametrize("other", [{"shape": "cpus:4"}, {"shape": "cpus:20"}, {"shape": "cpus:32"}])
def test_a_guarantees_cpus_are_kept_beside_its_gpus(nodes, guarantee, shape, count, other):
    cluster = Timeline(*nodes, roles={"ml": quota(guarantee)})
    cluster.submit("other", seconds=10 * HOUR, count=99, **other)
    assert len(cluster.submit("ml", shape, HOUR, count).starts) == count


def test_a_guarantees_gpus_are_kept_from_a_job_that_asks_for_their_node():
    cluster = Timeline(GPU_NODE, CPU_NODE, roles={"ml": quota("cpus:16;gpus:4")})
    cluster.submit("other", "cpus:4", 10 * HOUR, 8, agent_id="a0")
    assert cluster.holds("other") == 16
    assert cluster.why("other") == (
        "guarantees",
        "what is free is kept beside ml's guaranteed gpus",
    )
    assert len(cluster.submit("ml", "cpus:4;gpus:1", HOUR, 4).starts) == 4


@pytest.mark.parametrize("limited", [False, True])
@pytest.mark.parametrize("running", [7, 8])
def test_no_small_job_passes_a_large_one_of_higher_priority(running, limited):
    cluster = Timeline("gpus:8")
    for _ in range(running):
        cluster.advance(10 * MINUTE)
        cluster.submit("a", "gpus:1", 80 * MINUTE, limited=limited)
    large = cluster.submit("a", "gpus:8", HOUR, priority=100)
    small = cluster.submit("a", "gpus:1", 81 * MINUTE, 20, limited=limited)
    cluster.advance(3 * HOUR)
    assert large.wait == 80 * MINUTE
    assert min(small.starts) > large.starts[0]


@pytest.mark.parametrize("roles", ["aaaa", "abcd", "aabb", "aaab"])
@pytest.mark.parametrize("short_first", [False, True])
def test_only_what_ends_in_time_is_backfilled(roles, short_first):
    cluster = Timeline("cpus:8")
    cluster.submit(roles[0], "cpus:6", 2 * HOUR, limited=True)
    large = cluster.submit(roles[2], "cpus:8", HOUR, limited=True)
    cluster.advance(5)
    lengths = sorted([5 * MINUTE, 20 * HOUR], reverse=not short_first)
    jobs = {length: cluster.submit(roles[3], "cpus:2", length, limited=True) for length in lengths}
    cluster.advance(4 * HOUR)
    assert (jobs[5 * MINUTE].wait, large.wait) == (0, 2 * HOUR)
    assert jobs[20 * HOUR].starts == [3 * HOUR]


@pytest.mark.parametrize("limited", [False, True])
@pytest.mark.parametrize("unit", [2, HOUR])
@pytest.mark.parametrize(
    ("weight", "a", "b", "share"),
    [
        (3, ("cpus:8", 1), ("cpus:8", 1), 0.75),
        (1, ("cpus:8", 10), ("cpus:8", 1), 0.5),
        (1, ("cpus:8", 1), ("cpus:2", 1.3), 0.5),
        (3, ("cpus:8", 1), ("cpus:4", 2.7), 0.75),
        (0.25, ("cpus:8", 3), ("cpus:4", 1), 0.2),
        (1, ("cpus:5", 4), ("cpus:4", 1), 0.5),
    ],
)
def test_shares_over_time_follow_the_weights(weight, a, b, share, unit, limited):
    cluster = Timeline("cpus:8", roles={"a": quota(weight=weight)})
    for role, (shape, length) in {"a": a, "b": b}.items():
        cluster.submit(role, shape, length * unit, 10_000, limited=limited)
    cluster.advance(150 * unit)
    assert cluster.share_of("a") == pytest.approx(share, abs=0.05)


@pytest.mark.parametrize(
    ("nodes", "hours", "jobs"),
    [
        (1, 52, [("a", 1, 3, 1.3), ("b", 1, 2, 0.5), ("c", 1, 8, 0.5)]),
        (4, 200, [("a", 1, 3, 5), ("a", 1, 2, 0.5), ("b", 1, 4, 5), ("c", 2, 6, 0.2)]),
    ],
)
def test_large_short_jobs_get_their_share_beside_small_long_ones(nodes, hours, jobs):
    assert_shares_follow_weights(nodes, hours, jobs, limited=False)


def assert_shares_follow_weights(nodes, hours, jobs, limited):
    """Each job is a role, its weight, CPUs and hours, and stands for an endless queue."""
    weights = {role: weight for role, weight, _, _ in jobs}
    cluster = Timeline(*nodes * ["cpus:8"], roles={r: quota(weight=w) for r, w in weights.items()})
    for role, _, cpus, length in jobs:
        cluster.submit(role, f"cpus:{cpus}", length * HOUR, 10_000, limited=limited)
    cluster.advance(hours * HOUR)
    for role, weight in weights.items():
        assert cluster.share_of(role) == pytest.approx(weight / sum(weights.values()), abs=0.05)


def test_a_role_that_is_over_its_share_does_not_jump_the_order_by_reserving():
    jobs = [("a", 1, 6, 0.5), ("b", 1, 8, 5), ("b", 1, 1, 5)]
    assert_shares_follow_weights(1, 200, jobs, limited=True)


@pytest.mark.parametrize("limited", [False, True])
def test_subroles_share_their_parents_limit_over_time(limited):
    cluster = Timeline(*3 * ["cpus:8"], roles={"t": quota(limit="cpus:8")})
    cluster.submit("t/long", "cpus:8", 10 * HOUR, 10_000, limited=limited)
    cluster.submit("t/short", "cpus:8", HOUR, 10_000, limited=limited)
    cluster.advance(150 * HOUR)
    assert cluster.share_of("t/long") == pytest.approx(0.5, abs=0.05)


def test_a_role_earns_nothing_while_it_is_at_its_limit():
    cluster = Timeline("cpus:8", roles={"a": quota(limit="cpus:1")})
    cluster.submit("a", "cpus:1", 30, 10_000)
    cluster.submit("b", "cpus:1", 5 * MINUTE, 10_000)
    cluster.advance(30 * MINUTE - 1)
    cluster.allocator.set_roles({"a": quota()})
    cluster.advance(2)
    assert cluster.holds("b") == 4


def test_a_role_exceeds_its_weight_by_holes_that_no_other_could_use():
    roles = {"six": quota(weight=3), "three": quota(weight=3)}
    cluster = Timeline(*2 * ["cpus:8"], roles=roles)
    for role, cpus in [("six", 6), ("three", 3), ("one", 1)]:
        cluster.submit(role, f"cpus:{cpus}", HOUR, 10_000, limited=True)
    cluster.advance(40 * HOUR)
    shares = [cluster.share_of(role) for role in ("six", "three", "one")]
    assert shares == pytest.approx([3 / 8, 3 / 8, 2 / 8], abs=0.02)


def test_reservations_win_room_from_long_tasks_and_not_only_from_the_roles_own_short_ones():
    cluster = Timeline("cpus:8", "cpus:8", roles={"short": quota(weight=3)})
    for agent in ("a0", "a1"):
        for hours in (1, 2, 3, 4):
            cluster.submit("long", "cpus:1", hours * HOUR, limited=True, agent_id=agent)
    cluster.submit("short", "cpus:4", 25 * MINUTE, 10_000, limited=True)
    cluster.submit("long", "cpus:1", 4 * HOUR, 10_000, limited=True)
    cluster.advance(40 * HOUR)
    assert cluster.share_of("short") == pytest.approx(0.75, abs=0.05)


def test_a_role_that_was_idle_has_neither_earned_nor_lost():
    cluster = Timeline("cpus:8")
    cluster.submit("a", "cpus:8", HOUR, 10_000)
    cluster.advance(100 * HOUR)
    cluster.used.clear()
    late = cluster.submit("b", "cpus:8", HOUR, 10_000)
    cluster.advance(40 * HOUR)
    assert late.wait <= 2 * HOUR
    assert cluster.share_of("b") == pytest.approx(0.5, abs=0.05)


def test_owners_take_turns_within_a_role():
    cluster = Timeline("cpus:2")
    cluster.submit("team", "cpus:1", MINUTE, 40, owner="first")
    cluster.advance(10)
    second = cluster.submit("team", "cpus:1", MINUTE, owner="second")
    cluster.advance(2 * MINUTE)
    assert second.starts == [MINUTE]


@pytest.mark.parametrize("roles", ["aaaa", "abcd"])
@pytest.mark.parametrize("minutes", [1, 9, 30])
@pytest.mark.parametrize("history", ["none", "a long job", "a long limit"])
def test_holds_that_cannot_succeed_do_not_idle_the_cluster(roles, minutes, history):
    cluster = Timeline("cpus:8;mem:800")
    if history == "a long job":
        cluster.submit("earlier", "cpus:1", 10 * HOUR)
        cluster.advance(10 * HOUR)
    cluster.submit(roles[0], "cpus:1", 720 * HOUR, limited=history == "a long limit")
    cluster.submit(roles[1], "cpus:8;mem:100", HOUR)
    cluster.submit(roles[2], "cpus:8;mem:200", HOUR)
    small = []
    for _ in range(36):
        small.append(cluster.submit(roles[3], "cpus:1", minutes * MINUTE))
        cluster.advance(10 * MINUTE)
    cluster.advance(30 * MINUTE)
    assert sum(job.wait <= 30 * MINUTE for job in small) >= 0.9 * len(small)


@pytest.mark.parametrize("limited", [False, True])
def test_short_jobs_run_beside_a_gang_that_cannot_start_for_an_hour(limited):
    cluster = Timeline("cpus:8")
    cluster.submit("a", "cpus:1", HOUR, limited=limited)
    gang = cluster.submit("a", "cpus:1", HOUR, 8, gang=8)
    short = cluster.submit("a", "cpus:1", 5, 10, limited=True)
    cluster.advance(2 * HOUR)
    assert (short.starts, gang.wait) == (7 * [0] + 3 * [5], HOUR)


def test_no_number_of_unrunnable_shapes_hides_one_that_fits():
    cluster = Timeline("cpus:8")
    for number in range(300):
        cluster.want("a", f"cpus:{9 + number}")
        cluster.want("a", f"cpus:1;fpgas:{1 + number}")
    assert cluster.submit("a", "cpus:1", MINUTE).wait == 0
