import pytest

from prorata_core.errors import Conflict, NotFound, StorageError, Unavailable
from prorata_master.protocol.accounting.ledger import BATCH_SECONDS
from prorata_master.protocol.state.events import StoreChanged
from tests.master.protocol.world import (
    STORE_ID,
    FakeAgent,
    FakeFramework,
    World,
    demand,
    provider,
    running,
    task,
)


@pytest.fixture
def world():
    return World(agent_timeout=30)


def agent_states(world):
    view = world.ask("get_agents")
    return [agent.state for agent in (*view.agents, *view.lost_agents)]


def mark_node_dead(world, agent):
    world.ask("mark_agent_gone", agent_id=agent.info.id, dead_node_id=agent.info.node_id)


def test_running_tasks_are_untouched_by_a_restart(world):
    agent, framework = running(world)
    world.restart()
    framework.subscribe()
    assert framework.reconcile("t", "a1") == []
    agent.register()
    assert framework.reconcile("t", "a1") == ["RUNNING"]
    assert (framework.offered, agent.ordered("kill")) == ("cpus:3", [])


def test_nobody_is_given_up_while_agents_are_still_coming_back(world):
    agents = [world.agent(name=f"a{number}") for number in range(10)]
    framework = world.framework(failover_timeout=0)
    world.restart()
    for agent in agents[:-1]:
        world.advance(6)
        agent.register()
    assert "unreachable" not in agent_states(world)
    assert framework.subscribe().offered
    world.advance(8)
    assert agent_states(world).count("unreachable") == 1


def test_a_task_that_ended_during_a_restart_is_reported(world):
    agent, framework = running(world)
    world.restart()
    agent.update("t", "FINISHED")
    agent.register()
    framework.subscribe().acknowledge()
    assert framework.states == ["RUNNING", "FINISHED"]
    assert (framework.offered, agent.tasks) == ("cpus:4", {})


def test_a_limit_set_with_no_agents_holds_after_a_restart(world):
    world.set_roles({"a": {"limit": "cpus:2"}})
    world.restart()
    world.agent("cpus:8")
    assert world.framework("a").offered == "cpus:2"


def restart_without_the_first(world, second):
    world.restart()
    second.register()
    world.advance(2)


@pytest.mark.parametrize("quota_first", [True, False])
@pytest.mark.parametrize(("returns", "offered"), [(True, "cpus:1"), (False, "cpus:2")])
def test_a_limit_counts_what_an_agent_held_until_it_is_back_or_late(
    world, quota_first, returns, offered
):
    if quota_first:
        world.set_roles({"*": {"limit": "cpus:2"}})
    busy, framework = running(world)
    world.set_roles({"*": {"limit": "cpus:2"}})
    restart_without_the_first(world, world.agent(name="a2"))
    assert framework.subscribe().offered == "cpus:1"
    if returns:
        busy.register()
    world.advance(28)
    assert framework.offered == offered


@pytest.mark.parametrize(
    ("guarantee_of_b", "offered"), [(1, "cpus:3"), (2, "cpus:2"), (4, "cpus:1")]
)
def test_offers_flow_while_an_agent_is_awaited_and_leave_room_for_other_guarantees(
    world, guarantee_of_b, offered
):
    world.agent("cpus:4")
    world.set_roles({"a": {"guarantee": "cpus:4"}})
    framework = world.framework("a")
    framework.launch(task(resources="cpus:3"))
    second = world.agent("cpus:4", name="a2")
    world.set_roles({"b": {"guarantee": f"cpus:{guarantee_of_b}"}})
    restart_without_the_first(world, second)
    assert framework.subscribe().offered == offered


def test_what_has_ended_is_soon_supposed_no_more(world):
    world.set_roles({"*": {"limit": "cpus:1"}})
    agent, framework = running(world)
    agent.update("t", "FINISHED")
    world.advance(5)
    restart_without_the_first(world, world.agent(name="a2"))
    assert framework.subscribe().offered == "cpus:1"


def test_a_brief_disconnection_only_rescinds_offers(world):
    agent, framework = running(world)
    world.advance(1)
    agent.disconnect()
    assert (framework.offered, agent_states(world)) == ("", ["disconnected"])
    world.advance(29)
    agent.register()
    assert (framework.states, framework.offered) == (["RUNNING"], "cpus:3")


def test_an_unreachable_task_comes_back_and_is_counted_once(world):
    agent, framework = running(world)
    agent.disconnect()
    world.advance(30)
    assert not world.ask("get_role_tree").total.amounts
    agent.register()
    framework.acknowledge()
    assert framework.states == ["RUNNING", "UNREACHABLE", "RUNNING"]
    assert framework.offered == "cpus:3"


