"""prorata on someone else's Ray, which grows and shrinks with Ray's fake multi-node provider."""

import contextlib
import json

import pytest
import ray
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider

from tests.integration.their_ray import OBJECT_STORE, their_ray, workers
from tests.ports import spare_port

HEAD_ID = "f" * 51 + "00000"
RETIRE_SOON = {"autoscaler": {"retire_after": "1s"}}


@pytest.fixture
def autoscaled(tmp_path, monkeypatch):
    """Starts a head with no CPUs, and an autoscaler of this version with these node types."""
    port = spare_port()

    def start(version, **node_types):
        head_type = {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0}
        config = {
            "cluster_name": "theirs",
            "max_workers": 10,
            "idle_timeout_minutes": 0.02 if version == 1 else 0.2,
            "provider": {
                # As `fake_multinode`, version 2 would look for a file that Ray's wheel lacks.
                "type": "fake_multinode" if version == 1 else "external",
                "module": f"{FakeMultiNodeProvider.__module__}.FakeMultiNodeProvider",
                "gcs_address": f"127.0.0.1:{port}",
                "use_node_id_as_ip": True,
                "disable_node_updaters": True,
                "disable_launch_config_check": True,
            },
            "available_node_types": {"ray.head.default": head_type, **node_types},
            "head_node_type": "ray.head.default",
            "auth": {},
            "upscaling_speed": 10,
            "file_mounts": {},
            "cluster_synced_files": [],
            "initialization_commands": [],
            "setup_commands": [],
            "head_setup_commands": [],
            "worker_setup_commands": [],
            "head_start_ray_commands": [],
            "worker_start_ray_commands": [],
        }
        (tmp_path / "ray.yaml").write_text(json.dumps(config))
        monkeypatch.setenv("RAY_FAKE_CLUSTER", "1")
        monkeypatch.setenv("AUTOSCALER_UPDATE_INTERVAL_S", "1")
        monkeypatch.setenv("RAY_enable_autoscaler_v2", str(int(version == 2)))
        head = their_ray(
            tmp_path,
            num_cpus=0,
            gcs_server_port=port,
            no_monitor=False,
            autoscaling_config=str(tmp_path / "ray.yaml"),
            env_vars={
                "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID,
                "RAY_CLOUD_INSTANCE_ID": HEAD_ID,
            },
            _system_config={"enable_autoscaler_v2": version == 2},
        )
        return stack.enter_context(head)

    with contextlib.ExitStack() as stack:
        yield start


def node_type(cpus, most, **labels):
    resources = {"CPU": cpus, **OBJECT_STORE}
    return {"resources": resources, "labels": labels, "node_config": {}, "max_workers": most}


def test_v1_grows_for_allowed_demand_shrinks_after_it_and_outlives_prorata(new_cluster, autoscaled):
    @ray.remote(num_cpus=0)
    class Neighbour:
        def greet(self):
            return "hello"

    record = autoscaled(1, worker=node_type(1, 3))
    neighbour = Neighbour.remote()
    cluster = new_cluster(RETIRE_SOON | {"roles": {"eng": {"limit": {"cpus": 1}}}}, up=False)
    cluster.ok("up", "--ray-address", record.ray_address)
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


@pytest.mark.timeout(600)
def test_v2_grows_from_nothing_as_far_as_its_types_allow_and_back(
    new_cluster, autoscaled, tmp_path
):
    record = autoscaled(2, near=node_type(2, 2, zone="a"), far=node_type(2, 2, zone="b"))
    cluster = new_cluster(RETIRE_SOON, up=False)
    cluster.ok("up", "--ray-address", record.ray_address)
    started, go = tmp_path / "started", tmp_path / "go"
    started.touch()

    # No type has 5 CPUs, and zone b has room for only four of the five replicas.
    cluster.ok("run", "--detach", "--cpus", "5", "--", "true")
    script = f"echo >> {started}; until [ -e {go} ]; do sleep 0.2; done"
    options = "--detach", "--replicas", "5", "--constraint", "zone=b"
    job = cluster.ok("run", *options, "--", "sh", "-c", script).strip()
    cluster.until(lambda: len(started.read_text()) == 4, 240)
    assert [node["Labels"]["zone"] for node in workers()] == ["b", "b"]

    go.touch()
    cluster.ok("wait", job)
    cluster.until(lambda: not workers(), 180)
    assert len(ray.nodes()) == 3
