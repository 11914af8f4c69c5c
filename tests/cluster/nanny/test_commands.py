"""A real nanny, with shell commands in its care."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import prorata_core
from prorata_cluster.nanny import Command, Nanny
from prorata_cluster.nanny.commands import python_module
from prorata_cluster.nanny.loop import AS_SERVICE
from prorata_core.ray_glue.processes import ProcessId


def until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def sleeper(**more):
    script = 'echo "$WORD" >>starts; exec sleep 600'
    return Command(["sh", "-c", script], {"PATH": os.defpath, "WORD": "hello"}, **more)


def starts(nanny):
    file = nanny.directory / "starts"
    return file.read_text().split() if file.exists() else []


@pytest.fixture
def nanny(tmp_path):
    nanny = Nanny(tmp_path / "nanny")
    yield nanny
    for name in nanny.names():
        nanny.release(name)
    until(lambda: not nanny.is_running)


def test_a_command_starts_again_when_it_dies_or_changes_and_ends_when_released(nanny):
    nanny.keep("a", sleeper())
    until(lambda: starts(nanny) == ["hello"])
    os.kill(until(lambda: nanny.process("a")).pid, 9)
    until(lambda: len(starts(nanny)) == 2)
    second = until(lambda: nanny.process("a"))
    nanny.keep("a", sleeper(revision="2"))
    until(lambda: len(starts(nanny)) == 3)
    assert not second.alive
    third = until(lambda: nanny.process("a"))
    nanny.release("a")
    assert not third.alive


def test_a_new_nanny_adopts_what_the_last_one_started(nanny):
    nanny.keep("a", sleeper())
    process = until(lambda: nanny.process("a"))
    psutil.Process(process.pid).parent().kill()
    until(lambda: not nanny.is_running)
    nanny.keep("b", sleeper())
    until(lambda: nanny.process("b"))
    assert nanny.process("a") == process
    nanny.release("a")
    assert not process.alive


def test_a_standby_runs_only_while_the_other_process_is_dead(nanny):
    with subprocess.Popen(["sleep", "600"]) as other:
        nanny.keep("a", sleeper(standby_for=ProcessId.of(other.pid)))
        nanny.keep("b", sleeper())
        until(lambda: nanny.process("b"))
        assert not nanny.process("a")
        other.kill()
    standby = until(lambda: nanny.process("a"))
    nanny.keep("a", sleeper(standby_for=ProcessId.of(os.getpid())))
    nanny.await_stop("a")
    assert not standby.alive


def test_a_command_that_cannot_run_does_not_stop_the_others(nanny):
    nanny.store("missing", Command(["/no/such/program"], {}))
    (nanny.directory / "damaged.command").write_text("{")
    nanny.keep("sound", sleeper())
    until(lambda: nanny.process("sound"))
    log = nanny.log_file("nanny").read_text()
    assert "cannot run damaged" in log
    assert "cannot run missing" in log


@pytest.fixture(params=["detached", "in the foreground"])
def any_nanny(request, nanny):
    if request.param == "detached":
        yield nanny
        return
    nanny.directory.mkdir()
    service = subprocess.Popen(python_module("prorata_cluster.nanny", nanny.directory, AS_SERVICE))
    try:
        until(lambda: nanny.is_running)
        yield nanny
        nanny.release("sleeper")
        assert service.poll() is None
    finally:
        service.kill()
        service.wait()


def test_a_nanny_turns_into_that_of_a_new_version_and_its_commands_run_on(any_nanny, tmp_path):
    nanny = any_nanny
    nanny.keep("sleeper", sleeper())
    process = until(lambda: nanny.process("sleeper"))
    own = psutil.Process(process.pid).parent()
    newer = tmp_path / "newer" / "prorata_core"
    shutil.copytree(Path(prorata_core.__file__).parent, newer)
    (newer / "__init__.py").write_text('__version__ = "9.0.0"\n')
    keep = (
        "import sys, pathlib; from prorata_cluster.nanny import Nanny; "
        "nanny = Nanny(pathlib.Path(sys.argv[1])); nanny.store('sleeper', nanny.command('sleeper'))"
    )
    variables = {"PYTHONPATH": str(newer.parent)}
    subprocess.run([sys.executable, "-c", keep, nanny.directory], env=variables, check=True)

    until(lambda: str(newer.parent) in own.environ().get("PYTHONPATH", ""))
    until(lambda: nanny.is_running)
    assert process.alive
    process.send(signal.SIGKILL)
    until(lambda: starts(nanny) == ["hello", "hello"])
    assert not psutil.pid_exists(process.pid)
