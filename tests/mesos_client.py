"""A Mesos client for tests. It speaks plain JSON, and shares no code with the server."""

import asyncio
import json
from dataclasses import dataclass

import aiohttp

from prorata_agent.node import Node
from prorata_agent.service import AgentService

SCHEDULER = "/api/v1/scheduler"
PATIENCE_SECONDS = 60


@dataclass
class Answer:
    status: int
    body: bytes
    headers: dict

    @property
    def text(self):
        return self.body.decode()

    @property
    def json(self):
        assert self.status == 200, self.text
        return json.loads(self.body)


class Client:
    def __init__(self, master):
        self.master = master
        self.url = f"http://127.0.0.1:{master.http_port}"
        self.session = aiohttp.ClientSession(self.url)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.session.close()

    async def open(self, method, path, *, principal="admin", headers=(), **options):
        credential = (
            {"Authorization": f"Bearer {self.master.token(principal)}"} if principal else {}
        )
        return await self.session.request(
            method, path, headers=credential | dict(headers), allow_redirects=False, **options
        )

    async def request(self, method, path, **options):
        async with await self.open(method, path, **options) as response:
            return Answer(response.status, await response.read(), response.headers)

    async def get(self, path, **options):
        return (await self.request("GET", path, **options)).json

    async def operate(self, kind, body=None, **options):
        return await self.request("POST", "/api/v1", json=call(kind, body), **options)

    async def ask(self, kind, body=None, **options):
        return (await self.operate(kind, body, **options)).json[kind.lower()]

    async def watch(self, **options):
        return Stream(await self.open("POST", "/api/v1", json=call("SUBSCRIBE"), **options))

    async def try_subscribing(self, principal="admin", **info):
        response = await self.open("POST", SCHEDULER, json=subscribe(**info), principal=principal)
        return Framework(response, self, principal)

    async def subscribe(self, principal="admin", **info):
        framework = await self.try_subscribing(principal, **info)
        framework.subscribed = await framework.next("SUBSCRIBED")
        framework.id = framework.subscribed["framework_id"]
        return framework


class Stream:
    def __init__(self, response):
        self.response = response
        self.seen = []
        self._unclaimed = []

    async def record(self):
        """None at the end of the stream."""
        async with asyncio.timeout(PATIENCE_SECONDS):
            length = await self.response.content.readline()
            return await self.response.content.readexactly(int(length)) if length else None

    async def next(self, kind, wanted=lambda body: True):
        """The body of the earliest such event that has not been asked for yet."""
        async with asyncio.timeout(PATIENCE_SECONDS):
            while True:
                for event in self._unclaimed:
                    if event["type"] == kind and wanted(event.get(kind.lower())):
                        self._unclaimed.remove(event)
                        return event.get(kind.lower())
                record = await self.record()
                assert record, f"the stream ended before {kind}: {self.seen}"
                self.seen.append(json.loads(record))
                self._unclaimed.append(self.seen[-1])
                await self._note(self.seen[-1])

    async def rest(self):
        """The events until the stream ends."""
        events = []
        while record := await self.record():
            events.append(json.loads(record))
        return events

    async def _note(self, event):
        pass


class Framework(Stream):
    """It acknowledges each update as it reads it."""

    def __init__(self, response, client, principal):
        super().__init__(response)
        self.client = client
        self.principal = principal
        self.headers = {"Mesos-Stream-Id": response.headers.get("Mesos-Stream-Id", "")}

    async def call(self, kind, body=None, **options):
        options = {"principal": self.principal, "headers": self.headers} | options
        message = call(kind, body) | {"framework_id": self.id}
        return await self.client.request("POST", SCHEDULER, json=message, **options)

    async def offer(self):
        return (await self.next("OFFERS"))["offers"][0]

    async def accept(self, offer, *operations):
        body = {
            "offer_ids": [offer["id"]],
            "operations": operations,
            "filters": {"refuse_seconds": 0},
        }
        answer = await self.call("ACCEPT", body)
        assert answer.status == 202, answer.text

    async def launch(self, task_id, command, **fields):
        offer = await self.offer()
        await self.accept(offer, launch(task(offer, task_id, command, **fields)))
        return offer

    async def status(self, task_id, wanted=None):
        """The task's next status that is `wanted`, or else the one that ends it."""

        def matches(update):
            status = update["status"]
            ended = status["state"] not in ("TASK_STAGING", "TASK_STARTING", "TASK_RUNNING")
            return status["task_id"]["value"] == task_id and (ended or (wanted and wanted(status)))

        return (await self.next("UPDATE", matches))["status"]

    async def running(self, task_id):
        status = await self.status(task_id, lambda status: status["state"] == "TASK_RUNNING")
        assert status["state"] == "TASK_RUNNING", status

    async def _note(self, event):
        status = event.get("update", {}).get("status", {})
        if "uuid" in status:
            await self.call("ACKNOWLEDGE", {k: status[k] for k in ("agent_id", "task_id", "uuid")})


def call(kind, body=None):
    return {"type": kind} | ({} if body is None else {kind.lower(): body})


def subscribe(**info):
    message = call("SUBSCRIBE", {"framework_info": {"user": "", "name": "reports"} | info})
    return message | ({"framework_id": info["id"]} if "id" in info else {})


def capabilities(*names):
    return [{"type": name} for name in names]


def scalar(name, value, **fields):
    return {"name": name, "type": "SCALAR", "scalar": {"value": value}, **fields}


def task(offer, task_id, command, **fields):
    return {
        "name": task_id,
        "task_id": {"value": task_id},
        "agent_id": offer["agent_id"],
        "resources": [scalar("cpus", 0.5), scalar("mem", 128)],
        "command": {"value": command} if isinstance(command, str) else command,
    } | fields


def launch(*tasks):
    return call("LAUNCH", {"task_infos": tasks})


def group(*tasks):
    executor = {
        "type": "DEFAULT",
        "executor_id": {"value": "pod"},
        "resources": [scalar("mem", 32)],
    }
    return call("LAUNCH_GROUP", {"executor": executor, "task_group": {"tasks": tasks}})


async def eventually(probe):
    """The first true value of the coroutine function `probe`."""
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not (value := await probe()):
            await asyncio.sleep(0.02)
        return value


class LiveAgent:
    """A real agent, from when the master knows it."""

    def __init__(self, client, work_dir):
        self._client = client
        self._work_dir = work_dir

    async def __aenter__(self):
        await self._start()
        return self

    async def __aexit__(self, *_):
        await self._service.stop()

    async def restart(self):
        await self._service.stop(keep_tasks=True)
        await self._start()

    async def _start(self):
        master, node = self._client.master, Node(hostname="localhost", labels={"rack": "r1"})
        self._service = AgentService(master.settings, master.agent_endpoint, self._work_dir, node)
        await self._service.start()
        await eventually(self._is_active)

    async def _is_active(self):
        return any(agent["active"] for agent in (await self._client.get("/slaves"))["slaves"])
