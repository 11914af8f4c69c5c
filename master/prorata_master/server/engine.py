"""The pure master on the runner, with its links and the calls that await an answer."""

import asyncio
import logging
import math
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, TypeVar

from prorata_core import garbage, limits
from prorata_core.access import ADMIN, OPEN, Keyring, Principal
from prorata_core.errors import OverLimit, ProrataError, Unavailable
from prorata_core.logs import log_lines
from prorata_core.parts import Parts
from prorata_core.pieces import Pieces, take_turn
from prorata_core.records import RecordKey
from prorata_core.rpc import Outbox
from prorata_core.runtime import Alarm, Clock, Runner, Writes
from prorata_core.runtime.audit_log import expire_audit_log, read_audit_log
from prorata_core.settings import Settings
from prorata_core.store import FencedStore, Superseded
from prorata_core.store.term import Term
from prorata_core.wire import agent_link_pb2, master_pb2, scheduler_pb2
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.accounting_pb2 import Page, Query
from prorata_master.protocol import Master, master_id
from prorata_master.protocol.state.events import (
    AgentReported,
    ClockStepped,
    Close,
    Effects,
    Event,
    FrameworkCalled,
    LinkClosed,
    OperatorCalled,
    Output,
    Reply,
    Revoke,
    Send,
    StoreChanged,
)
from prorata_master.protocol.state.long_calls import CallFailed
from prorata_master.server.backoff import CrashBackoff, source_of
from prorata_master.server.pacing import Cadence

log = logging.getLogger("prorata.master")

T = TypeVar("T")

_RESTART_PAUSE_SECONDS = 1.0
_WARY_SECONDS = 3600.0
# It is a real sleep, since gRPC's own thread needs the interpreter to serve the others.
_BETWEEN_TURNS_SECONDS = 0.001
_DEPOSED = "this master no longer leads"
_PROBE: RecordKey = ("probe", "")


class Link:
    """One stream to a framework, an agent or a watcher, on any transport."""

    def __init__(self, link_id: int, leads: Callable[[], bool]) -> None:
        self.id = link_id
        self._leads = leads
        self.ended = asyncio.Event()
        self.on_end: Callable[[], None] | None = None
        """It costs less than a task that waits for `ended`, of which each agent would have one."""
        self.error: ProrataError | None = None
        self.outbox: Outbox[Any] = Outbox()

    async def batches(self) -> AsyncIterator[list[Any]]:
        """What the master sends, until the link ends. Raises the reason, if there is one."""
        async for batch in self.outbox.batches():
            # A master that was frozen wakes with messages that it may no longer send.
            if not self._leads():
                raise Unavailable(_DEPOSED)
            yield batch
        if self.error:
            raise self.error

    def end(self, error: ProrataError | None = None, *, discard: bool = False) -> None:
        if not self.ended.is_set():
            self.error = error
            self.outbox.close(discard=discard)
            self.ended.set()
            if self.on_end:
                self.on_end()


