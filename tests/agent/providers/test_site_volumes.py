"""The eight operations and persistent volumes from end to end, and their commands."""

import asyncio
import json
from pathlib import Path

import pytest

from prorata_cli.main import run
from prorata_core.errors import Conflict
from prorata_core.resources import Resources, format_resources
from prorata_core.resources.messages import resources_from_wire, resources_to_wire
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.master_pb2 import Call
from prorata_sdk import Demand, OperationState, Task
from tests.agent.providers.rig import Mine, cancel, raw_disk, until, volume
from tests.agent.providers.site import eventually


def is_volume(kind):
    return kind.volume is not None


def is_made_disk(kind):
    return kind.source and kind.source.id


@pytest.fixture
def prorata(site, capsys, monkeypatch):
    """Runs a command against the site. Returns its output or, if it is to fail, its error."""
    monkeypatch.setenv("PRORATA_HOME", str(site.root / "home"))
    monkeypatch.setenv("PRORATA_MASTER", site.master.address)

    async def prorata(line, *, fails=False, principal="admin"):
        monkeypatch.setenv("PRORATA_TOKEN", site.master.token(principal))
        code = await asyncio.to_thread(run, line.split())
        printed = capsys.readouterr()
        assert bool(code) == fails, printed
        return printed.err if fails else printed.out

    return prorata


async def test_a_framework_takes_a_volume_through_its_whole_life(site):
    await site.agent()
    framework = await site.framework(whole_offers=True)
    offer = await framework.offer(lambda kind: kind.name == "cpus")
    await framework.succeed(
        offer.reserve("disk:300"),
        offer.create_volume("db", 100),
        offer.launch(Task("echo rows > var/db/table", "cpus:1", volumes={"db": "var/db"})),
    )
    table = site.root / "a/storage/volumes/eng/db/table"

    async def whole_offer():
        """Of the volume, with the reserved disk beside it."""
        while (offer := await framework.offer(is_volume)).resources.scalars["disk"] < 1_000_000:
            offer.decline(0)
        return offer

    await framework.succeed((await whole_offer()).grow_volume("db", 150))
    assert await site.volumes() == {"db": 250}
    await framework.succeed((await whole_offer()).shrink_volume("db", 200))
    assert (await site.volumes(), table.read_text()) == ({"db": 50}, "rows\n")

    offer = await whole_offer()
    await framework.succeed(offer.destroy_volume("db"), offer.unreserve())
    assert not table.parent.exists()
    (agent,) = (await site.operator.agents()).agents
    assert agent.total_resources == agent.agent_info.resources


async def test_a_framework_makes_uses_and_destroys_a_disk(site):
    await site.agent()
    framework = await site.framework(whole_offers=True)
    pool = await framework.offer(lambda kind: kind.provider == "scratch")
    (disk,) = (await framework.succeed(pool.create_disk(100))).resources
    directory = site.root / "share/scratch/disks" / disk.source.id

    storage = await framework.offer(is_made_disk)
    machine = await framework.offer(lambda kind: kind.name == "cpus")
    machine.join(storage)
    resources = machine.take("cpus:1") + machine.resources.where(is_made_disk)
    await framework.succeed(machine.launch(Task('touch "$PRORATA_DISKS/file"', resources)))
    assert (directory / "files/file").exists()

    await framework.succeed((await framework.offer(is_made_disk)).destroy_disk(disk.source.id))
    assert not directory.exists()
    (scratch,) = [p for p in await site.operator.providers() if p.info.name == "scratch"]
    assert [r.scalar.value for r in scratch.total_resources] == [1000]


async def test_a_disk_that_cannot_be_made_fails_and_its_space_comes_back(site):
    await site.agent()
    framework = await site.framework(whole_offers=True)
    pool = await framework.offer(lambda kind: kind.provider == "scratch")
    failed = await framework.outcome(pool.create_disk(1000, "BLOCK"))
    assert (failed.state, "cannot be a BLOCK disk" in failed.message) == (
        OperationState.FAILED,
        True,
    )
    again = await framework.offer(lambda kind: kind.provider == "scratch")
    assert format_resources(again.resources) == "disk@scratch:1000"


@pytest.mark.parametrize("returns_with", ["disk:100", "disk:200"])
async def test_a_disk_is_made_once_through_restarts_unless_the_capacity_changed(site, returns_with):
    attempts = []

    async def make(disk, size_mib):
        attempts.append(disk.source.id)
        if len(attempts) == 1:
            await asyncio.Event().wait()

    await site.agent()
    serving = site.serve(Mine("disk:100", external=True, create_disk=make))
    framework = await site.framework(whole_offers=True)
    operation_id = (await framework.offer(lambda kind: kind.provider == "mine")).create_disk(10)
    await until(lambda: attempts)
    await site.master.restart()
    await cancel(serving)
    site.serve(Mine(returns_with, external=True, create_disk=make))

    outcome = await framework.outcome(operation_id)
    (provider,) = [p for p in await site.operator.providers() if p.info.name == "mine"]
    disks = resources_from_wire(provider.total_resources).where(is_made_disk)
    if returns_with == "disk:100":
        assert (outcome.succeeded, [kind.source.id for kind in disks]) == (True, [*{*attempts}])
    else:
        assert (outcome.state, disks) == (OperationState.DROPPED, Resources())
        assert "capacity has changed" in outcome.message


