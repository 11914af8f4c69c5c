"""Tasks in images, under a real agent with podman and a registry."""

import asyncio
import os
import shutil
import socket
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest

from prorata_agent.drivers import choice, podman
from prorata_core.containers import IMAGES_LABEL, container_to_wire
from prorata_core.disk import DiskSpace
from prorata_core.runtime import Clock
from prorata_core.settings import parse_settings
from prorata_core.wire import common_pb2 as pb
from tests.agent import orders
from tests.agent.drivers.test_namespace import (
    WAIT,
    output,
    owned,
    possible,
    run,
    start,
    with_volume,
)
from tests.agent.scripted import is_dead, until
from tests.images.registry import Registry, busybox, layer
from tests.ordinary_user import run_again_as_ordinary_user

Status = pb.TaskStatus
IS_ROOT = os.geteuid() == 0
TASKS_USER = 65_534 if IS_ROOT else os.geteuid()

both_limits = pytest.mark.parametrize("more_settings", [{}, {"isolation": "watch"}])


@pytest.fixture
def more_settings():
    return {}


@pytest.fixture
def agent_settings(tmp_path, more_settings):
    tmp_path.chmod(0o755)
    for name in "results", "shared", "hidden":
        (tmp_path / name).mkdir()
        (tmp_path / name).chmod(0o777)
        (tmp_path / name / "file").write_text(name)
    return {
        "readable_paths": str(tmp_path),
        "writable_paths": str(tmp_path / "results"),
        "hidden_paths": str(tmp_path / "hidden"),
        "kill_grace": "1s",
    } | more_settings


def inside(image):
    return {"container": container_to_wire(image)}


def docker(image, *volumes, **fields):
    mounts = [{"host_path": str(a), "container_path": b, "mode": mode} for a, b, mode in volumes]
    return {
        "container": {"type": "DOCKER", "docker": {"image": image, **fields}, "volumes": mounts}
    }


def kept(site):
    return list(site.work_dir.glob("images/*/roots/*"))


def pullers():
    return [
        p for p in psutil.Process().children(recursive=True) if p.name() in ("unshare", "podman")
    ]


@pytest.mark.timeout(1800)
def test_all_of_this_holds_under_an_ordinary_users_agent():
    run_again_as_ordinary_user(__file__)


@pytest.mark.parametrize("owner", [{}, {"name": "admin", "operator": True}])
async def test_a_task_runs_in_its_image_and_leaves_nothing_behind(site, image, owner):
    assert IMAGES_LABEL in [each.name for each in site.agent.info.attributes]
    line = """cat /app/greeting; ls /usr/bin/env 2> /dev/null; whoami > name
        echo $FLAVOUR $SIZE $PATH $HOME "[$CUDA_VISIBLE_DEVICES$VIRTUAL_ENV]"
        echo changed > /app/greeting && echo > /new && echo > /tmp/new && echo oops >&2; exit 3"""
    command = {"value": line, "environment": {"variables": [{"name": "SIZE", "value": "large"}]}}
    for name in "first", "second":
        status = await run(site, name, command, owner=owner, **inside(image))
        assert (status.state, status.exit_code) == (pb.TASK_FAILED, 3), status.message
        assert await site.read(name) == "hello\nplain large /bin /tmp []\n"
        assert await site.read(name, "stderr") == "oops\n"
        assert await site.read(name, "name")
    await until(lambda: not list(site.work_dir.glob("private/*/layer")))
    assert str(site.work_dir) not in Path("/proc/self/mountinfo").read_text()
    assert (len(kept(site)), pullers()) == (1, [])


async def test_a_command_is_read_as_mesos_reads_it(site, image):
    words = {"shell": False, "value": "echo", "arguments": ["echo", "x"]}
    cases = [
        ({"shell": False}, docker(image), "entered by default"),
        ({"shell": False, "arguments": ["x"]}, inside(image), "entered x"),
        (words, docker(image), "entered echo echo x"),
        (words, inside(image), "x"),
        ("pwd; echo y > /mnt/mesos/sandbox/f; cat $MESOS_SANDBOX/f", docker(image), "/app\ny"),
    ]
    for n, (command, container, expected) in enumerate(cases):
        assert await output(site, f"t{n}", command, **container) == f"{expected}\n"
    status = await run(site, "absent", {"shell": False, "value": "python3"}, **inside(image))
    assert (status.exit_code, status.node_fault) == (127, False)


