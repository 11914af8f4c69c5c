"""Tasks of principals who are no operators, under a real agent."""

import os
import pwd
import signal
import sys
import threading
from pathlib import Path

import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from prorata_agent.drivers import namespace
from prorata_agent.drivers.view import View
from prorata_agent.node import Node
from prorata_core.resources import Kind, Reservation, Resources, Volume
from prorata_core.resources.messages import resources_to_wire
from prorata_core.wire import common_pb2 as pb
from tests.agent import orders
from tests.agent.scripted import is_dead, until
from tests.ordinary_user import run_again_as_ordinary_user

Status = pb.TaskStatus
IS_ROOT = os.geteuid() == 0
WAIT = "echo ready; until [ -e go ]; do sleep 0.02; done"
EXECUTOR = """
import http.client, json, os, sys
ids = {"framework_id": {"value": "framework-1"}, "executor_id": {"value": sys.argv[1]}}
agent = http.client.HTTPConnection("127.0.0.1", int(sys.argv[2]))
call = json.dumps(ids | {"type": "SUBSCRIBE", "subscribe": {}})
agent.request("POST", "/api/v1/executor", call, {"Content-Type": "application/json"})
stream = agent.getresponse()
print(stream.status, flush=True)
while stream.status == 200:
    event = json.loads(stream.read(int(stream.readline())))
    if event["type"] == "LAUNCH":
        os.system(event["launch"]["task"]["name"])
"""


@pytest.fixture
def limits():
    return "auto"


@pytest.fixture
def more_settings():
    return {}


@pytest.fixture
def agent_settings(tmp_path, limits, more_settings):
    """All that the tests make is in plain sight, but for what the agent itself hides."""
    tmp_path.chmod(0o755)
    (tmp_path / "results").mkdir()
    (tmp_path / "results").chmod(0o777)
    paths = {"readable_paths": str(tmp_path), "writable_paths": str(tmp_path / "results")}
    return paths | {"isolation": limits, "kill_grace": "1s"} | more_settings


both_limits = pytest.mark.parametrize("limits", ["auto", "watch"])


def owned(order, name="ann", **owner):
    order.launch.owner.MergeFrom(type(order.launch.owner)(name=name, **owner))
    return order


async def run(site, name, command, *arguments, owner=None, **fields):
    site.send(owned(orders.launch(name, command, *arguments, **fields), **owner or {}))
    return await site.ended(name)


async def output(site, name, command, **keywords):
    status = await run(site, name, command, **keywords)
    assert status.state == pb.TASK_FINISHED, (status.message, await site.read(name, "stderr"))
    return await site.read(name)


async def start(site, name, command, *arguments, owner="bob", **fields):
    site.send(owned(orders.launch(name, command, *arguments, **fields), owner))
    await site.line(name, "stdout")
    return await site.running(name)


async def possible(site, name, deeds, **keywords):
    """Those of the shell commands that succeed."""
    lines = (f"({deed}) > /dev/null 2>&1 && echo {n}" for n, deed in enumerate(deeds))
    done = await output(site, name, "\n".join([*lines, "true"]), **keywords)
    return [deeds[int(n)] for n in done.split()]


def with_volume(item, name, *, read_only=False):
    volume = Volume(name, read_only=read_only)
    kind = Kind("disk", (Reservation("eng", dynamic=True),), volume=volume, size=10_000)
    item.task.resources.extend(resources_to_wire(Resources({kind: kind.size}), "eng"))
    return item


@pytest.mark.timeout(900)
def test_all_of_this_holds_under_an_ordinary_users_agent():
    run_again_as_ordinary_user(__file__)


