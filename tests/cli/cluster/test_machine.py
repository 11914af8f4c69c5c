import itertools
import os

from prorata_cli.cluster.machine import MOST_NODES, Share, node_name
from prorata_core.resources import Kind, parse_resources
from prorata_core.settings import parse_settings


def offered(share: Share, number: int, resources: str = ""):
    settings = parse_settings({"agent": {"resources": resources}})
    return share.agent_settings(settings, node_name(number)).agent.resources


def test_a_single_node_is_left_to_its_agent(tmp_path):
    assert not offered(Share.measure(1, tmp_path), 1)


def test_nodes_divide_what_is_not_named(tmp_path):
    amounts = offered(Share.measure(2, tmp_path), 2, "mem(eng):100").scalars.to_floats()
    assert amounts["cpus"] == max(1, len(os.sched_getaffinity(0)) // 2)
    assert amounts["mem"] == 100


def test_no_two_nodes_offer_one_port(tmp_path):
    share = Share.measure(MOST_NODES, tmp_path)
    blocks = [offered(share, n)[Kind("ports")].spans[0] for n in range(2, MOST_NODES + 1)]
    for lower, upper in itertools.pairwise(sorted([*blocks, (31_000, 32_000)])):
        assert 10_000 < lower[0] < lower[1] < upper[0]


def test_ray_counts_all_that_the_agent_offers_and_gpus_go_to_the_head():
    share = Share(parse_resources("cpus:1"))
    named = parse_settings({"agent": {"resources": "cpus:1.5;cpus(eng):1;cpus{REV}:9;gpus:2"}})
    parameters = share.ray_parameters(named, "node-2")
    assert (parameters["num_cpus"], parameters["num_gpus"]) == (3, 2)
    gpus = [share.ray_parameters(parse_settings({}), node_name(n))["num_gpus"] for n in (1, 2)]
    assert gpus == [None, 0]
