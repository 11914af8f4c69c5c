import os
import signal
import sys
import time

import pytest

from prorata_agent.node import Node
from prorata_core import limits
from prorata_core.errors import Denied, Invalid, NotFound
from prorata_core.wire import common_pb2 as pb
from tests.agent import orders
from tests.agent.scripted import is_dead, until

Status = pb.TaskStatus
both_isolations = pytest.mark.parametrize(
    "agent_settings", [{"isolation": "auto"}, {"isolation": "watch"}], ids=["auto", "watch"]
)
# Each leaves the task's session, loses its parent and clears its environment.
ESCAPE = "(setsid env -i sh -c 'trap \"\" TERM; echo $$ > escaped; exec sleep 600' &)"


async def test_a_task_ends_with_its_commands_output_and_exit_code(site):
    good = await site.run("good", "echo out; echo err >&2")
    assert (site.states("good"), good.exit_code) == (["RUNNING", "FINISHED"], 0)
    assert (await site.read("good"), await site.read("good", "stderr")) == ("out\n", "err\n")

    bad = await site.run("bad", "exit 3")
    assert (bad.state, bad.exit_code) == (pb.TASK_FAILED, 3)

    crashed = await site.run("crashed", "kill -SEGV $$")
    assert (crashed.exit_code, "SIGSEGV" in crashed.message) == (128 + signal.SIGSEGV, True)

    await site.run("argv", {"shell": False, "value": "echo", "arguments": ["echo", "$HOME;", "é"]})
    assert await site.read("argv") == "$HOME; é\n"


async def test_a_command_that_cannot_start_says_why(site):
    missing = await site.run("missing", {"shell": False, "value": "no-such-program"})
    assert site.states("missing") == ["FAILED"]
    assert (missing.exit_code, missing.reason) == (127, Status.REASON_CONTAINER_LAUNCH_FAILED)
    assert missing.message.startswith("cannot run 'no-such-program': command not found")
    assert (await site.run("text", {"shell": False, "value": "/etc/passwd"})).exit_code == 126
    assert "null byte" in (await site.run("nul", "echo \0")).message

    other = await site.run("other", {"value": "true", "user": "somebody-else"})
    assert (other.state, "'somebody-else'" in other.message) == (pb.TASK_ERROR, True)
    assert (await site.run("after", "true")).state == pb.TASK_FINISHED


@pytest.mark.parametrize("agent_settings", [{"environment": {"TEAM_PROXY": 8080}}])
async def test_a_task_inherits_no_credential_and_nothing_that_ray_imposed(idle_site, monkeypatch):
    for name in "PRORATA_TOKEN", "RAY_AUTH_TOKEN", "RAY_ADDRESS", "CLOUD_KEY", "OMP_NUM_THREADS":
        monkeypatch.setenv(name, "secret")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    site = idle_site
    site.task_environment = {"HOME": "/home/real"}
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        await site.start_agent()
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])

    own = {"variables": [{"name": "MODE", "value": "fast"}]}
    await site.run("env", {"value": "env", "environment": own}, "cpus:1;ports:[31005-31006]")
    variables = dict(line.split("=", 1) for line in (await site.read("env")).splitlines())
    assert "secret" not in variables.values()
    expected = {
        "HOME": "/home/real",
        "MODE": "fast",
        "TEAM_PROXY": "8080",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "PRORATA_PYTHON": sys.executable,
        "PRORATA_TASK_ID": "env",
        "PRORATA_FRAMEWORK_ID": orders.FRAMEWORK,
        "PRORATA_AGENT_ID": site.agent.info.id.value,
        "PRORATA_ROLE": "eng",
        "PRORATA_PORTS": "31005,31006",
        "PORT1": "31006",
        "CUDA_VISIBLE_DEVICES": "",
    } | dict.fromkeys(["PWD", "PRORATA_SANDBOX", "MESOS_SANDBOX"], str(site.sandbox("env")))
    assert {name: variables.get(name) for name in expected} == expected

    await site.run("parent", "cat /proc/$PPID/environ")
    assert "secret" not in await site.read("parent")
    await site.run(
        "signals", {"shell": False, "value": "cat", "arguments": ["cat", "/proc/self/status"]}
    )
    status = dict(line.split(":", 1) for line in (await site.read("signals")).splitlines())
    ordinary_signals = (1 << 31) - 1
    assert int(status["SigBlk"], 16) == int(status["SigIgn"], 16) & ordinary_signals == 0
    await site.run("files", "ls /proc/$$/fd")
    assert (await site.read("files")).split() == ["0", "1", "2"]