@both_limits
async def test_a_task_has_no_way_to_anothers_files_or_processes_or_to_the_agent(site):
    other = orders.launch("other", f"echo mine > secret; echo > data/f; KEY=hush sh -c '{WAIT}'")
    with_volume(other.launch.items[0], "data")
    site.send(owned(other, "bob"))
    await site.line("other", "stdout")
    work, sandbox, supervisor = site.work_dir, site.sandbox("other"), site.agent.supervisor_pid
    deeds = [
        f"cat {sandbox}/secret",
        f"cat {work}/output/{sandbox.name}/stdout.0",
        f"cat {(sandbox / 'data').readlink()}/f",
        f"cat {work}/checkpoint",
        f"test -S {work}/supervisor-*.sock",
        f"cat /proc/{supervisor}/environ",
        "grep -as 'KEY=hus[h]' /proc/[0-9]*/environ | grep -a .",
        f"kill -0 {supervisor}",
        f"kill -0 {await site.running('other')}",
        f"touch {work}/planted",
    ]
    assert await possible(site, "operator", deeds, owner={"operator": True}) == deeds
    own = [
        "cat /proc/1/environ",
        "readlink /proc/1/fd/1",
        "head -c 0 /proc/1/mem",
        f"umount -l {work}",
    ]
    nested = f"unshare -rm sh -c 'umount -l {work}; cat {work}/checkpoint'"
    assert await possible(site, "ann", [*deeds, *own, nested, "unshare -rC true"]) == []

    await run(site, "rampage", "kill -KILL $PPID; kill -STOP $PPID; kill -KILL -1; kill -KILL 0")
    (sandbox / "go").touch()
    assert (await site.ended("other")).state == pb.TASK_FINISHED
    assert not is_dead(supervisor)


async def test_a_task_sees_shared_data_and_programs_and_changes_only_what_is_meant_for_it(
    idle_site, tmp_path
):
    home, programs = tmp_path / "home", tmp_path / "results/deep/bin"
    for path in home / ".ssh/key", home / "key.pem", home / "train.py", tmp_path / "dataset":
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("text")
    (home / "key.pem").chmod(0o600)
    for path in programs / "tool", home / ".tools/2.0/own":
        path.parent.mkdir(parents=True)
        path.write_text("#!/bin/sh\n")
        path.chmod(0o777)
    (home / ".tools/latest").symlink_to("2.0")
    programs.parent.chmod(0o777)
    home.chmod(0o700)
    path = f"{programs}:{home}/.tools/latest:{os.environ['PATH']}"
    idle_site.task_environment = {"HOME": str(home), "PATH": path}
    await idle_site.start_agent()
    allowed = [
        f"cat {tmp_path}/dataset",
        f"echo > {tmp_path}/results/model",
        "tool && own",
        '"$PRORATA_PYTHON" -c "import prorata_sdk, multiprocessing as m; m.Lock()"',
        '"$PRORATA_PYTHON" -c "import os; os.openpty()"',
        "mkdir ~/.cache && touch file $PRORATA_PRIVATE_DIR/file /var/tmp/file",
        *([] if IS_ROOT else [f"cat {home}/train.py"]),
    ]
    forbidden = [
        f"cat {home}/.ssh/key",
        f"cat {home}/key.pem",
        f"echo > {home}/.bashrc",
        f"echo > {tmp_path}/dataset",
        f"echo > {programs}/tool",
        f"mv {programs.parent} {programs.parent}.old",
        f"test -w {sys.prefix}",
        f"test -w {namespace.__file__}",
        "find /run -type s | grep -v -e nscd -e resolve -e userdb -e nvidia",
        "grep 'CapEff.*[1-9a-f]$' /proc/self/status",
    ]
    assert await possible(idle_site, "ann", allowed + forbidden) == allowed
    assert await output(idle_site, "streams", "echo out > /dev/stdout") == "out\n"