@pytest.mark.parametrize(
    ("options", "states"), [({}, ["UNREACHABLE", "GONE"]), ({"base": ()}, ["LOST"])]
)
def test_a_lost_nodes_tasks_end_once_in_the_terms_that_the_framework_knows(world, options, states):
    agent, framework = running(world, **options)
    agent.disconnect()
    world.advance(30)
    mark_node_dead(world, agent)
    framework.acknowledge()
    assert framework.states == ["RUNNING", *states]
    assert framework.seen("FAILURE")[0].failure.agent_id.value == "a1"
    assert agent_states(world) == ["gone"]


@pytest.mark.parametrize("restart", [True, False])
def test_a_node_that_ray_has_lost_comes_back_as_another_with_its_tasks_true_end(world, restart):
    agent, framework = running(world)
    agent.disconnect()
    if restart:
        world.restart(), framework.subscribe()
    world.ask("mark_agent_gone", agent_id=agent.info.id, dead_node_id="node-a1", unconfirmed=True)
    world.advance(3600)
    assert set(framework.reconcile("t", "a1")) == {"UNREACHABLE"}
    agent.update("t", "FINISHED")
    agent.info.node_id = "its next node"
    agent.register(), framework.acknowledge()
    assert (framework.states[-1], agent.ordered("kill")) == ("FINISHED", [])


def test_an_idle_agent_is_gone_with_its_node(world):
    agent = world.agent()
    lost = {"agent_id": agent.info.id, "dead_node_id": "node-a1", "unconfirmed": True}
    world.ask("mark_agent_gone", **lost)
    assert agent_states(world) == ["active"]
    agent.disconnect()
    world.ask("mark_agent_gone", **lost)
    assert agent_states(world) == ["gone"]


def test_an_agent_is_not_taken_for_gone_while_only_it_has_a_record_of_an_end(world):
    agent, framework = running(world)
    agent.update("t", "FINISHED"), agent.disconnect()
    lost = {"agent_id": agent.info.id, "dead_node_id": "node-a1", "unconfirmed": True}
    world.ask("mark_agent_gone", **lost)
    assert agent_states(world) == ["disconnected"]
    framework.acknowledge()
    world.ask("mark_agent_gone", **lost)
    assert agent_states(world) == ["gone"]


def test_a_drain_marks_its_agent_gone_once_the_ends_are_delivered(world):
    agent, framework = running(world)
    world.ask("drain_agent", agent_id=agent.info.id, mark_gone=True)
    agent.update("t", "KILLED"), world.advance(5)
    assert agent_states(world) == ["drained"]
    framework.acknowledge(), world.advance(1)
    assert agent_states(world) == ["gone"]


def test_an_agent_that_was_declared_gone_kills_what_was_released_and_rejoins(world):
    agent, framework = running(world)
    with pytest.raises(Conflict, match="is connected"):
        world.ask("mark_agent_gone", agent_id=agent.info.id, may_rejoin=True)
    agent.disconnect()
    world.ask("mark_agent_gone", agent_id=agent.info.id, may_rejoin=True)
    framework.acknowledge()
    agent.register()
    assert len(agent.ordered("kill")) == 1
    assert (framework.states, framework.offered) == (["RUNNING", "GONE_BY_OPERATOR"], "cpus:3")


@pytest.mark.parametrize(
    ("newcomer", "last"),
    [({}, "GONE"), ({"boot_id": "1"}, "RUNNING"), ({"ip": "10.0.0.2"}, "RUNNING")],
)
def test_a_new_boot_confirms_the_end_even_under_a_new_agent_id(world, newcomer, last):
    machine = {"machine_id": "m", "ip": "10.0.0.1"}
    agent, framework = world.agent(boot_id="1", **machine), world.framework()
    framework.launch(task())
    agent.update("t", "RUNNING"), framework.acknowledge(), agent.disconnect()
    second = FakeAgent(world, "a2", "cpus:4", **{"boot_id": "2"} | machine | newcomer)
    second.info.hostname = "a1"
    second.register()
    assert framework.states[-1] == last


@pytest.mark.parametrize(("for_node", "state"), [(True, "active"), (False, "drained")])
def test_only_rays_drain_ends_with_the_node(world, for_node, state):
    agent = world.agent()
    world.ask("drain_agent", agent_id=agent.info.id, for_node=for_node)
    world.restart()
    agent.info.node_id = "its next node"
    agent.register()
    assert agent_states(world) == [state]


