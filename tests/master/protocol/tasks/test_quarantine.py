"""Agents that cannot launch, under any framework, and the rule's properties."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prorata_core.access import Principal
from prorata_core.resources import Quantities
from prorata_core.wire import agent_link_pb2
from prorata_core.wire import common_pb2 as pb
from prorata_master.allocator.model import Workload
from prorata_master.protocol.state.suspicion import Run, Suspicions
from tests.master.protocol.world import World, demand, task

FULL_DISK = {"node_fault": True, "source": "SOURCE_AGENT", "message": "the disk is full"}

_ids = (f"t{number}" for number in itertools.count())


@pytest.fixture
def world():
    return World()


def fail(agent, task_id, **details):
    known = agent.task(task_id)
    known.sequence, known.task.state = known.sequence + 1, pb.TASK_FAILED
    status = pb.TaskStatus(task_id=known.task.task_id, state=pb.TASK_FAILED, **details)
    update = agent_link_pb2.Update(
        launch_id=known.task.launch_id, sequence=known.sequence, status=status
    )
    agent.report(update=update)
    del agent.tasks[known.task.launch_id]


def launch(world, framework, **fields):
    world.advance(1.1)
    framework.launch(task(task_id := next(_ids), **fields))
    return task_id


def fail_launches(world, agent, framework, count, **fields):
    for _ in range(count):
        fail(agent, launch(world, framework, **fields), **FULL_DISK)


def shown(world):
    [agent] = world.ask("get_agents").agents
    return agent


def test_an_agent_that_fails_every_launch_is_offered_to_nobody_until_it_is_resumed(world):
    agent, framework = world.agent(), world.framework()
    fail_launches(world, agent, framework, 3)
    world.advance(10)
    assert (shown(world).state, framework.offers) == ("quarantined", {})
    assert shown(world).quarantines[0].reason == "every launch fails (the disk is full)"
    assert world.ask("explain").explanations[0].code == "quarantined"
    world.ask("reactivate_agent", agent_id={"value": "a1"})
    assert (shown(world).state, framework.offered) == ("active", "cpus:4")
    assert not any(kind == "quarantine" for kind, _ in world.records)


def test_it_is_tried_with_one_task_at_growing_intervals_until_one_starts(world):
    agent, framework = world.agent(), world.framework(demands=[demand("cpus:1", 100)])
    fail_launches(world, agent, framework, 3)
    for pause_seconds in (15, 60, 240, 600, 600):
        world.advance(pause_seconds - 1)
        assert not framework.offers
        assert world.ask("explain").explanations[0].reason == (
            "a1 has room, but is quarantined: every launch fails (the disk is full)"
        )
        world.advance(2)
        assert framework.offered == "cpus:1"
        probe = launch(world, framework)
        assert not framework.offers
        fail(agent, probe, **FULL_DISK)
    world.restart()
    agent.register()
    framework = world.framework(demands=[demand("cpus:1", 100)])
    assert (shown(world).state, framework.offers) == ("quarantined", {})
    world.advance(601)
    agent.update(launch(world, framework), "RUNNING")
    assert (shown(world).state, framework.offered) == ("active", "cpus:3")


def test_a_launch_that_works_ends_a_streak(world):
    agent, framework = world.agent(), world.framework()
    for _ in range(3):
        fail_launches(world, agent, framework, 2)
        agent.update(launch(world, framework), "RUNNING")
    assert shown(world).state == "active"


def test_health_checks_of_an_earlier_task_do_not_end_a_streak(world):
    agent, framework = world.agent(), world.framework()
    agent.update(service := launch(world, framework), "RUNNING")
    fail_launches(world, agent, framework, 3)
    status = pb.TaskStatus(task_id={"value": service}, state=pb.TASK_RUNNING, healthy=True)
    launch_id = agent.task(service).task.launch_id
    agent.report(update=agent_link_pb2.Update(launch_id=launch_id, sequence=2, status=status))
    assert shown(world).state == "quarantined"


def test_one_job_that_no_agent_can_launch_blames_none(world):
    agent, framework = world.agent(), world.framework()
    for attempt in range(6):
        fail_launches(world, agent, framework, 1, provenance={"owner": "a", "work": "7"})
        assert shown(world).state == "active", attempt


@pytest.mark.parametrize(
    "details", [{}, {"exit_code": 1}, FULL_DISK | {"source": "SOURCE_EXECUTOR"}]
)
def test_what_a_task_may_have_brought_on_itself_does_not_stop_offers(world, details):
    agent, framework = world.agent(), world.framework()
    for _ in range(10):
        fail(agent, launch(world, framework), **details)
    assert shown(world).state == "active"


def test_a_team_cannot_fail_in_the_name_of_others(world):
    agent, framework = world.agent(), world.framework("a", principal=Principal("a", ("a",)))
    for owner in ("admin", "b", "c"):
        launch(world, framework, provenance={"owner": owner})
        assert framework.states[-1] == "ERROR"
        assert f"a may not launch for '{owner}'" in framework.statuses[-1].message
        fail(agent, launch(world, framework, provenance={"owner": "a"}), exit_code=1)
    assert {o for s in world.master.state.suspicions.streaks["a1"].values() for o in s.works} == {
        "a"
    }


STEPS = st.lists(
    st.tuples(
        st.sampled_from(["launch"] * 3 + ["fail"] * 3 + ["pass", "fault", "end", "wait", "pardon"]),
        st.integers(0, 59),
    ),
    min_size=40,
    max_size=200,
)


def replay(steps, owners, outcome=lambda run, action: action):
    """Yields the rule after each step."""
    rule, live, now = Suspicions(), {}, 0.0
    for number, (action, pick) in enumerate(steps):
        if action == "launch":
            work = f"w{number // 2}-{pick % len(owners)}"
            workload = Workload(owners[pick % len(owners)], Quantities({"cpus": 1000}))
            run = Run(f"a{pick // 30}", workload, work, work)
            rule.launched(str(number), live.setdefault(str(number), run), now)
        elif action == "wait":
            now += pick
        elif action == "pardon":
            rule.pardon(f"a{pick}")
        elif live:
            run = live.pop(launch_id := list(live)[pick % len(live)])
            match outcome(run, action):
                case "fault":
                    rule.not_launched(launch_id, run.agent_id, "full", now)
                case "fail":
                    rule.failed(launch_id, "exit code 1", now, owners)
                case "pass":
                    rule.started(launch_id, run.agent_id)
                    rule.succeeded(launch_id, now)
                case _:
                    rule.ended(launch_id, now)
        rule.review(now)
        rule.validate()
        yield rule


def streaks_of(rule):
    return [(id, *entry) for id, streaks in rule.streaks.items() for entry in streaks.items()]


@settings(max_examples=60)
@given(STEPS)
def test_whatever_one_team_does_its_commands_keep_no_agent_from_others(steps):
    for rule in replay(steps, ["ads"]):
        assert all(scope.owner for _, scope, streak in streaks_of(rule) if streak.restricts)


@settings(max_examples=60)
@given(STEPS)
def test_commands_that_fail_everywhere_prove_nothing(steps):
    def only_ml_passes(run, _):
        return "pass" if run.workload.owner == "ml" else "fail"

    for rule in replay(steps, ["ads", "build", "ml"], only_ml_passes):
        assert not any(streak.reason for _, _, streak in streaks_of(rule))


@settings(max_examples=60)
@given(STEPS)
def test_only_the_bad_agent_is_suspected_and_in_time_all_is_forgotten(steps):
    def only_a0_fails(run, action):
        return action if run.agent_id == "a0" else "pass"

    for rule in replay(steps, ["ads", "build"], only_a0_fails):
        assert rule.streaks.keys() <= {"a0"}
    rule.review(10**6)
    rule.review(10**7)
    assert not rule.streaks
