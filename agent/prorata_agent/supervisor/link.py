"""The agent's side of one supervisor: finding it or starting it, and speaking to it."""

import asyncio
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import Any, cast

from prorata_agent.supervisor import messages, version_1
from prorata_agent.supervisor.generations import Generation
from prorata_core.disk import opened
from prorata_core.errors import Conflict, ProrataError, Unavailable
from prorata_core.linger import Linger
from prorata_core.node_memory import monitor_variables

log = logging.getLogger("prorata.agent")

_GREETING_SECONDS = 60.0
_RESTART_SECONDS = 0.1
_RETRY_SECONDS = 1.0
# The head of a long chain runs while the sandboxes of the rest are made.
_MESSAGES_PER_WRITE = 16
_SPOKEN = (messages.VERSION, version_1.VERSION)


class SupervisorLink:
    def __init__(
        self,
        work_dir: Path,
        agent_id: str,
        configuration: messages.Configure,
        generation: Generation,
        deliver: Callable[[list[messages.Message]], None],
    ) -> None:
        """`deliver` gets a `Greeting` in one list with the outcomes that it announces."""
        self._work_dir = work_dir
        self._agent_id = agent_id
        self._generation = generation
        self._configuration = configuration
        self._deliver = deliver
        self._connection: _Connection | None = None
        self._keeper: asyncio.Task[None] | None = None

    @property
    def version(self) -> int:
        """Of the messages that it speaks, once it has been met."""
        return self._connection.version if self._connection else 0

    async def start(self) -> None:
        await self._connect()
        self._keeper = asyncio.create_task(self._keep_connected())

    def send(self, message: messages.Message) -> None:
        """With no supervisor it is dropped: the next one's greeting settles what became of it."""
        if self._connection:
            self._connection.send(message)

    def flush(self) -> None:
        if self._connection:
            self._connection.flush()

    async def stop(self, *, end_supervisor: bool) -> None:
        if self._keeper:
            self._keeper.cancel()
            await asyncio.wait([self._keeper])
        if connection := self._connection:
            if end_supervisor:
                connection.send(messages.Exit())  # it hangs up once all is cleared away
            connection.write()
            await asyncio.wait([connection.lost], timeout=_GREETING_SECONDS * end_supervisor)
            connection.close()

    async def _keep_connected(self) -> None:
        while self._connection:
            await asyncio.wait([self._connection.lost])
            log.error("the supervisor died, and its tasks are lost; starting another")
            while self._connection.lost.done():
                await asyncio.sleep(_RESTART_SECONDS)
                try:
                    await self._connect()
                except (ProrataError, OSError) as error:
                    log.error("cannot start a supervisor: %s", error)
                    await asyncio.sleep(_RETRY_SECONDS)

    async def _connect(self) -> None:
        # A supervisor that is on its way out may take the first connection with it.
        if not (await self._try_to_connect() or await self._try_to_connect()):
            raise Unavailable(f"the supervisor did not start; see {self._work_dir}/supervisor.log")

    async def _try_to_connect(self) -> bool:
        loop = asyncio.get_running_loop()
        connection = self._connection = _Connection(self._deliver, self._configuration)
        try:
            with opened(self._work_dir, os.O_PATH) as directory:
                # A socket's path holds 107 bytes, which the work directory's own may pass.
                path = f"/proc/self/fd/{directory}/{self._generation.socket_name}"
                try:
                    await loop.create_unix_connection(lambda: connection, path)
                except (FileNotFoundError, ConnectionRefusedError):
                    await asyncio.to_thread(self._start_supervisor, path)
                    await loop.create_unix_connection(lambda: connection, path)
        except OSError:
            connection.close()
            raise
        either: list[asyncio.Future[Any]] = [connection.greeted, connection.lost]
        await asyncio.wait(either, timeout=_GREETING_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        if not connection.greeted.done():
            connection.close()
            return False
        if connection.version not in _SPOKEN:
            raise Conflict(
                f"the tasks in {self._work_dir} were started by another version of prorata; "
                "stop them with that version, or restart the node"
            )
        return True

    def _start_supervisor(self, socket_path: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(socket_path)
        output_file = self._work_dir / "supervisor.log"
        with socket.socket(socket.AF_UNIX) as listener, output_file.open("a") as output:
            listener.bind(socket_path)
            listener.listen()
            arguments = [self._agent_id, str(listener.fileno()), *astuple(self._generation)]
            own_variables = monitor_variables() | {"PYTHONPATH": os.pathsep.join(sys.path)}
            subprocess.run(
                [sys.executable, "-P", "-m", "prorata_agent.supervisor", *arguments],
                cwd=self._work_dir,
                # Tasks can read their parent's environment, so it holds no more than theirs.
                env=self._configuration.environment | own_variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[listener.fileno()],
                check=False,
            )


class _Connection(asyncio.Protocol):
    def __init__(
        self, deliver: Callable[[list[messages.Message]], None], first: messages.Configure
    ) -> None:
        loop = asyncio.get_running_loop()
        self.version = 0
        self.greeted: asyncio.Future[None] = loop.create_future()
        self.lost: asyncio.Future[None] = loop.create_future()
        self._deliver = deliver
        self._codec = messages.Codec()
        self._transport: asyncio.WriteTransport | None = None
        self._received: list[messages.Message] = []
        self._first = first
        self._encode: Callable[[messages.Message], bytes] = self._codec.encode
        self._unsent: list[bytes] = []
        self._urgent = True
        self._linger = Linger(self.write)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        # Ray runs actors on uvloop where that is installed, and its transports are no subclass.
        self._transport = cast("asyncio.WriteTransport", transport)

    def connection_lost(self, error: Exception | None) -> None:
        self.close()

    def data_received(self, data: bytes) -> None:
        self._received += self._codec.decode(data)
        if not self.greeted.done():
            greeting = self._received[0] if self._received else None
            if not isinstance(greeting, messages.Greeting):
                return
            self.version = greeting.version
            if self.version not in _SPOKEN:
                self.greeted.set_result(None)
                self.close()
                return
            if len(self._received) <= greeting.outcomes:
                return
            if self.version == version_1.VERSION:
                self._encode = partial(version_1.encode, self._codec, supervisor_pid=greeting.pid)
            self.greeted.set_result(None)
            self.send(self._first)
            self.write()
        received, self._received = self._received, []
        self._deliver(received)

    def send(self, message: messages.Message) -> None:
        if self.greeted.done() and not self.lost.done():
            self._unsent.append(self._encode(message))
            self._urgent |= not isinstance(message, messages.Forget)
            if self._urgent and len(self._unsent) >= _MESSAGES_PER_WRITE:
                self.write()

    def flush(self) -> None:
        if self._urgent:
            self.write()
        elif self._unsent:
            self._linger.start()

    def write(self) -> None:
        if self._unsent and self._transport and self.greeted.done() and not self.lost.done():
            self._transport.write(b"".join(self._unsent))
            self._unsent.clear()
            self._urgent = False

    def close(self) -> None:
        if self._transport:
            self._transport.close()
        if not self.lost.done():
            self.lost.set_result(None)