async def test_an_image_gives_no_user_or_privilege_and_no_sight_of_the_host(site, registry):
    setuid = layer({"su/id": Path("/bin/busybox").read_bytes()}, modes={"su/id": 0o6755})
    image = registry.push("setuid", busybox(), setuid, User="root")
    line = "/su/id -u; find /su -perm -4000; grep -E 'CapEff|NoNewPrivs' /proc/self/status"
    told = await output(site, "id", line, **docker(image))
    assert told.split() == [str(TASKS_USER), "CapEff:", "0" * 16, "NoNewPrivs:", "1"]
    deeds = [
        "ls $PRORATA_PRIVATE_DIR",
        "ls $PRORATA_PRIVATE_DIR/layer/upper",
        f"ls {site.work_dir}/images",
        f"ls {site.work_dir}/identity",
        f"ls /proc/{os.getpid()}",
        "ls /proc/1/root/",
        "ls /../usr/bin/env",
    ]
    assert await possible(site, "t", deeds, **inside(image)) == deeds[:1]


async def test_a_volume_shows_only_what_the_task_could_reach_anyway(site, image, tmp_path):
    (tmp_path / "shared").chmod(0o755)
    volumes = [
        (tmp_path / "results", "/results", "RW"),
        (tmp_path / "results", "/kept", "RO"),
        (tmp_path / "shared", "/shared", "RW"),
        (tmp_path / "hidden", "/hidden", "RW"),
        (tmp_path, "/all", "RO"),
        ("made/here", "/var/lib/data", "RW"),
    ]
    allowed = ["echo > /results/new", "cat /kept/new", "cat /shared/file", "echo > /var/lib/data/f"]
    allowed += [f"echo > {tmp_path}/results/more", f"cat {tmp_path}/shared/file"]
    barred = ["echo > /kept/new", "echo > /shared/new", "cat /hidden/file", "cat /all/hidden/file"]
    barred += ["cat /all/node/identity"]
    assert await possible(site, "t", allowed + barred, **docker(image, *volumes)) == allowed
    assert (site.sandbox("t") / "made/here/f").exists()

    (tmp_path / "locked/open").mkdir(parents=True)
    (tmp_path / "locked").chmod(0o700)
    refused = [
        [(tmp_path / "hidden/file", "/f", "RO")],
        [(site.sandbox("t"), "/other", "RO")],
        [(tmp_path / "shared", "/a", "RO"), (tmp_path / "results", "/a/made", "RO")],
        *[[(tmp_path / "locked/open", "/open", "RO")]] * IS_ROOT,
    ]
    for n, volumes in enumerate(refused):
        status = await run(site, f"refused{n}", "true", **docker(image, *volumes))
        assert (status.reason, status.node_fault) == (Status.REASON_CONTAINER_LAUNCH_FAILED, False)
        assert "the volume /" in status.message
    assert os.listdir(tmp_path / "shared") == ["file"]


async def test_persistent_volumes_are_in_the_sandbox_and_may_be_read_only(site, image):
    order = orders.launch("t", "echo > data/f && ls model/ && ! echo > model/f", **inside(image))
    with_volume(with_volume(order.launch.items[0], "data"), "model", read_only=True)
    site.send(owned(order))
    assert (await site.ended("t")).state == pb.TASK_FINISHED
    assert (site.sandbox("t") / "data/f").exists()


async def test_an_images_links_do_not_lead_the_agent_to_the_hosts_files(site, registry, tmp_path):
    target = tmp_path / "hidden/file"
    before = target.stat()
    links = {"etc/passwd": str(target), "tmp": str(target.parent), "mnt": str(target.parent)}
    image = registry.push("links", busybox(), layer(links=links))
    await run(site, "t", "true", **inside(image))
    assert kept(site)
    assert (target.stat().st_ctime_ns, os.listdir(target.parent)) == (before.st_ctime_ns, ["file"])


@pytest.mark.parametrize("more_settings", [{"ignored_docker_options": ["volume"]}])
async def test_docker_options_are_refused_by_name_or_else_ignored(site, image, tmp_path):
    for name, fields in {
        "privileged": {"privileged": True},
        "cap-add": {"parameters": [{"key": "cap-add", "value": "ALL"}]},
    }.items():
        status = await run(site, name, "true", **docker(image, **fields))
        assert (status.state, name in status.message) == (pb.TASK_ERROR, True)
    parameters = [{"key": "volume", "value": f"{tmp_path}:/host"}]
    assert not await possible(site, "t", ["ls /host"], **docker(image, parameters=parameters))


