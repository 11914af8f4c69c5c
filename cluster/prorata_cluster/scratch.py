"""A real cluster that leaves nothing behind, for the demo, chaos runs and tests."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from prorata_cluster import teardown
from prorata_cluster.credentials import local_endpoint, read_token
from prorata_cluster.machine import node_name, ray_parameters, with_resources
from prorata_core.endpoint import Endpoint
from prorata_core.errors import Unavailable
from prorata_core.home import Home
from prorata_core.ray_glue import embedded, loopback
from prorata_core.ray_glue.processes import ProcessId, descendants
from prorata_core.ray_glue.record import ClusterRecord
from prorata_core.settings import load_settings


class ScratchCluster:
    """Started by the real `prorata up`, in a temporary home and on free ports.

    Its nodes are named node-1, which is the head, node-2, and so on.
    """

    def __init__(
        self,
        settings: Mapping[str, Any] | None = None,
        nodes: int = 1,
        resources: str = "cpus:2;mem:2GiB;disk:4GiB",
    ) -> None:
        """`settings` are as in prorata.yaml. Relative paths in them start at `directory`."""
        self.directory = Path(tempfile.mkdtemp(prefix="prorata-scratch-"))
        self.home = Home(self.directory / "home")
        self.config = self.directory / "prorata.yaml"
        self.config.write_text(json.dumps({"http_port": 0, "grpc_port": 0, **(settings or {})}))
        self._nodes, self._resources = nodes, resources

    def __enter__(self) -> Self:
        try:
            self.up()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def up(self) -> str:
        """Start it, or start it again after `prorata down`. Returns what `up` printed."""
        sizes = ["--nodes", str(self._nodes), "--resources", self._resources]
        return self._succeed("up", "--config", str(self.config), *sizes)

    def close(self) -> None:
        """End every process and delete every file."""
        with _uninterrupted():
            if record := ClusterRecord.load(self.home):
                for name in record.nodes:
                    self.thaw_node(name)
                # Only a living agent removes its cgroups. Without any, there is no need to wait.
                cgroups = load_settings(self.config).agent.isolation != "watch"
                (teardown.take_down if cgroups else teardown.clear_away)(self.home, record)
            shutil.rmtree(self.directory, ignore_errors=True)

    @property
    def environment(self) -> dict[str, str]:
        """The variables with which a process takes this for the local cluster."""
        others = {k: v for k, v in os.environ.items() if not k.startswith("PRORATA_")}
        return others | {"PRORATA_HOME": str(self.home.path)}

    @property
    def ray_environment(self) -> dict[str, str]:
        """The variables with which `ray.init()` joins its Ray."""
        record = self.record
        address = {"RAY_ADDRESS": record.ray_address}
        return address | loopback.driver_environment(Path(record.ray_directory))

    @property
    def record(self) -> ClusterRecord:
        record = ClusterRecord.load(self.home)
        assert record, "the cluster is not up"
        return record

    def endpoint(self, principal: str | None = None) -> Endpoint:
        """The endpoint of the admin, or of a principal in the settings."""
        admin = local_endpoint(self.home)
        token = read_token(self.home.tokens / principal) if principal else admin.token
        return Endpoint(admin.address, token, admin.ca)

    def command(self, *arguments: str) -> list[str]:
        """`prorata ARGUMENTS`, to be run in `environment`."""
        return [sys.executable, "-P", "-m", "prorata_cli", *arguments]

    def prorata(self, *arguments: str, **variables: str) -> subprocess.CompletedProcess[str]:
        """Run `prorata ARGUMENTS` to its end, with `variables` added to the environment."""
        return subprocess.run(
            self.command(*arguments),
            env=self.environment | variables,
            cwd=self.directory,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )

    def json(self, *arguments: str) -> Any:
        """What `prorata ARGUMENTS --json` prints."""
        return json.loads(self._succeed(*arguments, "--json"))

    def ray(self) -> contextlib.AbstractContextManager[None]:
        """This process is a driver of its Ray for the length of the block."""
        from prorata_core.ray_glue import driver

        return driver.connected(self.record)

    def add_node(self, name: str | None = None, labels: Mapping[str, str] | None = None) -> str:
        """Returns once Ray has it. With an earlier node's name, it takes over that one's agent."""
        record = self.record
        name = name or node_name(len(record.nodes) + 1)
        if name in record.nodes:
            embedded.abandon_node(record, name)
        settings = with_resources(load_settings(self.config), self._resources)
        parameters = ray_parameters(settings, name, self._nodes)
        node = embedded.StartingNode(self.home, record, name)
        node.begin(parameters | {"labels": dict(labels or {})})
        node.wait()
        return name

    def kill_node(self, name: str) -> None:
        """SIGKILL every process on it, tasks included, as a power cut would."""
        self.freeze_node(name)
        embedded.kill_node(self.record, name)

    def kill_ray(self, name: str) -> None:
        """SIGKILL its raylet, and on the head the GCS. Its tasks are not touched."""
        for daemon in self.record.nodes[name].daemons:
            daemon.send(signal.SIGKILL)

    def freeze_node(self, name: str) -> None:
        """SIGSTOP every process on it. Ray takes it for dead after about 20 s."""
        frozen: set[ProcessId] = set()
        while running := self.processes(name) - frozen:
            for process in running:
                process.send(signal.SIGSTOP)
            frozen |= running

    def thaw_node(self, name: str) -> None:
        for process in self.processes(name):
            process.send(signal.SIGCONT)

    def drain_node(self, name: str, notice_seconds: float) -> None:
        """Have Ray drain it, as on a cloud's notice that a spot machine will end."""
        from prorata_core.ray_glue import private

        with self.ray():
            private.drain_node(self.record.nodes[name].ray_id, time.time() + notice_seconds)

    def processes(self, name: str) -> set[ProcessId]:
        """All that run on a node: Ray's daemons, actors, the supervisor, providers and tasks."""
        record = self.record
        return descendants([record.nodes[name].root, *record.adopted.get(name, ())])

    def _succeed(self, *arguments: str) -> str:
        result = self.prorata(*arguments)
        if result.returncode:
            raise Unavailable(result.stderr.strip().rpartition("error: ")[2])
        return result.stdout


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """A second Ctrl-C must not stop the cleaning up that the first began."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
