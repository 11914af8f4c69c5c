import os
import shutil
import signal
import subprocess
import sys

import pytest

from prorata_agent.checkpoint import Checkpoint
from prorata_agent.node import Node
from prorata_agent.service import AgentService
from prorata_core.errors import Conflict, StorageError
from prorata_core.wire import common_pb2 as pb
from tests.agent import orders
from tests.agent.scripted import is_dead, until
from tests.agent.test_tasks import ESCAPE, both_isolations

AGENT_PROCESS = """
import asyncio, os, sys
from pathlib import Path
from prorata_agent.node import Node
from prorata_agent.service import AgentService
from prorata_core.endpoint import Endpoint
from prorata_core.settings import Settings

async def main(address, work_dir):
    agent = AgentService(Settings(), Endpoint(address), Path(work_dir), Node(pid=os.getppid()))
    await agent.start()
    await asyncio.Event().wait()

asyncio.run(main(*sys.argv[1:]))
"""
WAIT_FOR_GO = "until [ -e go ]; do sleep 0.01; done"


async def test_a_killed_agent_comes_back_with_its_id_its_tasks_and_their_true_ends(idle_site):
    site = idle_site
    command = [sys.executable, "-c", AGENT_PROCESS, site.endpoint.address, site.work_dir]
    with subprocess.Popen(command) as first:
        try:
            [before] = await until(lambda: site.heard("register"))
            brief = {"value": f"{WAIT_FOR_GO}; echo 42 > result; exit 7", "result_file": "result"}
            site.send(orders.launch("brief", brief), orders.launch("long", WAIT_FOR_GO))
            brief_pid, long_pid = await site.running("brief"), await site.running("long")
        finally:
            first.kill()
    (site.sandbox("brief") / "go").touch()
    await until(lambda: is_dead(brief_pid))

    after = await site.start_agent()
    assert after.agent_info.id == before.agent_info.id
    assert after.agent_info.port == before.agent_info.port
    assert {known.task.launch_id for known in after.tasks} == {"brief", "long"}
    status = await site.ended("brief")
    assert (status.state, status.exit_code, status.data) == (pb.TASK_FAILED, 7, b"42\n")
    assert not is_dead(long_pid)
    (site.sandbox("long") / "go").touch()
    await site.ended("long")
    assert site.states("long") == ["RUNNING", "FINISHED"]


async def test_what_an_agent_asked_for_just_before_it_left_is_started_and_adopted(site):
    names = [f"task-{number}" for number in range(100)]
    os.kill(site.agent.supervisor_pid, signal.SIGSTOP)
    site.send(*(orders.launch(name, "true") for name in names))
    await until(lambda: len(os.listdir(site.work_dir / "sandboxes")) == len(names))
    await site.agent.stop(keep_tasks=True)
    os.kill(site.agent.supervisor_pid, signal.SIGCONT)
    await site.start_agent()
    assert {(await site.ended(name)).state for name in names} == {pb.TASK_FINISHED}


async def test_no_launch_runs_twice(site, tmp_path):
    launch = orders.launch("once", f"echo ran >> {tmp_path}/evidence")
    site.send(launch, launch)
    await site.ended("once")
    site.send(launch, orders.acknowledge("once", 2), launch)
    await site.run("marker", "true")
    register = await site.restart_agent()
    assert [known.task.launch_id for known in register.tasks] == ["marker"]
    site.send(launch)
    await site.run("last", "true")
    assert (tmp_path / "evidence").read_text() == "ran\n"
    assert site.states("once") == ["RUNNING", "FINISHED"]


@both_isolations
async def test_a_dead_supervisors_tasks_are_killed_and_reported(site):
    site.send(orders.launch("orphan", f"{ESCAPE}; sleep 600"))
    pids = [await site.running("orphan"), int(await site.line("orphan", "escaped"))]
    os.kill(site.agent.supervisor_pid, signal.SIGKILL)
    assert (await site.ended("orphan")).state == pb.TASK_GONE
    assert all(map(is_dead, pids))
    assert (await site.run("next", "true")).state == pb.TASK_FINISHED