async def test_a_private_image_is_only_for_the_principal_with_a_login(
    idle_site, agent_settings, tmp_path, monkeypatch
):
    (tmp_path / "registry").mkdir()
    registry, site = Registry(tmp_path / "registry", private=True), idle_site
    try:
        image = registry.push("private", busybox())
        monkeypatch.setenv("REGISTRY_AUTH_FILE", str(registry.auth_file))
        logins = {"registry_auth": {"ann": str(registry.auth_file)}}
        site.settings = parse_settings({"agent": agent_settings | logins})
        await site.start_agent()
        assert await output(site, "ann", "echo in", **docker(image)) == "in\n"
        status = await run(site, "bob", "true", owner={"name": "bob"}, **docker(image))
        assert "cannot pull" in status.message
        assert "authentication required" in status.message
        assert not await possible(site, "reads", [f"grep auths {registry.auth_file}"])
    finally:
        registry.stop()


async def test_a_failed_pull_says_so_and_does_not_blame_the_node(site, registry):
    status = await run(site, "t", "true", **inside(f"{registry.address}/absent"))
    assert (status.reason, status.node_fault) == (Status.REASON_CONTAINER_LAUNCH_FAILED, False)
    assert status.message.startswith(f"cannot pull the image {registry.address}/absent:latest: ")
    assert "unknown" in status.message
    assert not os.listdir(site.work_dir / "images")


async def test_a_slow_pull_holds_up_nothing_and_ends_with_its_task(site, image):
    callers = []
    async with await asyncio.start_server(lambda _, w: callers.append(w), "127.0.0.1") as silent:
        slow = f"127.0.0.1:{silent.sockets[0].getsockname()[1]}/slow"
        site.send(owned(orders.launch("slow", "true", **inside(slow))))
        await until(lambda: callers)
        waiting = [each.pid for each in pullers()]
        assert await output(site, "quick", "echo done", **inside(image)) == "done\n"
        site.send(orders.kill("slow"))
        assert (await site.ended("slow")).state == pb.TASK_KILLED
        await until(lambda: waiting and all(map(is_dead, waiting)))
        for caller in callers:
            caller.close()


@pytest.mark.parametrize("more_settings", [{"pull_timeout": "1s"}])
async def test_a_pull_that_never_ends_is_given_up(site):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        status = await run(site, "t", "true", **inside(f"127.0.0.1:{silent.getsockname()[1]}/a"))
    assert "longer than agent.pull_timeout" in status.message


async def test_a_pull_stops_short_of_filling_the_disk(site, image, monkeypatch):
    monkeypatch.setattr(podman, "_DISK_CHECK_SECONDS", 0)
    monkeypatch.setattr(podman, "DiskSpace", Mock(of=lambda _: DiskSpace(1 << 40, 300 << 20)))
    status = await run(site, "t", "true", **inside(image))
    assert ("no room" in status.message, status.node_fault) == (True, False)
    assert not os.listdir(site.work_dir / "images")


async def test_a_lease_ends_it(site, image):
    await output(site, "pulls", "true", **docker(image))
    order = owned(orders.launch("t", "sleep 600", **docker(image)))
    order.launch.items[0].task.lease_seconds, order.launch.leased_at = 5, Clock().since_boot()
    site.send(order)
    pid = await site.running("t")
    assert (await site.ended("t")).reason == Status.REASON_LEASE_EXPIRED
    assert is_dead(pid)


async def test_a_moved_tag_is_followed_and_unused_versions_go(idle_site, registry, monkeypatch):
    monkeypatch.setattr(choice, "_COLLECTION_SECONDS", 0.05)
    site = idle_site
    await site.start_agent()
    image = registry.push("moving", busybox(), layer({"version": b"1"}))
    await start(site, "old", f"{WAIT}; cat /version", owner="ann", **inside(image))
    registry.push("moving", busybox(), layer({"version": b"2"}))
    assert await output(site, "cached", "cat /version", **docker(image)) == "1"
    assert await output(site, "new", "cat /version", **inside(image)) == "2"
    await site.restart_agent()
    await output(site, "later", "true", **docker(image))
    assert len(kept(site)) == 2
    (site.sandbox("old") / "go").touch()
    assert (await site.ended("old")).state == pb.TASK_FINISHED
    assert await site.read("old") == "ready\n1"
    await until(lambda: len(kept(site)) == 1)
    for current in site.work_dir.glob("images/*/current.json"):
        os.utime(current, (1, 1))
    await until(lambda: not os.listdir(site.work_dir / "images"))


