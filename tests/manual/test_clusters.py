"""Starting, changing and moving clusters, on one machine and on two."""

import shlex
import sys

import pytest

from tests.hosts.network import LEAN_RAY
from tests.manual.pages import blocks_in

LEAN = " ".join(LEAN_RAY)
POSTGRES = """
import pathlib, subprocess
from prorata_cluster.chaos.postgres import make_data_directory, program
make_data_directory(pathlib.Path("data").resolve(), "PASSWORD")
subprocess.check_call(program("pg_ctl", "-D", "data", "-o", "-h 0.0.0.0", "-l", "log", "start"))
"""


def start_postgres(host):
    """At db.example.com, where the password is the page's own."""
    host.run(sys.executable, "-c", POSTGRES)


def await_agents(head, count):
    head.until(f"prorata agents | grep -c active | grep {count}")


@pytest.mark.shows(
    "operations.md#running-a-cluster",
    "upgrading.md",
    "operations.md#backup-and-restore",
    "high-availability.md#moving-a-cluster-between-sqlite-and-postgresql",
)
def test_a_cluster_is_changed_restored_and_moved(alone, sections):
    (*start, down), change, restore, move = sections
    alone.write("prorata.yaml", "roles: {eng: {}}")
    alone.type_all(start)
    job = alone.submit("-- sleep 600")

    alone.run("EDITOR='cp edited.yaml'")
    alone.write("edited.yaml", "{roles: {eng: {}}, offer_timeout: 20s, agent: {kill_grace: 1s}}")
    alone.type_all(change, {"2 agents": "1 agent"})
    alone.type_all(restore)

    start_postgres(alone.host)
    alone.write("edited.yaml", "store: postgresql://prorata:PASSWORD@db.example.com/prorata")
    alone.type_all(move)
    assert not (alone.host.home / ".prorata/state/jobs.db").exists()
    alone.until(f"prorata jobs {job} | grep running")
    alone.type(down)


@pytest.mark.shows(
    "machines.md#several-machines", "machines.md#with-systemd", "unreachable.md#unreachable-nodes"
)
def test_the_units_start_a_cluster_and_a_worker_falls_silent(pair, sections):
    head, worker = pair
    [make_token], (on_head, on_worker), why = sections
    head.run("rm ~/.ray/auth_token")
    head.type(make_token)
    worker.write("~/.ray/auth_token", head.run("cat ~/.ray/auth_token"))
    head.write("/etc/prorata.yaml", "agent_timeout: 5s")
    for machine in pair:
        machine.enter_checkout()
    # The hosts have no systemd, so `start` runs each unit's command itself.
    head.type(on_head, plus=shlex.quote(f"RAY_OPTIONS=--port=6379 {LEAN}"))
    worker.type(on_worker, plus=shlex.quote(f"RAY_OPTIONS={LEAN}"))
    await_agents(head, 2)

    job = head.submit("--constraint hostname=h2 -- sleep 600")
    head.until(f"prorata exec {job} -- true")
    [agent] = [agent for agent in head.json("agents") if agent["hostname"] == "h2"]
    worker.host.cut()
    head.until("prorata agents | grep unreachable")
    head.until(f"prorata why {job} | grep unreachable")  # The queue hears of it after the master.
    head.type_all(why, {"41": job, "gpu-7": agent["name"], "gpu-7-3f9c01ab": agent["id"]})


@pytest.mark.shows("machines.md#the-nanny", "security.md#tls", "security.md#logging-in")
def test_nannies_start_a_cluster_with_tls_and_a_user_logs_in(pair, sections):
    head, worker = pair
    (on_head, on_worker), [make_certificate], (login, whoami, logout) = sections
    head.type(make_certificate)
    head.run("cp master.pem ca.pem")
    worker.write("ca.pem", head.read("ca.pem"))
    head.write("prorata.yaml", blocks_in("security.md#tls", "yaml")[0].text)
    head.leave_running(on_head, plus=LEAN)
    worker.leave_running(on_worker, plus=LEAN)
    await_agents(head, 2)

    worker.type(login, keys=head.run("prorata principal add ann --role eng 2>/dev/null"))
    assert "ann" in worker.type(whoami)
    worker.type(logout)
    worker.run("prorata whoami", exit_code=1)


@pytest.mark.shows(
    "machines.md#by-hand",
    "high-availability.md#standby-masters",
    "high-availability.md#the-masters",
)
def test_ray_is_started_by_hand_and_then_gets_standby_masters(pair, sections):
    head, worker = pair
    (on_head, on_worker, up), (*start, status), [name_masters] = sections
    head.type(on_head, plus=LEAN)
    worker.type(on_worker, plus=LEAN)
    assert "with 2 agents" in head.type(up)
    head.run("prorata down; rm -r ~/.prorata")

    start_postgres(head.host)
    head.write("prorata.yaml", blocks_in("high-availability.md", "yaml")[0].text)
    head.run("export PIP_NO_INDEX=1")
    head.type_all(start)
    head.until("prorata status | grep '(ready)'")
    leader = head.json("status")["master"]["address"].partition(":")[0]
    head.type(status, {} if leader == "node1" else {"node1": "node2", "node2": "node1"})

    worker.run("export PRORATA_HOME=~/elsewhere PRORATA_TOKEN_FILE=~/.prorata/token")
    worker.type(name_masters)
    assert len(worker.json("agents")) == 2