async def test_tasks_outlive_their_raylet_and_are_adopted_under_another(idle_site):
    site = idle_site
    with subprocess.Popen(["sleep", "600"]) as raylet:
        try:
            site.node = Node(id="first", pid=raylet.pid)
            before = await site.start_agent()
            site.send(orders.launch("task", f"{WAIT_FOR_GO}; exit 7"))
            await site.running("task")
            assert await site.agent.hand_over()
        finally:
            raylet.kill()
    site.node = Node(id="second")
    after = await site.start_agent()
    assert after.agent_info.id == before.agent_info.id
    (site.sandbox("task") / "go").touch()
    assert (await site.ended("task")).exit_code == 7


async def test_an_idle_agent_that_hands_over_leaves_no_supervisor(site):
    assert not await site.agent.hand_over()
    await until(lambda: is_dead(site.agent.supervisor_pid))


async def test_a_supervisor_that_no_agent_could_find_again_ends_with_its_tasks(site):
    site.send(orders.launch("task", f"{ESCAPE}; sleep 600"))
    pids = [await site.running("task"), int(await site.line("task", "escaped"))]
    await site.agent.stop(keep_tasks=True)
    shutil.rmtree(site.work_dir)
    await until(lambda: all(map(is_dead, [*pids, site.agent.supervisor_pid])))


@pytest.mark.parametrize("agent_settings", [{"kill_grace": "50ms"}])
async def test_stopping_ends_the_tasks_and_the_supervisor(site):
    site.send(
        orders.launch(
            "task", f"{ESCAPE}; sleep 600", kill_policy={"grace_period": orders.seconds(600)}
        )
    )
    escaped = int(await site.line("task", "escaped"))
    site.send(orders.acknowledge("task", 1))
    await site.agent.stop()
    assert site.states("task") == ["RUNNING", "KILLING", "GONE"]
    assert is_dead(escaped)
    await until(lambda: is_dead(site.agent.supervisor_pid))


async def test_an_agent_registers_again_and_obeys_no_replaced_master(idle_site):
    site = idle_site
    site.greeting = orders.registered(epoch=5)
    await site.start_agent()
    await site.run("task", "true")

    site.greeting = orders.registered(epoch=4)
    register = await site.restart_agent()
    assert (register.epoch, register.store_id) == (5, "store")
    assert [update.sequence for update in register.tasks[0].unacknowledged] == [1, 2]
    site.send(orders.launch("stale", "true"))

    site.greeting = orders.registered(epoch=1, store_id="another store")
    await until(lambda: len(site.heard("register")) == 3)
    await site.run("fresh", "true")
    assert not site.statuses("stale")


async def test_an_agent_that_dies_on_a_full_disk_is_followed_by_one_that_says_the_same(site):
    site.send(orders.launch("hog", "sleep 600"))
    await site.running("hog")

    def refuse(writes):
        raise StorageError("the disk is full")

    site.agent._checkpoint.commit = refuse
    site.agent._checkpoint._stop_appending()
    site.send(orders.kill("hog", message="enough"))
    await site.ended("hog")
    [known] = (await site.restart_agent()).tasks
    assert [update.status for update in known.unacknowledged] == site.statuses("hog")
    assert site.states("hog") == ["RUNNING", "KILLING", "KILLED"]

    # What the supervisor still keeps is outdated once the disk has taken it.
    site.send(orders.acknowledge("hog", 3))
    await site.run("next", "true")
    assert [known.task.launch_id for known in (await site.restart_agent()).tasks] == ["next"]


async def test_on_a_full_disk_nothing_starts_but_tasks_can_be_killed(site, monkeypatch):
    site.send(orders.launch("hog", "sleep 600"))
    await site.running("hog")
    with monkeypatch.context() as full:
        # The next commit rewrites the log, through a name that leads to a device with no room.
        full.setattr(site.agent._checkpoint, "_room_bytes", 0)
        (site.work_dir / "checkpoint.new").symlink_to("/dev/full")
        assert "No space left" in (await site.run("new", "true")).message
        site.send(orders.kill("hog"))
        assert (await site.ended("hog")).state == pb.TASK_KILLED
    (site.work_dir / "checkpoint.new").unlink()
    assert (await site.run("later", "true")).state == pb.TASK_FINISHED
    await site.restart_agent()
    assert site.states("hog") == ["RUNNING", "KILLING", "KILLED"]


