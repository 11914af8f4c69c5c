"""The engine and the master together, while the machine's wall clock is set."""

import asyncio
import contextlib

import pytest

from prorata_core.access import ADMIN, AGENT
from prorata_core.resources import parse_resources
from prorata_core.resources.messages import resources_to_wire
from prorata_core.settings import parse_settings
from prorata_core.store import RecordStore
from prorata_core.wire import agent_link_pb2, master_pb2, scheduler_pb2
from prorata_core.wire import common_pb2 as pb
from prorata_master.protocol import STORE_VERSION
from prorata_master.protocol.state.events import AgentReported, FrameworkCalled
from prorata_master.server.engine import Engine
from prorata_sim.clock import VirtualClock, VirtualLoop

Event = scheduler_pb2.Event
STEPS = [3600, -3600, 25, -25]


@pytest.fixture
def on_a_machine(tmp_path):
    machine = VirtualClock(VirtualLoop())

    async def run(scenario):
        with contextlib.closing(RecordStore(tmp_path / "master.db", STORE_VERSION)) as store:
            engine = Engine(parse_settings({}), pb.MasterInfo(id="", ip=0, port=0), store, machine)
            await scenario(engine, machine)
            engine.validate()
            await engine.stop()

    yield lambda scenario: machine.loop.run(run(scenario))
    machine.loop.close()


def register(engine, link):
    resources = resources_to_wire(parse_resources("cpus:1;mem:1024"))
    info = pb.AgentInfo(id={"value": "a"}, hostname="a", resources=resources)
    report = agent_link_pb2.Report(register={"agent_info": info, "version": "test"})
    engine.submit(AgentReported(link.id, AGENT, report))


def subscribe(engine, link):
    info = {"user": "", "name": "f", "failover_timeout": 30}
    call = scheduler_pb2.Call(type="SUBSCRIBE", subscribe={"framework_info": info})
    engine.submit(FrameworkCalled(link.id, ADMIN, call))


async def ask(engine, kind):
    return getattr(await engine.execute(ADMIN, master_pb2.Call(type=kind.upper())), kind)


@pytest.mark.parametrize("step", STEPS)
def test_offers_and_heartbeats_keep_their_pace(on_a_machine, step):
    async def scenario(engine, machine):
        heard = []
        with engine.link() as agent, engine.link() as framework:
            register(engine, agent)
            subscribe(engine, framework)
            machine.loop.call_later(7, setattr, machine, "ahead_seconds", step)
            async for batch in framework.batches():
                heard += [(event.type, round(machine.steady())) for event in batch]
                if any(kind == Event.RESCIND for kind, _ in heard):
                    break
        assert [at for kind, at in heard if kind == Event.RESCIND] == [30]
        assert [at for kind, at in heard if kind == Event.HEARTBEAT][:5] == [5, 10, 15, 20, 25]

    on_a_machine(scenario)


@pytest.mark.parametrize("step", STEPS)
def test_absent_peers_get_their_whole_timeout_and_timestamps_follow_the_clock(on_a_machine, step):
    async def scenario(engine, machine):
        async def awaited():
            agents = (await ask(engine, "get_agents")).agents
            return len(agents), len((await ask(engine, "get_frameworks")).frameworks)

        with engine.link() as agent, engine.link() as framework:
            register(engine, agent)
            subscribe(engine, framework)
        await asyncio.sleep(10)
        machine.ahead_seconds = step
        await asyncio.sleep(19)
        assert await awaited() == (1, 1)
        await asyncio.sleep(2)
        assert await awaited() == (0, 0)
        [ended] = (await ask(engine, "get_frameworks")).completed_frameworks
        assert ended.unregistered_time.nanoseconds / 1e9 == pytest.approx(machine.now() - 1, abs=1)

    on_a_machine(scenario)
