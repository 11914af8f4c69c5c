"""Running a published client, in its own Python and with nothing of the user's around it."""

import asyncio
import json
import os
from pathlib import Path

import pytest

PROGRAMS = Path(__file__).parent / "programs"
_ROOT = Path(__file__).parents[2]
_PATIENCE_SECONDS = 120


def bin_directory(environment):
    path = _ROOT / f".venv-mesos-{environment}" / "bin"
    if not path.exists():
        pytest.fail(f"{path.parent} is missing; run tests/interop/setup")
    return path


def client_paths():
    """What an isolated task must see to run a client's executor."""
    pythons = list(_ROOT.glob(".venv-mesos-*/bin/python"))
    prefixes = [python.resolve().parents[1] for python in pythons]
    return [str(path) for path in (_ROOT, *pythons, *prefixes)]


class Runner:
    def __init__(self, home, stack):
        self._home = home
        self._stack = stack

    async def __call__(self, environment, command, *arguments, **variables):
        directory = bin_directory(environment)
        log = self._home / f"{command}.log"
        with log.open("ab") as stderr:
            process = await asyncio.create_subprocess_exec(
                directory / command,
                *map(str, arguments),
                cwd=self._home,
                env={"PATH": f"{directory}:{os.defpath}", "HOME": self._home, **variables},
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=stderr,
            )
        program = Program(process, log)
        self._stack.push_async_callback(program.end)
        return program


class Program:
    def __init__(self, process, log):
        self._process = process
        self._log = log

    async def report(self):
        """The next line of its output, as JSON."""
        line = await asyncio.wait_for(self._process.stdout.readline(), _PATIENCE_SECONDS)
        assert line, "the client ended early"
        return json.loads(line)

    def go_on(self):
        self._process.stdin.write(b"\n")

    async def output(self):
        """The rest of it, once it has ended well."""
        output, _ = await asyncio.wait_for(self._process.communicate(), _PATIENCE_SECONDS)
        assert self._process.returncode == 0, output
        return output.decode()

    async def end(self):
        if self._process.returncode is None:
            self._process.kill()
        await self._process.wait()
        print(self._log.read_text())  # pytest shows it if the test failed
