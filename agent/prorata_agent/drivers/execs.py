"""Second processes inside a running task's isolation, such as health checks."""

import asyncio
import os
import socket
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path

from prorata_agent.drivers import process
from prorata_agent.supervisor import messages
from prorata_agent.supervisor.confinement import Confinement
from prorata_agent.supervisor.group import Supervisors
from prorata_core.disk import opened
from prorata_core.errors import Conflict
from prorata_core.wire import common_pb2 as pb


class Execs:
    def __init__(self, supervisor: Supervisors, work_dir: Path) -> None:
        self._supervisor = supervisor
        self._work_dir = work_dir
        self._attached: dict[str, tuple[str, int]] = {}
        """The launch and the pid of each process whose streams the agent holds."""
        self._running: dict[str, asyncio.Future[messages.Ended]] = {}

    async def run(
        self, launch_id: str, command: pb.CommandInfo, added: Confinement | None = None
    ) -> messages.Ended:
        """Cancelling this kills the process. The mounts of `added` stay with the task."""
        spawn = process.spawn_beside(launch_id, _new_name(), command)
        with self._spawned(spawn._replace(confinement=added)) as ending:
            return await ending

    @asynccontextmanager
    async def attached(
        self, launch_id: str, command: pb.CommandInfo, window: tuple[int, int] | None
    ) -> AsyncIterator[tuple[list[int], asyncio.Future[messages.Ended]]]:
        """Yields its streams, which the caller is to close, and its end.

        They are stdin, stdout and stderr or, with a `window`, one terminal.
        """
        spawn = process.spawn_beside(launch_id, name := _new_name(), command)
        spawn = spawn._replace(attach=f"{self._work_dir}/{name}.sock", window=window or ())
        with ExitStack() as stack:
            self._attached[name] = launch_id, 0
            stack.callback(self._attached.pop, name)
            with _listening(spawn.attach) as listener:
                ending = stack.enter_context(self._spawned(spawn))
                streams = await _receive_streams(listener, ending)
            if not streams:
                raise Conflict((await ending).error or "the command could not be started")
            yield streams, ending

    def pids_beside(self, launch_id: str) -> list[int]:
        return [pid for launch, pid in self._attached.values() if pid and launch == launch_id]

    def note_start(self, started: messages.Started) -> None:
        if started.id in self._attached:
            self._attached[started.id] = self._attached[started.id][0], started.pid

    def claim(self, ended: messages.Ended) -> bool:
        """Take the outcome, if it is that of one of these processes."""
        waiter = self._running.get(ended.id)
        if waiter and not waiter.done():
            waiter.set_result(ended)
        return waiter is not None

    @contextmanager
    def _spawned(self, spawn: messages.Spawn) -> Iterator[asyncio.Future[messages.Ended]]:
        self._running[spawn.id] = asyncio.get_running_loop().create_future()
        try:
            self._tell(spawn)
            yield self._running[spawn.id]
        finally:
            del self._running[spawn.id]
            self._tell(messages.Forget(spawn.id))

    def _tell(self, message: messages.Message) -> None:
        self._supervisor.send(message)
        self._supervisor.flush()


def _new_name() -> str:
    return f"exec-{uuid.uuid4().hex}"


@contextmanager
def _listening(path: str) -> Iterator[socket.socket]:
    """A socket's path holds 107 bytes, which the work directory's own may pass."""
    directory, name = os.path.split(path)
    with opened(directory, os.O_PATH) as handle, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"/proc/self/fd/{handle}/{name}")
        try:
            listener.listen(1)
            listener.setblocking(False)
            yield listener
        finally:
            os.unlink(path)


async def _receive_streams(
    listener: socket.socket, ending: asyncio.Future[messages.Ended]
) -> list[int]:
    """None come if the process could not be started."""
    await _until_readable(listener, ending)
    with suppress(BlockingIOError), listener.accept()[0] as connection:
        connection.setblocking(False)
        await _until_readable(connection, ending)
        streams = socket.recv_fds(connection, 1, 3)[1]
        for stream in streams:
            os.set_inheritable(stream, False)
        return streams
    return []


async def _until_readable(peer: socket.socket, ending: asyncio.Future[messages.Ended]) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(peer, ready.set)
    ending.add_done_callback(lambda _: ready.set())
    try:
        await ready.wait()
    finally:
        loop.remove_reader(peer)
