"""Following a job in a terminal: its own output, and on stderr what is happening to it."""

import asyncio
import json
import shlex
import sys
from collections.abc import Awaitable
from typing import BinaryIO

from prorata_cli import output
from prorata_cli.views.jobs import warn_of_unkept_files
from prorata_sdk.jobs import Job, JobClient, LogChunk, State

# A job that starts sooner than this is not said to have waited.
_QUIET_SECONDS = 1.0
# The numbers in a reason can change every second, so it is repeated less and less often.
_SAME_REASON_SECONDS = 10.0
_TROUBLE = ("unreachable", "disconnected", "held")
_LONGEST_LINE_BYTES = 1 << 20
_EXIT_NOT_FOUND = 127


class StatusPrinter:
    """Says why a job waits, why it restarts and, unless its exit code does, why it ended."""

    def __init__(self) -> None:
        self._said = Job()
        self._pending: asyncio.TimerHandle | None = None
        self._latest = Job()
        self._repeat_seconds = _SAME_REASON_SECONDS
        self._restarts_said = 0

    async def follow(self, client: JobClient, job_id: str) -> Job:
        """Returns the job as it ended."""
        try:
            async for job in client.watch(job_id):
                self._on_change(job)
        finally:
            if self._pending:
                self._pending.cancel()
        return self._latest

    def conclude(self, job: Job) -> None:
        if job.reason:
            what = "ended" if job.state == State.KILLED else "failed"
            output.note(f"job {job.id} {what}: {job.reason}")
        program, *arguments = job.spec.command
        if job.exit_code == _EXIT_NOT_FOUND and " " in program and not arguments:
            output.note(f"To have a shell read it: sh -c {shlex.quote(program)}")

    def _on_change(self, job: Job) -> None:
        before, self._latest = self._latest, job
        if before.id and job.restarts > before.restarts:
            self._say_restart(job)
        if self._pending and job.reason_code != before.reason_code and self._said.id:
            self._pending.cancel()
            self._pending = None
        if not self._pending and job.reason and job.reason != self._said.reason:
            same = job.reason_code == self._said.reason_code
            seconds = self._repeat_seconds if same else _QUIET_SECONDS
            self._pending = asyncio.get_running_loop().call_later(seconds, self._say_why)

    def _say_restart(self, job: Job) -> None:
        """A sweep can restart thousands of replicas, so its count must double between lines."""
        together = job.spec.replicas == 1 or (job.spec.gang and not job.spec.min_replicas)
        if together or job.restarts == 1:
            output.note(f"job {job.id} is queued again: {job.restart_reason}")
        elif job.restarts >= 2 * self._restarts_said:
            so_far = f"{job.restarts:,} restarts so far"
            output.note(f"job {job.id} is queued again ({so_far}): {job.restart_reason}")
        else:
            return
        self._restarts_said = job.restarts

    def _say_why(self) -> None:
        job, self._pending = self._latest, None
        # Replicas that take turns are not held up, and an elastic job may never have them all.
        moving = job.running and job.waiting and job.reason_code not in _TROUBLE
        if (
            job.reason
            and job.state in (State.WAITING, State.RUNNING, State.SCHEDULED)
            and not moving
        ):
            remedy = f" ({job.remedy})" if job.remedy else ""
            state = "running" if job.reason_code == "borrowing" else "waiting"
            if job.expected_start:
                state += f", and expected to start {output.time_to(job.expected_start)}"
            output.note(f"job {job.id} is {state}: {job.reason}{remedy}")
            same = job.reason_code == self._said.reason_code
            self._repeat_seconds = 2 * self._repeat_seconds if same else _SAME_REASON_SECONDS
            self._said = job


