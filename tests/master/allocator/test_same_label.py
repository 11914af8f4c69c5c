"""Which value of a label a job takes when its tasks need not start together."""

import pytest

from tests.master.allocator.timeline import HOUR, Timeline


@pytest.mark.parametrize(
    ("count", "gang", "used"),
    [(2, 1, 1), (6, 1, 3), (6, 2, 3), (8, 1, 5), (12, 1, 5)],
)
def test_a_job_takes_the_smallest_rack_that_holds_the_most_of_it(count, gang, used):
    cluster = Timeline()
    racks = [size for size in (5, 1, 3) for _ in range(size)]
    for size in racks:
        cluster.add_agent("cpus:2", rack=f"of{size}")
    job = cluster.submit("a", "cpus:1", HOUR, count, gang=gang, same="rack", job="j")
    assert {racks[int(agent[1:])] for agent in cluster.agents_of("a")} == {used}
    assert len(job.starts) == min(count, 10)


def test_a_rack_is_judged_by_its_room_and_not_by_its_agents():
    cluster = Timeline()
    cluster.add_agent("cpus:2", rack="small")
    cluster.add_agent("cpus:8", rack="large")
    cluster.submit("a", "cpus:1", HOUR, 6, same="rack", job="j")
    assert cluster.agents_of("a") == 6 * ["a1"]


def test_why_names_the_rack_that_a_job_is_tied_to():
    cluster = Timeline()
    cluster.add_agent("cpus:3", rack="r1")
    cluster.add_agent("cpus:2", rack="r2")
    cluster.submit("a", "cpus:1", HOUR, 4, same="rack", job="j")
    assert cluster.why("a") == (
        "no_room",
        "it must join its job's other tasks in rack r1, "
        "and there the largest free agent has 0 of the 1 cpus needed",
    )
