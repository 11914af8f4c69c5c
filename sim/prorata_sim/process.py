"""Make-believe processes. Nothing is executed but a task's Python callable."""

import math
import re
import shlex
import signal
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from prorata_agent.core.effects import Start
from prorata_core import limits
from prorata_core.wire import common_pb2 as pb
from prorata_sdk import callable_main, callables
from prorata_sim.clock import VirtualLoop

_SLEEP = re.compile(r"sleep ([0-9]+\.?[0-9]*|\.[0-9]+)")
_EXIT = re.compile(r"exit ([0-9]+)")
_INSTANT = re.compile(r"true|/bin/true|echo\b.*")
_IGNORE_SIGTERM = "trap '' TERM"


class Process:
    """It acts out `sleep N`, `exit N`, `true`, `false`, `echo` and `trap '' TERM`, joined by `;`.

    At any other command it runs until it is killed, or `exit` is called.
    """

    def __init__(
        self, loop: VirtualLoop, start: Start, on_end: Callable[["Process"], None]
    ) -> None:
        command = start.command
        self.launch_id = start.launch_id
        self.command = command.value if command.shell else shlex.join(command.arguments)
        self.env = {v.name: v.value for v in command.environment.variables} | {**start.variables}
        self.task_id = self.env.get("PRORATA_TASK_ID", "")
        self.framework_id = self.env["PRORATA_FRAMEWORK_ID"]
        self.agent_id = self.env["PRORATA_AGENT_ID"]
        self.resources = start.resources
        self.units = {unit.resource: list(unit.numbers) for unit in start.units}
        """Which of a numbered provider's things it holds, by resource."""
        self.started_at = loop.now
        self.ended_at: float | None = None
        self.exit_code: int | None = None
        self.result: bytes | None = None
        self.signalled = False
        self._loop = loop
        self._on_end = on_end
        self._ignores_sigterm = False
        self._act_out(command)

    @property
    def running(self) -> bool:
        return self.ended_at is None

    def exit(self, code: int = 0, *, after_seconds: float = 0, result: bytes | None = None) -> None:
        """End it, unless it has ended by then. `result` is what it wrote to its result file."""
        if after_seconds:
            self._loop.call_later(after_seconds, self._end, code, result)
        else:
            self._end(code, result)

    def signal(self, *, force: bool) -> None:
        if self.running:
            self.signalled = True
            if force or not self._ignores_sigterm:
                self._end(128 + (signal.SIGKILL if force else signal.SIGTERM), None)

    def __repr__(self) -> str:
        state = "running" if self.running else f"exited {self.exit_code}"
        return f"<Process of {self.task_id} on {self.agent_id}: {state}>"

    def _end(self, code: int, result: bytes | None) -> None:
        if self.running:
            self.ended_at, self.exit_code, self.result = self._loop.now, code, result
            self._on_end(self)

    def _act_out(self, command: pb.CommandInfo) -> None:
        call = next((file.data for file in command.files if file.path == callables.CALL_FILE), None)
        if call is not None:
            self._loop.call_soon(self._call, call)
            return
        is_script = not command.shell and command.arguments[1:2] == ["-c"]
        seconds, code = self._read(command.arguments[-1] if is_script else self.command)
        if seconds < math.inf:
            self._loop.call_later(seconds, self._end, code, None)

    def _read(self, script: str) -> tuple[float, int]:
        seconds, code = 0.0, 0
        for step in filter(None, map(str.strip, script.split(";"))):
            code = int(step == "false")
            if match := _EXIT.fullmatch(step):
                return seconds, int(match[1]) % 256
            if match := _SLEEP.fullmatch(step):
                seconds += float(match[1])
            elif step == _IGNORE_SIGTERM:
                self._ignores_sigterm = True
            elif not (code or _INSTANT.fullmatch(step)):
                return math.inf, 0
        return seconds, code

    def _call(self, call: bytes) -> None:
        if self.running:
            # In a thread, where it can have an event loop of its own. The simulation waits.
            with ThreadPoolExecutor(1) as thread:
                result, code = thread.submit(callable_main.run, call, limits.RESULT_BYTES).result()
            self._end(code, result)
