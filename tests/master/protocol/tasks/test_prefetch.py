"""What the master lets a framework launch beyond an offer's resources."""

import pytest

from tests.master.protocol.world import FakeAgent, World, demand, task


def after_a_brief_task(resources="cpus:1", shape="cpus:1", end="FINISHED", pause=0, **fields):
    world = World()
    agent = FakeAgent(world, "a1", resources).register(prefetches=True)
    demands = [demand(shape, 100, prefetch=True, **fields)]
    framework = world.framework(can=["GPU_RESOURCES"], demands=demands)
    [offer] = framework.offers.values()
    first = task("first")
    del first.resources[:]
    first.resources.extend(offer.resources)
    framework.launch(first)
    world.advance(pause)
    agent.update("first", end)
    [offer] = framework.offers.values()
    return world, agent, framework, offer


def test_only_as_many_follow_as_were_offered_and_only_the_first_is_charged():
    world, agent, framework, offer = after_a_brief_task()
    assert (offer.task_count, offer.prefetch) == (1, 3)
    framework.launch(*map(task, "abcde"))
    assert framework.states[-1] == "ERROR"
    assert framework.statuses[-1].task_id.value == "e"
    records = [agent.task(name).task for name in "abcd"]
    assert [each.follows for each in records] == ["", *(each.launch_id for each in records[:-1])]
    for name in "abc":
        agent.update(name, "FINISHED")
        assert (world.free(), framework.offered) == ("", "")
    agent.update("d", "FINISHED")
    assert framework.offered == "cpus:1"


def test_a_task_of_another_size_follows_none():
    _, agent, framework, _ = after_a_brief_task()
    framework.launch(task("a"), task("b", "cpus:0.5"), task("c", "cpus:2"))
    assert framework.states[-2:] == ["ERROR", "ERROR"]
    assert not agent.task("a").task.follows


@pytest.mark.parametrize(
    "case",
    [
        {"end": "FAILED"},
        {"pause": 0.2},
        {"retry": True},
        {"resources": "cpus:1;ports:[80-80]", "shape": "cpus:1;ports:1"},
        {"resources": "cpus:1;gpus:1", "shape": "cpus:1;gpus:0.5"},
    ],
    ids=str,
)
def test_nothing_is_prefetched(case):
    assert not after_a_brief_task(**case)[-1].prefetch
