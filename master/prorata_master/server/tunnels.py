"""The `Tunnels` service: it joins a client's call to the one with which an agent calls back."""

import asyncio
import secrets
from dataclasses import dataclass, field
from typing import Any

import grpc

from prorata_core import __version__, limits, rpc
from prorata_core.access import Principal
from prorata_core.errors import Denied, Invalid, NotFound, Unavailable, Unsupported
from prorata_core.parts import Parts
from prorata_core.releases import is_before
from prorata_core.tunnel import first_of, refusing, running
from prorata_core.wire import replicas_pb2_grpc, tunnels_pb2_grpc
from prorata_core.wire.agent_link_pb2 import Order
from prorata_core.wire.replicas_pb2 import Location
from prorata_core.wire.tunnels_pb2 import Frame, Request
from prorata_master.server.engine import Engine, Link
from prorata_master.server.grpc_services import Context, authenticated
from prorata_master.server.jobs_relay import JobsRelay

TUNNELS_SERVICE = "prorata.v1.tunnels.Tunnels"

_PATIENCE_SECONDS = 30.0


@dataclass(slots=True)
class _Ticket:
    agent: "asyncio.Future[Context]" = field(default_factory=asyncio.Future)
    closed: asyncio.Event = field(default_factory=asyncio.Event)


class Tunnels(tunnels_pb2_grpc.TunnelsServicer):
    """No frame goes through the engine, and none is read before the last has been written."""

    def __init__(self, engine: Engine, relay: JobsRelay) -> None:
        self._engine = engine
        self._relay = relay
        self._tickets: dict[str, _Ticket] = {}
        self._open = Parts("terminals, copies and forwarded connections", "close some")

    async def Open(self, _: object, context: Context) -> None:  # type: ignore[override]
        first = await _first_frame(context)
        async with authenticated(self._engine, context) as caller:
            with (
                self._open.holding(caller.name, 1, limits.TUNNELS),
                self._engine.link(caller) as link,
            ):
                await first_of(self._serve(first, caller, context), _raise_once_ended(link))

    async def Answer(self, _: object, context: Context) -> None:  # type: ignore[override]
        first = await _first_frame(context)
        async with authenticated(self._engine, context) as caller:
            if not caller.agent:
                raise Denied(f"{caller.name} is not an agent")
            ticket = self._tickets.get(first.ticket)
            if ticket is None or ticket.agent.done():
                raise NotFound("nobody is waiting for this tunnel")
            ticket.agent.set_result(context)
            await ticket.closed.wait()

    async def _serve(self, first: Frame, caller: Principal, client: Context) -> None:
        location = await self._locate(first, caller)
        name, launch = secrets.token_hex(16), location.launch
        agent = self._engine.core.state.agents.get(launch.agent_id)
        if agent and agent.version != __version__ and is_before(agent.version, "0.2.0"):
            raise Unsupported(f"the agent on {launch.hostname} is too old for this; upgrade it")
        order = Order.OpenTunnel(
            ticket=name,
            framework_id=location.framework_id,
            task_id=launch.task_id,
            request=_completed(first.request, location),
        )
        if not self._engine.order(launch.agent_id, Order(open_tunnel=order)):
            away = f"the node of job {location.job_id}, {launch.hostname}, is not connected"
            await client.write(refusing(Unavailable(away)))
            return
        ticket = self._tickets[name] = _Ticket()
        try:
            await asyncio.wait([ticket.agent], timeout=_PATIENCE_SECONDS)
            if ticket.agent.done():
                await _join(client, ticket.agent.result())
            else:
                await client.write(refusing(Unavailable(f"{launch.hostname} did not answer")))
        finally:
            self._tickets.pop(name).closed.set()
            # An agent that is waiting to write to its task would not see the call end.
            self._engine.order(launch.agent_id, Order(open_tunnel=Order.OpenTunnel(ticket=name)))

    async def _locate(self, first: Frame, caller: Principal) -> Location:
        """The queue decides what the caller may reach."""
        stub: Any = replicas_pb2_grpc.ReplicasStub(await self._relay.channel())
        try:
            location: Location = await stub.Locate(
                first.target, metadata=self._relay.metadata(caller), timeout=_PATIENCE_SECONDS
            )
        except grpc.aio.AioRpcError as failure:
            raise rpc.error_from(failure) from None
        return location


def _completed(request: Request, location: Location) -> Request:
    if location.port:
        return Request(port=location.port)
    if request.ByteSize() > limits.JOB_SPEC_BYTES:
        raise Invalid(f"the command or the path passes {limits.JOB_SPEC_BYTES >> 10} KiB")
    if request.HasField("exec"):
        for name, value in location.environment.items():
            request.exec.environment.setdefault(name, value)
    elif not request.HasField("path"):
        raise Invalid("a tunnel is for a command, a port or a path; name one")
    return request


async def _first_frame(context: Context) -> Frame:
    """It is read before any refusal, whose status a write that crossed it would hide."""
    try:
        frame = await asyncio.wait_for(context.read(), _PATIENCE_SECONDS)
    except TimeoutError:
        frame = None
    return frame if isinstance(frame, Frame) else Frame()


async def _raise_once_ended(link: Link) -> None:
    await link.ended.wait()
    raise link.error or Unavailable("the master has closed the tunnel")


async def _join(client: Context, agent: Context) -> None:
    """It is the client who hangs up, so that none of its writes crosses the last frame."""
    async with running(_to_client(agent, client)):
        while isinstance(frame := await client.read(), Frame):
            try:
                await agent.write(frame)
            except _BROKEN:
                continue  # The client hears of it from the other direction.


async def _to_client(agent: Context, client: Context) -> None:
    error = Unavailable("the connection to the job's node was lost")
    while True:
        try:
            frame = await agent.read()
        except _BROKEN:
            frame = None
        frame = frame if isinstance(frame, Frame) else refusing(error)
        await client.write(frame)
        if frame.HasField("end"):
            return


# gRPC has no public class for all that a read or a write on an ended call may raise.
_BROKEN = Exception
