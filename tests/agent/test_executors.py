"""The test plays the executor over HTTP, while the agent runs a process that stands for it."""

import asyncio
import base64
import json
import os
import socket
import uuid

import aiohttp
import pytest

from prorata_agent.http.peer import find_peer
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire import executor_pb2
from prorata_core.wire.agent_link_pb2 import Order
from tests.agent import orders
from tests.agent.scripted import is_dead, until

Status = pb.TaskStatus
STAND_IN = "env > env; echo $$ > pid; until [ -e exit ]; do sleep 0.01; done; exit 9"
IDS = {"framework_id": {"value": orders.FRAMEWORK}, "executor_id": {"value": "executor"}}


def status(task_id, state, **fields):
    unique = base64.b64encode(uuid.uuid4().bytes).decode()
    return {"task_id": {"value": task_id}, "state": state, "uuid": unique, **fields}


class Executor:
    def __init__(self, site, session):
        self.site, self.session = site, session
        self.record = orders.executor(
            "executor", STAND_IN, shutdown_grace_period=orders.seconds(0.2)
        )

    @property
    def url(self):
        return f"http://127.0.0.1:{self.site.agent.info.port}/api/v1/executor"

    def launch(self, *names, resources="cpus:1", **keywords):
        items = [orders.item(n, None, resources, executor=self.record, data=b"job") for n in names]
        self.site.send(orders.launch_in(self.record, *items, **keywords))

    async def start(self, *names, **keywords):
        self.launch(*names, **keywords)
        await until(lambda: list(self.site.work_dir.glob("sandboxes/executor.*/pid")))
        self.sandbox = self.site.sandbox("executor")
        self.pid = int(await until((self.sandbox / "pid").read_text))

    async def subscribe(self, **fields):
        call = IDS | {"type": "SUBSCRIBE", "subscribe": fields}
        self.stream = await self.session.post(self.url, json=call)
        assert (self.stream.status, self.stream.headers["Transfer-Encoding"]) == (200, "chunked")
        return await self.expect("SUBSCRIBED")

    async def expect(self, kind):
        async with asyncio.timeout(30):
            length = int(await self.stream.content.readline())
            event = json.loads(await self.stream.content.readexactly(length))
        assert event["type"] == kind, event
        return event.get(kind.lower())

    async def post(self, kind, body, **ids):
        call = IDS | ids | {"type": kind, kind.lower(): body}
        async with self.session.post(self.url, json=call) as response:
            return response.status

    async def update(self, sent):
        assert await self.post("UPDATE", {"status": sent}) == 202
        assert (await self.expect("ACKNOWLEDGED"))["uuid"] == sent["uuid"]


@pytest.fixture
async def executor(site):
    async with aiohttp.ClientSession() as session:
        yield Executor(site, session)


async def test_an_executor_is_handed_tasks_reports_on_them_and_is_shut_down(site, executor):
    await executor.start("a")
    variables = (executor.sandbox / "env").read_text().splitlines()
    assert {
        f"MESOS_AGENT_ENDPOINT=127.0.0.1:{site.agent.info.port}",
        f"MESOS_FRAMEWORK_ID={orders.FRAMEWORK}",
        f"MESOS_DIRECTORY={executor.sandbox}",
        "MESOS_EXECUTOR_ID=executor",
        "MESOS_CHECKPOINT=1",
        "MESOS_EXECUTOR_SHUTDOWN_GRACE_PERIOD=0.200000secs",
    } <= set(variables)

    assert await executor.post("HEARTBEAT", {}) == 202
    subscribed = await executor.subscribe()
    assert subscribed["agent_info"]["id"] == {"value": site.agent.info.id.value}
    assert "isolation" not in subscribed["agent_info"]  # a field that Mesos lacks
    assert subscribed["framework_info"]["id"] == IDS["framework_id"]
    assert (await executor.expect("LAUNCH"))["task"]["data"] == "am9i"
    running = status("a", "TASK_RUNNING")
    for sent in (
        running,
        running,
        status("a", "TASK_FINISHED", data="NDI="),
        status("a", "TASK_FAILED"),
    ):
        await executor.update(sent)
    assert (await site.ended("a")).data == b"42"
    assert site.states("a") == ["RUNNING", "FINISHED"]
    assert "MESOS_EXECUTOR_ID" in await site.read("a", "env")

    site.send(Order(framework_message={"launch_id": "executor", "data": b"ping"}))
    assert await executor.expect("MESSAGE") == {"data": "cGluZw=="}
    assert await executor.post("MESSAGE", {"data": "cG9uZw=="}) == 202
    assert (await until(lambda: site.heard("executor_message")))[0].data == b"pong"

    executor.launch("b", "c", start=False, group=True)
    assert len((await executor.expect("LAUNCH_GROUP"))["task_group"]["tasks"]) == 2
    site.send(orders.kill("b", grace_seconds=2))
    assert await executor.expect("KILL") == {
        "task_id": {"value": "b"},
        "kill_policy": {"grace_period": {"nanoseconds": 2_000_000_000}},
    }
    site.send(Order(shutdown_executor={"launch_id": "executor"}))
    await executor.expect("SHUTDOWN")
    assert (await until(lambda: site.heard("executor_ended")))[0].exit_code == 137
    assert is_dead(executor.pid)
    assert site.states("b") == site.states("c") == ["KILLED"]
    executor.launch("late", start=False)
    assert (await site.ended("late")).state == pb.TASK_DROPPED


