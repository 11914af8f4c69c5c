"""Starts a cluster, has it store one of everything, and prints what the test must know of it.

It leaves the cluster running, since some records last only as long as their tasks.
"""

import asyncio
import json
import shlex
from types import SimpleNamespace

from yarl import URL

from prorata_sdk import Demand, Driver, Framework
from tests import mesos_client
from tests.integration.conftest import Cluster
from tests.ray_jobs_client import RayJobs

FOR_EVER = "36000d"
RESOURCES = "cpus:16;mem:16GiB;disk:4GiB"
SETTINGS = {
    "agent": {"keep_sandboxes_for": FOR_EVER, "executor_timeout": "1h"},
    "logs": {"keep_for": FOR_EVER},
    "roles": {
        "eng": {"weight": 3},
        "sales": {"guarantee": {"cpus": 2}, "bookable": True, "on_expiry": "kill"},
        "lab": {"guarantee": {"cpus": 1}, "bookable": True},
    },
    "principals": {"lee": {"roles": ["web"], "lead": True}},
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
LATER_COMMANDS = [
    "role set web --guarantee cpus:1 --burst revocable --min-run-time 1m --usage-half-life 7d "
    "--default-time-limit 1h --max-time-limit 2h --job-defaults mem:64",
    "principal add bob --role web",
    "principal remove bob",
    "dashboard",
    "book create brief --role lab --shape cpus:1 --duration 8s",
]
PACKAGE = "_ray_pkg_stored.zip"
NOWHERE = {"prorata.constraint": "nowhere"}
# Only a first attempt lasts. The test sees the second, which follows the power cut.
LASTING = "[ $PRORATA_ATTEMPT = 1 ] && exec sleep 600; echo again"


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


def fill_as_in_the_first_release(cluster):
    """The test asks this of every home. It makes jobs 1 and 2."""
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


def as_master(cluster):
    """In the shape that the tests' HTTP clients expect, with the admin's token."""
    port, token = URL(cluster.record.http_url).port, cluster.endpoint().token
    return SimpleNamespace(http_port=port, token=lambda _: token)


def submit(cluster, name, options, line, **variables):
    arguments = "--detach", "--name", name, *shlex.split(options), "--", "sh", "-c", line
    return cluster.ok("run", *arguments, **variables).strip()


def await_job(cluster, job, **wanted):
    cluster.until(lambda: wanted.items() <= cluster.json("jobs", job).items(), 120)


def fill_with_running_jobs(cluster):
    """One outlives its booking, one becomes firm, one has a lease, and half of a gang has ended."""
    demoted = submit(cluster, "demoted", "--booking brief", LASTING)
    firm = submit(cluster, "firm", "--role web", LASTING)
    await_job(cluster, firm, running=1)
    promoted = submit(cluster, "promoted", "--role web", LASTING)
    await_job(cluster, promoted, borrowed=1)
    cluster.ok("kill", firm)
    await_job(cluster, promoted, borrowed=0)
    await_job(cluster, demoted, borrowed=1)
    leased = submit(cluster, "leased", "--rerun-after 1h", LASTING)
    submit(cluster, "dependent", f"--after {leased}", "echo afterwards")
    gang = submit(
        cluster, "gang", "--gang --replicas 2", f"[ $PRORATA_RANK = 1 ] || {{ {LASTING}; }}"
    )
    await_job(cluster, gang, state="running", running=1)


def fill_with_files_and_plans(cluster, token):
    kept = submit(cluster, "kept", "--output out", "echo a result > out", PRORATA_TOKEN=token)
    cluster.ok("wait", kept)
    saving = (
        "cd $PRORATA_CHECKPOINT_DIR; cat step 2>&- && exit; echo 7 >step; echo saved; sleep 600"
    )
    held = submit(cluster, "held", "", saving)
    cluster.until(lambda: "saved" in cluster.ok("logs", held))
    cluster.ok("hold", held)
    cluster.ok("requeue", held)
    await_job(cluster, held, state="waiting")
    schedule = submit(cluster, "minutely", "--schedule '* * * * *' --time-zone Asia/Tokyo", "true")
    cluster.until(lambda: cluster.json("jobs", schedule)["schedule"]["runs"], 120)
    cluster.ok("hold", schedule)


async def fill_over_http(master):
    """A package and a job of Ray's client, and a Mesos framework's own executor."""
    ray = RayJobs(master, "admin")
    package = await ray.upload(PACKAGE, {"main.py": "print('uploaded')"})
    await ray.submit("true", "by-ray", runtime_env={"working_dir": package}, metadata=NOWHERE)
    async with mesos_client.Client(master) as client:
        framework = await client.subscribe(failover_timeout=3600)
        offer = await framework.offer()
        task = mesos_client.task(offer, "handed-over", "sleep 600")
        task["executor"] = {"executor_id": {"value": "own"}, "command": task.pop("command")}
        await framework.accept(offer, mesos_client.launch(task))


def fill_with_a_quarantine(cluster):
    cluster.until_agent(cluster.add_node("faulty"), "active")
    line = "case $PRORATA_AGENT_ID in faulty*) exit 127; esac; sleep 0.2"
    job = submit(
        cluster, "unlucky", "--spread prorata.io/node --max-parallel 4 --replicas 99", line
    )
    cluster.until(lambda: "not elsewhere" in str(cluster.agents()["faulty"]["quarantines"]), 120)
    cluster.ok("kill", job)


def main():
    cluster = Cluster(SETTINGS, resources=RESOURCES)
    (cluster.home.path / "shelf").mkdir(parents=True)
    cluster.up()
    fill_as_in_the_first_release(cluster)
    for command in LATER_COMMANDS:
        cluster.ok(*command.split())
    token = cluster.ok("principal", "add", "ann", "--role", "eng").strip()
    fill_with_running_jobs(cluster)
    fill_with_files_and_plans(cluster, token)
    asyncio.run(fill_over_http(as_master(cluster)))
    fill_with_a_quarantine(cluster)
    facts = {"settings": SETTINGS, "resources": RESOURCES, "token_of_ann": token}
    print(json.dumps(facts | {"agent_id": cluster.agents()["node-1"]["id"]}, indent=2))


if __name__ == "__main__":
    main()
