import pytest

from prorata_core import limits
from prorata_core.wire import common_pb2 as pb
from prorata_master.protocol.accounting.ledger import BATCH_SECONDS
from tests.master.protocol.world import Watcher, World, demand, operation, running, task, wire


@pytest.fixture
def world():
    return World()


def test_updates_come_one_at_a_time_and_in_order(world):
    agent, framework = world.agent(), world.framework()
    framework.launch(task())
    agent.update("t", "RUNNING", "FINISHED")
    assert framework.states == ["RUNNING"]
    assert world.free() == "cpus:4"
    assert framework.reconcile("t") == ["RUNNING"]
    framework.acknowledge()
    assert framework.states[-1] == "FINISHED"
    world.advance(BATCH_SECONDS)
    assert not agent.tasks
    assert framework.reconcile("t") == ["UNKNOWN"]


def test_a_framework_that_asks_gets_updates_at_once_and_again_from_the_oldest(world):
    agent = world.agent()
    framework = world.framework(can=["PIPELINED_UPDATES"], failover_timeout=60)
    framework.launch(task())
    agent.update("t", "RUNNING", "FINISHED")
    assert framework.states == ["RUNNING", "FINISHED"]
    framework.disconnect()
    framework.subscribe()
    assert framework.states == ["RUNNING", "FINISHED"] * 2

    first = framework.statuses[0]
    framework.call("acknowledge", agent_id=first.agent_id, task_id=first.task_id, uuid=first.uuid)
    assert len(framework.states) == 4
    world.advance(30)
    assert set(framework.states[4:]) == {"FINISHED"}
    framework.acknowledge()
    assert not agent.tasks


def test_an_unacknowledged_update_is_repeated_ever_less_often(world):
    agent, framework = world.agent(), world.framework()
    framework.launch(task())
    agent.update("t", "RUNNING")
    world.advance(70)
    assert framework.states == ["RUNNING"] * 4  # at 0, 10, 30 and 70 s
    framework.acknowledge()
    world.advance(1000)
    assert len(framework.states) == 4


def test_a_framework_that_dies_on_finished_gets_it_again_and_the_cpu_is_freed_once(world):
    agent, framework = running(world, failover_timeout=60)
    agent.update("t", "FINISHED")
    framework.disconnect()
    framework.subscribe()
    assert framework.states == ["RUNNING", "FINISHED", "FINISHED"]
    framework.acknowledge()
    assert framework.offered == "cpus:4"


def test_a_launch_that_does_not_fit_is_an_error_with_the_reason_and_loses_nothing(world):
    agent, framework = world.agent("cpus:4"), world.framework()
    framework.launch(task("fits", "cpus:3"), task("too-big", "cpus:2"), task("fits-too", "cpus:1"))
    assert framework.states == ["ERROR"]
    assert framework.statuses[0].message == "the task needs cpus:2, and its offers have cpus:1 left"
    agent.update("fits", "FINISHED")
    agent.update("fits-too", "FINISHED")
    assert world.free() == "cpus:4"


def test_ten_tenths_fit_in_one_cpu_and_free_exactly_one(world):
    agent, framework = world.agent("cpus:1"), world.framework()
    framework.launch(*(task(f"t{n}", "cpus:0.1") for n in range(10)))
    assert (len(agent.tasks), world.free()) == (10, "")
    for n in range(10):
        agent.update(f"t{n}", "FINISHED")
    assert world.free() == "cpus:1"


def scalar(value):
    return pb.Resource(name="cpus", type="SCALAR", scalar={"value": value})


def with_resources(*resources):
    info = task(resources="")
    info.resources.extend(resources)
    return info


def command(**fields):
    return task(command={"value": "true", **fields})


@pytest.mark.parametrize(
    ("info", "complaint"),
    [
        (task("../up"), "not a task id"),
        (task(resources=""), "uses no resources"),
        (task(agent="a2"), "another agent"),
        (task(resources="gpus:1.5"), "whole number"),
        (with_resources(scalar(float("nan"))), "cpus is nan"),
        (with_resources(scalar(-1)), "cpus is -1"),
        (with_resources(scalar(float("inf"))), "cpus is inf"),
        (task(command=None), "a command or an executor"),
        (task(container={"type": "DOCKER"}), "does not name an image"),
        (task(container={"type": "DOCKER", "docker": {"image": "dir:/"}}), "on the node"),
        (task(container={"type": "MESOS", "mesos": {"image": {"type": "APPC"}}}), "images"),
        (task(container={"type": "MESOS", "network_infos": [{"name": "n"}]}), "networks"),
        (task(health_check={"tcp": {"port": 1, "protocol": "IPv6"}}), "IPv6"),
        (command(environment={"variables": [{"name": "K", "secret": {}}]}), "secrets"),
        (task(check={}), "`check` is not supported"),
        (task(limits={"cpus": {"value": 2}}), "`limits` are not supported"),
        (command(environment={"variables": [{"name": "K", "type": "SECRET"}]}), "secrets"),
        (command(environment={"variables": [{"name": "A=B"}]}), "cannot be set"),
        (command(files=[{"path": "../x"}]), "would leave the sandbox"),
        (task(health_check={"type": "HTTP", "tcp": {"port": 1}}), "health check"),
        (task(kill_policy={"grace_period": {"nanoseconds": -5}}), "grace period"),
    ],
)
def test_an_invalid_task_is_an_error_that_names_the_cause(world, info, complaint):
    agent, framework = (
        world.agent("cpus:4;gpus:1", whole_units=["gpus"]),
        world.framework(can=["GPU_RESOURCES"]),
    )
    framework.launch(info)
    assert framework.states == ["ERROR"]
    assert complaint in framework.statuses[0].message
    assert not agent.tasks
    assert world.free() == "cpus:4;gpus:1"


