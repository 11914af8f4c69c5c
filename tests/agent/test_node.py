import subprocess

import pytest

from prorata_agent.node import Node
from prorata_agent.work_directory import directory_for
from prorata_core.resources import format_resources
from prorata_core.settings import parse_settings

NODE = Node(
    resources={
        "CPU": 8.0,
        "GPU": 2.0,
        "memory": 4096.5 * 2**20,
        "seats": 1.5,
        "no such;name": 1.0,
        "object_store_memory": 1e9,
        "node:127.0.0.1": 1.0,
        "node:__internal_head__": 1.0,
        "accelerator_type:A100": 1.0,
        f"CPU_group_0_{'a' * 36}": 8.0,
        f"bundle_group_{'a' * 36}": 1000.0,
    }
)


@pytest.mark.parametrize(
    ("section", "offered", "held"),
    [
        (
            {"resources": "disk:10"},
            "cpus:8;disk:10;gpus:2;mem:4096;ports:[31000-32000];seats:1.5",
            {"CPU": 8, "GPU": 2, "memory": 4096 * 2**20, "seats": 1.5},
        ),
        (
            {"resources": "cpus:1;cpus(eng):2;mem:1GiB", "withhold": ["gpus", "disk", "ports"]},
            "cpus:1;cpus(eng):2;mem:1024;seats:1.5",
            {"CPU": 3, "memory": 2**30, "seats": 1.5},
        ),
        (
            {
                "resources": "cpus:64;gpus{REV}:1;bays:{a,b}",
                "withhold": ["mem", "disk", "ports", "seats"],
            },
            "bays:{a,b};cpus:64;gpus:2;gpus{REV}:1",
            {"CPU": 8, "GPU": 2},
        ),
    ],
    ids=["detected", "less than there is", "more than there is"],
)
def test_what_is_offered_and_what_is_held_in_ray(tmp_path, section, offered, held):
    settings = parse_settings({"agent": section}).agent
    assert format_resources(NODE.offered(settings, tmp_path)) == offered
    assert NODE.bundle(settings) == held


def test_two_live_nodes_never_share_a_directory_and_one_that_returns_finds_its_own(tmp_path):
    with subprocess.Popen(["sleep", "600"]) as raylet:
        try:
            first, second = Node(hostname="../host", pid=raylet.pid), Node(hostname="../host")
            directories = [directory_for(node, tmp_path) for node in (first, second, first)]
        finally:
            raylet.kill()
    assert directories[0] == directories[2] == tmp_path / "..-host-127.0.0.1"
    assert directories[1] == directory_for(second, tmp_path) == tmp_path / "..-host-127.0.0.1.2"
    assert directory_for(Node(hostname="../host", pid=1), tmp_path) == directories[0]
