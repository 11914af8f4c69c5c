"""What a Mesos task may ask for, sent as Mesos's JSON and run by a real agent."""

import base64
import io
import sys
import tarfile

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer, unused_port

from tests.mesos_client import call, group, launch, scalar, task

QUICKLY = {"delay_seconds": 0, "interval_seconds": 0.05, "grace_period_seconds": 60}


@pytest.fixture
async def framework(client, agent):
    return await client.subscribe()


async def test_a_group_runs_together_and_one_failure_ends_it(framework, tmp_path):
    offer = await framework.offer()
    waits = f"until [ -e {tmp_path}/go ]; do sleep 0.05; done; exit 1"
    await framework.accept(offer, group(task(offer, "web", "sleep 600"), task(offer, "db", waits)))
    await framework.running("web")
    await framework.running("db")
    (tmp_path / "go").touch()
    assert (await framework.status("db"))["state"] == "TASK_FAILED"
    ended = await framework.status("web")
    assert (ended["state"], ended["executor_id"]) == ("TASK_KILLED", {"value": "pod"})


async def test_uris_are_fetched_and_the_sandbox_can_be_read(client, framework, tmp_path):
    served = tmp_path / "served"
    served.mkdir()
    (served / "run.sh").write_text("#!/bin/sh\ncat data/words local.txt\n")
    (tmp_path / "local.txt").write_text("from a path\n")
    with tarfile.open(served / "data.tar.gz", "w:gz") as archive:
        entry = tarfile.TarInfo("data/words")
        entry.size = len(words := b"from an archive\n")
        archive.addfile(entry, io.BytesIO(words))
    app = web.Application()
    app.router.add_static("/", served)

    async with TestServer(app, host="127.0.0.1") as server:
        uris = [
            {"value": str(server.make_url("/run.sh")), "executable": True},
            {"value": str(server.make_url("/data.tar.gz"))},
            {"value": str(tmp_path / "local.txt")},
        ]
        offer = await framework.launch("fetches", {"value": "./run.sh", "uris": uris})
        assert (await framework.status("fetches"))["state"] == "TASK_FINISHED"
        absent = [{"value": str(server.make_url("/absent"))}]
        await framework.launch("misses", {"value": "true", "uris": absent})
        status = await framework.status("misses")
        assert status["state"] == "TASK_FAILED"
        assert "404" in status["message"]

    printed = "from an archive\nfrom a path\n"
    sandbox = {"framework_id": framework.id, "task_id": {"value": "fetches"}}
    read = await client.ask("READ_FILE", {"path": "stdout", "offset": 0, "sandbox": sandbox})
    assert base64.b64decode(read["data"]).decode() == printed

    url = f"http://127.0.0.1:{offer['url']['address']['port']}/files/read"
    path = f"/frameworks/{framework.id['value']}/executors/fetches/runs/latest/stdout"
    credential = {"Authorization": f"Bearer {client.master.token('admin')}"}
    query = {"path": path, "offset": 0}
    async with aiohttp.request("GET", url, params=query, headers=credential) as response:
        assert await response.json() == {"data": printed, "offset": 0}


@pytest.mark.parametrize("kind", ["COMMAND", "HTTP", "TCP"])
async def test_a_health_check_passes_and_then_kills_a_task_that_fails_it(framework, tmp_path, kind):
    port, well = unused_port(), tmp_path / "well"
    well.touch()
    serve = f"{sys.executable} -m http.server --bind 127.0.0.1 --directory {tmp_path} {port}"
    command = f"{serve} & while [ -e {well} ]; do sleep 0.05; done; kill $!; sleep 600"
    probe = {
        "COMMAND": {"value": f"test -e {well}"},
        "HTTP": {"port": port, "path": "/well"},
        "TCP": {"port": port},
    }
    await framework.launch("t", command, health_check=call(kind, probe[kind]) | QUICKLY)

    assert (await framework.status("t", lambda status: "healthy" in status))["healthy"] is True
    well.unlink()
    ended = await framework.status("t")
    assert (ended["state"], ended["healthy"]) == ("TASK_KILLED", False)


async def test_a_task_that_asks_for_what_we_lack_never_runs(framework, tmp_path):
    image = {"type": "APPC", "appc": {"name": "alpine"}}
    mount = {"container_path": "/data", "host_path": "/srv", "mode": "RO"}
    secret = {"type": "VALUE", "value": {"data": "aGk="}}
    touch = {"value": f"touch {tmp_path}/ran"}

    def container(**fields):
        return {"container": {"type": "MESOS", **fields}}

    def variable(**fields):
        return {"command": touch | {"environment": {"variables": [{"name": "KEY", **fields}]}}}

    cases = [
        ("image", {"container": {"type": "DOCKER", "docker": {"image": "dir:/image"}}}),
        ("image", container(mesos={"image": image})),
        ("volumes", container(volumes=[mount])),
        ("networks", container(network_infos=[{"name": "overlay"}])),
        ("linux_info", container(linux_info={"share_pid_namespace": True})),
        ("rlimits", container(rlimit_info={"rlimits": [{"type": "RLMT_CORE"}]})),
        ("terminals", container(tty_info={})),
        ("secrets", variable(type="SECRET", secret=secret)),
        ("secrets", variable(secret=secret)),
        ("check", {"check": call("TCP", {"port": 80})}),
        ("limits", {"limits": {"cpus": {"value": "Infinity"}}}),
        ("IPv6", {"health_check": call("TCP", {"port": 80, "protocol": "IPv6"})}),
        ("user", {"command": touch | {"user": "someone-else"}}),
        ("hdfs", {"command": touch | {"uris": [{"value": "hdfs://127.0.0.1/data"}]}}),
    ]
    offer = await framework.offer()
    small = {"resources": [scalar("cpus", 0.1)]}
    tasks = [task(offer, str(n), touch, **small) | fields for n, (_, fields) in enumerate(cases)]
    in_a_group = [task(offer, "plain", touch), task(offer, "boxed", touch) | cases[0][1]]
    await framework.accept(offer, launch(*tasks), group(*in_a_group))

    features = {str(n): feature for n, (feature, _) in enumerate(cases)}
    for task_id, feature in (features | {"plain": "image", "boxed": "image"}).items():
        status = await framework.status(task_id)
        assert status["state"] == "TASK_ERROR", (feature, status)
        assert feature in status["message"]
    assert not (tmp_path / "ran").exists()
