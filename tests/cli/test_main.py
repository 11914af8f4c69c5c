import os
import signal
import socket
import subprocess
import sys

import pytest

from prorata_cli.main import run

PRORATA = [sys.executable, "-m", "prorata_cli"]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("PRORATA_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("PRORATA_MASTER", raising=False)
    monkeypatch.chdir(tmp_path)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    yield tmp_path / "home"
    for number, handler in handlers.items():
        signal.signal(number, handler)


def refusal(capsys, *arguments: str) -> str:
    assert run(arguments) != 0
    printed = capsys.readouterr()
    assert printed.out == ""
    [line] = printed.err.splitlines()
    return line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("stauts", "Did you mean 'status'?"),
        ("status --jsno", "--jsno"),
        ("role", "see `prorata role --help`"),
        ("status", "start one with `prorata up`"),
        ("status --master http://x", "is not a master's address"),
        ("agents --json drain x", "put the options after `drain`"),
        ("run --replicas two -- true", "--replicas"),
        ("jobs --limit 0", "--limit"),
        ("role set eng", "nothing to set"),
        ("role set eng//ads --weight 1", "has an empty part"),
        ("role set eng --weight nan", "use a number above 0"),
        ("role set eng --limit cpus=4", "write resources like"),
        ("up --nodes 0", "use a number from 1"),
        ("up --nodes 2 --ray-address auto", "drop one"),
        ("up --resources cpus:many", "use a number"),
        ("up --config nowhere.yaml", "cannot read nowhere.yaml"),
    ],
)
def test_bad_input_is_one_line(capsys, arguments, message):
    assert message in refusal(capsys, *arguments.split())


def test_a_bad_role_tree_is_refused_before_anything_starts(capsys, tmp_path, home):
    roles = "roles: {eng: {guarantee: {cpus: 4}}, eng/a: {guarantee: {cpus: 5}}}"
    (tmp_path / "prorata.yaml").write_text(roles)
    assert "prorata.yaml: the roles under eng would be guaranteed 5" in refusal(capsys, "up")
    assert not home.exists()


def test_a_busy_port_is_refused_before_anything_starts(capsys, tmp_path, home):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        (tmp_path / "prorata.yaml").write_text(f"{{http_port: 0, grpc_port: {port}}}")
        line = refusal(capsys, "up")
    assert f"127.0.0.1:{port} is in use" in line
    assert "grpc_port" in line
    assert not (home / "logs").exists()


def test_down_with_nothing_up_is_no_error(capsys, home):
    assert run(["down"]) == 0
    assert "No cluster is up" in capsys.readouterr().out
    assert not home.exists()


def test_no_command_imports_ray_before_it_runs():
    code = "import sys; from prorata_cli.main import run; run([]); print(*sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    *help_text, modules = printed.splitlines()
    assert any(line.startswith("  status ") for line in help_text)
    assert "ray" not in modules.split()


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        ("run --role a --replicas 9 -e A=1 --preemptible -- true", {"prorata_sdk.operator"}),
        ("jobs --state waiting", {"prorata_sdk.operator"}),
        ("logs 1", {"prorata_sdk.operator"}),
        ("kill 1", set()),
        ("status", set()),
    ],
)
def test_everyday_commands_import_only_what_they_use(arguments, unwanted):
    code = "import sys; from prorata_cli.main import run; run(sys.argv[1:]); print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", code, *arguments.split()], capture_output=True)
    assert b"no cluster is up" in result.stderr
    slow = {"pydantic", "yaml", "aiohttp", "rich.console", "prorata_sdk.driver", "prorata_master"}
    assert not (slow | unwanted) & set(result.stdout.decode().split())


def test_a_closed_pipe_is_no_error_to_report():
    reading, writing = os.pipe()
    os.close(reading)
    result = subprocess.run([*PRORATA, "--version"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (result.returncode, result.stderr) == (141, b"")


def test_ctrl_c_leaves_no_traceback():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        command = [*PRORATA, "status", "--master", f"127.0.0.1:{silent.getsockname()[1]}"]
        with subprocess.Popen(command, stderr=subprocess.PIPE) as status, silent.accept()[0]:
            status.send_signal(signal.SIGINT)
            assert (status.stderr.read(), status.wait()) == (b"", 130)