async def test_each_task_sees_only_its_own_gpus_also_after_a_restart(idle_site):
    site = idle_site
    site.node = Node(resources={"CPU": 4, "GPU": 3}, device_ids={"gpus": ["4", "5", "7"]})
    await site.start_agent()
    show = "echo $CUDA_VISIBLE_DEVICES; sleep 600"
    greedy = {"variables": [{"name": "CUDA_VISIBLE_DEVICES", "value": "4,5,7"}]}
    site.send(orders.launch("two", {"value": show, "environment": greedy}, "gpus:2"))
    assert await site.line("two", "stdout") == "4,5"
    await site.restart_agent()
    site.send(orders.launch("one", show, "gpus:1"))
    assert await site.line("one", "stdout") == "7"
    site.send(orders.kill("two"))
    await site.ended("two")
    site.send(orders.launch("again", show, "gpus:2"))
    assert await site.line("again", "stdout") == "4,5"


@both_isolations
async def test_a_kill_is_sigterm_then_sigkill_to_the_whole_tree(site):
    site.send(
        orders.launch(
            "tree", f"{ESCAPE}; sleep 600", kill_policy={"grace_period": orders.seconds(600)}
        )
    )
    leader, escaped = await site.running("tree"), int(await site.line("tree", "escaped"))
    site.send(orders.kill("tree", reason=Status.REASON_CONTAINER_PREEMPTED))
    await until(lambda: is_dead(leader))
    await site.run("meanwhile", "true")
    assert not is_dead(escaped)
    assert site.states("tree") == ["RUNNING", "KILLING"]

    site.send(orders.kill("tree", grace_seconds=0.05))
    status = await site.ended("tree")
    assert (status.state, status.reason) == (pb.TASK_KILLED, Status.REASON_CONTAINER_PREEMPTED)
    assert is_dead(escaped)


@both_isolations
async def test_nothing_outlives_a_task_and_its_neighbour_is_left_alone(site):
    site.send(
        orders.launch(
            "neighbour", f"{ESCAPE}; sleep 600", kill_policy={"grace_period": orders.seconds(0)}
        )
    )
    neighbour = int(await site.line("neighbour", "escaped"))
    status = await site.run("brief", f"{ESCAPE}; until [ -s escaped ]; do sleep 0.01; done")
    assert status.state == pb.TASK_FINISHED
    assert is_dead(int(await site.line("brief", "escaped")))
    assert not is_dead(neighbour)


async def test_a_task_may_clear_up_in_its_grace_period_and_still_counts_as_killed(site):
    script = "trap 'echo saved; exit 0' TERM; echo > ready; while :; do sleep 0.01; done"
    site.send(orders.launch("polite", script))
    await site.line("polite", "ready")
    site.send(orders.kill("polite", grace_seconds=600))
    status = await site.ended("polite")
    assert (status.state, status.exit_code) == (pb.TASK_KILLED, 0)
    assert await site.read("polite") == "saved\n"


async def test_a_killed_script_does_not_go_on_to_its_next_step(site):
    step = "if [ $1 = 0 ]; then echo > ready; sleep 600; else sh step $(($1 - 1)); fi; echo next"
    site.send(orders.launch("script", f"echo '{step}' > step; exec sh step 200"))
    await site.line("script", "ready")
    site.send(orders.kill("script", grace_seconds=600))
    assert (await site.ended("script")).state == pb.TASK_KILLED
    assert (await site.read("script"), await site.read("script", "stderr")) == ("", "")


async def test_a_task_that_passes_its_time_limit_fails(site):
    status = await site.run("slow", "sleep 600", max_completion_time=orders.seconds(0.05))
    assert (status.state, status.reason) == (
        pb.TASK_FAILED,
        Status.REASON_MAX_COMPLETION_TIME_REACHED,
    )


@pytest.mark.parametrize("step_seconds", [3600, -3600])
async def test_a_step_of_the_clock_moves_timestamps_and_no_deadline(
    site, monkeypatch, step_seconds
):
    for name, limit in ("long", 1800), ("short", 1):
        site.send(orders.launch(name, "sleep 600", max_completion_time=orders.seconds(limit)))
        await site.running(name)
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + step_seconds)
    assert (await site.run("after", "true")).timestamp == pytest.approx(time.time(), abs=600)
    assert (await site.ended("short")).reason == Status.REASON_MAX_COMPLETION_TIME_REACHED
    assert site.states("long") == ["RUNNING"]


