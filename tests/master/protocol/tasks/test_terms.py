"""What a task inherits from its demand: its duration, its GPU, and whether it stays borrowed."""

import math

import pytest

from prorata_core.errors import ProrataError
from tests.master.protocol.world import World, demand, task, text

CAN = ("GPU_RESOURCES", "REVOCABLE_RESOURCES")
EXECUTOR = {"executor_id": {"value": "e"}, "command": {"value": "run"}}


def declare(framework, *demands):
    framework.call("request", demands=[{"role": framework.info.roles[0], "demands": demands}])


def launched(agent):
    return [item for order in agent.ordered("launch") for item in order.items]


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (demand("cpus:1", duration_seconds=0), "duration"),
        (demand("cpus:1", duration_seconds=-1), "duration"),
        (demand("cpus:1", duration_seconds=math.nan), "duration"),
        (demand("cpus:1", duration_seconds=math.inf), "duration"),
        (demand("gpus:1.5"), "less than 1"),
        (demand("cpus:1", same="rack", spread="zone"), "keep one"),
        (demand("cpus:1", same="r" * 300), "too long"),
        (demand("cpus:1", same="rack", job="j" * 300), "name"),
        (demand("cpus:1", revocable="BY_ROLE"), "REVOCABLE_RESOURCES"),
    ],
)
def test_a_bad_demand_is_refused(bad, words):
    with pytest.raises(ProrataError, match=words):
        World().framework(demands=[bad])


@pytest.mark.parametrize(("own", "held_to"), [(None, 60), (10, 10), (3600, 60)])
def test_a_task_is_held_to_the_duration_for_which_its_offer_was_made(own, held_to):
    world = World()
    agent, framework = (
        world.agent(),
        world.framework(demands=[demand("cpus:1", duration_seconds=60)]),
    )
    declare(framework, demand("cpus:1"))
    framework.launch(task(max_completion_time=own and {"nanoseconds": own * 10**9}))
    [item] = launched(agent)
    assert item.info.max_completion_time.nanoseconds == held_to * 10**9
    assert item.task.duration_seconds == held_to


def test_an_executor_cannot_be_given_room_that_is_only_free_for_a_while():
    world = World()
    world.agent()
    framework = world.framework(demands=[demand("cpus:1", duration_seconds=60)])
    framework.launch(task(executor=EXECUTOR))
    assert (framework.states, "duration" in framework.statuses[0].message) == (["ERROR"], True)


def test_a_gang_shares_an_id_and_keeps_its_owner_and_job():
    world = World()
    wanted = demand("cpus:1", 4, gang=2, owner="ana", same="hostname", job="j")
    agent, framework = world.agent(), world.framework(demands=[wanted])
    for number, offer in enumerate(list(framework.offers.values())):
        framework.launch(*(task(f"{number}-{n}") for n in range(offer.task_count)), offers=[offer])
    records = [item.task for item in launched(agent)]
    assert {(record.owner, record.job) for record in records} == {("ana", "j")}
    gangs = [record.gang_id for record in records]
    assert gangs[0] == gangs[1] != gangs[2] == gangs[3]


def test_slots_outlast_a_restart_and_their_remainders_make_no_whole_gpu():
    world = World()
    agent = world.agent("cpus:4;gpus:2")
    framework = world.framework(can=CAN, demands=[demand("gpus:0.6", 2)], failover_timeout=60)
    framework.launch(task("a", "gpus:0.6"), task("b", "gpus:0.6"))
    assert [item.task.gpu_slot for item in launched(agent)] == [0, 1]
    world.restart()
    agent.tasks = dict(reversed(agent.tasks.items()))
    agent.register()
    framework.demands = [demand("gpus:0.4", 2)]
    framework.subscribe()
    framework.launch(task("c", "gpus:0.8"))
    assert (framework.states[-1], "others share" in framework.statuses[-1].message) == (
        "ERROR",
        True,
    )
    assert {t.task_id.value: t.gpu_slot for t in world.ask("get_tasks").tasks} == {"a": 0, "b": 1}


def test_an_executors_task_cannot_share_a_gpu():
    world = World()
    world.agent("cpus:4;gpus:1", whole_units=["gpus"])
    framework = world.framework(can=CAN)
    framework.launch(task(resources="gpus:0.5", executor=EXECUTOR))
    assert "whole number" in framework.statuses[0].message


def test_a_promotion_outlasts_a_restart_and_is_forgotten_with_its_task():
    world = World()
    world.set_roles({"eng": {"burst": "revocable"}})
    agent = world.agent()
    wanted = [demand("cpus:1", revocable="BY_ROLE")]
    framework = world.framework("eng", can=CAN, demands=wanted, failover_timeout=60)
    framework.launch(task(resources="cpus{REV}:1"))
    world.set_roles({"eng": {"burst": "revocable", "guarantee": "cpus:1"}})
    world.set_roles({"eng": {"burst": "revocable"}})
    world.restart()
    agent.register()
    assert [text(each.resources) for each in world.ask("get_tasks").tasks] == ["cpus:1"]
    framework.demands = []
    framework.subscribe()
    agent.update("t", "FINISHED")
    framework.acknowledge()
    assert not [key for key in world.records if key[0] == "promotion"]
