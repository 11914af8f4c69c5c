from unittest.mock import ANY

import aiohttp

from prorata_core import __version__
from prorata_core.wire import scheduler_pb2
from tests.mesos_client import SCHEDULER, call, launch, scalar, task

NOTHING = {"cpus": 0, "gpus": 0, "mem": 0, "disk": 0}


async def test_the_version_is_one_that_clients_know_and_names_ours(master, client):
    version = await client.get("/version", principal=None)
    assert (version["version"], version["git_tag"]) == ("1.11.0", f"prorata-{__version__}")
    assert await client.ask("GET_VERSION") == {"version_info": {"version": "1.11.0"}}
    redirect = await client.request("GET", "/master/redirect")
    assert redirect.status == 307
    assert redirect.headers["Location"] == f"//127.0.0.1:{master.http_port}"


async def test_an_endpoint_takes_any_method_and_any_path_below_it(client, agent):
    for path in "/version", "/state", "/slaves", "/frameworks", "/tasks", "/roles":
        document = await client.get(path)
        for method, alias in [("POST", path), ("PUT", f"/master{path}/"), ("GET", f"{path}/a/b")]:
            assert (await client.request(method, alias)).json == document, (method, alias)
        assert (await client.request("HEAD", path)).status == 200
    for status, method, path, options in [
        (200, "POST", "/health", {}),
        (200, "POST", "/master/health/a", {}),
        (200, "POST", "/metrics/snapshot", {}),
        (307, "POST", "/redirect", {}),
        (404, "GET", "/redirect/a", {}),
        (404, "GET", "/tasksa", {}),
        (501, "DELETE", "/quota/eng", {}),
        (200, "POST", "/api/v1/a", {"json": call("GET_HEALTH")}),
        (400, "POST", "/api/v1/scheduler/a", {"json": call("GET_HEALTH")}),
        (405, "GET", "/api/v1/a", {}),
        (401, "POST", "/slaves/a", {"principal": None}),
        (403, "POST", "/tasks", {"headers": {"Origin": "http://elsewhere.test"}}),
    ]:
        assert (await client.request(method, path, **options)).status == status, path


async def test_an_agents_endpoints_do_too(master, client, agent):
    framework = await client.subscribe()
    offer = await framework.launch("t", "echo hi > out")
    await framework.status("t")
    query = {"path": f"/frameworks/{framework.id['value']}/executors/t/runs/latest/out"}
    url = f"http://127.0.0.1:{offer['url']['address']['port']}"
    credential = {"Authorization": f"Bearer {master.token('admin')}"}
    async with aiohttp.ClientSession(url, headers=credential) as session:
        for method, path, words in [
            ("HEAD", "/files/download", ""),
            ("POST", "/files/download/", "hi\n"),
            ("POST", "/files/read", '"offset": 3'),
            ("POST", "/slave(1)/state/a", offer["agent_id"]["value"]),
            ("GET", "/slave(1)/health", ""),
            ("GET", "/version", "1.11.0"),
        ]:
            async with session.request(method, path, params=query) as response:
                assert (response.status, words in await response.text()) == (200, True), path


