"""The agent's core on the runner, for the service and the simulator alike."""

import logging
import math
from collections.abc import Callable, Mapping

import msgpack

from prorata_agent.core import Agent, AgentConfig, effects, events
from prorata_core.logs import log_lines
from prorata_core.records import Record, RecordKey
from prorata_core.runtime import Alarm, Clock, Runner
from prorata_core.store import Store
from prorata_core.wire.agent_link_pb2 import Report

log = logging.getLogger("prorata.agent")

# It counts each `Keep`, and is stored with what was kept. So an outdated one can be told.
_KEPT: RecordKey = ("kept", "")
# A record of the log costs as much as deciding a launch, so lines that are not urgent share one.
_LOG_SECONDS = 0.05


class AgentRunner(Runner[effects.Effects]):
    """On a full disk nothing new starts, but tasks can still be killed and reported.

    The supervisor then keeps what could not be written, so that the next agent reports the same.
    """

    def __init__(
        self,
        config: AgentConfig,
        store: Store,
        records: Mapping[RecordKey, Record],
        clock: Clock,
        obey: Callable[[effects.Instruction], None],
        send: Callable[[list[Report], bool], None],
    ) -> None:
        """`send` is called after each step's instructions, even with no report.

        Its second argument is whether the reports are urgent.
        """
        super().__init__(store, clock, log)
        self.core = Agent(config, records, clock.steady(), self._wall_clock_ahead)
        self._obey = obey
        self._unlogged: list[str] = []
        self._log_alarm = Alarm(clock, self._write_log)
        self._send = send
        self._unstored_outcomes: list[effects.Forget] = []
        self._loaded: Mapping[RecordKey, Record] | None = records
        self._keeps: int = records.get(_KEPT, {}).get("count", 0)

    def handle(self, event: events.Event) -> None:
        if isinstance(event, events.SupervisorMet) and self._loaded is not None:
            if event.kept:
                self._take_back(self._loaded, event.kept)
            self._loaded = None
        self.core.handle(event, self.read_clocks()[1])
        self.step_soon()

    def _keep_unsaved(self) -> None:
        self._keeps += 1
        self._unsaved[_KEPT] = {"count": self._keeps}
        self._obey(effects.Keep(msgpack.packb([(*key, r) for key, r in self._unsaved.items()])))

    def _take_back(self, loaded: Mapping[RecordKey, Record], kept: bytes) -> None:
        writes = {(kind, name): record for kind, name, record in msgpack.unpackb(kept)}
        if writes[_KEPT]["count"] > self._keeps:
            self._keeps, self._unsaved = writes[_KEPT]["count"], writes
            self._retry_at = self.clock.steady()
            self.core.restore({k: r for k, r in {**loaded, **writes}.items() if r is not None})

    def _step_core(self, now: float, steady: float) -> tuple[effects.Effects, float]:
        done, wake = self.core.step(steady), self.core.next_wake()
        return done, math.inf if wake is None else wake - steady

    def _carry_out(self, done: effects.Effects) -> None:
        if self.failure and done.writes:
            self._keep_unsaved()
        for instruction in done.instructions:
            match instruction:
                case effects.Start(launch_id) if self.failure:
                    error = str(self.failure)
                    self.handle(events.ProcessEnded(launch_id, None, error=error, node_fault=True))
                case effects.Forget(launch_id) if self.failure:
                    self._obey(effects.Signal(launch_id, force=True))
                    self._unstored_outcomes.append(instruction)
                case _:
                    self._obey(instruction)
        for report in done.reports:
            self._read_clock_into(report)
        self._send(done.reports, done.urgent)
        self._unlogged += done.log
        if done.urgent:
            self._write_log()
        elif done.log:
            self._log_alarm.ring_by(self.clock.steady() + _LOG_SECONDS)

    def halt(self) -> None:
        self._write_log()
        super().halt()

    def _write_log(self) -> None:
        self._log_alarm.cancel()
        lines, self._unlogged = self._unlogged, []
        log_lines(self._log, lines)

    def _read_clock_into(self, report: Report) -> None:
        kind = report.WhichOneof("report")
        if kind in ("register", "clock"):
            clock = report.register.clock if kind == "register" else report.clock
            clock.seconds = self.clock.since_boot()

    def _on_clock_step(self, seconds: float, now: float, steady: float) -> None:
        self.core.handle(events.WallClockSet(now - steady), steady)

    def _on_store_change(self) -> None:
        while self._unstored_outcomes and not self.failure:
            self._obey(self._unstored_outcomes.pop())
