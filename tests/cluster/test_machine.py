import itertools
import os

from prorata_cluster.machine import MOST_NODES, Share, node_name, ray_parameters, with_resources
from prorata_core.resources import Kind, parse_resources
from prorata_core.settings import parse_settings

SHARE = Share.of(nodes=2, memory_bytes=8 << 30, disk_bytes=16 << 30)


def settings(resources: str = ""):
    return parse_settings({"agent": {"resources": resources}})


def offered(number: int, resources: str = ""):
    return SHARE.agent_settings(settings(resources), node_name(number)).agent.resources


def test_nodes_divide_what_is_not_named():
    assert offered(1) == parse_resources("mem:3GiB;disk:6GiB")
    assert offered(1, "mem(eng):100") == parse_resources("mem(eng):100;disk:6GiB")
    assert offered(1, "mem{REV}:100") == parse_resources("mem:3GiB;mem{REV}:100;disk:6GiB")
    half = max(1, len(os.sched_getaffinity(0)) // 2)
    assert ray_parameters(settings(), "node-2", nodes=2)["num_cpus"] == half


def test_no_two_nodes_offer_one_port():
    blocks = [offered(n)[Kind("ports")].spans[0] for n in range(2, MOST_NODES + 1)]
    for lower, upper in itertools.pairwise(sorted([*blocks, (31_000, 32_000)])):
        assert 10_000 < lower[0] < lower[1] < upper[0]


def test_ray_counts_all_that_the_agent_offers_and_gpus_go_to_the_head():
    parameters = ray_parameters(settings("cpus:1.5;cpus(eng):1;cpus{REV}:9;gpus:2"), "node-2", 2)
    assert (parameters["num_cpus"], parameters["num_gpus"]) == (3, 2)
    assert [ray_parameters(settings(), node_name(n), 2)["num_gpus"] for n in (1, 2)] == [None, 0]


def test_the_option_replaces_the_file_name_by_name_and_zero_means_none():
    agent = with_resources(settings("cpus:2;mem:0;disk:5;gpus:1"), "cpus:4;mem:9;gpus:0").agent
    assert agent.resources.where(lambda kind: kind.name != "gpus") == parse_resources(
        "cpus:4;mem:9;disk:5"
    )
    assert agent.withhold == ("gpus",)
