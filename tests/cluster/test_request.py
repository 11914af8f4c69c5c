from pathlib import Path

import pytest

from prorata_cluster.request import Request
from prorata_core.home import Home
from prorata_core.ray_glue.record import ClusterRecord
from prorata_core.settings import load_settings, parse_settings

FILE = """
rerun_after: never
min_allocatable_resources: [{cpus: 1}]
store: postgresql://prorata:first@db/prorata
principals: {team: {roles: [eng], token_file: team.token}}
tls: {cert: master.pem, key: master.pem}
agent: {resources: 'cpus:4;gpus:0', leave_for_ray: {mem: 1GiB}, default_disk: 1GiB}
logs: {stream_size: 1MiB}
providers:
  - {name: seats, type: pool, resources: {seats: 2}, tokens: {seats: [a, b]}}
  - {name: scratch, type: directory, path: scratch, capacity: 1GiB}
  - {name: own, type: command, command: ./provider}
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "prorata.yaml").write_text(FILE)
    return tmp_path / "prorata.yaml"


@pytest.fixture
def record(config):
    settings, record = load_settings(config).bound_to("0.0.0.0"), ClusterRecord("head:6379")
    Request(config, settings, resources="mem:1GiB", bind="0.0.0.0").write_to(record)
    record.save(Home(config.parent))
    return ClusterRecord.load(Home(config.parent))


def changes(record, config: Path | None, **options):
    settings = load_settings(config) if config else parse_settings({})
    return Request(config, settings, **options).continuing(record).changes(record)


def test_what_is_not_said_again_stays(record, config):
    assert changes(record, config) == changes(record, None) == []
    assert changes(record, None, resources="") == ["--resources"]
    assert changes(record, None, bind="10.0.0.1") == ["bind"]


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("first@", "second@", ["store"]),
        ("1MiB", "2MiB", ["logs.stream_size"]),
        ("mem: 1GiB", "mem: 2GiB", ["agent.leave_for_ray"]),
        ("[a, b]", "[a, c]", ["providers"]),
        ("team.token", "other.token", ["principals' token files"]),
        ("rerun_after: never", "bind: 10.0.0.1", ["rerun_after", "bind"]),
        ("[eng]", "[ops]", []),
    ],
)
def test_each_change_is_named(record, config, old, new, changed):
    config.write_text(FILE.replace(old, new))
    assert changes(record, config) == changed


def test_a_renewed_certificate_is_a_change(record, config):
    config.with_name("master.pem").write_text("renewed")
    assert changes(record, config) == ["tls"]