async def test_a_secret_file_stays_hidden_when_it_is_saved_anew(idle_site, tmp_path):
    secret = tmp_path / "prorata.yaml"
    secret.write_text("password")
    agent = idle_site.settings.agent.model_copy(update={"hidden_paths": (secret,)})
    idle_site.settings = idle_site.settings.model_copy(update={"agent": agent})
    await idle_site.start_agent()
    await start(idle_site, "reader", f"cat {secret}; {WAIT}; cat {secret}")
    (tmp_path / "new").write_text("password")
    (tmp_path / "new").chmod(0o600)
    (tmp_path / "new").rename(secret)
    (idle_site.sandbox("reader") / "go").touch()
    await idle_site.ended("reader")
    assert await idle_site.read("reader") == "ready\n"


@pytest.mark.parametrize("variable", ["PRORATA_HOME", "RAY_TLS_SERVER_KEY"])
async def test_secrets_that_only_this_nodes_environment_names_are_hidden(
    idle_site, tmp_path, monkeypatch, variable
):
    (secret := tmp_path / "own/secret").parent.mkdir()
    secret.write_text("password")
    monkeypatch.setenv(variable, str(secret.parent if "HOME" in variable else secret))
    await idle_site.start_agent()
    assert await possible(idle_site, "ann", [f"grep password {secret}"]) == []


@pytest.mark.parametrize("in_use", [False, True])
async def test_a_task_has_its_own_user_site_unless_the_agent_has_packages_in_one(
    site, monkeypatch, in_use
):
    monkeypatch.setattr(sys, "path", sys.path + [namespace.site.getusersitepackages()] * in_use)
    base = '"$("$PRORATA_PYTHON" -c "import site; print(site.getuserbase())")"'
    agents = f"test {base} = {namespace.site.getuserbase()}"
    own = f"! {agents} && mkdir -p {base}/own"
    assert await possible(site, "ann", [agents, own]) == [agents if in_use else own]


async def test_the_agent_fetches_for_a_task_only_what_the_task_could_read(site, tmp_path):
    (tmp_path / "dataset").write_text("shared")
    (tmp_path / "results/link").symlink_to(site.work_dir / "identity")
    fetch = {
        "value": "echo more >> dataset; cat dataset",
        "uris": [{"value": f"{tmp_path}/dataset"}],
    }
    assert await output(site, "shared", fetch) == "sharedmore\n"
    secrets = [site.work_dir / "identity", tmp_path / "results/link", "/proc/self/environ"]
    for number, path in enumerate(secrets + ["/etc/shadow"] * IS_ROOT):
        status = await run(site, f"t{number}", {"value": "true", "uris": [{"value": str(path)}]})
        assert "no such file on the agent for this task" in status.message
        assert not status.node_fault


@both_limits
async def test_exit_codes_and_grace_are_as_for_any_task(site):
    assert (await run(site, "code", "exit 3")).exit_code == 3
    assert (await run(site, "crash", "kill -SEGV $$")).exit_code == 128 + signal.SIGSEGV
    missing = await run(site, "missing", {"shell": False, "value": "no-such-program"})
    assert (missing.exit_code, "command not found" in missing.message) == (127, True)
    assert (await run(site, "orphan", "setsid sleep 600 > /dev/null 2>&1 & exit 4")).exit_code == 4

    child = f"trap 'sleep 0.2; echo saved; exit' TERM; {WAIT}"
    await start(
        site, "polite", f'sh -c "{child}" & wait', kill_policy={"grace_period": orders.seconds(60)}
    )
    deaf = psutil.Process(await start(site, "deaf", f"trap '' TERM; {WAIT}")).children()
    site.send(orders.kill("polite"), orders.kill("deaf"))
    assert (await site.ended("polite")).exit_code == 128 + signal.SIGTERM
    assert await site.read("polite") == "ready\nsaved\n"
    assert (await site.ended("deaf")).exit_code == 128 + signal.SIGKILL
    assert [is_dead(process.pid) for process in deaf] == [True]


