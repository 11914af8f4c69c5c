"""Holds with no known start: how long they wait, and that none is kept for what cannot start."""

import math

import pytest

from tests.master.allocator.cluster import quota, r
from tests.master.allocator.timeline import HOUR, MINUTE, Timeline


@pytest.mark.parametrize("running", [4, 6, 7])
@pytest.mark.parametrize("hours", [1.5, 3, 20])
def test_on_a_fresh_master_a_priority_waits_for_its_own_batch(running, hours):
    cluster = Timeline("gpus:8")
    cluster.submit("a", "gpus:1", hours * HOUR, running)
    large = cluster.submit("a", "gpus:8", HOUR, priority=100)
    small = cluster.submit("a", "gpus:1", hours * HOUR, 30)
    cluster.advance((hours + 2) * HOUR)
    assert (large.wait, small.wait) == (hours * HOUR, (hours + 1) * HOUR)


def test_a_priority_holds_again_once_the_tasks_in_its_way_are_seen_to_end():
    cluster = Timeline("gpus:8")
    cluster.submit("a", "gpus:1", 3 * HOUR)
    large = cluster.submit("a", "gpus:8", HOUR, priority=100)
    cluster.submit("a", "gpus:1", 3 * HOUR, 30)
    cluster.advance(5 * HOUR)
    assert large.wait <= 3 * HOUR + 20 * MINUTE


@pytest.mark.parametrize("service", ["a", "other"])
@pytest.mark.parametrize("earlier_hours", [0, 10])
@pytest.mark.parametrize("limit", ["", "cpus:8"])
def test_priorities_beside_a_service_idle_the_cluster_briefly_and_once(
    service, earlier_hours, limit
):
    cluster = Timeline("cpus:8;mem:99", roles={"a": quota(limit=limit)})
    cluster.submit("earlier", "cpus:1", earlier_hours * HOUR)
    cluster.advance(earlier_hours * HOUR + 1)
    cluster.submit(service, "cpus:1", math.inf)
    for mem in range(1, 6):
        cluster.submit("a", f"cpus:8;mem:{mem}", HOUR, priority=1)
    small = cluster.submit("a", "cpus:1", MINUTE)
    cluster.advance(2 * HOUR)
    assert 15 * MINUTE < small.wait < 20 * MINUTE


CHANGES = {
    "an agent shrinks": lambda allocator: allocator.set_total("a1", r("cpus:2")),
    "an agent goes": lambda allocator: allocator.remove_pool("a1"),
    "a limit is set": lambda allocator: allocator.set_roles({"a": quota(limit="cpus:6")}),
    "a guarantee is given": lambda allocator: allocator.set_roles({"b": quota("cpus:2")}),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("limited", [False, True])
@pytest.mark.parametrize("waits_for", ["room", "quota"])
def test_a_hold_ends_when_its_demand_could_no_longer_start(change, limited, waits_for):
    roles = {"a": quota(limit="cpus:8")} if waits_for == "quota" else {}
    cluster = Timeline("cpus:4", "cpus:4", roles=roles)
    cluster.submit("a", "cpus:1", HOUR, limited=limited, agent_id="a0")
    cluster.submit("a", "cpus:4", HOUR, 2, gang=2, priority=1)
    small = cluster.submit("a", "cpus:1", 9 * HOUR)
    cluster.advance(5)
    assert not small.starts
    CHANGES[change](cluster.allocator)
    cluster.advance(1)
    assert small.starts == [6]


@pytest.mark.parametrize(
    ("roles", "shape"),
    [
        ({"p/a": quota(limit="cpus:4", burst_revocable=True)}, "cpus:4"),
        ({"p/a": quota("gpus:2", "cpus:4", burst_revocable=True)}, "cpus:4"),
        ({"p": quota(limit="cpus:6"), "p/b": quota("cpus:2")}, "cpus:6"),
    ],
)
def test_nothing_is_held_for_firm_work_that_quota_would_never_allow(roles, shape):
    cluster = Timeline("cpus:8;gpus:4", roles=roles)
    cluster.submit("p/a", shape, HOUR, revocable="never", priority=1)
    assert cluster.submit("p/a", "cpus:1;gpus:1", HOUR, revocable="by_role").wait == 0
