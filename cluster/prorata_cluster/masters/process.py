"""A master's process: a candidate for the lead, with a queue beside it while it has that.

SIGTERM hands the lead on. SIGUSR1 stops only the queue, as `down` does before it ends the tasks.
"""

import asyncio
import contextlib
import json
import os
import signal
import sys
from pathlib import Path

from prorata_cluster.masters.spec import MasterSpec
from prorata_cluster.nanny.commands import python_module
from prorata_core.access import Keyring
from prorata_core.garbage import collect_in_short_pauses
from prorata_core.home import write_private
from prorata_core.logs import log_to
from prorata_master.server.candidate import Candidate

_REPORT_SECONDS = 0.1
_RESTART_SECONDS = 0.5
_STOP_SECONDS = 10.0


class Queues:
    """It keeps one queue's process, which serves the present term or waits for the next."""

    def __init__(self, spec: MasterSpec) -> None:
        self.process: asyncio.subprocess.Process | None = None
        self._spec = spec
        self._term: int | None = None

    def set_term(self, term: int | None) -> None:
        earlier, self._term = self._term, term
        if self.process and term is not None:
            self._tell(term)
        elif self.process and earlier is not None:
            with contextlib.suppress(ProcessLookupError):
                self.process.kill()
            self.process = None

    async def run(self) -> None:
        """Until it is cancelled."""
        while True:
            argv = python_module("prorata_cluster.masters.queue")
            process = await asyncio.create_subprocess_exec(*argv, stdin=asyncio.subprocess.PIPE)
            self.process = process
            try:
                self._tell(self._spec.to_json())
                if self._term is not None:
                    self._tell(self._term)
                await process.wait()
            finally:
                await _end(process)
                self.process = None
            await asyncio.sleep(_RESTART_SECONDS)

    def _tell(self, line: object) -> None:
        assert self.process
        assert self.process.stdin
        self.process.stdin.write(f"{line}\n".encode())


async def _end(process: asyncio.subprocess.Process) -> None:
    assert process.stdin
    process.stdin.close()
    try:
        await asyncio.wait_for(process.wait(), _STOP_SECONDS)
    except TimeoutError:
        process.kill()


async def serve(spec: MasterSpec, report_file: Path, revision: str) -> None:
    queues = Queues(spec)
    keyring = Keyring(spec.tokens)
    candidate = Candidate(spec.settings, keyring, spec.host, queues.set_term, revision)
    loop, leave, reported = asyncio.get_running_loop(), asyncio.Event(), None
    async with asyncio.TaskGroup() as tasks:
        queuing, standing = tasks.create_task(queues.run()), tasks.create_task(candidate.run())
        loop.add_signal_handler(signal.SIGTERM, leave.set)
        loop.add_signal_handler(signal.SIGUSR1, queuing.cancel)
        while not leave.is_set():
            report = os.getpid(), candidate.is_ready, candidate.problem, queuing.done()
            if report != reported:
                with contextlib.suppress(OSError):
                    write_private(report_file, json.dumps(report))
                    reported = report
            await asyncio.sleep(_REPORT_SECONDS)
        queuing.cancel()
        await asyncio.wait([queuing])
        standing.cancel()


def main(spec_file: Path, report_file: Path, revision: str) -> None:
    spec = MasterSpec.from_json(spec_file.read_text())
    log_to(spec.home.logs / "master.log")
    collect_in_short_pauses()
    asyncio.run(serve(spec, report_file, revision))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