@both_limits
async def test_a_task_and_its_health_check_outlast_the_agent(site):
    inside = f"test -e /tmp/own && grep -a '[e]xit 7' /proc/2/cmdline && ! ls {site.work_dir}/o*"
    check = {
        "command": {"value": f"{inside} && id -u >> checked"},
        "delay_seconds": 0,
        "interval_seconds": 0.05,
        "grace_period_seconds": 60,
    }
    await start(site, "task", f"touch /tmp/own; id -u > uid; {WAIT}; exit 7", health_check=check)
    assert (await site.line("task", "checked")).split()[0] == await site.line("task", "uid")
    await site.restart_agent()
    (site.sandbox("task") / "checked").unlink()
    await site.line("task", "checked")
    await site.agent.stop(keep_tasks=True)
    (site.sandbox("task") / "go").touch()
    await site.start_agent()
    assert (await site.ended("task")).exit_code == 7


@both_limits
async def test_tmp_and_shared_memory_are_the_tasks_own_and_count_against_it(site, tmp_path):
    name = f"left-by-{os.getpid()}"
    await output(site, "litter", f"touch /tmp/{name} /dev/shm/{name} ~/{name}")
    assert not Path("/tmp", name).exists()
    assert not Path("/dev/shm", name).exists()
    await until(lambda: not any(name in files for _, _, files in os.walk(site.work_dir)))

    small_files = "for n in $(seq 500); do head -c 2M /dev/zero > /dev/shm/$n; done; sleep 600"
    status = await run(site, "memory", small_files, "mem:64")
    assert status.reason == Status.REASON_CONTAINER_LIMITATION_MEMORY
    for name, then in ("kept", ":"), ("deleted", "rm /tmp/f"):
        fill = f"exec 3> /tmp/f; {then}; head -c 20M /dev/zero >&3; sleep 600"
        status = await run(site, name, fill, "disk:10")
        assert status.reason == Status.REASON_CONTAINER_LIMITATION_DISK


@both_limits
@pytest.mark.parametrize("more_settings", [{"max_processes": 20}])
async def test_each_task_has_its_own_limit_of_processes(site):
    fork = (
        "import os, time\ntry:\n    for count in range(100): os.fork() or time.sleep(600)\n"
        "except BlockingIOError: print(count, flush=True); time.sleep(600)"
    )
    for name in "first", "second":
        await start(site, name, f"exec \"$PRORATA_PYTHON\" -Sc '{fork}'")
        assert 15 <= int(await site.line(name, "stdout")) < 20


@pytest.mark.parametrize("owner", [{}, {"operator": True}], ids=["member", "operator"])
async def test_a_read_only_volume_cannot_be_written(site, owner):
    async def use(name, command, **mode):
        order = owned(orders.launch(name, command), **owner)
        with_volume(order.launch.items[0], "data", **mode)
        site.send(order)
        return (await site.ended(name)).exit_code

    assert await use("write", "echo kept > data/file") == 0
    assert (
        await use("read", "cat data/file && ! rm data/file && ! touch data/x", read_only=True) == 0
    )
    assert await site.read("read") == "kept\n"


async def test_an_executor_gets_later_volumes_and_nobody_else_can_act_as_it(site, tmp_path):
    (tmp_path / "executor.py").write_text(EXECUTOR)
    play = f'"$PRORATA_PYTHON" {tmp_path}/executor.py %s {site.agent.info.port}'
    executor, trusted = orders.executor("bobs", play % "bobs"), orders.executor("ops", play % "ops")

    def hand_over(name, command, **mode):
        item = with_volume(orders.item(name, None, executor=executor), name, **mode)
        item.info.name = command
        site.send(owned(orders.launch_in(executor, item, start=name == "first"), "bob"))

    hand_over("first", "touch first/f && echo > one")
    site.send(orders.launch_in(trusted, orders.item("idle", None, executor=trusted)))
    await until(lambda: list(site.work_dir.glob("sandboxes/bobs.*/one")))
    assert await output(site, "impostor", f"{play % 'bobs'}; {play % 'ops'}") == "403\n403\n"
    hand_over("second", "touch second/f && echo > two")
    hand_over("third", "ls third/ && ! touch third/f && echo > three", read_only=True)
    await until(lambda: all((site.sandbox("bobs") / name).exists() for name in ("two", "three")))
    assert (site.sandbox("bobs") / "second/f").exists()


