"""An agent that shares its node with plain Ray has more, or less, from time to time."""

from prorata_core.resources import parse_resources
from prorata_core.resources.messages import resources_to_wire
from prorata_core.wire.agent_link_pb2 import Report
from tests.master.protocol.world import World, running


def test_a_task_outlasts_a_total_that_is_too_small_and_offers_follow_as_it_grows():
    world = World()
    agent, framework = running(world)
    world.restart()
    framework.subscribe()
    agent.info.ClearField("resources")
    agent.register()
    assert framework.reconcile("t", "a1") == ["RUNNING"]
    assert (framework.offered, agent.ordered("kill")) == ("", [])

    agent.report(total=Report.Total(resources=resources_to_wire(parse_resources("cpus:3"))))
    assert framework.offered == "cpus:2"
