"""Two masters, on h1 and h2, and their PostgreSQL on h3."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from prorata_cluster.chaos import postgres
from tests.hosts.network import Host, Network, until
from tests.postgres import PASSWORD

MASTER = "-m prorata_cluster.masters.process"
QUEUE = "-m prorata_cluster.masters.queue"
UP = ("up", "--ray-address", "auto")

_DATA = "/tmp/postgres"
_AT_BOOT = """
from prorata_cluster.nanny import Nanny
from prorata_core.home import Home
Nanny.of(Home.find()).ensure_running()
"""


class Standbys:
    def __init__(self, network: Network, head: Host, **settings: object) -> None:
        """h1 leads at first. Every host is a node of the Ray whose head is `head`."""
        self.network, self.head, self.database = network, head, network[3]
        with tempfile.TemporaryDirectory() as made:
            postgres.make_data_directory(Path(made), PASSWORD)
            subprocess.run(["cp", "-a", made, f"{self.database.disk}{_DATA}"], check=True)
        self.start_postgres()
        store = f"postgresql://prorata:{PASSWORD}@h3/prorata"
        settings |= {"store": store, "masters": ["h1", "h2"]}
        (head.home / "prorata.yaml").write_text(json.dumps(settings))
        head.start_ray()
        for host in network.hosts:
            if host is not head:
                host.start_ray(head=head)
        head.prorata(*UP)

    def start_postgres(self) -> None:
        self._pg_ctl("start", "--options=-h 0.0.0.0", f"--log={_DATA}/log")

    def stop_postgres(self) -> None:
        self._pg_ctl("stop", "--mode=immediate")

    def boot(self, host: Host) -> None:
        """Its nanny starts, as it would under systemd."""
        host.boot()
        host.run(sys.executable, "-c", _AT_BOOT)

    def await_masters(self, client: Host) -> tuple[Host, Host]:
        """The leader and the standby, once there are both."""

        def both() -> tuple[Host, Host] | None:
            status = client.prorata("status", "--json", check=False)
            if (
                status.returncode
                or not (found := json.loads(status.stdout))["standbys"][0]["ready"]
            ):
                return None
            names = found["master"]["address"].partition(":")[0], found["standbys"][0]["host"]
            return tuple(self.network[int(name[1:])] for name in names)

        return until(both, 400, "there is a leader and a standby")

    def _pg_ctl(self, *arguments: str) -> None:
        self.database.run("env", "-C", "/", *postgres.program("pg_ctl", "-D", _DATA, *arguments))
