"""The HTTP API of a cluster that `prorata up` has started, with tokens."""

import os
import signal

import aiohttp
import pytest

from tests.interop.clients import PROGRAMS, client_paths
from tests.interop.real_cluster import RealCluster
from tests.mesos_client import call, launch, scalar, task


@pytest.fixture(scope="module")
def master():
    """Both teams may use the same role, so that only ownership keeps them apart."""
    principals = {name: {"roles": ["eng"]} for name in ("ads-team", "build-team")}
    settings = {"principals": principals, "allocation_interval": "0.1s"}
    with RealCluster(settings | {"agent": {"readable_paths": client_paths()}}) as cluster:
        yield cluster


async def test_a_principal_cannot_touch_anothers_framework_task_or_files(master, client):
    owner = await client.subscribe("ads-team", role="eng")
    offer = await owner.launch("t", "echo private; sleep 600")
    await owner.running("t")
    as_other = {"principal": "build-team"}
    task_id = {"task_id": {"value": "t"}}

    # It is handed the ids and the stream id, which it could not have learnt.
    for kind, body in [("KILL", task_id), ("TEARDOWN", None), ("SUPPRESS", None)]:
        assert (await owner.call(kind, body, **as_other)).status == 403
    (event,) = await (await client.try_subscribing("build-team", id=owner.id, role="eng")).rest()
    assert "is not build-team's" in event["error"]["message"]
    sandbox = {"framework_id": owner.id, **task_id}
    for kind, body in [
        ("TEARDOWN", {"framework_id": owner.id}),
        ("READ_FILE", {"path": "stdout", "offset": 0, "sandbox": sandbox}),
        ("LIST_FILES", {"path": ".", "sandbox": sandbox}),
        ("DRAIN_AGENT", {"agent_id": offer["agent_id"]}),
    ]:
        assert (await client.operate(kind, body, **as_other)).status == 403, kind
    for path in ("/state", "/frameworks", "/tasks"):
        for principal, sees in [("ads-team", True), ("build-team", False)]:
            answer = await client.request("GET", path, principal=principal)
            assert (answer.status, owner.id["value"] in answer.text) == (200, sees)

    query = {"path": f"/frameworks/{owner.id['value']}/executors/t/runs/latest/stdout"}
    for route in ("read", "browse", "download"):
        url = f"http://127.0.0.1:{offer['url']['address']['port']}/files/{route}"
        for token, status, words in [
            (master.token("ads-team"), 200, ""),
            (master.token("build-team"), 403, "is not build-team's"),
            ("", 401, "as the Basic password"),
        ]:
            headers = {"Authorization": f"Bearer {token}"}
            async with aiohttp.request("GET", url, params=query, headers=headers) as response:
                assert (response.status, words in await response.text()) == (status, True)

    (listed,) = (await client.get("/tasks", principal="ads-team"))["tasks"]
    assert listed["state"] == "TASK_RUNNING"
    assert (await owner.call("TEARDOWN")).status == 202


async def test_a_principal_cannot_destroy_or_resize_anothers_volume(client):
    owner = await client.subscribe("ads-team", role="eng")
    disk = scalar("disk", 64, role="eng", reservation={"principal": "ads-team"})
    mount = {"container_path": "data", "mode": "RW"}
    volume = disk | {"disk": {"persistence": {"id": "v"}, "volume": mount}}
    offer = await owner.offer()
    await owner.accept(
        offer,
        call("RESERVE", {"resources": [disk, disk]}),
        call("CREATE", {"volumes": [volume]}),
        launch(task(offer, "w", "echo kept > data/file", resources=[scalar("cpus", 1), volume])),
    )
    assert (await owner.status("w"))["state"] == "TASK_FINISHED"
    await owner.call("TEARDOWN")

    other = await client.subscribe("build-team", role="eng")
    offers = (await other.next("OFFERS", lambda body: "persistence" in str(body)))["offers"]
    (offer,) = (each for each in offers if each["agent_id"] == offer["agent_id"])
    attempts = {
        "DESTROY": {"volumes": [volume]},
        "GROW_VOLUME": {"volume": volume, "addition": disk},
        "SHRINK_VOLUME": {"volume": volume, "subtract": {"value": 1}},
        "UNRESERVE": {"resources": [disk]},
    }
    await other.accept(
        offer,
        *(call(kind, body) | {"id": {"value": kind}} for kind, body in attempts.items()),
        # Using it is another matter: a volume serves its whole role.
        launch(task(offer, "r", "grep kept data/file", resources=[scalar("cpus", 1), volume])),
    )
    for kind in attempts:
        status = (await other.next("UPDATE_OPERATION_STATUS"))["status"]
        assert (status["operation_id"], status["state"]) == ({"value": kind}, "OPERATION_ERROR")
        assert "is not build-team's" in status["message"]
    assert (await other.status("r"))["state"] == "TASK_FINISHED"
    destroy = {"agent_id": offer["agent_id"], "volumes": [volume]}
    assert (await client.operate("DESTROY_VOLUMES", destroy, principal="build-team")).status == 403
    await other.call("TEARDOWN")


@pytest.mark.parametrize("victim", ["master", "agents"])
async def test_pymesos_and_its_executor_talk_on_after_a_sigkill(master, run, victim):
    address, token = f"127.0.0.1:{master.http_port}", master.token("ads-team")
    program = PROGRAMS / "pymesos_scheduler.py"
    scheduler = await run("frameworks", "python", program, address, "ads-team", token)
    name, _ = (await scheduler.report()).split()

    status = master.json("status")
    for actor in [status["master"]] if victim == "master" else status["agents"]:
        os.kill(actor["pid"], signal.SIGKILL)
    scheduler.go_on()
    assert await scheduler.report() == f"{name} STILL THERE?"
    assert ("again" in await scheduler.report()) == (victim == "master")
    await scheduler.output()
