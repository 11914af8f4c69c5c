"""Keeping a third party's provider running, for as long as the agent lives and no longer."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

from prorata_agent.providers.roster import log
from prorata_core.pidfd import pidfd_open
from prorata_core.provider_link import AGENT_VARIABLE, ENDPOINT_FILE, NAME_VARIABLE
from prorata_core.settings.providers import ProviderSettings

_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 30.0
_GRACE_SECONDS = 2
_LOG_BYTES = 8 << 20

# Standard input is a pipe that only the agent can write to, so it ends when the agent does, even by
# SIGKILL. A subshell waits for that, and then ends the command's whole process group.
# The settings file's directory need not exist on other machines, so `cd` may fail.
_TETHER = """
cd "$1" 2>/dev/null; grace=$2; shift 2
exec 3<&0 </dev/null
(trap '' TERM; read -r _ <&3; kill -TERM 0; sleep "$grace"; kill -KILL 0) &
exec "$@" 3<&-
"""


class Command:
    def __init__(
        self, settings: ProviderSettings, work_dir: Path, environment: Mapping[str, str]
    ) -> None:
        self._settings = settings
        self._log_file = work_dir / ENDPOINT_FILE.with_name(f"{settings.name}.log")
        inherited = {**os.environ, **environment}
        path = inherited.get("PATH", os.defpath)
        self._environment = inherited | {
            AGENT_VARIABLE: str(work_dir),
            NAME_VARIABLE: settings.name,
            # So that `python` is one that has the SDK.
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{path}",
        }

    async def keep_running(self) -> None:
        pause_seconds = _FIRST_PAUSE_SECONDS
        while True:
            started = time.monotonic()
            try:
                outcome = f"exited with {await self._run()}; see {self._log_file}"
            except (OSError, ValueError) as error:
                outcome = f"could not be started: {error}"
            if time.monotonic() - started > _LONGEST_PAUSE_SECONDS:
                pause_seconds = _FIRST_PAUSE_SECONDS
            log.warning("provider %s %s", self._settings.name, outcome)
            await asyncio.sleep(pause_seconds)
            pause_seconds = min(2 * pause_seconds, _LONGEST_PAUSE_SECONDS)

    async def _run(self) -> int:
        theirs, ours = os.pipe()
        try:
            process = self._start(theirs)
            try:
                return await _exit_code(process)
            finally:
                await _end_group(process)
        finally:
            os.close(theirs)
            os.close(ours)

    def _start(self, tether: int) -> subprocess.Popen[bytes]:
        """Not through the event loop: uvloop would fork, which is unsafe beside gRPC."""
        if self._log_file.exists() and self._log_file.stat().st_size > _LOG_BYTES:
            self._log_file.replace(f"{self._log_file}.1")
        shell = ["/bin/sh", "-c", _TETHER, "sh", str(self._settings.workdir), str(_GRACE_SECONDS)]
        with self._log_file.open("ab") as output:
            return subprocess.Popen(
                [*shell, *self._settings.command],
                stdin=tether,
                stdout=output,
                stderr=output,
                cwd=self._log_file.parent,
                env=self._environment,
                start_new_session=True,
            )


async def _exit_code(process: subprocess.Popen[bytes]) -> int:
    if process.poll() is None:
        loop, ended = asyncio.get_running_loop(), asyncio.Event()
        descriptor = pidfd_open(process.pid)
        loop.add_reader(descriptor, ended.set)
        try:
            await ended.wait()
        finally:
            loop.remove_reader(descriptor)
            os.close(descriptor)
    return process.wait()


async def _end_group(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_GRACE_SECONDS):
                await _exit_code(process)
        os.killpg(process.pid, signal.SIGKILL)
    await _exit_code(process)
