"""When to measure the disk. Free space is cheap to read, so it says when a walk is worth it."""

import asyncio
import math
import time
from collections.abc import Callable

from prorata_agent.core import Agent, events
from prorata_agent.sandboxes import measuring
from prorata_agent.sandboxes.layout import Sandboxes
from prorata_agent.sandboxes.removal import Remover
from prorata_core.disk import DiskSpace

_FASTEST_WRITE_BYTES_PER_SECOND = 2 << 30
_SHORTEST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 1.0
# Walking takes a hundredth of the time or, while the disk is filling, up to a third.
_ROUTINE_REST_PER_SECOND_WALKED = 100
_URGENT_REST_PER_SECOND_WALKED = 2


class DiskWatch:
    def __init__(
        self,
        sandboxes: Sandboxes,
        core: Agent,
        remover: Remover,
        handle: Callable[[events.Event], None],
    ) -> None:
        self._sandboxes = sandboxes
        self._core = core
        self._remover = remover
        self._handle = handle
        self._measuring = asyncio.Lock()
        self._remains: dict[str, events.Remains] = {}
        self._routine_at = self._urgent_at = self._measured_at = -math.inf
        self._alarming_free_bytes = 0

    @property
    def space(self) -> DiskSpace:
        return DiskSpace.of(self._sandboxes.work_dir)

    def remove(self, sandbox: str, *, keep_output: bool) -> None:
        self._remover.remove(sandbox, keep_output=keep_output)
        if sandbox in self._remains:
            self._remains[sandbox] = self._remains[sandbox]._replace(files_bytes=0)

    async def run(self) -> None:
        while True:
            space, now = self.space, time.monotonic()
            if space.free >= space.low_mark:  # It may have recovered since it was measured.
                self._alarming_free_bytes = max(self._alarming_free_bytes, space.low_mark)
            urgent = space.free < self._alarming_free_bytes or space.is_critical
            if now >= (self._urgent_at if urgent else self._routine_at):
                await self.measure()
            seconds = abs(space.free - space.critical_mark) / _FASTEST_WRITE_BYTES_PER_SECOND
            if not self._core.has_processes:
                seconds = max(seconds, _LONGEST_PAUSE_SECONDS / 4)
            await asyncio.sleep(min(max(seconds, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS))

    async def measure(self) -> None:
        """Return once the core has a measurement that began after this call."""
        asked_at = time.monotonic()
        async with self._measuring:
            if self._measured_at < asked_at:
                # Removal can be far behind a sweep, and limits wait for it only in a shortage.
                if (space := self.space).free < space.low_mark:
                    await self._remover.catch_up()  # Or the same one would be met twice.
                await self._measure()

    async def _measure(self) -> None:
        self._measured_at = began_at = time.monotonic()
        space = self.space
        grants = self._core.disk_grants(space.total)
        running = await asyncio.to_thread(measuring.measure_running, self._sandboxes, grants)
        ended = await self._measure_ended() if space.free < space.low_mark else {}
        self._handle(events.DiskMeasured(space, running, ended))

        slack = [grants[i].limit_bytes - use.sandbox_bytes for i, use in running.items()]
        self._alarming_free_bytes = space.free - min([*slack, abs(space.free - space.low_mark)])
        now = time.monotonic()
        rest_seconds = (now - began_at) * _ROUTINE_REST_PER_SECOND_WALKED
        self._routine_at = now + max(_LONGEST_PAUSE_SECONDS, rest_seconds)
        self._urgent_at = now + (now - began_at) * _URGENT_REST_PER_SECOND_WALKED

    async def _measure_ended(self) -> dict[str, events.Remains]:
        """Each is walked once, since nothing writes to it any more."""
        names = self._core.ended_sandboxes()
        new = await asyncio.to_thread(
            measuring.measure_ended, self._sandboxes, names - self._remains.keys()
        )
        self._remains = {name: new.get(name) or self._remains[name] for name in names}
        return dict(self._remains)