async def test_replicas_share_a_pull(site, registry):
    image, names = registry.push("sweep", busybox()), [f"t{n}" for n in range(12)]
    site.send(*(owned(orders.launch(name, "true", **inside(image))) for name in names))
    assert {(await site.ended(name)).state for name in names} == {pb.TASK_FINISHED}
    assert 1 <= registry.log.read_text().count('"GET /v2/sweep/manifests/') <= 2


@both_limits
async def test_kill_gives_grace_and_limits_hold(site, image):
    line = "trap 'echo saving' TERM; echo ready; while :; do sleep 0.05; done"
    pid = await start(site, "stubborn", line, **inside(image))
    family = [each.pid for each in psutil.Process(pid).children(recursive=True)]
    site.send(orders.kill("stubborn"))
    assert (await site.ended("stubborn")).state == pb.TASK_KILLED
    assert await site.read("stubborn") == "ready\nsaving\n"
    assert all(map(is_dead, [pid, *family]))
    greedy = "x=$(head -c 200000000 /dev/zero | tr '\\0' x); sleep 20"
    status = await run(site, "greedy", greedy, "cpus:1;mem:64", **inside(image))
    assert status.reason == Status.REASON_CONTAINER_LIMITATION_MEMORY


@pytest.mark.parametrize("more_settings", [{"max_processes": 16}])
async def test_its_processes_and_its_writes_to_the_image_are_limited(site, image):
    await run(site, "forks", "for n in $(seq 40); do sleep 9 & done", **inside(image))
    assert "can't fork" in await site.read("forks", "stderr")
    line = "head -c 30000000 /dev/zero > /app/big; sleep 60"
    status = await run(site, "writes", line, "cpus:1;disk:10", **inside(image))
    assert status.reason == Status.REASON_CONTAINER_LIMITATION_DISK


async def test_a_health_check_runs_in_the_tasks_container(site, image):
    check = {"command": {"value": "[ $FLAVOUR = plain ] && cat /well"}, "delay_seconds": 0}
    check |= {"interval_seconds": 0.05, "grace_period_seconds": 60}
    await start(site, "t", f"echo > /well; {WAIT}", health_check=check, **inside(image))
    await until(lambda: any(status.healthy for status in site.statuses("t")))


async def test_an_executor_runs_in_its_image(site, image):
    executor = orders.executor("e", "cat /app/greeting; sleep 60", **inside(image))
    site.send(owned(orders.launch_in(executor, orders.item("t", executor=executor))))
    await until(lambda: [f for f in site.work_dir.glob("output/e.*/stdout.0") if f.read_text()])
    later = with_volume(orders.item("later", executor=executor), "data")
    site.send(owned(orders.launch_in(executor, later, start=False)))
    assert "cannot be added" in (await site.ended("later")).message


async def test_a_task_with_a_gpu_gets_the_hosts_driver(
    idle_site, agent_settings, image, tmp_path, monkeypatch
):
    shared, site = tmp_path / "shared", idle_site
    files = {"libcuda.so.1": "libcuda.so.550.5", "libnvidia-ml.so.1": "libnvidia-ml.so.550.5"}
    cache = ""
    for name, file in (files | {"libc.so.6": "libc.so.6.0"}).items():
        (shared / file).write_text(f"{file}\n")
        (shared / name).symlink_to(file)
        cache += f"\t{name} (libc6,x86-64) => {shared / name}\n"
    (shared / "ldconfig").write_text(f"#!/bin/sh\necho '{cache}'")
    (shared / "ldconfig").chmod(0o755)
    monkeypatch.setenv("PATH", f"{shared}:{os.environ['PATH']}")
    site.settings = parse_settings({"agent": agent_settings | {"resources": "gpus:1"}})
    await site.start_agent()
    line = "echo $CUDA_VISIBLE_DEVICES; cat $LD_LIBRARY_PATH/*"
    told = await output(site, "t", line, resources="cpus:1;gpus:1", **inside(image))
    assert told.split() == ["0", *files.values()]


async def test_a_node_without_podman_says_so(idle_site, image, monkeypatch):
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name: name != "podman" and which(name))
    await idle_site.start_agent()
    assert IMAGES_LABEL not in [each.name for each in idle_site.agent.info.attributes]
    status = await run(idle_site, "t", "true", **inside(image))
    assert status.message == "this node cannot run images: podman is not installed"
