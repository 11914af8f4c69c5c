"""`up` on a running cluster. Each test is one story, because a start takes seconds."""

import json
import socket
import subprocess
import sys

import pytest
import trustme

from prorata_core import __version__
from tests.ports import spare_port
from tests.upgrade.releases import NEXT_VERSION, build_next_release
from tests.upgrade.witness import Witness, rewrite

SEATS = {"name": "seats", "type": "pool", "scope": "external", "resources": {"seats": 2}}
TLS = {"cert": "master.pem", "key": "master.pem", "ca": "ca.pem"}
FRAMEWORK = """
from prorata_sdk import Demand, Framework, Task

class Waiter(Framework):
    async def on_start(self):
        self.driver.declare(Demand("cpus:1;mem:64", count=1))

    async def on_offers(self, offers):
        offers[0].launch(Task("echo >>{0}/starts; until [ -e {0}/go ]; do sleep 0.1; done"))

    async def on_update(self, update):
        if update.ended:
            self.driver.teardown()
            print(update.succeeded)

Waiter().run()
"""


@pytest.fixture
def taken_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


def issue(cluster, authority, *hosts):
    authority.cert_pem.write_to_path(cluster.directory / "ca.pem")
    pem = authority.issue_cert(*hosts).private_key_and_cert_chain_pem
    pem.write_to_path(cluster.directory / "master.pem")


def change(cluster, *options, **settings):
    rewrite(cluster, **settings)
    return cluster.json("up", *options)["changed_settings"]


def refusal(cluster, *options, **settings):
    before = cluster.config.read_text()
    rewrite(cluster, **settings)
    result = cluster.prorata("up", *options)
    cluster.config.write_text(before)
    assert result.returncode == 1, result.stdout
    return result.stderr.splitlines()[-1]


def test_on_the_embedded_ray(new_cluster, taken_port, tmp_path):
    cluster = new_cluster({"providers": [SEATS], "auth": "none"}, nodes=2)
    job = Witness(cluster, "--constraint", "prorata.io/node=node-2", "--resource", "seats:2")
    master, authority = cluster.json("status")["master"]["pid"], trustme.CA()

    issue(cluster, authority, "elsewhere.test")
    assert "clients would refuse" in refusal(cluster, tls=TLS)
    assert "is in use" in refusal(cluster, grpc_port=taken_port)
    assert "node-2 would be removed" in refusal(cluster, "--nodes", "1")
    assert "would offer mem:32" in refusal(cluster, "--resources", "cpus:2;mem:32")
    assert "seats, which would be removed" in refusal(cluster, providers=None)
    assert "prorata backup" in refusal(cluster, store="postgresql:///prorata")
    assert "cannot move" in refusal(cluster, "--ray-address", "auto")
    assert cluster.json("status")["master"]["pid"] == master

    issue(cluster, authority, "127.0.0.1")
    port, ray = spare_port(), cluster.record.ray_directory
    agent = {"environment": {"WORD": "new"}, "isolation": "watch"}
    assert change(cluster, tls=TLS, grpc_port=port, auth="token", agent=agent) == [
        "grpc_port",
        "auth",
        "tls",
        "agent.environment",
        "agent.isolation",
    ]
    assert cluster.json("status")["master"]["address"] == f"127.0.0.1:{port}"
    assert cluster.record.ray_directory == ray
    assert cluster.ok("run", "printenv", "WORD") == "new\n"
    assert change(cluster) == []

    assert change(cluster, "--nodes", "3", "--resources", "cpus:3;mem:1GiB") == [
        "--nodes",
        "--resources",
    ]
    assert cluster.json("status")["total"]["cpus"] == 9

    # A new version needs neither the file nor the options again.
    newer = {"PYTHONPATH": str(build_next_release(tmp_path))}
    away = cluster.config.rename(cluster.directory / "away")
    upgraded = json.loads(cluster.ok("up", "--nodes", "2", "--json", **newer))
    away.rename(cluster.config)
    assert (upgraded["upgraded_from"], upgraded["changed_settings"]) == (__version__, ["--nodes"])
    assert [agent["version"] for agent in upgraded["agents"]] == [NEXT_VERSION] * 2
    assert upgraded["total"]["cpus"] == 6
    assert f"the cluster runs prorata {NEXT_VERSION}" in refusal(cluster)
    job.finish()
    cluster.until(lambda: not job.parent.alive)


def test_a_frameworks_task_runs_through_a_change_or_prevents_it(new_cluster):
    cluster = new_cluster()
    program = [sys.executable, "-c", FRAMEWORK.format(cluster.directory)]
    starts = cluster.directory / "starts"
    framework = subprocess.Popen(program, env=cluster.environment, stdout=subprocess.PIPE)
    try:
        cluster.until(starts.exists)
        assert "could lose its tasks" in refusal(cluster, grpc_port=spare_port())
        assert "could lose its tasks" in refusal(cluster, "--nodes", "2")
        assert change(cluster, fairness="mesos") == ["fairness"]
        (cluster.directory / "go").touch()
        assert framework.communicate(timeout=120)[0] == b"True\n"
    finally:
        framework.kill()
    assert starts.read_text() == "\n"


def test_with_standby_masters(new_cluster, store_url, tmp_path):
    hosts, authority = ["127.0.0.1", "127.0.0.2"], trustme.CA()
    cluster = new_cluster({"store": store_url.secret, "tls": TLS}, up=False)
    issue(cluster, authority, *hosts)
    cluster.up()
    job = Witness(cluster)

    def standbys():
        return [(each["ready"], each["version"]) for each in cluster.json("status")["standbys"]]

    assert change(cluster, masters=hosts) == ["masters"]
    cluster.until(lambda: standbys() == [(True, __version__)])

    # Only the second master finds this port taken, by when the first has moved.
    with socket.create_server((hosts[1], spare_port())) as listener:
        line = refusal(cluster, grpc_port=0, http_port=listener.getsockname()[1])
    assert "runs on with its earlier settings" in line
    cluster.until(lambda: standbys() == [(True, __version__)])

    master = cluster.json("status")["master"]["pid"]
    issue(cluster, authority, *hosts)
    assert change(cluster) == ["tls"]
    assert cluster.json("status")["master"]["pid"] != master

    newer = {"PYTHONPATH": str(build_next_release(tmp_path))}
    cluster.ok("up", **newer)
    cluster.until(lambda: standbys() == [(True, NEXT_VERSION)])
    assert cluster.json("status")["master"]["version"] == NEXT_VERSION

    rewrite(cluster, masters=None)
    assert "Changed masters" in cluster.ok("up", **newer)
    assert standbys() == []
    job.finish()
