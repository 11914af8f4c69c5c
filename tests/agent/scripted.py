"""A real agent with real processes, under a master that says only what a test tells it to."""

import asyncio
import itertools
import time

import psutil

from prorata_agent.node import Node
from prorata_agent.service import AgentService
from prorata_core import rpc
from prorata_core.endpoint import Endpoint
from prorata_core.refusals import refusal_from_wire
from prorata_core.settings import parse_settings
from prorata_core.states import TERMINAL_TASK_STATES
from prorata_core.wire import agent_link_pb2_grpc
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.agent_link_pb2 import Order, Orders
from tests.agent import orders


async def until(condition, timeout_seconds=30):
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still {value!r} after {timeout_seconds} s"
        await asyncio.sleep(0.005)
    return value


def is_dead(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class ScriptedMaster(agent_link_pb2_grpc.AgentLinkServicer):
    def __init__(self):
        self.greeting = orders.registered()
        self.reports = []
        self.updates = {}
        self._outbox = None
        self._requests = itertools.count(1)

    async def start(self):
        self._server = rpc.new_server()
        agent_link_pb2_grpc.add_AgentLinkServicer_to_server(self, self._server)
        self.endpoint = Endpoint(f"127.0.0.1:{rpc.listen(self._server, '127.0.0.1', 0)}", "secret")
        await self._server.start()

    async def stop(self):
        await self._server.stop(None)

    async def Connect(self, batches, context):
        outbox = self._outbox = rpc.Outbox()
        outbox.put(self.greeting)
        reader = asyncio.create_task(self._read(batches))
        try:
            async for batch in outbox.batches():
                yield Orders(orders=batch)
        finally:
            reader.cancel()

    async def _read(self, batches):
        async for batch in batches:
            for report in batch.reports:
                self.reports.append(report)
                known = [u for task in report.register.tasks for u in task.unacknowledged]
                for update in [report.update] if report.HasField("update") else known:
                    heard = self.updates.setdefault(update.launch_id, {})
                    assert heard.setdefault(update.sequence, update.status) == update.status

    def send(self, *sent):
        self._outbox.extend(sent)

    def hang_up(self):
        self._outbox.close()

    def heard(self, kind):
        return [getattr(report, kind) for report in self.reports if report.HasField(kind)]

    def statuses(self, name):
        return list(self.updates.get(name, {}).values())

    def states(self, name):
        return [pb.TaskState.Name(s.state).removeprefix("TASK_") for s in self.statuses(name)]

    async def running(self, name):
        """The pid of its process."""
        status = (await until(lambda: self.statuses(name)))[0]
        assert status.state == pb.TASK_RUNNING, status
        return status.container_status.executor_pid

    async def ended(self, name):
        await until(lambda: any(s.state in TERMINAL_TASK_STATES for s in self.statuses(name)))
        return self.statuses(name)[-1]

    async def run(self, name, *arguments, **keywords):
        self.send(orders.launch(name, *arguments, **keywords))
        return await self.ended(name)

    async def ask(self, task_id, path, **fields):
        request = next(self._requests)
        asked = {"framework_id": orders.FRAMEWORK, "task_id": task_id, "path": path}
        self.send(Order(file_question={"request": request, **asked, **fields}))
        [answer] = await until(
            lambda: [a for a in self.heard("file_answer") if a.request == request]
        )
        if answer.HasField("refusal"):
            raise refusal_from_wire(answer.refusal)
        return answer

    async def read(self, task_id, path="stdout"):
        return (await self.ask(task_id, path)).data.decode()


class Site(ScriptedMaster):
    def __init__(self, directory, agent_settings):
        super().__init__()
        self.work_dir = directory / "node"
        self.settings = parse_settings({"agent": agent_settings})
        self.node = Node()
        self.task_environment = {}
        self.agent = None

    async def start_agent(self):
        registrations = len(self.heard("register"))
        self.agent = AgentService(
            self.settings, self.endpoint, self.work_dir, self.node, self.task_environment
        )
        await self.agent.start()
        await until(lambda: len(self.heard("register")) > registrations)
        return self.heard("register")[-1]

    async def restart_agent(self):
        await self.agent.stop(keep_tasks=True)
        return await self.start_agent()

    async def close(self):
        self.hang_up()
        await self.stop()
        await self.agent.stop()

    def sandbox(self, name):
        [found] = (self.work_dir / "sandboxes").glob(f"{name}.*")
        return found

    async def line(self, name, file):
        """Waits for the task to write one."""
        await until(lambda: self.statuses(name))
        sandbox = self.sandbox(name)
        stdout = self.work_dir / "output" / sandbox.name / "stdout.0"
        path = stdout if file == "stdout" else sandbox / file
        await until(lambda: path.exists() and path.read_text().endswith("\n"))
        return path.read_text().strip()
