"""A real master, two agents and the queue in this process, joined by gRPC and without Ray."""

import asyncio
import contextlib

import pytest

from prorata_agent.node import Node
from prorata_agent.service import AgentService
from prorata_core.resources import parse_resources
from prorata_jobs.service.server import QueueServer
from prorata_sdk import Operator
from prorata_sdk.jobs import JobClient


@pytest.fixture
def master_settings():
    return {
        "allocation_interval": 0.05,
        "reclaim_grace": 1,
        "agent": {"kill_grace": 1},
        "principals": {name: {"roles": ["eng"]} for name in ("ads-team", "build-team")},
        "providers": [
            {"name": "solver", "type": "pool", "scope": "external", "resources": {"seats": 1}}
        ],
    }


class Cluster:
    def __init__(self, master, directory, stack, store=None):
        self.store = store
        self.master, self.directory, self._stack = master, directory, stack
        self.state_dir = directory / "queue"
        self.agents = {}

    def new_queue(self):
        archive_dir, settings = self.directory / "job-logs", self.master.settings.logs
        return QueueServer(self.master.endpoint, self.state_dir, archive_dir, settings, self.store)

    async def start(self):
        self.queue = self.new_queue()
        self._stack.push_async_callback(lambda: self.queue.stop())
        await self.queue.start()
        self.jobs = await self.client_of("admin")
        self.operator = await self._stack.enter_async_context(Operator(self.master.endpoint))

    async def add_agents(self, count=1):
        """Each has 2 CPUs, and the label zone=a, zone=b and so on."""
        await asyncio.gather(*map(self._add_agent, range(count)))

    async def restart_queue(self):
        await self.queue.stop()
        self.queue = self.new_queue()
        await self.queue.start()

    async def client_of(self, principal):
        return await self._stack.enter_async_context(JobClient(self.master.endpoint_of(principal)))

    async def sh(self, script, *arguments, **options):
        """Submit a script, in which $T is a directory that the test can see."""
        env = {"T": str(self.directory)}
        return (await self.jobs.submit(["sh", "-c", script], *arguments, env=env, **options)).id

    async def output(self, job_id, **options):
        return b"".join([c.data async for c in self.jobs.logs(job_id, follow=True, **options)])

    async def until(self, job_id, condition):
        async with asyncio.timeout(60):
            while not condition(job := await self.jobs.get(job_id)):
                await asyncio.sleep(0.02)
        return job

    async def _add_agent(self, index):
        settings, port = self.master.settings, 21_000 + 10 * index
        resources = parse_resources(f"cpus:2;mem:2048;disk:1024;ports:[{port}-{port + 9}]")
        own = settings.agent.model_copy(update={"resources": resources})
        agent = AgentService(
            settings.model_copy(update={"agent": own}),
            self.master.agent_endpoint,
            self.directory / f"agent-{index}",
            Node(id=f"node-{index}", labels={"zone": "abc"[index]}),
        )
        await agent.start()
        self.agents[index] = agent
        self._stack.push_async_callback(agent.stop)
        async with asyncio.timeout(60):
            while agent.info.id not in [a.agent_info.id for a in await self._listed_agents()]:
                await asyncio.sleep(0.005)

    async def _listed_agents(self):
        return (await self.operator.agents()).agents


@pytest.fixture
def queue_store():
    """Override it with a URL, for a queue that keeps everything in PostgreSQL."""
    return


@pytest.fixture
async def cluster(master, tmp_path, queue_store):
    """With no agents yet."""
    async with contextlib.AsyncExitStack() as stack:
        cluster = Cluster(master, tmp_path, stack, queue_store)
        await cluster.start()
        yield cluster
