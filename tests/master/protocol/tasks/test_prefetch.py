"""What the master lets a framework launch beyond an offer's resources."""

import pytest

from prorata_core.wire.common_pb2 import TaskStatus
from prorata_master.allocator.state.demand import OVERDUE_RUNS
from prorata_master.protocol.accounting import ledger, rows
from tests.master.protocol.world import FakeAgent, World, demand, task


def after_a_brief_task(
    resources="cpus:1", shape="cpus:1", end="FINISHED", pause=0, held=0, **fields
):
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
    agent.update("first", end, held_seconds=held)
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


def test_each_follower_is_taken_off_its_demand():
    world, _, framework, _ = after_a_brief_task()
    framework.launch(*map(task, "abcde"))
    state = world.master.state
    [waiting] = state.allocator.demands(framework.id, "*")
    assert (waiting.count, state.counters["tasks_prefetched"]) == (95, 3)


def test_a_follower_takes_as_much_off_its_demands_age_as_another_task():
    world, _, framework, _ = after_a_brief_task(pause=1_000, held=0.01, duration_seconds=1)
    [client] = world.master.state.allocator._clients.subscribed(framework.id, ["*"])
    [waiting] = client.backlog.by_id.values()
    before = waiting.arrival
    framework.launch(*map(task, "abcd"))
    assert waiting.arrival == pytest.approx(before + 4 * OVERDUE_RUNS, abs=1e-3)


def test_a_task_of_another_size_follows_none():
    _, agent, framework, _ = after_a_brief_task()
    framework.launch(task("a"), task("b", "cpus:0.5"), task("c", "cpus:2"))
    assert framework.states[-2:] == ["ERROR", "ERROR"]
    assert not agent.task("a").task.follows


def test_news_that_comes_late_makes_a_task_no_less_brief():
    assert after_a_brief_task(pause=0.2, held=0.01)[-1].prefetch == 3


def test_a_follower_that_is_invalid_leaves_its_place_to_the_next():
    _, agent, framework, _ = after_a_brief_task()
    nameless = task("b")
    nameless.command.environment.variables.add(name="", value="1")
    framework.launch(task("a"), nameless, task("c"))
    assert (framework.statuses[-1].task_id.value, framework.states[-1]) == ("b", "ERROR")
    assert agent.task("c").task.follows == agent.task("a").task.launch_id


def test_a_follower_has_its_own_terms_and_none_of_its_leaders():
    world, agent, framework, _ = after_a_brief_task()
    limit = {"max_completion_time": {"nanoseconds": 60 * 10**9}}
    labels = {"labels": [{"key": "mine"}]}
    framework.launch(task("a", priority=7, labels=labels), task("b"), task("c", **limit))
    framework_id, allocator = framework.id, world.master.state.allocator
    assert not agent.task("b").task.HasField("labels")
    terms = []
    for name in "abc":
        [grant] = world.master.state.frameworks[framework_id].tasks[name].grants.values()
        terms.append(allocator._state.allocs[grant].terms)
        agent.update(name, "FINISHED")
    assert [(each.priority, each.duration) for each in terms] == [(7, None), (0, None), (0, 60)]


def test_a_followers_time_limit_counts_from_its_turn():
    world, agent, framework, _ = after_a_brief_task()
    limit = {"max_completion_time": {"nanoseconds": 60 * 10**9}}
    framework.launch(task("a", **limit), task("b", **limit))
    cluster = world.master.state.allocator._state
    [before] = map(cluster.end_of, cluster.allocs.values())
    world.advance(0.25)
    agent.update("a", "FINISHED", held_seconds=0.25)
    assert [*map(cluster.end_of, cluster.allocs.values())] == [
        pytest.approx(before + 0.25, abs=1e-3)
    ]


@pytest.mark.parametrize(
    ("end", "reason", "outcome"),
    [("GONE", "AGENT_RESTARTED", "lost"), ("DROPPED", "TASK_RETURNED", "dropped")],
)
def test_a_turn_that_only_the_last_master_knew_of_ends_in_the_ledger(end, reason, outcome):
    world, agent, framework, _ = after_a_brief_task()
    framework.launch(task("a"), task("b"))
    agent.update("a", "FINISHED")
    world.advance(ledger.BATCH_SECONDS)
    world.restart()
    agent.update("b", end)
    assert agent.task("b").task.follows
    [update] = agent.task("b").unacknowledged
    update.status.MergeFrom(TaskStatus(source="SOURCE_AGENT", reason=f"REASON_{reason}"))
    agent.register()
    world.advance(ledger.BATCH_SECONDS)
    assert not world.master.state.ledger.open
    ended = [rows.decode(row) for row in world.rows if "attempt" in row]
    assert [each.outcome for each in ended if each.task_id == "b"] == [outcome]


@pytest.mark.parametrize(
    "case",
    [
        {"end": "FAILED"},
        {"pause": 0.2, "held": 0.2},
        {"retry": True},
        {"resources": "cpus:1;ports:[80-80]", "shape": "cpus:1;ports:1"},
        {"resources": "cpus:1;gpus:1", "shape": "cpus:1;gpus:0.5"},
    ],
    ids=str,
)
def test_nothing_is_prefetched(case):
    assert not after_a_brief_task(**case)[-1].prefetch
