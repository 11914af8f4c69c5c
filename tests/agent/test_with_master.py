"""What takes the real master: its word on who may read a sandbox, and a large registration."""

import asyncio
import base64
import fcntl
from contextlib import asynccontextmanager

import aiohttp
import pytest

from prorata_agent import master_link
from prorata_agent.service import AgentService
from prorata_core import limits, mesos_http, rpc
from prorata_sdk import Demand, Driver, Framework, Task
from tests.agent.scripted import until


@pytest.fixture
def master_settings(tmp_path):
    tmp_path.chmod(0o755)
    teams = {"ads-team": {"roles": ["ads"]}, "sales-team": {"roles": ["sales"]}}
    agent = {"resources": "cpus:100", "readable_paths": str(tmp_path)}
    return {"principals": teams, "agent": agent}


@pytest.fixture
async def agent(master, tmp_path):
    service = AgentService(master.settings, master.agent_endpoint, tmp_path / "node")
    await service.start()
    yield service
    await service.stop()


class Batch(Framework):
    def __init__(self, tasks):
        super().__init__(roles="ads", failover_seconds=600)
        self.waiting, self.running, self.ended = list(tasks), set(), {}

    async def on_start(self):
        self.driver.declare(Demand("cpus:1", count=len(self.waiting)))

    async def on_offers(self, offers):
        for offer in offers:
            while offer.room and self.waiting:
                offer.launch(self.waiting.pop())

    async def on_update(self, update):
        self.running.add(update.task_id)
        if update.ended:
            self.ended[update.task_id] = update


@asynccontextmanager
async def driven(master, *tasks):
    batch = Batch(tasks)
    running = asyncio.create_task(Driver(batch, master.endpoint_of("ads-team")).run())
    try:
        yield batch
    finally:
        batch.driver.stop()
        await running


async def test_sandbox_files_are_served_to_their_owner_and_to_no_web_page(master, agent, tmp_path):
    task = Task("printf 0123456789; ln -s /etc/passwd link", id="task")
    session = aiohttp.ClientSession(f"http://127.0.0.1:{agent.info.port}")
    async with driven(master, task) as batch, session:
        await until(lambda: batch.ended)
        top = f"/frameworks/{batch.driver.id}/executors/task/runs/latest"
        [real] = (tmp_path / "node" / "sandboxes").iterdir()

        def get(route, who="ads-team", headers=(), **query):
            token = {"Authorization": f"Bearer {master.token(who)}"} if who else {}
            query = {"path": f"{top}/stdout"} | query
            return session.get(f"/files/{route}", params=query, headers=token | dict(headers))

        async def call(kind, who="ads-team", **body):
            basic = base64.b64encode(f"{who}:{master.token(who)}".encode()).decode()
            sent = {"type": kind, kind.lower(): body or None}
            answer = await session.post(
                "/api/v1", json=sent, headers={"Authorization": f"Basic {basic}"}
            )
            return (await answer.json())[kind.lower()] if answer.ok else answer.status

        assert await (await get("read", offset=3, length=2)).json() == {"data": "34", "offset": 3}
        assert await (await get("read", "admin")).json() == {"data": "", "offset": 10}
        download = await get("download", path=f"{real}/stdout")
        assert (await download.read(), download.content_type) == (
            b"0123456789",
            "application/octet-stream",
        )
        listing = await (await get("browse", path=top)).json()
        assert [(entry["path"], entry["mode"][0]) for entry in listing] == [
            (f"{top}/link", "l"),
            (f"{top}/stderr", "-"),
            (f"{top}/stdout", "-"),
        ]
        assert await call("READ_FILE", path=f"{top}/stdout", offset=7) == {
            "size": 10,
            "data": "Nzg5",
        }
        assert len((await call("LIST_FILES", path=str(real)))["file_infos"]) == 3
        assert await call("GET_VERSION") == {"version_info": {"version": mesos_http.MESOS_VERSION}}
        assert await call("GET_HEALTH") == {"healthy": True}

        assert await call("GET_HEALTH", "stranger") == 401
        assert await call("READ_FILE", "sales-team", path=f"{top}/stdout", offset=0) == 403
        assert await call("LAUNCH_CONTAINER") == 501
        for route in "read", "browse", "download":
            for keywords, status in [
                ({"who": None}, 401),
                ({"who": "sales-team"}, 403),
                ({"headers": {"Origin": "http://other.test"}}, 403),
                ({"headers": {"Host": "rebound.test"}}, 403),
                ({"path": f"{top}/link"}, 403),
                ({"path": f"{real}/../../checkpoint"}, 403),
                ({"path": "/etc/passwd"}, 404),
            ]:
                assert (await get(route, **keywords)).status == status, (route, keywords)
        assert (await get("read", offset="ten")).status == 400


async def test_results_that_outgrow_a_message_while_the_master_is_away_all_arrive(
    master, agent, tmp_path, monkeypatch
):
    count = 4
    small = [(name, 2 << 20 if "receive" in name else value) for name, value in rpc._SERVER_OPTIONS]
    monkeypatch.setattr(rpc, "_SERVER_OPTIONS", small)
    monkeypatch.setattr(master_link, "_REGISTER_PART_BYTES", 1 << 19)
    line = f"flock -s {tmp_path}/gate truncate -s {limits.RESULT_BYTES} result; touch done"
    with (tmp_path / "gate").open("w") as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        async with driven(master, *[Task(line, result_file="result")] * count) as batch:
            await until(lambda: len(batch.running) == count)
            await master.stop()
            gate.close()
            await until(lambda: len(list(tmp_path.glob("node/sandboxes/*/done"))) == count)
            await master.start()
            await until(lambda: len(batch.ended) == count)
    assert {len(update.data) for update in batch.ended.values()} == {limits.RESULT_BYTES}
