"""A command beside a running task, with its streams or its terminal joined to a tunnel."""

import asyncio
import os
import termios
from contextlib import ExitStack, suppress

from prorata_agent.drivers.execs import Execs
from prorata_core.errors import Conflict, Invalid
from prorata_core.tunnel import FRAME_BYTES, Tunnel, first_of, running
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.tunnels_pb2 import Frame, Request, Window

_LARGEST_WINDOW = 0xFFFF
_END_OF_FILE = b"\x04"


async def run(execs: Execs, launch_id: str, request: Request.Exec, tunnel: Tunnel) -> int:
    """Returns its exit code, once all its output is sent. Cancelling this kills it."""
    window = _size(request.terminal) if request.HasField("terminal") else None
    async with execs.attached(launch_id, _command(request), window) as (descriptors, ending):
        with ExitStack() as stack:
            streams = [stack.enter_context(_Stream(each)) for each in descriptors]
            await tunnel.send(Frame(opened=True))
            outputs = streams if window else streams[1:]

            async def finish() -> None:
                copies = map(_copy_output, outputs, (False, True), [tunnel] * 2)
                async with running(*copies) as copying:
                    await ending
                    for output in outputs:
                        output.drain()
                    await asyncio.gather(*copying)

            await first_of(finish(), _copy_input(tunnel, streams[0], terminal=bool(window)))
        ended = ending.result()
    if ended.error or ended.exit_code is None:
        raise Conflict(ended.error or "the replica has ended")
    return ended.exit_code


def _command(request: Request.Exec) -> pb.CommandInfo:
    texts = [*request.command, *request.environment, *request.environment.values()]
    if not request.command or any(not isinstance(text, str) or "\0" in text for text in texts):
        raise Invalid("give a command, with no NUL in it and only UTF-8")
    command = pb.CommandInfo(shell=False, value=request.command[0], arguments=request.command)
    for name, value in request.environment.items():
        command.environment.variables.add(name=name, value=value)
    return command


def _size(window: Window) -> tuple[int, int]:
    return min(window.rows, _LARGEST_WINDOW), min(window.columns, _LARGEST_WINDOW)


async def _copy_output(stream: "_Stream", is_stderr: bool, tunnel: Tunnel) -> None:
    while data := await stream.read():
        await tunnel.send(Frame(stderr=data) if is_stderr else Frame(data=data))


async def _copy_input(tunnel: Tunnel, stream: "_Stream", *, terminal: bool) -> None:
    """It ends only by raising, when the tunnel breaks."""
    while True:
        frame = await tunnel.receive()
        with suppress(OSError, termios.error):  # The command need not read its input.
            await stream.write(frame.data + _END_OF_FILE * (terminal and frame.eof))
            if terminal and frame.HasField("resize"):
                termios.tcsetwinsize(stream.descriptor, _size(frame.resize))
        if frame.eof and not terminal:
            stream.close()


class _Stream:
    """A pipe, or the master side of a terminal."""

    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self.descriptor = descriptor
        self._loop = asyncio.get_running_loop()
        self._readable = asyncio.Event()
        self._draining = False

    def __enter__(self) -> "_Stream":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)
            self.descriptor = -1

    def drain(self) -> None:
        """Wait for no more: a process that the command has handed the stream to may live on."""
        self._draining = True
        self._readable.set()

    async def read(self) -> bytes:
        while True:
            try:
                return os.read(self.descriptor, FRAME_BYTES)
            except BlockingIOError:
                if self._draining:
                    return b""
            except OSError:  # This is how a terminal ends.
                return b""
            self._readable.clear()
            self._loop.add_reader(self.descriptor, self._readable.set)
            try:
                await self._readable.wait()
            finally:
                self._loop.remove_reader(self.descriptor)

    async def write(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self.descriptor, data) :]
            except BlockingIOError:
                writable = asyncio.Event()
                self._loop.add_writer(self.descriptor, writable.set)
                try:
                    await writable.wait()
                finally:
                    self._loop.remove_writer(self.descriptor)
