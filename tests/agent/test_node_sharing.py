"""What an agent offers of a node that it shares with plain Ray, or with the rest of its pod."""

from dataclasses import replace

import pytest

from prorata_agent.node import Node
from prorata_core.errors import Invalid
from prorata_core.resources import format_resources
from prorata_core.settings import parse_settings

GIB = 1 << 30
NODE = Node(resources={"CPU": 8, "GPU": 2, "memory": 32 * GIB, "object_store_memory": 8 * GIB})


def offered(node, work_dir, withhold=("disk", "ports"), **section):
    settings = parse_settings({"agent": {"withhold": list(withhold), **section}}).agent
    return format_resources(node.offered(settings, work_dir))


def test_only_what_is_held_is_offered_and_reserved_resources_give_way_last(tmp_path):
    node = replace(NODE, held={"CPU": 2.9, "memory": GIB})
    assert offered(node, tmp_path) == "cpus:2.9;mem:1024"
    assert offered(node, tmp_path, resources="cpus:4;cpus(eng):2;gpus:4") == (
        "cpus:0.9;cpus(eng):2;mem:1024"
    )


def test_what_is_left_for_ray_is_neither_offered_nor_held(tmp_path):
    leave = {"cpus": 2, "gpus": 5, "mem": "2GiB"}
    assert offered(NODE, tmp_path, leave_for_ray=leave) == "cpus:6;mem:30720"
    settings = parse_settings({"agent": {"leave_for_ray": leave}}).agent
    assert NODE.bundle(settings) == {"CPU": 6, "memory": 30 * GIB}


def test_a_pods_memory_is_offered_less_the_object_store_and_the_systems_part(tmp_path):
    assert offered(NODE.within_memory(30 * GIB), tmp_path).endswith("mem:20480")
    assert offered(NODE.within_memory(10 * GIB), tmp_path).endswith("mem:1024")
    assert offered(NODE.within_memory(100 * GIB), tmp_path).endswith("mem:32768")


def test_a_pods_disk_is_offered_only_up_to_its_limit(tmp_path, monkeypatch):
    others = "cpus", "gpus", "mem", "ports"
    monkeypatch.setenv("PRORATA_DISK_LIMIT", str(64 << 20))
    assert offered(NODE, tmp_path, others) == "disk:32"
    monkeypatch.setenv("PRORATA_DISK_LIMIT", "lots")
    with pytest.raises(Invalid, match="PRORATA_DISK_LIMIT is 'lots'"):
        offered(NODE, tmp_path, others)
