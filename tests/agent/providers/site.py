"""A real master, real agents and frameworks that a test steers, over gRPC and without Ray."""

import asyncio

from prorata_agent.node import Node
from prorata_agent.service import AgentService
from prorata_core.resources import Kind
from prorata_core.resources.messages import resources_from_wire
from prorata_core.wire.master_pb2 import Call
from prorata_sdk import Demand, Driver, Framework, Task, WholeAgents
from tests.agent.providers.rig import cancel, until


class Site:
    def __init__(self, master, operator, root):
        self.master, self.operator, self.root = master, operator, root
        self.agents = {}
        self._running = []

    async def agent(self, name="a", **labels):
        """Returns its id. A name that was used before gives that agent again."""
        node = Node(hostname=name, labels=labels)
        service = AgentService(
            self.master.settings, self.master.agent_endpoint, self.root / name, node
        )
        await service.start()
        self.agents[name] = service

        async def has_registered():
            agents = (await self.operator.agents()).agents
            return any(agent.agent_info.id == service.info.id and agent.active for agent in agents)

        await eventually(has_registered)
        return service.info.id.value

    async def stop_agent(self, name, **options):
        await self.agents.pop(name).stop(**options)

    async def lose_agent(self, name):
        gone = Call.MarkAgentGone(agent_id=self.agents[name].info.id)
        await self.stop_agent(name)
        await self.operator.execute(Call(type=Call.MARK_AGENT_GONE, mark_agent_gone=gone))

    async def framework(self, role="eng", *, whole_offers=False):
        whole_agents = WholeAgents(external=True) if whole_offers else None
        framework = Steered(roles=role, whole_agents=whole_agents)
        self._run(Driver(framework, self.operator.endpoint).run())
        await until(lambda: framework.driver.connected)
        return framework

    def serve(self, provider, *agents):
        return self._run(provider.serve(*(self.root / name for name in agents or self.agents)))

    async def total(self, resource):
        return (await self.operator.roles()).total.amounts.get(resource, 0)

    async def until_total(self, resource, amount):
        async def is_reached():
            return await self.total(resource) == amount

        await eventually(is_reached)

    async def volumes(self):
        """MiB by id."""
        listed = resources_from_wire(volume.resource for volume in await self.operator.volumes())
        return {kind.volume.id: kind.size / 1000 for kind in listed}

    async def close(self):
        await asyncio.gather(*(service.stop() for service in self.agents.values()))
        for task in self._running:
            await cancel(task)

    def _run(self, coroutine):
        self._running.append(asyncio.create_task(coroutine))
        return self._running[-1]


class Steered(Framework):
    """Holds every offer, and keeps the latest news of each task and operation."""

    def __init__(self, **identity):
        super().__init__(**identity)
        self.offers, self.rescinded, self.news = [], [], {}

    async def on_offers(self, offers):
        for offer in offers:
            offer.hold()
        self.offers += offers

    async def on_rescinded(self, offer):
        self.rescinded.append(offer)

    async def on_update(self, update):
        self.news[update.task_id] = update

    async def on_operation(self, update):
        self.news[update.operation_id] = update

    async def offer(self, wanted=lambda kind: True):
        """One with a kind that is `wanted`. Others go back, to be merged with what comes free."""

        def find():
            while self.offers:
                offer = self.offers.pop(0)
                if offer.open and offer.resources.where(wanted):
                    return offer
                offer.decline(0)
            return None

        return await until(find)

    async def start(self, command, shape="cpus:1", **demand):
        self.driver.declare(Demand(shape, **demand))
        return (await self.offer()).launch(Task(command, result_file="out"))

    async def started(self, command, shape="cpus:1", **demand):
        task_id = await self.start(command, shape, **demand)
        await until(lambda: task_id in self.news and self.news[task_id].state.name == "RUNNING")
        return task_id

    async def outcome(self, identifier):
        await until(lambda: identifier in self.news and self.news[identifier].ended)
        return self.news[identifier]

    async def succeed(self, *identifiers):
        for identifier in identifiers:
            update = await self.outcome(identifier)
            assert update.succeeded, update
        return update

    async def output(self, command, shape="cpus:1", **demand):
        task_id = await self.start(f"({command}) > out", shape, **demand)
        return (await self.succeed(task_id)).data.decode().strip()


def is_seat(kind: Kind):
    return kind.name == "seats"


async def eventually(condition, timeout_seconds=30):
    async with asyncio.timeout(timeout_seconds):
        while not await condition():
            await asyncio.sleep(0.01)