async def test_a_directory_that_is_taken_or_damaged_is_refused_by_name(site, monkeypatch):
    def another():
        return AgentService(site.settings, site.endpoint, site.work_dir)

    monkeypatch.setattr("prorata_agent.work_directory._LOCK_ATTEMPTS", 1)
    with pytest.raises(Conflict, match="another agent is using"):
        await another().start()
    await site.agent.stop()

    for name in "checkpoint", "identity":
        (site.work_dir / name).write_bytes(b"not what was written here")
        with pytest.raises(StorageError, match=f"{name} is damaged"):
            await another().start()
        assert (site.work_dir / name).read_bytes() == b"not what was written here"


async def test_a_lost_checkpoint_or_identity_costs_no_sandbox(site):
    await site.run("done", "true")
    await site.agent.stop()
    [sandbox] = (site.work_dir / "sandboxes").iterdir()

    async def refused(complaint):
        with pytest.raises(StorageError, match=complaint):
            await AgentService(site.settings, site.endpoint, site.work_dir).start()
        assert sandbox.exists()

    identity = site.work_dir / "identity"
    whole = identity.read_bytes()
    for index in range(len(whole)):
        identity.write_bytes(whole[:index] + bytes([whole[index] ^ 1]) + whole[index + 1 :])
        await refused("identity (is damaged|was written by a newer)")
    identity.unlink()
    await refused("identity is missing")
    identity.write_bytes(whole)
    (site.work_dir / "checkpoint").unlink()
    await refused("checkpoint is missing.*remove it and .*sandboxes")
    shutil.rmtree(site.work_dir / "sandboxes")
    agent = AgentService(site.settings, site.endpoint, site.work_dir)
    await agent.start()
    await agent.stop()
    assert agent.info.id == site.agent.info.id


class TestCheckpoint:
    @pytest.fixture
    def path(self, tmp_path):
        checkpoint = Checkpoint(tmp_path / "checkpoint")
        checkpoint.load()
        checkpoint.commit({("task", "a"): {"n": 1}, ("task", "b"): {"n": 1}})
        checkpoint.commit({("task", "a"): {"n": 2}, ("task", "b"): None})
        (tmp_path / "as a crash leaves it").write_bytes((tmp_path / "checkpoint").read_bytes())
        checkpoint.close()
        return (tmp_path / "as a crash leaves it").rename(tmp_path / "checkpoint")

    def test_after_an_orderly_stop_any_loss_is_noticed(self, path):
        checkpoint = Checkpoint(path)
        checkpoint.load()
        checkpoint.commit({("task", "c"): {"n": 3}})
        checkpoint.close()
        whole = path.read_bytes()
        for length in range(len(whole)):
            path.write_bytes(whole[:length])
            with pytest.raises(StorageError, match="checkpoint is damaged"):
                Checkpoint(path).load()

    def test_a_commit_that_a_crash_cut_short_counts_for_nothing(self, path):
        whole = path.read_bytes()
        assert Checkpoint(path).load() == {("task", "a"): {"n": 2}}
        for missing in 1, 15, 25:
            path.write_bytes(whole[:-missing])
            assert Checkpoint(path).load() == {("task", "a"): {"n": 1}, ("task", "b"): {"n": 1}}

    def test_any_changed_byte_is_noticed(self, path):
        whole = path.read_bytes()
        for index in range(len(whole)):
            path.write_bytes(whole[:index] + bytes([whole[index] ^ 0x10]) + whole[index + 1 :])
            with pytest.raises(StorageError, match="checkpoint is damaged"):
                Checkpoint(path).load()

    def test_what_a_power_cut_tore_is_read_as_far_as_it_goes(self, path, monkeypatch):
        path.write_bytes(path.read_bytes() + bytes(4096))
        monkeypatch.setattr("prorata_agent.checkpoint.boot_id", lambda: "the next boot")
        assert Checkpoint(path).load() == {("task", "a"): {"n": 2}}

    def test_a_newer_version_is_refused(self, path, monkeypatch):
        monkeypatch.setattr("prorata_agent.checkpoint.VERSION", 0)
        with pytest.raises(StorageError, match=r"has version 2.*upgrade prorata"):
            Checkpoint(path).load()
