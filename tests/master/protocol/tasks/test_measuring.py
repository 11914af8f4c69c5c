import pytest

from prorata_core import limits
from prorata_core.errors import OverLimit
from tests.master.protocol.world import FakeAgent, World, task


def scene(version="0.2.0"):
    """Tasks t1 and t2 run on a1 and a2, and a2 is of `version`."""
    world = World()
    agents = [world.agent(), FakeAgent(world, "a2", "cpus:4").register(version=version)]
    framework = world.framework()
    for number, agent in enumerate(agents, 1):
        offers = [o for o in framework.offers.values() if o.agent_id.value == agent.id]
        framework.launch(task(f"t{number}", agent=agent.id), offers=offers)
        agent.update(f"t{number}", "RUNNING")
    return world, agents, {"framework_id": {"value": framework.id}}


def answer(agent, cpu_seconds, asked=None):
    launch_id = (asked or agent).ordered("measure")[-1].launch_id
    agent.report(measured={"launch_id": launch_id, "used": {"cpu_seconds": cpu_seconds}})


def figures(world, request):
    used = world.replies.pop(request).measure_tasks.used
    return {task_id: each.cpu_seconds for task_id, each in used.items()}


def test_all_who_ask_are_answered_as_soon_as_the_agents_have():
    world, (first, second), whose = scene()
    both = world.begin("measure_tasks", **whose, task_ids=["t1", "t2", "t1", "unknown"])
    one = world.begin("measure_tasks", **whose, task_ids=["t1"])
    answer(first, 5)
    assert figures(world, one) == {"t1": 5}
    answer(second, 7)
    assert figures(world, both) == {"t1": 5, "t2": 7}
    world.advance(1)
    assert not world.replies


def test_a_silent_agent_is_given_up_and_no_other_can_answer_for_it():
    world, (first, second), whose = scene()
    request = world.begin("measure_tasks", **whose, task_ids=["t1", "t2"])
    answer(first, 5)
    answer(first, 9, asked=second)
    world.advance(0.6)
    assert figures(world, request) == {"t1": 5}
    assert not world.master.state.measurements
    answer(second, 7)
    assert not world.replies


@pytest.mark.parametrize(("version", "away"), [("0.1.0", False), ("0.2.0", True)])
def test_an_agent_that_cannot_answer_is_not_waited_for(version, away):
    world, (_, second), whose = scene(version)
    if away:
        second.disconnect()
    assert not world.ask("measure_tasks", **whose, task_ids=["t2"]).used
    assert not second.ordered("measure")


def test_a_call_is_bounded():
    world, _, whose = scene()
    with pytest.raises(OverLimit):
        world.ask("measure_tasks", **whose, task_ids=["t1"] * (limits.MEASURED_TASKS + 1))
