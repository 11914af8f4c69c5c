"""A guarantee of accelerators is kept usable: whole devices, with CPUs and memory beside them."""

import pytest

from tests.master.allocator.cluster import quota
from tests.master.allocator.timeline import HOUR, Timeline


@pytest.mark.parametrize(
    ("guarantee", "hog"), [("cpus:16", "cpus:1;mem:8"), ("mem:32", "cpus:4;mem:1")]
)
def test_what_a_guarantee_omits_is_kept_in_the_same_part_of_the_agent(guarantee, hog):
    cluster = Timeline("cpus:32;mem:64;gpus:4", roles={"ml": quota(f"{guarantee};gpus:4")})
    assert len(cluster.submit("other", hog, HOUR, 99).starts) == 4
    assert len(cluster.submit("ml", "cpus:4;mem:8;gpus:1", HOUR, 4).starts) == 4


@pytest.mark.parametrize("order", [1, -1])
def test_unlike_guarantees_can_each_be_used_on_whichever_agent_is_left(order):
    roles = {"ml": quota("cpus:16;gpus:4"), "cv": quota("cpus:24;gpus:4")}
    cluster = Timeline("cpus:64", *2 * ["cpus:32;gpus:4"], roles=roles)
    assert len(cluster.submit("other", "cpus:1", HOUR, 200).starts) == 80
    for role, cpus in [("ml", 4), ("cv", 6)][::order]:
        assert len(cluster.submit(role, f"cpus:{cpus};gpus:1", HOUR, 4).starts) == 4


def test_fractions_within_a_guarantee_leave_another_its_whole_gpus():
    cluster = Timeline("gpus:4", roles={"ml": quota("gpus:2"), "cv": quota("gpus:2")})
    assert len(cluster.submit("cv", "gpus:0.6", HOUR, 3).starts) == 2
    assert len(cluster.submit("ml", "gpus:1", HOUR, 2).starts) == 2


@pytest.mark.parametrize("guarantee", ["gpus:0.5", "gpus:1"])
def test_guarantees_that_must_share_a_gpu_do_not_wait_for_each_other(guarantee):
    cluster = Timeline("gpus:1", roles={"ml": quota(guarantee), "cv": quota(guarantee)})
    assert [cluster.submit(role, "gpus:0.5", HOUR).wait for role in ("ml", "cv")] == [0, 0]


def test_a_guarantee_that_uses_part_of_its_gpu_keeps_no_second_one():
    cluster = Timeline("gpus:2", roles={"ml": quota("gpus:1")})
    cluster.submit("ml", "gpus:0.5", HOUR)
    assert cluster.submit("other", "gpus:1", HOUR).wait == 0
    assert cluster.submit("ml", "gpus:0.5", HOUR).wait == 0


@pytest.mark.parametrize(("hog", "started"), [("cpus:1", 28), ("mem:1", 56)])
def test_a_guarantee_of_gpus_alone_keeps_a_cpu_and_its_memory_beside_each(hog, started):
    cluster = Timeline("cpus:32;mem:64;gpus:4", roles={"ml": quota("gpus:4")})
    assert len(cluster.submit("other", hog, HOUR, 99).starts) == started
    assert len(cluster.submit("ml", "cpus:1;mem:2;gpus:1", HOUR, 4).starts) == 4


def test_cpus_that_a_guarantee_omits_are_not_kept_from_a_guarantee_of_them():
    cluster = Timeline("cpus:4;gpus:4", roles={"ml": quota("gpus:4"), "web": quota("cpus:4")})
    assert len(cluster.submit("web", "cpus:1", HOUR, 4).starts) == 4
