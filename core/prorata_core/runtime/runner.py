"""The one loop round a pure core: step it, commit its writes, and only then let it speak."""

import asyncio
import logging
import math
from abc import ABC, abstractmethod
from collections import deque
from typing import Generic, Protocol, TypeVar

from prorata_core.errors import StorageError
from prorata_core.records import Record, RecordKey, is_row
from prorata_core.runtime.clock import Alarm, Clock
from prorata_core.store import Store

Writes = dict[RecordKey, Record | None]

_RETRY_SECONDS = 1.0
_LEAST_CLOCK_STEP_SECONDS = 0.1


class _Effects(Protocol):
    writes: Writes


E = TypeVar("E", bound=_Effects)


class Runner(ABC, Generic[E]):
    """A subclass holds the core, gives it events, and says what its effects mean.

    Effects are carried out in order, each after its writes have been committed. If they cannot be,
    the effects are carried out with `failure` set, so that a full disk holds up no kill, and the
    writes go with a later commit.
    """

    def __init__(self, store: Store, clock: Clock, log: logging.Logger) -> None:
        self.clock = clock
        self.stopped = False
        self.failure: StorageError | None = None
        """Why the last commit failed, if it did."""
        self._store = store
        self._log = log
        self._wall_clock_ahead = clock.wall_clock_ahead()
        self._alarm = Alarm(clock, self.step)
        self._step_is_due = False
        self._waiting: deque[E] = deque()
        """The effects of steps that wait for the next commit."""
        self._committing: deque[E] = deque()
        self._committer: asyncio.Task[None] | None = None
        self._writing: Writes = {}
        self._unsaved: Writes = {}
        self._retry_at = math.inf

    @abstractmethod
    def _step_core(self, now: float, steady: float) -> tuple[E, float]:
        """Returns the effects, and the seconds until the core next needs a step."""

    @abstractmethod
    def _carry_out(self, effects: E) -> None: ...

    @abstractmethod
    def _on_clock_step(self, seconds: float, now: float, steady: float) -> None:
        """The wall clock was set, so this much of its change is not time that has passed."""

    def _on_store_change(self) -> None:
        """`failure` has come or gone. The effects that the commit held up follow."""

    def _on_bug(self, error: Exception) -> None:
        raise error

    def read_clocks(self) -> tuple[float, float]:
        """The wall clock and the steady one. The core first hears of any step in the former."""
        now, steady = self.clock.now(), self.clock.steady()
        if abs(now - steady - self._wall_clock_ahead) >= _LEAST_CLOCK_STEP_SECONDS:
            ahead = self.clock.wall_clock_ahead()
            now, seconds = steady + ahead, ahead - self._wall_clock_ahead
            if abs(seconds) >= _LEAST_CLOCK_STEP_SECONDS:  # or the thread was only paused
                self._wall_clock_ahead = ahead
                self._on_clock_step(seconds, now, steady)
        return now, steady

    def step_soon(self) -> None:
        """After whatever else has arrived, so that one step and one commit serve it all."""
        if not self._step_is_due:
            self._step_is_due = True
            self.clock.loop.call_soon(self.step)

    def step(self) -> None:
        self._step_is_due = False
        if self.stopped:
            return
        try:
            self._step()
        except Exception as error:
            self._on_bug(error)

    async def stop(self) -> None:
        """Take a last step, with a last try at what is unsaved, and wait for its commit."""
        if self.failure:
            self._retry_at = -math.inf
        self.step()
        self.stopped = True
        if self._committer:
            await asyncio.wait([self._committer])
        self.halt()

    def halt(self) -> None:
        """Do nothing more, as after a crash."""
        self.stopped = True
        self._alarm.cancel()
        self._drop_effects()
        if self._committer:
            self._committer.cancel()

    def _drop_effects(self) -> None:
        """Of all steps so far. Only writes that have already gone to the store may yet count."""
        self._waiting.clear()
        self._committing.clear()

    def _records(self) -> dict[RecordKey, Record]:
        """What the store holds, once it has taken the writes that are on their way to it."""
        records = self._store.load() | self._unsaved | self._writing
        return {key: r for key, r in records.items() if r is not None and not is_row(key)}

    def _step(self) -> None:
        now, steady = self.read_clocks()
        effects, sleep_seconds = self._step_core(now, steady)
        self._alarm.ring_by(min(steady + sleep_seconds, self._retry_at))
        if not (effects.writes or self._committer or steady >= self._retry_at):
            self._carry_out(effects)
            return
        self._waiting.append(effects)
        if self._store.blocks:
            self._committer = self._committer or self.clock.loop.create_task(self._commit_groups())
        else:
            self._begin_commit()
            self._end_commit(self._try_commit())
            self._release()

    async def _commit_groups(self) -> None:
        """Steps that run during one commit share the next."""
        try:
            while self._waiting:
                if self._begin_commit():
                    self._end_commit(await asyncio.to_thread(self._try_commit))
                self._release()
        except Exception as error:
            self._writing = {}
            self._on_bug(error)
        finally:
            self._committer = None

    def _begin_commit(self) -> bool:
        """Returns whether the steps that wait call for one."""
        self._committing, self._waiting = self._waiting, deque()
        writes = {key: r for effects in self._committing for key, r in effects.writes.items()}
        if not writes and self.clock.steady() < self._retry_at:
            return False
        self._writing, self._retry_at = self._unsaved | writes, math.inf
        return True

    def _try_commit(self) -> StorageError | None:
        try:
            self._commit(self._writing)
        except StorageError as error:
            return error
        return None

    def _commit(self, writes: Writes) -> None:
        self._store.commit(writes)

    def _end_commit(self, failure: StorageError | None) -> None:
        self._unsaved, self._writing = self._writing if failure else {}, {}
        if failure:
            self._retry_at = self.clock.steady() + _RETRY_SECONDS
            self._alarm.ring_by(self._retry_at)
        earlier, self.failure = self.failure, failure
        if type(failure) is not type(earlier):
            if failure:
                self._log.error("%s; starting nothing until it can be written", failure)
            else:
                self._log.info("the store can be written again")
            self._on_store_change()

    def _release(self) -> None:
        while self._committing:
            self._carry_out(self._committing.popleft())
