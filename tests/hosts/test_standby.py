"""The leading master fails, and so does PostgreSQL. Tasks give the evidence, in files on /mnt."""

import itertools
import json
import signal
import threading
from contextlib import contextmanager

from tests.hosts.cluster import MASTER_PORT, PLAIN_AGENT, RAYLET, Cluster
from tests.hosts.network import HOME, until
from tests.hosts.standbys import MASTER, QUEUE, UP, Standbys
from tests.hosts.witness import Witness
from tests.postgres import PASSWORD

SMALL = ("--cpus", "0.1", "--mem", "32MiB")


def only_h3_runs_jobs(client):
    until(lambda: len(client.json("agents")) == 3, what="all agents")
    for name in ("h1", "h2"):
        client.prorata("agents", "drain", name, "--let-finish")


@contextmanager
def submitting(network, client, label):
    """Jobs arrive throughout the block. Each that is acknowledged must then run exactly once."""
    acknowledged, done = {}, threading.Event()

    def submit():
        for name in map(f"{label}{{}}".format, itertools.count()):
            script = f"echo ran >>/mnt/{name}.ran"
            result = client.prorata("run", "-d", *SMALL, "--", "sh", "-c", script, check=False)
            if not result.returncode:
                acknowledged[name] = result.stdout.strip()
            if done.wait(0.2):
                return

    def await_more():
        count = len(acknowledged)
        until(lambda: len(acknowledged) > count + 1, what="jobs are accepted")

    (thread := threading.Thread(target=submit)).start()
    try:
        await_more()
        yield
        await_more()
    finally:
        done.set()
        thread.join()
    assert len(set(acknowledged.values())) == len(acknowledged)
    for name, job_id in acknowledged.items():
        client.prorata("wait", job_id)
        assert (network.shared / f"{name}.ran").read_text() == "ran\n"


def test_the_leaders_host_loses_power_freezes_and_loses_its_database(hosts):
    network = hosts(3)
    h1, h2, h3 = network.hosts
    cluster = Standbys(network, head=h3, agent_timeout="15s")
    assert cluster.await_masters(h3) == (h1, h2)
    only_h3_runs_jobs(h3)
    # Each leader in turn must renew this lease, and accept the token that the first one gave.
    running = Witness(network, "running").submit(h3, *SMALL, "--rerun-after", "60s")
    script = "until [ -e /mnt/ask ]; do sleep 0.5; done; prorata jobs"
    asking = h3.prorata("run", "-d", *SMALL, "--", "sh", "-c", script).stdout.strip()
    running.await_start()

    # The next leader has the output of a job that has ended, and the files of one that waits.
    ended = h3.prorata("run", "-d", *SMALL, "--", "sh", "-c", "echo kept; env").stdout.strip()
    h3.prorata("wait", ended)
    h3.shell("rm -r .prorata/agents/*/output/*; mkdir project; echo shipped >project/data")
    shipping = ("--working-dir", "project", "--constraint", "hostname=h2", "--", "cat", "data")
    waiting = h3.prorata("run", "-d", *SMALL, *shipping).stdout.strip()
    with submitting(network, h3, "power"):
        h1.crash()
    assert (output := h3.prorata("logs", ended).stdout).startswith("kept\n")
    h3.prorata("agents", "resume", "h2")
    assert h3.prorata("logs", "--follow", waiting).stdout == "shipped\n"
    h3.prorata("agents", "drain", "h2", "--let-finish")
    assert "h1 is not standing by" in h3.prorata("status").stderr
    cluster.boot(h1)
    assert cluster.await_masters(h3) == (h2, h1)

    # A job that only the frozen leader still knows to be waiting is killed by the next.
    stale = Witness(network, "stale").submit(h3, *SMALL, "--constraint", "hostname=h2")
    with submitting(network, h3, "frozen"):
        frozen = [*h2.processes(MASTER), *h2.processes(QUEUE)]
        for process in frozen:
            process.send_signal(signal.SIGSTOP)
        h3.prorata("kill", stale.job_id)
        h3.prorata("agents", "resume", "h2")
        # A client that knows only the frozen one is waiting for it as it wakes.
        late = f"prorata role set late --weight 2 --master h2; touch {HOME}/answered"
        h3.spawn("bash", "-c", late)
        until(lambda: ":13BC " in h2.shell("grep ' 01 ' /proc/net/tcp*").stdout)
        for process in frozen:
            process.send_signal(signal.SIGCONT)
        assert cluster.await_masters(h3) == (h1, h2)
        h3.prorata("agents", "drain", "h2", "--let-finish")
    until((h3.home / "answered").exists)
    assert "no master answers at h2" in (h3.home / "spawned.log").read_text()
    assert "late" not in h3.prorata("roles").stdout
    assert not stale.attempts()

    ending = Witness(network, "ending").submit(h3, *SMALL)
    ending.await_start()
    with submitting(network, h3, "database"):
        cluster.stop_postgres()
        ending.finish(7)
        log = h1.home / ".prorata/logs/master.log"
        until(lambda: "no longer leading" in log.read_text())
        running.assert_first_attempt_lives()
        cluster.start_postgres()
    assert h3.prorata("wait", ending.job_id, check=False).returncode == 7

    # The leader still reaches the database, but no agent or client reaches the leader.
    leader, standby = cluster.await_masters(h3)
    leader.cut(peer=h3, port=MASTER_PORT)
    standby.cut(peer=leader, port=MASTER_PORT)
    assert cluster.await_masters(h3) == (standby, leader)
    leader.heal()
    standby.heal()

    (network.shared / "ask").touch()
    h3.prorata("wait", asking)
    until(lambda: (beats := running.attempts()[0].beats)[-1] > beats[0] + 70)
    running.finish(3)
    assert h3.prorata("wait", running.job_id, check=False).returncode == 3
    assert [len(job.attempts()) for job in (running, ending)] == [1, 1]

    assert PASSWORD not in output + h3.prorata("status", "--json").stdout
    for host in network.hosts:
        assert not host.processes(PASSWORD)
        holders = host.shell(f"grep -rlI {PASSWORD} .prorata /tmp/ray", check=False).stdout.split()
        assert all(name.endswith((".spec", "postgresql.url", "cluster.json")) for name in holders)
        assert all((host.home / name).stat().st_mode & 0o777 == 0o600 for name in holders)

    until(lambda: h1.processes("prorata_agent.supervisor") and not h1.processes(PLAIN_AGENT), 400)
    h3.prorata("down")
    assert not any(host.processes("prorata_cluster.masters") for host in network.hosts)


