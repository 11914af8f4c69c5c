"""Real supervisors of two generations under one agent."""

import asyncio
import os
import signal

import pytest

from prorata_agent.supervisor import generations
from prorata_core.settings import parse_settings
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.agent_link_pb2 import Order
from tests.agent import orders
from tests.agent.scripted import is_dead, until

WAIT = "echo before; until [ -e go ]; do sleep 0.05; done; echo after; exit 7"


@pytest.fixture
def upgrade(site, monkeypatch):
    async def restart_as(version="9.0.0"):
        earlier = site.agent.supervisor_pid
        monkeypatch.setattr(generations, "__version__", version)
        await site.restart_agent()
        assert site.agent.supervisor_pid != earlier
        return earlier

    return restart_as


async def start(site, name, command=WAIT, **fields):
    site.send(orders.launch(name, command, **fields))
    await site.line(name, "stdout")
    return await site.running(name)


async def test_an_earlier_supervisor_stays_for_its_tasks_and_no_longer(site, upgrade):
    await start(site, "old")
    earlier = await upgrade()
    new = await start(site, "new")
    assert not is_dead(earlier)

    (site.sandbox("old") / "go").touch()
    assert (await site.ended("old")).exit_code == 7
    assert await site.read("old") == "before\nafter\n"
    await until(lambda: is_dead(earlier))
    await until(lambda: len(list(site.work_dir.glob("supervisor-*"))) == 3)
    assert not is_dead(new)
    assert site.states("new") == ["RUNNING"]


async def measure(site, name):
    site.reports.clear()
    site.send(Order(measure={"launch_id": name}))
    [measured] = await until(lambda: site.heard("measured"))
    return measured


async def test_a_task_is_measured_by_the_supervisor_that_has_it(site, upgrade):
    await start(site, "old")
    await upgrade()
    async with asyncio.timeout(60):
        while not (await measure(site, "old")).used.peak_memory_bytes:
            await asyncio.sleep(0.05)
    assert not (await measure(site, "unknown")).HasField("used")


async def test_an_idle_supervisor_is_replaced_at_once(site, upgrade):
    earlier = await upgrade()
    await until(lambda: is_dead(earlier))


async def test_a_task_that_ends_between_two_agents_keeps_its_exit_code(site, monkeypatch):
    pid = await start(site, "old")
    await site.agent.stop(keep_tasks=True)
    (site.sandbox("old") / "go").touch()
    await until(lambda: is_dead(pid))
    monkeypatch.setattr(generations, "__version__", "9.0.0")
    await site.start_agent()
    assert (await site.ended("old")).exit_code == 7


async def test_kills_and_health_checks_reach_each_of_three_generations(site, upgrade):
    check = {"type": "COMMAND", "command": {"value": "test -e well"}, "delay_seconds": 0}
    check |= {"interval_seconds": 0.05, "grace_period_seconds": 600}
    for name in "abc":
        await start(site, name, health_check=check)
        await upgrade(name)
    for name in "abc":
        (site.sandbox(name) / "well").touch()
        await until(lambda name=name: site.statuses(name)[-1].healthy)
        site.send(orders.kill(name))
        assert (await site.ended(name)).state == pb.TASK_KILLED


async def test_a_change_of_isolation_holds_for_new_tasks(site):
    old = await start(site, "old")
    earlier = site.agent.supervisor_pid
    site.settings = parse_settings({"agent": {"isolation": "watch"}})
    registration = await site.restart_agent()
    assert registration.agent_info.isolation == "memory watched, no cgroups"
    assert site.agent.supervisor_pid != earlier
    assert not is_dead(old)


async def test_the_death_of_an_earlier_supervisor_takes_only_its_own_tasks(site, upgrade):
    old = await start(site, "old")
    earlier = await upgrade()
    new = await start(site, "new")
    os.kill(earlier, signal.SIGKILL)
    assert "its supervisor or its node died" in (await site.ended("old")).message
    assert is_dead(old)
    assert not is_dead(new)


async def test_stopping_ends_every_generation(site, upgrade):
    old = await start(site, "old")
    earlier = await upgrade()
    await site.agent.stop()
    await until(lambda: all(map(is_dead, (old, earlier, site.agent.supervisor_pid))))