@pytest.mark.parametrize("acknowledged", [True, False])
@pytest.mark.parametrize("restart", [True, False])
def test_a_task_that_was_gone_never_ends_a_second_time(world, acknowledged, restart):
    agent, framework = running(world)
    mark_node_dead(world, agent)
    if acknowledged:
        framework.acknowledge()
    agent.info.node_id = "its next node"
    agent.register()
    if restart:
        world.restart()
        agent.register(), framework.subscribe()
    assert agent.ordered("kill")
    assert world.free() == "cpus:3"
    agent.update("t", "KILLED")
    framework.acknowledge()
    assert framework.states == ["RUNNING", "GONE"]
    world.advance(BATCH_SECONDS)
    assert (world.free(), agent.tasks) == ("cpus:4", {})


def test_news_of_an_old_nodes_death_leaves_an_agent_that_has_moved_alone(world):
    agent, _ = running(world)
    world.ask("mark_agent_gone", agent_id=agent.info.id, dead_node_id="an earlier node")
    assert agent_states(world) == ["active"]


def test_a_launch_that_was_lost_on_the_way_is_dropped(world):
    agent, framework = world.agent(), world.framework()
    agent.deaf = True
    framework.launch(task())
    agent.disconnect()
    agent.register()
    assert (framework.states, world.free()) == (["DROPPED"], "cpus:4")


def test_a_kill_waits_for_the_agent(world):
    agent, framework = running(world)
    agent.disconnect()
    framework.call("kill", task_id={"value": "t"})
    agent.register()
    assert len(agent.ordered("kill")) == 1


def test_after_a_restart_a_silent_agents_tasks_are_unreachable_and_then_gone(world):
    agent, framework = running(world)
    world.restart()
    framework.subscribe()
    world.advance(30)
    assert framework.reconcile("t", "a1") == ["UNREACHABLE"]
    mark_node_dead(world, agent)
    assert framework.reconcile("t", "a1") == ["GONE"]


def test_a_seat_on_an_agent_that_is_not_back_is_not_given_out_again(world):
    seats = [provider("solver", "seats:2", external=True, numbered=True)]
    first, second = (world.agent(name=name, providers=seats) for name in ("a1", "a2"))
    wanted = [demand("cpus:1;seats:1", agent_id={"value": "a1"})]
    framework = world.framework(can=["EXTERNAL_RESOURCES"], demands=wanted)
    framework.launch(task("one", "cpus:1;seats@solver:1"))
    world.restart()
    second.register()
    framework.demands = [demand("cpus:1;seats:1", 2)]
    framework.subscribe()
    world.advance(31)
    assert framework.offered == "cpus:1;seats@solver:1"
    framework.launch(task("two", "cpus:1;seats@solver:1", "a2"))
    assert list(first.task("one").task.units[0].numbers) == [0]
    assert list(second.task("two").task.units[0].numbers) == [1]


@pytest.mark.parametrize("restart", [True, False])
def test_a_lost_acknowledgement_does_not_free_the_seat_of_the_next_task(world, restart):
    agent = world.agent(providers=[provider("solver", "seats:2", external=True, numbered=True)])
    framework = world.framework(can=["EXTERNAL_RESOURCES"])
    framework.launch(task("one", "cpus:1;seats@solver:1"))
    agent.update("one", "RUNNING", "FINISHED")
    agent.deaf = True
    framework.acknowledge()
    agent.deaf = False
    framework.launch(task("two", "cpus:1;seats@solver:1"))
    if restart:
        world.restart()
        framework.subscribe()
    else:
        agent.disconnect()
    agent.register()
    world.advance(1)
    framework.launch(task("three", "cpus:1;seats@solver:1"))
    assert [list(agent.task(t).task.units[0].numbers) for t in ("two", "three")] == [[0], [1]]
    assert restart or framework.states == ["RUNNING", "FINISHED"]


def test_a_framework_keeps_its_tasks_within_its_failover_timeout_and_no_longer(world):
    agent, framework = running(world, failover_timeout=60)
    framework.disconnect()
    world.advance(59)
    framework.subscribe()
    assert framework.reconcile("t") == ["RUNNING"]
    framework.disconnect()
    world.advance(60)
    assert len(agent.ordered("kill")) == 1
    world.restart()
    with pytest.raises(NotFound, match="Framework has been removed"):
        framework.subscribe()


def test_a_second_subscription_displaces_the_first(world):
    _, first = running(world)
    second = FakeFramework(world, ["*"], id=first.info.id).subscribe()
    assert first.link is None
    assert first.seen("ERROR")[0].error.message == "Framework failed over"
    assert second.reconcile("t") == ["RUNNING"]