class Engine(Runner[Effects]):
    """Whatever goes wrong, the cure is the same as for a crash: start again from the store."""

    _store: FencedStore

    def __init__(
        self,
        settings: Settings,
        info: pb.MasterInfo,
        store: FencedStore,
        clock: Clock,
        term: Term | None = None,
        keyring: Keyring = OPEN,
    ) -> None:
        """With a `term`, it writes and says nothing once that has ended."""
        super().__init__(store, clock, log)
        self._leads = term.holds if term else lambda: True
        self.settings = settings
        self.info = info
        self.keyring = keyring
        self.cadence = Cadence()
        self._numbers = count(1)
        self._links: dict[int, Link] = {}
        self._callers: dict[Link, Principal] = {}
        self._streams = Parts("open streams and calls", "close some")
        self._requests: dict[int, asyncio.Future[master_pb2.Response]] = {}
        self._store_warning: str | None = None
        self._chores: list[asyncio.Task[None]] = []
        self._usage_turn = asyncio.Lock()
        self._backoff = CrashBackoff()
        self._wary_until = -math.inf
        self._step_has_failed = False
        self._next_load = Alarm(clock, self._load_again)
        self._load(self.clock.now())
        self.step_soon()

    @contextmanager
    def link(self, caller: Principal | None = None) -> Iterator[Link]:
        """The link ends if the token of its `caller` is revoked."""
        if caller and not caller.agent:
            self._streams.check(caller.name, 1, limits.STREAMS)
        link = Link(next(self._numbers), self._leads)
        self._links[link.id] = link
        if caller and not caller.agent:
            self._callers[link] = caller
            self._streams.add(caller.name, 1)
        if self.stopped:
            link.end(Unavailable("the master is stopping"))
        try:
            yield link
        finally:
            if counted := self._callers.pop(link, None):
                self._streams.add(counted.name, -1)
            self.drop(link)

    def drop(self, link: Link, error: ProrataError | None = None) -> None:
        link.end(error, discard=True)
        self._links.pop(link.id, None)
        self.submit(LinkClosed(link.id))

    def authenticate(self, token: str) -> Principal:
        return self.core.authenticate(token)

    def order(self, agent_id: str, order: agent_link_pb2.Order) -> bool:
        """For an order that changes no state. Returns whether the agent is there to be sent it."""
        agent = self.core.state.agents.get(agent_id)
        if agent is None or agent.link is None:
            return False
        self._output(Send(agent.link, order, False))
        return True

    def submit(self, event: Event) -> None:
        if self.stopped:
            return
        try:
            now, steady = self.read_clocks()
            if steady < self._wary_until:
                self._handle_warily(event, now, steady)
            else:
                self.core.handle(event, now)
        except Exception as error:
            self._on_bug(error, event)
        self.step_soon()

    def step_soon(self) -> None:
        if self.cadence.next_step_at > self.clock.steady():
            self._alarm.ring_by(self.cadence.next_step_at)
        else:
            super().step_soon()

    async def execute(self, principal: Principal, call: master_pb2.Call) -> master_pb2.Response:
        """An operator's call. Raises the refusal."""
        with self._request() as (request, answer):
            self.submit(OperatorCalled(request, principal, call))
            response = await answer
        if call.type == master_pb2.Call.GET_AUDIT:
            response.get_audit.CopyFrom(await read_audit_log(self._store, call.get_audit))
        elif call.type == master_pb2.Call.GET_USAGE:
            response.get_usage.CopyFrom(await self._read_usage(principal, call.get_usage))
        return response

    async def call(self, link: Link, principal: Principal, call: scheduler_pb2.Call) -> None:
        """A framework's call, for a transport that answers each one. Raises the refusal."""
        await self.request(lambda request: FrameworkCalled(link.id, principal, call, request))

    async def request(self, event_for: Callable[[int], Event]) -> None:
        """Submit the event that is made of a request's number. Raises the refusal."""
        with self._request() as (request, answer):
            self.submit(event_for(request))
            await answer

    async def settled(self) -> None:
        """Return when the effects of every event so far have been carried out."""
        await self.execute(ADMIN, master_pb2.Call(type=master_pb2.Call.GET_HEALTH))

    async def in_turns(self, work: Pieces[T]) -> T:
        """Do long work that only reads, and let the master answer others between its turns."""
        results: list[T] = []

        def whole() -> Pieces[None]:
            results.append((yield from work))

        pieces = whole()
        while not take_turn(pieces, self.clock.turn):
            await asyncio.sleep(_BETWEEN_TURNS_SECONDS)
        return results[0]

    def every(self, seconds: float, chore: Callable[[], Awaitable[None]]) -> None:
        """Do something now and then, until the engine stops."""

        async def repeat() -> None:
            while True:
                with suppress(ProrataError):
                    await chore()
                await asyncio.sleep(seconds)

        self._chores.append(asyncio.create_task(repeat()))

    async def expire_audit_log(self) -> None:
        await expire_audit_log(self._store, self.clock.now())

    async def tend_store(self) -> None:
        warning = await asyncio.to_thread(self._store.tend)
        if warning != self._store_warning:
            log.warning("%s", warning or "the store is well again")
            self._store_warning = warning
            self.submit(self._store_news())

    def validate(self) -> None:
        self.core.validate()

    def halt(self, why: str = "the master is stopping") -> None:
        """Links end with no word to the master, so that a restart finds every framework again."""
        super().halt()
        self._next_load.cancel()
        for chore in self._chores:
            chore.cancel()
        self._end_everything(Unavailable(why))

    @contextmanager
    def _request(self) -> Iterator[tuple[int, asyncio.Future[master_pb2.Response]]]:
        if self.stopped:
            raise Unavailable("the master is stopping")
        request = next(self._numbers)
        self._requests[request] = self.clock.loop.create_future()
        try:
            yield request, self._requests[request]
        finally:
            if self._requests.pop(request).cancelled():
                self.submit(LinkClosed(request))

    async def _read_usage(self, principal: Principal, query: Query) -> Page:
        """One page is read at a time, since commits need threads of the same pool."""
        async with self._usage_turn:
            reader = self.core.usage_reader(principal, query)
            await self.settled()
            return await asyncio.to_thread(reader.page, self._store.rows)

    def _load(self, now: float) -> None:
        self.info.epoch = self._store.epoch
        self.info.id = master_id(self._store.store_id, self._new_incarnation())
        records = self._records()
        try:
            self.core = Master(
                self.settings, self.info, self._store.store_id, records, now, self.keyring
            )
        except Exception as error:
            log.exception("the store's records do not fit together")
            raise self._store.damaged(f"its records do not fit together: {error!r}") from None
        self.core.handle(self._store_news(), now)

    def _new_incarnation(self) -> str:
        return secrets.token_hex(3)

    def _store_news(self) -> StoreChanged:
        return StoreChanged(str(self.failure) if self.failure else None, self._store_warning)

    def _step_core(self, now: float, steady: float) -> tuple[Effects, float]:
        effects, wake = self.core.step(now, self.clock.turn), self.core.next_wake() or math.inf
        self.cadence.count_step(steady)
        # Timers share steps as messages do. Long work goes on at once.
        seconds = max(wake - now, self.cadence.next_step_at - steady) if wake > now else 0.0
        return effects, min(seconds, self.clock.poll_seconds)

    def _commit(self, writes: Writes) -> None:
        if not self._leads():
            raise Superseded(_DEPOSED)
        super()._commit(writes)

    def _carry_out(self, effects: Effects) -> None:
        if not self._leads():
            self.halt(_DEPOSED)
            return
        log_lines(log, effects.log)
        for output in effects.outputs:
            self._output(output)

    def _output(self, output: Output) -> None:
        match output:
            case Send(link_id, message, can_wait):
                if link := self._links.get(link_id):
                    link.outbox.put(message, can_wait=can_wait)
                    if link.outbox.pending_bytes > limits.BACKLOG_BYTES:
                        self.drop(link, OverLimit("cut off for not reading what the master sends"))
            case Close(link_id, error):
                if link := self._links.pop(link_id, None):
                    link.end(error)
            case Revoke():
                for link, caller in self._callers.items():
                    if output.covers(link.id, caller):
                        self.drop(link, output.error)
            case Reply(request, outcome):
                answer = self._requests.get(request)
                if answer is None or answer.done():
                    return
                if isinstance(outcome, ProrataError):
                    answer.set_exception(outcome)
                else:
                    answer.set_result(outcome)

    # When something goes wrong

    def _on_clock_step(self, seconds: float, now: float, steady: float) -> None:
        self.core.handle(ClockStepped(seconds), now)

    def _on_store_change(self) -> None:
        """While it cannot be written, the core refuses whatever an answer would depend on."""
        if isinstance(self.failure, Superseded):
            self.halt("this master has been replaced by a later one")
        elif self.failure:
            # The failed writes are refused, so it takes another to find out when the store is well.
            self._unsaved = {_PROBE: {"at": self.clock.now()}}
            self._start_again(self.failure)
        else:
            self.submit(self._store_news())

    def _on_bug(self, error: Exception, event: Event | None = None) -> None:
        if isinstance(error, CallFailed):
            event = error.event
        log.error("failed on a %s", type(event).__name__ if event else "step", exc_info=error)
        steady = self.clock.steady()
        self._wary_until = steady + _WARY_SECONDS
        self._step_has_failed |= event is None
        if event and (source := source_of(event, self.core.state)):
            self._backoff.blame(source, steady)
            # Whoever waits for its answer is told why. All others are told to try again.
            refusal = self._backoff.refusal(source, steady)
            if refusal and isinstance(event, FrameworkCalled | OperatorCalled) and event.request:
                self._output(Reply(event.request, refusal))
        self._start_again(Unavailable("the master is restarting after an internal error"))

    def _handle_warily(self, event: Event, now: float, steady: float) -> None:
        """For a while after a bug, so that no call can make the master start again and again."""
        if refusal := self._backoff.refusal(source_of(event, self.core.state), steady):
            self.core.refuse(event, refusal)
        else:
            self.core.handle(event, now)
            # A step of its own ties a bug in that step to the call. An agent is not blamed for one:
            # its resources only bring out what another asked for, and its tasks are at stake.
            if self._step_has_failed and not isinstance(event, AgentReported):
                self._step()

    def _start_again(self, error: ProrataError) -> None:
        """Forget all that is not in the store. Nobody has been told of it."""
        self._drop_effects()
        self._end_everything(error)
        if not self.stopped:
            self._load_again()

    def _load_again(self) -> None:
        """It serves nobody for as long as the store cannot be read."""
        now, steady = self.read_clocks()
        try:
            self._load(now)
        except ProrataError as error:
            log.error("%s", error)
            self.stopped = True
            self._next_load.ring_by(steady + _RESTART_PAUSE_SECONDS)
        else:
            garbage.sweep()  # Or each start would leave a whole core behind.
            self.stopped = False
            self._alarm.ring_by(steady + _RESTART_PAUSE_SECONDS)

    def _end_everything(self, error: ProrataError) -> None:
        while self._links:
            self._links.popitem()[1].end(Unavailable(str(error)), discard=True)
        for answer in self._requests.values():
            if not answer.done():
                answer.set_exception(error)