async def run_attached(client: JobClient, submitting: Awaitable[Job]) -> int:
    """Show the job's output, and return its exit code. Ctrl-C stops the job."""
    # Shielded, so that a job which Ctrl-C catches on its way is known, and stopped too.
    submitted = asyncio.ensure_future(submitting)
    following = asyncio.create_task(_follow(client, submitted))
    try:
        return await asyncio.shield(following)
    except asyncio.CancelledError:
        await asyncio.wait([submitted], timeout=2)
        if submitted.done() and not submitted.exception():
            job_id = submitted.result().id
            await client.kill(job_id)
            if not following.done():
                output.note(f"stopping job {job_id}; press Ctrl-C again not to wait for that")
            await asyncio.wait([following])
        raise
    except BrokenPipeError:
        await client.kill(submitted.result().id)  # as SIGPIPE would end a local command
        raise
    finally:
        following.cancel()
        await asyncio.gather(following, return_exceptions=True)


async def _follow(client: JobClient, submitted: Awaitable[Job]) -> int:
    job = await submitted
    printer = StatusPrinter()
    watching = asyncio.create_task(printer.follow(client, job.id))
    try:
        gaps = await print_logs(client, job, follow=True)
        job = await watching
    finally:
        watching.cancel()
    printer.conclude(job)
    if job.restarts or job.exit_code:
        warn_of_unkept_files(await client.get(job.id))
    # A script that goes on after `prorata run ... > data` must not take a part for the whole.
    cut = any(gap.stream == LogChunk.STDOUT and gap.data for gap in gaps)
    return job.exit_code or int(cut and not sys.stdout.isatty())


async def print_logs(
    client: JobClient,
    job: Job,
    *,
    follow: bool,
    rank: int | None = None,
    tail_bytes: int | None = None,
    as_json: bool = False,
) -> list[LogChunk]:
    """Byte for byte. Of several replicas, in whole lines that each start with the rank.

    Returns a chunk for each launch's stream of which something was missing.
    """
    by_line = as_json or (job.spec.replicas > 1 and not job.spec.ray and rank is None)
    lines = _Lines(as_json)
    gaps: dict[tuple[int, int], dict[int, LogChunk]] = {}
    async for chunk in client.logs(job.id, follow=follow, rank=rank, tail_bytes=tail_bytes):
        if by_line:
            lines.add(chunk)
        else:
            _write(_file_for(chunk.stream), chunk.data)
        # A flood may be cut again and again, and each cut has its own note in the output.
        launch = chunk.rank, chunk.attempt
        if chunk.problem and launch not in gaps:
            which = f"replica {chunk.rank}, " * (job.spec.replicas > 1) + f"attempt {chunk.attempt}"
            output.warn(f"the output of job {job.id} ({which}) is incomplete: {chunk.problem}")
        if chunk.problem:
            gaps.setdefault(launch, {}).setdefault(chunk.stream, chunk)
    lines.finish()
    return [chunk for streams in gaps.values() for chunk in streams.values()]


class _Lines:
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._unfinished: dict[tuple[int, int, int], bytes] = {}

    def add(self, chunk: LogChunk) -> None:
        source = chunk.rank, chunk.attempt, chunk.stream
        *lines, rest = (self._unfinished.pop(source, b"") + chunk.data).split(b"\n")
        if len(rest) > _LONGEST_LINE_BYTES:
            lines.append(rest)
        elif rest:
            self._unfinished[source] = rest
        self._print(source, lines)

    def finish(self) -> None:
        for source, rest in sorted(self._unfinished.items()):
            self._print(source, [rest])

    def _print(self, source: tuple[int, int, int], lines: list[bytes]) -> None:
        rank, attempt, stream = source
        if not self._as_json:
            _write(_file_for(stream), b"".join(b"[%d] %s\n" % (rank, line) for line in lines))
            return
        name = "stdout" if stream == LogChunk.STDOUT else "stderr"
        about = {"replica": rank, "attempt": attempt, "stream": name}
        texts = [json.dumps(about | {"line": line.decode(errors="replace")}) for line in lines]
        _write(sys.stdout.buffer, "".join(text + "\n" for text in texts).encode())


def _file_for(stream: int) -> BinaryIO:
    return (sys.stdout if stream == LogChunk.STDOUT else sys.stderr).buffer


def _write(file: BinaryIO, data: bytes) -> None:
    file.write(data)
    file.flush()