def test_a_container_that_asks_for_nothing_runs(world):
    agent = world.agent()
    world.framework().launch(task(container={"type": "MESOS", "mesos": {}}))
    assert agent.task("t")


def test_a_repeated_accept_does_not_announce_the_end_of_the_running_task(world):
    agent, framework = world.agent(), world.framework()
    offers = list(framework.offers.values())
    framework.launch(task())
    framework.launch(task(), offers=offers)
    assert framework.states == ["STAGING"]
    assert len(agent.ordered("launch")) == 1


def test_a_kill_reaches_the_agent_and_killing_is_told_only_to_those_who_know_it(world):
    agent, framework = running(world)
    framework.call(
        "kill", task_id={"value": "t"}, kill_policy={"grace_period": {"nanoseconds": 2 * 10**9}}
    )
    assert agent.ordered("kill")[0].grace_seconds == 2
    agent.update("t", "KILLING", "KILLED")
    framework.acknowledge()
    assert framework.states == ["RUNNING", "KILLED"]
    world.advance(BATCH_SECONDS)
    assert not agent.tasks


def test_teardown_kills_the_tasks_which_count_until_they_have_ended(world):
    agent, framework = running(world)
    framework.call("teardown")
    assert framework.link is None
    assert len(agent.ordered("kill")) == 1
    assert world.free() == "cpus:3"
    agent.update("t", "KILLED")
    world.advance(BATCH_SECONDS)
    assert (world.free(), agent.tasks) == ("cpus:4", {})


def test_an_executor_is_charged_once_and_freed_when_it_ends(world):
    agent, framework = world.agent(), world.framework()
    executor = {
        "executor_id": {"value": "e"},
        "command": {"value": "run"},
        "resources": wire("cpus:1"),
    }
    framework.launch(task("one", executor=executor), task("two", executor=executor))
    assert [launch.start_executor for launch in agent.ordered("launch")] == [True, False]
    assert world.free() == "cpus:1"
    (launch_id,) = agent.executors
    framework.call("message", agent_id={"value": "a1"}, executor_id={"value": "e"}, data=b"ping")
    assert agent.ordered("framework_message")[0].data == b"ping"
    agent.report(executor_message={"launch_id": launch_id, "data": b"pong"})
    assert framework.seen("MESSAGE")[0].message.data == b"pong"
    agent.report(executor_ended={"launch_id": launch_id, "exit_code": 3})
    assert framework.seen("FAILURE")[0].failure.status == 3 << 8
    assert world.free() == "cpus:2"


@pytest.mark.parametrize("second", ["cpus:4", "ports:[80-80]"])
def test_a_group_launches_whole_or_not_at_all(world, second):
    agent, framework = world.agent("cpus:4;ports:[80-81]"), world.framework()
    group = {"tasks": [task("one", "cpus:1;ports:[80-80]"), task("two", second)]}
    executor = {"executor_id": {"value": "e"}, "type": "DEFAULT"}
    framework.accept(operation("launch_group", executor=executor, task_group=group))
    assert framework.states == ["ERROR", "ERROR"]
    assert not agent.tasks


def test_a_borrower_gets_notice_and_the_claimant_gets_what_is_freed(world):
    world.set_roles({"b": {"guarantee": "cpus:2"}})
    agent = world.agent("cpus:2")
    borrowing = [demand("cpus:2", revocable="ONLY")]
    borrower = world.framework("a", can=["REVOCABLE_RESOURCES"], demands=borrowing)
    borrower.launch(task(resources="cpus{REV}:2"))
    claimant = world.framework("b", demands=[demand("cpus:2")])
    assert borrower.seen("PREEMPTION")[0].preemption.deadline == world.now + 30
    (kill,) = agent.ordered("kill")
    assert (kill.grace_seconds, kill.reason) == (30, pb.TaskStatus.REASON_CONTAINER_PREEMPTED)
    agent.update("t", "KILLED")
    assert claimant.offered == "cpus:2"


def test_a_watcher_hears_of_each_change(world):
    watcher = Watcher(world)
    agent, framework = running(world)
    agent.update("t", "FINISHED")
    framework.call("teardown")
    assert [event.Type.Name(event.type) for event in watcher.events] == [
        "SUBSCRIBED",
        "AGENT_ADDED",
        "FRAMEWORK_ADDED",
        "TASK_ADDED",
        "TASK_UPDATED",
        "TASK_UPDATED",
        "FRAMEWORK_REMOVED",
    ]


def test_history_is_bounded(monkeypatch):
    monkeypatch.setattr(limits, "COMPLETED_TASKS", 5)
    world = World()
    agent, framework = world.agent("cpus:1"), world.framework()
    for n in range(200):
        framework.launch(task(f"t{n}"))
        agent.update(f"t{n}", "RUNNING", "FINISHED")
        framework.acknowledge()
    completed = world.ask("get_tasks").completed_tasks
    assert [record.task_id.value for record in completed] == [f"t{n}" for n in range(195, 200)]
    state = world.master.state
    assert not state.agents["a1"].tasks
    assert len(state.timers) < 100


@pytest.mark.parametrize("impossible", ["STAGING", "UNREACHABLE", "UNKNOWN"])
def test_an_agent_that_reports_an_impossible_state_is_refused_and_changes_nothing(
    world, impossible
):
    agent, framework = world.agent(), world.framework()
    framework.launch(task())
    agent.update("t", "RUNNING", impossible)
    assert str(agent.closed_with) == f"an agent cannot send TASK_{impossible}"
    agent.register()
    assert agent.link is None
    framework.acknowledge()
    assert framework.reconcile("t") == ["RUNNING"]
