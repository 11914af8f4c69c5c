"""The production master's engine, on simulated streams and storage."""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Coroutine, Iterator
from typing import Any

from google.protobuf.message import Message

from prorata_core.access import Principal
from prorata_core.errors import ProrataError, Unavailable
from prorata_core.runtime import Writes
from prorata_core.settings import Settings
from prorata_core.store import Superseded
from prorata_core.wire import agent_link_pb2, master_pb2
from prorata_core.wire import common_pb2 as pb
from prorata_master.protocol import Master
from prorata_master.protocol.state import events
from prorata_master.server.engine import Engine
from prorata_sim.clock import VirtualClock, VirtualLoop
from prorata_sim.network import Faults, FaultyStore, Link

_log = logging.getLogger("prorata.sim.master")

RESTART_SECONDS = 1.0
"""About what Ray takes to restart an actor."""


class _Engine(Engine):
    """Its ids are the same in every run, and it hides no bug."""

    def __init__(self, settings: Settings, store: FaultyStore, clock: VirtualClock) -> None:
        self.frozen_until = 0.0
        self._own_epoch = store.epoch
        self._incarnations: Iterator[int] = itertools.count(1)
        super().__init__(settings, pb.MasterInfo(id="", ip=0, port=0), store, clock)

    def step(self) -> None:
        if (seconds := self.frozen_until - self.clock.steady()) > 0:
            self.clock.loop.call_later(seconds, self.step)
        else:
            super().step()

    def _commit(self, writes: Writes) -> None:
        if self._own_epoch != self._store.epoch:
            raise Superseded("a later master has opened the store")
        super()._commit(writes)

    def _new_incarnation(self) -> str:
        number = next(self._incarnations)
        return str(self.info.epoch) + (f".{number}" if number > 1 else "")

    def _output(self, output: events.Output) -> None:
        if isinstance(output, events.Send) and output.can_wait:
            output = dataclasses.replace(output, can_wait=False)  # A write costs nothing here.
        super()._output(output)

    def _on_bug(self, error: Exception, event: events.Event | None = None) -> None:
        self.clock.loop.call_exception_handler({"message": "a bug", "exception": error})


class SimulatedMaster:
    def __init__(self, loop: VirtualLoop, faults: Faults, settings: Settings) -> None:
        self._loop = loop
        self._faults = faults
        self._settings = settings
        self._store = FaultyStore(faults, "master", self._dies)
        self._store.blocks = True
        self._tasks: set[asyncio.Task[None]] = set()
        self._links: dict[Link[Any, Any], Engine] = {}
        self.clock = VirtualClock(loop)
        self._start()

    @property
    def core(self) -> Master | None:
        """None while it is down."""
        return None if self._engine.stopped or self._engine.frozen_until else self._engine.core

    def crash(self, down_seconds: float = RESTART_SECONDS) -> None:
        if self.core:
            _log.info("crashed")
            self._engine.halt("the master died")
            self._loop.call_later(down_seconds, self._start)

    def fail_over(self, takeover_seconds: float, frozen_seconds: float) -> list[Link[Any, Any]]:
        """The leader freezes, a standby takes over, and the old leader wakes knowing nothing of it.

        Returns the old leader's streams, whose clients stay on them until they time out.
        """
        if not self.core:
            return []
        _log.info("frozen for %g s", frozen_seconds)
        self._engine.frozen_until = self._loop.time() + frozen_seconds
        links = [link for link, engine in self._links.items() if engine is self._engine]
        for link in links:
            link.up.stall(frozen_seconds)
            link.down.stall(frozen_seconds)
        self._loop.call_later(takeover_seconds, self._start)
        return links

    def connect(self, principal: Principal) -> Link[Any, Any]:
        """A stream for a framework, an agent or an operator's events."""
        link = Link[Any, Any](self._loop, self._faults)
        if self._engine.frozen_until:
            link.cut()
        else:
            self._spawn(self._converse(self._engine, link, principal))
        return link

    async def execute(self, principal: Principal, call: master_pb2.Call) -> master_pb2.Response:
        if self._engine.frozen_until:
            raise Unavailable("the master does not answer")
        answer = await self._engine.execute(principal, call.FromString(call.SerializeToString()))
        if self._dies("before an answer"):
            raise Unavailable("the master died")
        return answer.FromString(answer.SerializeToString())

    def _start(self) -> None:
        self._store.epoch += 1
        self._engine = _Engine(self._settings, self._store, self.clock)
        _log.info("started, with epoch %d", self._store.epoch)

    def _dies(self, point: str) -> bool:
        if self.core and self._faults.crashes("master", point):
            self.crash()
        return self._engine.stopped

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _converse(self, engine: Engine, link: Link[Any, Any], principal: Principal) -> None:
        """What the gRPC services do."""

        def receive(messages: list[Message]) -> None:
            for message in messages:
                if not own.ended.is_set():
                    engine.submit(_event(own.id, principal, message))

        async def end(error: ProrataError | None) -> None:
            if error is None:
                with contextlib.suppress(ProrataError):
                    await engine.settled()
            own.end(error)

        self._links[link] = engine
        with engine.link() as own:
            link.up.listen(receive, lambda error: self._spawn(end(error)))
            with contextlib.suppress(ProrataError):
                async for batch in own.batches():
                    if not (
                        engine.stopped or (engine is self._engine and self._dies("before a send"))
                    ):
                        link.down.send(batch)
        del self._links[link]
        link.up.ignore()
        link.down.close(Unavailable("the master died") if engine.stopped else own.error)


def _event(number: int, principal: Principal, message: Any) -> events.Event:
    if isinstance(message, agent_link_pb2.Report):
        return events.AgentReported(number, principal, message)
    if isinstance(message, master_pb2.Call):
        return events.OperatorCalled(number, principal, message)
    return events.FrameworkCalled(number, principal, message)
