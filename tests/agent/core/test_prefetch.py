"""When a task that was sent ahead of time starts, and when it is returned."""

import pytest

from prorata_agent.core import events
from prorata_core.limits import PREFETCH_SECONDS
from prorata_core.wire import common_pb2 as pb
from tests.agent import orders
from tests.agent.core.test_agent import Bench


@pytest.fixture
def bench():
    """`a` runs, `b` follows it, and `c` follows `b`."""
    bench, launches = Bench(), [orders.launch(name, "run") for name in "abc"]
    for leader, order in zip("ab", launches[1:], strict=True):
        order.launch.items[0].task.follows = leader
    bench.order(*launches)
    return bench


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
        lambda bench: bench.order(orders.kill("a")),
        lambda bench: bench.wait(PREFETCH_SECONDS),
        lambda bench: bench.handle(events.Disconnected(), events.Connected()),
        Bench.restart,
    ],
    ids=["failed", "told to die", "long", "master lost", "agent restarted"],
)
def test_none_starts_after_a_mishap_even_if_the_leader_then_succeeds(bench, mishap):
    mishap(bench)
    bench.end("a")
    assert (bench.started, returned(bench)) == ({"a": 1}, ["b", "c"])
