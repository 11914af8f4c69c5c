"""A job queue that can die at any moment, with its users' calls under way."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial

from prorata_core.errors import Unavailable
from prorata_core.runtime import Runner
from tests.simulated_queue import SimulatedQueue


class MortalQueue(SimulatedQueue):
    up = False

    async def start(self) -> None:
        await super().start()
        self.storage._on_bug = partial(Runner._on_bug, self.storage)  # Raise it, and do not log it.
        self.up, self._work = True, [asyncio.create_task(self._tend_store())]

    def crash(self) -> None:
        self.up = False
        self.cluster.crash_framework(self.scheduler)
        self.storage.halt()
        # It may have died in a handler, whose code runs on until it next waits.
        self.scheduler.on_error = lambda error: asyncio.sleep(0)
        for task in self._work:
            task.cancel()

    async def ask(self, call: Callable[[], Coroutine]):
        """Make a call that raises `Unavailable` if the queue is down, or dies meanwhile."""
        if self.up:
            self._work.append(task := asyncio.create_task(call()))
            await asyncio.wait([task])
            if not task.cancelled():
                return task.result()
        raise Unavailable("the job queue is down")

    async def submit_once(self, spec, key: str):
        return self.queue.submitted("admin", key) or await self.submit(spec, key=key)

    async def kill(self, job_id: str) -> None:
        """As the service does, but this raises if the kill could not be stored."""
        self.queue.kill(self.queue.jobs[job_id], "admin", self.cluster.now)
        self.scheduler.pass_on_orders()
        await self.storage.save()

    async def _tend_store(self) -> None:
        while True:
            await asyncio.sleep(1)
            self.scheduler.report_problem(await self.storage.tend())
