"""The agent's core on the runner, for the service and the simulator alike."""

import logging
import math
from collections.abc import Callable, Mapping

from prorata_agent.core import Agent, AgentConfig, effects, events
from prorata_core.logs import log_lines
from prorata_core.records import Record, RecordKey
from prorata_core.runtime import Clock, Runner
from prorata_core.store import Store
from prorata_core.wire.agent_link_pb2 import Report

log = logging.getLogger("prorata.agent")


class AgentRunner(Runner[effects.Effects]):
    """On a full disk nothing new starts, but tasks can still be killed and reported."""

    def __init__(
        self,
        config: AgentConfig,
        store: Store,
        records: Mapping[RecordKey, Record],
        clock: Clock,
        obey: Callable[[effects.Instruction], None],
        send: Callable[[list[Report]], None],
    ) -> None:
        """`send` is called after each step's instructions, even with no report."""
        super().__init__(store, clock, log)
        self.core = Agent(config, records, clock.steady(), self._wall_clock_ahead)
        self._obey = obey
        self._send = send
        self._unstored_outcomes: list[effects.Forget] = []

    def handle(self, event: events.Event) -> None:
        self.core.handle(event, self.read_clocks()[1])
        self.step_soon()

    def _step_core(self, now: float, steady: float) -> tuple[effects.Effects, float]:
        done, wake = self.core.step(steady), self.core.next_wake()
        return done, math.inf if wake is None else wake - steady

    def _carry_out(self, done: effects.Effects) -> None:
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
        self._send(done.reports)
        log_lines(self._log, done.log)

    def _on_clock_step(self, seconds: float, now: float, steady: float) -> None:
        self.core.handle(events.WallClockSet(now - steady), steady)

    def _on_store_change(self) -> None:
        while self._unstored_outcomes and not self.failure:
            self._obey(self._unstored_outcomes.pop())
