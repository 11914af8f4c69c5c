"""The commands of cluster.yaml, and so those of the systemd units, run as they are written.

They run as an ordinary user, as the units do.
"""

import json
import sys

from ruamel.yaml import YAML

from tests.hosts.cluster import RAYLET, Cluster
from tests.hosts.network import LEAN_RAY, ROOT, until
from tests.hosts.witness import Witness

LAUNCHER_FILE = YAML(typ="safe").load(ROOT / "cluster.yaml")
LEAN = " ".join(LEAN_RAY)


def test_installing_a_unit_exempts_it_from_restarts_after_system_updates(hosts):
    host = hosts(1)[1]
    host.shell("mkdir -p /run/systemd/system bin; ln -s /bin/echo bin/systemctl")
    started = host.shell(f"PATH=~/bin:$PATH {ROOT}/systemd/start worker RAY_HEAD=h1:6379")
    assert "enable --now prorata-worker.service" in started.stdout
    # needrestart evaluates its settings as Perl, and matches each unit against the patterns.
    verdicts = """
    do "/etc/needrestart/conf.d/prorata.conf";
    while (($pattern, $restart) = each %{$nrconf{override_rc}}) {
        print "$_ $restart\\n" for grep /$pattern/, @ARGV;
    }"""
    units = "prorata-worker.service", "cron.service"
    assert host.run("perl", "-e", verdicts, *units).stdout == "prorata-worker.service 0\n"


def test_the_machines_come_back_from_any_fault_with_no_operator(hosts):
    cluster = Cluster(hosts(2))
    head, (worker,) = cluster.head, cluster.workers
    for host in (head, worker):
        host.drop_root()
        host.shell(f"mkdir prorata; ln -s {ROOT} prorata/source; ln -s {sys.prefix} prorata/venv")

    def start_head():
        options = f"RAY_OPTIONS=--port=6379 --include-dashboard=false --no-monitor {LEAN}"
        head.run(ROOT / "systemd/start", "head", f"PRORATA_CONFIG={ROOT}/prorata.yaml", options)
        until(lambda: not head.prorata("agents", check=False).returncode, 400, every_seconds=2)

    def start_worker():
        for command in LAUNCHER_FILE["worker_start_ray_commands"]:
            worker.shell(command, RAY_HEAD_IP=head.ip)

    def epoch():
        """It is 0 while no master answers."""
        status = head.prorata("status", "--json", check=False)
        return 0 if status.returncode else json.loads(status.stdout)["master"]["epoch"]

    # The worker is first, and a second launch starts nothing more.
    start_worker()
    start_head()
    start_worker()
    cluster.await_return(head, worker)
    head.prorata("agents", "drain", head.name, "--let-finish")
    job = Witness(cluster.network, "job").submit(head)
    job.await_start()

    # The head's raylet dies and leaves its GCS behind. Ray and prorata start again there.
    first_epoch = until(epoch)
    head.processes(RAYLET)[0].kill()
    worker.processes("prorata nanny --")[-1].kill()
    until(lambda: epoch() > first_epoch, 400, every_seconds=2)
    cluster.await_return(worker)
    job.assert_first_attempt_lives()

    # At boot, systemd would run the same command. The job is known to have died with the worker.
    worker.crash()
    worker.boot()
    start_worker()
    cluster.await_return(worker)
    until(lambda: len(job.attempts()) == 2)
    assert not job.overlaps()