def test_a_key_finds_the_framework_again_after_a_restart(world):
    first = FakeFramework(world, ["*"]).subscribe(key="queue")
    world.restart()
    assert FakeFramework(world, ["*"]).subscribe(key="queue").id == first.id
    assert FakeFramework(world, ["*"]).subscribe(key="other").id != first.id


def test_tasks_of_a_framework_that_was_removed_meanwhile_are_killed(world):
    agent, framework = running(world)
    agent.disconnect()
    framework.call("teardown")
    world.restart()
    agent.register()
    assert len(agent.ordered("kill")) == 1


def test_a_master_that_has_been_replaced_takes_no_agents(world):
    agent = FakeAgent(world, "a1", "cpus:1").register(store_id=STORE_ID, epoch=2)
    assert isinstance(agent.closed_with, Unavailable)


def test_a_drain_kills_tasks_stops_offers_and_outlasts_a_restart(world):
    agent, framework = running(world)
    world.ask("drain_agent", agent_id=agent.info.id, max_grace_period={"seconds": 3})
    assert agent.ordered("kill")[0].max_grace_seconds == 3
    assert agent_states(world) == ["draining"]
    agent.update("t", "KILLED")
    world.restart()
    agent.register(), framework.subscribe()
    assert (agent_states(world), framework.offered) == (["drained"], "")
    world.ask("reactivate_agent", agent_id=agent.info.id)
    assert framework.offered == "cpus:4"


def test_only_an_idle_agent_retires(world):
    agent, framework = running(world)
    with pytest.raises(Conflict, match="may have work"):
        world.ask("retire_agent", agent_id=agent.info.id)
    agent.update("t", "FINISHED")
    framework.acknowledge()
    world.ask("retire_agent", agent_id=agent.info.id)
    assert (agent_states(world), framework.offered) == (["gone"], "")
    assert isinstance(agent.register().closed_with, Conflict)
    agent.info.process_id = 2
    agent.register()
    assert framework.offered == "cpus:4"


def test_the_agent_of_a_draining_node_retires_once_its_ends_are_delivered(world):
    agent, framework = running(world)
    world.ask("deactivate_agent", agent_id=agent.info.id, for_node=True)
    with pytest.raises(Conflict, match="may have work"):
        world.ask("retire_agent", agent_id=agent.info.id)
    agent.update("t", "FINISHED")
    with pytest.raises(Conflict, match="may have work"):
        world.ask("retire_agent", agent_id=agent.info.id)
    assert not world.ask("get_agents").agents[0].HasField("idle_since")
    framework.acknowledge()
    assert world.ask("get_agents").agents[0].HasField("idle_since")
    world.ask("retire_agent", agent_id=agent.info.id)
    assert (agent_states(world), framework.states) == (["gone"], ["RUNNING", "FINISHED"])


def test_while_the_store_cannot_be_written_changes_are_refused_and_tasks_go_on(world):
    agent, framework = world.agent(), world.framework()
    world.handle(StoreChanged("the disk is full"))
    with pytest.raises(StorageError, match="the disk is full"):
        world.set_roles({"a": {"weight": 2}})
    with pytest.raises(StorageError):
        world.framework()
    framework.launch(task())
    assert agent.task("t")


@pytest.mark.parametrize("marked_gone", [False, True])
def test_an_agent_on_a_new_node_gets_no_work_until_that_can_be_stored(world, marked_gone):
    agent = world.agent()
    if marked_gone:
        mark_node_dead(world, agent)
    world.handle(StoreChanged("the disk is full"))
    agent.info.node_id = "a new node"
    assert isinstance(agent.register().closed_with, StorageError)
    world.handle(StoreChanged(None))
    agent.register()
    assert agent_states(world) == ["active"]


@pytest.mark.parametrize(("can", "again"), [(["EXACT_RECONCILIATION"], 0), ([], 1)])
def test_while_agents_return_the_sdks_listings_have_only_what_is_new_to_it(world, can, again):
    agent, framework = running(world, can=can, failover_timeout=60)
    late = world.agent(name="late")

    def listed():
        before = len(framework.statuses)
        framework.call("reconcile", tasks=[])
        return len(framework.statuses) - before

    world.restart()
    framework.subscribe()
    agent.register()
    assert (listed(), listed()) == (1, again)
    assert framework.reconcile("t", "a1") == ["RUNNING"]
    framework.disconnect()
    framework.subscribe()
    assert (listed(), listed()) == (1, again)
    late.register()
    assert listed() == 1


def test_agents_that_return_unchanged_are_welcomed_behind_one_shared_write(world):
    agents = [world.agent(name=name) for name in "abc"]
    world.restart()
    world.records.clear()
    for agent in agents:
        agent.register()
    assert list(world.records) == [("renewal", "")]
