"""prorata on the test hosts, with Ray's head on h1."""

import json
import sys

from tests.hosts.network import Host, Network, until
from tests.hosts.witness import Witness

UP = ("up", "--ray-address", "auto", "--bind", "0.0.0.0")
MASTER_PORT = 5052
RAYLET = "raylet/raylet --"
PLAIN_AGENT = "-m prorata_agent.standalone"
NANNY = "-m prorata_cluster.nanny /"
SUPERVISOR = "-m prorata_agent.supervisor"

_LIVING_NODES = """
import json, ray
ray.init("auto", logging_level="ERROR", log_to_driver=False)
json.dump([node for node in ray.nodes() if node["Alive"]], open("nodes.json", "w"))
"""


class Cluster:
    def __init__(self, network: Network) -> None:
        self.network = network
        self.head, *self.workers = network.hosts

    def start(self, **variables: str) -> "Cluster":
        """As the manual says: Ray on every host, and then `up`. The head has room for all jobs."""
        self.head.start_ray("--num-cpus=16", **variables)
        for worker in self.workers:
            worker.start_ray(head=self.head, **variables)
        self.head.prorata(*UP)
        return self

    def agents(self) -> dict[str, dict]:
        return {agent["hostname"]: agent for agent in self.head.json("agents")}

    def ray_nodes(self) -> dict[str, dict]:
        """The living ones."""
        self.head.run(sys.executable, "-c", _LIVING_NODES)
        nodes = json.loads((self.head.home / "nodes.json").read_text())
        return {node["NodeManagerHostname"]: node for node in nodes}

    def fill_workers(self) -> dict[Host, list[Witness]]:
        """Start two jobs on each worker. The head stays empty, so either could start again."""
        until(lambda: self._states() == ["active"] * len(self.network.hosts), what="all agents")
        self.head.prorata("agents", "drain", self.head.name, "--let-finish")
        jobs = [Witness(self.network, f"job{n}") for n in range(2 * len(self.workers))]
        for job in jobs:
            job.submit(self.head, "--mem", "64MiB")
        places = {job: job.await_start().host for job in jobs}
        self.head.prorata("agents", "resume", self.head.name)
        return {w: [job for job in jobs if places[job] == w.name] for w in self.workers}

    def await_return(self, *hosts: Host) -> None:
        """Wait until each is one node of Ray's again, and its agent is active and an actor."""

        def have_returned() -> bool:
            if any(len(h.processes(RAYLET)) != 1 or h.processes(PLAIN_AGENT) for h in hosts):
                return False
            agents = self.agents()
            if any(agents.get(host.name, {}).get("state") != "active" for host in hosts):
                return False
            nodes = {name: node["NodeID"] for name, node in self.ray_nodes().items()}
            return all(agents[host.name]["node_id"] == nodes.get(host.name) for host in hosts)

        until(have_returned, 400, f"{hosts} have returned", every_seconds=3)

    def assert_ran_once(self, job: Witness, exit_code: int) -> None:
        """By its own word, and by the queue's."""
        assert self.head.prorata("wait", job.job_id, check=False).returncode == exit_code
        assert [attempt.exit_code for attempt in job.attempts()] == [exit_code]

    def _states(self) -> list[str]:
        return [agent["state"] for agent in self.agents().values()]