async def test_an_operator_has_mesoss_six_calls_on_an_external_provider(site):
    await site.agent()

    async def call(name, **fields):
        body = {"agent_id": pb.AgentID(value="provider:scratch"), **fields}
        for _ in range(2):  # as a client does whose first answer is lost
            await site.operator.execute(Call(type=name.upper(), request_id=name, **{name: body}))

    def sized(mib):
        return resources_to_wire(volume(provider="scratch", mib=mib))

    await call("reserve_resources", resources=resources_to_wire(raw_disk("scratch", 100)))
    await call("create_volumes", volumes=sized(10))
    (addition,) = resources_to_wire(raw_disk("scratch", 30))
    await call("grow_volume", volume=sized(10)[0], addition=addition)
    await call("shrink_volume", volume=sized(40)[0], subtract={"value": 15})
    assert await site.volumes() == {"data": 25}
    await (await site.framework()).output("touch data/file", volumes=["data"])

    await call("destroy_volumes", volumes=sized(25))
    await call("unreserve_resources", resources=resources_to_wire(raw_disk("scratch", 100)))
    await until(lambda: not (site.root / "share/scratch/volumes/eng/data").exists())
    (scratch,) = [p for p in await site.operator.providers() if p.info.name == "scratch"]
    assert format_resources(resources_from_wire(scratch.total_resources)) == "disk@scratch:1000"


@pytest.mark.parametrize("provider", [None, "scratch"])
async def test_a_volume_outlives_its_task_its_framework_and_restarts(site, provider):
    await site.agent()
    await site.operator.create_volume("db", "eng", 100, provider=provider)
    writer = await site.framework()
    await writer.output("echo rows > db/table", volumes=["db"])
    await site.operator.teardown(writer.driver.id)
    await site.stop_agent("a")
    await site.master.restart()
    await site.agent()
    assert await (await site.framework("eng/ads")).output("cat db/table", volumes=["db"]) == "rows"


@pytest.mark.parametrize("provider", [None, "scratch"])
async def test_frameworks_share_a_volume_and_it_is_not_destroyed_under_them(site, provider):
    await site.agent()
    await site.operator.create_volume("board", "eng", 100, shared=True, provider=provider)
    ads, build = await site.framework("eng/ads"), await site.framework("eng/build")
    waits = await ads.started("until [ -e board/go ]; do sleep 0.01; done", volumes=["board"])
    stays = await build.started("touch board/go; sleep 600", volumes=["board"])
    await ads.succeed(waits)

    assert [listed.users for listed in await site.operator.volumes()] == [1]
    with pytest.raises(Conflict, match="volume board is in use"):
        await site.operator.destroy_volume("board")
    build.driver.kill(stays)
    await build.outcome(stays)
    await site.operator.destroy_volume("board")
    assert await site.volumes() == {}


@pytest.mark.parametrize("master_settings", [{"agent": {"keep_sandboxes": 0}}])
async def test_collecting_a_sandbox_leaves_its_volume_alone(site):
    await site.agent()
    await site.operator.create_volume("db", "eng", 100)
    framework = await site.framework()
    sandbox = Path(await framework.output("echo rows > db/table; pwd", volumes=["db"]))
    await until(lambda: not sandbox.exists())
    assert await framework.output("cat db/table", volumes=["db"]) == "rows"


async def test_an_exclusive_volume_serves_one_task_at_a_time(site):
    await site.agent("a")
    await site.agent("b")
    await site.operator.create_volume("db", "eng", 100, provider="scratch")
    first, second = await site.framework(), await site.framework()
    holder = await first.started("sleep 600", volumes=["db"])
    second.driver.declare(Demand("cpus:1", volumes=["db"]))
    await first.output("true")
    assert not second.offers
    first.driver.kill(holder)
    await second.offer(is_volume)


