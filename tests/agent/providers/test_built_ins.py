"""`pool` and `directory`."""

import asyncio

import pytest

from prorata_agent.providers import directory
from prorata_agent.providers.file_threads import FileThreads
from prorata_agent.providers.roster import Roster
from prorata_core.errors import Conflict, Unavailable
from prorata_core.provider_link import STORAGE_POOL
from prorata_core.resources import DiskSource, parse_resources
from prorata_core.resources.messages import quantities_from_wire, resources_from_wire
from prorata_core.settings import parse_settings
from prorata_core.wire import common_pb2 as pb
from tests.agent.providers.rig import (
    Source,
    capacities,
    create_disk,
    destroy,
    destroy_disk,
    raw_disk,
    until,
    volume,
)

SOLVER = {"name": "solver", "type": "pool", "scope": "external", "resources": {"solver-seats": 3}}
LOCAL = {"name": "scratch", "type": "directory", "path": "share", "capacity": "1GiB"}
SCRATCH = LOCAL | {"scope": "external"}


async def hold(rig, hub, **numbers):
    resources = parse_resources(";".join(f"solver-seats@{name}:1" for name in numbers))
    units = [pb.Units(provider=p, resource="solver-seats", numbers=n) for p, n in numbers.items()]
    return (await hub.publish(resources, units, rig.sandbox())).environment


async def test_both_have_reported_when_the_hub_has_started(rig):
    hub = await rig.hub(SOLVER, LOCAL | {"smallest_unit": {"disk": "64MiB"}})
    scratch, solver = hub.providers
    assert capacities(hub) == ["disk@scratch:1024", "solver-seats@solver:3"]
    assert rig.changes[-1] == hub.providers
    assert (solver.info.external, solver.info.numbered, solver.info.type) == (True, True, "pool")
    assert (scratch.info.external, scratch.info.numbered) == (False, False)
    assert str(quantities_from_wire(scratch.info.smallest_unit)) == "disk:64"
    assert [kind.source for kind in resources_from_wire(scratch.resources)] == [STORAGE_POOL]


async def test_agents_agree_on_a_version_unless_the_capacity_differs(rig):
    one, other = await rig.hub(SOLVER), await rig.hub(SOLVER, agent="b")
    larger = await rig.hub(SOLVER | {"resources": {"solver-seats": 4}}, agent="c")
    assert one.providers == other.providers
    assert larger.providers[0].version != one.providers[0].version


@pytest.mark.parametrize(
    ("labels", "runs"),
    [({"zone": "b", "nfs": "true"}, True), ({"zone": "c", "nfs": "true"}, False), ({}, False)],
)
async def test_a_provider_runs_only_on_the_nodes_that_reach_it(rig, labels, runs):
    hub = await rig.hub(SOLVER | {"nodes": {"zone": ["a", "b"], "nfs": True}}, labels=labels)
    assert bool(hub.providers) == runs


async def test_a_task_is_told_its_tokens_by_number_or_by_name(rig):
    named = SOLVER | {"name": "named", "tokens": {"solver-seats": ["x", "y", "z"]}}
    hub = await rig.hub(SOLVER, named)
    assert await hold(rig, hub, solver=[0, 2]) == {"PRORATA_UNITS_SOLVER_SEATS": "0,2"}
    assert await hold(rig, hub, named=[1]) == {"PRORATA_UNITS_SOLVER_SEATS": "y"}
    assert await hold(rig, hub, named=[2], solver=[1]) == {"PRORATA_UNITS_SOLVER_SEATS": "z,1"}
    with pytest.raises(Conflict, match="provider named could not publish: this agent knows of no"):
        await hold(rig, hub, named=[3])


async def test_a_provider_that_is_not_here_fails_the_task_at_once(rig):
    with pytest.raises(Unavailable, match="provider solver could not publish: it is not running"):
        await hold(rig, await rig.hub(), solver=[0])


@pytest.mark.parametrize(("settings", "seen"), [(SCRATCH, True), (LOCAL, False)])
async def test_another_agent_sees_the_files_only_of_an_external_directory(rig, settings, seen):
    one, other = await rig.hub(settings), await rig.hub(settings, agent="b")
    (await rig.publish(one, volume(provider="scratch")) / "data/file").touch()
    assert (await rig.publish(other, volume(provider="scratch")) / "data/file").exists() == seen


