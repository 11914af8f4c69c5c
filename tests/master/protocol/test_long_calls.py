"""Work that grows with the cluster is done a turn at a time, while the cluster goes on."""

import pytest

from prorata_core.access import ADMIN, AGENT, Keyring, Principal
from prorata_master.protocol import master as master_module
from prorata_master.protocol.state import long_calls
from prorata_master.protocol.state.events import LinkClosed
from prorata_master.protocol.tasks import tasks
from prorata_master.protocol.views import views
from tests.master.protocol.world import Watcher, World, demand, operation, task

ANN = Principal("ann", roles=("*",))


class Busy(World):
    """Each agent runs one task, which has its number."""

    def __init__(self, count=6):
        super().__init__()
        self.agents = [self.agent("cpus:2", f"a{n}") for n in range(count)]
        self.owner = self.framework()
        for number, agent in enumerate(self.agents):
            self.launch(f"t{number}", agent.id)
            agent.update(f"t{number}", "RUNNING")
            self.owner.acknowledge()
        self.advance(2)
        self.slow_down()

    def launch(self, task_id, agent_id):
        offers = [o for o in self.owner.offers.values() if o.agent_id.value == agent_id]
        self.owner.launch(task(task_id, agent=agent_id), offers=offers)


def ids(records):
    return [record.task_id.value for record in records]


@pytest.mark.parametrize(
    "kind", ["get_state", "get_agents", "get_tasks", "get_frameworks", "get_metrics", "get_volumes"]
)
def test_a_list_takes_many_turns_and_is_the_same_as_one_made_at_once(kind):
    world = Busy()
    request = world.begin(kind)
    assert world.ask("get_health").healthy
    assert request not in world.replies
    slowly = world.outcome(request)
    world.slow_down(10_000)
    assert getattr(slowly, kind) == world.ask(kind)


def test_a_short_call_does_not_wait_for_the_end_of_a_long_one():
    world = Busy()
    long, short = world.begin("get_state"), world.begin("get_weights", ANN)
    world.outcome(short)
    assert long not in world.replies


def test_a_task_that_ends_during_the_listing_is_listed_as_ended():
    world = Busy()
    request = world.begin("get_tasks")
    world.agents[5].update("t5", "FINISHED")
    said = world.outcome(request).get_tasks
    assert (ids(said.tasks), ids(said.completed_tasks)) == (["t0", "t1", "t2", "t3", "t4"], ["t5"])


def test_only_the_agents_that_have_changed_are_described_again(monkeypatch):
    world = Busy()
    monkeypatch.setattr(world.master, "validate", lambda: None)
    described, describe = [], views.agent
    monkeypatch.setattr(views, "agent", lambda s, a: described.append(a.id) or describe(s, a))
    world.agents[2].update("t2", "FINISHED")
    listed = world.outcome(world.begin("get_agents")).get_agents.agents
    assert ([agent.task_count for agent in listed], described) == ([1, 1, 0, 1, 1, 1], ["a2"])


def test_a_watcher_hears_after_the_state_of_all_that_happened_while_it_was_listed():
    world = Busy()
    watcher = Watcher(world)
    world.launch("late", "a0")
    world.agent("cpus:1", "new")
    assert not watcher.events
    while not watcher.events:
        world.step()
    first, *rest = watcher.events
    state = first.subscribed.get_state
    assert (len(state.get_tasks.tasks), len(state.get_agents.agents)) == (6, 6)
    assert [event.Type.Name(event.type) for event in rest] == ["TASK_ADDED", "AGENT_ADDED"]


def test_nothing_is_left_of_a_watcher_that_leaves_before_it_has_the_state():
    world = Busy()
    Watcher(world).disconnect()
    assert not world.master.state.long_calls
    assert not world.master.state.events_held


def test_a_call_that_is_given_up_leaves_the_next_in_its_lane():
    world = Busy()
    first, second = world.begin("get_agents"), world.begin("get_agents")
    world.handle(LinkClosed(first))
    assert len(world.outcome(second).get_agents.agents) == 6
    assert first not in world.replies


def test_a_flood_of_calls_does_not_pile_up(monkeypatch):
    monkeypatch.setattr(long_calls, "_LONGEST_LANE", 2)
    world = Busy()
    requests = [world.begin("get_state") for _ in range(5)]
    assert [request in world.replies for request in requests] == [True] * 3 + [False] * 2


