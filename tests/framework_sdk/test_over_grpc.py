"""The SDK against a real master and a real agent, with real processes and no Ray."""

import asyncio
import os
import re
import signal
import socket
import sys
from functools import partial
from pathlib import Path

import pytest

from prorata_agent.service import AgentService
from prorata_core.endpoint import Endpoint
from prorata_core.errors import Conflict, Denied, Invalid, Unauthenticated, Unavailable
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.master_pb2 import Call, Event
from prorata_sdk import Demand, Driver, Operator, Task, TaskFailed, TaskState
from prorata_sdk.testing import Batch
from tests.framework_sdk.recorder import Recorder

ROOT = Path(__file__).parents[2]
SERVER = Task("sleep 600", id="t")


@pytest.fixture
def master_settings():
    return {
        "agent": {"resources": "cpus:8;mem:4096;disk:1024"},
        "principals": {"ads-team": {"roles": ["ads"]}},
    }


@pytest.fixture
async def agent(master, tmp_path):
    service = AgentService(master.settings, master.agent_endpoint, tmp_path / "agent")
    await service.start()
    yield service
    await service.stop()


@pytest.fixture
async def start(master):
    runs = []

    def start(framework):
        framework.run_task = asyncio.create_task(Driver(framework, master.endpoint).run())
        runs.append(framework.run_task)
        return framework

    yield start
    for run in runs:
        run.cancel()
    await asyncio.gather(*runs, return_exceptions=True)


@pytest.fixture
async def operator(master):
    async with Operator(master.endpoint) as operator:
        yield operator


