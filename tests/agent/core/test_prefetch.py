"""When a task that was sent ahead of time starts, and when it is returned."""

import pytest

from prorata_agent.core import effects, events
from prorata_core.limits import PREFETCH_SECONDS
from prorata_core.wire import common_pb2 as pb
from tests.agent import orders
from tests.agent.core.test_agent import Bench


@pytest.fixture
def bench():
    """`a` runs, `b` follows it, and `c` follows `b`."""
    bench = Bench()
    bench.order(*orders.chain(*(orders.launch(name, "run") for name in "abc")))
    return bench


def states(bench, *names):
    return [bench.last(name).state for name in names]


def returned(bench):
    reasons = {name: bench.last(name).reason for name in bench.updates}
    return sorted(
        n for n, reason in reasons.items() if reason == pb.TaskStatus.REASON_TASK_RETURNED
    )


def test_each_starts_as_the_one_before_it_succeeds(bench):
    assert bench.processes == {"a"}
    bench.end("a")
    assert bench.processes == {"b"}
    bench.end("b")
    assert (bench.processes, returned(bench)) == ({"c"}, [])


@pytest.mark.parametrize(
    "mishap",
    [
        lambda bench: bench.end("a", 1),
        lambda bench: bench.wait(PREFETCH_SECONDS),
        lambda bench: bench.handle(events.Disconnected(), events.Connected()),
        Bench.restart,
    ],
    ids=["failed", "long", "master lost", "agent restarted"],
)
def test_none_starts_after_a_mishap_even_if_the_leader_then_succeeds(bench, mishap):
    mishap(bench)
    bench.end("a")
    assert (bench.started, returned(bench)) == ({"a": 1}, ["b", "c"])


@pytest.mark.parametrize(
    "mishap",
    [
        lambda bench: bench.wait(PREFETCH_SECONDS),
        lambda bench: bench.handle(events.Disconnected(), events.Connected()),
    ],
    ids=["long", "master lost"],
)
def test_one_that_has_started_unbeknown_to_the_agent_is_not_returned(bench, mishap):
    news = bench.end("a", heard=False)
    mishap(bench)
    bench.handle(*news)
    assert (bench.processes, returned(bench)) == ({"b"}, ["c"])
    assert states(bench, "a", "b") == [pb.TASK_FINISHED, pb.TASK_RUNNING]


def test_the_next_agent_learns_how_far_a_chain_has_got(bench):
    bench.end("a", heard=False)
    bench.restart()
    assert (bench.processes, returned(bench)) == ({"b"}, ["c"])
    assert states(bench, "a", "b") == [pb.TASK_FINISHED, pb.TASK_RUNNING]


def test_none_is_said_not_to_have_run_once_the_node_has_died(bench):
    bench.end("a", heard=False)
    bench.handle(events.SupervisorMet("another"))
    assert states(bench, *"abc") == [pb.TASK_GONE] * 3


def test_a_supervisors_successor_tells_how_far_a_chain_had_got(bench):
    ended = bench.end("a", heard=False)[0]
    bench.handle(events.SupervisorMet(str(bench.supervisor), {"a": 1}, lost=["b"]), ended)
    assert states(bench, "a", "b") == [pb.TASK_FINISHED, pb.TASK_GONE]
    assert returned(bench) == ["c"]


def test_a_kill_ends_one_that_waits_and_returns_those_behind_it(bench):
    bench.order(orders.kill("b"))
    bench.end("a")
    assert (bench.started, returned(bench)) == ({"a": 1}, ["c"])
    assert bench.last("b").reason == pb.TaskStatus.REASON_TASK_KILLED_DURING_LAUNCH


@pytest.mark.parametrize(("error", "started"), [("", ["a", "b"]), ("it is too large", ["a"])])
def test_a_follower_waits_for_the_agent_to_read_its_leaders_result(error, started):
    bench, command = Bench(), {"value": "run", "result_file": "result"}
    bench.order(*orders.chain(orders.launch("a", command), orders.launch("b", command)))
    bench.end("a", error=error)
    assert list(bench.started) == started
    assert (effects.Release("b") in bench.instructions) == (not error)