@both_isolations
async def test_a_task_that_signals_its_parent_harms_nobody_else(site):
    site.send(orders.launch("neighbour", "sleep 600"))
    neighbour, supervisor = await site.running("neighbour"), site.agent.supervisor_pid
    for name in "TERM", "INT", "HUP", "USR1", "STOP":
        orphan = f"(sh -c 'sleep 0.05; exec sh -c \"kill -{name} \\$PPID; touch done\"' &)"
        wait = "until [ -e done ]; do sleep 0.01; done"
        assert (
            await site.run(name, f"kill -{name} $PPID; {orphan}; {wait}; exit 7")
        ).exit_code == 7

    names = [f"killer-{number}" for number in range(4)]
    site.send(*(orders.launch(name, "kill -KILL $PPID; sleep 600") for name in names))
    for name in names:
        status = await site.ended(name)
        assert (status.state, status.exit_code, status.node_fault) == (pb.TASK_FAILED, 137, False)
    assert (await site.run("after", "true")).state == pb.TASK_FINISHED
    assert (site.states("neighbour"), is_dead(neighbour)) == (["RUNNING"], False)
    assert site.agent.supervisor_pid == supervisor


async def test_a_nodes_fault_is_told_from_a_commands(site):
    unfit = 'mkdir "$PRORATA_PRIVATE_DIR"; echo slow > "$PRORATA_PRIVATE_DIR/node-fault"; exit 125'
    status = await site.run("unfit", unfit)
    assert (status.node_fault, status.exit_code, status.message) == (True, 125, "slow")
    assert not (await site.run("own", "exit 125")).node_fault
    assert not (await site.run("missing", {"shell": False, "value": "no-such-program"})).node_fault

    (site.work_dir / "sandboxes").rename(site.work_dir / "elsewhere")
    (site.work_dir / "sandboxes").touch()
    status = await site.run("homeless", "true")
    assert (status.node_fault, status.reason) == (True, Status.REASON_CONTAINER_LAUNCH_FAILED)


async def test_a_result_file_comes_back_within_its_limit(site):
    async def run(name, line):
        return await site.run(name, {"value": line, "result_file": "result"})

    full = await run("full", f"head -c {limits.RESULT_BYTES} /dev/zero > result; exit 1")
    assert full.data == bytes(limits.RESULT_BYTES)
    none = await run("none", "true")
    assert (none.state, none.HasField("data")) == (pb.TASK_FINISHED, False)
    for name, line, cause in [
        ("large", f"head -c {limits.RESULT_BYTES + 1} /dev/zero > result", "over 1 MiB"),
        ("link", "ln -s /etc/passwd result", "outside the sandbox"),
        ("pipe", "mkfifo result", "not a regular file"),
    ]:
        status = await run(name, line)
        assert (status.state, status.data, cause in status.message) == (pb.TASK_FAILED, b"", True)


async def test_files_are_read_only_inside_the_sandbox(site, tmp_path):
    (tmp_path / "private").write_text("secret")
    line = (
        f"printf 0123456789 | tee f; mkdir d; ln -s {tmp_path} d/out; ln -s ../f d/in; mkfifo pipe"
    )
    await site.run("task", line)

    part = await site.ask("task", "d/in", offset=3, length=4)
    assert (part.size, part.data) == (10, b"3456")
    assert (await site.ask("task", "stdout", offset=2**64 - 1)).data == b""
    listing = await site.ask("task", "d", list=True)
    assert [entry.path for entry in listing.entries] == ["d/in", "d/out"]
    for path in "d/out/private", "../../../private", "d/out":
        with pytest.raises(Denied):
            await site.ask("task", path, list=path == "d/out")
    with pytest.raises(NotFound):
        await site.read("task", str(tmp_path / "private"))
    with pytest.raises(Invalid):
        await site.read("task", "pipe")
    with pytest.raises(NotFound):
        await site.read("never-launched")


async def test_no_task_id_becomes_a_path_and_the_latest_launch_answers(site):
    for number, task_id in enumerate(["../../out", "..", "/", "-rf", "é" * 255, "a\nb", ".."]):
        await site.run(f"launch-{number}", f"echo {number}; pwd -P", task_id=task_id)
        printed, directory = (await site.read(task_id)).split()
        assert (printed, os.path.dirname(directory)) == (str(number), f"{site.work_dir}/sandboxes")


@pytest.mark.parametrize("agent_settings", [{"keep_sandboxes": 2}])
async def test_old_sandboxes_are_removed_but_not_what_they_link_to(site, tmp_path):
    (tmp_path / "volume").mkdir()
    (tmp_path / "volume" / "data").touch()
    site.send(orders.launch("running", "sleep 600"))
    for name in "first", "second", "third":
        await site.run(name, f"ln -s {tmp_path}/volume link; mkdir d; touch d/f; chmod 500 d")
    (site.work_dir / "sandboxes" / "left-by-a-crash").mkdir()
    await site.restart_agent()

    def names():
        return {path.stem for path in (site.work_dir / "sandboxes").iterdir()}

    await until(lambda: names() == {"running", "second", "third"})
    assert (tmp_path / "volume" / "data").exists()
    with pytest.raises(NotFound):
        await site.read("first")
