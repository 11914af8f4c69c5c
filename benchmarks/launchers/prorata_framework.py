"""A framework of prorata's SDK, on a cluster that `prorata up` starts with default settings.

Like the clients of Ray and HyperQueue, it stays connected from one run to the next.
"""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from benchmarks.launchers import PROGRAM, Run
from benchmarks.launchers.prorata_run import cluster_for
from prorata_cluster.scratch import ScratchCluster
from prorata_sdk import Demand, Driver, Framework, Offer, Task, Update


class _Sweeps(Framework):
    async def sweep(self, count: int) -> None:
        self._left, self._done = count, asyncio.get_running_loop().create_future()
        self._declare()
        await self._done

    async def on_offers(self, offers: Sequence[Offer]) -> None:
        for offer in offers:
            while offer.room:
                offer.launch(Task([PROGRAM]))

    async def on_update(self, update: Update) -> None:
        if update.returned:
            self._declare()
        elif update.succeeded:
            self._left -= 1
            if not self._left:
                self._done.set_result(None)
        elif update.ended and not self._done.done():
            self._done.set_exception(RuntimeError(update.message))

    def _declare(self) -> None:
        count = self._left - len(self.driver.tasks)
        self.driver.declare(Demand("cpus:1;mem:32", count, prefetch=True))


def missing() -> str:
    return ""


@contextmanager
def connected_to(cluster: ScratchCluster) -> Iterator[Run]:
    framework = _Sweeps()
    driver = Driver(framework, cluster.endpoint())
    with asyncio.Runner() as runner:
        driving = runner.get_loop().create_task(driver.run())
        yield lambda count: runner.run(framework.sweep(count))
        driver.teardown()
        runner.get_loop().run_until_complete(driving)


@contextmanager
def started(at_once: int) -> Iterator[Run]:
    with cluster_for(at_once) as cluster, connected_to(cluster) as run:
        yield run