async def test_a_principal_runs_as_its_unix_user_under_a_root_agent(site):
    own = pwd.getpwuid(os.geteuid()).pw_name
    ask = "id -un; echo > made"
    mapped = await output(site, "mapped", ask, owner={"user": "daemon"})
    assert (mapped, await output(site, "unmapped", ask)) == (
        ("daemon\n", "nobody\n") if IS_ROOT else (f"{own}\n",) * 2
    )
    assert (site.sandbox("mapped") / "made").owner() == mapped.strip()
    assert await output(site, "operator", ask, owner={"operator": True}) == f"{own}\n"
    for user, problem in [("no-such", "no Unix user"), ("root", "only an operator")] * IS_ROOT:
        status = await run(site, user, "true", owner={"user": user})
        assert (problem in status.message, status.node_fault) == (True, False)


@pytest.mark.parametrize("more_settings", [{"isolate_operators": True}])
async def test_operators_tasks_can_be_isolated_too(site):
    deeds = [f"kill -0 {site.agent.supervisor_pid}"]
    assert await possible(site, "task", deeds, owner={"operator": True}) == []


@pytest.mark.parametrize("more_settings", [{}, {"allow_unisolated": True}])
@pytest.mark.parametrize("cause", ["does not allow namespaces", "Ray has no token"])
async def test_where_tasks_cannot_be_isolated_they_are_refused_unless_allowed(
    idle_site, monkeypatch, more_settings, cause
):
    if "Ray" in cause:
        idle_site.node = Node(ray_is_open=True)
    else:
        monkeypatch.setattr(namespace, "_obstacle", lambda _: "clone3: Operation not permitted")
    assert cause in (await idle_site.start_agent()).agent_info.confinement
    status = await run(idle_site, "ann", "true")
    assert (status.state == pb.TASK_FINISHED) == bool(more_settings)
    assert more_settings or (cause in status.message and not status.node_fault)
    await output(idle_site, "operator", "true", owner={"operator": True})


@pytest.mark.skipif(not IS_ROOT, reason="an ordinary user needs them")
async def test_root_isolates_without_user_namespaces(idle_site, monkeypatch):
    tried = namespace._obstacle
    monkeypatch.setattr(namespace, "_obstacle", lambda t: "no" if t == "user" else tried(t))
    await idle_site.start_agent()
    deeds = [f"ls {idle_site.work_dir}/checkpoint", "cat /proc/1/environ", "touch file"]
    assert await possible(idle_site, "task", deeds) == ["touch file"]


async def test_a_download_does_not_carry_the_agents_passwords(site, tmp_path, monkeypatch):
    async def echo(request):
        return web.Response(text=request.headers.get("Authorization", "anonymous"))

    (tmp_path / "netrc").write_text("machine 127.0.0.1 login agent password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    async with RawTestServer(echo) as server:
        command = {"value": "cat who", "uris": [{"value": str(server.make_url("/who"))}]}
        assert await output(site, "task", command) == "anonymous"


async def test_a_file_system_that_hangs_holds_up_only_the_launches_that_touch_it(site, monkeypatch):
    answers = threading.Event()
    monkeypatch.setattr(View, "hide", lambda *_: answers.wait())
    try:
        site.send(owned(orders.launch("stuck", "true")))
        await output(site, "operator", "true", owner={"operator": True})
        site.send(orders.kill("stuck"))
        assert (await site.ended("stuck")).reason == Status.REASON_TASK_KILLED_DURING_LAUNCH
    finally:
        answers.set()