def test_the_leaders_host_is_also_rays_head(hosts):
    network = hosts(3)
    h1, h2, h3 = network.hosts
    cluster = Standbys(network, head=h1)
    assert cluster.await_masters(h2) == (h1, h2)
    only_h3_runs_jobs(h2)
    running = Witness(network, "running").submit(h2, *SMALL)
    running.await_start()

    # An `up` on the wrong machine is refused, and harms nothing.
    masters = [*h1.processes(MASTER), *h2.processes(MASTER)]
    settings = json.loads((h1.home / "prorata.yaml").read_text())
    (h2.home / "prorata.yaml").write_text(json.dumps(settings))
    assert "runs prorata already" in h2.prorata(*UP, check=False).stderr
    assert all(process.is_running() for process in masters)

    with submitting(network, h2, "headless"):
        h1.crash()
        until(lambda: h3.processes(PLAIN_AGENT), 400, "Ray has left the worker")
    running.assert_first_attempt_lives()

    epoch = h2.json("status")["master"]["epoch"]
    cluster.boot(h1)
    h1.start_ray()
    h1.prorata(*UP)
    Cluster(network).await_return(h3)
    assert cluster.await_masters(h1) == (h2, h1)
    assert h1.json("status")["master"]["epoch"] == epoch

    # The head is lost for good. The other master's machine takes its place, and gets a standby.
    settings["principals"] = {"ads": {"roles": ["ads"]}}
    (h1.home / "prorata.yaml").write_text(json.dumps(settings))
    h1.prorata(*UP)
    token = (h1.home / ".prorata/tokens/ads").read_text().strip()
    h1.crash()
    for host in (h2, h3):
        host.processes(RAYLET)[0].kill()
        until(lambda host=host: host.processes(PLAIN_AGENT))
    h2.start_ray()
    h3.start_ray(head=h2)
    (h2.home / "prorata.yaml").write_text(json.dumps(settings | {"masters": ["h2", "h3"]}))
    h2.prorata(*UP)
    assert set(cluster.await_masters(h2)) == {h2, h3}
    h2.prorata("jobs", PRORATA_TOKEN=token)

    # Nobody looks for a master on h1 any more, so the one that boots there must not lead.
    cluster.boot(h1)
    until(lambda: "has missed" in (h1.home / ".prorata/logs/master.log").read_text())
    running.finish(3)
    assert h2.prorata("wait", running.job_id, check=False).returncode == 3
    assert len(running.attempts()) == 1
