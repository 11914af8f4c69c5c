"""Runs the pure master under asyncio: steps it, commits its writes, and only then lets it speak."""

import asyncio
import logging
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

from prorata_core import limits
from prorata_core.access import ADMIN, Principal
from prorata_core.errors import OverLimit, ProrataError, StorageError, Unavailable
from prorata_core.logs import log_lines
from prorata_core.records import Record, RecordKey
from prorata_core.rpc import Outbox
from prorata_core.settings import Settings
from prorata_core.store import RecordStore, Superseded
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire import master_pb2, scheduler_pb2
from prorata_master.protocol import Master, master_id
from prorata_master.protocol.state.events import (
    ClockStepped,
    Close,
    Effects,
    Event,
    FrameworkCalled,
    LinkClosed,
    OperatorCalled,
    Output,
    Reply,
    Send,
    StoreChanged,
)

log = logging.getLogger("prorata.master")

_STORE_RETRY_SECONDS = 1.0
_TEND_SECONDS = 0.5
_LONGEST_SLEEP_SECONDS = 1.0  # so that a jump of the wall clock is noticed
_LEAST_CLOCK_STEP_SECONDS = 0.1
_PROBE: RecordKey = ("probe", "")


class Link:
    """One stream to a framework, an agent or a watcher, on any transport."""

    def __init__(self, link_id: int) -> None:
        self.id = link_id
        self.ended = asyncio.Event()
        self.error: ProrataError | None = None
        self.outbox: Outbox[Any] = Outbox()

    async def batches(self) -> AsyncIterator[list[Any]]:
        """What the master sends, until the link ends. Raises the reason, if there is one."""
        async for batch in self.outbox.batches():
            yield batch
        if self.error:
            raise self.error

    def end(self, error: ProrataError | None = None, *, discard: bool = False) -> None:
        if not self.ended.is_set():
            self.error = error
            self.outbox.close(discard=discard)
            self.ended.set()