async def test_every_document_tells_of_a_busy_cluster(client, agent):
    limit = {"role": "eng", "limits": {"cpus": {"value": 4}}}
    await client.operate("UPDATE_QUOTA", {"quota_configs": [limit]})
    framework = await client.subscribe("ads-team", role="eng/ads", failover_timeout="Infinity")
    offer = await framework.offer()
    ports = {
        "name": "ports",
        "type": "RANGES",
        "ranges": {"range": [{"begin": 31001, "end": 31002}]},
    }
    labels = [{"key": "tier", "value": "web"}]
    await framework.accept(
        offer,
        call("RESERVE", {"resources": [scalar("mem", 24, role="eng/ads", reservation={})]}),
        launch(
            task(offer, "a", "sleep 99", resources=[scalar("cpus", 0.1), ports]),
            task(
                offer, "b", "sleep 99", resources=[scalar("cpus", 0.2)], labels={"labels": labels}
            ),
        ),
    )
    await framework.running("a")
    await framework.running("b")
    await framework.offer()
    used = NOTHING | {"cpus": 0.3, "ports": "[31001-31002]"}

    state = await client.get("/state")
    assert (state["leader"], state["activated_slaves"]) == (state["pid"], 1)
    (slave,) = state["slaves"]
    assert slave["attributes"]["rack"] == "r1"
    assert slave["used_resources"] == used
    assert slave["offered_resources"]["ports"] == "[31000-31000, 31003-31009]"
    assert slave["reserved_resources"] == {"eng/ads": NOTHING | {"mem": 24}}
    assert slave["unreserved_resources"] == slave["resources"] | {"mem": 1000}

    (listed,) = state["frameworks"]
    assert (listed["role"], listed["principal"]) == ("eng/ads", "ads-team")
    assert (listed["used_resources"], listed["resources"]) == (used, slave["resources"])
    assert 1e9 < listed["failover_timeout"] < float("inf")
    assert listed["offers"][0]["slave_id"] == slave["id"]
    assert listed["tasks"][1] == {
        "id": "b",
        "name": "b",
        "framework_id": listed["id"],
        "executor_id": "",
        "slave_id": slave["id"],
        "state": "TASK_RUNNING",
        "role": "eng/ads",
        "resources": NOTHING | {"cpus": 0.2},
        "labels": labels,
        "statuses": ANY,
    }
    assert listed["tasks"][1]["statuses"][-1]["state"] == "TASK_RUNNING"
    assert (await client.get("/master/frameworks/"))["frameworks"] == [listed]

    (full,) = (await client.get(f"/slaves?slave_id={slave['id']}"))["slaves"]
    assert full["reserved_resources_full"]["eng/ads"][0]["role"] == "eng/ads"

    roles = {role["name"]: role for role in (await client.get("/roles"))["roles"]}
    assert roles["eng/ads"]["frameworks"] == [listed["id"]]
    assert roles["eng"]["quota"]["limit"] == {"cpus": 4}
    assert roles["eng"]["allocated"] == {"cpus": 0.3}
    assert roles["eng"]["offered"] == {"cpus": 3.7, "mem": 1024, "disk": 1000}
    assert roles["eng"]["reserved"] == {"mem": 24}

    metrics = await client.get("/metrics/snapshot")
    assert (metrics["master/tasks_running"], metrics["master/cpus_used"]) == (2, 0.3)


async def test_lists_are_narrowed_by_the_query_and_by_who_asks(client, agent):
    framework = await client.subscribe("ads-team", role="eng")
    offer = await framework.offer()
    await framework.accept(offer, launch(*(task(offer, name, "true") for name in "abc")))
    for name in "abc":
        await framework.status(name)

    async def task_ids(query, **options):
        return "".join(t["id"] for t in (await client.get(f"/tasks?{query}", **options))["tasks"])

    oldest_first = await task_ids("order=asc&limit=-1")
    assert sorted(oldest_first) == ["a", "b", "c"]
    assert await task_ids("") == oldest_first[::-1]
    assert await task_ids("order=asc&offset=1&limit=1") == oldest_first[1]
    assert await task_ids("task_id=b", principal="ads-team") == "b"
    assert await task_ids("framework_id=other") == ""
    assert await task_ids("", principal="sales-team") == ""
    assert (await client.request("GET", "/tasks?limit=many")).status == 400
    assert (await client.get("/state", principal="sales-team"))["frameworks"] == []
    assert (await client.get("/frameworks?framework_id=other"))["frameworks"] == []
    assert (await client.get("/slaves?slave_id=other"))["slaves"] == []

    await framework.call("TEARDOWN")
    (completed,) = (await client.get("/frameworks"))["completed_frameworks"]
    assert [task["state"] for task in completed["completed_tasks"]] == ["TASK_FINISHED"] * 3


async def test_text_that_is_not_utf_8_is_refused_and_spoils_no_document(client):
    message = scheduler_pb2.Call(type="SUBSCRIBE")
    info = message.subscribe.framework_info
    info.name, info.user = "reports", "caf?"
    body = message.SerializeToString().replace(b"caf?", b"caf\xe9")
    headers = {"Content-Type": "application/x-protobuf"}
    answer = await client.request("POST", SCHEDULER, data=body, headers=headers)
    assert "not UTF-8" in answer.text
    assert (await client.get("/state"))["frameworks"] == []
