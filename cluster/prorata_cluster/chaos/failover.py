"""The faults of a cluster with a standby master: of the leader's host, and of PostgreSQL."""

import asyncio
import contextlib
import signal
import time

import psutil

from prorata_cluster.chaos.injector import FaultInjector, Recovery, until
from prorata_cluster.chaos.postgres import ScratchPostgres
from prorata_cluster.scratch import ScratchCluster
from prorata_sdk import Operator

MASTERS = ("127.0.0.1", "127.0.0.2")


class FailoverInjector(FaultInjector):
    def __init__(
        self, cluster: ScratchCluster, operator: Operator, seed: int, postgres: ScratchPostgres
    ) -> None:
        super().__init__(cluster, operator, seed)
        self._postgres = postgres
        self.faults |= {
            "leader's host lost": self.lose_leader,
            "leader frozen": self.freeze_leader,
            "PostgreSQL crashed": self.crash_postgres,
        }

    async def lose_leader(self, node: str) -> Recovery:
        """As in a power cut, it closes no connection before a standby has taken over."""
        return await self._silence_leader(node, then=signal.SIGKILL)

    async def freeze_leader(self, node: str) -> Recovery:
        """It wakes under its successor, with all that was sent to it meanwhile."""
        return await self._silence_leader(node, then=signal.SIGCONT)

    async def crash_postgres(self, node: str) -> Recovery:
        """It stays down until nobody leads. Recovery is timed from its start."""
        async with self._no_task_dies((await self._agent(node)).agent_info.id.value):
            injected_at = time.time()
            try:
                await asyncio.to_thread(self._postgres.stop)
                noticed = await self._seen(injected_at, "disconnected")
            finally:
                restarted = time.time()
                await asyncio.to_thread(self._postgres.start)
            back = await self._seen(await self._seen(restarted, "connected"), "offered")
        return Recovery(noticed - injected_at, back - restarted)

    async def await_steady_state(self) -> None:
        async def has_standby() -> bool:
            return any(each.ready for each in (await self._operator.master()).master_info.standbys)

        await until(has_standby, "a standby")
        await super().await_steady_state()

    async def _silence_leader(self, node: str, then: signal.Signals) -> Recovery:
        async with self._no_task_dies((await self._agent(node)).agent_info.id.value):
            leader = psutil.Process((await self._operator.master()).master_info.process_id)
            with_queue = [leader, *leader.children()]
            injected_at = time.time()
            try:
                _send(with_queue, signal.SIGSTOP)
                noticed = await self._seen(injected_at, "disconnected")
                back = await self._seen(await self._seen(noticed, "connected"), "offered")
            finally:
                _send(with_queue, then)
        return Recovery(noticed - injected_at, back - injected_at)


def _send(processes: list[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