def test_reconciliations_are_answered_in_the_order_in_which_they_were_asked():
    world = Busy()
    world.owner.statuses.clear()
    world.owner.call("reconcile")
    world.owner.call("reconcile", tasks=[{"task_id": {"value": "marker"}}])
    assert len(world.owner.statuses) == 2
    world.advance(0.01)
    assert ids(world.owner.statuses) == ["t0", "t1", "t2", "t3", "t4", "t5", "marker"]


def test_a_listing_that_lacks_the_tasks_of_a_late_agent_is_not_called_complete():
    world = Busy()
    world.restart()
    *early, late = world.agents
    for agent in early:
        agent.register()
    world.owner.subscribe().statuses.clear()

    def list_tasks():
        world.owner.call("reconcile")
        world.owner.call("reconcile", tasks=[{"task_id": {"value": "marker"}}])

    list_tasks()
    late.register()
    world.advance(0.01)
    assert ids(world.owner.statuses) == ["t0", "t1", "t2", "t3", "t4"]
    list_tasks()
    world.advance(0.01)
    assert ids(world.owner.statuses)[-2:] == ["t5", "marker"]


def test_a_task_whose_end_is_acknowledged_before_its_turn_is_not_then_called_lost():
    world = Busy()
    world.owner.statuses.clear()
    world.owner.call("reconcile", tasks=[{"task_id": {"value": f"t{n}"}} for n in range(6)])
    world.agents[5].update("t5", "FINISHED")
    world.owner.acknowledge()
    world.advance(0.01)
    assert sorted(world.owner.states) == ["FINISHED", *["RUNNING"] * 5]


def test_an_operation_that_is_acknowledged_during_the_listing_is_left_out():
    world = World()
    world.agent()
    framework = world.framework("db")
    framework.accept(*(operation("reserve", name, resources="cpus(db):1") for name in "abc"))
    world.slow_down()
    request, last = world.begin("get_operations"), framework.operation_statuses[-1]
    framework.call(
        "acknowledge_operation_status", operation_id=last.operation_id, uuid=last.uuid.value
    )
    listed = world.outcome(request).get_operations.operations
    assert [each.info.id.value for each in listed] == ["a", "b"]


def test_the_tasks_of_a_framework_that_is_torn_down_are_killed_in_batches(monkeypatch):
    monkeypatch.setattr(tasks, "_KILLS_PER_BATCH", 2)
    world = Busy()
    world.owner.call("teardown")
    assert [len(agent.ordered("kill")) for agent in world.agents] == [1, 1, 0, 0, 0, 0]
    world.agents[5].update("t5", "FINISHED")
    world.advance(1)
    assert [len(agent.ordered("kill")) for agent in world.agents] == [1, 1, 1, 1, 1, 0]
    assert not world.agents[5].tasks


@pytest.mark.parametrize("demands", [None, [demand("cpus:2", 7)]])
def test_a_large_cycle_goes_on_in_the_next_steps(monkeypatch, demands):
    monkeypatch.setattr(master_module, "OFFERS_PER_STEP", 3)
    world = World()
    for number in range(7):
        world.agent("cpus:2", f"a{number}")
    framework = world.framework(demands=demands)
    assert len(framework.offers) == 3
    world.advance(0.001)
    assert len(framework.offers) == 7


def test_the_role_tree_is_sent_again_only_when_settings_have_changed():
    world = World(Keyring({"admin-token": ADMIN, "agent-token": AGENT}))
    world.set_roles({"eng": {"weight": 2}})

    def changed_by(action):
        version = world.ask("get_role_tree").settings_version
        action()
        return bool(world.ask("get_role_tree", known_settings_version=version).roles)

    assert not changed_by(lambda: (world.agent(), world.framework("eng/ads")))
    assert changed_by(lambda: world.set_roles({"eng": {"weight": 2, "max_time_limit": 60}}))
    entry = {"principal": {"name": "ann", "roles": ["ops"]}, "token_sha256": "ab" * 32}
    assert changed_by(lambda: world.ask("add_principal", entry=entry))
    assert changed_by(world.restart)
