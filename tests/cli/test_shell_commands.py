"""`shell`, `exec`, `cp`, `forward` and `service` as programs, with only an address and a token."""

import asyncio
import os
import signal
import subprocess
import sys
import termios

import aiohttp
import pytest

from prorata_jobs.service import replicas_service
from prorata_sdk.jobs import State
from tests.jobs.conftest import cluster, master_settings, queue_store  # noqa: F401

SMALL = ("--cpus", "0.2", "--mem", "128MiB")


class User:
    def __init__(self, cluster, directory):  # noqa: F811
        self.jobs, self.directory, self.processes = cluster.jobs, directory, []
        self.environment = os.environ | {
            "PRORATA_HOME": str(directory / "home"),
            "PRORATA_MASTER": cluster.master.address,
            "PRORATA_TOKEN": cluster.master.token("ads-team"),
        }

    async def start(self, *arguments, **options):
        options = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | options
        command = [sys.executable, "-m", "prorata_cli", *arguments]
        process = await asyncio.create_subprocess_exec(
            *command, env=self.environment, cwd=self.directory, **options
        )
        self.processes.append(process)
        return process

    async def run(self, *arguments, stdin=b""):
        process = await self.start(*arguments)
        stdout, stderr = await process.communicate(stdin)
        return process.returncode, stdout.decode().strip(), stderr.decode().strip()


class Terminal:
    def __init__(self):
        self.keyboard, self.device = os.openpty()
        termios.tcsetwinsize(self.device, (30, 100))
        os.set_blocking(self.keyboard, False)
        self.streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.device)

    async def expect(self, text, after=b""):
        os.write(self.keyboard, after)
        seen = b""
        async with asyncio.timeout(60):
            while text not in seen:
                try:
                    seen += os.read(self.keyboard, 4096)
                except BlockingIOError:
                    await asyncio.sleep(0.02)


@pytest.fixture
async def user(cluster, tmp_path):  # noqa: F811
    await cluster.add_agents()
    yield (made := User(cluster, tmp_path))
    for process in made.processes:
        if process.returncode is None:
            process.kill()
        await process.wait()


@pytest.fixture
def terminal():
    yield (made := Terminal())
    os.close(made.keyboard)
    os.close(made.device)


async def test_a_shell_is_a_terminal_and_puts_this_one_back(user, terminal):
    before = termios.tcgetattr(terminal.device)
    shell = await user.start("shell", *SMALL, "--output", "note", **terminal.streams)
    await terminal.expect(b"$ ")
    await terminal.expect(b"30 100", after=b"stty size | tee note\n")
    termios.tcsetwinsize(terminal.device, (40, 120))
    shell.send_signal(signal.SIGWINCH)
    wait = b"sh -c 'until stty size | grep ^40; do sleep 0.1; done; exec sleep 600'\n"
    await terminal.expect(b"40 120", after=wait)
    await terminal.expect(b"$ ", after=b"\x03")
    os.write(terminal.keyboard, b"exit\n")
    assert await shell.wait() == (await user.jobs.wait("1")).exit_code == 130
    assert termios.tcgetattr(terminal.device) == before
    assert await user.run("cp", "1:note", ".") == (0, "", "")
    assert (user.directory / "note").read_text() == "30 100\n"


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGKILL])
async def test_a_shells_job_ends_with_its_client(user, terminal, monkeypatch, number):
    shell = await user.start("shell", *SMALL, **terminal.streams)
    await terminal.expect(b"$ ")
    if number == signal.SIGKILL:
        monkeypatch.setattr(replicas_service, "ABANDONED_SECONDS", 2)
    shell.send_signal(number)
    ended = await user.jobs.wait("1")
    assert ended.state == State.KILLED
    assert ("ads-team" if number == signal.SIGHUP else "terminal had gone") in ended.reason


async def test_a_shell_that_is_ended_from_outside_says_why(user):
    async def entered():
        shell = await user.start("shell", *SMALL, "--", "sh", "-c", "echo; sleep 600")
        await shell.stdout.readline()
        return shell

    shell = await entered()
    await user.jobs.update("1", time_limit_seconds=2)
    assert (await shell.communicate())[1].endswith(b"it passed its time limit of 2s\n")
    assert shell.returncode == 124

    shell = await entered()
    await user.jobs.requeue("2")
    assert (await shell.communicate())[1].endswith(b"job 2 ended: it was requeued by admin\n")
    assert (await user.jobs.wait("2")).state == State.KILLED


async def test_a_service_is_entered_found_and_forwarded_by_name(user):
    serve = f"exec {sys.executable} -m http.server -b 127.0.0.1 $PORT"
    flags = "--name web --restart always --health-check tcp --health-interval 0.2s -d"
    assert await user.run("run", *SMALL, *flags.split(), "--", "sh", "-c", serve) == (0, "1", "")
    _, address, _ = await user.run("service", "web", "--wait")
    assert address in (await user.run("jobs", "1"))[1]

    script = "tee page; echo oops >&2; exit 4"
    assert await user.run("exec", "web", "--", "sh", "-c", script, stdin=b"hi") == (4, "hi", "oops")
    forward = await user.start("forward", "web")
    local = (await forward.stdout.readline()).decode().strip()
    assert local != address
    async with aiohttp.request("GET", f"http://{local}/page") as response:
        assert await response.text() == "hi"

    mistakes = {
        "cp page web:page": "names no job",
        "cp web:page missing/": "there is no directory",
        "exec 9 -- true": "has no job '9'",
        "exec web --replica 1 -- true": "has no replica 1",
        "forward web dashboard": "--ray --dashboard",
    }
    for line, cause in mistakes.items():
        code, _, said = await user.run(*line.split())
        assert (code, cause in said, said.count("\n")) == (1, True, 0), said
