import asyncio
from contextlib import ExitStack

import pytest

from prorata_core.settings import parse_settings
from prorata_core.store import MemoryStore
from prorata_core.wire.common_pb2 import MasterInfo
from prorata_master.server.engine import Engine
from prorata_master.server.pacing import Cadence
from prorata_sim.clock import VirtualClock, VirtualLoop


def steps_in_a_second(cadence, start):
    """With a message in every millisecond."""
    steps = 0
    for now in (start + tick / 1000 for tick in range(1000)):
        if now >= cadence.next_step_at:
            cadence.count_step(now)
            steps += 1
    return steps


@pytest.fixture
def streams():
    with ExitStack() as stack:
        yield stack


def cadence_with(streams, agents, arrived_at=0.0):
    cadence = Cadence()
    for _ in range(agents):
        streams.enter_context(cadence.agent_stream(arrived_at))
    return cadence


@pytest.mark.parametrize(("agents", "steps"), [(16, 1000), (250, 200), (1000, 50), (9000, 50)])
def test_the_more_agents_a_busy_master_has_the_fewer_steps_it_takes(streams, agents, steps):
    cadence = cadence_with(streams, agents)
    steps_in_a_second(cadence, 8), steps_in_a_second(cadence, 9)
    assert steps_in_a_second(cadence, 10) == pytest.approx(steps, rel=0.2)
    streams.close()
    assert steps_in_a_second(cadence, 12) == 1000


def test_a_master_that_has_been_quiet_takes_a_run_of_steps_at_once(streams):
    cadence = cadence_with(streams, 9000)
    steps_in_a_second(cadence, 10)
    for _ in range(40):
        cadence.count_step(13)
    assert cadence.next_step_at <= 13


def test_steps_of_long_work_put_off_no_message_for_more_than_one_gap(streams):
    cadence = cadence_with(streams, 9000)
    for _ in range(1000):
        cadence.count_step(10)
    assert cadence.next_step_at == pytest.approx(10.02)


@pytest.mark.parametrize(("agents", "gap_seconds"), [(16, 0), (25, 0.05), (500, 0.1)])
def test_agents_that_come_in_a_crowd_share_steps(streams, agents, gap_seconds):
    cadence = cadence_with(streams, agents, arrived_at=10)
    for _ in range(100):
        cadence.count_step(10.5)
    assert max(0, cadence.next_step_at - 10.5) == pytest.approx(gap_seconds)


def test_the_engine_keeps_the_cadence_and_answers_each_call_within_one_gap(streams):
    loop = VirtualLoop(lambda: 0.0)
    clock = VirtualClock(loop)
    engine = Engine(parse_settings({}), MasterInfo(), MemoryStore(), clock)
    for _ in range(1000):
        streams.enter_context(engine.cadence.agent_stream(clock.steady()))

    async def waits():
        await asyncio.sleep(10)
        seconds = []
        for _ in range(100):
            asked_at = clock.steady()
            await engine.settled()
            seconds.append(clock.steady() - asked_at)
        await engine.stop()
        return seconds

    seconds = loop.run(waits())
    loop.close()
    assert seconds[:40] == [0] * 40
    assert seconds[60:] == pytest.approx([0.02] * 40, abs=0.002)
