"""Jobs run under a real cluster of release 0.1.0, and then `up` of this version is run."""

import json
from pathlib import Path

from prorata_core import __version__
from prorata_core.home import Home
from prorata_core.ray_glue import embedded, loopback
from prorata_core.ray_glue.record import ClusterRecord
from tests.integration.their_ray import OBJECT_STORE
from tests.upgrade.witness import Witness, rewrite

RESOURCES = "--resources", "cpus:2;mem:1GiB;disk:2GiB"


def versions(cluster):
    return {name: agent["version"] for name, agent in cluster.agents().items()}


def test_on_the_embedded_ray(new_cluster, first_release):
    cluster, old = (
        new_cluster({"offer_timeout": "1m"}, up=False),
        {"PYTHONPATH": str(first_release)},
    )
    cluster.ok("up", "--nodes", "2", *RESOURCES, **old)
    assert "version 0.1.0" in cluster.ok("status", **old)
    first, second = (Witness(cluster, "--cpus", "2", **old) for _ in range(2))
    waiting = cluster.ok("run", "--detach", "--cpus", "2", "echo", "late", **old).strip()

    assert "started with --resources" in cluster.refused("up")
    assert f"Upgraded from 0.1.0 to {__version__}\nprorata is up" in cluster.ok("up", *RESOURCES)
    assert versions(cluster) == {"node-1": __version__, "node-2": __version__}

    first.finish()
    cluster.until(lambda: not first.parent.alive)  # That was its supervisor.
    cluster.ok("wait", waiting)
    assert cluster.ok("logs", waiting) == "late\n"
    second.assert_untouched()
    cluster.ok("down")
    assert not second.process.alive
    assert not second.parent.alive


def test_on_their_ray_with_a_worker_that_is_upgraded_later(
    new_cluster, first_release, tmp_path, monkeypatch
):
    cluster = new_cluster({"agent": {"resources": "cpus:2;mem:1GiB"}}, up=False)
    # Each node has its own installation. Without the link, it finds this checkout.
    sites = {name: tmp_path / f"{name}-site" for name in ("head", "worker")}
    home, ray = Home(tmp_path / "ray"), ClusterRecord()
    home.path.mkdir()
    embedded.create(home, ray)
    try:
        for name, site in sites.items():
            site.symlink_to(first_release)
            monkeypatch.setenv("PYTHONPATH", str(site))
            node = embedded.StartingNode(home, ray, name)
            node.begin(OBJECT_STORE | {"num_cpus": 2})
            node.wait()
        monkeypatch.setenv("PYTHONPATH", str(sites["head"]))
        for name, value in loopback.driver_environment(Path(ray.ray_directory)).items():
            monkeypatch.setenv(name, value)
        upgrade_node_by_node(cluster, sites, ray.ray_address)
    finally:
        cluster.prorata("down")
        embedded.destroy(home, ray)


def upgrade_node_by_node(cluster, sites, address):
    cluster.ok("up", "--ray-address", address)
    assert "version 0.1.0" in cluster.ok("status")
    on = {name: ("--constraint", f"prorata.io/node={name}") for name in sites}
    jobs = [Witness(cluster, *on[name]) for name in sites]

    sites["head"].unlink()
    upgraded = cluster.prorata("up")
    assert upgraded.returncode == 0, upgraded.stderr
    assert "the agents on worker (version 0.1.0) stay as they are" in upgraded.stderr
    assert versions(cluster) == {"head": __version__, "worker": "0.1.0"}
    assert "0.1.0 on worker" in cluster.ok("status")
    assert "already up" in cluster.ok("up")

    rewrite(cluster, auth="none")
    assert f"first install {__version__} on worker" in cluster.refused("up")
    rewrite(cluster, auth=None)

    # The old agent works on, but is not given what it would ignore.
    Witness(cluster, *on["worker"]).finish()
    leased = cluster.ok("run", "--detach", "--rerun-after", "5m", *on["worker"], "true").strip()
    cluster.until(
        lambda: "cannot hold a task to a lease" in json.dumps(cluster.json("jobs", leased))
    )

    sites["worker"].unlink()
    cluster.ok("up")
    assert set(versions(cluster).values()) == {__version__}
    assert "Versions" not in cluster.ok("status")
    cluster.ok("wait", leased)
    for job in jobs:
        job.finish()
        cluster.until(lambda job=job: not job.parent.alive)
