"""Volume directories: where they are, what can delete them, and what cannot leave its root."""

import asyncio
import os
import stat
import threading
import time

import pytest

from prorata_agent.providers import confined
from prorata_core.errors import Conflict, Invalid, StorageError, Unavailable
from prorata_core.resources import DiskSource, parse_resources
from prorata_core.wire import common_pb2 as pb
from tests.agent.providers.rig import destroy, until, volume

SCRATCH = {
    "name": "scratch",
    "type": "directory",
    "scope": "external",
    "path": "share",
    "capacity": "1GiB",
}


@pytest.fixture
def outside(tmp_path):
    """A directory that nothing may write to or delete from."""
    directory = tmp_path / "outside"
    directory.mkdir()
    (directory / "precious").write_text("kept")
    yield directory
    assert [(path.name, path.read_text()) for path in directory.iterdir()] == [("precious", "kept")]


async def test_a_volume_outlives_its_sandbox_and_its_agent(rig):
    hub = await rig.hub()
    first = await rig.publish(hub, volume())
    (first / "data/file").write_text("written")
    confined.delete_directory(rig.root, first.name)
    await hub.stop()

    second = await rig.publish(await rig.hub(), volume(path="deep/down"))
    assert (second / "deep/down/file").read_text() == "written"


async def test_only_volumes_and_providers_resources_need_publishing(rig):
    hub = await rig.hub()
    assert not hub.needs_publishing(parse_resources("cpus:1;disk(eng):10"))
    assert hub.needs_publishing(volume())
    assert hub.needs_publishing(parse_resources("seats@solver:1"))


async def test_roles_and_ids_never_share_a_directory(rig):
    hub = await rig.hub()
    names = [("ads", "eng"), ("x", "eng/ads"), ("x", "eng"), ("x", "eng/ads/x")]
    places = [(await rig.publish(hub, volume(*name)) / name[0]).resolve() for name in names]
    assert not [(a, b) for a in places for b in places if a is not b and a.is_relative_to(b)]


async def test_destroy_deletes_that_volume_and_no_other(rig):
    hub = await rig.hub()
    sandbox = await rig.publish(hub, volume("doomed") + volume("spared"))
    for name in ("doomed", "spared"):
        (sandbox / name / "file").write_text(name)

    assert (await hub.apply(destroy(volume("doomed")))).state == pb.OPERATION_FINISHED
    assert not (sandbox / "doomed").exists()
    assert (sandbox / "spared/file").read_text() == "spared"


async def test_a_volume_that_was_never_used_can_be_destroyed(rig):
    hub = await rig.hub()
    assert (await hub.apply(destroy(volume()))).state == pb.OPERATION_FINISHED


async def test_a_repeated_destroy_spares_a_new_volume_with_the_same_id(rig):
    one, other = await rig.hub(SCRATCH), await rig.hub(SCRATCH, agent="b")
    data = volume(provider="scratch")
    await rig.publish(one, data)
    order = destroy(data)
    await one.apply(order)
    sandbox = await rig.publish(one, data)
    (sandbox / "data/file").write_text("new")

    for hub in (one, other):
        assert (await hub.apply(order)).state == pb.OPERATION_FINISHED
    assert (sandbox / "data/file").read_text() == "new"


async def test_a_destroy_that_failed_can_be_repeated_once_the_cause_is_gone(rig):
    hub, order = await rig.hub(), destroy(volume())
    obstacle = rig.root / "a/storage/volumes"
    obstacle.touch()
    assert (await hub.apply(order)).state == pb.OPERATION_FAILED
    obstacle.unlink()
    assert (await hub.apply(order)).state == pb.OPERATION_FINISHED


async def test_receipts_do_not_pile_up(rig):
    hub = await rig.hub()
    await hub.apply(destroy(volume()))
    (old,) = (rig.root / "a/storage/destroyed").iterdir()
    os.utime(old, (time.time() - 31 * 86_400,) * 2)
    order = destroy(volume())
    await hub.apply(order)
    assert [receipt.name for receipt in old.parent.iterdir()] == [order.uuid.hex()]


async def test_destroy_does_not_follow_links_in_the_volume(rig, outside):
    hub = await rig.hub()
    sandbox = await rig.publish(hub, volume())
    (sandbox / "data/link").symlink_to(outside)
    assert (await hub.apply(destroy(volume()))).state == pb.OPERATION_FINISHED
    assert not (sandbox / "data").exists()


