"""External providers on a real cluster of several nodes."""

import asyncio
import contextlib
import signal
from itertools import accumulate
from pathlib import Path

import psutil
import pytest

from prorata_core.errors import Invalid
from prorata_core.resources import format_resources
from prorata_sdk import Demand, Operator, Task
from prorata_sdk.jobs import JobClient
from tests.agent.providers.rig import Mine, until
from tests.agent.providers.site import Site, is_seat
from tests.integration.conftest import Cluster

EXAMPLE = Path(__file__).parents[2] / "examples/api_key_provider.py"
EXTERNAL = {"scope": "external"}
SETTINGS = {
    "allocation_interval": "50ms",
    "min_allocatable_resources": ["cpus:1;mem:32"],
    "providers": [
        {"name": "solver", "type": "pool", "resources": {"seats": 1}, **EXTERNAL},
        {"name": "scratch", "type": "directory", "path": "share", "capacity": "1GiB", **EXTERNAL},
        {"name": "keys", "type": "command", "command": ["python", str(EXAMPLE), "keys.txt"]},
        # Only for its timeout: a test starts the provider itself.
        {"name": "slow", "type": "command", "command": "sleep 600", "timeout": "1s"},
    ],
}


@pytest.fixture(scope="module")
def own():
    """Two nodes of 2 CPUs, on which things may be killed. Its actors run on uvloop."""
    cluster = Cluster(SETTINGS, nodes=2)
    (cluster.directory / "keys.txt").write_text("first\nsecond\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USE_UVLOOP", "1")
        with cluster:
            yield cluster


@pytest.fixture
async def site(own):
    async with Operator(own.endpoint()) as operator:
        site = Site(None, operator, own.home.agents)
        yield site
        await site.close()
        for framework in (await operator.frameworks()).frameworks:
            if framework.framework_info.name == "Steered":
                await operator.teardown(framework.framework_info.id.value)


async def test_six_jobs_take_turns_on_two_seats_that_three_agents_report(cluster, tmp_path):
    (solver,) = [p for p in cluster.json("providers") if p["name"] == "solver"]
    assert (len(solver["agents"]), solver["total"]) == (3, {"solver_seats": 2})
    assert cluster.json("status")["total"]["solver_seats"] == 2

    # mkdir fails if another job holds the seat. None ends until two have run at once.
    script = f"""
        set -e; cd '{tmp_path}'
        mkdir seat-$PRORATA_UNITS_SOLVER_SEATS; echo 1 >> log
        until [ -e go ]; do sleep 0.02; done
        echo -1 >> log; rmdir seat-$PRORATA_UNITS_SOLVER_SEATS
    """
    async with JobClient(cluster.endpoint()) as queue:
        jobs = [
            await queue.submit(["sh", "-c", script], resources="cpus:1;mem:32;solver_seats:1")
            for _ in range(6)
        ]
        await until(lambda: {path.name for path in tmp_path.glob("seat-*")} == {"seat-0", "seat-1"})
        (tmp_path / "go").touch()
        assert [(await queue.wait(job.id)).exit_code for job in jobs] == [0] * 6
    running = list(accumulate(map(int, (tmp_path / "log").read_text().split())))
    assert (len(running), max(running)) == (12, 2)


async def test_seats_are_offered_with_no_cpu_despite_the_operators_minimum(site):
    framework = await site.framework(whole_offers=True)
    offer = await framework.offer(is_seat)
    assert format_resources(offer.resources) == "seats@solver:1"


async def test_two_frameworks_never_hold_half_each_of_a_seat_and_a_cpu(site):
    rivals = [await site.framework(role) for role in ("eng", "sales")]
    for rival in rivals:
        rival.driver.declare(Demand("cpus:2;mem:32;seats:1", count=3))
    for _ in range(6):
        (rival,) = await until(lambda: [rival for rival in rivals if rival.offers])
        offer = await rival.offer()
        assert format_resources(offer.resources) == "cpus:2;mem:32;seats@solver:1"
        await rival.succeed(offer.launch(Task("true")))


