"""Adds this version's home to tests/data/state: `python -m tests.integration.stored_state.write`.

It holds one of everything that is stored. Homes that are there already are never written again.
"""

import asyncio
import json
import shutil
from pathlib import Path

from prorata_core import __version__
from prorata_sdk import Demand, Driver, Framework
from tests.integration.conftest import Cluster

HOMES = Path(__file__).parents[2] / "data" / "state"
RESOURCES = "cpus:4;mem:2GiB;disk:4GiB"
SETTINGS = {
    "agent": {"keep_sandboxes_for": "36000d"},
    "roles": {
        "eng": {"weight": 3},
        "sales": {"guarantee": {"cpus": 2}, "bookable": True, "on_expiry": "kill"},
    },
    "providers": [
        {"name": "solver", "type": "pool", "scope": "external", "resources": {"seats": 2}},
        {"name": "shelf", "type": "directory", "scope": "external", "path": "home/shelf"}
        | {"capacity": "1GiB"},
    ],
}
COMMANDS = [
    "role set eng/ads --weight 2 --guarantee cpus:1 --limit cpus:3 --burst revocable",
    "volumes create notes --role eng --size 10MiB",
    "volumes create models --role eng --size 20MiB --provider shelf --shared",
    "book create weekly --role sales --shape cpus:1 --count 2 --duration 2h "
    "--start 2090-01-02T09:00 --time-zone Europe/Berlin --repeat weekly --times 3",
    "book create spare --role sales --shape cpus:1 --duration 1h --start 2091-01-01T00:00Z",
    "book cancel spare",
]


class Keeper(Framework):
    """Reserves a seat, and leaves before it has acknowledged the outcome."""

    def __init__(self):
        super().__init__("keeper", roles="eng", key="keeper", failover_seconds=3600)

    async def on_start(self):
        self.driver.declare(Demand("cpus:1;seats:1"))

    async def on_offers(self, offers):
        offers[0].reserve("seats:1", {"for": "nightly"})
        self.driver.withdraw()

    async def on_operation(self, update):
        self.driver.stop()
        raise RuntimeError("left for the next run")

    async def on_error(self, error):
        pass


def fill(cluster):
    for command in COMMANDS:
        cluster.ok(*command.split())
    writing = "echo a note > notes/file; echo a model > models/file; echo written; exit 3"
    volumes = ["--role", "eng", "--volume", "notes", "--volume", "models"]
    assert cluster.prorata("run", *volumes, "--", "sh", "-c", writing).returncode == 3
    (cluster.directory / "project").mkdir()
    (cluster.directory / "project" / "input").write_text("shipped\n")
    # It waits for a node that the test adds.
    waiting = "--constraint prorata.io/node=node-2 --working-dir project --env WORD=kept"
    cluster.ok("run", "--detach", *waiting.split(), "--", "sh", "-c", "cat input; echo $WORD")
    asyncio.run(Driver(Keeper(), cluster.endpoint()).run())


def of_this_machine(directory, names):
    """Credentials, logs, locks and links say nothing of the formats."""
    patterns = shutil.ignore_patterns("token*", "logs", "*.log", "*lock", "*.sock", "*-shm", "node")
    return patterns(directory, names) | {n for n in names if Path(directory, n).is_symlink()}


def main():
    target = HOMES / __version__
    assert not target.exists(), f"{target} is there already; raise the version first"
    cluster = Cluster(SETTINGS, resources=RESOURCES)
    (cluster.home.path / "shelf").mkdir(parents=True)
    with cluster:
        fill(cluster)
        agent_id = cluster.agents()["node-1"]["id"]
        cluster.ok("down")
        shutil.copytree(cluster.home.path, target / "home", ignore=of_this_machine)
    facts = {"settings": SETTINGS, "resources": RESOURCES, "agent_id": agent_id}
    (target / "facts.json").write_text(json.dumps(facts, indent=2) + "\n")


if __name__ == "__main__":
    main()