async def test_the_commands(site, prorata):
    agent_id = await site.agent(fpga="yes")
    assert [line.split() for line in (await prorata("providers")).splitlines()[1:]] == [
        ["fpga", "pool", "local", "up", agent_id, "fpgas:1", "-"],
        ["scratch", "directory", "external", "up", "1", "disk:1000MiB", "-"],
        ["slow", "command", "local", "down", "-", "-", "-"],
        ["solver", "pool", "external", "up", "1", "seats:2", "-"],
    ]
    solver = json.loads(await prorata("providers --json"))[-1]
    assert (solver["total"], solver["agents"]) == ({"seats": 2}, [agent_id])

    assert "No volumes" in await prorata("volumes")
    for _ in range(2):
        made = await prorata("volumes create db --role eng --size 0.5GiB")
        assert made == f"Volume db has 512MiB on {agent_id}.\n"
    await prorata("volumes create db --role sales --size 10 --shared --provider scratch")
    assert [line.split() for line in (await prorata("volumes list")).splitlines()[1:]] == [
        ["db", "eng", "512MiB", "exclusive", agent_id, "idle"],
        ["db", "sales", "10MiB", "shared", "provider:scratch", "idle"],
    ]
    assert await prorata("volumes --json list") == await prorata("volumes list --json")

    await (await site.framework()).output("touch db/file", volumes=["db"])
    assert "name the role" in await prorata("volumes destroy db", fails=True)
    await prorata("volumes destroy db --role eng")
    assert not (site.root / "a/storage/volumes/eng/db").exists()
    assert [listed["role"] for listed in json.loads(await prorata("volumes --json"))] == ["sales"]


async def test_the_commands_refuse_in_one_line(site, prorata):
    await site.agent()
    await prorata("volumes create theirs --role eng/ads --size 1")
    for line, reason in [
        ("create ../x --role eng/ads --size 1", "is not a volume or disk id"),
        ("create /x --role eng/ads --size 1", "is not a volume or disk id"),
        ("create x --role eng/ads --size big", "use a size such as"),
        ("create x --role eng/ads --size 0", "needs a size"),
        ("create x --role eng/ads --size 1TiB", "ask for less"),
        ("create x --role eng/ads --size 1 --provider solver", "no provider 'solver' has disk"),
        ("create x --role sales --size 1", "may not use the role sales"),
        ("create theirs --role eng/ads --size 2", "has a different volume named theirs"),
        ("destroy theirs", "is not ads-team's"),
        ("destroy x", "no volume 'x'"),
    ]:
        (said,) = (await prorata(f"volumes {line}", fails=True, principal="ads-team")).splitlines()
        assert reason in said
    assert await site.volumes() == {"theirs": 1}


async def test_a_deletion_that_fails_is_told_and_tried_again_and_nobody_inherits(
    site, prorata, monkeypatch
):
    monkeypatch.setattr("prorata_master.protocol.state.state._LONGEST_RETRY_SECONDS", 0.2)
    await site.agent()
    create = "volumes create db --role eng/ads --size 1"
    await prorata(create, principal="ads-team")
    elsewhere, link = site.root / "elsewhere", site.root / "a/storage/volumes"
    (elsewhere / "eng,ads/db").mkdir(parents=True)
    link.symlink_to(elsewhere)

    said = await prorata("volumes destroy db", fails=True, principal="ads-team")
    assert "is a symbolic link" in said
    assert "is still being destroyed" in await prorata(create, fails=True)
    link.unlink()
    elsewhere.rename(link)

    async def has_ended():
        response = await site.operator.execute(Call(type=Call.GET_OPERATIONS))
        return not response.get_operations.operations

    await eventually(has_ended)
    assert not (link / "eng,ads/db").exists()


async def test_an_agent_may_be_named_as_prorata_agents_shows_it(site, prorata):
    first, second = await site.agent("one"), await site.agent("two")
    for name, agent_id in [("one", first), ("two", second)]:
        made = await prorata(f"volumes create {name} --role eng --size 1 --agent {name}")
        assert made == f"Volume {name} has 1MiB on {agent_id}.\n"
    assert "no volume 'one'" in await prorata("volumes destroy one --agent two", fails=True)
    await prorata("volumes destroy one --agent one")
    await prorata("volumes create far --role eng --size 1 --provider scratch")
    await prorata("volumes destroy far --agent provider:scratch")
    assert await site.volumes() == {"two": 1}


async def test_a_slow_deletion_is_waited_for_with_a_word(site, prorata, monkeypatch):
    released, notes = asyncio.Event(), []
    monkeypatch.setattr("prorata_cli.commands.volumes._QUIET_POLLS", 0)
    monkeypatch.setattr("prorata_cli.output.note", notes.append)
    await site.agent()
    site.serve(Mine("disk:10", destroy_volume=lambda _: released.wait()))
    await site.until_total("disk", 2010)
    await prorata("volumes create db --role eng --size 1 --provider mine")

    destroying = asyncio.create_task(prorata("volumes destroy db"))
    await until(lambda: notes)
    assert "Waiting for the data" in notes[0]
    assert not destroying.done()
    released.set()
    assert await destroying == "Destroyed volume db.\n"
