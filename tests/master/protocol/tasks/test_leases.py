import math

import pytest

from prorata_core.wire import common_pb2 as pb
from prorata_master.protocol.accounting.ledger import BATCH_SECONDS
from prorata_master.protocol.state.events import StoreChanged
from prorata_master.protocol.tasks import leases
from tests.master.protocol.world import FakeAgent, World, demand, provider, task

SDK = {"can": ["EXACT_RECONCILIATION", "REVOCABLE_RESOURCES"]}
UPTIME = 500.0


def register(agent):
    return agent.register(clock={"seconds": UPTIME})


def leased(world, options=SDK, **fields):
    agent = register(FakeAgent(world, "a1", "cpus:4"))
    framework = world.framework(failover_timeout=3600, **options)
    framework.launch(task(**fields))
    agent.update("t", "RUNNING")
    framework.acknowledge()
    return agent, framework


def renewals(agent):
    return [order.at for order in agent.ordered("renew") if order.at]


@pytest.mark.parametrize(
    ("cluster", "options", "own", "seconds"),
    [
        (None, SDK, None, 0),
        (None, SDK, 20, 20),
        ("1m", SDK, None, 60),
        ("1m", SDK, 20, 20),
        ("1m", SDK, math.inf, 0),
        ("never", SDK, None, 0),
        ("1m", {}, None, 0),
        ("1m", {}, 20, 20),
    ],
)
def test_a_task_has_its_own_lease_or_the_clusters_which_mesos_frameworks_do_not_get(
    cluster, options, own, seconds
):
    agent, _ = leased(World(rerun_after=cluster), options, rerun_after_seconds=own)
    assert agent.task("t").task.lease_seconds == seconds


@pytest.mark.parametrize("seconds", [0, 9, -1, math.nan, 1e12])
def test_a_lease_that_cannot_be_kept_is_refused(seconds):
    world = World()
    register(FakeAgent(world, "a1", "cpus:4"))
    framework = world.framework()
    framework.launch(task(rerun_after_seconds=seconds))
    assert framework.states == ["ERROR"]


def test_an_agent_that_cannot_keep_a_lease_is_given_none():
    world = World(rerun_after="1m")
    agent, framework = world.agent(), world.framework(**SDK)
    framework.launch(task())
    agent.disconnect()
    world.advance(1000)
    framework.acknowledge()
    assert framework.states[-1] == "UNREACHABLE"


def test_a_borrower_has_a_lease_until_it_becomes_firm():
    world = World()
    world.set_roles({"a": {"burst": "revocable"}})
    agent = register(FakeAgent(world, "a1", "cpus:4"))
    framework = world.framework("a", demands=[demand("cpus:1", revocable="ALLOWED")], **SDK)
    (offer,) = framework.offers.values()
    info = task()
    del info.resources[:]
    info.resources.extend(offer.resources)
    framework.launch(info)
    record = agent.task("t").task
    assert record.lease_seconds == 600
    world.advance(60)
    world.set_roles({"a": {"burst": "revocable", "guarantee": "cpus:1"}})
    world.advance(60)
    assert agent.ordered("renew")[-1].released == [record.launch_id]
    world.restart(), framework.subscribe()
    world.advance(1000)
    framework.acknowledge()
    assert framework.states[-1] == "UNREACHABLE"


def test_renewals_name_the_agents_own_time_and_stop_while_the_store_fails():
    world = World()
    agent, _ = leased(world, rerun_after_seconds=20)
    world.advance(10)
    assert agent.ordered("launch")[0].leased_at == UPTIME
    assert renewals(agent) == [UPTIME + seconds for seconds in (2, 4, 6, 8, 10)]
    world.handle(StoreChanged("the store is away"))
    world.advance(10)
    assert len(renewals(agent)) == 5
    world.handle(StoreChanged(None))
    world.advance(1)
    assert renewals(agent)[-1] == UPTIME + 21


@pytest.mark.parametrize("restart", [True, False])
def test_a_task_is_gone_a_margin_after_its_lease_and_no_sooner(restart):
    world = World()
    agent, framework = leased(world, rerun_after_seconds=100)
    world.advance(5)
    if restart:
        world.restart(), framework.subscribe()
    else:
        agent.disconnect()
    began = world.now
    world.advance(105)
    framework.acknowledge()
    assert (framework.states[-1], framework.statuses[-1].gone_at) == ("UNREACHABLE", began + 106)
    world.advance(1.5)
    assert framework.statuses[-1].reason == pb.TaskStatus.REASON_LEASE_EXPIRED
    assert framework.states[-1] == "GONE"


def test_an_agent_that_is_back_in_time_keeps_its_task():
    world = World()
    agent, framework = leased(world, rerun_after_seconds=20)
    agent.disconnect()
    world.advance(15)
    register(agent)
    assert renewals(agent) == [UPTIME]
    world.advance(100)
    assert framework.states == ["RUNNING"]


def test_an_expiry_outlasts_a_restart_and_is_the_tasks_only_end():
    world = World()
    agent, framework = leased(world, rerun_after_seconds=20)
    agent.disconnect(), framework.disconnect()
    world.advance(26)
    world.restart()
    framework.subscribe().acknowledge()
    agent.update("t", "FAILED")
    world.restart(), framework.subscribe()
    register(agent)
    assert (framework.states, agent.tasks) == (["RUNNING", "GONE"], {})
    assert not [key for key in world.records if key[0] == "task"]


def test_an_agent_keeps_an_end_until_the_store_no_longer_has_the_task_as_running():
    world = World()
    agent = world.agent(providers=[provider("solver", "seats:2", external=True)])
    framework = world.framework(can=["EXTERNAL_RESOURCES"])
    framework.launch(task("t", "cpus:1;seats@solver:1"))
    world.handle(StoreChanged("the disk is full"))
    agent.update("t", "FINISHED")
    framework.acknowledge()
    assert agent.tasks
    world.handle(StoreChanged(None))
    world.advance(BATCH_SECONDS)
    assert not agent.tasks


def test_a_large_clusters_agents_are_not_all_asked_the_time_at_once(monkeypatch):
    monkeypatch.setattr(leases, "_AGENTS_PER_ROUND", 4)
    world = World()
    agents = [register(FakeAgent(world, f"a{number}", "cpus:1")) for number in range(24)]
    asked = [0]
    for _ in range(60):
        world.advance(10)
        asked.append(sum(len(agent.ordered("renew")) for agent in agents))
    assert all(agent.ordered("renew") for agent in agents)
    assert len(set(asked)) > 5