@pytest.mark.parametrize("target", ["MOUNT", "PATH"])
async def test_the_life_of_a_disk_with_each_operation_sent_through_two_agents(rig, target):
    one, other = await rig.hub(SCRATCH), await rig.hub(SCRATCH, agent="b")
    disks = rig.root / "share/scratch/disks"
    order = create_disk(raw_disk("scratch"), Source.Type.Value(target))
    made = await one.apply(order)
    assert made.state == pb.OPERATION_FINISHED
    assert await other.apply(order) == made
    disk, source = (
        resources_from_wire(made.converted_resources),
        DiskSource(target, order.uuid.hex()),
    )
    assert [kind.source for kind in disk] == [source]
    assert disk.relabel(lambda k: k._replace(source=STORAGE_POOL, size=0)) == raw_disk("scratch")
    assert [path.name for path in disks.iterdir()] == [source.id]

    sandbox = rig.sandbox()
    published = await one.publish(disk, [], sandbox)
    assert published.environment == {"PRORATA_DISKS": source.id}
    (sandbox / source.id / "file").write_text("on the disk")
    assert (await rig.publish(other, disk) / source.id / "file").read_text() == "on the disk"
    on_it = await rig.publish(other, volume(provider="scratch", source=source))
    assert (on_it / "data").resolve().is_relative_to(disks / source.id)

    order = destroy_disk(disk)
    for hub in (one, other):
        status = await hub.apply(order)
        assert resources_from_wire(status.converted_resources) == raw_disk("scratch")
    assert not list(disks.iterdir())


async def test_what_a_built_in_cannot_do_fails_with_the_reason(rig):
    hub = await rig.hub(SOLVER, SCRATCH)
    for order, reason in [
        (create_disk(raw_disk("scratch"), Source.BLOCK), "cannot be a BLOCK disk"),
        (create_disk(raw_disk("solver")), "a pool has no disks"),
        (destroy_disk(raw_disk("scratch")), "is not a made disk"),
        (destroy(raw_disk("scratch")), "is not a volume"),
    ]:
        status = await hub.apply(order)
        assert status.state == pb.OPERATION_FAILED
        assert reason in status.message


async def test_an_operation_on_an_outdated_version_is_dropped(rig):
    hub = await rig.hub(SCRATCH)
    stale, fresh = create_disk(raw_disk("scratch")), create_disk(raw_disk("scratch"))
    stale.version, fresh.version = b"earlier", hub.providers[0].version
    status = await hub.apply(stale)
    assert status.state == pb.OPERATION_DROPPED
    assert "provider scratch: its capacity has changed" in status.message
    assert not (rig.root / "share/scratch/disks").exists()
    assert (await hub.apply(fresh)).state == pb.OPERATION_FINISHED


async def test_a_directory_is_withdrawn_while_its_filesystem_is_away(rig, monkeypatch):
    monkeypatch.setattr(directory, "_CHECK_INTERVAL_SECONDS", 0.01)
    hub = await rig.hub(SCRATCH | {"timeout": "50ms"})
    before = hub.providers

    (rig.root / "share").rename(rig.root / "unmounted")
    await until(lambda: rig.changes[-1] == [])
    assert (await hub.apply(destroy(volume(provider="scratch")))).state == pb.OPERATION_DROPPED
    assert not (rig.root / "share").exists()

    (rig.root / "unmounted").rename(rig.root / "share")
    await until(lambda: rig.changes[-1] == before)


async def test_a_path_that_cannot_be_made_does_not_stop_the_agent(rig, caplog):
    (rig.root / "share").touch()
    assert capacities(await rig.hub(SCRATCH, SOLVER)) == ["solver-seats@solver:3"]
    assert "provider scratch is not offered: [Errno 20] Not a directory" in caplog.text


@pytest.mark.parametrize("turns", range(4))
async def test_a_check_can_be_cancelled_at_any_turn(tmp_path, monkeypatch, turns):
    """A lost cancellation would keep the agent from stopping."""

    async def at_once(threads, work):
        await asyncio.sleep(0)

    monkeypatch.setattr(FileThreads, "run", at_once)
    (settings,) = parse_settings({"providers": [SCRATCH]}, tmp_path).providers
    check = asyncio.create_task(directory.Directory(settings, "a", Roster(print)).check())
    for _ in range(turns):
        await asyncio.sleep(0)
    was_running = check.cancel()
    await asyncio.wait([check])
    assert check.cancelled() == was_running
