"""The SDK's two clients, on simulated streams in the place of gRPC."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Generic, Self

from prorata_core.access import Principal
from prorata_core.endpoint import Endpoint
from prorata_core.errors import ProrataError, Unavailable
from prorata_core.wire import master_pb2, scheduler_pb2
from prorata_sdk import Operator
from prorata_sdk.transport import RETRY_SECONDS
from prorata_sim.master import SimulatedMaster
from prorata_sim.network import Down, Link, Up

NOWHERE = Endpoint("simulated:0")
"""For clients that must name an endpoint, and never connect to it."""


class _Stream(Generic[Up, Down]):
    def __init__(self, link: Link[Up, Down]) -> None:
        self.link = link
        self._arrivals = asyncio.Queue[list[Down] | ProrataError | None]()
        link.down.listen(self._arrivals.put_nowait, self._arrivals.put_nowait)

    def send(self, calls: Iterable[Up]) -> None:
        self.link.up.send(list(calls))

    def finish(self) -> None:
        self.link.up.close()

    async def receive(self) -> Sequence[Down] | None:
        arrival = await self._arrivals.get()
        if isinstance(arrival, ProrataError):
            raise arrival
        return arrival


SchedulerStream = _Stream[scheduler_pb2.Call, scheduler_pb2.Event]


class SimulatedTransport:
    def __init__(self, master: SimulatedMaster, principal: Principal) -> None:
        self._master = master
        self._principal = principal
        self._stream: SchedulerStream | None = None
        self._cut_off_until = 0.0

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[SchedulerStream]:
        if (wait_seconds := self._cut_off_until - asyncio.get_running_loop().time()) > 0:
            await asyncio.sleep(wait_seconds)
        self._stream = stream = SchedulerStream(self._master.connect(self._principal))
        try:
            yield stream
        finally:
            stream.link.hang_up()

    def cut_off(self, until: float) -> None:
        """`until` is on the loop's clock."""
        self._cut_off_until = until
        if self._stream:
            self._stream.link.cut()


class SimulatedOperator(Operator):
    def __init__(
        self, master: SimulatedMaster, principal: Principal, patience_seconds: float = 30
    ) -> None:
        super().__init__(NOWHERE, patience_seconds=patience_seconds)
        self._master = master
        self._principal = principal

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        pass

    async def execute(
        self, call: master_pb2.Call, *, token: str | None = None
    ) -> master_pb2.Response:
        clock = asyncio.get_running_loop().time
        give_up_at = clock() + self._patience_seconds
        while True:
            try:
                return await self._master.execute(self._principal, call)
            except Unavailable:
                if clock() >= give_up_at:
                    raise
                await asyncio.sleep(RETRY_SECONDS)

    async def events(self) -> AsyncIterator[master_pb2.Event]:
        while True:
            stream = _Stream[master_pb2.Call, master_pb2.Event](
                self._master.connect(self._principal)
            )
            stream.send([master_pb2.Call(type=master_pb2.Call.SUBSCRIBE)])
            try:
                while batch := await stream.receive():
                    for event in batch:
                        yield event
            except Unavailable:
                pass
            finally:
                stream.link.hang_up()
            await asyncio.sleep(RETRY_SECONDS)
