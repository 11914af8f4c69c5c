"""The simulated cluster as a framework's author meets it."""

import asyncio
import subprocess
import sys

import pytest

from prorata_core.wire.master_pb2 import Event
from prorata_sdk import Framework, Task, TaskFailed, TaskState
from prorata_sdk.testing import Service
from prorata_sim import Cluster
from tests.framework_sdk.recorder import Recorder


@pytest.fixture
def cluster(prorata_cluster):
    prorata_cluster.add_agent()
    return prorata_cluster


@pytest.mark.parametrize(
    ("command", "seconds", "code"),
    [
        ("true", 0, 0),
        ("false", 0, 1),
        ("echo hi; sleep 1.5; sleep 60; exit 3; sleep 9", 61.5, 3),
        (["sh", "-c", "sleep 3600"], 3600, 0),
        (["sleep", "2"], 2, 0),
    ],
)
def test_simple_commands_are_acted_out(cluster, command, seconds, code):
    cluster.start(Recorder(Task(command)))
    [process] = cluster.processes
    cluster.advance_until(lambda: not process.running, 4000)
    assert process.ended_at - process.started_at == pytest.approx(seconds, abs=0.001)
    assert process.exit_code == code


def test_a_test_decides_the_fate_of_any_other_command(cluster):
    cluster.on_process = lambda process: process.exit(2, after_seconds=30, result=b"loss 0.1")
    framework = cluster.start(Recorder(Task("python train.py", result_file="out")))
    cluster.advance(29)
    assert cluster.running
    cluster.advance(2)
    assert (framework.updates[-1].exit_code, framework.updates[-1].data) == (2, b"loss 0.1")


def test_a_callable_really_runs(cluster):
    framework = cluster.start(Recorder(Task(lambda: {6 * 7}), Task(lambda: 1 / 0)))
    good, bad = (update for update in framework.updates if update.ended)
    assert good.result() == {42}
    with pytest.raises(TaskFailed, match="ZeroDivisionError"):
        bad.result()


def test_an_agent_that_restarts_reports_what_ended_meanwhile(cluster):
    framework = cluster.start(Recorder(Task("sleep 2; exit 7"), Task("serve", id="on")))
    cluster.crash_agent("agent-1", 5)
    cluster.advance(6)
    assert framework.updates[-1].exit_code == 7
    assert framework.driver.tasks == {"on": TaskState.RUNNING}


def test_a_handlers_exception_stops_the_clock_and_fails_the_test(cluster):
    class Buggy(Framework):
        async def on_connected(self):
            await asyncio.sleep(10)
            await asyncio.to_thread({}.pop, "oops")

    began = cluster.now
    cluster.start(Buggy())
    with pytest.raises(KeyError, match="oops"):
        cluster.advance(1000)
    assert cluster.now - began == pytest.approx(10, abs=0.1)


def test_a_condition_that_never_holds_times_out(cluster):
    with pytest.raises(TimeoutError, match="60 simulated seconds"):
        cluster.advance_until(lambda: cluster.running, 60)


async def test_it_works_from_an_async_test_and_streams_the_operators_events(cluster):
    async def first_task():
        async for event in cluster.operator.events():
            if event.type == Event.SUBSCRIBED:
                cluster.start(Service("serve"))
            elif event.type == Event.TASK_ADDED:
                return event.task_added.task
        return None

    assert cluster.wait(first_task()).agent_id.value == "agent-1"
    await asyncio.sleep(0)


def test_state_is_validated_at_the_end():
    cluster = Cluster()
    cluster.add_agent()
    cluster.start(Service("serve"))
    [task] = cluster._nodes["agent-1"].core._state.tasks.values()
    task.supervisor = None
    with pytest.raises(AssertionError), cluster:
        pass


def test_the_fixture_needs_only_pytest_and_costs_other_projects_nothing(tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "import sys\n"
        "def test_light():\n"
        "    assert not {'grpc', 'prorata_master', 'prorata_sdk'} & set(sys.modules)\n"
        "def test_mine(prorata_cluster):\n"
        "    from prorata_sdk.testing import Batch\n"
        "    prorata_cluster.add_agent()\n"
        "    assert prorata_cluster.run(Batch('sleep 60', 5)).ended.total() == 5\n"
        "    assert 'ray' not in sys.modules\n"
    )
    others = [f"-pno:{name}" for name in ("asyncio", "timeout", "hypothesispytest")]
    command = [sys.executable, "-m", "pytest", "-q", *others]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "2 passed" in done.stdout, done.stdout + done.stderr
