"""The production master core, in a shell of simulated streams and storage."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from google.protobuf.message import Message

from prorata_core.access import Principal
from prorata_core.errors import ProrataError, Unavailable
from prorata_core.settings import Settings
from prorata_core.store import MemoryStore
from prorata_core.wire import agent_link_pb2, master_pb2
from prorata_core.wire import common_pb2 as pb
from prorata_master.protocol import Master, master_id
from prorata_master.protocol.state import events
from prorata_sim.clock import Alarm, VirtualLoop
from prorata_sim.network import Faults, Link

_log = logging.getLogger("prorata.sim.master")

_STORE_ID = "sim"

RESTART_SECONDS = 1.0
"""About what Ray takes to restart an actor."""


class SimulatedMaster:
    def __init__(self, loop: VirtualLoop, faults: Faults, settings: Settings) -> None:
        self.core: Master | None = None
        """None while it is down."""
        self._loop = loop
        self._faults = faults
        self._settings = settings
        self._disk = MemoryStore()
        self._epoch = 0
        self._numbers = itertools.count(1)
        self._links: dict[int, Link[Any, Any]] = {}
        self._requests: dict[int, asyncio.Future[master_pb2.Response]] = {}
        self._alarm = Alarm(loop, self._step)
        self._start()

    def crash(self, down_seconds: float = RESTART_SECONDS) -> None:
        if self.core is None:
            return
        _log.info("crashed")
        self.core = None
        self._alarm.set(None)
        for link in self._links.values():
            link.up.ignore()
            link.cut()
        for request in self._requests.values():
            if not request.done():
                request.set_exception(Unavailable("the master died"))
        self._links, self._requests = {}, {}
        self._loop.call_later(down_seconds, self._start)

    def connect(self, principal: Principal) -> Link[Any, Any]:
        """A stream for a framework, an agent or an operator's events."""
        link = Link[Any, Any](self._loop, self._faults)
        if self.core is None:
            link.cut()
            return link
        number = next(self._numbers)
        self._links[number] = link

        def receive(messages: list[Message]) -> None:
            self._handle(_event(number, principal, message) for message in messages)

        def ended(error: ProrataError | None) -> None:
            self._links.pop(number).down.close(error)
            self._handle([events.LinkClosed(number)])

        link.up.listen(receive, ended)
        return link

    async def execute(self, principal: Principal, call: master_pb2.Call) -> master_pb2.Response:
        if self.core is None:
            raise Unavailable("the master is down")
        number = next(self._numbers)
        self._requests[number] = self._loop.create_future()
        answer = self._requests[number]
        copy = master_pb2.Call.FromString(call.SerializeToString())
        self._handle([events.OperatorCalled(number, principal, copy)])
        return await answer

    def _start(self) -> None:
        self._epoch += 1
        info = pb.MasterInfo(
            id=master_id(_STORE_ID, str(self._epoch)), ip=0, port=0, epoch=self._epoch
        )
        self.core = Master(self._settings, info, _STORE_ID, self._disk.load(), self._loop.now)
        _log.info("started, with epoch %d", self._epoch)
        self._step()

    def _handle(self, happened: Iterable[events.Event]) -> None:
        assert self.core
        for event in happened:
            self.core.handle(event, self._loop.now)
        self._step()

    def _step(self) -> None:
        assert self.core
        effects = self.core.step(self._loop.now)
        for line in effects.log:
            _log.info("%s", line)
        if self._dies("before the commit"):
            return
        self._disk.commit(effects.writes)
        if self._dies("after the commit"):
            return
        for send in self._sends(effects.outputs):
            send()
            if self._dies("between two sends"):
                return
        self._alarm.set(self.core.next_wake())

    def _dies(self, point: str) -> bool:
        if self._faults.crashes("master", point):
            self.crash()
        return self.core is None

    def _sends(self, outputs: list[events.Output]) -> list[Callable[[], None]]:
        """One for each stream or request, since a real shell writes to each in its own time."""
        by_peer: dict[int, list[events.Output]] = {}
        for output in outputs:
            peer = output.request if isinstance(output, events.Reply) else output.link
            by_peer.setdefault(peer, []).append(output)
        return [partial(self._send, peer, own) for peer, own in by_peer.items()]

    def _send(self, peer: int, outputs: list[events.Output]) -> None:
        if link := self._links.get(peer):
            link.down.send([o.message for o in outputs if isinstance(o, events.Send)])
        for output in outputs:
            if isinstance(output, events.Close):
                self._close(peer, output.error)
            elif isinstance(output, events.Reply):
                self._reply(peer, output.outcome)

    def _close(self, number: int, error: ProrataError | None) -> None:
        if link := self._links.pop(number, None):
            link.up.ignore()
            link.down.close(error)

    def _reply(self, number: int, outcome: master_pb2.Response | ProrataError) -> None:
        request = self._requests.pop(number, None)
        if request is None or request.done():
            if isinstance(outcome, ProrataError):
                self._close(number, outcome)
        elif isinstance(outcome, ProrataError):
            request.set_exception(outcome)
        else:
            request.set_result(master_pb2.Response.FromString(outcome.SerializeToString()))


def _event(number: int, principal: Principal, message: Any) -> events.Event:
    if isinstance(message, agent_link_pb2.Report):
        return events.AgentReported(number, principal, message)
    if isinstance(message, master_pb2.Call):
        return events.OperatorCalled(number, principal, message)
    return events.FrameworkCalled(number, principal, message)