async def test_a_task_outlives_its_provider_and_is_counted_when_that_returns(site, own):
    worker = await site.framework()
    running = await worker.started("sleep 600", "cpus:1;mem:32;api_keys:1")
    watcher = await site.framework("sales", whole_offers=True)
    offered = await watcher.offer(lambda kind: kind.name == "api_keys")

    # Without their file, the instances that replace these have nothing to report.
    hidden = (own.directory / "keys.txt").rename(own.directory / "hidden")
    for process in own.processes("node-1") | own.processes("node-2"):
        with contextlib.suppress(psutil.NoSuchProcess):
            if psutil.Process(process.pid).cmdline()[:2] == ["python", str(EXAMPLE)]:
                process.send(signal.SIGKILL)
    await site.until_total("api_keys", 0)
    await until(lambda: offered in watcher.rescinded)
    watcher.driver.teardown()
    hidden.rename(own.directory / "keys.txt")

    assert await worker.output("echo $API_KEYS", "cpus:1;mem:32;api_keys:1") == "second"
    assert (await site.total("api_keys"), list(worker.driver.tasks)) == (2, [running])


async def test_a_publish_that_fails_or_hangs_fails_its_task_and_the_agent_goes_on(site, own):
    async def refuse(grant):
        raise ValueError("the lock server is full")

    agents = [path.name for path in own.home.agents.iterdir()]
    # Only the one that hangs has a short timeout, which a refusal could miss on a busy machine.
    full = Mine("latches:1", name="full", external=True, publish=refuse)
    slow = Mine("locks:1", name="slow", external=True, publish=lambda _: asyncio.Event().wait())
    framework = await site.framework()
    for provider, reason in [
        (full, "provider full could not publish: ValueError: the lock server is full"),
        (slow, "provider slow did not publish within 1s"),
    ]:
        site.serve(provider, *agents)
        shape = f"cpus:1;mem:32;{provider.has}"
        failed = await framework.outcome(await framework.start("true", shape))
        assert (failed.state.name, reason in failed.message) == ("FAILED", True), failed
    assert await framework.output("echo on", "cpus:1;mem:32", agent_id=failed.agent_id) == "on"


async def test_no_volume_leads_out_of_its_root(site, own, tmp_path):
    for volume_id in ("..", "../up", str(tmp_path)):
        with pytest.raises(Invalid, match="is not a volume or disk id"):
            await site.operator.create_volume(volume_id, "sales", 1, provider="scratch")

    (tmp_path / "precious").touch()
    await site.operator.create_volume("trap", "sales", 1, provider="scratch")
    framework = await site.framework("sales")
    await framework.output(f"ln -s '{tmp_path}' trap/link", "cpus:1;mem:32", volumes=["trap"])
    directory = own.directory / "share/scratch/volumes/sales/trap"
    aside = directory.rename(own.directory / "aside")
    directory.symlink_to(tmp_path)
    task_id = await framework.start("rm trap/precious", "cpus:1;mem:32", volumes=["trap"])
    assert "is a symbolic link" in (await framework.outcome(task_id)).message

    directory.unlink()
    aside.rename(directory)
    await site.operator.destroy_volume("trap")
    await until(lambda: not directory.exists())
    assert (tmp_path / "precious").exists()


def test_data_and_providers_outlive_a_killed_node(own):
    """The last in this module, since it leaves one node."""
    own.ok("volumes", "create", "data", "--role=eng", "--size=10MiB", "--provider=scratch")
    run = ("run", "--role=eng", "--volume=data:in/here", "--resource=api_keys:2")

    # The writer is still running, and holds the volume and the keys, when its node dies.
    write = 'echo "$PRORATA_AGENT_ID" > in/here/file; sleep 600'
    own.ok(*run, "--detach", "--constraint=prorata.io/node=node-2", "--", "sh", "-c", write)
    written = own.directory / "share/scratch/volumes/eng/data/file"
    own.until(lambda: written.exists() and written.read_text())
    assert "is in use" in own.refused("volumes", "destroy", "data")
    own.kill_node("node-2")
    own.until(lambda: own.agents()["node-2"]["state"] != "active")
    own.ok("agents", "gone", "node-2")

    output = own.ok(*run, "--", "sh", "-c", "cat in/here/file; echo $PRORATA_AGENT_ID $API_KEYS")
    agents = own.agents()
    assert output.split() == [agents["node-2"]["id"], agents["node-1"]["id"], "first,second"]
    (scratch,) = [provider for provider in own.json("providers") if provider["name"] == "scratch"]
    assert (scratch["agents"], scratch["total"]) == ([agents["node-1"]["id"]], {"disk": 1024})
    own.ok("volumes", "destroy", "data")
    assert not written.parent.exists()
