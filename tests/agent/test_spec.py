import pytest

from prorata_agent.node import Node
from prorata_agent.spec import SECTIONS, AgentSpec
from prorata_core.endpoint import Endpoint
from prorata_core.errors import StorageError
from prorata_core.settings import parse_settings

TYPED = {
    "store": "postgresql://prorata:secret@db/prorata",
    "agent": {
        "resources": "cpus:1.5;gpus:0;mem:4GiB;ports:[80-90];zones:{a,b};cpus{REV}:2",
        "environment": {"THREADS": 4},
        "kill_grace": "50ms",
        "default_disk": "1.5GiB",
        "hidden_paths": "secrets",
    },
    "logs": {"stream_size": "64KiB", "keep_for": "1d"},
    "providers": [
        {"name": "seats", "type": "pool", "resources": {"seats": 2}, "tokens": {"seats": [1, "b"]}},
        {"name": "scratch", "type": "directory", "path": "s", "capacity": "5GiB"},
        {"name": "own", "type": "command", "command": "serve", "smallest_unit": "mem:0.5"},
    ],
}


def test_an_agent_without_ray_gets_what_the_actor_had_and_no_other_secret(tmp_path):
    node = Node(id="n", labels={"rack": "1"}, device_ids={"gpus": ["3"]})
    endpoint = Endpoint("a:5052,b:5052", "token", b"-----BEGIN \xff")
    saved = AgentSpec(parse_settings(TYPED, tmp_path), endpoint, node, {"HOME": "/home/x"})
    saved.save(tmp_path)

    loaded = AgentSpec.load(tmp_path)
    assert (loaded.endpoint, loaded.task_environment) == (endpoint, {"HOME": "/home/x"})
    assert (loaded.node.id, loaded.node.labels) == ("n", {"rack": "1"})
    assert loaded.node.device_ids == {"gpus": ["3"]}
    for section in SECTIONS:
        assert getattr(loaded.settings, section) == getattr(saved.settings, section)
    (file,) = tmp_path.iterdir()
    assert ":secret@" not in file.read_text()
    assert file.stat().st_mode & 0o077 == 0


def test_a_damaged_file_is_named(tmp_path):
    (tmp_path / "spec.json").write_text('{"settings": {')
    with pytest.raises(StorageError, match=r"spec\.json is damaged"):
        AgentSpec.load(tmp_path)
