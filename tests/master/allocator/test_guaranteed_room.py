"""A guarantee of CPUs is kept in pieces that a task can use, and starves nobody for it."""

import random

import pytest

from tests.master.allocator.cluster import quota
from tests.master.allocator.timeline import HOUR, MINUTE, Timeline


def four_nodes(guarantee="cpus:16", node="cpus:16", **roles):
    return Timeline(*4 * [node], roles={"web": quota(guarantee), **roles})


def test_tasks_that_pack_badly_do_not_scatter_a_guarantee():
    cluster = four_nodes()
    assert len(cluster.submit("other", "cpus:6", 10 * HOUR, 20).starts) == 6
    reason = "the room that it needs is kept in one piece for web's guarantee"
    assert cluster.why("other") == ("guarantees", reason)
    assert cluster.submit("web", "cpus:16", HOUR).wait == 0


@pytest.mark.parametrize("guarantee", [1, 5, 16, 21, 40])
def test_small_tasks_still_get_all_that_is_not_guaranteed(guarantee):
    cluster = four_nodes(f"cpus:{guarantee}")
    assert len(cluster.submit("other", "cpus:1", HOUR, 99).starts) == 64 - guarantee


def test_a_guarantee_of_several_agents_keeps_each_whole_until_it_is_used():
    cluster = four_nodes("cpus:32")
    cluster.submit("other", "cpus:5", 10 * HOUR, 20)
    assert [cluster.submit("web", "cpus:16", HOUR).wait for _ in range(2)] == [0, 0]


def test_each_of_two_guarantees_has_its_piece():
    cluster = four_nodes("cpus:12", db=quota("cpus:10"))
    cluster.submit("other", "cpus:7", 10 * HOUR, 20)
    assert cluster.submit("db", "cpus:10", HOUR).wait == 0
    assert cluster.submit("web", "cpus:12", HOUR).wait == 0


def test_guaranteed_memory_is_kept_beside_the_cpus():
    cluster = four_nodes("cpus:8;mem:32", node="cpus:16;mem:64")
    assert len(cluster.submit("other", "cpus:1;mem:48", HOUR, 20).starts) == 3
    assert cluster.submit("web", "cpus:8;mem:32", HOUR).wait == 0


def test_what_the_roles_own_tasks_leave_scattered_is_gathered_as_others_end():
    cluster, draw = four_nodes(), random.Random(1)
    for _ in range(16):
        cluster.submit("web", "cpus:1", HOUR)
        for _ in range(3):
            cluster.submit("other", "cpus:1", draw.uniform(2, 3) * HOUR)
    assert len(set(cluster.agents_of("web"))) > 2
    cluster.submit("other", "cpus:1", 10 * HOUR, 99)
    cluster.advance(3 * HOUR)
    assert cluster.holds("other") == 48
    assert cluster.submit("web", "cpus:16", HOUR).wait == 0


def test_the_room_can_be_borrowed_and_is_taken_back():
    cluster = four_nodes()
    cluster.submit("other", "cpus:6", 10 * HOUR, 20)
    assert len(cluster.submit("spot", "cpus:8", 10 * HOUR, 9, revocable="only").starts) == 2
    cluster.want("web", "cpus:16")
    cluster.run(MINUTE)
    assert cluster.holds("web") == 16


@pytest.mark.parametrize(
    ("shape", "count", "more"),
    [("cpus:12", 4, {"gang": 4}), *(("cpus:12", 1, {"agent_id": f"a{n}"}) for n in range(4))],
)
def test_work_that_could_never_run_beside_the_room_may_use_it(shape, count, more):
    assert four_nodes().submit("other", shape, HOUR, count, **more).wait == 0


def test_the_only_large_agent_is_not_kept_from_a_task_that_needs_it():
    cluster = Timeline("cpus:32", *4 * ["cpus:8"], roles={"web": quota("cpus:16")})
    assert cluster.submit("other", "cpus:32", HOUR).wait == 0


def test_a_large_task_gets_room_beside_it_from_a_stream_of_small_ones():
    cluster = four_nodes()
    for minutes in range(48):
        cluster.submit("small", "cpus:1", HOUR + minutes * MINUTE)
    cluster.submit("small", "cpus:1", HOUR, 999)
    large = cluster.submit("large", "cpus:12", HOUR)
    cluster.advance(4 * HOUR)
    assert large.wait < 3 * HOUR


def test_it_strands_no_gpus():
    cluster = Timeline("cpus:32", "cpus:32;gpus:4", roles={"web": quota("cpus:16")})
    cluster.submit("other", "cpus:4", HOUR, 8)
    assert set(cluster.agents_of("other")) == {"a0"}
    assert len(cluster.submit("ml", "cpus:4;gpus:1", HOUR, 4).starts) == 4


def test_time_limits_reserve_room_for_a_large_task_beside_it():
    cluster = Timeline(*2 * ["cpus:8"], roles={"web": quota("cpus:2")})
    for agent, cpus, hours in [("a0", 4, 9), ("a1", 3, 1), ("a1", 5, 2)]:
        cluster.submit("other", f"cpus:{cpus}", hours * HOUR, limited=True, agent_id=agent)
    large = cluster.submit("large", "cpus:7", HOUR, limited=True)
    cluster.submit("other", "cpus:1", 20 * HOUR, 9, limited=True)
    cluster.advance(3 * HOUR)
    assert large.wait == 2 * HOUR


@pytest.mark.parametrize("busy", [False, True])
def test_backfill_works_where_a_guarantee_is_what_leaves_too_little(busy):
    cluster = Timeline("cpus:12", roles={"web": quota("cpus:4")})
    if busy:  # What this frees is kept for web.
        cluster.submit("web", "cpus:4", 2 * MINUTE, limited=True)
        cluster.advance(MINUTE)
    cluster.submit("a", "cpus:6", 2 * HOUR, limited=True)
    large = cluster.submit("b", "cpus:8", HOUR, limited=True)
    short = cluster.submit("c", "cpus:2", 5 * MINUTE, limited=True)
    cluster.submit("d", "cpus:2", 20 * HOUR, limited=True)
    cluster.advance(3 * HOUR)
    assert (short.wait, large.wait) == (0, 2 * HOUR)
