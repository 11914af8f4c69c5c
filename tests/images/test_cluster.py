"""`prorata run --image` on a real cluster."""

import sysconfig

import pytest

from tests.images.python_layer import python_layer
from tests.images.registry import busybox, layer
from tests.integration.conftest import Cluster
from tests.ordinary_user import CHECKOUT, run_again_as_ordinary_user

pytestmark = [pytest.mark.ray, pytest.mark.timeout(1800)]

SCRIPT = """
import ray
ray.init()
print(ray.get(ray.remote(lambda: open("/mark").read()).remote()), len(ray.nodes()))
"""


@pytest.fixture(scope="module")
def cluster():
    with Cluster({"principals": {"ann": {"roles": ["a"]}}}, resources="cpus:4;mem:8GiB") as made:
        yield made


def run(cluster, image, *arguments):
    token = cluster.endpoint("ann").token
    return cluster.prorata("run", "--image", image, *arguments, PRORATA_TOKEN=token)


def test_all_of_this_holds_for_an_ordinary_users_cluster():
    run_again_as_ordinary_user(__file__)


def test_a_job_runs_in_its_image_with_its_working_directory(cluster, image, tmp_path):
    (tmp_path / "main.sh").write_text("cat /app/greeting; exit 7")
    ran = run(cluster, image, "--working-dir", str(tmp_path), "--", "sh", "main.sh")
    assert (ran.returncode, ran.stdout) == (7, "hello\n"), ran.stderr


def test_what_is_wrong_with_an_image_is_told(cluster, registry, image):
    ran = run(cluster, f"{registry.address}/absent", "--replicas", "6", "--", "true")
    assert "cannot pull the image" in ran.stderr
    assert "quarantined" not in cluster.ok("agents")
    ran = run(cluster, image, "--ray", "--", "true")
    assert (ran.returncode, "with prorata, in the image" in ran.stderr) == (127, True)


def test_a_ray_job_runs_wholly_in_its_image(cluster, registry):
    sources = [package.parent for package in CHECKOUT.glob("*/prorata_*")]
    python = python_layer(sysconfig.get_path("purelib"), *sources)
    image = registry.push("ray", busybox(), python, layer({"mark": b"inside"}))
    ran = run(cluster, image, "--ray", "--replicas", "2", "--", "python", "-c", SCRIPT)
    assert (ran.returncode, ran.stdout) == (0, "inside 2\n"), ran.stderr