@pytest.fixture
def nobody():
    """An address at which connections are refused."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield Endpoint(f"127.0.0.1:{unused.getsockname()[1]}")


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


async def ends(framework, count):
    await until(lambda: sum(update.ended for update in framework.updates) == count)
    return {update.task_id: update for update in framework.updates if update.ended}


def scaled(factor):
    return {"value": factor * _base()}


def _base():
    return 21


async def awaited():
    await asyncio.sleep(0)
    return "awaited"


def heavy_modules():
    return [name for name in sys.modules if name.startswith(("prorata", "grpc", "google.proto"))]


def shipped():
    import greeting

    os.chdir("/")
    return greeting.TEXT


async def test_callables_bring_back_their_results_or_their_tracebacks(agent, start):
    tasks = [
        Task(partial(scaled, 2), id="plain"),  # of a module that the agent lacks
        Task(awaited, id="async"),
        Task(heavy_modules, id="light"),
        Task(shipped, id="shipped", files={"greeting.py": b"TEXT = 'hi'"}),
        Task(lambda: None, id="none"),
        Task(lambda: scaled(None), id="raises"),
        Task(lambda: bytes(2 << 20), id="large"),
        Task(lambda: os._exit(9), id="dies"),
    ]
    told = await ends(start(Recorder(*tasks)), len(tasks))
    *returned, raises, large, dies = (told[task.id] for task in tasks)
    assert [update.result() for update in returned] == [{"value": 42}, "awaited", [], "hi", None]
    with pytest.raises(TaskFailed, match="raised TypeError: unsupported operand") as failure:
        raises.result()
    assert "in scaled" in failure.value.traceback
    assert raises.state is TaskState.FAILED
    with pytest.raises(TaskFailed, match="write it to a volume"):
        large.result()
    with pytest.raises(TaskFailed, match=r"no result: FAILED .* status 9"):
        dies.result()


async def test_a_callable_that_cannot_travel_is_refused_at_the_launch(agent, start):
    framework = start(Recorder(demand=Demand("cpus:1")))
    await until(lambda: framework.offers)
    with socket.socket() as held, pytest.raises(Invalid, match="cannot send it"):
        framework.offers[0].launch(Task(lambda: held))


async def test_a_framework_rides_out_a_restart_of_the_master(master, agent, start, tmp_path):
    flag = tmp_path / "flag"
    framework = start(Recorder(Task(f"until [ -e {flag} ]; do sleep 0.02; done; exit 4", id="t")))
    await until(lambda: framework.updates)
    framework_id = framework.driver.id
    await master.stop()
    await until(lambda: not framework.driver.connected)
    flag.touch()
    framework.submit(Task("echo -n 7 > out", id="next", result_file="out"))
    await master.start()
    told = await ends(framework, 2)
    assert (told["t"].exit_code, told["next"].data) == (4, b"7")
    assert framework.states("t") == [TaskState.RUNNING, TaskState.FAILED]
    assert framework.driver.id == framework_id


async def test_a_second_run_displaces_the_first_and_can_kill_its_task(agent, start):
    first = start(Recorder(SERVER, key="k"))
    await until(lambda: first.updates)
    second = start(Recorder(key="k"))
    with pytest.raises(Conflict, match="failed over"):
        await first.run_task
    await until(lambda: "reconciled ['t']" in second.events)
    second.driver.kill("t")
    assert (await ends(second, 1))["t"].exit_code == 143


async def test_an_update_comes_again_if_the_framework_dies_in_its_handler(agent, start, operator):
    class Dying(Recorder):
        async def on_update(self, update):
            if update.ended:
                self.run_task.cancel()
                await asyncio.Future()

    await asyncio.wait([start(Dying(Task("true", id="t"), key="k")).run_task])
    successor = start(Recorder(key="k"))
    assert (await ends(successor, 1))["t"].succeeded

    successor.driver.stop()  # which waits until the master has read the acknowledgement
    await successor.run_task
    third = start(Recorder(key="k"))
    await until(lambda: "reconciled []" in third.events)
    assert not third.updates
    assert not (await operator.agents()).agents[0].allocated_resources


@pytest.mark.parametrize(
    ("principal", "error"), [("stranger", Unauthenticated), ("ads-team", Denied)]
)
async def test_a_refused_subscription_is_not_retried(master, principal, error):
    with pytest.raises(error):
        await Driver(Recorder(roles="sales"), master.endpoint_of(principal)).run()


async def test_a_missing_master_is_named(nobody):
    with pytest.raises(Unavailable, match=f"no master answers at {nobody.address}"):
        await Driver(Recorder(), nobody, patience_seconds=0).run()
    async with Operator(nobody, patience_seconds=0) as operator:
        with pytest.raises(Unavailable, match=f"no master answers at {nobody.address}"):
            await operator.agents()
        with pytest.raises(Unavailable, match=f"no master answers at {nobody.address}"):
            await anext(operator.events())


async def python(master, *arguments):
    variables = {"PRORATA_MASTER": master.address, "PRORATA_TOKEN": master.endpoint.token}
    return await asyncio.create_subprocess_exec(
        sys.executable,
        *arguments,
        cwd=ROOT,
        env=os.environ | variables | {"PRORATA_HOME": str(master.state_dir)},
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )


async def test_the_examples_and_the_manuals_first_framework_run_as_scripts(master, agent):
    hello = re.search(r"```python\n(.*?)```", (ROOT / "docs/frameworks.md").read_text(), re.S)[1]
    scripts = [["-c", hello], ["examples/sweep.py", "exit 3"], ["examples/estimate_pi.py"]]
    outputs = await asyncio.gather(*[(await python(master, *s)).communicate() for s in scripts])
    assert outputs == [(b"42\n", b""), (b"exit 3: exit 3\n", b""), (b"pi is about 3.14\n", b"")]


async def test_ctrl_c_ends_the_tasks_of_a_framework_that_nobody_could_take_over(
    master, agent, operator
):
    script = await python(master, "examples/sweep.py", "sleep 600")
    while not (await operator.tasks()).tasks:
        await asyncio.sleep(0.02)
    script.send_signal(signal.SIGINT)
    await script.communicate()
    assert not (await operator.frameworks()).frameworks


async def test_a_script_that_is_refused_exits_with_one_line(master):
    with pytest.raises(SystemExit, match=r"^error: ads-team may not use the role sales"):
        await asyncio.to_thread(Batch("true", role="sales").run, master.endpoint_of("ads-team"))


async def test_the_operator_reads_a_tasks_sandbox_and_ends_its_framework(agent, start, operator):
    framework = start(Recorder(Task("echo hello", id="t")))
    await ends(framework, 1)
    framework_id = framework.driver.id
    [task] = (await operator.tasks(framework_id)).completed_tasks
    assert task.state == pb.TASK_FINISHED
    assert (await operator.read_file(framework_id, "t", offset=1, length=3)).data == b"ell"
    names = {Path(file.path).name for file in await operator.list_files(framework_id, "t")}
    assert {"stdout", "stderr"} <= names
    await operator.teardown(framework_id)
    with pytest.raises(Conflict, match="removed by admin"):
        await framework.run_task


async def test_the_operator_outlasts_a_restart_and_its_events_start_over(master, operator):
    events = operator.events()
    assert (await anext(events)).type == Event.SUBSCRIBED
    await master.stop()
    asking = asyncio.create_task(operator.master())
    await master.start()
    assert (await asking).master_info.epoch == 2
    async for event in events:
        if event.type == Event.SUBSCRIBED:
            break
    await events.aclose()


async def test_the_operator_acts_with_the_token_that_it_is_given(master, operator):
    call = Call(type=Call.GET_PRINCIPAL)
    response = await operator.execute(call, token=master.token("ads-team"))
    assert (response.get_principal.name, (await operator.principal()).name) == ("ads-team", "admin")
    with pytest.raises(Unauthenticated):
        await operator.execute(call, token="")
