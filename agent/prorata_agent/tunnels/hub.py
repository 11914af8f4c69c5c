"""Calling the master back for each tunnel that it orders."""

import asyncio
import logging
from collections import Counter
from contextlib import aclosing, suppress
from typing import Any

import grpc

from prorata_agent.core import Agent
from prorata_agent.drivers.execs import Execs
from prorata_agent.sandboxes import packing
from prorata_agent.sandboxes.layout import Sandboxes
from prorata_agent.tunnels import commands, ports
from prorata_core import limits
from prorata_core.endpoint import Endpoint
from prorata_core.errors import Conflict, NotFound, OverLimit, ProrataError, Unavailable
from prorata_core.tunnel import FRAME_BYTES, Tunnel, refusing, splice
from prorata_core.wire.agent_link_pb2 import Order
from prorata_core.wire.tunnels_pb2 import Frame, Request
from prorata_core.wire.tunnels_pb2_grpc import TunnelsStub

log = logging.getLogger("prorata.agent")


class TunnelHub:
    def __init__(
        self,
        channel: grpc.aio.Channel,
        endpoint: Endpoint,
        sandboxes: Sandboxes,
        execs: Execs,
        core: Agent,
    ) -> None:
        """`channel` is not the agent's link, which thus never waits behind a copy."""
        self._stub: Any = TunnelsStub(channel)
        self._endpoint = endpoint
        self._sandboxes = sandboxes
        self._execs = execs
        self._core = core
        self._serving: dict[str, asyncio.Task[None]] = {}
        self._per_task = Counter[str]()

    def obey(self, order: Order.OpenTunnel) -> None:
        if order.HasField("request"):
            task = self._serving[order.ticket] = asyncio.create_task(self._serve(order))
            task.add_done_callback(lambda _: self._serving.pop(order.ticket))
        elif order.ticket in self._serving:
            self._serving[order.ticket].cancel()

    def hang_up(self) -> None:
        """For when the link is lost, and with it the orders that would close them."""
        for task in self._serving.values():
            task.cancel()

    async def _serve(self, order: Order.OpenTunnel) -> None:
        tunnel = Tunnel(self._stub.Answer, Frame(ticket=order.ticket), self._endpoint)
        self._per_task[order.task_id] += 1
        try:
            await tunnel.send(await self._last_frame(order, tunnel))
            with suppress(ProrataError):
                while True:  # The master hangs up once the client has read it all.
                    await tunnel.receive()
        finally:
            tunnel.close()
            self._per_task -= Counter([order.task_id])

    async def _last_frame(self, order: Order.OpenTunnel, tunnel: Tunnel) -> Frame:
        try:
            if self._per_task[order.task_id] > limits.TUNNELS_PER_TASK:
                raise OverLimit(f"the replica has {limits.TUNNELS_PER_TASK} tunnels; close some")
            return Frame(end=Frame.End(exit_code=await self._carry_out(order, tunnel)))
        except ProrataError as error:
            return refusing(error)
        except OSError as error:
            return refusing(Unavailable(f"the connection to the job failed: {error.strerror}"))
        except Exception:
            log.exception("a tunnel has failed")
            return refusing(ProrataError("the node's agent has failed; see its log"))

    async def _carry_out(self, order: Order.OpenTunnel, tunnel: Tunnel) -> int | None:
        request: Request = order.request
        if request.HasField("path"):
            await self._send_files(order, tunnel)
            return None
        task = self._core.running_task(order.framework_id, order.task_id)
        if task is None:
            raise Conflict("the replica is not running; see `prorata jobs`")
        if request.HasField("exec"):
            return await commands.run(self._execs, task.launch_id, request.exec, tunnel)
        pids = [task.pid, *self._execs.pids_beside(task.launch_id)]
        reader, writer = await ports.connect(request.port, pids)
        try:
            await tunnel.send(Frame(opened=True))
            await splice(tunnel, reader, writer, until_end=False)
        finally:
            writer.close()
        return None

    async def _send_files(self, order: Order.OpenTunnel, tunnel: Tunnel) -> None:
        name = self._core.sandbox_of(order.framework_id, order.task_id)
        if name is None:
            raise NotFound("its sandbox has been removed from its node")
        await tunnel.send(Frame(opened=True))
        pieces = packing.pieces(self._sandboxes[name].files, [order.request.path], FRAME_BYTES)
        async with aclosing(pieces):
            async for piece in pieces:
                await tunnel.send(Frame(data=piece))
