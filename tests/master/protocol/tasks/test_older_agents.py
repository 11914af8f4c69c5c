import pytest

from prorata_core import __version__
from prorata_core.access import ADMIN, Principal
from prorata_core.queue_link import RAY_CONFIG_VARIABLE
from prorata_core.wire import common_pb2 as pb
from tests.master.protocol.world import FakeAgent, World, task

TEAM = Principal("team", ("*",))
RAY_CONFIG = pb.Environment(variables=[{"name": RAY_CONFIG_VARIABLE, "value": "{}"}])


def launch(version, principal=ADMIN, settings=None, **fields):
    world = World(**settings or {})
    agent = FakeAgent(world, "a1", "cpus:4;gpus:1").register(version=version)
    framework = world.framework(principal=principal, can=["GPU_RESOURCES"])
    framework.launch(task(**fields))
    return agent, framework


NEW_WORK = [
    ("isolate the tasks of team", {"principal": TEAM}),
    ("isolate the tasks of", {"settings": {"agent": {"isolate_operators": True}}}),
    ("hold a task to a lease", {"rerun_after_seconds": 60}),
    ("set up a runtime_env", {"command": pb.CommandInfo(value="true", environment=RAY_CONFIG)}),
    ("share a GPU", {"resources": "gpus:0.5"}),
]


@pytest.mark.parametrize(("ability", "work"), NEW_WORK)
def test_an_older_agent_is_not_sent_what_it_would_ignore(ability, work):
    agent, framework = launch("0.1.0", **work)
    [update] = (event.update for event in framework.seen("UPDATE"))
    assert (update.status.state, update.status.node_fault) == (pb.TASK_FAILED, True)
    assert f"of prorata 0.1.0, which cannot {ability}" in update.status.message
    assert not agent.ordered("launch")


@pytest.mark.parametrize("version", [__version__, "0.10.0"])
@pytest.mark.parametrize("work", [work for _, work in NEW_WORK])
def test_a_later_agent_is_sent_all_of_it(version, work):
    assert launch(version, **work)[0].ordered("launch")


@pytest.mark.parametrize(
    "work", [{}, {"principal": TEAM, "settings": {"agent": {"allow_unisolated": True}}}]
)
def test_an_older_agent_gets_the_rest(work):
    assert launch("0.1.0", **work)[0].ordered("launch")