class Engine:
    """Whatever goes wrong, the cure is the same as for a crash: start again from the store."""

    def __init__(self, settings: Settings, info: pb.MasterInfo, store: RecordStore) -> None:
        self.settings = settings
        self.info = info
        self._store = store
        self._numbers = count(1)
        self._links: dict[int, Link] = {}
        self._requests: dict[int, asyncio.Future[master_pb2.Response]] = {}
        self._uncommitted: deque[Effects] = deque()
        self._unsaved: dict[RecordKey, Record | None] = {}
        self._store_failure: str | None = None
        self._store_warning: str | None = None
        self._committer: asyncio.Task[None] | None = None
        self._chores: list[asyncio.Task[None]] = []
        self._step_is_due = False
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_due = 0.0
        self._stopped = False
        self._master = self._load()
        self._step_soon()
        self.every(_TEND_SECONDS, self._tend_store)

    @contextmanager
    def link(self) -> Iterator[Link]:
        link = Link(next(self._numbers))
        self._links[link.id] = link
        if self._stopped:
            link.end(Unavailable("the master is stopping"))
        try:
            yield link
        finally:
            self.drop(link)

    def drop(self, link: Link, error: ProrataError | None = None) -> None:
        link.end(error, discard=True)
        self._links.pop(link.id, None)
        self.submit(LinkClosed(link.id))

    def submit(self, event: Event) -> None:
        if self._stopped:
            return
        try:
            self._master.handle(event, self._now())
        except Exception:
            log.exception("failed on a %s", type(event).__name__)
            self._recover_from_bug(event)
        self._step_soon()

    async def execute(self, principal: Principal, call: master_pb2.Call) -> master_pb2.Response:
        """An operator's call. Raises the refusal."""
        with self._request() as (request, answer):
            self.submit(OperatorCalled(request, principal, call))
            return await answer

    async def call(self, link: Link, principal: Principal, call: scheduler_pb2.Call) -> None:
        """A framework's call, for a transport that answers each one. Raises the refusal."""
        with self._request() as (request, answer):
            self.submit(FrameworkCalled(link.id, principal, call, request))
            await answer

    async def settled(self) -> None:
        """Return when the effects of every event so far have been carried out."""
        await self.execute(ADMIN, master_pb2.Call(type=master_pb2.Call.GET_HEALTH))

    def every(self, seconds: float, chore: Callable[[], Awaitable[None]]) -> None:
        """Do something now and then, until the engine stops."""

        async def repeat() -> None:
            while True:
                with suppress(ProrataError):
                    await chore()
                await asyncio.sleep(seconds)

        self._chores.append(asyncio.create_task(repeat()))

    def jobs_address(self) -> str | None:
        return self._master.jobs_address()

    def validate(self) -> None:
        self._master.validate()

    async def stop(self) -> None:
        """Links end with no word to the master, so that a restart finds every framework again."""
        self._stopped = True
        if self._alarm:
            self._alarm.cancel()
        for chore in self._chores:
            chore.cancel()
        if self._committer:
            await self._committer
        self._end_everything(Unavailable("the master is stopping"))

    @contextmanager
    def _request(self) -> Iterator[tuple[int, asyncio.Future[master_pb2.Response]]]:
        if self._stopped:
            raise Unavailable("the master is stopping")
        request = next(self._numbers)
        self._requests[request] = asyncio.get_running_loop().create_future()
        try:
            yield request, self._requests[request]
        finally:
            del self._requests[request]

    def _load(self) -> Master:
        self.info.epoch = self._store.epoch
        self.info.id = master_id(self._store.store_id, secrets.token_hex(3))
        stored = self._store.load() | self._unsaved
        records = {key: record for key, record in stored.items() if record is not None}
        now, self._clock_offset = _read_clocks()
        try:
            master = Master(self.settings, self.info, self._store.store_id, records, now)
        except Exception as error:
            log.exception("the store's records do not fit together")
            raise self._store.damaged(f"its records do not fit together: {error!r}") from None
        master.handle(StoreChanged(self._store_failure, self._store_warning), now)
        return master

    def _now(self) -> float:
        """The wall clock. The master first hears of any step in it, which no timeout counts."""
        now, offset = _read_clocks()
        if abs(step := offset - self._clock_offset) >= _LEAST_CLOCK_STEP_SECONDS:
            self._clock_offset = offset
            self._master.handle(ClockStepped(step), now)
        return now

    def _step_soon(self) -> None:
        """After whatever else has arrived, so that one step and one commit serve it all."""
        if not self._step_is_due:
            self._step_is_due = True
            asyncio.get_running_loop().call_soon(self._step)

    def _step(self) -> None:
        self._step_is_due = False
        if self._stopped:
            return
        try:
            effects = self._master.step(self._now())
            self._set_alarm(self._master.next_wake())
        except Exception:
            log.exception("failed in a step")
            self._start_again(Unavailable("the master is restarting after an internal error"))
            return
        if self._store_failure:
            # The core refuses whatever an answer would depend on. The rest can be saved late.
            self._unsaved |= effects.writes
            self._carry_out(effects)
        elif effects.writes or self._committer:
            self._uncommitted.append(effects)
            self._committer = self._committer or asyncio.create_task(self._commit())
        else:
            self._carry_out(effects)

    def _set_alarm(self, wake: float | None) -> None:
        loop = asyncio.get_running_loop()
        delay = _LONGEST_SLEEP_SECONDS if wake is None else wake - time.time()
        due = loop.time() + min(max(delay, 0.001), _LONGEST_SLEEP_SECONDS)
        if self._alarm is None or due < self._alarm_due - 0.001:
            if self._alarm:
                self._alarm.cancel()
            self._alarm, self._alarm_due = loop.call_at(due, self._ring), due

    def _ring(self) -> None:
        self._alarm = None
        self._step_soon()

    async def _commit(self) -> None:
        """Group commit: steps that run during one write share the next."""
        try:
            while self._uncommitted:
                group, self._uncommitted = self._uncommitted, deque()
                master = self._master
                if writes := {key: r for effects in group for key, r in effects.writes.items()}:
                    await asyncio.to_thread(self._store.commit, writes)
                while group and master is self._master:
                    self._carry_out(group.popleft())
        except Superseded as error:
            self._step_down(error)
        except StorageError as error:
            log.error("%s", error)
            self._store_failure = str(error)
            self._start_again(error)
            await self._save_when_possible()
        finally:
            self._committer = None

    async def _save_when_possible(self) -> None:
        while self._store_failure and not self._stopped:
            await asyncio.sleep(_STORE_RETRY_SECONDS)
            try:
                self._store.commit(self._unsaved | {_PROBE: {"at": time.time()}})
            except Superseded as error:
                self._step_down(error)
            except StorageError:
                continue
            else:
                log.info("the store can be written again")
                self._unsaved, self._store_failure = {}, None
                self.submit(StoreChanged(None, self._store_warning))

    async def _tend_store(self) -> None:
        warning = await asyncio.to_thread(self._store.tend)
        if warning != self._store_warning:
            log.warning("%s", warning or "the store has its reserve again")
            self._store_warning = warning
            self.submit(StoreChanged(self._store_failure, warning))

    def _carry_out(self, effects: Effects) -> None:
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
            case Reply(request, outcome):
                answer = self._requests.get(request)
                if answer is None or answer.done():
                    return
                if isinstance(outcome, ProrataError):
                    answer.set_exception(outcome)
                else:
                    answer.set_result(outcome)

    def _recover_from_bug(self, event: Event) -> None:
        """Everyone else carries on undisturbed, if the state is still sound."""
        try:
            self._master.validate()
            self._master.refuse(event, ProrataError("internal error; the master's log has details"))
        except Exception:
            log.exception("the state is no longer sound")
            self._start_again(ProrataError("internal error; the master's log has details"))

    def _start_again(self, error: ProrataError) -> None:
        """Forget all that is not in the store. Nobody has been told of it."""
        self._uncommitted.clear()
        self._end_everything(error)
        self._master = self._load()
        self._set_alarm(None)

    def _step_down(self, error: Superseded) -> None:
        log.error("%s", error)
        self._stopped = True
        self._end_everything(Unavailable("this master has been replaced by a later one"))

    def _end_everything(self, error: ProrataError) -> None:
        while self._links:
            self._links.popitem()[1].end(Unavailable(str(error)), discard=True)
        for answer in self._requests.values():
            if not answer.done():
                answer.set_exception(error)


def _read_clocks() -> tuple[float, float]:
    """The wall clock, and how far it is ahead of the monotonic one."""
    while True:
        before, now, after = time.monotonic(), time.time(), time.monotonic()
        # A thread that is paused between two readings would take the pause for a step.
        if after - before < _LEAST_CLOCK_STEP_SECONDS / 10:
            return now, now - after
