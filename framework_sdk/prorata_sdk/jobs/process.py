"""A command that runs inside a replica."""

from collections.abc import AsyncIterator
from subprocess import CompletedProcess
from typing import NamedTuple

from prorata_core.tunnel import FRAME_BYTES, Tunnel, running
from prorata_core.wire.tunnels_pb2 import Frame, Window


class Output(NamedTuple):
    """One of the two is empty. A terminal has only `stdout`."""

    stdout: bytes
    stderr: bytes


class Process:
    """Its writes wait while it does not read, and it waits while its output is not read."""

    def __init__(self, tunnel: Tunnel) -> None:
        self._tunnel = tunnel
        self.exit_code: int | None = None
        """It is set once `output` has ended."""

    async def write(self, data: bytes) -> None:
        for start in range(0, len(data), FRAME_BYTES):
            await self._tunnel.send(Frame(data=data[start : start + FRAME_BYTES]))

    async def close_stdin(self) -> None:
        await self._tunnel.send(Frame(eof=True))

    async def resize(self, rows: int, columns: int) -> None:
        await self._tunnel.send(Frame(resize=Window(rows=rows, columns=columns)))

    async def output(self) -> AsyncIterator[Output]:
        """All of it, or else a `ProrataError`."""
        while self.exit_code is None:
            if (frame := await self._tunnel.receive()).HasField("end"):
                self.exit_code = frame.end.exit_code
            else:
                yield Output(frame.data, frame.stderr)

    async def communicate(self, stdin: bytes = b"") -> CompletedProcess[bytes]:
        """Give it this input, and wait for its end."""

        async def feed() -> None:
            await self.write(stdin)
            await self.close_stdin()

        async with running(feed()):
            chunks = [chunk async for chunk in self.output()]
        stdout, stderr = (b"".join(chunk[index] for chunk in chunks) for index in (0, 1))
        return CompletedProcess((), self.exit_code or 0, stdout, stderr)
