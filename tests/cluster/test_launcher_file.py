"""cluster.yaml, as Ray's launcher reads it."""

from pathlib import Path

import pytest
from jsonschema import ValidationError
from ray.autoscaler._private.util import prepare_config, validate_config
from ruamel.yaml import YAML

ROOT = Path(__file__).parents[2]


@pytest.fixture
def config():
    return prepare_config(YAML(typ="safe").load(ROOT / "cluster.yaml"))


def test_it_fits_rays_schema(config):
    validate_config(config)
    with pytest.raises(ValidationError):
        validate_config(config | {"roles": {}})


def test_it_starts_prorata_and_stops_nobodys_ray(config):
    head, worker = config["head_start_ray_commands"], config["worker_start_ray_commands"]
    assert "prorata up --ray-address" in head[-1]
    assert not any("ray stop" in command for command in [*head, *worker])
