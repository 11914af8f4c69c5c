"""The part of `JobClient` that reaches into replicas, all through the master's one port."""

import asyncio
import contextlib
import logging
import os
import socket
import struct
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import grpc

from prorata_core import rpc
from prorata_core.errors import Conflict, Invalid, NotFound, ProrataError, Unavailable, quoted
from prorata_core.tar_files import CHECKPOINT
from prorata_core.tunnel import Tunnel, splice
from prorata_core.wire.jobs_pb2 import Job
from prorata_core.wire.replicas_pb2 import KeptQuery, Location
from prorata_core.wire.replicas_pb2_grpc import ReplicasStub
from prorata_core.wire.tunnels_pb2 import Frame, Request, Target, Window
from prorata_core.wire.tunnels_pb2_grpc import TunnelsStub
from prorata_sdk.jobs import copying
from prorata_sdk.jobs.process import Process
from prorata_sdk.transport import Client

_log = logging.getLogger("prorata.jobs")

_RESET = struct.pack("ii", 1, 0)


class ReplicaClient(Client):
    """A `job` is an id, or the name of an unfinished job. A `rank` is 0 by default."""

    @contextlib.asynccontextmanager
    async def exec(
        self,
        job: str,
        command: Sequence[str],
        *,
        rank: int | None = None,
        env: Mapping[str, str] | None = None,
        terminal: tuple[int, int] | None = None,
    ) -> AsyncIterator[Process]:
        """Run a command inside a running replica. It is killed if the block is left first.

        With `terminal`, it has one of so many rows and columns.
        """
        if isinstance(command, str) or not command:
            raise Invalid("give the command as a list, such as ['ls', '-l']")
        window = Window(rows=terminal[0], columns=terminal[1]) if terminal else None
        try:
            asked = Request.Exec(command=command, environment=env, terminal=window)
        except UnicodeError:
            raise Invalid("the command holds text that is not UTF-8") from None
        async with self._tunnel(_target(job, rank), Request(exec=asked)) as tunnel:
            yield Process(tunnel)

    async def copy(
        self,
        job: str,
        path: str,
        destination: str | Path,
        *,
        rank: int | None = None,
        checkpoint: bool = False,
    ) -> Path:
        """Fetch a file or a directory of the sandbox, whole or not at all. Returns where it is.

        With `checkpoint`, `path` is in the checkpoint that was last kept.
        """
        wanted = copying.sandbox_path(path)
        place = copying.place_for(wanted.name, destination)
        location = await self._locate(_target(job, rank))
        if checkpoint:
            archive = self._kept(location, Job.Kept.CHECKPOINT)
            await copying.receive(archive, CHECKPOINT / wanted, place)
            return place
        has_ended = location.launch.HasField("ended_at")
        is_output = has_ended and any(map(wanted.is_relative_to, location.outputs))
        if is_output and _outputs_of(location).attempt == location.launch.attempt:
            await copying.receive(self._kept(location, Job.Kept.OUTPUTS), wanted, place)
            return place
        try:
            await copying.receive(self._from_node(location, wanted), wanted, place)
        except (Unavailable, NotFound) as error:
            hint = _why_not_kept(location, is_output) if has_ended else ""
            raise type(error)(f"{error}{hint}") from None
        return place

    @contextlib.asynccontextmanager
    async def forward(
        self,
        job: str,
        port: int | str = "service",
        *,
        local_port: int = 0,
        rank: int | None = None,
        on_problem: Callable[[str], None] = _log.warning,
    ) -> AsyncIterator[int]:
        """Yields a port of 127.0.0.1 that leads to `port` of the job, until the block is left.

        `port` is a number, "service", "dashboard" or "ray". Each connection finds the replica
        anew, so it follows restarts. One that fails is reset, and `on_problem` is told why.
        """
        target = _target(job, rank, str(port))
        await self._locate(target)
        connections: set[asyncio.Task[None]] = set()

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            task = asyncio.create_task(self._connect(target, reader, writer, on_problem))
            connections.add(task)
            task.add_done_callback(connections.discard)

        try:
            server = await asyncio.start_server(accept, "127.0.0.1", local_port)
        except OSError as error:
            why = os.strerror(error.errno or 0)
            raise Conflict(
                f"cannot listen on port {local_port} here ({why}); use another"
            ) from None
        try:
            yield server.sockets[0].getsockname()[1]
        finally:
            server.close()
            for task in connections:
                task.cancel()
            await asyncio.gather(*connections, return_exceptions=True)

    async def find_service(self, name: str) -> list[str]:
        """The `host:port` of each of its replicas that is ready. There may be none just now."""
        stub: Any = ReplicasStub(self._channel)
        return list((await self._unary(stub.FindService, _target(name, None))).addresses)

    async def _locate(self, target: Target) -> Location:
        stub: Any = ReplicasStub(self._channel)
        location: Location = await self._unary(stub.Locate, target)
        return location

    @contextlib.asynccontextmanager
    async def _tunnel(self, target: Target, request: Request) -> AsyncIterator[Tunnel]:
        await self._locate(target)  # Unlike a command, this is repeated while the master is away.
        first = Frame(target=target, request=request)
        tunnel = Tunnel(TunnelsStub(self._channel).Open, first, self.endpoint)
        try:
            await tunnel.receive()
            yield tunnel
        finally:
            tunnel.close()

    async def _connect(
        self,
        target: Target,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        on_problem: Callable[[str], None],
    ) -> None:
        try:
            async with self._tunnel(target, Request()) as tunnel:
                await splice(tunnel, reader, writer, until_end=True)
        except BaseException as error:
            # A plain close would pass off what has come so far as the whole answer.
            with contextlib.suppress(OSError):
                connection = writer.get_extra_info("socket")
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)
            writer.transport.abort()
            if isinstance(error, ProrataError):
                on_problem(str(error))
            elif not isinstance(error, OSError):
                raise
        else:
            writer.close()

    async def _from_node(self, location: Location, path: PurePosixPath) -> AsyncIterator[bytes]:
        target = Target(job=location.job_id, rank=location.launch.rank)
        async with self._tunnel(target, Request(path=str(path))) as tunnel:
            while not (frame := await tunnel.receive()).HasField("end"):
                yield frame.data

    async def _kept(
        self, location: Location, kind: Job.Kept.Kind.ValueType
    ) -> AsyncIterator[bytes]:
        stub: Any = ReplicasStub(self._channel)
        query = KeptQuery(kind=kind, job_id=location.job_id, rank=location.launch.rank)
        call = stub.ReadKept(query, metadata=self.endpoint.metadata)
        try:
            async for piece in call:
                yield piece.data
        except grpc.aio.AioRpcError as failure:
            raise rpc.error_from(failure) from None
        finally:
            call.cancel()


def _target(job: str, rank: int | None, port: str | None = None) -> Target:
    if not (job + (port or "")).isprintable() or not job or port == "":
        raise Invalid(f"{quoted(job)} is not a job's id or name, or its port is not one")
    if rank is not None and not 0 <= rank < 2**31:
        raise Invalid(f"there is no replica {rank}; they count from 0")
    return Target(job=job, rank=rank, port=port)


def _outputs_of(location: Location) -> Job.Kept:
    return next((kept for kept in location.kept if kept.kind == Job.Kept.OUTPUTS), Job.Kept())


def _why_not_kept(location: Location, is_output: bool) -> str:
    if is_output:
        return f"; it was not kept ({_outputs_of(location).problem or 'its node left too soon'})"
    if location.outputs:
        return f"; the job keeps only {quoted(', '.join(location.outputs))}"
    return "; --output would have kept it off the node"