def test_unlocking_a_tree_stops_at_links(tmp_path, outside):
    outside.chmod(0o555)
    locked = tmp_path / "tree/cache/module"
    locked.mkdir(parents=True)
    (locked / "link").symlink_to(outside)
    locked.chmod(0o500)
    with confined.open_directory(tmp_path, []) as parent:
        confined._make_writable("tree", parent)
    assert stat.S_IMODE(locked.stat().st_mode) == 0o700
    assert stat.S_IMODE(outside.stat().st_mode) == 0o555


@pytest.mark.parametrize(
    "bad",
    [
        volume(".."),
        volume("../../outside"),
        volume("/etc"),
        volume(role="../.."),
        volume(source=DiskSource("MOUNT", "../../outside")),
        volume(path="../outside/data"),
        volume(path="/data"),
        volume(path="."),
    ],
)
async def test_an_id_or_path_that_would_leave_its_root_is_refused(rig, outside, bad):
    with pytest.raises(Invalid):
        await rig.publish(await rig.hub(), bad)


@pytest.mark.parametrize("name", ["..", "../../../../outside", "/"])
async def test_destroy_refuses_an_id_that_is_a_path(rig, outside, name):
    hub = await rig.hub()
    await rig.publish(hub, volume())
    status = await hub.apply(destroy(volume(name)))
    assert status.state == pb.OPERATION_FAILED
    assert "is not a volume or disk id" in status.message


@pytest.mark.parametrize("swapped", ["volumes", "volumes/eng", "volumes/eng/data"])
async def test_a_link_on_the_way_to_a_volume_is_refused(rig, outside, swapped):
    hub = await rig.hub()
    link = rig.root / "a/storage" / swapped
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(outside)

    with pytest.raises(Invalid, match="is a symbolic link"):
        await rig.publish(hub, volume())
    status = await hub.apply(destroy(volume()))
    assert status.state == pb.OPERATION_FAILED
    assert "is a symbolic link" in status.message


async def test_a_link_on_the_way_through_the_sandbox_is_refused(rig, outside):
    hub, sandbox = await rig.hub(), rig.sandbox()
    (sandbox / "unpacked").symlink_to(outside)
    with pytest.raises(Invalid, match="is a symbolic link"):
        await hub.publish(volume(path="unpacked/data"), [], sandbox)


async def test_publishing_again_is_harmless_but_nothing_is_overwritten(rig):
    hub = await rig.hub()
    sandbox = await rig.publish(hub, volume())
    await hub.publish(volume(), [], sandbox)
    (sandbox / "stdout").touch()
    for taken in ("stdout", "data"):
        with pytest.raises(Conflict, match="the sandbox already has"):
            await hub.publish(volume("other", path=taken), [], sandbox)


async def test_two_volumes_cannot_have_one_path(rig):
    with pytest.raises(Conflict, match="two volumes are wanted at 'here'"):
        await rig.publish(await rig.hub(), volume("a", path="here") + volume("b", path="here"))


async def test_a_filesystem_error_is_the_reason(rig):
    hub = await rig.hub()
    (rig.root / "a/storage/volumes").touch()
    with pytest.raises(StorageError, match=r"agent's disk could not publish: .*Not a directory"):
        await rig.publish(hub, volume())


async def test_a_hung_filesystem_fails_its_own_tasks_and_no_others(rig, monkeypatch):
    hub = await rig.hub(SCRATCH | {"timeout": "50ms"})
    thaw, make_directory, threads = threading.Event(), confined.make_directory, []

    def hang_on_the_share(root, path):
        if "share" in root.parts:
            threads.append(threading.current_thread())
            thaw.wait()
        return make_directory(root, path)

    monkeypatch.setattr(confined, "make_directory", hang_on_the_share)
    try:
        stuck = [rig.publish(hub, volume(provider="scratch")) for _ in range(50)]
        failures = await asyncio.gather(*stuck, return_exceptions=True)
        assert {(type(failure), str(failure).split(";")[0]) for failure in failures} == {
            (Unavailable, "provider scratch did not publish within 0.05s")
        }
        assert len(threads) <= 4
        assert (await rig.publish(hub, volume()) / "data").is_dir()
    finally:
        thaw.set()
    await until(lambda: not any(thread.is_alive() for thread in threads))
