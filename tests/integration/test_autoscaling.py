"""prorata on someone else's Ray, which grows and shrinks with Ray's fake multi-node provider."""

import json

import pytest
import ray

from prorata_cluster.network import with_ports
from prorata_core.home import Home
from prorata_core.ray_glue import driver, embedded, private
from prorata_core.ray_glue.record import ClusterRecord
from prorata_core.settings import Settings

HEAD_ID = "f" * 51 + "00000"


@pytest.fixture
def their_ray(tmp_path, monkeypatch):
    """A head with no CPUs and an autoscaler, to which this process is connected."""
    port = with_ports(Settings(http_port=0, grpc_port=0)).grpc_port
    worker = {"CPU": 1, "object_store_memory": 80 << 20}
    config = {
        "cluster_name": "theirs",
        "max_workers": 3,
        "idle_timeout_minutes": 0.02,
        "provider": {
            "type": "fake_multinode",
            "gcs_address": f"127.0.0.1:{port}",
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "worker": {"resources": worker, "node_config": {}, "min_workers": 0, "max_workers": 3},
        },
        "head_node_type": "ray.head.default",
        "auth": {},
        "upscaling_speed": 10,
        "file_mounts": {},
        "cluster_synced_files": [],
        "worker_setup_commands": [],
        "worker_start_ray_commands": [],
    }
    (tmp_path / "ray.yaml").write_text(json.dumps(config))
    monkeypatch.setenv("RAY_FAKE_CLUSTER", "1")
    monkeypatch.setenv("AUTOSCALER_UPDATE_INTERVAL_S", "1")
    home, record = Home(tmp_path), ClusterRecord()
    embedded.create(home, record)
    try:
        head = embedded.StartingNode(home, record, "head")
        head.begin(
            {
                "num_cpus": 0,
                "object_store_memory": 80 << 20,
                "gcs_server_port": port,
                "no_monitor": False,
                "autoscaling_config": str(tmp_path / "ray.yaml"),
                "env_vars": {"RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID},
                "_system_config": {"enable_autoscaler_v2": False},
            }
        )
        head.wait()
        with driver.connected(record):
            yield record
    finally:
        embedded.destroy(home, record)


def workers() -> list[str]:
    return [node["NodeID"] for node in ray.nodes() if node["Alive"] and not private.is_head(node)]


def test_ray_grows_for_allowed_demand_shrinks_after_it_and_outlives_prorata(their_ray, new_cluster):
    @ray.remote(num_cpus=0)
    class Neighbour:
        def greet(self):
            return "hello"

    neighbour = Neighbour.remote()
    settings = {"autoscaler": {"retire_after": "1s"}, "roles": {"eng": {"limit": {"cpus": 1}}}}
    cluster = new_cluster(settings, up=False)
    cluster.ok("up", "--ray-address", their_ray.ray_address)
    assert workers() == []

    # Three jobs wait, and the limit allows one at a time.
    result = cluster.prorata("run", "--role", "eng", "--replicas", "3", "--", "echo", "hi")
    assert result.stdout.count("hi") == 3, result.stderr
    assert len(ray.nodes()) == 2
    cluster.until(lambda: not workers())

    cluster.ok("down")
    assert ray.get(neighbour.greet.remote()) == "hello"
    assert ray.util.list_named_actors(all_namespaces=True) == []
    assert {group["state"] for group in ray.util.placement_group_table().values()} <= {"REMOVED"}
