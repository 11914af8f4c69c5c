from prorata_core import limits
from tests.master.protocol.world import World


def test_the_agents_that_went_first_are_forgotten_and_none_that_has_returned(monkeypatch):
    monkeypatch.setattr(limits, "GONE_AGENTS", 2)
    world = World()
    agents = {name: world.agent(name=name) for name in "abcde"}
    for name in "eb":
        world.ask("mark_agent_gone", agent_id={"value": name})
    agents["e"].register()
    for name in "ca":
        world.ask("mark_agent_gone", agent_id={"value": name})
    assert set(world.master.state.agents) == set("acde")
    world.restart()
    world.ask("mark_agent_gone", agent_id={"value": "d"})
    assert len(world.master.state.agents) == 3
    assert {"d", "e"} < set(world.master.state.agents)