async def test_an_executor_subscribes_again_after_the_agent_restarts(site, executor):
    await executor.start("done", "received", "missed", "killed", group=True)
    await executor.subscribe()
    tasks = (await executor.expect("LAUNCH_GROUP"))["task_group"]["tasks"]
    await executor.update(status("killed", "TASK_RUNNING"))

    url, register = executor.url, await site.restart_agent()
    assert (executor.url, list(register.executors)) == (url, [executor.record])
    executor.launch("new", start=False)
    site.send(orders.kill("killed"))
    await site.run("marker", "true")
    await executor.subscribe(
        unacknowledged_tasks=tasks[:2],
        unacknowledged_updates=[{"status": status("done", "TASK_FINISHED")}],
    )
    await executor.expect("ACKNOWLEDGED")
    assert (await executor.expect("KILL"))["task_id"] == {"value": "killed"}
    assert (await executor.expect("LAUNCH"))["task"]["task_id"] == {"value": "new"}
    await site.ended("missed")
    assert [site.states(n) for n in ("done", "received", "missed")] == [
        ["FINISHED"],
        [],
        ["DROPPED"],
    ]

    (executor.sandbox / "exit").touch()
    ended = await site.ended("received")
    assert (ended.state, ended.reason) == (pb.TASK_FAILED, Status.REASON_EXECUTOR_TERMINATED)
    assert "status 9" in ended.message


@pytest.mark.parametrize("agent_settings", [{"executor_timeout": "50ms"}])
async def test_an_executor_that_never_subscribes_is_killed(site, executor):
    executor.launch("a")
    ended = await site.ended("a")
    assert (ended.state, ended.reason) == (
        pb.TASK_FAILED,
        Status.REASON_EXECUTOR_REGISTRATION_TIMEOUT,
    )


async def test_an_executor_cannot_be_handed_gpus_after_it_has_started(site, executor):
    executor.launch("a", resources="gpus:1")
    assert (await site.ended("a")).state == pb.TASK_ERROR
    await until(lambda: site.heard("executor_ended"))
    assert not list(site.work_dir.glob("sandboxes/*"))


async def test_bad_calls_are_refused_and_protobuf_is_spoken(site, executor, monkeypatch):
    await executor.start("a")
    assert await executor.post("UPDATE", {"status": status("a", "TASK_RUNNING")}) == 403

    call = executor_pb2.Call(**IDS, type="SUBSCRIBE").SerializeToString()
    headers = dict.fromkeys(["Content-Type", "Accept"], "application/x-protobuf")
    stream = await executor.session.post(executor.url, data=call, headers=headers)
    first = await stream.content.readexactly(int(await stream.content.readline()))
    assert executor_pb2.Event.FromString(first).subscribed.executor_info == executor.record.info

    for bad in status("a", "TASK_STAGING"), status("a", "TASK_RUNNING", uuid=""), {}:
        assert await executor.post("UPDATE", {"status": bad}) == 400
    assert await executor.post("NO_SUCH_CALL", {}) == 400
    assert await executor.post("HEARTBEAT", {}, executor_id={"value": "other"}) == 400
    assert await executor.post("HEARTBEAT", {}) == 202
    state_url = executor.url.replace("/api/v1/executor", "/state")
    assert (await (await executor.session.get(state_url)).json())["id"] == site.agent.info.id.value

    own = os.geteuid()
    monkeypatch.setattr(os, "geteuid", lambda: own + 1)
    assert await executor.post("HEARTBEAT", {}) == 403
    assert (await executor.session.get(state_url)).status == 403
    assert site.states("a") == []


async def test_text_that_is_not_utf_8_is_mended(site, executor):
    """The master would refuse the report, and drop the agent's link each time that it came."""
    await executor.start("a")
    await executor.subscribe()
    sent = Status(task_id={"value": "a"}, state="TASK_FAILED", uuid=b"u" * 16, message="caf?")
    call = executor_pb2.Call(type="UPDATE", update={"status": sent}, **IDS)
    body = call.SerializeToString().replace(b"caf?", b"caf\xe9")
    headers = {"Content-Type": "application/x-protobuf"}
    async with executor.session.post(executor.url, data=body, headers=headers) as response:
        assert response.status == 202
    assert (await site.ended("a")).message == "caf\ufffd"


def test_the_kernel_names_the_user_at_the_other_end():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = socket.create_connection(listener.getsockname())
        accepted, peer = listener.accept()
        with client, accepted:
            assert find_peer(peer, listener.getsockname()).uid == os.geteuid()
            if os.geteuid() == 0:
                os.fchown(client.fileno(), 4242, -1)
                assert find_peer(peer, listener.getsockname()).uid == 4242
            client.close()
            assert find_peer(peer, listener.getsockname()) is None


async def test_a_failed_task_takes_its_group_with_it_and_no_other(site):
    default = orders.executor("default")

    def group(start, **commands):
        items = [orders.item(name, line, executor=default) for name, line in commands.items()]
        site.send(orders.launch_in(default, *items, start=start, group=True))

    group(True, setup="true", service="sleep 600")
    group(False, failing="exit 1", sidecar="sleep 600")
    assert (await site.ended("sidecar")).state == pb.TASK_KILLED
    assert (await site.ended("setup")).executor_id.value == "default"
    assert (site.states("service"), site.heard("executor_ended")) == (["RUNNING"], [])

    site.send(Order(shutdown_executor={"launch_id": "default"}))
    await until(lambda: site.heard("executor_ended"))
    assert site.states("service")[-1] == "KILLED"
