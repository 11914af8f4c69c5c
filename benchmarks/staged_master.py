"""A real master in this process, with peers that only hand it events, and a watch on its loop."""

import asyncio
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Iterable, Sequence
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp

from prorata_core import __version__
from prorata_core.access import ADMIN, AGENT, OPEN
from prorata_core.resources import parse_resources
from prorata_core.resources.messages import resources_to_wire
from prorata_core.settings import RoleSettings, parse_settings
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire import master_pb2, scheduler_pb2
from prorata_core.wire.agent_link_pb2 import Report
from prorata_master.allocator.model import as_revocable
from prorata_master.protocol.state.events import AgentReported, OperatorCalled
from prorata_master.server.engine import Engine, Link
from prorata_master.server.server import MasterServer

Call = master_pb2.Call

_TICK_SECONDS = 0.001
_REST_SECONDS = 0.02
_Can = pb.FrameworkInfo.Capability
_CAPABILITIES = _Can.MULTI_ROLE, _Can.PARTITION_AWARE, _Can.REVOCABLE_RESOURCES


class Stall(NamedTuple):
    cpu_seconds: float
    """The most CPU time, of all threads, that passed between two turns of the master's loop."""
    seconds: float
    """The same by the clock, which counts other processes too."""
    whole_seconds: float
    """How long it took until all the work was done."""


async def watch(work: Awaitable[object]) -> Stall:
    loop, began = asyncio.get_running_loop(), time.monotonic()
    last, longest = (time.process_time(), began), (0.0, 0.0)
    timer: asyncio.TimerHandle

    def tick() -> None:
        nonlocal last, longest, timer
        now = time.process_time(), time.monotonic()
        last, longest = now, (max(longest[0], now[0] - last[0]), max(longest[1], now[1] - last[1]))
        timer = loop.call_later(_TICK_SECONDS, tick)

    timer = loop.call_later(_TICK_SECONDS, tick)
    await work
    timer.cancel()
    tick()
    timer.cancel()
    return Stall(*longest, time.monotonic() - began)


def demand(name: str, shape: str, count: int = 1, **fields: Any) -> scheduler_pb2.Demand:
    amounts = pb.Quantities(amounts=parse_resources(shape).quantities.to_floats())
    return scheduler_pb2.Demand(id=name, shape=amounts, count=count, **fields)


class Framework(NamedTuple):
    link: Link
    info: pb.FrameworkInfo


class Stage:
    """Its peers read nothing that they are sent."""

    def __init__(self, directory: Path, links: ExitStack) -> None:
        timeouts = {"offer_timeout": 3600, "agent_timeout": 3600}
        self._settings = parse_settings({"grpc_port": 0, "http_port": 0} | timeouts)
        self._directory = directory
        self._links = links

    @property
    def engine(self) -> Engine:
        return self.server.engine

    async def start(self) -> None:
        self.server = MasterServer(self._settings, OPEN, self._directory)
        await self.server.start()

    async def rest(self) -> None:
        """Until the master has nothing more to do at once."""
        while True:
            await self.engine.settled()
            if (self.engine.core.next_wake() or 0) > time.time():
                return
            await asyncio.sleep(_REST_SECONDS)

    async def ask(self, kind: str, **body: Any) -> master_pb2.Response:
        """The answer is encoded, as gRPC would do on the master's thread."""
        fields: dict[str, Any] = {kind: body} if body else {}
        call = Call(type=Call.Type.Value(kind.upper()), **fields)
        response = await self.engine.execute(ADMIN, call)
        response.SerializeToString()
        return response

    async def change(self, kind: str, **body: Any) -> None:
        await self.ask(kind, **body)
        await self.rest()

    async def set_roles(self, roles: dict[str, dict[str, Any]]) -> None:
        configs = [RoleSettings(**own).to_wire(role) for role, own in roles.items()]
        await self.change("update_roles", roles=configs)

    async def http(self, path: str, call: str = "") -> None:
        url = f"http://127.0.0.1:{self.server.http_port}{path}"
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            asking = session.post(url, json={"type": call}) if call else session.get(url)
            async with asking as response:
                async for _ in response.content.iter_any():
                    pass

    async def subscribe_to_events(self) -> None:
        with self.engine.link(ADMIN) as link:
            self.engine.submit(OperatorCalled(link.id, ADMIN, Call(type=Call.SUBSCRIBE)))
            master_pb2.Events(events=await anext(link.batches())).SerializeToString()

    async def framework(self, roles: Iterable[str], **subscribe: Any) -> Framework:
        """Unless it is given `demands`, it declares that it wants nothing."""
        capabilities = [_Can(type=each) for each in _CAPABILITIES]
        info = pb.FrameworkInfo(user="", name="bench", roles=roles, capabilities=capabilities)
        framework = Framework(self._links.enter_context(self.engine.link()), info)
        subscribe.setdefault("demands", [{"role": role} for role in info.roles])
        await self.call(framework, "subscribe", framework_info=info, **subscribe)
        info.id.value = self.engine.core.state.framework_links[framework.link.id].id
        return framework

    async def call(self, framework: Framework, kind: str, **body: Any) -> None:
        fields: dict[str, Any] = {} if kind == "teardown" else {kind: body}
        call = scheduler_pb2.Call(type=scheduler_pb2.Call.Type.Value(kind.upper()), **fields)
        await self.engine.call(framework.link, ADMIN, call)
        await self.rest()

    async def agents(
        self,
        sizes: Sequence[str],
        owner: Framework | None = None,
        tasks: Sequence[Sequence[str]] = (),
        *,
        borrowed: bool = False,
        **terms: Any,
    ) -> None:
        """Agents a0, a1 and so on join, each running the `tasks` that have its number."""
        for number, size in enumerate(sizes):
            name = f"a{number}"
            info = pb.AgentInfo(id=pb.AgentID(value=name), hostname=name)
            info.resources.extend(resources_to_wire(parse_resources(size)))
            register = Report.Register(agent_info=info, version=__version__)
            for place, shape in enumerate(tasks[number] if tasks else ()):
                assert owner
                resources, task_id = parse_resources(shape), f"{name}-{place}"
                task = pb.Task(
                    name=task_id,
                    task_id=pb.TaskID(value=task_id),
                    launch_id=task_id,
                    framework_id=owner.info.id,
                    agent_id=info.id,
                    state=pb.TASK_RUNNING,
                    role=owner.info.roles[0],
                    launched_at=time.time(),
                    resources=resources_to_wire(as_revocable(resources) if borrowed else resources),
                    **terms,
                )
                task.statuses.add(task_id=task.task_id, state=task.state, timestamp=time.time())
                register.tasks.add(task=task)
            link = self._links.enter_context(self.engine.link())
            self.engine.submit(AgentReported(link.id, AGENT, Report(register=register)))
            if number % 200 == 199:
                await self.engine.settled()
        await self.rest()
        assert len(self.engine.core.state.agent_links) == len(sizes), "an agent was refused"


@asynccontextmanager
async def staged() -> AsyncIterator[Stage]:
    with tempfile.TemporaryDirectory() as directory, ExitStack() as links:
        stage = Stage(Path(directory), links)
        await stage.start()
        try:
            yield stage
        finally:
            await stage.server.stop()
