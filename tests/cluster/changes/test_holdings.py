import pytest

from prorata_cluster.changes import offers
from prorata_cluster.changes.holdings import Holdings
from prorata_core.errors import Conflict
from prorata_core.presenters.cluster import Agent
from prorata_core.queue_link import ADDRESS_LABEL
from prorata_core.resources import Kind, Resources, parse_resources
from prorata_core.resources.messages import resources_to_wire
from prorata_core.settings import parse_settings
from prorata_core.wire import common_pb2 as pb

NODE = {
    "NodeID": "n",
    "NodeManagerHostname": "gpu-1",
    "NodeManagerAddress": "10.0.0.1",
    "Labels": {},
    "Resources": {"CPU": 8, "GPU": 2},
}
POOL = {"name": "seats", "type": "pool", "resources": {"seats": 3}}


def check_agent(section):
    agent = Agent(
        agent_info={"hostname": "gpu-1", "id": {"value": "a"}, "node_id": "n"},
        total_resources=resources_to_wire(parse_resources("cpus:8;gpus:2;disk:100")),
        allocated_resources=resources_to_wire(parse_resources("cpus:4;gpus:1;disk:50")),
    )
    would_offer = offers.on_their_ray([agent], parse_settings({"agent": section}), [NODE])
    Holdings([agent]).check_nodes(would_offer)


@pytest.mark.parametrize(
    "section", [{}, {"resources": "cpus:4;gpus:1;disk:50"}, {"leave_for_ray": {"cpus": 4}}]
)
def test_an_agent_may_shrink_to_what_its_tasks_hold(section):
    check_agent(section)


@pytest.mark.parametrize(
    ("section", "offer"),
    [
        ({"resources": "cpus:3"}, "cpus:3"),
        ({"resources": "gpus:0"}, "gpus:0"),
        ({"resources": "disk:49"}, "disk:49"),
        ({"withhold": ["disk"]}, "disk:0"),
        ({"leave_for_ray": {"cpus": 5}}, "cpus:3"),
    ],
)
def test_and_no_further(section, offer):
    with pytest.raises(Conflict, match=f"gpu-1 would offer {offer}, and its tasks hold"):
        check_agent(section)


def check_pool(before, after):
    seats = resources_to_wire(Resources({Kind("seats", provider="seats"): 1000}))
    tasks = [pb.Task(agent_id={"value": name}, resources=seats) for name in "ab"]
    lists = (parse_settings({"providers": each}).providers for each in ([before], after))
    Holdings(tasks=tasks).check_providers(*lists)


def test_a_local_pool_is_counted_on_each_agent_and_an_external_one_on_all():
    smaller, external = {"resources": {"seats": 1}}, POOL | {"scope": "external"}
    check_pool(POOL, [POOL | smaller])
    with pytest.raises(Conflict, match="less than the seats:2"):
        check_pool(external, [external | smaller])


@pytest.mark.parametrize("after", [[], [POOL | {"nodes": {"rack": "1"}}]])
def test_a_provider_that_is_in_use_stays_where_it_is(after):
    with pytest.raises(Conflict, match="tasks use the provider seats"):
        check_pool(POOL, after)


def test_a_lease_must_outlast_the_change():
    Holdings(tasks=[pb.Task(), pb.Task(lease_seconds=60)]).check_leases()
    with pytest.raises(Conflict, match="has a lease of 30s"):
        Holdings(tasks=[pb.Task(lease_seconds=30)]).check_leases()


def test_only_a_framework_with_tasks_that_is_not_the_queue_stands_in_the_way():
    queue = pb.FrameworkInfo(id={"value": "q"}, labels={"labels": [{"key": ADDRESS_LABEL}]})
    frameworks = [queue, pb.FrameworkInfo(id={"value": "s"}, name="spark")]
    tasks = [pb.Task(framework_id={"value": name}) for name in "qs"]
    Holdings(tasks=tasks[:1], frameworks=frameworks).check_frameworks("it would move")
    with pytest.raises(Conflict, match="the framework spark could lose its tasks"):
        Holdings(tasks=tasks, frameworks=frameworks).check_frameworks("it would move")
